"""Estimators for scikit-learn. This module needs the `sklearn` extra."""

import warnings
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple, Self, TypeAlias

import jax
import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin, RegressorMixin, is_classifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import BaseCrossValidator, check_cv
from sklearn.preprocessing import LabelBinarizer
from sklearn.utils import Tags
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, check_X_y, column_or_1d, validate_data

from jaxloo import _inputs as inputs
from jaxloo._contract.smoother import Smoother
from jaxloo._core.small import padded_to, rounded_up
from jaxloo._core.types import ArrayLike
from jaxloo._inputs.data import check_kernel_memory
from jaxloo._models.additive.model import additive
from jaxloo._models.additive.protocol import Column, Term
from jaxloo._models.additive.table import read_table
from jaxloo._models.additive.terms import factor, linear, spline
from jaxloo._models.constructors import kernel_ridge, ridge
from jaxloo._models.kernel_functions import matern, rbf
from jaxloo._scores.built_in import Criterion
from jaxloo._scores.criteria import gcv, loo, loo_residuals, reml
from jaxloo._scores.fit import Fit
from jaxloo._scores.fitting import fit
from jaxloo._scores.folds import fold_cv
from jaxloo._scores.paths import path
from jaxloo._tuning.tune import tune

Splits: TypeAlias = int | BaseCrossValidator | Iterable[tuple[ArrayLike, ArrayLike]] | None

_FLOATS = [np.float64, np.float32]
# Selecting features and cross-validating both fit many shapes, and compiling for one takes as long as hundreds of
# small fits. So small data is padded to a few shapes. The limits count the padded cells of X and y.
_SMALL_CELLS = 2**18  # for columns: a zero one costs the factorisation a few more passes over the rows
_TINY_CELLS = 2**16  # for rows, which may double: a fit this small spends most of its time in Python anyway
_LEAST_ROWS = 64  # twice the fewest columns, so that the padded problem is tall


class _Score(NamedTuple):
    criterion: Criterion
    is_mean: bool = True  # of the rows' errors, which scikit-learn divides by their number and not by their weight


_SCORES = {"loo": _Score(loo), "gcv": _Score(gcv), "reml": _Score(reml, is_mean=False)}


class _Choice(NamedTuple):
    log_lam: np.ndarray | None
    alpha: np.ndarray
    score: np.ndarray
    converged: np.ndarray
    at_bound: np.ndarray


def _plain(name: str, value: ArrayLike) -> ArrayLike:
    """jaxloo reads frames, so that errors name the column, and masked arrays, whose masks scikit-learn drops."""
    ours = np.ma.is_masked(value) or (name == "X" and inputs.as_frame(value) is not None)
    return inputs.read_numbers(name, value) if ours else value


def _target(y: ArrayLike, sample_weight: ArrayLike) -> ArrayLike:
    """A regressor's y, with zero for what is missing in a row of weight zero."""
    if y is None or sample_weight is None:
        return _plain("y", y)
    if (w := np.asarray(inputs.read_numbers("sample_weight", sample_weight))).all():
        return _plain("y", y)
    y = np.asarray(inputs.read_response(y, w).y)
    return np.where(np.isfinite(y), y, 0)


def _weights(sample_weight: ArrayLike, rows: int, dtype: np.dtype) -> np.ndarray:
    w = np.asarray(inputs.read_numbers("sample_weight", 1 if sample_weight is None else sample_weight), dtype)
    if w.shape not in [(), (rows,)]:
        raise ValueError(f"sample_weight must have shape ({rows},), but has shape {w.shape}.")
    return np.broadcast_to(w, rows)


def _best_on_grid(
    smoother: Smoother, alphas: ArrayLike, per_target: bool, criterion: Criterion, **options: np.ndarray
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


def _choose(
    smoother: Smoother, alphas: ArrayLike, per_target: bool, criterion: Criterion, **options: np.ndarray
) -> _Choice:
    if smoother.penalty_shape is None:
        return _Choice(None, np.empty(0), np.asarray(criterion(smoother, **options)), np.array(True), np.empty(0, int))
    if alphas is not None:
        return _best_on_grid(smoother, alphas, per_target, criterion, **options)
    best = tune(smoother, criterion, per_target=per_target, **options)  # type: ignore[arg-type]
    log_lam = np.asarray(best.log_lam)
    return _Choice(log_lam, np.exp(log_lam), *map(np.asarray, (best.score, best.converged, best.at_bound)))


class _Estimator(BaseEstimator):
    """What the estimators share: reading the data, and choosing λ."""

    criterion: str
    cv: Splits

    @property
    def _names(self) -> inputs.Names:
        return tuple(getattr(self, "feature_names_in_", ())) or None

    def _read(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """X, y and the weights. A missing y in a row of weight zero is filled in."""
        inputs.check_aligned({"X": X, "y": y, "sample_weight": sample_weight})
        labels = is_classifier(self)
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
            estimator=self,
        )
        validate_data(self, X, skip_check_array=True)
        return matrix, target, _weights(sample_weight, len(matrix), matrix.dtype)

    def _read_new(self, X: ArrayLike) -> np.ndarray:
        check_is_fitted(self)
        rows = check_array(_plain("X", X), dtype=_FLOATS, ensure_all_finite=False, estimator=self, input_name="X")
        validate_data(self, X, skip_check_array=True, reset=False)
        inputs.check_finite("X", rows, inputs.column_names(X))
        return rows

    def _folds(self, y: np.ndarray) -> np.ndarray:
        """A label for each row, from `cv`."""
        classes = np.unique(y, axis=0, return_inverse=True)[1].ravel() if is_classifier(self) else y
        splits = check_cv(self.cv, classes, classifier=is_classifier(self)).split(y, classes)
        labels, times_tested, trains_on_the_rest = np.zeros(len(y), int), np.zeros(len(y), int), True
        for fold, (train, test) in enumerate(splits):
            labels[test] = fold
            times_tested[test] += 1
            trains_on_the_rest &= len(train) + len(test) == len(y)
        if np.any(times_tested != 1) or not trains_on_the_rest:
            raise ValueError("cv must test each row once and train on all the others, as KFold does.")
        return labels

    def _select(self, smoother: Smoother, y: np.ndarray, alphas: ArrayLike = None, per_target: bool = False) -> Fit:
        """Choose λ, set the attributes that all the estimators have, and return the fit in NumPy."""
        if self.criterion not in _SCORES:
            raise ValueError(f"criterion must be one of {list(_SCORES)}, but is {self.criterion!r}.")
        score, options = (
            (_SCORES[self.criterion], {}) if self.cv is None else (_Score(fold_cv), {"folds": self._folds(y)})
        )
        per_target = per_target and smoother.response.y.shape[1] > 1
        choice = _choose(smoother, alphas, per_target, score.criterion, **options)
        fitted = jax.tree.map(np.asarray, fit(smoother, choice.log_lam))
        finite = np.isfinite(choice.score) if per_target else np.isfinite(choice.score).all()
        if not finite.all():
            cause = self._why_not_finite(smoother, choice)
            warnings.warn(f"The score is not finite, so it could not choose alpha: {cause}.", ConvergenceWarning, 3)
        elif not choice.converged.all():
            cause = "it ran out of steps, or stopped against undefined scores. Try another criterion, or a grid"
            warnings.warn(f"The search for alpha did not converge: {cause}.", ConvergenceWarning, 3)
        scale = float(smoother.weights.total) / len(y) if score.is_mean else 1
        self.alpha_, self.df_, self.at_bound_ = choice.alpha[()], fitted.df[()], choice.at_bound[()]
        self.best_score_ = -scale * (choice.score if per_target else float(choice.score.mean()))
        self.converged_ = choice.converged & finite if per_target else bool(choice.converged.all() and finite)
        return fitted

    def _why_not_finite(self, smoother: Smoother, choice: _Choice) -> str:
        if np.any(choice.score == -np.inf):
            return "the model fits y exactly, so its likelihood has no maximum. Use criterion='gcv'"
        if self.cv is not None:
            return "a fold holds the only rows of an unpenalised effect, such as a rare level. Merge it, or change cv"
        residuals = np.asarray(loo_residuals(smoother, choice.log_lam))
        undefined = np.isnan(residuals).reshape(len(residuals), -1).any(axis=1)
        rows = np.flatnonzero(undefined & (np.asarray(smoother.weights.values) > 0)).tolist()
        if self.criterion == "loo" and rows:
            return (
                f"rows {rows[:10]} have leverage 1, as the only row of a level does, so nothing predicts them once "
                "they are left out. Drop or merge them, or use criterion='gcv'"
            )
        return "the model has as many degrees of freedom as there are rows, or y is too large to square"


def _padded_shape(n: int, p: int, targets: int, add_rows: bool) -> tuple[int, int]:
    """The shape to fit in place of (n, p). Large or wide data keeps its own."""
    rows, columns = max(_LEAST_ROWS, 2 ** (n - 1).bit_length()), rounded_up(p)
    rows = rows if add_rows and rows * (columns + targets) <= _TINY_CELLS else n
    return (rows, columns) if columns < rows and rows * (columns + targets) <= _SMALL_CELLS else (n, p)


class _RidgeEstimator(_Estimator):
    """An estimator that is, or can be, a ridge regression on the columns of X."""

    fit_intercept: bool

    def _ridge(self, X: np.ndarray, y: np.ndarray, w: np.ndarray, groups: ArrayLike = None) -> Smoother:
        """It may have more columns than X, all zero, and more rows, of weight zero."""
        y = y.astype(X.dtype)
        # The library pads folds better than rows that belong to one would.
        rows, columns = _padded_shape(len(X), X.shape[1], targets=y[0].size, add_rows=self.cv is None)
        if groups is not None:
            # The zero columns join the largest group, whose size is the likeliest to set the shapes.
            groups = inputs.read_labels("groups", groups, X.shape[1])[1]
            groups = padded_to(groups, columns, int(np.bincount(groups).argmax()))
        if (rows, columns) != X.shape:
            X, y, w = (np.asarray(padded_to(a, rows)) for a in (padded_to(X, columns, axis=1), y, w))
        try:
            return ridge(X, y, weights=w, groups=groups, intercept=self.fit_intercept)
        except ValueError:
            # If a cell is at fault, reading X again with its columns' names gives the better message.
            inputs.fill_incomplete("X", X, w, self._names)
            raise

    def _set_coefficients(self, fitted: Fit, y: np.ndarray) -> None:
        coef = np.asarray(fitted.coef)[: self.n_features_in_]
        self.coef_ = coef.T if coef.shape[1] > 1 else coef[:, 0]
        self.intercept_ = (fitted.intercept if y.ndim == 2 else fitted.intercept[0]) if self.fit_intercept else 0.0

    def _linear_predictions(self, X: ArrayLike) -> np.ndarray:
        return self._read_new(X) @ self.coef_.T + self.intercept_


class RidgeCV(MultiOutputMixin, RegressorMixin, _RidgeEstimator):
    """Ridge regression, which minimises Σwᵢ(yᵢ − b − xᵢᵀβ)² + λ‖β‖², with λ chosen by leave-one-out.

    Args:
        alphas: the values to choose among, as in scikit-learn. By default λ is tuned continuously.
        fit_intercept: whether to add the unpenalised constant b.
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

    >>> from jaxloo.sklearn import RidgeCV
    >>> model = RidgeCV([0.1, 10]).fit([[0], [1], [2], [3]], [1, 3, 5, 7])
    >>> float(model.alpha_), round(float(model.coef_[0]), 2)
    (0.1, 1.96)
    """

    def __init__(
        self,
        alphas: ArrayLike = None,
        *,
        fit_intercept: bool = True,
        groups: ArrayLike = None,
        alpha_per_target: bool = False,
        criterion: str = "loo",
        cv: Splits = None,
    ) -> None:
        self.alphas = alphas
        self.fit_intercept = fit_intercept
        self.groups = groups
        self.alpha_per_target = alpha_per_target
        self.criterion = criterion
        self.cv = cv

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike = None) -> Self:
        X, y, w = self._read(X, y, sample_weight)
        smoother = self._ridge(X, y.reshape(len(y), -1), w, self.groups)
        self._set_coefficients(self._select(smoother, y, self.alphas, self.alpha_per_target), y)
        if self.alpha_per_target and y.shape[1:] == (1,):
            self.best_score_ = np.array([self.best_score_])
        return self

    def predict(self, X: ArrayLike) -> np.ndarray:
        return self._linear_predictions(X)


class RidgeClassifierCV(ClassifierMixin, _RidgeEstimator):
    """`RidgeCV` on labels coded as ±1, one column for each class if there are more than two.

    Args:
        alphas, fit_intercept, groups, criterion, cv: as for `RidgeCV`.
        class_weight: as in scikit-learn.

    Attributes:
        classes_: as in scikit-learn.
        alpha_, coef_, intercept_, best_score_, df_, converged_, at_bound_: as for `RidgeCV`.

    >>> from jaxloo.sklearn import RidgeClassifierCV
    >>> model = RidgeClassifierCV([0.1, 10]).fit([[0], [1], [2], [3]], ["low", "low", "high", "high"])
    >>> model.predict([[0.5], [4]]).tolist()
    ['low', 'high']
    """

    def __init__(
        self,
        alphas: ArrayLike = None,
        *,
        fit_intercept: bool = True,
        groups: ArrayLike = None,
        class_weight: dict[Hashable, float] | str | None = None,
        criterion: str = "loo",
        cv: Splits = None,
    ) -> None:
        self.alphas = alphas
        self.fit_intercept = fit_intercept
        self.groups = groups
        self.class_weight = class_weight
        self.criterion = criterion
        self.cv = cv

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike = None) -> Self:
        X, y, w = self._read(X, y, sample_weight)
        check_classification_targets(y)
        self._coder = LabelBinarizer(neg_label=-1).fit(y)
        y = y if self._coder.y_type_.startswith("multilabel") else column_or_1d(y, warn=True)
        self.classes_ = self._coder.classes_
        if self.class_weight is not None:
            w = w * compute_sample_weight(self.class_weight, y).astype(w.dtype)
        y = self._coder.transform(y)
        self._set_coefficients(self._select(self._ridge(X, y, w, self.groups), y, self.alphas), y)
        return self

    def decision_function(self, X: ArrayLike) -> np.ndarray:
        return self._linear_predictions(X)

    def predict(self, X: ArrayLike) -> np.ndarray:
        scores = self.decision_function(X)
        return self._coder.inverse_transform(scores.reshape(len(scores), -1), threshold=0)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


def _default_length_scale(X: np.ndarray, w: np.ndarray) -> np.ndarray:
    X, w = X[w > 0], w[w > 0]
    spread = np.sqrt(X.shape[1] * np.average((X - np.average(X, 0, w)) ** 2, 0, w))
    return np.where(np.ptp(X, axis=0) > 0, spread, 1)


class KernelRidgeCV(MultiOutputMixin, RegressorMixin, _RidgeEstimator):
    """Kernel ridge regression, ŷ = b + Ka with the penalty λ·aᵀKa, and with λ chosen by leave-one-out.

    Args:
        alphas, fit_intercept, alpha_per_target, criterion, cv: as for `RidgeCV`.
        kernel: "rbf", "matern", "linear", "precomputed", or a function of two sets of rows.
        length_scale, nu: as for `jaxloo.matern`. The default length scale of each column is its standard
            deviation times the root of the number of columns.

    Attributes:
        alpha_, best_score_, df_, intercept_, converged_, at_bound_: as for `RidgeCV`.
        dual_coef_, X_fit_: as in scikit-learn's `KernelRidge`.
        coef_: for the linear kernel, as for `RidgeCV`. Predictions use these, which keep more digits.

    >>> from jaxloo.sklearn import KernelRidgeCV
    >>> model = KernelRidgeCV([0.1, 10], kernel="linear").fit([[0], [1], [2], [3]], [1, 3, 5, 7])
    >>> round(float(model.predict([[1.5]])[0]), 2)
    4.0
    """

    def __init__(
        self,
        alphas: ArrayLike = None,
        *,
        kernel: str | Callable[[np.ndarray, np.ndarray], ArrayLike] = "rbf",
        length_scale: ArrayLike = None,
        nu: float = 2.5,
        fit_intercept: bool = True,
        alpha_per_target: bool = False,
        criterion: str = "loo",
        cv: Splits = None,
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

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike = None) -> Self:
        X, y, w = self._read(X, y, sample_weight)
        inputs.read_response(y, w)
        if self.kernel == "precomputed":
            self.X_fit_ = X.copy()
        else:
            self.X_fit_ = X = np.array(inputs.fill_incomplete("X", X, w, self._names)[0])
        self.length_scale_ = _default_length_scale(X, w) if self.length_scale is None else self.length_scale
        if self.kernel == "linear":
            # XXᵀ would square the columns' distance from zero, and round their variation away.
            smoother = self._ridge(X.astype(np.float64), y, w)
        else:
            check_kernel_memory(X, len(X))
            weights = None if sample_weight is None else w
            smoother = kernel_ridge(self._kernel(X), y.astype(X.dtype), weights=weights, intercept=self.fit_intercept)
        fitted = self._select(smoother, y, self.alphas, self.alpha_per_target)
        self.dual_coef_, self.intercept_ = np.asarray(fitted.coef), fitted.intercept[()]
        if self.kernel == "linear":
            self.coef_ = np.asarray(fitted.coef)[: X.shape[1]].T
            self.dual_coef_ = self._linear_dual_coef(np.asarray(fitted.residuals)[: len(X)], w)
        return self

    def _linear_dual_coef(self, residuals: np.ndarray, w: np.ndarray) -> np.ndarray:
        """We/λ. At λ = 0 that is 0/0, and any that give the coefficients will do."""
        dual = (w * residuals.T).T / np.where(self.alpha_ > 0, self.alpha_, 1)
        if np.all(self.alpha_ > 0):
            return dual
        centred = self.X_fit_ - self.fit_intercept * np.average(self.X_fit_, 0, w.astype(np.float64))
        least = np.linalg.lstsq(centred.T * np.sqrt(w), self.coef_.T)[0]
        return np.where(self.alpha_ > 0, dual, (np.sqrt(w) * least.T).T)

    def predict(self, X: ArrayLike) -> np.ndarray:
        X = self._read_new(X)
        if self.kernel == "linear":
            return (X @ self.coef_.T + self.intercept_).astype(np.result_type(X, self.X_fit_))
        return self._kernel(X) @ self.dual_coef_ + self.intercept_

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self.kernel == "precomputed"
        return tags


class AdditiveRegressor(RegressorMixin, _Estimator):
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

    >>> from jaxloo.sklearn import AdditiveRegressor
    >>> model = AdditiveRegressor().fit([[0], [0], [1], [1]], [1, 3, 5, 7])
    >>> model.fit_.terms, round(float(model.predict([[1]])[0]), 2)
    (('linear(0)',), 6.0)
    """

    def __init__(
        self, terms: Iterable[Term] | None = None, *, k: int = 10, criterion: str = "gcv", cv: Splits = None
    ) -> None:
        self.terms = terms
        self.k = k
        self.criterion = criterion
        self.cv = cv

    def _data(self, X: ArrayLike, reset: bool) -> ArrayLike:
        if inputs.as_frame(X) is None:
            dtype = _FLOATS if self.terms is None else None
            array = check_array(X, dtype=dtype, ensure_all_finite=False, ensure_min_samples=1 + reset, estimator=self)
            X = np.ma.array(array, mask=X.mask) if np.ma.is_masked(X) else array
        return validate_data(self, X, skip_check_array=True, reset=reset)

    def _default_term(self, column: Column, values: ArrayLike, counted: np.ndarray) -> Term:
        cells = inputs.read_cells(f"Column {column!r}", values)
        kind = cells.values.dtype.kind
        if inputs.is_categorical(values) or kind == "b" or not (kind in "mM" or cells.holds_numbers):
            return factor(column)
        distinct = len(np.unique(cells.values[counted & ~cells.missing]))
        return spline(column, self.k) if distinct > 2 else linear(column)

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike = None) -> Self:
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
        self.fit_ = self._select(additive(X, y, terms, weights=w), y)
        return self

    def predict(self, X: ArrayLike) -> np.ndarray:
        check_is_fitted(self)
        return np.asarray(self.fit_.predict(self._data(X, reset=False)))
