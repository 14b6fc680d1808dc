"""Prediction intervals. The answers are their widths at new rows."""

import numpy as np

import jaxloo as jl
from benchmarks.data import linear
from benchmarks.row import Row, scaled, then

LEVEL = 0.9


def with_new_rows(n, p, new):
    def data(random):
        return *linear(n, p)(random), random.normal(size=(scaled(new), p))

    return data


def widths(ends):
    lower, upper = np.asarray(ends)
    return upper - lower


def from_one_fit(X, y, X_new):
    return then(lambda: jl.jackknife_plus(jl.ridge(X, y), 0.0, X_new, LEVEL), widths)


def mapie(X, y, X_new):
    from mapie.regression import CrossConformalRegressor
    from sklearn.linear_model import Ridge
    from sklearn.model_selection import LeaveOneOut

    def work():
        model = CrossConformalRegressor(Ridge(alpha=1.0), LEVEL, method="plus", cv=LeaveOneOut())
        return model.fit_conformalize(X, y).predict_interval(X_new)[1][:, :, 0].T

    return then(work, widths)


ROWS = {
    "intervals": Row(
        "jackknife+ at 1,000 new rows, ridge on 5,000×100", with_new_rows(5000, 100, 1000), from_one_fit, mapie
    )
}
