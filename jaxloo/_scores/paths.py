"""Scores along a grid of penalties."""

from typing import Any

from jax import Array

from jaxloo._contract.model import Model
from jaxloo._contract.smoother import Loss, Smoother
from jaxloo._core.compiled import jit
from jaxloo._core.precision import answer, narrowed
from jaxloo._core.tree import Tree, is_concrete, namespace
from jaxloo._core.types import ArrayLike
from jaxloo._scores.built_in import Criterion
from jaxloo._scores.criteria import default_criterion, df_at, loo, loo_error
from jaxloo._scores.dispatch import map_grid, read_log_lam
from jaxloo._scores.objective import Objective, padded_pair, read_objective
from jaxloo._scores.ranges import check_penalised


class Path(Tree):
    """`log_lams`, `scores` and `df`, each along a leading grid axis."""

    log_lams: Array
    scores: Array
    df: Array


def path(smoother: Model, log_lams: ArrayLike, criterion: Criterion | None = None, **keywords: Any) -> Path:
    """Evaluate a criterion along a grid, in bounded memory, with one factorisation where that serves all λ.

    Args:
        smoother: one with a penalty.
        log_lams: values of log λ, along a leading axis.
        criterion: any function `(smoother, log_lam) -> score`, by default that of `tune`.
            Further keywords are passed on to it.

    Returns:
        A `Path`.

    >>> import jaxloo as jl
    >>> print(jl.path(jl.ridge([[-1], [0], [1]], [0, 1, 3]), [-3, 0, 3], jl.loo).scores.round(2))
    [0.69 1.75 3.34]
    """
    check_penalised(smoother, "path")
    log_lams = read_log_lam(smoother, log_lams, "log_lams", grid=True)
    objective = read_objective(smoother, criterion or default_criterion(smoother), keywords)
    smoother = smoother.prepared(log_lams if objective.built_in else None)  # a user's criterion may look at any λ
    smoother, objective = padded_pair(smoother, objective, log_lams)
    return answer(smoother.dtype, lambda: _path(smoother, log_lams, objective))


@jit()
def _path(smoother: Model, log_lams: Array, objective: Objective) -> Path:
    smoother, objective = narrowed((smoother, objective))
    log_lams = log_lams.astype(smoother.dtype)

    def point(log_lam: Array) -> tuple[Array, Array]:
        score, known_df = objective.with_df(smoother, log_lam)
        return score, df_at(smoother, log_lam) if known_df is None else known_df

    scores, dfs = map_grid(point, smoother, log_lams, objective.footprint)
    return Path(log_lams=smoother.user_shape(log_lams), scores=scores, df=dfs)


def one_standard_error(smoother: Smoother, log_lams: ArrayLike, loss: Loss | None = None) -> Array:
    """Of `log_lams`, the one with the least df whose LOO is at most min LOO + its `loo_error`.

    Points whose LOO is not finite are passed over. If all are, that is an error, or NaN under a trace.

    Args:
        smoother, log_lams: as for `path`.
        loss: as for `loo`.

    Returns:
        A log λ. With targets, each gets its own.

    >>> import jaxloo as jl
    >>> float(jl.one_standard_error(jl.ridge([[-1], [0], [1]], [0, 1, 3]), [-4, -3, 0]))
    -3.0
    """
    grid, errors = (path(smoother, log_lams, criterion, loss=loss) for criterion in (loo, loo_error))
    xp = namespace(grid)
    defined = xp.isfinite(grid.scores)
    if is_concrete(defined) and not defined.any(axis=0).all():
        raise ValueError("LOO is not finite at any of log_lams: a row has leverage 1, or they are all too small.")
    scores = xp.where(defined, grid.scores, xp.inf)
    best = xp.argmin(scores, axis=0, keepdims=True)
    within = defined & (scores <= xp.take_along_axis(scores + xp.fmax(errors.scores, 0), best, axis=0))
    dfs = grid.df.reshape(grid.df.shape + (1,) * (within.ndim - grid.df.ndim))
    chosen = xp.argmin(xp.where(within, dfs, xp.inf), axis=0)
    shared = grid.log_lams.ndim <= 1 + len(smoother.penalty_shape or ())
    log_lam = grid.log_lams[chosen] if shared else grid.log_lams[chosen, xp.arange(len(chosen))]
    return xp.where(defined.any(axis=0).reshape(chosen.shape + (1,) * (log_lam.ndim - chosen.ndim)), log_lam, xp.nan)[
        ()
    ]
