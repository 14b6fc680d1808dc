"""Factorisations that are fast where that is verifiably accurate, and careful elsewhere."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from . import lapack
from .precision import eps, full_precision
from .tree import is_concrete

T = TypeVar("T")


def tolerance(array: Any) -> float:
    """The relative error that a fast route may have: 4e-11 in float64, 2e-5 in float32."""
    return eps(array) ** (2 / 3)


def negligible(array: Array) -> float:
    """A relative sum of squares below this is rounding: 3e-20 in float64, 2e-9 in float32."""
    return eps(array) ** 1.25


def repair_if(needed: Array, repair: Callable[[], T], value: T) -> T:
    """`repair() if needed else value`, compiled and run only if needed. It has no derivative."""
    if is_concrete(needed) and is_concrete(value):
        return repair() if needed else value
    # Under vmap `cond` runs both branches, but a loop runs only if some member of the batch needs it.
    # The barrier keeps XLA from hoisting the repair out of the loop.
    jaxpr, shape = jax.make_jaxpr(repair, return_shape=True)()

    def body(state: tuple[Array, T]) -> tuple[Array, T]:
        _, operands = lax.optimization_barrier((state[0], jaxpr.consts))
        repaired = jax.core.eval_jaxpr(jaxpr.jaxpr, operands)
        return jnp.zeros_like(state[0]), jax.tree.unflatten(jax.tree.structure(shape), repaired)

    return lax.while_loop(lambda state: state[0], body, (needed, value))[1]


def divide(numerator: Any, denominator: Array, where: Array | None = None, otherwise: float = 0.0) -> Array:
    """A quotient that is `otherwise`, with finite derivatives, where the denominator is not positive."""
    where = denominator > 0 if where is None else where
    return jnp.where(where, numerator / jnp.where(where, denominator, 1), otherwise)


def squares(matrix: Array, axis: int | None = None) -> Array:
    return jnp.sum(matrix * matrix, axis=axis)


def norms(matrix: Array, axis: int) -> Array:
    """Euclidean norms whose squares may overflow or underflow."""
    largest = jnp.max(jnp.abs(matrix), axis=axis, keepdims=True, initial=0)
    return jnp.squeeze(largest, axis) * jnp.sqrt(squares(divide(matrix, largest), axis))


def solve(matrix: Array, right: Array) -> Array:
    """matrix⁻¹·right, differentiable."""
    factors = lapack.lu_factor(lax.stop_gradient(matrix))
    return lax.custom_linear_solve(
        full_precision(lambda x: matrix @ x),
        right,
        lambda _, b: lapack.lu_solve(factors, b),
        lambda _, b: lapack.lu_solve(factors, b, trans=1),
    )


def eliminate(matrix: Array, right: Array) -> Array:
    """`solve` for batches of tiny systems. It does not pivot, so `matrix` is positive definite up to scaling."""
    system, size = jnp.concatenate([matrix, right], axis=1), len(matrix)
    for j in range(size):
        row = system[j] / system[j, j]
        system = jnp.where(jnp.arange(size)[:, None] == j, row, system - system[:, j, None] * row)
    return system[:, size:]


def cholesky(gram: Array) -> tuple[Array, Array, Array]:
    """Upper R with RᵀR = gram, R⁻¹, and whether both are accurate to `tolerance`."""
    upper, inverse = lapack.cholesky(gram)
    return upper, inverse, survives_squaring(gram, inverse)


def survives_squaring(gram: Array, inverse: Array) -> Array:
    """Rounding is amplified by the variance inflation factors, which no scaling of columns changes."""
    inflation = jnp.diagonal(gram) * squares(inverse, 1)
    return eps(gram) * jnp.sqrt(squares(inflation)) <= tolerance(gram)


def graded_basis(matrix: Array) -> tuple[Array, Array, Array]:
    """Orthonormal Q = matrix·T, T and log|det T|, accurate even if the rows differ vastly in size.

    Each pass scales and rotates the columns, which resolves half the digits of what is left. Products
    treat each row alone, so no pivoting is needed, which a GPU would leave to the host.
    """

    def rotate(state: Any) -> Any:
        Q, T, log_determinant, _, passes = state
        length = norms(Q, 0)
        values, vectors = lapack.eigh((Q / length).T @ (Q / length))
        spread = jnp.sqrt(jnp.maximum(values, eps(Q)))
        step = vectors / length[:, None] / spread
        return (
            Q @ step,
            T @ step,
            log_determinant - jnp.sum(jnp.log(length) + jnp.log(spread)),
            values[0] < 0.01,
            passes + 1,
        )

    identity, zero = jnp.eye(matrix.shape[1], dtype=matrix.dtype), jnp.zeros((), matrix.dtype)
    start = (matrix, identity, zero, jnp.array(True), jnp.int32(0))
    Q, T, log_determinant, unfinished, _ = lax.while_loop(lambda state: state[3] & (state[4] < 12), rotate, start)
    return jnp.where(unfinished, jnp.nan, Q), T, log_determinant
