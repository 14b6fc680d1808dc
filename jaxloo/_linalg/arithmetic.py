"""Quotients, sums and norms that are safe at zero and quick to compile."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jax import Array, lax

from jaxloo._core.tree import is_numpy, namespace
from jaxloo._core.types import Numbers


def divide(numerator: Array | float, denominator: Array, where: Array | None = None, otherwise: float = 0.0) -> Array:
    """A quotient that is `otherwise`, with finite derivatives, where the denominator is not positive."""
    where = denominator > 0 if where is None else where
    xp = namespace((numerator, denominator, where))
    return xp.where(where, numerator / xp.where(where, denominator, 1), otherwise)


def masked(array: Array, mask: Numbers | np.bool_ | bool) -> Array:
    """`array` times a mask of the same rank, or one flag. Unlike `where`, it keeps NaN."""
    return array * namespace((array, mask)).asarray(mask, array.dtype)


def squares(matrix: Array, axis: int | None = None) -> Array:
    if isinstance(matrix, np.ndarray) and matrix.ndim == 2 and axis == 1:
        return np.einsum("ij,ij->i", matrix, matrix)  # with no copy of what may be the data
    return (matrix * matrix).sum(axis=axis)


class Reduction(NamedTuple):
    in_jax: Callable[[Array, Array], Array]
    in_numpy: np.ufunc
    start: float


SUM = Reduction(lax.add, np.add, 0)
MAX = Reduction(lax.max, np.maximum, -np.inf)
LAST = Reduction(lax.max, np.maximum, -1)  # of row numbers
_MANY_COLUMNS = 16  # from here separate reductions run faster, since they are vectorised


def reduce_together(*terms: tuple[Reduction, Array]) -> list[Array]:
    """Reduce arrays of one shape over their first axis, in order and with no derivative, where few digits will do.

    XLA compiles one kernel for two or more, where it would compile three for each `jnp.sum` of an expression.
    """
    reductions, arrays = [reduction for reduction, _ in terms], [array for _, array in terms]
    if is_numpy(arrays):
        return [r.in_numpy.reduce(a, initial=r.start, dtype=a.dtype) for r, a in terms]
    arrays = lax.stop_gradient(arrays)
    starts = [np.array(r.start, a.dtype) for r, a in terms]
    if arrays[0].size >= _MANY_COLUMNS * len(arrays[0]):
        return [lax.reduce(a, start, r.in_jax, (0,)) for r, a, start in zip(reductions, arrays, starts, strict=True)]

    def combine(left: list[Array], right: list[Array]) -> list[Array]:
        return [r.in_jax(a, b) for r, a, b in zip(reductions, left, right, strict=True)]

    return lax.reduce(arrays, starts, combine, (0,))


def norms(matrix: Array, axis: int) -> Array:
    """Euclidean norms whose squares may overflow or underflow."""
    largest = abs(matrix).max(axis=axis, keepdims=True, initial=0)
    return largest.squeeze(axis) * namespace(matrix).sqrt(squares(divide(matrix, largest), axis))


def diagonal(square: Array) -> Array:
    """As a strided slice, which unlike `jnp.diagonal` compiles to no code of its own."""
    if is_numpy(square):
        return square.diagonal()
    return lax.slice(square.ravel(), (0,), (square.size,), (len(square) + 1,))


def mask_matrix(mask: Array, like: Array) -> Array:
    """diag(mask), in the type of `like`."""
    return namespace(mask).diag(mask.astype(like.dtype))
