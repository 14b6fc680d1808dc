"""Local polynomials, kernel functions, and a smoother that the shortcut does not cover."""

import jax
import numpy as np
import pytest
from oracles import close
from sklearn.gaussian_process.kernels import RBF, Matern

import jaxloo as jl

random = np.random.default_rng(0)
x = np.r_[random.uniform(size=29), 1000.0]
y = np.sin(6 * x) + 0.1 * random.normal(size=30)


@pytest.mark.parametrize("degree", [0, 1, 2])
def test_a_tiny_bandwidth_interpolates_the_nearest_points(degree):
    nearest = np.argsort(np.abs(x[:, None] - x), axis=1)[:, 1 : degree + 2]
    want = np.array([y[i] - np.polyfit(x[rows] - x[i], y[rows], degree)[-1] for i, rows in enumerate(nearest)])
    smoother = jl.local_polynomial(x, y, degree=degree)
    np.testing.assert_allclose(jl.loo_residuals(smoother, -14.0), want, rtol=1e-6)
    assert 1e-6 < jl.gcv(smoother, -14.0) < np.inf


def test_too_few_distinct_points_is_undefined():
    smoother = jl.local_polynomial(np.r_[np.zeros(29), 1.0], y)
    assert np.flatnonzero(np.isnan(jl.loo_residuals(smoother, 0.0))).tolist() == [29]


@pytest.mark.parametrize("nu", [0.5, 1.5, 2.5, None])
def test_kernels(nu):
    X, scales = random.normal(size=(7, 2))[[0, 0, 1, 2, 3, 4]], np.array([0.5, 2])
    ours = jl.rbf if nu is None else lambda *a, **k: jl.matern(*a, nu=nu, **k)
    theirs = RBF(scales) if nu is None else Matern(scales, nu=nu)
    K, slopes = theirs(X, eval_gradient=True)
    close(ours(X[:3], X, length_scale=scales), K[:3])
    close(jax.grad(lambda s: ours(X, length_scale=s).sum())(scales), slopes.sum(axis=(0, 1)) / scales)


def test_nearest_neighbours_fail_the_shortcut():
    """ŷ = Hy, but deleting a row brings a new neighbour in, and e/(1 − h) knows nothing of it."""
    order = np.argsort(np.abs(x[:, None] - x), axis=1)
    shortcut = (y - y[order[:, :3]].mean(axis=1)) / (1 - 1 / 3)
    refitted = y - y[order[:, 1:4]].mean(axis=1)
    assert np.abs(shortcut - refitted).max() > 0.05
    close(shortcut, y - y[order[:, 1:3]].mean(axis=1))
