"""From a user's call to a compiled function of one λ: shapes, float types and a λ for each target."""

from collections.abc import Callable
from types import UnionType
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jaxloo._contract.data import Response
from jaxloo._contract.derivatives import differentiable
from jaxloo._contract.model import Model, check_model
from jaxloo._core.chunks import CHUNK_NUMBERS, chunk_length, in_chunks_under_vmap, map_chunks
from jaxloo._core.compiled import jit, numpy_or_jit
from jaxloo._core.platforms import on_cpus
from jaxloo._core.precision import answer, is_untransformed, narrowed
from jaxloo._core.rows import BLOCK_NUMBERS
from jaxloo._core.small import NUMPY_NUMBERS, as_numpy, as_small, in_numpy_if_small, rounded_up
from jaxloo._core.tree import is_concrete, is_numpy, namespace, stacked
from jaxloo._core.types import ArrayLike, Numbers, PyTree, T
from jaxloo._inputs import read_numbers
from jaxloo._inputs.folds import Folds

M = TypeVar("M", bound=Model)
Function = Callable[[Any, Any, Any], PyTree]  # of a model, its solution at one λ, and options


def read_log_lam(smoother: Model, log_lam: ArrayLike, name: str = "log_lam", grid: bool = False) -> Array:
    """Check log λ. The result has shape (k,) or (targets, k), after a leading axis if it is a grid."""
    check_model(smoother)
    shape, k = smoother.penalty_shape, smoother.penalty_count
    if shape is None:
        if log_lam is not None:
            raise TypeError(f"This smoother has no penalty, so it takes no {name}; leave it out, or use ridge.")
        return np.zeros(0, smoother.dtype)  # type: ignore[return-value]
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
    smoother: Model,
    log_lam: ArrayLike,
    options: PyTree = None,
    direct: bool = False,
    trim: Callable[[PyTree, Model], PyTree] | None = None,
    pad: bool = True,
) -> PyTree:
    """Call `function(smoother, solution, options)` at the user's log λ, as a public function.

    Args:
        direct: as for `Model.prepared`.
        trim: cuts the padding from results in NumPy, given the smoother without it. A score needs none.
        pad: whether the options would suit a padded smoother.
    """
    log_lam = read_log_lam(smoother, log_lam)
    smoother = smoother.prepared(log_lam, direct and log_lam.ndim == 1)
    unbatched = log_lam.ndim == 1 or smoother.family is not None or not pad
    if unbatched and is_concrete(log_lam) and (both := in_numpy(smoother, options)) is not None:
        return answer(smoother.dtype, lambda: evaluate_in_numpy(function, both[0], log_lam, both[1]))
    padded, options = with_padding(smoother, options, log_lam) if pad else (smoother, options)

    def compute() -> PyTree:
        results = evaluate_checked(function, padded, log_lam, options)
        return results if padded is smoother or trim is None else trim(jax.tree.map(np.asarray, results), smoother)

    return answer(smoother.dtype, compute)


def in_numpy(smoother: M, options: PyTree) -> tuple[M, PyTree] | None:
    """Both in NumPy, if one λ can be evaluated there. With many targets, XLA's fused passes are worth compiling."""
    suits = smoother.solves_in_numpy and smoother.response.y.size < NUMPY_NUMBERS and is_untransformed()
    return as_numpy((smoother, options)) if suits and not options_of_type(options, Partial | Folds) else None


@np.errstate(all="ignore")
def evaluate_in_numpy(function: Function, smoother: Model, log_lam: Array, options: PyTree) -> PyTree:
    if (log_lam := _for_each_target(smoother, log_lam)).ndim == 1:
        return _if_valid(function(smoother, smoother.at(log_lam), options), smoother, log_lam)
    return stacked(
        [evaluate_in_numpy(function, only_target(smoother, j), x, options) for j, x in enumerate(log_lam)], -1
    )


def _for_each_target(smoother: Model, log_lam: Array) -> Array:
    if not smoother.separates_targets or smoother.one_target:
        return log_lam
    return namespace(log_lam).broadcast_to(log_lam, (smoother.response.y.shape[1], log_lam.shape[-1]))


def _if_valid(results: PyTree, smoother: Model, log_lam: Array) -> PyTree:
    xp = namespace(log_lam)
    poison = xp.where(smoother.valid & ~xp.isnan(log_lam).any(), 1, np.nan).astype(smoother.dtype)
    return jax.tree.map(lambda a: a * poison, results)


def own_rows(results: PyTree, smoother: Model) -> PyTree:
    """A `trim` for results that all have a leading axis of rows."""
    return jax.tree.map(lambda a: a[: len(smoother.response.y)], results)


def options_of_type(options: PyTree, kind: type | UnionType) -> list[PyTree]:
    return [
        leaf for leaf in jax.tree.leaves(options, lambda option: isinstance(option, kind)) if isinstance(leaf, kind)
    ]


def with_padding(smoother: M, options: PyTree, others: PyTree = None) -> tuple[M, PyTree]:
    """The smoother and the options, padded if the call is eager and small. A user's loss sees the rows as they are."""
    if not (is_untransformed() and is_concrete(others)) or options_of_type(options, Partial):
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
def evaluate_checked(function: Function, smoother: Model, log_lam: Array, options: PyTree) -> PyTree:
    """The same for a prepared smoother, and a log λ as `read_log_lam` gives it."""
    smoother, options = narrowed((smoother, options))
    log_lam = _for_each_target(smoother, log_lam.astype(smoother.dtype))

    def of_log_lam(smoother: Model, log_lam: Array, options: PyTree) -> PyTree:
        return function(smoother, smoother.at(log_lam), options)

    def one(smoother: Model, log_lam: Array) -> PyTree:
        return _if_valid(differentiable(of_log_lam, smoother, log_lam, options), smoother, log_lam)

    if log_lam.ndim == 1:
        return one(smoother, log_lam)
    results = map_targets(one, smoother, jnp.arange(len(log_lam)), log_lam, footprint=smoother.costs.footprint)
    return jax.tree.map(lambda a: jnp.moveaxis(a, 0, -1), results)


def only_target(smoother: M, target: Array | int) -> M:
    """The smoother of one target, which shares the factorisation."""
    response = in_numpy_if_small(smoother.response) if is_numpy(target) else smoother.response
    return smoother.with_target(_column(response, target))  # type: ignore[return-value]


@numpy_or_jit()
def _column(response: Response, target: Array | int) -> Response:
    return jax.tree.map(lambda a: a[..., target, None], response)


def map_targets(function: Callable[..., T], smoother: Model, targets: Numbers, each: PyTree, footprint: int) -> T:
    """Stack `function(smoother of targets[j], each[j])` over j."""
    return map_chunks(lambda j, item: function(only_target(smoother, j), item), targets, each, footprint=footprint)


def _grid_sizes(smoother: Model, extra: int) -> tuple[int, int]:
    """The numbers that one point of a grid holds, and that a chunk of them may."""
    costs = smoother.costs
    # Beside large data, chunks can grow with it, which keeps their products wide.
    half_of_data = max(leaf.size for leaf in jax.tree.leaves(smoother)) // 2
    budget = max(BLOCK_NUMBERS if costs.by_products else CHUNK_NUMBERS, half_of_data)
    return costs.footprint + smoother.response.y.size + extra, budget


def points_at_once(smoother: Model, extra: int) -> int:
    """How many points of a grid `map_grid` takes together, for a concrete smoother."""
    footprint, budget = _grid_sizes(smoother, extra)
    return chunk_length(footprint, on_cpus(smoother.response.y), budget)


def map_grid(function: Callable[[Array], T], smoother: Model, log_lams: Array, extra: int) -> T:
    """`function` at each point of a grid. It holds `extra` numbers beyond a solution's."""
    footprint, budget = _grid_sizes(smoother, extra)
    return in_chunks_under_vmap(
        lambda: map_chunks(function, log_lams, footprint=footprint, budget=budget),
        min(footprint * len(log_lams), budget),
    )
