"""The table in docs/conventions.md. R's figures are from mgcv_reference.R."""

import numpy as np
from oracles import close
from scipy.interpolate import make_smoothing_spline
from sklearn.datasets import load_diabetes
from sklearn.linear_model import RidgeCV

import jaxloo as jl

X, y = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
n = len(y)
w = 1.0 + np.arange(1, n + 1) % 3


def test_scikit_learn():
    close(jl.loo(jl.ridge(X, y, weights=w), np.log(7)), -RidgeCV([7]).fit(X, y, w).best_score_ * n / w.sum())


def test_scipy():
    x = np.arange(n) ** 1.5
    close(jl.fit(jl.smoothing_spline(x, y, weights=w), np.log(1e5)).fitted, make_smoothing_spline(x, y, w, 1e5)(x))


def test_mgcv():
    scale, weighted = 16, jl.additive(X, y, [jl.spline("s5")], weights=w)
    close(jl.df(weighted, np.log(2 / scale)), 7.687698715)
    close(jl.gcv(weighted, np.log(2 / scale)), 8033.028472 * n / w.sum())
    close(jl.loo(jl.additive(X, y, [jl.spline("s5")]), np.log(86.51648511 / scale)), 1753138.015 / n)


def test_smooth_spline():
    lam = 0.01 * np.ptp(X.age) ** 3 * w.mean()
    close(jl.df(jl.smoothing_spline(X.age, y, weights=w), np.log(lam)), 5.861284646, 1e-3)
