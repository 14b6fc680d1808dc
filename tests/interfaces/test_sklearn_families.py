"""The estimators of probabilities and counts."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from oracles import close
from scipy.special import softmax
from sklearn import linear_model
from sklearn.datasets import load_wine
from sklearn.metrics import log_loss
from sklearn.model_selection import LeaveOneOut, cross_val_predict, cross_val_score
from sklearn.preprocessing import scale

import jaxloo as jl
from jaxloo.sklearn import AdditiveClassifier, AdditiveRegressor, LogisticRegressionCV, RidgeClassifierCV

pytestmark = pytest.mark.usefixtures("x64_off")

X, KINDS = load_wine(return_X_y=True)
X = scale(X[:, :4])
w = np.random.default_rng(0).uniform(0.2, 3, len(X))
LABELS = {2: np.where(KINDS == 1, "yes", "no"), 3: np.array([7, -1, 3])[KINDS]}
each_count_of_classes = pytest.mark.parametrize("y", LABELS.values(), ids=["binary", "multinomial"])


def peer(C, **options):
    return linear_model.LogisticRegression(C=C, solver="newton-cg", tol=1e-12, **options)


@each_count_of_classes
@pytest.mark.parametrize("options", [{}, {"class_weight": "balanced"}, {"fit_intercept": False}], ids=str)
def test_one_c_is_logistic_regression(y, options, compilations):
    ours, theirs = LogisticRegressionCV([0.3], **options).fit(X, y, w), peer(0.3, **options).fit(X, y, w)
    assert np.shape(ours.best_score_) == np.shape(ours.df_) == ()
    assert ours.C_ == 0.3 and np.array_equal(ours.predict(X), theirs.predict(X)) and not compilations
    for name in ("coef_", "intercept_"):
        assert getattr(ours, name).shape == getattr(theirs, name).shape
        close(getattr(ours, name), getattr(theirs, name), 1e-6)
    for name in ("decision_function", "predict_proba", "predict_log_proba"):
        close(getattr(pickle.loads(pickle.dumps(ours)), name)(X), getattr(theirs, name)(X), 1e-6)


@pytest.mark.slow
@each_count_of_classes
def test_the_tuned_score_is_near_that_of_refits(y):
    ours, grid = LogisticRegressionCV().fit(X, y), LogisticRegressionCV(9).fit(X, y)
    assert ours.converged_ and ours.at_bound_ == 0 and ours.best_score_ >= grid.best_score_
    assert abs(np.log10(ours.C_ / grid.C_)) < 1
    refits = cross_val_predict(peer(ours.C_), X, y, cv=LeaveOneOut(), method="predict_proba")
    close(-ours.best_score_, log_loss(y, refits), 0.02)
    close(LogisticRegressionCV([ours.C_], scoring="neg_log_loss").fit(X, y).best_score_, ours.best_score_, 1e-7)


@each_count_of_classes
@pytest.mark.parametrize("scoring", [None, "accuracy"])
def test_folds_are_refitted(y, scoring):
    Cs = [0.01, 1, 100]
    scores = [cross_val_score(peer(C), X, y, cv=3, scoring=scoring or "neg_log_loss").mean() for C in Cs]
    ours = LogisticRegressionCV(Cs, cv=3, scoring=scoring).fit(X, y)
    assert Cs[np.argmax(scores)] == ours.C_
    close(ours.best_score_, max(scores), 1e-6)


@each_count_of_classes
def test_groups_of_wide_sparse_columns(y):
    sparse, groups, Cs = scipy.sparse.random(30, 100, 0.2, random_state=0), np.arange(100) % 2, np.array([0.5, 4])
    ours, roots = LogisticRegressionCV([Cs], groups=groups).fit(sparse, y[::6]), np.sqrt(Cs[groups])
    close(ours.coef_, peer(1).fit(sparse.toarray() * roots, y[::6]).coef_ * roots, 1e-6)


def test_separable_classes_do_not_lure_a_grid():
    data = np.random.default_rng(0).normal(size=(40, 100))
    y = data[:, 0] > 0
    ours, tuned = LogisticRegressionCV(np.geomspace(1e-4, 1e12, 17)).fit(data, y), LogisticRegressionCV().fit(data, y)
    assert abs(np.log10(ours.C_ / tuned.C_)) < 1.5


def test_a_class_of_weight_zero_is_deleted():
    ours = LogisticRegressionCV([1.0]).fit(X, KINDS, KINDS != 1)
    assert ours.classes_.tolist() == [0, 2]
    close(ours.coef_, peer(1).fit(X[KINDS != 1], KINDS[KINDS != 1]).coef_, 1e-6)
    with pytest.raises(ValueError, match="only one class"):
        ours.fit(X, KINDS, KINDS == 1)


@each_count_of_classes
def test_the_scale_of_ridge_probabilities(y):
    data, y = X[::3], y[::3]
    model = RidgeClassifierCV([2.0], probability=True).fit(data, y)
    signs = np.where(y[:, None] == model.classes_, 1, -1)
    logits = cross_val_predict(linear_model.Ridge(2), data, signs, cv=LeaveOneOut()) / (2 if signs.shape[1] == 2 else 1)
    observed = ((signs > 0) * len(y) + 1 / signs.shape[1]) / (len(y) + 1)
    scales = model.probability_scale_ * np.array([0.999, 1, 1.001])
    assert np.argmax([(observed * np.log(softmax(s * logits, axis=1))).sum() for s in scales]) == 1
    assert np.array_equal(model.classes_[model.predict_proba(X).argmax(axis=1)], model.predict(X))
    scored = RidgeClassifierCV([2.0], probability=True, scoring="neg_log_loss").fit(data, y)
    close(-scored.best_score_, log_loss(y, softmax(scales[1] * logits, axis=1)))
    assert not hasattr(RidgeClassifierCV(), "predict_proba")


def counts():
    random = np.random.default_rng(0)
    x, exposure = random.uniform(size=(300, 1)), random.uniform(1, 20, 300)
    return x, random.negative_binomial(3, 3 / (3 + exposure * np.exp(np.sin(6 * x[:, 0])))), np.log(exposure)


@pytest.mark.parametrize(
    ("family", "criterion"),
    [("poisson", jl.loo), pytest.param(jl.families.negative_binomial(), jl.reml, marks=pytest.mark.slow)],
)
def test_counts_with_an_exposure(family, criterion):
    x, y, offset = counts()
    model = pickle.loads(pickle.dumps(AdditiveRegressor(family=family).fit(x, y, offset=offset)))
    best = jl.tune(jl.additive(x, y, [jl.spline(0)], family=family, offset=offset), criterion)
    close(model.predict(x, offset), best.fit.fitted, 1e-6)
    close(-model.best_score_, best.score)
    assert model.converged_ and model.score(x, y, offset=offset) > 0.4
    assert family == "poisson" or 2 < model.fit_.family.theta < 4.5
    with pytest.raises(TypeError, match="offset"):
        model.predict(x)


@pytest.mark.slow
def test_theta_with_no_penalty():
    x, y, offset = counts()
    model = AdditiveRegressor([jl.linear(0)], family=jl.families.negative_binomial()).fit(x, y, offset=offset)
    assert model.alpha_.size == 0 and 1 < model.fit_.family.theta < 4


@each_count_of_classes
@pytest.mark.parametrize("column", [np.array(list("abc"))[KINDS], 1.0 * (KINDS == 1)], ids=["text", "flag"])
def test_a_column_that_separates_the_classes(y, column):
    frame, model = pd.DataFrame({"x": column}), AdditiveClassifier()
    assert np.isfinite(model.fit(frame, y).predict_log_proba(frame)).all()
    assert np.array_equal(model.predict(frame) == y[KINDS == 1][0], KINDS == 1)
    with pytest.raises(ValueError, match="separates"):
        AdditiveClassifier(select=False).fit(frame.assign(z=X[:, 0]), y)
