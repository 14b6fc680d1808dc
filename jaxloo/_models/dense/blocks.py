"""Leaving out a set D of rows: their errors r solve (I − H)_DD·r = e_D."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxloo._core.control import take
from jaxloo._core.precision import eps
from jaxloo._inputs.weights import Weights
from jaxloo._linalg.arithmetic import divide, masked
from jaxloo._linalg.factorisations import eliminate, solve
from jaxloo._linalg.tolerances import tolerance
from jaxloo._models.dense.basis import Basis
from jaxloo._models.dense.engine import Shrinkage

_TINY_BLOCK = 8  # rows; up to here, elimination that is written out beats a batch of LAPACK calls
# Two probes may both miss the weak direction, which only float64 has digits to spare for.
_PROBES = {"float32": 8, "float64": 2}
# A score's measured error is up to five times the estimate of a block's rounding.
_FAILED = 2e-4
_DOUBTFUL = 1e-9  # in float64, where `tolerance` would call for refits that gain nothing


def refit_limit(array: Array) -> float:
    """The relative rounding in a left-out error beyond which a literal refit is worth its cost."""
    return max(_DOUBTFUL, tolerance(array))


class Block(NamedTuple):
    errors: Array  # zero if it failed
    failed: Array
    doubtful: Array  # whether a literal refit would be worth its cost


def solve_block(basis: Basis, shrinkage: Shrinkage, weights: Weights, rows: Array, e: Array) -> Block:
    """The errors in `rows` of a fit on the others, from their residuals `e`."""
    root_w = jnp.sqrt(take(weights.values, rows))[:, None]
    free, penalised = root_w * take(basis.free, rows), root_w * take(basis.penalised, rows)
    Q, limit = jnp.concatenate([free, penalised], axis=1), refit_limit(e)
    if len(rows) > basis.width:
        # Woodbury's identity trades the block for a system the size of the basis.
        kept = functools.partial(shrinkage.kept_beside, free.shape[1])
        gram_H = kept(Q.T @ Q).T
        solution, rounding = _solve(solve, jnp.eye(len(gram_H), dtype=e.dtype) - gram_H, Q.T @ (root_w * e))
        errors = e + take(basis.whole, rows) @ kept(solution)
        return Block(errors, ~(rounding < _FAILED), ~(rounding < limit))

    outside = jnp.where(root_w[:, 0] > 0, take(basis.outside, rows), 1)
    # Rows that lie in the span have no outside part, and rounding must not give them one.
    both_outside = (outside[:, None] > 0) & (outside[None] > 0)
    beyond = jnp.where(jnp.eye(len(rows), dtype=bool), outside[None], masked(-(Q @ Q.T), both_outside))
    block = beyond + penalised @ shrinkage.removed(penalised.T)
    size = jnp.sqrt(jnp.maximum(jnp.diagonal(block), 0))[:, None]
    method = eliminate if len(rows) <= _TINY_BLOCK else solve
    solution, rounding = _solve(method, divide(block, size * size.T), divide(root_w * e, size))
    # Scaling hides a tiny 1 − h, which feels the rounding of the basis in every direction that is shrunk.
    removed = jnp.minimum(shrinkage.removed_trace() + jnp.max(masked(outside, root_w[:, 0] > 0)), 1)
    worst = jnp.maximum(rounding, rounding * removed / jnp.min(size) ** 2 / basis.width)
    return Block(divide(solution, size * root_w), ~(rounding < _FAILED), ~(worst < limit))


def _solve(method: Callable[[Array, Array], Array], matrix: Array, right: Array) -> tuple[Array, Array]:
    """The solution, and its relative rounding, which shows in what the inverse does to arbitrary vectors."""
    count = _PROBES[matrix.dtype.name]
    arbitrary = np.random.default_rng(0).normal(size=(len(matrix), count)).astype(matrix.dtype)
    solution = method(matrix, jnp.concatenate([arbitrary, right], axis=1))
    rounding = eps(matrix) * jnp.max(jnp.abs(lax.stop_gradient(solution[:, :count])))
    return jnp.where(rounding < _FAILED, solution[:, count:], 0), rounding
