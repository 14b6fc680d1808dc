"""Estimators for scikit-learn. This module needs the `sklearn` extra."""

import warnings
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin, RegressorMixin, is_classifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import check_cv
from sklearn.preprocessing import LabelBinarizer
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, check_X_y, column_or_1d, validate_data

from jaxloo import _inputs as inputs
from jaxloo._contract.predictor import Fit
from jaxloo._contract.smoother import Smoother
from jaxloo._inputs.data import check_kernel_memory
from jaxloo._models.additive.model import additive
from jaxloo._models.additive.table import read_table
from jaxloo._models.additive.terms import Term, factor, linear, spline
from jaxloo._models.dense.kernel import kernel_ridge
from jaxloo._models.dense.regression import ridge
from jaxloo._models.kernel_functions import matern, rbf
from jaxloo._scores.criteria import gcv, loo, loo_residuals, reml
from jaxloo._scores.fitting import fit
from jaxloo._scores.folds import fold_cv
from jaxloo._scores.paths import path
from jaxloo._tuning.tune import tune

_CRITERIA = {"loo": loo, "gcv": gcv, "reml": reml}
_FLOATS = [np.float64, np.float32]


def _plain(name: str, value: Any) -> Any:
    """jaxloo reads frames, so that errors name the column, and masked arrays, whose masks scikit-learn drops."""
    ours = np.ma.is_masked(value) or (name == "X" and inputs.as_frame(value) is not None)
    return inputs.read_numbers(name, value) if ours else value


def _validate(estimator: Any, X: Any, y: Any, sample_weight: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """X, y and the weights. Missing values in rows of weight zero are filled in."""
    inputs.check_aligned({"X": X, "y": y, "sample_weight": sample_weight})
    labels = is_classifier(estimator)
    if labels and np.ma.is_masked(y):
        raise ValueError("y has a missing label; give every row one.")
    matrix, target = check_X_y(
        _plain("X", X),
        y if labels else _target(y, sample_weight),
        dtype=_FLOATS,
        ensure_all_finite=False,
        multi_output=True,
        ensure_min_samples=2,
        y_numeric=not labels,
        estimator=estimator,
    )
    validate_data(estimator, X, skip_check_array=True)
    return matrix, target, _weights(sample_weight, len(matrix), matrix.dtype)


def _target(y: Any, sample_weight: Any) -> Any:
    """A regressor's y, with zero for what is missing in a row of weight zero."""
    if y is None or sample_weight is None or (w := inputs.read_numbers("sample_weight", sample_weight)).all():
        return _plain("y", y)
    y = np.asarray(inputs.read_response(y, w)[0])
    return np.where(np.isfinite(y), y, 0)


def _weights(sample_weight: Any, rows: int, dtype: Any) -> np.ndarray:
    w = np.asarray(inputs.read_numbers("sample_weight", 1 if sample_weight is None else sample_weight), dtype)
    if w.shape not in [(), (rows,)]:
        raise ValueError(f"sample_weight must have shape ({rows},), but has shape {w.shape}.")
    return np.broadcast_to(w, rows)


def _new_rows(estimator: BaseEstimator, X: Any) -> np.ndarray:
    check_is_fitted(estimator)
    rows = check_array(_plain("X", X), dtype=_FLOATS, ensure_all_finite=False, estimator=estimator, input_name="X")
    validate_data(estimator, X, skip_check_array=True, reset=False)
    inputs.check_finite("X", rows, inputs.column_names(X))
    return rows


def _names(estimator: BaseEstimator) -> inputs.Names:
    return tuple(getattr(estimator, "feature_names_in_", ())) or None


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


class _Choice(NamedTuple):
    log_lam: Any
    alpha: np.ndarray
    score: np.ndarray
    converged: np.ndarray
    at_bound: np.ndarray


def _best_on_grid(
    smoother: Smoother, alphas: Any, per_target: bool, criterion: Any, options: dict[str, Any]
) -> _Choice:
    alphas = np.atleast_1d(np.asarray(alphas, float))
    if not np.all(alphas >= 0):
        raise ValueError(f"alphas must not be negative, but is {alphas}.")
    with np.errstate(divide="ignore"):
        grid = np.log(alphas)
    scores = np.asarray(path(smoother, grid, criterion, **options).scores).reshape(len(grid), -1)
    scores = scores if per_target else scores.mean(axis=1)
    if np.isnan(scores).all(axis=0).any():
        raise ValueError(f"The score is NaN at every one of alphas, which is {alphas}; try larger ones.")
    chosen, score = np.nanargmin(scores, axis=0), np.nanmin(scores, axis=0)
    log_lam, alpha = grid[chosen], alphas[chosen]
    if per_target and smoother.penalty_shape and grid.ndim == 1:
        log_lam = log_lam[:, None].repeat(smoother.penalty_count, 1)
    at_bound = (alpha == alphas.max(axis=0)).astype(int) - (alpha == alphas.min(axis=0))
    return _Choice(log_lam, alpha, score, np.ones(np.shape(score), bool), at_bound)


def _why_not_finite(estimator: Any, smoother: Smoother, choice: _Choice) -> str:
    if np.any(choice.score == -np.inf):
        return "the model fits y exactly, so its likelihood has no maximum. Use criterion='gcv'"
    if estimator.cv is not None:
        return "a fold holds the only rows of an unpenalised effect, such as a rare level. Merge it, or change cv"
    residuals = np.asarray(loo_residuals(smoother, choice.log_lam))
    undefined = np.isnan(residuals).reshape(len(residuals), -1).any(axis=1)
    rows = np.flatnonzero(undefined & (np.asarray(smoother.weights.values) > 0)).tolist()
    if estimator.criterion == "loo" and rows:
        return (
            f"rows {rows[:10]} have leverage 1, as the only row of a level does, so nothing predicts them once they "
            "are left out. Drop or merge them, or use criterion='gcv'"
        )
    return "the model has as many degrees of freedom as there are rows, or y is too large to square"


def _select(estimator: Any, smoother: Smoother, y: np.ndarray, alphas: Any = None, per_target: bool = False) -> Fit:
    """Choose λ, set the attributes that all the estimators have, and return the fit in NumPy."""
    if estimator.criterion not in _CRITERIA:
        raise ValueError(f"criterion must be one of {list(_CRITERIA)}, but is {estimator.criterion!r}.")
    criterion: Any = _CRITERIA[estimator.criterion] if estimator.cv is None else fold_cv
    options: dict[str, Any] = {} if estimator.cv is None else {"folds": _folds(estimator, y, len(smoother.response.y))}
    per_target = per_target and not smoother.one_target and smoother.response.y.shape[1] > 1
    if smoother.penalty_shape is None:
        choice = _Choice(
            None, np.empty(0), np.asarray(criterion(smoother, **options)), np.array(True), np.empty(0, int)
        )
    elif alphas is None:
        best = tune(smoother, criterion, per_target=per_target, **options)
        choice = _Choice(*map(np.asarray, (best.log_lam, best.lam, best.score, best.converged, best.at_bound)))
    else:
        choice = _best_on_grid(smoother, alphas, per_target, criterion, options)
    found = jax.tree.map(np.asarray, fit(smoother, choice.log_lam))
    finite = np.isfinite(choice.score) if per_target else np.isfinite(choice.score).all()
    if not finite.all():
        cause = _why_not_finite(estimator, smoother, choice)
        warnings.warn(f"The score is not finite, so it could not choose alpha: {cause}.", ConvergenceWarning, 3)
    elif not choice.converged.all():
        cause = "it ran out of steps, or stopped against undefined scores. Try another criterion, or a grid"
        warnings.warn(f"The search for alpha did not converge: {cause}.", ConvergenceWarning, 3)
    # scikit-learn divides a weighted sum of squares by the number of rows.
    scale = 1 if criterion is reml else float(smoother.weights.total) / len(y)
    estimator.alpha_, estimator.df_, estimator.at_bound_ = choice.alpha[()], found.df[()], choice.at_bound[()]
    estimator.best_score_ = -scale * (choice.score if per_target else float(choice.score.mean()))
    estimator.converged_ = choice.converged & finite if per_target else bool(choice.converged.all() and finite)
    return found


def _ridge(estimator: Any, X: np.ndarray, y: np.ndarray, w: np.ndarray, groups: Any = None) -> Smoother:
    rows, y, w = _padded(X, y.astype(X.dtype), w)
    try:
        return ridge(rows, y, weights=w, groups=groups, intercept=estimator.fit_intercept)
    except ValueError:
        # If a cell is at fault, reading X again with its columns' names gives the better message.
        inputs.fill_incomplete("X", rows, w, _names(estimator))
        raise


def _set_coefficients(estimator: Any, found: Fit, y: np.ndarray) -> None:
    estimator.coef_ = found.coef.T if found.coef.shape[1] > 1 else found.coef[:, 0]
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
        converged_: whether the search came to rest at a finite score. If not, `fit` gives a `ConvergenceWarning`.
        at_bound_: for each of `alpha_`, −1 if it is effectively zero or the least of `alphas`, +1 if it is
            effectively infinite or the largest, else 0.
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
        X, y, w = _validate(self, X, y, sample_weight)
        smoother = _ridge(self, X, y.reshape(len(y), -1), w, self.groups)
        _set_coefficients(self, _select(self, smoother, y, self.alphas, self.alpha_per_target), y)
        if self.alpha_per_target and y.shape[1:] == (1,):
            self.best_score_: Any = np.array([self.best_score_])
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
        y = self._coder.transform(y)
        _set_coefficients(self, _select(self, _ridge(self, X, y, w, self.groups), y, self.alphas), y)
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


def _default_length_scale(X: np.ndarray, w: np.ndarray) -> np.ndarray:
    X, w = X[w > 0], w[w > 0]
    spread = np.sqrt(X.shape[1] * np.average((X - np.average(X, 0, w)) ** 2, 0, w))
    return np.where(np.ptp(X, axis=0) > 0, spread, 1)


class KernelRidgeCV(MultiOutputMixin, RegressorMixin, BaseEstimator):
    """Kernel ridge regression with λ chosen by leave-one-out.

    Args:
        alphas, alpha_per_target, criterion, cv: as for `RidgeCV`.
        kernel: "rbf", "matern", "linear", "precomputed", or a function of two sets of rows.
        length_scale, nu: as for `jaxloo.matern`. The default length scale of each column is its standard
            deviation times the root of the number of columns.

    Attributes:
        alpha_, best_score_, df_, intercept_, converged_, at_bound_: as for `RidgeCV`.
        dual_coef_, X_fit_: as in scikit-learn's `KernelRidge`.
        coef_: for the linear kernel, as for `RidgeCV`. Predictions use these, which keep more digits.
    """

    alpha_: Any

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
            case "precomputed":
                return X
        if not callable(self.kernel):
            raise ValueError(
                f"kernel must be 'rbf', 'matern', 'linear', 'precomputed' or a function, but is {self.kernel!r}."
            )
        return np.asarray(self.kernel(X, self.X_fit_))

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        X, y, w = _validate(self, X, y, sample_weight)
        inputs.read_response(y, w)
        if self.kernel == "precomputed":
            self.X_fit_ = X.copy()
        else:
            self.X_fit_ = X = np.array(inputs.fill_incomplete("X", X, w, _names(self))[0])
        self.length_scale_ = _default_length_scale(X, w) if self.length_scale is None else self.length_scale
        if self.kernel == "linear":
            # XXᵀ would square the columns' distance from zero, and round their variation away.
            smoother = _ridge(self, X.astype(np.float64), y, w)
        else:
            check_kernel_memory(X, len(X))
            weights = None if sample_weight is None else w
            smoother = kernel_ridge(self._kernel(X), y.astype(X.dtype), weights=weights, intercept=self.fit_intercept)
        found = _select(self, smoother, y, self.alphas, self.alpha_per_target)
        self.dual_coef_, self.intercept_ = np.asarray(found.coef), found.intercept[()]
        if self.kernel == "linear":
            self.coef_, self.dual_coef_ = found.coef.T, self._linear_dual_coef(found, w)
        return self

    def _linear_dual_coef(self, found: Fit, w: np.ndarray) -> np.ndarray:
        """We/λ. At λ = 0 that is 0/0, and any that give the coefficients will do."""
        dual = (w * found.residuals[: len(w)].T).T / np.where(self.alpha_ > 0, self.alpha_, 1)
        if np.all(self.alpha_ > 0):
            return dual
        centred = self.X_fit_ - self.fit_intercept * np.average(self.X_fit_, 0, w.astype(np.float64))
        least = np.linalg.lstsq(centred.T * np.sqrt(w), found.coef)[0]
        return np.where(self.alpha_ > 0, dual, (np.sqrt(w) * least.T).T)

    def predict(self, X: Any) -> np.ndarray:
        X = _new_rows(self, X)
        if self.kernel == "linear":
            return (X @ self.coef_.T + self.intercept_).astype(np.result_type(X, self.X_fit_))
        return self._kernel(X) @ self.dual_coef_ + self.intercept_

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self.kernel == "precomputed"
        return tags


class AdditiveRegressor(RegressorMixin, BaseEstimator):
    """An additive model with a λ for each penalty.

    Args:
        terms: as for `jaxloo.additive`. By default a column of text, categories or booleans is a factor. One of
            numbers or times is a spline, or is linear if it has only two distinct values.
        k: the size of the default splines.
        criterion: "gcv", "loo" or "reml".
        cv: as for `RidgeCV`.

    Attributes:
        fit_: the `AdditiveFit`, for `term_df` and `partial`.
        alpha_, best_score_, df_, converged_, at_bound_: as for `RidgeCV`.
    """

    def __init__(self, terms: Any = None, *, k: int = 10, criterion: str = "gcv", cv: Any = None) -> None:
        self.terms = terms
        self.k = k
        self.criterion = criterion
        self.cv = cv

    def _data(self, X: Any, reset: bool) -> Any:
        if inputs.as_frame(X) is None:
            dtype = _FLOATS if self.terms is None else None
            array = check_array(X, dtype=dtype, ensure_all_finite=False, ensure_min_samples=1 + reset, estimator=self)
            X = np.ma.array(array, mask=X.mask) if np.ma.is_masked(X) else array
        return validate_data(self, X, skip_check_array=True, reset=reset)

    def _default_term(self, column: Any, values: Any, counted: np.ndarray) -> Term:
        cells = inputs.read_cells(f"Column {column!r}", values)
        kind = cells.values.dtype.kind
        if inputs.is_categorical(values) or kind == "b" or not (kind in "mM" or cells.holds_numbers):
            return factor(column)
        distinct = len(np.unique(cells.values[counted & ~cells.missing]))
        return spline(column, self.k) if distinct > 2 else linear(column)

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        if y is None:
            raise ValueError("AdditiveRegressor requires y to be passed, but the target y is None.")
        inputs.check_aligned({"X": X, "y": y, "sample_weight": sample_weight})
        X = self._data(X, reset=True)
        y = check_array(_target(y, sample_weight), ensure_2d=False, dtype=_FLOATS, input_name="y")
        y = column_or_1d(y, warn=True)
        w = _weights(sample_weight, len(y), y.dtype)
        inputs.read_response(y, w, len(X))
        table, columns = read_table("X", X), inputs.column_names(X) or range(X.shape[1])
        terms = [self._default_term(c, table[c], w > 0) for c in columns] if self.terms is None else self.terms
        self.fit_ = _select(self, additive(X, y, terms, weights=w), y)
        return self

    def predict(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return np.asarray(self.fit_.predict(self._data(X, reset=False)))
