"""Scores along a grid of penalties."""

from typing import Any

from jax import Array

from .criteria import check_penalised, df, gcv
from .dispatch import map_chunks, read_log_lam, user_shape
from .objective import Criterion, Objective, read_objective
from .precision import answer, jit, narrowed
from .smoother import Smoother
from .tree import Tree


class Path(Tree):
    """`log_lams`, `scores` and `df`, each along a leading grid axis."""

    log_lams: Array
    scores: Array
    df: Array


def path(smoother: Smoother, log_lams: Any, criterion: Criterion = gcv, **keywords: Any) -> Path:
    """Evaluate a criterion at each of `log_lams`, in bounded memory. Keywords go to the criterion."""
    check_penalised(smoother, "path")
    log_lams = read_log_lam(smoother, log_lams, "log_lams", grid=True)
    objective = read_objective(smoother, criterion, keywords)
    return answer(smoother.dtype, lambda: _path(smoother, log_lams, objective))


@jit()
def _path(smoother: Smoother, log_lams: Array, objective: Objective) -> Path:
    smoother, objective = narrowed((smoother, objective))
    log_lams = log_lams.astype(smoother.dtype)

    def point(log_lam: Array) -> tuple[Array, Array]:
        return objective(smoother, log_lam), df(smoother, user_shape(smoother, log_lam))

    scores, dfs = map_chunks(point, log_lams, footprint=smoother.footprint + smoother.response.y.size)
    return Path(log_lams=user_shape(smoother, log_lams), scores=scores, df=dfs)
