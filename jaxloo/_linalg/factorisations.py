"""Factorisations that are fast where that is verifiably accurate, and careful elsewhere."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxloo._core.compiled import numpy_or_jit
from jaxloo._core.control import while_loop
from jaxloo._core.precision import eps, full_precision
from jaxloo._core.tree import is_numpy, namespace
from jaxloo._linalg import lapack
from jaxloo._linalg.arithmetic import MAX, SUM, diagonal, masked, norms, reduce_together, squares
from jaxloo._linalg.tolerances import tolerance

_SHIFT_GROWTH = 8  # after each failure in a row: few are then repeated, and a shift is never far more than needed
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


def inverted(matrix: Array) -> Array:
    """Differentiable. A singular matrix gives no finite result."""
    if not is_numpy(matrix):
        return _inverted(matrix)
    try:
        return np.linalg.inv(matrix)  # type: ignore[return-value]
    except np.linalg.LinAlgError:
        return matrix * np.nan


@jax.custom_jvp
def _inverted(matrix: Array) -> Array:
    return lapack.lu_solve(lapack.lu_factor(matrix), jnp.eye(len(matrix), dtype=matrix.dtype))


@_inverted.defjvp
@full_precision
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = _inverted(*primals)
    return inverse, -inverse @ tangents[0] @ inverse


def log_abs_det(matrix: Array) -> Array:
    return np.linalg.slogdet(matrix)[1] if is_numpy(matrix) else _log_abs_det(matrix)  # type: ignore[return-value]


@jax.custom_jvp
def _log_abs_det(matrix: Array) -> Array:
    return jnp.log(abs(diagonal(lapack.lu_factor(matrix)[0]))).sum()


@_log_abs_det.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return _log_abs_det(*primals), (inverted(*primals).T * tangents[0]).sum()


def eliminate(matrix: Array, right: Array) -> Array:
    """`solve` for batches of tiny systems. It does not pivot, so `matrix` is positive definite up to scaling."""
    system, size = jnp.concatenate([matrix, right], axis=1), len(matrix)
    for j in range(size):
        row = system[j, None] / system[j, j]
        system = jnp.where(jnp.arange(size)[:, None] == j, row, system - system[:, j, None] * row)
    return system[:, size:]


class Cholesky(NamedTuple):
    upper: Array  # R, with RᵀR = the Gram matrix
    inverse: Array  # R⁻¹
    accurate: Array  # whether both are good to `tolerance`


def cholesky(gram: Array) -> Cholesky:
    upper, inverse = lapack.cholesky(gram)
    return Cholesky(upper, inverse, survives_squaring(gram, inverse))


def survives_squaring(gram: Array, inverse: Array) -> Array:
    """Whether the rounding in a Gram matrix, whose Cholesky factor has this inverse, stays within `tolerance`."""
    return eps(gram) * namespace(gram).sqrt(squares(_inflation(gram, inverse))) <= tolerance(gram)


def _inflation(gram: Array, inverse: Array) -> Array:
    """The variance inflation factors, which amplify rounding however the columns are scaled."""
    return diagonal(gram) * squares(inverse, 1)


class Factor(NamedTuple):
    T: Array
    log_det_T: Array


class CholeskyQr(NamedTuple):
    W: Array
    factor: Factor | None
    succeeded: Array


class _Passes(NamedTuple):
    W: Array
    factor: Factor | None
    progress: Array  # whether done, the next shift, and the passes left: one array, so that one kernel updates them


@numpy_or_jit("accuracy")
def cholesky_qr(stack: Array, factor: Factor | None, accuracy: float) -> CholeskyQr:
    """Orthonormal W = stack·T, `factor` times T, and whether that succeeded, as it does at full column rank.

    Each pass resolves half the digits of what is left, and one whose Gram matrix is singular to rounding is
    repeated with a shift. Products treat each row alone, so rows may differ vastly in size without pivoting.
    """
    xp, size = namespace(stack), stack.shape[1]

    def one_pass(state: _Passes) -> _Passes:
        W, factor, (_, shift, left) = state
        gram, identity = W.T @ W, xp.eye(size, dtype=bool)
        upper, inverse = lapack.cholesky(xp.where(identity, gram * (1 + shift), gram))
        failed = xp.isnan(upper[0, 0])
        inverse = xp.where(failed, identity.astype(W.dtype), inverse)
        inflation = _inflation(gram, inverse)
        largest, total = reduce_together((MAX, inflation), (SUM, inflation * inflation))
        done = ~failed & (shift == 0) & (largest < np.inf) & (total <= (accuracy / eps(W)) ** 2)
        factor = factor and Factor(factor.T @ inverse, factor.log_det_T + xp.log(diagonal(inverse)).sum())
        shift = masked(_SHIFT_GROWTH * shift + size * eps(W), failed)
        return _Passes(W @ inverse, factor, xp.stack([done.astype(W.dtype), shift, left - 1]))

    def unfinished(state: _Passes) -> Array:
        done, shift, left = state.progress
        return (done == 0) & (shift < 1) & (left > 0)  # only NaN or overflow defeats a shift of 1

    last = while_loop(unfinished, one_pass, _Passes(stack, factor, np.array([0, 0, _MOST_PASSES], stack.dtype)))  # type: ignore[arg-type]
    return CholeskyQr(last.W, last.factor, last.progress[0] == 1)


class GradedBasis(NamedTuple):
    W: Array  # orthonormal: the matrix times T
    T: Array
    log_det_T: Array


def graded_basis(matrix: Array) -> GradedBasis:
    """An orthonormal basis, to `tolerance` and for columns of any size. A failure gives NaN."""
    xp, length = namespace(matrix), norms(matrix, 0)
    scaling = Factor(xp.diag(1 / length), -xp.log(length).sum())
    W, factor, succeeded = cholesky_qr(matrix / length[None], scaling, tolerance(matrix))
    assert factor is not None
    return GradedBasis(xp.where(succeeded, W, np.nan), *factor)
