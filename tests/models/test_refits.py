"""Folds that hold nearly all of some column, against literal refits in 60 digits."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import oracles
import pytest
from oracles import close

import jaxloo as jl

N = 16
FOLDS = np.arange(N) // 4
W = np.where(np.arange(N) == 9, 0, 1 + np.arange(N) % 3)
ROUGHNESS = np.pad(oracles.second_differences(4).T @ oracles.second_differences(4), (0, 1)) + np.diag([0, 0, 0, 0, 1])


def refitted(X, y, S, folds=FOLDS, w=W):
    with mpmath.workdps(60):
        big = np.vectorize(lambda v: mpmath.mpf(float(v)), otypes=[object])
        A, y, total = big(np.column_stack([np.ones(len(X)), X])), big(y), 0
        for fold in np.unique(folds):
            weighted = A.T * big(w * (folds != fold))
            coef = mpmath.lu_solve(mpmath.matrix(weighted @ A + big(np.pad(S, (1, 0)))), mpmath.matrix(weighted @ y))
            total += big(w * (folds == fold)) @ (y - A @ np.array(coef.T.tolist()[0])) ** 2
        return float(total / int(w.sum()))


def data(columns, size, rest=0.0):
    """The last column is large in the first fold, and `rest` times as large as the others elsewhere."""
    random = np.random.default_rng(0)
    X = random.normal(size=(N, columns))
    y = X[:, 0] + random.normal(size=N)
    X[:, -1] = np.where(np.arange(N) < 3, size * np.arange(1, N + 1), rest * X[:, -1])
    return X, y


@pytest.mark.parametrize("columns", [5, pytest.param(20, marks=pytest.mark.slow)], ids=["tall", "wide"])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_ridge(columns, dtype):
    for size in (10, 30, 1e2, 1e5, 1e8):
        for rest in (0, 1):
            X, y = (a.astype(dtype) for a in data(columns, size, rest))
            got = jl.fold_cv(jl.ridge(X, y, weights=W), 0.0, FOLDS)
            close(got, refitted(X, y, np.eye(columns)), 1e-8 if dtype == np.float64 else 1e-3)


def test_undefined_only_if_the_unpenalised_part_loses_rank():
    for rest in (0, 1):
        X, y = data(5, 1e7, rest)
        want = refitted(X, y, np.zeros((5, 5))) if rest else np.inf
        close(jl.fold_cv(jl.ols(X, y, weights=W), folds=FOLDS), want, 1e-7)
        close(jl.fold_cv(jl.ridge(X, y, weights=W), -np.inf, FOLDS), want, 1e-7)
        S = np.diag([1.0, 1, 0, 1, 0])
        close(jl.fold_cv(jl.penalized(X, y, S, weights=W), 0.0, FOLDS), refitted(X, y, S) if rest else np.inf, 1e-7)


@pytest.mark.slow
def test_overlapping_penalties_with_derivatives():
    (X, y), random = data(5, 1e6), np.random.default_rng(1)
    dX, dy, dS = random.normal(size=X.shape) * (X != 0), random.normal(size=N), np.diag([0, 0, 0, 0.5, 2])

    def penalties(t):
        return [ROUGHNESS, np.diag([0.0, 0, 0, 1, 1]) + t * dS]

    def score(t, log_lam):
        return jl.fold_cv(jl.penalized(X + t * dX, y + t * dy, penalties(t), weights=W), log_lam, FOLDS)

    def exact(t, x):
        return refitted(X + t * dX, y + t * dy, np.exp(x) * penalties(t)[0] + penalties(t)[1])

    value, (in_data, in_lam) = jax.jit(jax.value_and_grad(score, (0, 1)))(0.0, jnp.zeros(2))
    close(value, exact(0, 0))
    close(in_data, (exact(1e-5, 0) - exact(-1e-5, 0)) / 2e-5, 1e-6)
    close(in_lam[0], (exact(0, 1e-5) - exact(0, -1e-5)) / 2e-5, 1e-6)


@pytest.mark.parametrize("columns", [5, pytest.param(20, marks=pytest.mark.slow)], ids=["tall", "wide"])
def test_tuning(columns):
    X, y = data(columns, 1e7)
    best = jl.tune(jl.ridge(X, y, weights=W), jl.fold_cv, folds=FOLDS)
    nearby = [refitted(X, y, best.lam * factor * np.eye(columns)) for factor in (0.99, 1, 1.01)]
    assert best.converged
    close(best.score, nearby[1])
    assert nearby[1] <= min(nearby) * (1 + 1e-9)


@pytest.mark.parametrize("columns", [5, pytest.param(20, marks=pytest.mark.slow)], ids=["tall", "wide"])
def test_loo_of_a_row_that_dominates_a_column(columns):
    for size in (1e4, 1e6, 1e8):
        for rest in (0, 1):
            X, y = data(columns, size, rest)
            X[1:3, -1] = 0
            close(jl.loo(jl.ridge(X, y, weights=W), 0.0), refitted(X, y, np.eye(columns), np.arange(N)), 1e-7)


def test_a_traced_sentinel_gives_nan():
    score = jax.jit(lambda X, y: jl.loo(jl.ridge(X, y, weights=W), 0.0))
    for cells in (np.s_[3, 1], np.s_[3], np.s_[3:6]):
        X, y = data(5, 1, 1)
        X[cells] = 1e20
        assert np.isnan(score(X, y))
