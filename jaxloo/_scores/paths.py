"""Scores along a grid of penalties."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxloo._contract.smoother import Loss, Smoother
from jaxloo._core.precision import answer, jit, narrowed
from jaxloo._core.tree import Tree, is_concrete
from jaxloo._scores.criteria import check_penalised, df, gcv, loo, loo_error
from jaxloo._scores.dispatch import map_grid, read_log_lam, with_padding
from jaxloo._scores.objective import Criterion, Objective, read_objective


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
    smoother = smoother.prepared(log_lams if objective.built_in else None)  # a user's criterion may look at any λ
    if objective.built_in:
        smoother, objective = with_padding(smoother, objective, log_lams)
    return answer(smoother.dtype, lambda: _path(smoother, log_lams, objective))


@jit()
def _path(smoother: Smoother, log_lams: Array, objective: Objective) -> Path:
    smoother, objective = narrowed((smoother, objective))
    log_lams = log_lams.astype(smoother.dtype)

    def point(log_lam: Array) -> tuple[Array, Array]:
        return objective(smoother, log_lam), df(smoother, smoother.user_shape(log_lam))

    scores, dfs = map_grid(point, smoother, log_lams, objective.footprint)
    return Path(log_lams=smoother.user_shape(log_lams), scores=scores, df=dfs)


def one_standard_error(smoother: Smoother, log_lams: Any, loss: Loss | None = None) -> Array:
    """Of `log_lams`, the one with the least df whose LOO is within a standard error of the best.

    With targets, each gets its own. Points whose LOO is not finite are passed over. If all are, that is an
    error, or NaN under a trace.
    """
    found, errors = (path(smoother, log_lams, criterion, loss=loss) for criterion in (loo, loo_error))
    xp: Any = np if isinstance(found.scores, np.ndarray) and is_concrete(found) else jnp
    defined = xp.isfinite(found.scores)
    if is_concrete(defined) and not defined.any(axis=0).all():
        raise ValueError("LOO is not finite at any of log_lams: a row has leverage 1, or they are all too small.")
    scores = xp.where(defined, found.scores, xp.inf)
    best = xp.argmin(scores, axis=0, keepdims=True)
    within = defined & (scores <= xp.take_along_axis(scores + xp.fmax(errors.scores, 0), best, axis=0))
    dfs = found.df.reshape(found.df.shape + (1,) * (within.ndim - found.df.ndim))
    chosen = xp.argmin(xp.where(within, dfs, xp.inf), axis=0)
    log_lam = found.log_lams[chosen] if found.df.ndim == 1 else found.log_lams[chosen, xp.arange(len(chosen))]
    return xp.where(defined.any(axis=0), log_lam.T, xp.nan).T[()]
