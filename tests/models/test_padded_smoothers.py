"""Series, local polynomials and probes on small data: set-up compiles nothing, and padding changes nothing."""

import jax
import numpy as np
import pytest
from oracles import close

import jaxloo as jl

N, KEY = 37, jax.random.key(0)
random = np.random.default_rng(0)
X = random.integers(0, 40, 64) / 10
Y = np.sin(X)[:, None] + 0.3 * random.normal(size=(64, 2))
W = np.where(np.isin(np.arange(64), [0, 7, N - 1]), 0, random.uniform(0.5, 2, 64))
NEW = np.linspace(-3, 45, 31)

BUILDERS = {
    "spline": lambda x, y, w: jl.smoothing_spline(x, y, weights=w),
    "whittaker": lambda x, y, w: jl.whittaker(y, order=3, weights=w),
    "high-order": lambda x, y, w: jl.whittaker(y, order=5, weights=w),
    "local": lambda x, y, w: jl.local_polynomial(x, y, weights=w),
    "probes": lambda x, y, w: jl.hutchinson(jl.smoothing_spline(x, y, weights=w), key=KEY, probes=8),
}


def fitted(smoother, log_lam):
    fit = jl.fit(smoother, log_lam)
    return fit.fitted, fit.residuals, fit.df, fit.predict(NEW if smoother.lam_symbol == "λ" else NEW / 10)


def folded(smoother, log_lam):
    return jl.fold_cv(smoother, log_lam, np.arange(N) // 5, buffer=1)


def ranged(smoother, log_lam):
    return jl.log_lam_range(smoother), jl.path(smoother, np.array([-1.0, 2.0]), jl.loo)


def same(got, want, rtol=1e-9):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert a.dtype == b.dtype and np.array_equal(np.isnan(a), np.isnan(b))
        close(np.where(np.isnan(a), 0, a), np.where(np.isnan(b), 0, b), rtol)


def compare(kind, functions, y, w, log_lams, rtol=1e-9):
    """Under `jit`, the set-up is compiled and nothing is padded."""
    data = X[:N].astype(y.dtype), y, w

    def results(data, log_lam):
        return [function(BUILDERS[kind](*data), log_lam) for function in functions]

    traced = jax.jit(results)
    for log_lam in log_lams:
        same(results(data, log_lam), traced(data, log_lam), rtol)


@pytest.mark.parametrize(
    ("kind", "functions"),
    [
        ("spline", [fitted, jl.gcv, jl.reml, jl.influence, folded]),
        ("whittaker", [fitted, jl.reml, jl.loo_residuals, ranged]),
        ("high-order", [fitted]),
        ("local", [fitted, jl.gcv, folded, ranged]),
        ("probes", [fitted, jl.loo, jl.hat_diag, jl.probe_error]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_padding_changes_nothing(kind, functions):
    compare(kind, functions, np.where(W > 0, Y[:, 0], np.nan)[:N], W[:N], [0.0, -np.inf][: 1 + (kind != "probes")])


@pytest.mark.parametrize("kind", ["spline", "whittaker", "local"])
def test_targets_with_no_weights(kind):
    compare(kind, [jl.loo], Y[:N], None, [0.0])
    compare(kind, [fitted], Y[:N], None, [np.array([-1.0, 1.0])])


@pytest.mark.parametrize("kind", ["spline", "whittaker"])
def test_float32_stays_float32(kind):
    compare(kind, [fitted, jl.gcv], Y[:N, 0].astype("f4"), W[:N].astype("f4"), [np.float32(0)], 1e-4)


@pytest.mark.parametrize("kind", ["spline", "whittaker", "local", "probes"])
def test_a_new_length_compiles_nothing(kind, compilations):
    def work(n):
        smoother = BUILDERS[kind](X[:n], Y[:n, 0], W[:n])
        return jl.gcv(smoother, 0.0), jl.fit(smoother, 0.0).predict(X[: n // 2])

    work(N)
    compilations.clear()
    work(N + 14)
    assert compilations == []


@pytest.mark.parametrize("kind", ["spline", "whittaker", "local"])
def test_set_up_compiles_nothing(kind, compilations):
    low, high = BUILDERS[kind](X[:43], Y[:43], W[:43]).log_lam_range()
    assert compilations == [] and low < high


def test_probes_do_not_depend_on_the_rows_drawn():
    signs = 2.0 * (np.asarray(jax.random.bits(KEY, (N, 8), np.uint8)) & 1) - 1
    assert np.array_equal(BUILDERS["probes"](X[:N], Y[:N], None).probes.y, signs)
