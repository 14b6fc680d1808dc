"""Choosing λ by a scikit-learn scorer, on rows that the fit has not seen."""

import functools
import warnings
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from jaxloo._contract.smoother import Smoother
from jaxloo._core.precision import scope_for
from jaxloo._core.types import ArrayLike
from jaxloo._estimators.choice import Choice, best_of, log_of, warmed
from jaxloo._estimators.compass import Merit, compass_search
from jaxloo._estimators.problem import Problem
from jaxloo._estimators.reading import Matrix
from jaxloo._scores.ranges import ranges_of


class Trial(NamedTuple):
    """A model at one λ, ready for a scorer."""

    estimator: object
    X: Matrix  # what the estimator predicts from
    mean: np.ndarray  # its predictions, to compare with `Problem.coded`


class Scorer(Protocol):
    def __call__(self, estimator: object, X: Matrix, y: np.ndarray, **metadata: ArrayLike) -> float: ...


class Holdout:
    """One factorisation, which is scored on its test rows at any λ."""

    def __init__(
        self,
        smoother: Smoother,
        test: Problem,
        trial: Callable[[Smoother, np.ndarray], Trial],
        scorer: Scorer,
        metadata: dict[str, ArrayLike] | None,
    ) -> None:
        self.smoother, self.test, self.trial, self.scorer = smoother, test, trial, scorer
        self.own_weights = metadata is None and bool(np.ptp(test.w) > 0)
        self.metadata = {"sample_weight": test.w} if self.own_weights else metadata or {}

    def merit(self, log_lam: np.ndarray) -> Merit:
        self.smoother = warmed(self.smoother, log_lam)
        trial = self.trial(self.smoother, log_lam)
        if not np.isfinite(trial.mean).all():
            return Merit(np.nan, np.nan)
        squares = (trial.mean.reshape(self.test.coded.shape) - self.test.coded) ** 2
        return Merit(self._score(trial), -np.average(squares.mean(axis=1), weights=self.test.w))

    def _score(self, trial: Trial) -> float:
        try:
            return float(self.scorer(trial.estimator, trial.X, self.test.y, **self.metadata))
        except TypeError as error:
            if not (self.own_weights and "sample_weight" in str(error)):
                raise
        warnings.warn(
            "scoring takes no sample_weight, so the fits are weighted and their scores are not.", stacklevel=2
        )
        self.own_weights, self.metadata = False, {}
        return self._score(trial)


def choose_on_grid(smoother: Smoother, holdouts: list[Callable[[], Holdout]], alphas: np.ndarray) -> Choice:
    """Each holdout is made in turn, so only one is in memory."""
    order = np.argsort(-alphas.reshape(len(alphas), -1).sum(axis=1), kind="stable")  # a smoother fit is a safe start
    scores = np.empty((len(alphas), len(holdouts)))
    for fold, make in enumerate(holdouts):
        holdout = make()
        scores[order, fold] = [holdout.merit(log_lam).score for log_lam in log_of(alphas[order])]
    return best_of(smoother, alphas, scores.mean(axis=1))


def choose_freely(smoother: Smoother, holdouts: list[Holdout], start: np.ndarray, least: np.ndarray) -> Choice:
    """From `start`, which sets the penalties' ratios, and no lower than `least`."""
    with scope_for(smoother.dtype):
        ranges, *others = (ranges_of(model.prepared()) for model in [smoother, *(h.smoother for h in holdouts)])
    low = functools.reduce(np.maximum, [ranges.box[0], *(other.floor for other in others)], least)

    def merit(log_lam: np.ndarray) -> Merit:
        return Merit(*np.mean([holdout.merit(log_lam.reshape(start.shape)) for holdout in holdouts], axis=0))

    found = compass_search(merit, start.ravel(), (low, np.asarray(ranges.box[1])), ranges.core)
    log_lam, at_bound = found.log_lam.reshape(start.shape), found.at_bound.reshape(start.shape)
    return Choice(smoother, log_lam, np.exp(log_lam), np.array(found.score), np.array(found.converged), at_bound)
