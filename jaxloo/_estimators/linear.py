"""What the estimators with a coefficient for each column share."""

import copy
import functools
from abc import abstractmethod
from typing import Self

import numpy as np
from sklearn.metrics import check_scoring
from sklearn.utils import Tags
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping

from jaxloo import _inputs as inputs
from jaxloo._contract.smoother import Smoother
from jaxloo._core.types import ArrayLike
from jaxloo._estimators.base import Estimator, Routed
from jaxloo._estimators.choice import Choice, read_criterion
from jaxloo._estimators.held_out import Holdout, Scorer, Trial, choose_freely, choose_on_grid
from jaxloo._estimators.problem import Problem
from jaxloo._estimators.reading import Matrix
from jaxloo._estimators.splits import Split, is_partition
from jaxloo._scores.criteria import loo, loo_predictions
from jaxloo._scores.fit import Fit
from jaxloo._scores.fitting import fit

_DRIFT_MARGIN = 2.0  # in log λ: further below the best deviance, one Newton step may say little of a refit


class LinearEstimator(Estimator):
    fit_intercept: bool
    groups: ArrayLike
    scoring: str | Scorer | None
    coef_: np.ndarray
    intercept_: np.ndarray | float

    @abstractmethod
    def _set_fit(self, problem: Problem, fitted: Fit) -> None:
        """Set `coef_` and `intercept_`."""

    def _mean(self, link: np.ndarray) -> np.ndarray:
        return link

    def _default_score(self, X: Matrix, y: np.ndarray, **metadata: ArrayLike) -> float:
        return self.score(X, y, **metadata)

    def _link(self, X: ArrayLike) -> np.ndarray:
        return self._read_new(X) @ self.coef_.T + self.intercept_

    def _problem(self, X: Matrix, y: np.ndarray, coded: np.ndarray, w: np.ndarray, family: str = "gaussian") -> Problem:
        """In float64, as scikit-learn's leave-one-out is."""
        inputs.read_response(coded, w)
        if isinstance(X, np.ndarray):
            X = np.asarray(inputs.fill_incomplete("X", X, w, self._names)[0])
        groups = None if self.groups is None else inputs.read_labels("groups", self.groups, X.shape[1])[1]
        coded = coded.reshape(len(w), -1).astype(np.float64, copy=False)
        return Problem(X.astype(np.float64, copy=False), y, coded, w, groups, self.fit_intercept, family)

    def get_metadata_routing(self) -> MetadataRouter:
        router = super().get_metadata_routing()
        if self.scoring is None:
            return router
        return router.add(scorer=self._scorer(), method_mapping=MethodMapping().add(caller="fit", callee="score"))

    def _scorer(self) -> Scorer:
        if self.scoring is None:
            return type(self)._default_score  # type: ignore[return-value]
        if not (isinstance(self.scoring, str) or callable(self.scoring)):
            raise ValueError(f"scoring must be a scorer's name, a function or None, but is {self.scoring!r}.")
        return check_scoring(self, self.scoring)

    def _choose(self, problem: Problem, smoother: Smoother, alphas: np.ndarray | None, routed: Routed) -> Choice:
        splits, n = routed.splits, len(problem.w)
        if splits is None and self.scoring is None:
            return self._by_criterion(smoother, None, alphas)
        if read_criterion(self.criterion, smoother) is not loo and splits is None:
            raise ValueError(f"scoring judges leave-one-out predictions, so criterion cannot be {self.criterion!r}.")
        if splits is None:
            holdouts = [functools.partial(self._leaving_one_out, problem, smoother, routed)]
        else:
            holdouts = [functools.partial(self._holding_out, problem, split, routed) for split in splits]
        if alphas is not None:
            return choose_on_grid(smoother, holdouts, alphas)  # type: ignore[arg-type]
        start, drifts = np.zeros(smoother.penalty_shape or ()), splits is None and smoother.family is not None
        if start.size > 1 or drifts:
            start = np.asarray(
                self._by_criterion(smoother, splits if splits and is_partition(splits, n) else None).log_lam
            )
        least = start.ravel() - (_DRIFT_MARGIN if drifts else np.inf)
        return choose_freely(smoother, [make() for make in holdouts], start, least)

    def _copy_at(self, problem: Problem, smoother: Smoother, log_lam: np.ndarray) -> Self:
        """Fitted at this λ, and taking rows that are already checked."""
        model = copy.copy(self)
        model._read_new = lambda X: X  # type: ignore[method-assign]
        model._set_fit(problem, fit(smoother, log_lam))
        return model

    def _holding_out(self, problem: Problem, split: Split, routed: Routed) -> Holdout:
        train, test = problem.rows(split.train), problem.rows(split.test)
        if not (len(train.w) and len(test.w)):
            raise ValueError("A split of cv has no training rows, or no test rows, whose weight is positive.")
        if problem.family == "multinomial" and not train.coded.any(axis=0).all():
            absent = self.classes_[~train.coded.any(axis=0)].tolist()
            raise ValueError(f"A split of cv has no training row of the classes {absent}; merge them, or change cv.")

        def trial(smoother: Smoother, log_lam: np.ndarray) -> Trial:
            model = self._copy_at(train, smoother, log_lam)
            return Trial(model, test.X, self._mean(model._link(test.X)))

        return Holdout(train.smoother(), test, trial, self._scorer(), _for_rows(routed, problem, split.test))

    def _leaving_one_out(self, problem: Problem, smoother: Smoother, routed: Routed) -> Holdout:
        """As in scikit-learn, the scorer is given the predictions in place of X, and a model that repeats them."""
        counted = problem.w > 0
        test = problem._replace(X=problem.coded).rows(np.flatnonzero(counted))

        def trial(smoother: Smoother, log_lam: np.ndarray) -> Trial:
            link = np.asarray(loo_predictions(smoother, log_lam, "link")).reshape(problem.coded.shape)[counted]
            link = link[:, 0] if test.y.ndim == link.shape[1] == 1 else link
            return Trial(self._repeating(link, test), link, self._mean(link))

        return Holdout(smoother, test, trial, self._scorer(), _for_rows(routed, problem, np.arange(len(counted))))

    def _repeating(self, link: np.ndarray, test: Problem) -> Self:
        model = copy.copy(self)
        model._link = lambda X: X  # type: ignore[method-assign]
        return model

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


def _for_rows(routed: Routed, problem: Problem, rows: np.ndarray) -> dict[str, ArrayLike] | None:
    """The scorer's metadata, with what has an item for each row cut to those of these that count."""
    if routed.for_scorer is None:
        return None
    rows = rows[problem.w[rows] > 0]
    return {
        name: np.asarray(value)[rows] if np.shape(value)[:1] == problem.w.shape else value
        for name, value in routed.for_scorer.items()
        if value is not None
    }
