"""NaN and sentinels: refused by cell where their row counts, and harmless where it has weight zero."""

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import scipy.special
from oracles import close

import jaxloo as jl
from jaxloo._inputs import fill_incomplete

N = 40
random = np.random.default_rng(0)
X = random.normal(size=(N, 3))
y = X.sum(axis=1) + random.normal(size=N)
w = np.r_[0, 0, 0, random.uniform(0.5, 2, N - 3)]
KEY, TERMS = jax.random.key(0), [jl.spline(0, 5), jl.linear(1), jl.linear(2)]

BUILDERS = {
    "ridge": lambda X, w: jl.ridge(X, y, weights=w),
    "penalized": lambda X, w: jl.penalized(X, y, np.diag([1.0, 2, 0]), weights=w),
    "additive": lambda X, w: jl.additive(X, y, TERMS, weights=w),
    "kernel": lambda X, w: jl.kernel_ridge(X @ X.T, y, weights=w),
    "local": lambda X, w: jl.local_polynomial(X[:, 1], y, weights=w),
    "spline": lambda X, w: jl.smoothing_spline(X[:, 1], y, weights=w),
    "sparse": lambda X, w: jl.matrix_free(scipy.sparse.csr_array(X), y, weights=w, key=KEY),
    "stream": lambda X, w: jl.stream(X, y, weights=w),
}


def spoiled(index, value, matrix=X):
    matrix = matrix.copy()
    matrix[index] = value
    return matrix


@pytest.mark.parametrize("name", BUILDERS)
def test_a_row_of_weight_zero_may_hold_anything(name):
    clean, untidy = (BUILDERS[name](data, w) for data in (X, spoiled(([0, 2], 1), [np.nan, -1e100])))
    close(jl.gcv(untidy, 0.0), jl.gcv(clean, 0.0))
    if name != "stream":
        lacking = np.isin(np.arange(N), [0, 2])
        got, want = (np.asarray(jl.fit(smoother, 0.0).fitted) for smoother in (untidy, clean))
        assert np.array_equal(np.isnan(got), lacking)
        close(got[~lacking], want[~lacking])


@pytest.mark.parametrize("name", ["ridge", "kernel"])
def test_the_same_under_a_trace(name):
    @jax.jit
    def residuals(X, w):
        return jl.loo_residuals(BUILDERS[name](X, w), 0.0)

    got = residuals(spoiled((0, 1), np.nan), w)
    assert np.isnan(got[0])
    close(got[1:], residuals(X, w)[1:])
    assert np.isnan(residuals(spoiled((5, 1), np.nan), w)).all()


def test_concrete_data_beside_traced_weights():
    score = jax.jit(jax.value_and_grad(lambda w: jl.gcv(jl.ridge(spoiled((0, 1), np.nan), y, weights=w), 0.0)))
    value, gradient = score(w)
    close(value, jl.gcv(jl.ridge(X, y, weights=w), 0.0))
    assert np.isfinite(gradient).all() and np.isnan(score(w + 1)[0])


@pytest.mark.slow
def test_dates_factors_and_folds_may_be_missing_there():
    days = pd.Timestamp("2030-01-01") + pd.to_timedelta(X[:, 0], unit="D")
    clean = pd.DataFrame({"t": days, "g": list("ab") * (N // 2)})
    untidy = clean.assign(t=clean.t.mask(clean.index == 0), g=clean.g.mask(clean.index == 1))
    got, want = (jl.additive(data, y, [jl.spline("t", 5), jl.factor("g")], weights=w) for data in (untidy, clean))
    for each in (jl.loo_residuals, lambda s, log_lam: jl.fit(s, log_lam).partial(0).effect):
        assert np.isnan(each(got, 0.0)[:2]).all()
        close(each(got, 0.0)[2:], each(want, 0.0)[2:])
    folds = np.arange(N) % 4
    close(jl.fold_cv(got, 0.0, np.where(w > 0, folds, np.nan)), jl.fold_cv(want, 0.0, folds))


@pytest.mark.parametrize("name", [name for name in BUILDERS if name != "spline"])  # which fits a far x exactly
def test_a_sentinel_is_refused_by_every_constructor(name):
    with pytest.raises(ValueError, match=r"e\+[24]0 at row 7"):
        BUILDERS[name](spoiled((7, 1), 1e20), w)


@pytest.mark.parametrize("code", [1e15, 1e20, 9.97e36, -1e30])
@pytest.mark.parametrize("rows", [[0], [7], [7, 9, 30], slice(7, 37)], ids=["first", "one", "several", "most"])
@pytest.mark.parametrize("rest", [X, 1.7e9 + 1e4 * X, np.ones_like(X), X > 0, X.astype("f4")], ids=range(5))
def test_sentinels(code, rows, rest):
    rest, first = rest + np.float32(0), np.arange(N)[rows][0]
    with pytest.raises(ValueError, match=f"row {first}, column 'b'"):
        fill_incomplete("X", spoiled((rows, 1), code, rest), None, ("a", "b", "c"))
    with pytest.raises(ValueError, match=f"row {first}, column 0"):
        fill_incomplete("X", spoiled(rows, code, rest), None)


def test_other_sentinels():
    for matrix in [
        spoiled((7, 1), -9999, 1e-10 * X),
        spoiled(([7, 8, 9], 1), [1e20, -1e30, 1e15]),
        spoiled((7, 1), np.iinfo(int).min, (9 * X).astype(int)),
        spoiled((7, 1), 1e12, np.tile(X, (100, 1))),
        jax.device_put(spoiled((7, 1), 1e20), jax.NamedSharding(jax.make_mesh((4,), ("rows",)), jax.P("rows"))),
    ]:
        with pytest.raises(ValueError, match="row 7, column 1"):
            fill_incomplete("X", matrix, None)


def honest_columns(n):
    x, z = random.uniform(size=(n, 1)), random.normal(size=(n, 17))
    yield "timestamps", np.c_[1.7e9 + 1e6 * x, 1.7e18 + 1e15 * x, 1.7e18 + 8.64e13 * (x > x.min())]
    yield "timestamps or zero", (1.7e18 + 1e15 * z) * (random.uniform(size=z.shape) < np.linspace(0.5, 0.99, 17))
    yield "a code of 999999", spoiled((slice(2), slice(None)), 999999, z * np.logspace(-4, 2, 17))
    yield "odd units", np.c_[z * np.logspace(-8, 8, 17), z * np.logspace(-100, 100, 17)]
    yield "one-hot", np.c_[np.eye(n, 5), 1e8 * np.eye(n, 5), 1e12 * (z > 0)]
    yield (
        "softmax",
        np.c_[scipy.special.softmax(50 * z, axis=1), 100 * scipy.special.softmax(z + 40 * np.eye(n, 17), 1)],
    )
    yield "bumps", np.exp(-(((x - x[:9].T) / 0.001) ** 2)) * np.logspace(0, 8, 9)
    yield "heavy tails", np.c_[np.exp(4 * z), random.standard_cauchy(z.shape), random.pareto(0.5, z.shape)]
    yield "raw polynomials", np.c_[(100 * x) ** np.arange(16), (2000 + 20 * x) ** np.arange(9), np.exp(x) ** 20]
    yield "large in a few rows", np.c_[np.r_[1e12, 2e12, 3e12, np.zeros(n - 3)]]


@pytest.mark.parametrize("n", [20, 200, 5000])
def test_honest_data_is_left_alone(n):
    for name, matrix in honest_columns(n):
        assert fill_incomplete(name, matrix, None)[0] is matrix


@pytest.mark.parametrize("rows", [slice(0, 16), slice(16, 32), slice(39, 40)], ids=["first", "second", "last row"])
def test_a_chunk_full_of_sentinels(rows, monkeypatch):
    monkeypatch.setattr("jaxloo._models.streaming._CHUNK_NUMBERS", 1)
    matrix = spoiled(rows, 1e20)
    with pytest.raises(ValueError, match=f"row {rows.start}, column 0"):
        jl.stream((matrix[i : i + 1], y[i : i + 1]) for i in range(N))


def test_a_huge_y_leaves_distant_local_fits_alone():
    x = np.r_[-100, X[1:, 0]]
    got, want = (jl.fit(jl.local_polynomial(x, spoiled(0, value, y)), 0.0).fitted[1:] for value in (1e20, 0))
    close(got, want)
