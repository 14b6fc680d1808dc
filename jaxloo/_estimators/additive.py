"""`AdditiveRegressor` and `AdditiveClassifier`."""

from collections.abc import Iterable
from typing import Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import Tags
from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d, validate_data

from jaxloo import _inputs as inputs
from jaxloo._contract.family import Family
from jaxloo._core.types import ArrayLike
from jaxloo._estimators.base import Estimator
from jaxloo._estimators.classes import ClassWeight, LikelihoodClassifier
from jaxloo._estimators.reading import FLOATS, check_unmasked, read_target, read_weights
from jaxloo._estimators.splits import CV
from jaxloo._models.additive.model import additive
from jaxloo._models.additive.protocol import Column, Term
from jaxloo._models.additive.table import read_table
from jaxloo._models.additive.terms import factor, linear, spline
from jaxloo._models.glm.families import LogLink, read_family


class _Additive(Estimator):
    terms: Iterable[Term] | None
    k: int
    select: bool

    def _data(self, X: ArrayLike, reset: bool) -> ArrayLike:
        if inputs.as_frame(X) is None:
            dtype = FLOATS if self.terms is None else None
            array = check_array(X, dtype=dtype, ensure_all_finite=False, ensure_min_samples=1 + reset, estimator=self)
            X = np.ma.array(array, mask=X.mask) if np.ma.is_masked(X) else array
        return validate_data(self, X, skip_check_array=True, reset=reset)

    def _training_data(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike) -> ArrayLike:
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        inputs.check_aligned({"X": X, "y": y, "sample_weight": sample_weight})
        return self._data(X, reset=True)

    def _new_data(self, X: ArrayLike) -> ArrayLike:
        check_is_fitted(self)
        return self._data(X, reset=False)

    def _terms(self, X: ArrayLike, y: np.ndarray, w: np.ndarray) -> Iterable[Term]:
        inputs.read_response(y, w, len(X))
        if self.terms is not None:
            return self.terms
        table, columns = read_table("X", X), inputs.column_names(X) or range(X.shape[1])
        return [self._default_term(column, table[column], w > 0) for column in columns]  # type: ignore[arg-type]

    def _default_term(self, column: Column, values: ArrayLike, counted: np.ndarray) -> Term:
        cells = inputs.read_cells(f"Column {column!r}", values)
        kind = cells.values.dtype.kind
        if inputs.is_categorical(values) or kind == "b" or not (kind in "mM" or cells.holds_numbers):
            return factor(column, random=self.select)
        distinct = len(np.unique(cells.values[counted & ~cells.missing]))
        if distinct > 2:
            return spline(column, self.k)
        return factor(column, random=True) if self.select else linear(column)


class AdditiveRegressor(RegressorMixin, _Additive):
    """An additive model with a λ for each penalty, for measurements, counts, rates or proportions.

    Args:
        terms: as for `jaxloo.additive`. By default a column of text, categories or booleans is a factor. One of
            numbers or times is a spline, or is linear if it has only two distinct values.
        k: the size of the default splines.
        family: as for `jaxloo.additive`. `fit`, `predict` and `score` take its `offset`.
        select: as for `jaxloo.additive`. The default factors and lines then become random effects, so that
            every term is penalised.
        criterion: "gcv", "loo" or "reml". The default is that of `jaxloo.tune` for the family.
        cv: as for `KernelRidgeCV`.

    Attributes:
        fit_: the `AdditiveFit`, for `term_df`, `partial` and `family`.
        alpha_, best_score_, df_, converged_, at_bound_: as for `RidgeCV`, with the deviance as the squared error.

    >>> from jaxloo.sklearn import AdditiveRegressor
    >>> model = AdditiveRegressor().fit([[0], [0], [1], [1]], [1, 3, 5, 7])
    >>> model.fit_.terms, round(float(model.predict([[1]])[0]), 2)
    (('linear(0)',), 6.0)
    """

    def __init__(
        self,
        terms: Iterable[Term] | None = None,
        *,
        k: int = 10,
        family: Family | str = "gaussian",
        select: bool = False,
        criterion: str | None = None,
        cv: CV = None,
    ) -> None:
        self.terms = terms
        self.k = k
        self.family = family
        self.select = select
        self.criterion = criterion
        self.cv = cv

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike = None,
        offset: ArrayLike = None,
        **metadata: ArrayLike,
    ) -> Self:
        if (family := read_family(self.family)) is not None and family.has_classes:
            raise ValueError("The multinomial family predicts classes; use AdditiveClassifier.")
        data = self._training_data(X, y, sample_weight)
        y = check_array(read_target(y, sample_weight), ensure_2d=False, dtype=FLOATS, input_name="y")
        y = column_or_1d(y, warn=True)
        w = read_weights(sample_weight, len(y), y.dtype)
        terms, splits = self._terms(data, y, w), self._route(X, y, sample_weight, metadata).splits
        smoother = additive(data, y, terms, weights=w, select=self.select, family=self.family, offset=offset)
        self.fit_ = self._adopt(self._by_criterion(smoother, splits))
        return self

    def predict(self, X: ArrayLike, offset: ArrayLike = None) -> np.ndarray:
        """The mean of y."""
        data = self._new_data(X)
        inputs.check_aligned({"X": data, "offset": offset})
        return np.asarray(self.fit_.predict(data, offset))

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike = None, offset: ArrayLike = None) -> float:
        """R²."""
        return r2_score(y, self.predict(X, offset), sample_weight=sample_weight)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = self.family in ("poisson", "gamma") or isinstance(self.family, LogLink)
        return tags


class AdditiveClassifier(LikelihoodClassifier, _Additive):
    """An additive model of the log odds: binomial for two classes, and multinomial for more.

    Args:
        terms, k, cv: as for `AdditiveRegressor`.
        select: as for `AdditiveRegressor`. Without it, a column that separates the classes is an error.
        class_weight: as for `LogisticRegressionCV`.
        criterion: "loo", "gcv" or "reml". Where the classes separate, REML may fall all the way to λ = 0.

    Attributes:
        fit_: the `AdditiveFit`, whose y is each label's position in `classes_`.
        classes_, alpha_, best_score_, df_, converged_, at_bound_: as for `LogisticRegressionCV`.

    >>> from jaxloo.sklearn import AdditiveClassifier
    >>> model = AdditiveClassifier().fit([[x] for x in range(30)], ["out"] * 10 + ["in"] * 10 + ["out"] * 10)
    >>> model.predict([[3], [15], [26]]).tolist()
    ['out', 'in', 'out']
    """

    def __init__(
        self,
        terms: Iterable[Term] | None = None,
        *,
        k: int = 10,
        select: bool = True,
        class_weight: ClassWeight = None,
        criterion: str = "loo",
        cv: CV = None,
    ) -> None:
        self.terms = terms
        self.k = k
        self.select = select
        self.class_weight = class_weight
        self.criterion = criterion
        self.cv = cv

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike = None, **metadata: ArrayLike) -> Self:
        data = self._training_data(X, y, sample_weight)
        y = column_or_1d(check_array(check_unmasked(y), ensure_2d=False, dtype=None, input_name="y"), warn=True)
        codes, w = self._read_classes(y, read_weights(sample_weight, len(y), np.dtype(np.float64)))
        terms, splits = self._terms(data, codes, w), self._route(X, y, sample_weight, metadata).splits
        smoother = additive(data, codes, terms, weights=w, select=self.select, family=self._family)
        self.fit_ = self._adopt(self._by_criterion(smoother, splits))
        return self

    def _link(self, X: ArrayLike) -> np.ndarray:
        data = self._new_data(X)
        return np.asarray(self.fit_.predict(data, scale="link"))
