"""Hard numerical cases, against 60-digit arithmetic."""

import jax
import mpmath
import numpy as np
import oracles
import pytest
from oracles import close

import jaxloo as jl
from jaxloo._core import small

N, P = 40, 28


def exact(X, y, w, penalty, digits=60):
    """Leverages, LOO residuals and coefficients, with an intercept. `penalty` lists (λ, S)."""
    with mpmath.workdps(digits):
        big = np.vectorize(mpmath.mpf, otypes=[object])
        A, y, w = big(np.column_stack([np.ones(len(X)), X])), big(y), big(w)
        normal = A.T @ (w[:, None] * A) + sum(mpmath.mpf(lam) * big(np.pad(S, (1, 0))) for lam, S in penalty)
        Z = A @ np.array((mpmath.matrix(normal.tolist()) ** -1).tolist())
        h, coef = w * (Z * A).sum(axis=1), Z.T @ (w * y)
        return h.astype(float), ((y - A @ coef) / (1 - h)).astype(float), coef[1:].astype(float)


def hard(kind, random):
    X, w, lam = random.normal(size=(N, P)), np.ones(N), 1e-3
    y = X @ random.normal(size=P) + random.normal(size=N)
    if kind == "scales":
        X, lam = (X + X[:, :1]) * random.permutation(np.geomspace(1e-8, 1e8, P)), 1e-12
    elif kind == "collinear":
        X, lam = X[:, :1] + 1e-6 * X, 1e-12
    elif kind == "timestamps":
        X[:, 3], y = 1.7e12 + np.round(1e5 * X[:, 3]), y + 1e9
    elif kind == "missing-code":
        X[7, 2] = 999999
    elif kind == "weights":
        w = 10 ** random.uniform(-2, 2, N)
        w[:3], w[3:6], w[6:8] = 1e8, 1e-8, 0
    elif kind == "dummies":
        X[:, :4], X[:, 4], X[:, 5] = np.eye(4)[np.arange(N) % 4], X[:, 6], 0
    elif kind == "saturated":
        w[P + 1 :], lam = 0, 1e-12
    elif kind == "wide":
        w[P - 8 :], lam = 0, 1e-12
    return X, y, w, lam


@pytest.mark.parametrize("groups", [None, np.arange(P) % 2], ids=["one", "several"])
@pytest.mark.parametrize(
    "kind", ["scales", "collinear", "timestamps", "missing-code", "weights", "dummies", "saturated", "wide"]
)
def test_ridge(kind, groups):
    X, y, w, lam = hard(kind, np.random.default_rng(0))
    h, r, coef = exact(X, y, w, [(lam, np.eye(P))])
    smoother = jl.ridge(X, y, weights=w, groups=groups)
    close(jl.hat_diag(smoother, np.log(lam)), h, 1e-8)
    close(jl.loo_residuals(smoother, np.log(lam)), r, 1e-8)
    spread = X.std(axis=0) + (X.std(axis=0) == 0)
    close(jl.fit(smoother, np.log(lam)).coef * spread, coef * spread, 1e-7)


@pytest.mark.parametrize("kind", ["scales", "collinear", "missing-code", "weights", "dummies", "wide"])
def test_ridge_when_its_set_up_is_compiled(kind, monkeypatch):
    monkeypatch.setattr(small, "NUMPY_NUMBERS", 0)
    test_ridge(kind, None)


@pytest.mark.parametrize(("rows", "groups"), [(N, None), (15, None), (15, np.arange(P) % 2)])
def test_a_large_columns_coefficient_and_its_derivative_beside_a_null_space(rows, groups):
    X, y, w, _ = (a[:rows] if np.ndim(a) else a for a in hard("", np.random.default_rng(10)))
    X, change = np.round(64 * X), np.random.default_rng(11).integers(-64, 64, X.shape) * 2.0**-20
    X[:, 1], X[:, 7] = X[:, 0], 2.0**24 * X[:, 7]
    below, middle, above = (exact(X + t * change, y, w, [(1e5, np.eye(P))])[2] * X.std(axis=0) for t in (-1, 0, 1))
    coef, slope = jax.jvp(lambda X: jl.fit(jl.ridge(X, y, groups=groups), np.log(1e5)).coef, [X], [change])
    close(coef * X.std(axis=0), middle, 1e-11)
    close(slope * X.std(axis=0), (above - below) / 2, 1e-7)


@pytest.mark.parametrize("lam", [(1e-6, 1e12), (1e12, 1e-6), (1e12, 1e12)])
def test_a_large_penalty_does_not_erase_a_small_one(lam):
    X, y, w, _ = hard("dummies", np.random.default_rng(1))
    along = [oracles.second_differences(k).T @ oracles.second_differences(k) for k in (4, 7)]
    penalties = [np.kron(along[0], np.eye(7)), np.kron(np.eye(4), along[1])]
    _, r, _ = exact(X, y, w, list(zip(lam, penalties, strict=True)))
    close(jl.loo_residuals(jl.penalized(X, y, penalties, weights=w), np.log(lam)), r, 1e-8)


def test_three_points():
    line = jl.ols([[-1], [0], [1]], [1, 0, 1])
    close(jl.hat_diag(line), [5 / 6, 1 / 3, 5 / 6], 1e-14)
    close(jl.loo_residuals(line), [2.0, -1, 2], 1e-14)
    close(jl.loo(line), 3.0, 1e-14)
    close(jl.gcv(line), 2.0, 1e-14)


@pytest.mark.parametrize("groups", [None, np.arange(P) % 2], ids=["one", "several"])
def test_leverage_one_is_undefined_not_plausible(groups):
    X, y, w, _ = hard("", np.random.default_rng(2))
    X[:, 0] = X[:, 1] + (np.arange(N) == 9)
    smoother = jl.ridge(X, y, weights=w, groups=groups)
    assert jl.loo(smoother, -np.inf) == np.inf
    assert np.flatnonzero(np.isnan(jl.loo_residuals(smoother, -np.inf))).tolist() == [9]
    assert np.isfinite(jl.gcv(smoother, -np.inf))
    assert jl.gcv(smoother, -np.inf, gamma=1.5) == np.inf
    interpolating = jl.ridge(X, y, weights=np.arange(N) < 20, groups=groups)
    assert jl.gcv(interpolating, -np.inf) == np.inf
    close(jl.df(smoother, np.inf), 1.0)


def test_rank_deficient_least_squares_has_least_norm():
    X, y, w, _ = hard("dummies", np.random.default_rng(3))
    fit = jl.fit(jl.ols(X, y, weights=w))
    intercept, coef = oracles.coefficients(X, y, w, [])
    close(fit.coef, coef)
    close(fit.intercept, intercept)
    close(fit.df, P - 2.0)


def test_the_constant_in_a_spline_basis_is_not_a_second_intercept():
    random = np.random.default_rng(4)
    x, y = random.uniform(size=N), random.normal(size=N)
    X, D = oracles.b_splines(x, P, x), oracles.second_differences(P)
    fitted = jl.fit(jl.penalized(X, y, D.T @ D, weights=np.ones(N)), 1.0).fitted
    close(fitted, oracles.regression(X, y, np.ones(N), [np.exp(0.5) * D], X, intercept=False))


UNITS = {
    "copy": lambda x: x,
    "negated": lambda x: -x,
    "fahrenheit": lambda x: 1.8 * x + 32,
    "kelvin": lambda x: x + 273.15,
    "years": lambda x: 2020 + x / 12,
    "timestamps": lambda x: 1.7e9 + 86400 * x,
}


def twice(kind, x, other, y):
    """A model with the same quantity twice over, at λ = 2, is a single P-spline at λ = 1."""
    if kind == "linear":
        return jl.additive({"x": x, "other": other}, y, [jl.linear("other"), jl.spline("x")]), 0.0
    if kind == "splines":
        return jl.additive({"x": x, "other": other}, y, [jl.spline("x"), jl.spline("other")]), np.log(2)
    D, X = oracles.second_differences(10), np.hstack([oracles.b_splines(v, 10, v) for v in (x, other)])
    return jl.penalized(X, y, np.kron(np.eye(2), D.T @ D)), np.log(2)


@pytest.mark.parametrize("kind", ["splines", *(pytest.param(k, marks=pytest.mark.slow) for k in ("linear", "matrix"))])
def test_the_same_quantity_in_other_units_adds_no_df(kind):
    random = np.random.default_rng(12)
    for convert in 4 * list(UNITS.values()):
        x, y = random.uniform(0, 6, N), random.normal(size=N)
        B = oracles.b_splines(x, 10, x)
        hat = oracles.regression(B, np.eye(N), np.ones(N), [oracles.second_differences(10)], B, intercept=False)
        smoother, log_lam = twice(kind, x, convert(x), y)
        fit = jl.fit(smoother, log_lam)
        close(fit.df, np.trace(hat))
        close(fit.fitted, hat @ y)
        close(jl.df(smoother, -np.inf), 10.0)
        assert np.abs(fit.coef).max() < 100


@pytest.mark.slow
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "traced"])
def test_other_units_in_float32(transform):
    random, df = np.random.default_rng(12), transform(lambda *data: jl.df(*twice("splines", *data)))
    for name in 3 * ["copy", "fahrenheit", "kelvin"]:
        x, y = random.uniform(0, 6, (2, N)).astype(np.float32)
        B = oracles.b_splines(x.astype(float), 10, x.astype(float))
        hat = oracles.regression(B, np.eye(N), np.ones(N), [oracles.second_differences(10)], B, intercept=False)
        close(df(x, UNITS[name](x), y), np.trace(hat), 1e-3)


@pytest.mark.parametrize("kind", ["plain", "close", "powers", "weights"])
def test_unpenalised_columns_that_really_differ_keep_their_df(kind):
    X, y, w, _ = hard("", np.random.default_rng(13))
    if kind == "close":
        X[:, 1] = X[:, 0] + 1e-8 * X[:, 1]
    elif kind == "powers":
        X[:, :5] = (X[:, :1] + 100) ** np.arange(1, 6)
    elif kind == "weights":
        w[:2] = 1e23
    S = np.diag(1.0 * (np.arange(P) >= 5))
    h, _, coef = exact(X, y, w, [(1.0, S)])
    fit, rtol = jl.fit(jl.penalized(X, y, S, weights=w), 0.0), {"plain": 1e-12, "close": 1e-6}.get(kind, 1e-3)
    close(fit.df, h.sum(), rtol)
    close(fit.coef, coef, rtol)


@pytest.mark.parametrize("kind", ["close", "powers", "weights"])
def test_unpenalised_columns_when_the_set_up_is_compiled(kind, monkeypatch):
    monkeypatch.setattr(small, "NUMPY_NUMBERS", 0)
    test_unpenalised_columns_that_really_differ_keep_their_df(kind)


def test_rounding_in_an_unpenalised_row_is_not_a_penalty():
    X, y, w, _ = hard("", np.random.default_rng(5))
    root = np.random.default_rng(6).normal(size=(P - 1, P))
    clean, dirty = (root * np.where(np.arange(P) == 3, size, 1) for size in (0, 1e-16))
    close(*(jl.loo(jl.penalized(X, y, r.T @ r, weights=w), 2.0) for r in (dirty, clean)))


def test_blocks_of_rows():
    """Large enough for the passes over the rows to go block by block, with a ragged last one."""
    random = np.random.default_rng(7)
    X, y, w = random.normal(size=(12_347, 260)), random.normal(size=12_347), random.uniform(size=12_347)
    A = np.sqrt(w)[:, None] * (X - np.average(X, 0, w))
    h = w / w.sum() + np.sum(A * np.linalg.solve(A.T @ A + 50 * np.eye(260), A.T).T, axis=1)
    e = y - oracles.regression(X, y, w, [np.sqrt(50) * np.eye(260)], X)
    close(jl.loo_residuals(jl.ridge(X, y, weights=w), np.log(50)), e / (1 - h))


def test_kernel_with_uneven_weights():
    X, y, w, _ = hard("weights", np.random.default_rng(8))
    X = np.round(4 * X)  # so that the kernel is exact
    h, r, _ = exact(X, y, w, [(0.1, np.eye(P))])
    smoother = jl.kernel_ridge(X @ X.T, y, weights=w, intercept=True)
    close(jl.hat_diag(smoother, np.log(0.1)), h, 1e-8)
    close(jl.loo_residuals(smoother, np.log(0.1))[w > 0], r[w > 0], 1e-7)


def test_blocks_of_targets():
    random = np.random.default_rng(9)
    X, Y, log_lams = random.normal(size=(1100, 3)), random.normal(size=(1100, 3101)), random.normal(5, 1, 3101)
    scores = jl.loo(jl.ridge(X, Y), log_lams)
    for target in (0, 1700, 3100):
        close(scores[target], jl.loo(jl.ridge(X, Y[:, target]), log_lams[target]))


def test_the_difference_of_two_timestamps_is_not_rounding():
    X, y, w, _ = hard("", np.random.default_rng(14))
    X[:, 1] = np.round(3e10 * X[:, 1])
    X[:, 2] = X[:, 1] + np.round(3 * X[:, 2])
    close(jl.loo_residuals(jl.ridge(X, y, weights=w), 0.0), exact(X, y, w, [(1, np.eye(P))])[1], 1e-4)


def test_coefficients_over_forty_decades():
    X, y, w, _ = hard("weights", np.random.default_rng(15))
    X *= np.random.default_rng(16).permutation(np.geomspace(1e-20, 1e20, P))
    coef = exact(X, y, w, [(1e-20, np.eye(P))], digits=150)[2]
    close(jl.fit(jl.ridge(X, y, weights=w), np.log(1e-20)).coef * X.std(axis=0), coef * X.std(axis=0), 1e-7)
