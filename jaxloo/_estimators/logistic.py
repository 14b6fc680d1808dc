"""`LogisticRegressionCV`."""

from numbers import Integral
from typing import Self

import numpy as np
from scipy.special import expit, softmax
from sklearn.utils.validation import column_or_1d

from jaxloo import _inputs as inputs
from jaxloo._core.types import ArrayLike
from jaxloo._estimators.classes import ClassWeight, LikelihoodClassifier
from jaxloo._estimators.held_out import Scorer
from jaxloo._estimators.linear import LinearEstimator
from jaxloo._estimators.problem import Problem
from jaxloo._estimators.reading import Matrix, read_grid
from jaxloo._estimators.splits import CV
from jaxloo._scores.fit import Fit

_DECADES = (-4, 4)  # of the grid that a count of Cs stands for in scikit-learn


class LogisticRegressionCV(LinearEstimator, LikelihoodClassifier):
    """Logistic regression, which minimises C·Σwᵢ·log lossᵢ + ½‖β‖², with C = 1/λ chosen by leave-one-out.

    With more than two classes it is multinomial. Each row is left out by one Newton step from the full fit.

    Args:
        Cs: the values to choose among, or how many to take from 1e-4 to 1e4. By default C is tuned continuously.
        fit_intercept, groups, criterion: as for `RidgeCV`.
        class_weight: as in scikit-learn's `LogisticRegression`.
        scoring, cv: as for `RidgeCV`. The default score is minus the log loss.

    Attributes:
        classes_, coef_, intercept_: as in scikit-learn's `LogisticRegression`.
        C_: 1/`alpha_`, one number or one for each group.
        best_score_: minus the mean log loss of the rows left out, or the result of `scoring`.
        alpha_, df_, converged_, at_bound_: as for `RidgeCV`. So `at_bound_` is +1 where C is least.

    >>> from jaxloo.sklearn import LogisticRegressionCV
    >>> model = LogisticRegressionCV([1.0]).fit([[0], [1], [2], [3]], ["low", "low", "high", "high"])
    >>> model.classes_.tolist(), model.predict_proba([[1.5], [3]]).round(2).tolist()
    (['high', 'low'], [[0.5, 0.5], [0.81, 0.19]])
    """

    def __init__(
        self,
        Cs: ArrayLike = None,
        *,
        fit_intercept: bool = True,
        groups: ArrayLike = None,
        class_weight: ClassWeight = None,
        criterion: str = "loo",
        scoring: str | Scorer | None = None,
        cv: CV = None,
    ) -> None:
        self.Cs = Cs
        self.fit_intercept = fit_intercept
        self.groups = groups
        self.class_weight = class_weight
        self.criterion = criterion
        self.scoring = scoring
        self.cv = cv

    def _grid(self) -> np.ndarray | None:
        if isinstance(self.Cs, Integral):
            return np.logspace(*_DECADES, inputs.check_count("Cs", self.Cs, 1))  # type: ignore[arg-type]
        if self.Cs is not None and not np.all(np.isfinite(Cs := read_grid("Cs", self.Cs)) & (Cs > 0)):
            raise ValueError(f"Cs must be positive and finite, but is {Cs}.")
        return None if self.Cs is None else Cs

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike = None, **metadata: ArrayLike) -> Self:
        matrix, y, w = self._read(X, y, sample_weight)
        y, Cs = column_or_1d(y, warn=True), self._grid()
        codes, w = self._read_classes(y, w)
        coded = codes if self._family == "binomial" else np.eye(len(self.classes_))[codes]
        problem, routed = self._problem(matrix, y, coded, w, self._family), self._route(X, y, sample_weight, metadata)
        choice = self._choose(problem, problem.smoother(), None if Cs is None else 1 / Cs, routed)
        self._set_fit(problem, self._adopt(choice))
        self.coef_, self.intercept_ = self.coef_.astype(matrix.dtype), np.asarray(self.intercept_, matrix.dtype)
        # 1/(1/C) is not always C.
        self.C_ = 1 / self.alpha_ if Cs is None else Cs[(1 / Cs == self.alpha_).reshape(len(Cs), -1).all(1).argmax()]
        return self

    def _set_fit(self, problem: Problem, fitted: Fit) -> None:
        self.coef_, self.intercept_ = problem.coef(fitted).T, np.atleast_1d(fitted.intercept)

    def _mean(self, link: np.ndarray) -> np.ndarray:
        return expit(link) if self._family == "binomial" else softmax(link, axis=1)

    def _default_score(self, X: Matrix, y: np.ndarray, **metadata: ArrayLike) -> float:
        own = self.predict_log_proba(X)[np.arange(len(y)), np.searchsorted(self.classes_, y)]
        return np.average(own, weights=metadata.get("sample_weight"))
