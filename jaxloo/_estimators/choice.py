"""Choosing λ by one of the library's criteria, on a grid or with none."""

from typing import NamedTuple

import numpy as np

from jaxloo._contract.smoother import Smoother
from jaxloo._core.precision import scope_for
from jaxloo._scores.built_in import Criterion
from jaxloo._scores.criteria import default_criterion, gcv, loo, reml
from jaxloo._scores.dispatch import read_log_lam
from jaxloo._scores.objective import read_objective
from jaxloo._scores.paths import path
from jaxloo._tuning.surface import mean_score
from jaxloo._tuning.tune import tune

_CRITERIA: dict[str, Criterion] = {"loo": loo, "gcv": gcv, "reml": reml}


class Choice(NamedTuple):
    smoother: Smoother  # with any parameter of its family estimated
    log_lam: np.ndarray | None
    alpha: np.ndarray
    score: np.ndarray  # larger is better, as in scikit-learn; one for each target if each has its own λ
    converged: np.ndarray
    at_bound: np.ndarray


def read_criterion(name: str | None, smoother: Smoother) -> Criterion:
    if name is None:
        return default_criterion(smoother)
    if name not in list(_CRITERIA):
        raise ValueError(f"criterion must be one of {list(_CRITERIA)}, but is {name!r}.")
    return _CRITERIA[name]


@np.errstate(divide="ignore")
def log_of(alphas: np.ndarray) -> np.ndarray:
    return np.log(alphas)


def warmed(smoother: Smoother, log_lam: np.ndarray) -> Smoother:
    """Under a family, it holds its fit at `log_lam`, from which the next one starts."""
    if smoother.family is None:
        return smoother
    with scope_for(smoother.dtype):
        return smoother.near(read_log_lam(smoother, log_lam))


def best_of(smoother: Smoother, alphas: np.ndarray, scores: np.ndarray) -> Choice:
    """The first of the best. `scores` is (alphas,), or (alphas, targets) for a choice for each target."""
    chosen = np.where(np.isnan(scores), -np.inf, scores).argmax(axis=0)
    alpha, score = alphas[chosen], np.take_along_axis(scores, chosen[None], 0)[0]
    log_lam = log_of(alpha)
    if scores.ndim == 2 and smoother.penalty_shape and alphas.ndim == 1:
        log_lam = log_lam[:, None].repeat(smoother.penalty_count, 1)
    at_bound = (alpha == alphas.max(axis=0)).astype(int) - (alpha == alphas.min(axis=0))
    return Choice(smoother, log_lam, alpha, score, np.ones(np.shape(score), bool), at_bound)


def choose(
    smoother: Smoother, alphas: np.ndarray | None, per_target: bool, criterion: Criterion, **options: np.ndarray
) -> Choice:
    """The score is minus the criterion."""

    def negated(scores: np.ndarray) -> np.ndarray:
        return -np.asarray(scores) if per_target else -np.asarray(scores).mean()

    if smoother.with_free_parameters().penalty_shape is None:
        score = negated(np.asarray(criterion(smoother, **options)))
        return Choice(smoother, None, np.empty(0), score, np.array(True), np.empty(0, int))
    if alphas is None:
        best = tune(smoother, criterion, per_target=per_target, **options)  # type: ignore[arg-type]
        score, converged = negated(np.asarray(best.score)), np.asarray(best.converged)
        if best.log_lam is None:  # only the family's parameter was searched for
            return Choice(best.smoother, None, np.empty(0), score, converged, np.empty(0, int))
        log_lam = np.asarray(best.log_lam)
        return Choice(best.smoother, log_lam, np.exp(log_lam), score, converged, np.asarray(best.at_bound))
    scores = _along(smoother, log_of(alphas), criterion, options).reshape(len(alphas), -1)
    scores = scores if per_target else scores.mean(axis=1)
    if np.isnan(scores).all(axis=0).any():
        raise ValueError(f"The score is NaN at every one of alphas, which is {alphas}; try larger ones.")
    choice = best_of(smoother, alphas, -scores)
    if smoother.family is None:
        return choice
    smoother = warmed(smoother, np.asarray(choice.log_lam))
    return choice._replace(smoother=smoother, score=negated(np.asarray(criterion(smoother, choice.log_lam, **options))))


def _along(smoother: Smoother, grid: np.ndarray, criterion: Criterion, options: dict[str, np.ndarray]) -> np.ndarray:
    """The scores as `tune` would see them: in NumPy where it would be, and raised where one Newton step drifts."""
    points = read_log_lam(smoother, grid, "alphas", grid=True)
    prepared, objective = smoother.prepared(points), read_objective(smoother, criterion, options)
    if smoother.family is None and not mean_score(prepared, objective).in_numpy:
        return np.asarray(path(smoother, grid, criterion, **options).scores)
    objective, scores = objective if smoother.family is None else objective.guarded(), {}
    with scope_for(smoother.dtype):
        surface = mean_score(prepared, objective)
        if smoother.family is None:
            return np.asarray(surface.exact(points)[0])
        for i in np.argsort(-points.sum(axis=1)):  # a smoother fit is a safe start
            surface = surface.replace(smoother=surface.smoother.near(points[i]))
            scores[i] = surface.exact(points[i, None])[0][0]
    return np.array([scores[i] for i in range(len(points))])
