"""From a user's call to a compiled function of one λ: shapes, float types and a λ for each target."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jaxloo._contract.derivatives import Function, differentiable
from jaxloo._contract.model import Model, check_model
from jaxloo._contract.smoother import Smoother
from jaxloo._core.chunks import CHUNK_NUMBERS, in_chunks_under_vmap, map_chunks
from jaxloo._core.precision import answer, is_untransformed, jit, narrowed
from jaxloo._core.rows import BLOCK_NUMBERS
from jaxloo._core.small import as_small, rounded_up
from jaxloo._core.tree import is_concrete
from jaxloo._core.types import ArrayLike, PyTree
from jaxloo._inputs import read_numbers
from jaxloo._inputs.folds import Folds

M = TypeVar("M", bound=Model)


def read_log_lam(smoother: Smoother, log_lam: Any, name: str = "log_lam", grid: bool = False) -> Any:
    """Check log λ. The result has shape (k,) or (targets, k), after a leading axis if it is a grid."""
    check_model(smoother)
    shape, k = smoother.penalty_shape, smoother.penalty_count
    if shape is None:
        if log_lam is not None:
            raise TypeError(f"This smoother has no penalty, so it takes no {name}; leave it out, or use ridge.")
        return np.zeros(0, smoother.dtype)
    if log_lam is None:
        raise TypeError(f"{name} is missing: this smoother needs the natural log of its penalty, or -inf for 0.")
    log_lam = read_numbers(name, log_lam)
    if is_concrete(log_lam):
        log_lam = np.asarray(log_lam, smoother.dtype)
        if np.isnan(log_lam).any():
            raise ValueError(f"{name} holds NaN. It is the natural log of a penalty that is not negative.")
    lead, given = log_lam.shape[: int(grid)], log_lam.shape[int(grid) :]
    allowed = [(), shape, *([] if smoother.one_target else [(smoother.response.y.shape[1], *shape)])]
    if given not in allowed or (grid and lead in [(), (0,)]):
        options = " or ".join(str((("points",) if grid else ()) + s).replace("'", "") for s in dict.fromkeys(allowed))
        hint = "" if grid else " To evaluate a grid, use jaxloo.path."
        raise ValueError(f"{name} must have shape {options}, but has shape {log_lam.shape}.{hint}")
    if given == () or shape == ():
        log_lam = log_lam[..., None]
    return log_lam.__array_namespace__().broadcast_to(log_lam, (*log_lam.shape[:-1], k))


def evaluate(
    function: Function,
    smoother: Smoother,
    log_lam: ArrayLike,
    options: PyTree = None,
    direct: bool = False,
    trim: Callable[[PyTree, Smoother], PyTree] | None = None,
) -> PyTree:
    """Call `function(smoother, log_lam, options)`, which expects one λ of shape (k,), as a public function.

    Args:
        direct: as for `Model.prepared`.
        trim: cuts the padding from results in NumPy, given the smoother without it. A score needs none.
    """
    log_lam = read_log_lam(smoother, log_lam)
    smoother = smoother.prepared(log_lam, direct and log_lam.ndim == 1)
    padded, options = with_padding(smoother, options, log_lam)

    def compute() -> PyTree:
        results = _evaluate(function, padded, log_lam, options)
        if padded is smoother or trim is None:
            return results
        return jax.device_put(trim(jax.tree.map(np.asarray, results), smoother))

    return answer(smoother.dtype, compute)


def own_rows(results: PyTree, smoother: Model) -> PyTree:
    """A `trim` for results that all have a leading axis of rows."""
    return jax.tree.map(lambda a: a[: len(smoother.response.y)], results)


def with_padding(smoother: M, options: PyTree, others: PyTree = None) -> tuple[M, PyTree]:
    """The smoother and the options, padded if the call is eager and small. A user's loss sees the rows as they are."""
    special = jax.tree.leaves(options, is_leaf=lambda option: isinstance(option, Partial | Folds))
    if not (is_untransformed() and is_concrete(others)) or any(isinstance(option, Partial) for option in special):
        return smoother, options
    rows = rounded_up(len(smoother.response.y))
    if (small := as_small((smoother, options))) is None or (padded := small[0].padded(rows)) is small[0]:
        return smoother, options
    return padded, jax.tree.map(
        lambda option: option.padded(rows) if isinstance(option, Folds) else option,
        small[1],
        is_leaf=lambda option: isinstance(option, Folds),
    )


@jit("function")
def _evaluate(function: Function, smoother: Smoother, log_lam: Array, options: Any) -> Any:
    smoother, options = narrowed((smoother, options))
    log_lam = log_lam.astype(smoother.dtype)

    def one(smoother: Smoother, log_lam: Array) -> Any:
        poison = jnp.where(smoother.valid & ~jnp.any(jnp.isnan(log_lam)), 1, jnp.nan).astype(smoother.dtype)
        return jax.tree.map(lambda a: a * poison, differentiable(function, smoother, log_lam, options))

    if log_lam.ndim == 1:
        return one(smoother, log_lam)
    results = map_targets(one, smoother, log_lam, footprint=smoother.costs.footprint)
    return jax.tree.map(lambda a: jnp.moveaxis(a, 0, -1), results)


def map_targets(function: Callable[..., Any], smoother: Smoother, *each: Any, footprint: int) -> Any:
    """Stack `function(smoother of one target, *each[j])` over the targets j, sharing the factorisation."""

    def one(target: Array, *rest: Any) -> Any:
        response = jax.tree.map(lambda a: a[..., target, None], smoother.response)
        return function(smoother.replace(response=response, one_target=True), *rest)

    return map_chunks(one, jnp.arange(smoother.response.y.shape[1]), *each, footprint=footprint)


def map_grid(function: Callable[[Array], Any], smoother: Smoother, log_lams: Array, extra: int) -> Any:
    """`function` at each point of a grid. It holds `extra` numbers beyond a fit's."""
    footprint = smoother.costs.footprint + smoother.response.y.size + extra
    least = BLOCK_NUMBERS if smoother.costs.by_products else CHUNK_NUMBERS
    # Beside large data, chunks can grow with it, which keeps their products wide.
    budget = max(least, max(leaf.size for leaf in jax.tree.leaves(smoother)) // 2)
    return in_chunks_under_vmap(
        lambda: map_chunks(function, log_lams, footprint=footprint, budget=budget),
        min(footprint * len(log_lams), budget),
    )
