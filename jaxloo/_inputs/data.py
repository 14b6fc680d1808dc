"""The arguments that constructors and `predict` have in common."""

from typing import NamedTuple

import numpy as np

from jaxloo._core.precision import immediately
from jaxloo._core.small import in_numpy_if_small
from jaxloo._core.tree import is_concrete
from jaxloo._core.types import ArrayLike, Numbers
from jaxloo._inputs.arrays import float_type, positive, read_matrix, read_numbers
from jaxloo._inputs.frames import Names, by_name, check_aligned, column_names, index_digest
from jaxloo._inputs.limits import check_memory
from jaxloo._inputs.missing import GIVE_WEIGHT_ZERO, check_finite, fill_incomplete, fill_incomplete_kernels


class Given(NamedTuple):
    """y and the weights, checked but still in the types that they came in."""

    y: Numbers
    weights: Numbers | None
    index_digest: np.ndarray | None
    target_names: Names = None


def read_response(y: ArrayLike, weights: ArrayLike, rows: int | None = None, beside: ArrayLike = None) -> Given:
    """Check y and the weights, which may be None.

    Args:
        y, weights: as for `jaxloo.ols`.
        rows: how many there must be.
        beside: the predictors as the user gave them, whose pandas index must agree with y's.
    """
    check_aligned({"the predictors": beside, "y": y, "weights": weights})
    index = index_digest(beside, y, weights)
    names, y = column_names(y), read_numbers("y", y)
    if y.ndim not in (1, 2) or 0 in y.shape[1:]:
        raise ValueError(f"y must have shape (rows,) or (rows, targets), but has shape {y.shape}.")
    if rows is not None:
        check_rows(y, rows)
    if len(y) == 0:
        raise ValueError("y has no rows; a fit needs at least one.")
    counted = None
    if weights is not None:
        weights = read_numbers("weights", weights)
        if weights.shape != y.shape[:1]:
            raise ValueError(f"weights must have shape {y.shape[:1]}, one a row, but has shape {weights.shape}.")
        if not is_concrete(weights):
            return Given(y, weights, index, names)
        counted = _check_weights(in_numpy_if_small(weights))
    check_finite("y", y, names, counted, GIVE_WEIGHT_ZERO)
    return Given(y, weights, index, names)


def _check_weights(weights: Numbers) -> Numbers:
    """Returns the rows that count."""
    check_finite("weights", weights)
    with immediately():
        least, counted = weights.min(), positive(weights)
        if least.item() < 0:
            raise ValueError(f"weights is negative ({least}) at row {weights.argmin()}; use 0 to drop a row.")
        if not counted.any():
            raise ValueError("weights are all zero, which leaves no rows; at least one must be positive.")
    return counted


def check_rows(y: Numbers, rows: int) -> None:
    if len(y) != rows:
        raise ValueError(f"y has {len(y)} rows but the predictors have {rows}; give one y for each row.")


class Problem(NamedTuple):
    """A dense model's checked arguments."""

    matrix: Numbers  # X, or the kernels
    given: Given
    incomplete: Numbers | None  # as from `fill_incomplete`


def read_design(X: ArrayLike, y: ArrayLike, weights: ArrayLike) -> Problem:
    """Check X, y and the weights for a dense regression."""
    matrix = read_matrix("X", X)
    n, p = matrix.shape
    if p == 0:
        raise ValueError(f"X has shape {matrix.shape}; it needs at least one column.")
    y, weights, *_ = given = read_response(y, weights, beside=X)
    if is_concrete(matrix):
        # A copy of X and its basis, a factorisation's square matrices, and a copy of y.
        needed, dtype = 2 * n * p + 4 * min(n, p) ** 2 + y.size, float_type(matrix, y, weights=weights)
        check_memory(f"Factorising X of shape {(n, p)}", needed, dtype, "Use stream or matrix_free.", matrix)
    check_rows(y, n)
    matrix, incomplete = fill_incomplete("X", matrix, weights, column_names(X))
    return Problem(matrix, given, incomplete)


def read_kernels(K: ArrayLike, y: ArrayLike, weights: ArrayLike) -> Problem:
    """`read_design`, for one kernel or a stack."""
    kernels = read_numbers("K", K)
    if kernels.ndim not in (2, 3) or kernels.shape[-1] != kernels.shape[-2] or 0 in kernels.shape:
        raise ValueError(f"K must have shape (n, n) or (k, n, n), but has shape {kernels.shape}.")
    n = kernels.shape[-1]
    given = read_response(y, weights, n)
    if is_concrete(kernels):
        check_kernel_memory(kernels, n, kernels.size // n**2)
    kernels, incomplete = fill_incomplete_kernels(kernels, given.weights)
    return Problem(kernels, given, incomplete)


def check_kernel_memory(beside: Numbers, rows: int, count: int = 1) -> None:
    """A concrete kernel is decomposed in float64, whatever its own type."""
    needed = (2 * count + 3) * rows**2  # each kernel and its copy, the eigenvectors, and the eigensolver's workspace
    check_memory(f"A kernel on {rows} rows", needed, np.float64, "Use additive, or ridge on features.", beside)


def read_points(name: str, value: ArrayLike, width: int | None = None, names: Names = None) -> Numbers:
    """Points (rows, inputs), which may be given as (rows,) if there is one input."""
    points = read_numbers(name, by_name(value, names))
    points = points[:, None] if points.ndim == 1 and width in (None, 1) else points
    if points.ndim != 2 or points.shape[1] != (width or max(points.shape[1], 1)):
        raise ValueError(f"{name} must have shape (rows, {width or 'inputs'}), but has shape {points.shape}.")
    return points


def read_new_rows(new: ArrayLike, width: int, names: Names = None) -> Numbers:
    """Checked rows to predict at."""
    rows = read_numbers("new", by_name(new, names))
    if rows.ndim != 2 or rows.shape[1] != width:
        raise ValueError(f"new must have shape (rows, {width}), but has shape {rows.shape}.")
    check_finite("new", rows, names)
    # With x64 off, JAX would wrap a long integer round.
    return rows.astype(np.float64) if isinstance(rows, np.ndarray) and rows.dtype.kind in "iu" else rows
