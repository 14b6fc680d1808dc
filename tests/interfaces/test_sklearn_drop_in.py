"""The ridge estimators against scikit-learn's own, with its options."""

import numpy as np
import pytest
import scipy.sparse
import sklearn
from oracles import close
from sklearn import linear_model
from sklearn.datasets import load_diabetes, load_wine
from sklearn.exceptions import ConvergenceWarning, EfficiencyWarning
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics import get_scorer
from sklearn.model_selection import (
    GroupKFold,
    KFold,
    LeaveOneOut,
    RepeatedKFold,
    ShuffleSplit,
    TimeSeriesSplit,
    cross_val_predict,
    cross_val_score,
)
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler, scale

from jaxloo._estimators import problem
from jaxloo.sklearn import KernelRidgeCV, RidgeClassifierCV, RidgeCV

pytestmark = pytest.mark.usefixtures("x64_off")

X, y = (a[:120] for a in load_diabetes(return_X_y=True))
Y = np.column_stack([y, 50 * np.sin(y) + 300 * X[:, 0]])
w = np.random.default_rng(0).uniform(0.2, 3, len(y))
ALPHAS = np.geomspace(1e-3, 10, 5)
RUNS = np.arange(len(y)) % 7
WINE, KINDS = load_wine(return_X_y=True)
WINE = scale(WINE[:, :5])


def assert_drops_in(kind, options, *data, **metadata):
    ours, theirs = (k(ALPHAS, **options) for k in (kind, getattr(linear_model, kind.__name__)))
    ours.fit(*data, **metadata), theirs.fit(*data, **metadata)
    for name in ["alpha_", "coef_", "intercept_", "best_score_", *["cv_results_"] * ours.store_cv_results]:
        assert np.shape(getattr(ours, name)) == np.shape(getattr(theirs, name))
        close(getattr(ours, name), getattr(theirs, name), 1e-7)


BOOTSTRAP = [(rows, np.setdiff1d(range(120), rows)) for rows in np.random.default_rng(0).integers(120, size=(2, 120))]
SPLITTERS = [
    3,
    TimeSeriesSplit(3),
    ShuffleSplit(3, random_state=0),
    RepeatedKFold(n_splits=2, n_repeats=2, random_state=0),
]


@pytest.mark.parametrize("cv", [*SPLITTERS, BOOTSTRAP], ids=lambda cv: type(cv).__name__)
def test_splitters(cv):
    assert_drops_in(RidgeCV, {"cv": cv}, X, y, w)
    assert_drops_in(RidgeCV, {"cv": cv, "scoring": "neg_mean_absolute_error"}, X, Y)


@pytest.mark.parametrize("scoring", [None, "neg_median_absolute_error"])
@pytest.mark.parametrize(("target", "per_target"), [(y, False), (y[:, None], False), (Y, False), (Y, True)])
def test_leave_one_out_results(scoring, target, per_target):
    options = {"scoring": scoring, "store_cv_results": True, "alpha_per_target": per_target, "gcv_mode": "svd"}
    assert_drops_in(RidgeCV, options, X, target, w)


@pytest.mark.parametrize(
    "options", [{"cv": 3}, {"cv": 3, "scoring": "f1_macro"}, {"scoring": "accuracy", "store_cv_results": True}], ids=str
)
def test_classifier(options):
    assert_drops_in(RidgeClassifierCV, {**options, "class_weight": "balanced"}, WINE, np.array(list("abc"))[KINDS])


def test_two_classes_are_scored_on_their_labels():
    labels, alphas = KINDS == 1, [1e4, 1]
    ours = RidgeClassifierCV(alphas, scoring="accuracy").fit(WINE[::3], labels[::3])
    assert ours.alpha_ == 1
    close(
        ours.best_score_,
        cross_val_score(linear_model.RidgeClassifier(1), WINE[::3], labels[::3], cv=LeaveOneOut()).mean(),
    )


def test_groups_reach_the_splitter():
    with sklearn.config_context(enable_metadata_routing=True):
        assert_drops_in(RidgeCV, {"cv": GroupKFold(3)}, X, y, groups=RUNS)
        scoring = get_scorer("r2").set_score_request(sample_weight=True)
        assert_drops_in(RidgeCV, {"cv": GroupKFold(3), "scoring": scoring}, X, y, w, groups=RUNS)
        routed = make_pipeline(StandardScaler(), RidgeCV(ALPHAS, cv=GroupKFold(3))).fit(X, y, groups=RUNS)[-1]
    close(RidgeCV(ALPHAS, cv=GroupKFold(3)).fit(scale(X), y, groups=RUNS).best_score_, routed.best_score_)


def test_splitters_and_scorers_see_x():
    class BySign(KFold):
        def split(self, X, y=None, groups=None):
            yield np.flatnonzero(X[:, 1] > 0), np.flatnonzero(X[:, 1] < 0)

        def get_n_splits(self, *args, **kwargs):
            return 1

    def scoring(model, X, y):
        return -np.abs(y - X @ model.coef_ - model.intercept_).mean()

    assert_drops_in(RidgeCV, {"cv": BySign(), "scoring": scoring}, X, y)
    with pytest.warns(UserWarning, match="takes no sample_weight"):
        RidgeCV(ALPHAS, cv=3, scoring=scoring).fit(X, y, w)


@pytest.mark.parametrize(
    ("options", "groups"),
    [
        ({"cv": TimeSeriesSplit(3)}, None),
        ({"scoring": "neg_mean_absolute_error"}, None),
        pytest.param({"cv": ShuffleSplit(2, random_state=0)}, [0] * 4 + [1] * 6, marks=pytest.mark.slow),
    ],
)
def test_no_grid_does_as_well_as_a_fine_one(options, groups):
    ours = RidgeCV(groups=groups, **options).fit(X, y)
    theirs = linear_model.RidgeCV(np.geomspace(1e-3, 10, 25), **options).fit(X, y)
    assert ours.converged_ and ours.best_score_ >= theirs.best_score_
    columns = X / np.sqrt(ours.alpha_ if groups is None else ours.alpha_[groups])
    close(ours.best_score_, linear_model.RidgeCV([1.0], **options).fit(columns, y).best_score_)


@pytest.mark.parametrize("levels", [6, 90], ids=["tall", "wide"])
@pytest.mark.parametrize("intercept", [True, False])
def test_one_hot_columns(levels, intercept):
    sparse = OneHotEncoder().fit_transform(np.random.default_rng(0).integers(levels, size=(60, 4)))
    assert_drops_in(RidgeCV, {"fit_intercept": intercept}, sparse, Y[:60], w[:60])
    # scikit-learn solves sparse folds only roughly.
    ours, dense = (RidgeCV(ALPHAS, cv=2, fit_intercept=intercept).fit(a, y[:60]) for a in (sparse, sparse.toarray()))
    close(ours.best_score_, dense.best_score_)
    close(ours.predict(sparse), dense.predict(sparse.toarray()))


def test_wide_sparse_groups():
    sparse, groups = scipy.sparse.random(30, 100, 0.2, random_state=0), np.arange(100) % 2
    ours = RidgeCV([[0.5, 4]], groups=groups).fit(sparse, y[:30])
    roots = np.sqrt(np.array([0.5, 4])[groups])
    close(ours.coef_, linear_model.Ridge(1).fit(sparse.toarray() / roots, y[:30]).coef_ / roots)


def test_a_large_dense_copy_is_not_silent(monkeypatch):
    with pytest.raises(ValueError, match="sparse X.*matrix_free"):
        RidgeCV().fit(scipy.sparse.eye(10**6), np.ones(10**6))
    monkeypatch.setattr(problem, "_QUIET_BYTES", 100)
    with pytest.warns(EfficiencyWarning, match="dense array"):
        RidgeCV().fit(scipy.sparse.csr_array(X), y)


@pytest.mark.filterwarnings("ignore:R.2 score is not well-defined")
def test_folds_too_small_for_their_score():
    with pytest.warns(ConvergenceWarning, match="fold is too small"):
        assert not RidgeCV(ALPHAS, cv=LeaveOneOut()).fit(X[:5], y[:5]).converged_


def test_kernel_ridge_pools_its_folds():
    ours = KernelRidgeCV(ALPHAS, length_scale=0.5, fit_intercept=False, cv=GroupKFold(3)).fit(X, y, groups=RUNS)
    refits = [KernelRidge(alpha, kernel="rbf", gamma=2) for alpha in ALPHAS]
    errors = [y - cross_val_predict(model, X, y, groups=RUNS, cv=GroupKFold(3)) for model in refits]
    close(-ours.best_score_, np.mean(np.square(errors), axis=1).min())


@pytest.mark.parametrize(
    ("model", "metadata", "message"),
    [
        (RidgeCV(), {"groups": RUNS}, "need a cv"),
        (RidgeCV(cv=3, store_cv_results=True), {}, "incompatible"),
        (RidgeCV(cv=3, alpha_per_target=True, scoring="r2"), {}, "leave scoring out"),
        (RidgeCV(scoring="r2", criterion="reml"), {}, "criterion cannot be"),
        (RidgeCV(scoring=["r2"]), {}, "scoring must be"),
        (RidgeCV(gcv_mode="qr"), {}, "gcv_mode"),
        (RidgeCV([1, -1]), {}, "must not be negative"),
        (RidgeCV(cv=[]), {}, "no splits"),
        (KernelRidgeCV(cv=TimeSeriesSplit(3)), {}, "cv must test each row once"),
    ],
)
def test_options_that_cannot_be_served(model, metadata, message):
    with pytest.raises(ValueError, match=message):
        model.fit(X, Y, **metadata)
