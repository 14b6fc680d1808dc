"""The float type of results, with JAX's x64 flag on and off; retracing; and what runs on a GPU."""

import pickle
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from cases import CASES, W, Y
from oracles import assert_no_tf32, close

import jaxloo as jl

random = np.random.default_rng(0)
X = random.normal(size=(60, 5))
y = X[:, 0] + random.normal(size=60)
STAMPED = np.column_stack([X[:, :4], 1.7e9 + 20 * X[:, 4]])
COLLINEAR = (X[:, :1] + 1e-5 * X).astype(np.float32)


def literal_loo(X, y, lam):
    X, y, roots = X.astype(float), y.astype(float), [np.sqrt(lam) * np.eye(X.shape[1])]
    return np.mean([(y[i] - oracles.regression(X, y, 1.0 - row, roots, X[i])) ** 2 for i, row in enumerate(np.eye(60))])


def test_import_changes_no_setting():
    code = "import jax; old = dict(jax.config.values); import jaxloo; assert old.items() <= jax.config.values.items()"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_numpy_in_float64_out(x64_off):
    best = jl.tune(jl.ridge(STAMPED, y), jl.loo)
    assert type(best.score) is np.float64
    assert best.predict(STAMPED).dtype == np.float64
    close(best.score, literal_loo(STAMPED, y, best.lam))
    assert np.array_equal(pickle.loads(pickle.dumps(best)).predict(STAMPED), best.predict(STAMPED))
    assert not jax.config.jax_enable_x64


def test_a_pickle_from_another_version_is_refused(monkeypatch):
    stored = pickle.dumps(jl.ridge(X, y))
    monkeypatch.setattr("jaxloo._core.tree.__version__", "99")
    with pytest.raises(ValueError, match="another version"):
        pickle.loads(stored)


def test_inside_a_transformation_factors_stay_float64(x64_off):
    smoother = jl.ridge(STAMPED, y)
    for score in (
        jax.jit(jl.loo)(smoother, 1.0),
        jax.jit(lambda: jl.loo(jl.ridge(STAMPED, y), 1.0))(),
        jax.vmap(lambda y: jl.loo(jl.ridge(STAMPED, y), 1.0))(y[None])[0],
    ):
        assert score.dtype == np.float32
        close(score, literal_loo(STAMPED, y, np.e), 1e-5)
    fit = jl.fit(smoother, 1.0)
    assert np.isnan(jax.jit(fit.predict)(STAMPED)).all()
    close(jax.jit(jl.fit(jl.ridge(X, y), 1.0).predict)(X), jl.fit(jl.ridge(X, y), 1.0).fitted, 1e-5)
    slope = (jl.loo(smoother, 1.001) - jl.loo(smoother, 0.999)) / 0.002
    close(jax.grad(jl.loo, argnums=1)(smoother, 1.0), slope, 1e-3)


@pytest.mark.parametrize("name", ["ridge-wide", "overlapping", "kernel", "spline", "local", "additive"])
def test_float32(name, x64_off):
    case = CASES[name]
    y, w, inputs = jax.tree.map(np.float32, (Y, W, case.inputs))
    want = jl.loo(case.smoother(*jax.tree.map(np.float64, (y, w)), **jax.tree.map(np.float64, inputs)), case.log_lam)
    got = jax.jit(lambda y, w, inputs: jl.loo(case.smoother(y, w, **inputs), case.log_lam))(y, w, inputs)
    assert got.dtype == np.float32
    close(got, want, 1e-4)


def test_an_unjitted_gradient_in_the_data(x64_off):
    direction = random.normal(size=X.shape)
    want = (literal_loo(X + 1e-5 * direction, y, 1) - literal_loo(X - 1e-5 * direction, y, 1)) / 2e-5
    close(np.vdot(jax.grad(lambda X: jl.loo(jl.ridge(X, y), 0.0))(X), direction), want, 1e-3)


def test_the_data_sets_the_type():
    single = jl.ridge(X.astype(np.float32), y.astype(np.float32))
    assert jl.loo(single, np.float64(0)).dtype == np.float32
    best = jl.tune(single, jl.loo)
    assert best.converged
    close(best.score, literal_loo(X, y, best.lam), 1e-5)
    assert jl.loo(jl.ridge(X.round().astype(int), y.round().astype(int)), np.float32(0)).dtype == np.float64


def test_ill_conditioned_float32(x64_off):
    y32 = y.astype(np.float32)
    close(jl.loo(jl.ridge(COLLINEAR, y32), -25.0), literal_loo(COLLINEAR, y32, np.exp(-25)), 1e-4)
    grouped = jl.ridge(COLLINEAR, y32, groups=[0, 0, 0, 1, 1])
    close(jl.loo(grouped, -5.0), literal_loo(COLLINEAR, y32, np.exp(-5)), 1e-4)
    assert np.isnan(jl.loo(grouped, -25.0))
    with pytest.raises(ValueError, match="Column 4 of X.*x64"):
        jl.ridge(jnp.asarray(STAMPED), y32)
    scores = jax.vmap(lambda X: jl.loo(jl.ridge(X, y32), -25.0))(np.stack([X, COLLINEAR, STAMPED]))
    assert np.isnan(scores).tolist() == [False, True, True]


def test_no_retracing():
    traces = []

    def criterion(smoother, log_lam):
        traces.append(None)
        return jl.gcv(smoother, log_lam)

    def work(scale):
        smoother = jl.ridge(scale * X, scale * y)
        return (
            jl.tune(smoother, criterion).predict(X),
            jl.path(smoother, [0, scale], criterion),
            jl.loo(smoother, scale),
        )

    work(1)
    count = len(traces)
    with jax.no_tracing():
        work(2.5)
    assert len(traces) == count


def test_gcv_does_not_pass_over_the_rows():
    def operations(n):
        smoother = jax.eval_shape(lambda: jl.ridge(jnp.ones((n, 5)) * 1, jnp.ones(n), groups=[0, 0, 1, 1, 1]))
        return jax.jit(jax.value_and_grad(jl.gcv, argnums=1)).lower(smoother, np.zeros(2)).compile().cost_analysis()

    assert operations(100)["bytes accessed"] == operations(10_000)["bytes accessed"]


@pytest.mark.parametrize("name", ["ridge-wide", "groups", "spline"])
def test_lowering_for_a_gpu(name):
    case = CASES[name]

    def tuned(y, inputs):
        return jl.tune(case.smoother(y, W.astype(np.float32), **inputs), jl.loo).log_lam.sum()

    traced = jax.jit(jax.value_and_grad(tuned, (0, 1))).trace(*jax.tree.map(np.float32, (Y, case.inputs)))
    lowered = traced.lower(lowering_platforms=("cuda",))
    assert_no_tf32(lowered)
    calls = set(re.findall(r"custom_call @(\w+)", lowered.as_text()))
    assert not [call for call in calls if re.search("callback|lapack|hybrid", call)]
