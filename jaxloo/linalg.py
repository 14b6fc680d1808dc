"""Factorisations that are fast where that is verifiably accurate, and careful elsewhere."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from .precision import eps, jit
from .tree import is_concrete

T = TypeVar("T")


def tolerance(array: Array) -> float:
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
    convert = jax.make_jaxpr(repair, return_shape=True)
    jaxpr, shape = convert()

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


def invert_upper(upper: Array) -> Array:
    return lax.linalg.triangular_solve(upper, jnp.eye(len(upper), dtype=upper.dtype), left_side=True)


def cholesky(gram: Array) -> tuple[Array, Array, Array]:
    """Upper R with RᵀR = gram, R⁻¹, and whether both are accurate to `tolerance`."""
    upper = lax.linalg.cholesky(gram, symmetrize_input=False).T
    inverse = invert_upper(upper)
    # Rounding is amplified by the variance inflation factors, which no scaling of columns changes.
    inflation = jnp.diagonal(gram) * squares(inverse, 1)
    return upper, inverse, eps(gram) * jnp.sqrt(squares(inflation)) <= tolerance(gram)


def graded_qr(matrix: Array) -> tuple[Array, Array, Array]:
    """Orthonormal Q = matrix·T, T and log|det T|, accurate even if the rows differ vastly in size."""
    rows = jnp.argsort(-jnp.max(jnp.abs(matrix), axis=1))
    q, upper, columns = lax.linalg.qr(matrix[rows], pivoting=True, full_matrices=False)
    log_determinant = -jnp.sum(jnp.log(jnp.abs(jnp.diagonal(upper))))
    return q[jnp.argsort(rows)], invert_upper(upper)[jnp.argsort(columns)], log_determinant


def svd_by_eigh(matrix: Array, alive: Array) -> tuple[tuple[Array, Array, Array], Array]:
    """U, s and Vᵀ, largest first, and whether they are accurate. The `alive` rows, first, have full rank."""
    count = min(matrix.shape)
    unit = divide(matrix, jnp.max(jnp.abs(matrix), initial=0))
    u = lax.linalg.eigh(unit @ unit.T, symmetrize_input=False)[0][:, ::-1][:, :count]
    scaled = u.T @ matrix
    s = norms(scaled, 1)
    vt = divide(scaled, s[:, None], alive[:count, None])
    cosines = vt @ vt.T - jnp.diag(alive[:count].astype(vt.dtype))
    return (u, s, vt), jnp.max(jnp.abs(cosines), initial=0) <= tolerance(matrix)


@jit()
def graded_svd(matrix: Array) -> tuple[Array, Array, Array]:
    """U, s and Vᵀ, with small singular values accurate even if the columns differ vastly in size."""
    order = jnp.argsort(-norms(matrix, 0))
    q, upper = jnp.linalg.qr(matrix[:, order])
    z, lower = jnp.linalg.qr(upper.T)
    # Divide and conquer, the default, is accurate only relative to the largest singular value.
    v, s, ut = lax.linalg.svd(lower, full_matrices=False, algorithm=lax.linalg.SvdAlgorithm.QR)
    return q @ ut.T, s, (z @ v).T[:, jnp.argsort(order)]
