"""Folds, losses, REML and influence, beyond what the conformance suite covers."""

import jax.numpy as jnp
import numpy as np
import optax
import oracles
import pytest
import statsmodels.api as sm
from oracles import close
from sklearn.datasets import load_diabetes
from sklearn.linear_model import RidgeCV

import jaxloo as jl

X, y = load_diabetes(return_X_y=True)
w = np.random.default_rng(0).uniform(0.2, 3, len(y))
GRID = np.linspace(-8, 2, 21)


def test_path_matches_scikit_learn():
    theirs = RidgeCV(np.exp(GRID), store_cv_results=True).fit(X, y)
    close(jl.path(jl.ridge(X, y), GRID, jl.loo).scores, theirs.cv_results_.mean(axis=0))


def test_losses_and_the_standard_error():
    smoother = jl.ridge(X, y, weights=w)
    r = np.asarray(jl.loo_residuals(smoother, -2.0))
    close(jl.loo(smoother, -2.0, loss=jnp.abs), np.average(np.abs(r), weights=w))
    close(jl.loo(smoother, -2.0, loss=optax.huber_loss), np.average(optax.huber_loss(r), weights=w))
    best = jl.tune(smoother, jl.loo, loss=jnp.abs)
    assert best.score <= jl.path(smoother, GRID, jl.loo, loss=jnp.abs).scores.min()


def test_one_standard_error():
    losses = RidgeCV(np.exp(GRID), store_cv_results=True).fit(X, y).cv_results_
    scores, errors = losses.mean(axis=0), losses.std(axis=0, ddof=1) / np.sqrt(len(y))
    close(jl.path(jl.ridge(X, y), GRID, jl.loo_error).scores, errors)
    assert jl.one_standard_error(jl.ridge(X, y), GRID) == GRID[scores <= (scores + errors)[scores.argmin()]].max()


def test_unequal_folds_with_text_labels():
    folds = np.array([f"site {int(np.sqrt(i))}" for i in np.random.default_rng(1).permutation(len(y))])
    errors = np.zeros(len(y))
    for label in set(folds):
        errors += (folds == label) * (y - oracles.regression(X, y, w * (folds != label), [np.eye(10) / np.e], X))
    close(jl.fold_cv(jl.ridge(X, y, weights=w), -2.0, folds), np.average(errors**2, weights=w))


@pytest.mark.parametrize("size", [3, 50])
def test_a_fold_that_the_rest_cannot_predict(size):
    folds = np.arange(len(y)) // size
    assert jl.fold_cv(jl.ols(np.column_stack([X, folds == 2]), y), folds=folds) == np.inf


@pytest.mark.parametrize("weights", [np.ones(len(y)), w], ids=["plain", "weighted"])
def test_influence_matches_statsmodels(weights):
    root = np.sqrt(weights)
    theirs = sm.OLS(root * y, root[:, None] * sm.add_constant(X)).fit().get_influence()
    ours = jl.influence(jl.ols(X, y, weights=weights))
    close(ours.leverage, theirs.hat_matrix_diag)
    close(ours.studentized, theirs.resid_studentized_external)
    close(ours.cooks_distance, theirs.cooks_distance[0])
    close(ours.dffits, theirs.dffits[0])
    close(ours.dfbetas, theirs.dfbetas)


def test_reml_is_the_likelihood_of_the_contrasts():
    def literal(hat):
        values, vectors = np.linalg.eigh(np.eye(30) - (hat + hat.T) / 2)
        values, z = values[values > 1e-9], (vectors.T @ y[:30])[values > 1e-9]
        return (len(z) * np.log(values @ z**2) - np.log(values).sum()) / 2

    ones, x = np.ones(30), np.arange(30.0) ** 1.2
    for smoother, hat in [
        (
            jl.ridge(X[:30], y[:30]),
            lambda lam: oracles.regression(X[:30], np.eye(30), ones, [lam**0.5 * np.eye(10)], X[:30]),
        ),
        (jl.smoothing_spline(x, y[:30]), lambda lam: oracles.spline(x, np.eye(30), ones, lam, x)),
    ]:
        close(jl.reml(smoother, 1.0) - jl.reml(smoother, -3.0), literal(hat(np.e)) - literal(hat(np.exp(-3))), 1e-7)
