"""Leaving out a set D of rows: their errors r solve (I − H)_DD·r = e_D."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..folds import take
from ..linalg import divide, eliminate, solve
from ..precision import eps

_TINY_BLOCK = 8


def solve_block(hat: Any, rows: Array, e: Array) -> tuple[Array, Array]:
    """r, and whether the other rows leave it undetermined. `hat` is a `ProjectedHat`."""
    basis, root_w = hat.basis, jnp.sqrt(take(hat.weights.values, rows))[:, None]
    free, penalised = root_w * take(basis.free, rows), root_w * take(basis.penalised, rows)
    Q = jnp.concatenate([free, penalised], axis=1)
    if len(rows) > basis.width:
        # Woodbury's identity trades the block for a system the size of the basis.
        gram_H = hat.kept(Q.T @ Q).T
        solution, singular = _solve(solve, jnp.eye(len(gram_H), dtype=e.dtype) - gram_H, Q.T @ (root_w * e))
        return e + take(basis.whole, rows) @ hat.kept(solution), singular

    outside = jnp.where(root_w[:, 0] > 0, take(basis.outside, rows), 1)
    # Rows that lie in the span have no outside part, and rounding must not give them one.
    beyond = jnp.where(jnp.eye(len(rows), dtype=bool), outside, -(Q @ Q.T) * jnp.outer(outside > 0, outside > 0))
    block = beyond + penalised @ hat.shrinkage.removed(penalised.T)
    size = jnp.sqrt(jnp.maximum(jnp.diagonal(block), 0))[:, None]
    method = eliminate if len(rows) <= _TINY_BLOCK else solve
    solution, singular = _solve(method, divide(block, size * size.T), divide(root_w * e, size))
    return divide(solution, size * root_w), singular | jnp.any(take(basis.pinned, rows))


def _solve(method: Callable[[Array, Array], Array], matrix: Array, right: Array) -> tuple[Array, Array]:
    """The solution, and whether the matrix is singular, which shows in what it does to an arbitrary vector."""
    arbitrary = np.random.default_rng(0).normal(size=(len(matrix), 2)).astype(matrix.dtype)
    solution = method(matrix, jnp.concatenate([arbitrary, right], axis=1))
    singular = ~(jnp.max(jnp.abs(solution[:, :2])) < eps(matrix) ** -0.65)
    return jnp.where(singular, 0, solution[:, 2:]), singular
