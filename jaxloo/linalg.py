"""Factorisations that are fast where that is verifiably accurate, and careful elsewhere."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from . import lapack
from .precision import eps, full_precision, jit
from .tree import is_concrete

T = TypeVar("T")

_MOST_PASSES = 24  # of Cholesky QR: enough for a condition number of 1/eps², with every other pass failing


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


Reduction = tuple[Callable[[Array, Array], Array], float]  # an operation and its identity
SUM: Reduction = (lax.add, 0)
MAX: Reduction = (lax.max, -np.inf)
LAST: Reduction = (lax.max, -1)  # of row numbers
_MANY_COLUMNS = 16  # from here separate reductions run faster, since they are vectorised


def reduce_together(*terms: tuple[Reduction, Array]) -> list[Array]:
    """Reduce arrays of one shape over their first axis, in order and with no derivative, where few digits will do.

    XLA compiles one kernel for two or more, where it would compile three for each `jnp.sum` of an expression.
    """
    reductions, arrays = [reduction for reduction, _ in terms], lax.stop_gradient([array for _, array in terms])
    if arrays[0].size >= _MANY_COLUMNS * len(arrays[0]):
        return [lax.reduce(a, a.dtype.type(start), f, (0,)) for (f, start), a in zip(reductions, arrays, strict=True)]

    def combine(left: list[Array], right: list[Array]) -> list[Array]:
        return [f(a, b) for (f, _), a, b in zip(reductions, left, right, strict=True)]

    starts = [np.array(start, a.dtype) for (_, start), a in zip(reductions, arrays, strict=True)]
    return lax.reduce(arrays, starts, combine, (0,))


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
    return eps(gram) * jnp.sqrt(squares(_inflation(gram, inverse))) <= tolerance(gram)


def _inflation(gram: Array, inverse: Array) -> Array:
    """The variance inflation factors, which amplify rounding however the columns are scaled."""
    return diagonal(gram) * squares(inverse, 1)


def diagonal(square: Array) -> Array:
    """As a strided slice, which unlike `jnp.diagonal` compiles to no code of its own."""
    return lax.slice(square.ravel(), (0,), (square.size,), (len(square) + 1,))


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
