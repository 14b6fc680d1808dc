import pickle

import numpy as np
import pandas as pd
import pytest
from oracles import close
from sklearn import linear_model
from sklearn.datasets import load_diabetes, load_wine
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from jaxloo.sklearn import AdditiveRegressor, KernelRidgeCV, RidgeClassifierCV, RidgeCV

pytestmark = pytest.mark.usefixtures("x64_off")

X, y = load_diabetes(return_X_y=True)
w = np.random.default_rng(0).uniform(0.2, 3, len(y))
ALPHAS = np.geomspace(1e-4, 10, 11)


def assert_same(ours, theirs, X):
    for name in ("alpha_", "coef_", "intercept_", "best_score_"):
        close(getattr(ours, name), getattr(theirs, name), 1e-7)
    assert ours.coef_.dtype == np.float64
    close(pickle.loads(pickle.dumps(ours)).predict(X), theirs.predict(X), 1e-7)


@pytest.mark.parametrize("per_target", [False, True])
@pytest.mark.parametrize("targets", [y, y[:, None], np.column_stack([y, np.sin(y)])], ids=["one", "column", "two"])
def test_ridge_reproduces_scikit_learn(targets, per_target):
    pair = (kind(ALPHAS, alpha_per_target=per_target).fit(X, targets, w) for kind in (RidgeCV, linear_model.RidgeCV))
    assert_same(*pair, X)


@pytest.mark.parametrize("classes", [2, 3])
def test_classifier_reproduces_scikit_learn(classes):
    data, labels = load_wine(return_X_y=True)
    kinds = (RidgeClassifierCV, linear_model.RidgeClassifierCV)
    assert_same(*(kind(ALPHAS, class_weight="balanced").fit(data, labels % classes, w[:178]) for kind in kinds), data)


def test_kernel_ridge():
    ours = KernelRidgeCV(length_scale=0.5, fit_intercept=False).fit(X[:100], y[:100])
    close(ours.predict(X), KernelRidge(ours.alpha_, kernel="rbf", gamma=2).fit(X[:100], y[:100]).predict(X))


def test_in_a_pipeline():
    scores = cross_val_score(make_pipeline(StandardScaler(), RidgeCV()), X, y, cv=4)
    assert scores.mean() > cross_val_score(linear_model.LinearRegression(), X, y, cv=4).mean() - 0.005


def test_additive_on_a_frame_with_text():
    frame = pd.DataFrame({"bmi": X[:, 2], "sex": np.where(X[:, 1] > 0, "b", "a")})
    model = pickle.loads(pickle.dumps(AdditiveRegressor().fit(frame, y)))
    assert model.fit_.terms == ("spline(bmi)", "factor(sex)")
    close(model.predict(frame), model.fit_.fitted)
    with pytest.raises(TypeError, match="'sex'"):
        RidgeCV().fit(frame, y)
    with pytest.raises(ValueError, match="index"):
        RidgeCV().fit(frame[["bmi"]], pd.Series(y)[::-1])


@pytest.mark.slow
@parametrize_with_checks([RidgeCV(), RidgeClassifierCV(), KernelRidgeCV(), AdditiveRegressor()])
def test_estimator_checks(estimator, check):
    check(estimator)
