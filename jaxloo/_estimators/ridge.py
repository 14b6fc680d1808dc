"""`RidgeCV` and `RidgeClassifierCV`."""

from typing import Self

import numpy as np
from scipy.special import log_expit, log_softmax
from sklearn.base import ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.preprocessing import LabelBinarizer
from sklearn.utils import Tags
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import column_or_1d

from jaxloo import _inputs as inputs
from jaxloo._contract.smoother import Smoother
from jaxloo._core.types import ArrayLike
from jaxloo._estimators.base import Routed
from jaxloo._estimators.choice import Choice, log_of
from jaxloo._estimators.classes import ClassWeight, logits_of, softmax_scale
from jaxloo._estimators.held_out import Scorer
from jaxloo._estimators.linear import LinearEstimator
from jaxloo._estimators.problem import Problem
from jaxloo._estimators.reading import read_grid
from jaxloo._estimators.splits import CV, Split
from jaxloo._scores.criteria import loo_predictions, loo_residuals
from jaxloo._scores.dispatch import only_target
from jaxloo._scores.fit import Fit

_GCV_MODES = [None, "auto", "svd", "eigen"]


class _Ridge(LinearEstimator):
    alphas: ArrayLike
    store_cv_results: bool

    def _fit(self, problem: Problem, routed: Routed, dtype: np.dtype) -> Choice:
        alphas = None if self.alphas is None else read_grid("alphas", self.alphas)
        if inputs.check_flag("store_cv_results", self.store_cv_results) and self.cv is not None:
            raise ValueError("cv!=None and store_cv_results=True are incompatible: it stores leave-one-out results.")
        choice = self._choose(problem, problem.smoother(), alphas, routed)
        self._set_fit(problem, self._adopt(choice))
        self.coef_ = self.coef_.astype(dtype, copy=False)
        self.intercept_ = np.asarray(self.intercept_, dtype)[()] if self.fit_intercept else 0.0
        if self.store_cv_results:
            points = [choice.log_lam] if alphas is None else log_of(alphas)
            results = np.stack([self._loo_results(problem, choice.smoother, x) for x in points], -1, dtype=dtype)
            self.cv_results_ = results[:, 0] if self._is_flat(problem) else results
        return choice

    def _loo_results(self, problem: Problem, smoother: Smoother, log_lam: ArrayLike) -> np.ndarray:
        if self.scoring is None:
            return problem.w[:, None] * np.asarray(loo_residuals(smoother, log_lam)) ** 2
        return np.asarray(loo_predictions(smoother, log_lam))

    def _is_flat(self, problem: Problem) -> bool:
        """Whether scikit-learn gives the intercept and `cv_results_` no axis of targets."""
        return False

    def _set_fit(self, problem: Problem, fitted: Fit) -> None:
        coef, intercept = problem.coef(fitted), np.asarray(fitted.intercept)
        self.coef_ = coef.T if coef.shape[1] > 1 else coef[:, 0]
        self.intercept_ = intercept[0] if self._is_flat(problem) else intercept


class RidgeCV(MultiOutputMixin, RegressorMixin, _Ridge):
    """Ridge regression, which minimises Σwᵢ(yᵢ − b − xᵢᵀβ)² + λ‖β‖², with λ chosen by leave-one-out.

    Args:
        alphas: the values to choose among, as in scikit-learn. By default λ is tuned continuously.
        fit_intercept: whether to add the unpenalised constant b.
        groups: a label for each column; each label gets its own λ. The `groups` of `fit` label rows, for `cv`.
        alpha_per_target: give each target its own λ.
        criterion: "loo", "gcv" or "reml".
        scoring: a scikit-learn scorer or its name, to judge the predictions of the rows left out.
        cv: a number of folds, a splitter or a list of splits, to maximise their mean score instead, by default R².
        store_cv_results: keep each row's leave-one-out result, as in scikit-learn.
        gcv_mode: has no effect, since the factorisation is chosen from the data.

    Attributes:
        alpha_, coef_, intercept_, best_score_, cv_results_: as in scikit-learn.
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
        scoring: str | Scorer | None = None,
        cv: CV = None,
        store_cv_results: bool = False,
        gcv_mode: str | None = None,
    ) -> None:
        self.alphas = alphas
        self.fit_intercept = fit_intercept
        self.groups = groups
        self.alpha_per_target = alpha_per_target
        self.criterion = criterion
        self.scoring = scoring
        self.cv = cv
        self.store_cv_results = store_cv_results
        self.gcv_mode = gcv_mode

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike = None, **metadata: ArrayLike) -> Self:
        if self.gcv_mode not in _GCV_MODES:
            raise ValueError(f"gcv_mode must be one of {_GCV_MODES}, but is {self.gcv_mode!r}.")
        matrix, y, w = self._read(X, y, sample_weight)
        self._fit(self._problem(matrix, y, y, w), self._route(X, y, sample_weight, metadata), matrix.dtype)
        if self.alpha_per_target and y.shape[1:] == (1,):
            self.best_score_ = np.array([self.best_score_])
        return self

    def _choose(self, problem: Problem, smoother: Smoother, alphas: np.ndarray | None, routed: Routed) -> Choice:
        if not inputs.check_flag("alpha_per_target", self.alpha_per_target):
            return super()._choose(problem, smoother, alphas, routed)
        if self.scoring is None:
            return self._by_criterion(smoother, routed.splits, alphas, per_target=True)
        if self.cv is not None:
            raise ValueError("With both cv and alpha_per_target the score is the squared error; leave scoring out.")
        choices = []
        for j, column in enumerate(problem.coded.T):
            one = problem._replace(y=column, coded=column[:, None])
            choices.append(super()._choose(one, only_target(smoother.prepared(), j), alphas, routed))
        if len(choices) == 1:
            return choices[0]._replace(smoother=smoother)
        log_lam, *others = (np.array(field) for field in list(zip(*choices, strict=True))[1:])
        if smoother.penalty_shape and log_lam.ndim == 1:
            log_lam = log_lam[:, None].repeat(smoother.penalty_count, 1)
        return Choice(smoother, log_lam, *others)

    def _is_flat(self, problem: Problem) -> bool:
        return problem.y.ndim == 1

    def predict(self, X: ArrayLike) -> np.ndarray:
        return self._link(X)


def _has_probability(model: "RidgeClassifierCV") -> bool:
    if not model.probability:
        raise AttributeError("Probabilities need probability=True.")
    return True


class RidgeClassifierCV(ClassifierMixin, _Ridge):
    """`RidgeCV` on labels coded as ±1, one column for each class if there are more than two.

    Args:
        alphas, fit_intercept, groups, criterion, scoring, store_cv_results: as for `RidgeCV`.
        cv: as for `RidgeCV`. The default score is then the accuracy.
        class_weight: as in scikit-learn.
        probability: offer `predict_proba`, softmax(s·`decision_function`), with the s that gives the rows left out
            their least log loss.

    Attributes:
        classes_: as in scikit-learn.
        probability_scale_: s.
        alpha_, coef_, intercept_, best_score_, cv_results_, df_, converged_, at_bound_: as for `RidgeCV`.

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
        class_weight: ClassWeight = None,
        criterion: str = "loo",
        scoring: str | Scorer | None = None,
        cv: CV = None,
        store_cv_results: bool = False,
        probability: bool = False,
    ) -> None:
        self.alphas = alphas
        self.fit_intercept = fit_intercept
        self.groups = groups
        self.class_weight = class_weight
        self.criterion = criterion
        self.scoring = scoring
        self.cv = cv
        self.store_cv_results = store_cv_results
        self.probability = probability

    @property
    def _is_multilabel(self) -> bool:
        return self._coder.y_type_.startswith("multilabel")

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike = None, **metadata: ArrayLike) -> Self:
        inputs.check_flag("probability", self.probability)
        matrix, y, w = self._read(X, y, sample_weight)
        check_classification_targets(y)
        self._coder = LabelBinarizer(neg_label=-1).fit(y)
        y = y if self._is_multilabel else column_or_1d(y, warn=True)
        self.classes_ = self._coder.classes_
        if self.class_weight:
            w = w * compute_sample_weight(self.class_weight, y)
        problem, routed = (
            self._problem(matrix, y, self._coder.transform(y), w),
            self._route(X, y, sample_weight, metadata),
        )
        choice = self._fit(problem, routed, matrix.dtype)
        if self.probability:
            self._calibrate_on(problem, choice.smoother, choice.log_lam, routed.splits)
        return self

    def _calibrate_on(
        self, problem: Problem, smoother: Smoother, log_lam: ArrayLike, splits: list[Split] | None = None
    ) -> None:
        if splits is None:
            self._calibrate(np.asarray(loo_predictions(smoother, log_lam)), problem.coded, problem.w)
            return
        parts = []
        for train, test in ((problem.rows(train), problem.rows(test)) for train, test in splits):
            link = super()._copy_at(train, train.smoother(), log_lam)._link(test.X)
            parts.append((link.reshape(test.coded.shape), test.coded, test.w))
        self._calibrate(*map(np.concatenate, zip(*parts, strict=True)))

    def _calibrate(self, link: np.ndarray, signs: np.ndarray, w: np.ndarray) -> None:
        link = link.reshape(signs.shape)
        known = (w > 0) & np.isfinite(link).all(axis=1)
        link, signs, w = link[known], signs[known], w[known]
        if self._is_multilabel or signs.shape[1] == 1:  # each column is a question of yes or no
            link, signs, w = link.ravel(), np.column_stack([-signs.ravel(), signs.ravel()]), w.repeat(signs.shape[1])
        self.probability_scale_ = softmax_scale(logits_of(link), signs > 0, w)

    # A scorer may ask for probabilities at any λ.

    def _copy_at(self, problem: Problem, smoother: Smoother, log_lam: np.ndarray) -> Self:
        model = super()._copy_at(problem, smoother, log_lam)
        if self.probability and self.scoring is not None:
            model._calibrate_on(problem, smoother, log_lam)
        return model

    def _repeating(self, link: np.ndarray, test: Problem) -> Self:
        model = super()._repeating(link, test)
        if self.probability:
            model._calibrate(link, test.coded, test.w)
        return model

    def decision_function(self, X: ArrayLike) -> np.ndarray:
        return self._link(X)

    def predict(self, X: ArrayLike) -> np.ndarray:
        scores = self.decision_function(X)
        return self._coder.inverse_transform(scores.reshape(len(scores), -1), threshold=0)

    @available_if(_has_probability)
    def predict_log_proba(self, X: ArrayLike) -> np.ndarray:
        link = self.decision_function(X) * self.probability_scale_
        return log_expit(link) if self._is_multilabel else log_softmax(logits_of(link), axis=1)

    @available_if(_has_probability)
    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        return np.exp(self.predict_log_proba(X))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags
