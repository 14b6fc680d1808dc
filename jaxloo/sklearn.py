"""Estimators for scikit-learn. This module needs the `sklearn` extra."""

from typing import Any, Self

import jax
import narwhals.stable.v2 as nw
import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin, RegressorMixin, is_classifier
from sklearn.model_selection import check_cv
from sklearn.preprocessing import LabelBinarizer
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d, validate_data

from . import inputs
from .additive_models.model import additive
from .additive_models.table import read_table
from .additive_models.terms import Term, factor, linear, spline
from .criteria import gcv, loo, reml
from .dense.kernel import kernel_ridge
from .dense.regression import ridge
from .fitting import Fit, fit
from .folds import fold_cv
from .kernels import matern, rbf
from .paths import path
from .smoother import Smoother
from .tuning.tune import tune

_CRITERIA = {"loo": loo, "gcv": gcv, "reml": reml}
_FLOATS = [np.float64, np.float32]


def _numbers(X: Any) -> Any:
    """Frames are read by jaxloo first, whose errors name the column."""
    if (names := inputs.column_names(X)) is not None:
        inputs.check_finite("X", inputs.read_numbers("X", X), names)
    return X


def _validate(estimator: BaseEstimator, X: Any, y: Any, sample_weight: Any, **options: Any) -> tuple[Any, Any, Any]:
    inputs.check_aligned({"X": X, "y": y, "sample_weight": sample_weight})
    X, y = validate_data(estimator, _numbers(X), y, dtype=_FLOATS, multi_output=True, ensure_min_samples=2, **options)
    return X, y, _weights(sample_weight, len(y), X.dtype)


def _weights(sample_weight: Any, rows: int, dtype: Any) -> np.ndarray:
    w = np.asarray(1 if sample_weight is None else sample_weight, dtype)
    if w.shape not in [(), (rows,)]:
        raise ValueError(f"sample_weight must have shape ({rows},), but has shape {w.shape}.")
    return np.broadcast_to(w, rows)


def _new_rows(estimator: BaseEstimator, X: Any) -> np.ndarray:
    check_is_fitted(estimator)
    return validate_data(estimator, _numbers(X), dtype=_FLOATS, reset=False)


def _padded(*arrays: np.ndarray) -> list[np.ndarray]:
    """Rows of weight zero round a small n up, so that the splits of a cross-validation share compiled code."""
    n, p = arrays[0].shape
    extra = -n % max(64, 2 ** (n.bit_length() - 4)) if n * p < 2**20 and p < 32 + n // 2 else 0
    return [np.concatenate([a, np.zeros((extra, *a.shape[1:]), a.dtype)]) if extra else a for a in arrays]


def _folds(estimator: Any, y: np.ndarray, rows: int) -> np.ndarray:
    """A label for each row, and for any padding, from `cv`."""
    classes = np.unique(y, axis=0, return_inverse=True)[1].ravel() if is_classifier(estimator) else y
    labels, tested = np.zeros(rows, int), np.zeros(len(y), int)
    for fold, (train, test) in enumerate(
        check_cv(estimator.cv, classes, classifier=is_classifier(estimator)).split(y, classes)
    ):
        labels[test] = fold
        tested[test] += 1 if len(train) + len(test) == len(y) else 2
    if np.any(tested != 1):
        raise ValueError("cv must test each row once and train on all the others, as KFold does.")
    return labels


def _select(estimator: Any, smoother: Smoother, y: np.ndarray, alphas: Any = None, per_target: bool = False) -> Fit:
    """Choose λ, set `alpha_`, `best_score_` and `df_`, and return the fit in NumPy."""
    if estimator.criterion not in _CRITERIA:
        raise ValueError(f"criterion must be one of {list(_CRITERIA)}, but is {estimator.criterion!r}.")
    criterion: Any = _CRITERIA[estimator.criterion] if estimator.cv is None else fold_cv
    options: dict[str, Any] = {} if estimator.cv is None else {"folds": _folds(estimator, y, len(smoother.response.y))}
    per_target = per_target and smoother.response.y.shape[1] > 1
    if smoother.penalty_shape is None:
        log_lam, alpha, score = None, np.empty(0), np.asarray(criterion(smoother, **options))
    elif alphas is None:
        best = tune(smoother, criterion, per_target=per_target, **options)
        log_lam, alpha, score = best.log_lam, np.asarray(best.lam), np.asarray(best.score)
    else:
        alphas = np.atleast_1d(np.asarray(alphas, float))
        if not np.all(alphas >= 0):
            raise ValueError(f"alphas must not be negative, but is {alphas}.")
        with np.errstate(divide="ignore"):
            grid = np.log(alphas)
        scores = np.asarray(path(smoother, grid, criterion, **options).scores).reshape(len(grid), -1)
        scores = scores if per_target else scores.mean(axis=1)
        chosen, score = np.nanargmin(scores, axis=0), np.nanmin(scores, axis=0)
        log_lam, alpha = grid[chosen], alphas[chosen]
        log_lam = (
            log_lam[:, None].repeat(smoother.penalty_count, 1)
            if per_target and smoother.penalty_shape and grid.ndim == 1
            else log_lam
        )
    found = jax.tree.map(np.asarray, fit(smoother, log_lam))
    # scikit-learn divides a weighted sum of squares by the number of rows.
    scale = 1 if criterion is reml else float(smoother.weights.total) / len(y)
    estimator.alpha_, estimator.df_ = alpha[()], found.df[()]
    estimator.best_score_ = -scale * (score if per_target else float(score.mean()))
    return found


def _fit_ridge(estimator: Any, X: np.ndarray, y: np.ndarray, w: np.ndarray, per_target: bool) -> None:
    padded_X, padded_y, padded_w = _padded(X, y.astype(X.dtype).reshape(len(y), -1), w)
    smoother = ridge(padded_X, padded_y, weights=padded_w, groups=estimator.groups, intercept=estimator.fit_intercept)
    found = _select(estimator, smoother, y, estimator.alphas, per_target)
    if per_target and y.shape[1:] == (1,):
        estimator.best_score_ = np.array([estimator.best_score_])
    estimator.coef_ = found.coef.T if padded_y.shape[1] > 1 else found.coef[:, 0]
    estimator.intercept_ = (found.intercept if y.ndim == 2 else found.intercept[0]) if estimator.fit_intercept else 0.0


class RidgeCV(MultiOutputMixin, RegressorMixin, BaseEstimator):
    """Ridge regression with λ chosen by leave-one-out.

    Args:
        alphas: the values to choose among, as in scikit-learn. By default λ is tuned continuously.
        groups: a label for each column; each label gets its own λ.
        alpha_per_target: give each target its own λ.
        criterion: "loo", "gcv" or "reml".
        cv: a number of folds, a splitter or a list of splits, to minimise their pooled squared error instead.

    Attributes:
        alpha_, coef_, intercept_, best_score_: as in scikit-learn.
        df_: the degrees of freedom.
    """

    coef_: np.ndarray
    intercept_: Any

    def __init__(
        self,
        alphas: Any = None,
        *,
        fit_intercept: bool = True,
        groups: Any = None,
        alpha_per_target: bool = False,
        criterion: str = "loo",
        cv: Any = None,
    ) -> None:
        self.alphas = alphas
        self.fit_intercept = fit_intercept
        self.groups = groups
        self.alpha_per_target = alpha_per_target
        self.criterion = criterion
        self.cv = cv

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        _fit_ridge(self, *_validate(self, X, y, sample_weight, y_numeric=True), self.alpha_per_target)
        return self

    def predict(self, X: Any) -> np.ndarray:
        return _new_rows(self, X) @ self.coef_.T + self.intercept_


class RidgeClassifierCV(ClassifierMixin, BaseEstimator):
    """`RidgeCV` on labels coded as ±1. `class_weight` and `classes_` are as in scikit-learn."""

    coef_: np.ndarray
    intercept_: Any

    def __init__(
        self,
        alphas: Any = None,
        *,
        fit_intercept: bool = True,
        groups: Any = None,
        class_weight: Any = None,
        criterion: str = "loo",
        cv: Any = None,
    ) -> None:
        self.alphas = alphas
        self.fit_intercept = fit_intercept
        self.groups = groups
        self.class_weight = class_weight
        self.criterion = criterion
        self.cv = cv

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        X, y, w = _validate(self, X, y, sample_weight)
        check_classification_targets(y)
        self._coder = LabelBinarizer(neg_label=-1).fit(y)
        y = y if self._coder.y_type_.startswith("multilabel") else column_or_1d(y, warn=True)
        self.classes_ = self._coder.classes_
        if self.class_weight is not None:
            w = w * compute_sample_weight(self.class_weight, y).astype(w.dtype)
        _fit_ridge(self, X, self._coder.transform(y), w, False)
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        return _new_rows(self, X) @ self.coef_.T + self.intercept_

    def predict(self, X: Any) -> np.ndarray:
        scores = self.decision_function(X)
        return self._coder.inverse_transform(scores.reshape(len(scores), -1), threshold=0)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


class KernelRidgeCV(MultiOutputMixin, RegressorMixin, BaseEstimator):
    """Kernel ridge regression with λ chosen by leave-one-out.

    Args:
        alphas, alpha_per_target, criterion, cv: as for `RidgeCV`.
        kernel: "rbf", "matern", "linear", "precomputed", or a function of two sets of rows.
        length_scale, nu: as for `jaxloo.matern`. The default length scale of each column is its standard
            deviation times the root of the number of columns.

    Attributes:
        alpha_, best_score_, df_, intercept_: as for `RidgeCV`.
        dual_coef_, X_fit_: as in scikit-learn's `KernelRidge`.
    """

    def __init__(
        self,
        alphas: Any = None,
        *,
        kernel: Any = "rbf",
        length_scale: Any = None,
        nu: float = 2.5,
        fit_intercept: bool = True,
        alpha_per_target: bool = False,
        criterion: str = "loo",
        cv: Any = None,
    ) -> None:
        self.alphas = alphas
        self.kernel = kernel
        self.length_scale = length_scale
        self.nu = nu
        self.fit_intercept = fit_intercept
        self.alpha_per_target = alpha_per_target
        self.criterion = criterion
        self.cv = cv

    def _kernel(self, X: np.ndarray) -> np.ndarray:
        match self.kernel:
            case "rbf":
                return np.asarray(rbf(X, self.X_fit_, length_scale=self.length_scale_))
            case "matern":
                return np.asarray(matern(X, self.X_fit_, length_scale=self.length_scale_, nu=self.nu))
            case "linear":
                return X @ self.X_fit_.T
            case "precomputed":
                return X
        if not callable(self.kernel):
            raise ValueError(
                f"kernel must be 'rbf', 'matern', 'linear', 'precomputed' or a function, but is {self.kernel!r}."
            )
        return np.asarray(self.kernel(X, self.X_fit_))

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        X, y, w = _validate(self, X, y, sample_weight, y_numeric=True)
        inputs.read_response(y, w)
        spread = np.sqrt(X.shape[1] * np.average((X - np.average(X, 0, w)) ** 2, 0, w))
        self.X_fit_ = X.copy()
        self.length_scale_ = (
            np.where(np.ptp(X[w > 0], axis=0) > 0, spread, 1) if self.length_scale is None else self.length_scale
        )
        smoother = kernel_ridge(
            self._kernel(X),
            y.astype(X.dtype),
            weights=None if sample_weight is None else w,
            intercept=self.fit_intercept,
        )
        found = _select(self, smoother, y, self.alphas, self.alpha_per_target)
        self.dual_coef_, self.intercept_ = found.coef, found.intercept[()]
        return self

    def predict(self, X: Any) -> np.ndarray:
        return self._kernel(_new_rows(self, X)) @ self.dual_coef_ + self.intercept_

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self.kernel == "precomputed"
        return tags


class AdditiveRegressor(RegressorMixin, BaseEstimator):
    """An additive model with a λ for each penalty.

    Args:
        terms: as for `jaxloo.additive`. By default a column of text or categories is a factor, one with fewer
            than `k` distinct values is linear, and any other is a spline.
        k: the size of the default splines.
        criterion: "gcv", "loo" or "reml".
        cv: as for `RidgeCV`.

    Attributes:
        fit_: the `AdditiveFit`, for `term_df` and `partial`.
        alpha_, best_score_, df_: as for `RidgeCV`.
    """

    def __init__(self, terms: Any = None, *, k: int = 10, criterion: str = "gcv", cv: Any = None) -> None:
        self.terms = terms
        self.k = k
        self.criterion = criterion
        self.cv = cv

    def _data(self, X: Any, reset: bool) -> Any:
        if inputs.as_frame(X) is None:
            X = check_array(
                X,
                dtype=_FLOATS if self.terms is None else None,
                ensure_all_finite=self.terms is None,
                ensure_min_samples=1 + reset,
                estimator=self,
            )
        return validate_data(self, X, skip_check_array=True, reset=reset)

    def _default_term(self, column: Any, values: Any, counted: np.ndarray) -> Term:
        series = nw.from_native(values, series_only=True, pass_through=True)
        if isinstance(series, nw.Series) and not (series.dtype.is_numeric() or series.dtype.is_temporal()):
            return factor(column)
        return spline(column, self.k) if len(set(np.asarray(values)[counted].tolist())) >= self.k else linear(column)

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        if y is None:
            raise ValueError("AdditiveRegressor requires y to be passed, but the target y is None.")
        inputs.check_aligned({"X": X, "y": y, "sample_weight": sample_weight})
        X, y = (
            self._data(X, reset=True),
            column_or_1d(check_array(y, ensure_2d=False, dtype=_FLOATS, input_name="y"), warn=True),
        )
        _, w = inputs.read_response(y, _weights(sample_weight, len(y), y.dtype), len(X))
        table, columns = read_table("X", X), inputs.column_names(X) or range(X.shape[1])
        terms = [self._default_term(c, table[c], w > 0) for c in columns] if self.terms is None else self.terms
        self.fit_ = _select(self, additive(X, y, terms, weights=w), y)
        return self

    def predict(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return np.asarray(self.fit_.predict(self._data(X, reset=False)))
