"""Factorisations that are fast where that is verifiably accurate, and careful elsewhere."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxloo._core.precision import eps, full_precision, jit
from jaxloo._linalg import lapack
from jaxloo._linalg.arithmetic import MAX, SUM, diagonal, norms, reduce_together, squares
from jaxloo._linalg.tolerances import tolerance

_MOST_PASSES = 24  # of Cholesky QR: enough for a condition number of 1/eps², with every other pass failing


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
    return eps(gram) * jnp.sqrt(squares(_inflation(gram, inverse))) <= tolerance(gram)


def _inflation(gram: Array, inverse: Array) -> Array:
    """The variance inflation factors, which amplify rounding however the columns are scaled."""
    return diagonal(gram) * squares(inverse, 1)


class Factor(NamedTuple):
    T: Array
    log_det_T: Array


@jit("accuracy")
def cholesky_qr(stack: Array, factor: Factor | None, accuracy: float) -> tuple[Array, Any, Array]:
    """Orthonormal W = stack·T, `factor` times T, and whether that succeeded, as it does at full column rank.

    Each pass resolves half the digits of what is left, and one whose Gram matrix is singular to rounding is
    repeated with a shift. Products treat each row alone, so rows may differ vastly in size without pivoting.
    """
    size = stack.shape[1]

    def one_pass(state: tuple[Array, Any, Any]) -> tuple[Array, Any, Any]:
        W, factor, (_, shift, left) = state
        gram, identity = W.T @ W, jnp.eye(size, dtype=bool)
        upper, inverse = lapack.cholesky(lax.select(identity, gram * (1 + shift), gram))
        failed = jnp.isnan(upper[0, 0])
        inverse = lax.select(failed, identity.astype(W.dtype), inverse)
        inflation = _inflation(gram, inverse)
        largest, total = reduce_together((MAX, inflation), (SUM, inflation * inflation))
        done = ~failed & (shift == 0) & (largest < np.inf) & (total <= (accuracy / eps(W)) ** 2)
        factor = factor and Factor(factor.T @ inverse, factor.log_det_T + jnp.sum(jnp.log(diagonal(inverse))))
        return W @ inverse, factor, jnp.stack([done, failed * (8 * shift + size * eps(W)), left - 1])

    def unfinished(state: tuple[Array, Any, Any]) -> Array:
        done, shift, left = state[2]
        return (done == 0) & (shift < 1) & (left > 0)  # only NaN or overflow defeats a shift of 1

    # The scalars share an array, so that one kernel updates them.
    W, factor, progress = lax.while_loop(
        unfinished, one_pass, (stack, factor, np.array([0, 0, _MOST_PASSES], stack.dtype))
    )
    return W, factor, progress[0] == 1


def graded_basis(matrix: Array) -> tuple[Array, Array, Array]:
    """W, T and log det T, to `tolerance` and for columns of any size. A failure gives NaN."""
    length = norms(matrix, 0)
    scaling = Factor(jnp.diag(1 / length), -jnp.sum(jnp.log(length)))
    W, factor, done = cholesky_qr(matrix / length, scaling, tolerance(matrix))
    return jnp.where(done, W, jnp.nan), factor.T, factor.log_det_T
