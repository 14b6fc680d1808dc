import jax
import numpy as np
import pytest

import jaxloo as jl


@pytest.fixture(scope="module")
def uneven():
    random = np.random.default_rng(0)
    X = random.normal(size=(1500, 500)) * np.exp(0.7 * random.normal(size=(1500, 1)))
    return jl.ridge(X, X @ random.normal(size=500) / 20 + random.normal(size=1500))


def over_keys(smoother, function, count=40):
    keys = jax.random.split(jax.random.key(0), count)
    return jax.tree.map(lambda *a: np.array(a), *(function(jl.hutchinson(smoother, key=key)) for key in keys))


@pytest.mark.slow
def test_errors_at_64_probes(uneven):
    assert jl.hat_diag(uneven, 3.0).max() > 0.95
    for criterion in (jl.gcv, jl.loo):
        scores, errors = over_keys(uneven, lambda s, f=criterion: (f(s, 3.0), jl.probe_error(s, 3.0, f)))
        exact = criterion(uneven, 3.0)
        assert abs(scores.mean() / exact - 1) < 0.01
        assert criterion is jl.loo or scores.std() / exact < 0.01
        assert 0.65 < errors.mean() / scores.std() < 1.5
    assert jl.probe_error(uneven, 3.0) == 0


def test_deflation_beats_plain_probes_when_df_is_small():
    random = np.random.default_rng(1)
    X = random.normal(size=(400, 100)) * 0.8 ** np.arange(100)
    smoother = jl.ridge(X, random.normal(size=400))
    estimates, exact = over_keys(smoother, lambda s: jl.df(s, 0.0)), jl.df(smoother, 0.0)
    plain_error = np.sqrt(2 * exact / 64)
    assert np.sqrt(np.mean((estimates - exact) ** 2)) < plain_error / 10


@pytest.mark.slow
def test_tuning(uneven):
    estimated = jl.hutchinson(uneven, key=jax.random.key(1))
    for criterion in (jl.gcv, jl.loo):
        best = jl.tune(estimated, criterion)
        assert best.converged
        regret = criterion(uneven, best.log_lam) - jl.tune(uneven, criterion).score
        assert regret < jl.probe_error(estimated, best.log_lam, criterion)
