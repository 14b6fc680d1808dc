import datetime
import pickle

import mpmath
import numpy as np
import pandas as pd
import pytest
from oracles import close
from sklearn import linear_model
from sklearn.datasets import load_diabetes, load_wine
from sklearn.exceptions import ConvergenceWarning
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import jaxloo as jl
from jaxloo.sklearn import (
    AdditiveClassifier,
    AdditiveRegressor,
    KernelRidgeCV,
    LogisticRegressionCV,
    RidgeClassifierCV,
    RidgeCV,
)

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


@pytest.mark.parametrize(("dtype", "offset"), [("f4", 1e3), ("f8", 1e8)])
@pytest.mark.parametrize("intercept", [True, False])
def test_linear_kernel_far_from_zero(dtype, offset, intercept):
    data = (20 * X[:30, :3] + offset).astype(dtype)
    model = KernelRidgeCV([0.5], kernel="linear", fit_intercept=intercept).fit(data, y[:30])
    with mpmath.workdps(60):
        rows = mpmath.matrix(data.tolist())
        # A constant this large in the kernel is an intercept.
        inverse = (rows * rows.T + intercept * mpmath.ones(30) * 10**30 + mpmath.eye(30) / 2) ** -1
        dual = np.array((inverse * mpmath.matrix(y[:30].tolist())).tolist(), float)[:, 0]
        errors = dual / [float(inverse[i, i]) for i in range(30)]
    close(model.dual_coef_, dual, 1e-6)
    close(model.best_score_, -np.mean(errors**2), 1e-6)
    close(model.predict(data), y[:30] - dual / 2, 1e-6)


def test_linear_kernel_with_no_penalty():
    model = KernelRidgeCV([0], kernel="linear").fit(X[:30, :3], y[:30], w[:30])
    want = linear_model.LinearRegression().fit(X[:30, :3], y[:30], w[:30]).predict(X[:, :3])
    close(X[:, :3] @ model.X_fit_.T @ model.dual_coef_ + model.intercept_, want)


def test_the_edge_of_a_grid():
    models = [RidgeCV(scale * ALPHAS[::-1]).fit(X, y) for scale in (1e-6, 1, 1e4)]
    assert [(model.at_bound_, model.converged_) for model in models] == [(1, True), (0, True), (-1, True)]


def test_a_level_seen_once_is_named():
    frame = pd.DataFrame({"bmi": X[:, 2], "sex": np.where(np.arange(len(y)) == 7, "b", "a")})
    with pytest.warns(ConvergenceWarning, match=r"rows \[7\] have leverage 1"):
        assert not AdditiveRegressor(criterion="loo").fit(frame, y).converged_


def test_default_terms():
    steps = np.arange(60) % 5
    frame = pd.DataFrame({"x": steps.astype(object)})
    close(AdditiveRegressor().fit(frame, (steps - 2) ** 2 + 1e-3 * w[:60]).predict(frame), (steps - 2) ** 2, 1e-3)
    frame["x"] = [datetime.date(2024, 1, 1 + step) for step in steps]
    assert AdditiveRegressor().fit(frame, y[:60]).fit_.terms == ("spline(x)",)


@pytest.mark.parametrize(
    "model",
    [
        RidgeCV(),
        RidgeClassifierCV(),
        LogisticRegressionCV(),
        KernelRidgeCV(),
        AdditiveRegressor(),
        AdditiveClassifier(),
    ],
    ids=repr,
)
def test_bad_cells(model):
    frame, cell = pd.DataFrame(X[:60, 2:4], columns=["a", "b"]), np.arange(120).reshape(60, 2) == 15
    for data, message in [
        (frame.mask(cell, 1e20), r"1e\+20 at row 7"),
        (frame.mask(cell), "'b'"),
        (np.ma.array(frame, mask=cell), "missing.*row 7"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.fit(data, y[:60] > 150)


def test_untidy_frames_and_rows_of_weight_zero():
    frame, gap = pd.DataFrame(X).astype({1: pd.SparseDtype(float, 0)}), np.arange(len(y)) == 7
    frame[0] = frame[0].mask(gap)
    ours = RidgeCV(ALPHAS).fit(frame, np.where(gap, np.nan, y), w * ~gap)
    theirs = linear_model.RidgeCV(ALPHAS).fit(X[~gap], y[~gap], w[~gap])
    close(ours.predict(frame[~gap]), theirs.predict(X[~gap]), 1e-7)


CHECKED = [RidgeCV(), RidgeClassifierCV(probability=True), KernelRidgeCV(), AdditiveRegressor(), LogisticRegressionCV()]


@pytest.mark.slow
@parametrize_with_checks(CHECKED)
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.slow
@parametrize_with_checks([AdditiveClassifier([jl.factor(0, random=True)])])
def test_estimator_checks_of_the_additive_classifier(estimator, check):
    """With one penalty, since the default terms would compile for each of the checks' shapes."""
    if check.func.__name__ in (
        "check_dtype_object",
        "check_estimators_nan_inf",
        "check_sample_weight_equivalence_on_dense_data",
    ):
        pytest.skip("it needs numeric terms, or compiles folds")
    check(estimator)


def test_a_pickle_names_the_public_module():
    assert b"_estimators" not in pickle.dumps(RidgeCV(ALPHAS).fit(X, y))


def test_named_coef_of_a_frame():
    frame = load_diabetes(as_frame=True).data
    named = jl.fit(jl.ridge(frame, y), 0.0).named_coef
    assert list(named) == list(frame.columns)
    close(list(named.values()), linear_model.Ridge(1).fit(frame, y).coef_)
    assert list(jl.fit(jl.ridge(X, y), 0.0).named_coef) == list(range(10))


@pytest.mark.parametrize("alphas", [None, ALPHAS], ids=["tuned", "grid"])
def test_subsets_of_a_table_compile_nothing(alphas, compilations):
    table = np.column_stack([X, X**2 * 20, np.sin(90 * X) / 20])
    for n, p in [(300, 3), (371, 17), (442, 30)]:
        data = table[:n, :p]
        ours = RidgeCV(alphas).fit(data, y[:n])
        theirs = linear_model.RidgeCV(ALPHAS if alphas is not None else [ours.alpha_]).fit(data, y[:n])
        assert_same(ours, theirs, data)
        close(KernelRidgeCV(alphas, kernel="linear").fit(data, y[:n, None]).coef_[0], ours.coef_)
    assert not compilations


@pytest.mark.parametrize(
    ("criterion", "groups"), [("reml", None), pytest.param("gcv", list("aabbbbbccc"), marks=pytest.mark.slow)]
)
def test_criteria_and_groups_are_those_of_tune(criterion, groups):
    ours = RidgeCV(criterion=criterion, groups=groups).fit(X, y)
    best = jl.tune(jl.ridge(X, y, groups=groups), getattr(jl, criterion))
    close(-ours.best_score_, best.score, 1e-8)
    close(ours.coef_, best.fit.coef, 1e-4)
    close(ours.df_, best.fit.df, 1e-4)
    assert np.array_equal(ours.at_bound_, best.at_bound)
    with pytest.raises(ValueError, match=r"groups must have shape \(10,\)"):
        RidgeCV(groups=[0, 1]).fit(X, y)
