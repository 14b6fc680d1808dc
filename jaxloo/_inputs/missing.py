"""Missing values: refused in rows that count, and filled in rows of weight zero."""

import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array

from jaxloo._core.compiled import jit, prepare
from jaxloo._core.platforms import on_one_cpu
from jaxloo._core.precision import immediately
from jaxloo._core.small import in_numpy_if_small
from jaxloo._core.tree import is_concrete, namespace
from jaxloo._core.types import Numbers
from jaxloo._inputs import sentinels
from jaxloo._inputs.arrays import on_host, positive
from jaxloo._inputs.frames import Names, place

GIVE_WEIGHT_ZERO = "give its row weight zero, or replace it"
_LEAST_SENTINEL_BYTES = 4  # a shorter integer cannot be `sentinels.RATIO` times another
_KERNEL_RATIO = 1e12  # a kernel squares its inputs, and this lets a code of 999999 through with three digits left
_IMPLICIT_ZEROS = 2  # `far_cells` treats any more copies of a value as it does two


def check_finite(
    name: str, array: Numbers, names: Names = None, rows: Numbers | None = None, remedy: str = "remove or replace it"
) -> None:
    """Raise if a concrete array holds NaN or infinity, in the given `rows` (a mask) or anywhere."""
    if not is_concrete((array, rows)) or array.dtype.kind in "biu":
        return
    array, rows = in_numpy_if_small((array, rows))
    with immediately(), np.errstate(all="ignore"):
        if np.isfinite(array.sum()):  # type: ignore[arg-type]
            return
        counted = True if rows is None else rows.reshape(-1, *[1] * (array.ndim - 1))
        bad = ~namespace((array, rows)).isfinite(array) & counted
        if not bad.any():
            return
    index = tuple(int(i) for i in np.unravel_index(on_host(bad).argmax(), bad.shape))
    raise _not_finite(name, on_host(array)[index], index, names, remedy)


def _not_finite(name: str, value: float, index: tuple[int, ...], names: Names, remedy: str) -> ValueError:
    kind = "a missing value (NaN)" if np.isnan(value) else "an infinite value"
    return ValueError(f"{name} has {kind}{place(index, names)}; {remedy}.")


def column_lengths(matrix: Numbers) -> np.ndarray:
    """The one pass over concrete data. A length is not finite if a cell is not, and is long if a cell is large."""
    if not isinstance(matrix, np.ndarray):
        return np.sqrt(on_host(prepare(_column_squares, matrix)))
    with np.errstate(all="ignore"):
        dtype = matrix.dtype if matrix.dtype == np.float32 else np.float64
        return np.sqrt(np.einsum("ij,ij->j", matrix, matrix, dtype=dtype, casting="unsafe"), dtype=np.float64)


@jit()
def _column_squares(matrix: Array) -> Array:
    return jnp.sum(matrix.astype(matrix.dtype if matrix.dtype == jnp.float64 else jnp.float32) ** 2, axis=0)


@jit("axis")
def _take_on_device(matrix: Array, positions: Array, axis: int) -> Array:
    return jnp.take(matrix, positions, axis)


def _take(matrix: Numbers, positions: np.ndarray | int, axis: int) -> np.ndarray:
    if isinstance(matrix, np.ndarray):
        return matrix[positions] if axis == 0 else matrix[:, positions]
    return on_host(prepare(_take_on_device, matrix, positions, axis=axis))


def fill_incomplete(
    name: str, covariates: Numbers, weights: Numbers | None, names: Names = None, refuse_sentinels: bool = True
) -> tuple[Numbers, Numbers | None]:
    """Covariates, (n,) or (n, p), that are safe to compute with, and the rows (n,) that had to be filled, or None.

    A missing value or a sentinel raises if its row is known to count. If that is not known until the weights
    are, `observe` makes the results NaN.
    """
    if not is_concrete(covariates):
        return (covariates, None) if weights is None else prepare(_fill_traced, covariates)
    if covariates.dtype.kind in "biu" and covariates.dtype.itemsize < _LEAST_SENTINEL_BYTES:
        return covariates, None
    matrix = np.asarray(covariates) if on_one_cpu(covariates) else covariates
    matrix = matrix[:, None] if matrix.ndim == 1 else matrix
    lengths = column_lengths(matrix)
    if not len(sentinels.could_hold_sentinel(lengths)):
        return covariates, None
    counted, incomplete = _counted(weights, len(matrix)), np.zeros(len(matrix), bool)
    if not counted.all() and not np.isfinite(lengths).all():
        # A row of NaN would send every column to the closer look below.
        incomplete[~counted] = ~np.isfinite(_take(matrix, np.flatnonzero(~counted), 0)).all(axis=1)
        matrix = _filled(matrix, incomplete, counted)
        lengths = column_lengths(matrix)
    sample = sentinels.sample_of(range(len(matrix)) if weights is None else np.flatnonzero(counted))
    more = np.zeros_like(incomplete)
    for j in sentinels.suspects(lengths, _take(matrix, sample, 0)).tolist():
        column = np.ascontiguousarray(_take(matrix, j, 1), np.float64)
        bad = _unusable(column, counted, sentinels.RATIO if refuse_sentinels else np.inf)
        if is_concrete(weights) and (refused := bad & counted).any():
            raise _refusal(name, column[refused.argmax()], (int(refused.argmax()), j)[: covariates.ndim], names)
        more |= bad
    if not (incomplete | more).any():
        return covariates, None
    matrix = _filled(matrix, more, counted)
    return matrix if covariates.ndim == 2 else matrix[:, 0], incomplete | more


def _counted(weights: Numbers | None, rows: int) -> np.ndarray:
    """The rows that may count."""
    return on_host(weights) > 0 if weights is not None and is_concrete(weights) else np.ones(rows, bool)


def _filled(matrix: Numbers, rows: np.ndarray, counted: np.ndarray) -> Numbers:
    """With a row that counts in place of these, which leaves every column's range as it was."""
    if not rows.any():
        return matrix
    filler = _take(matrix, int((counted & ~rows).argmax()), 0)
    with immediately():
        return namespace(matrix).where(rows[:, None], filler[None], matrix)


def _unusable(column: np.ndarray, counted: np.ndarray, ratio: float) -> np.ndarray:
    """The cells that are not finite, or are sentinels. One in a row of weight zero could still overflow."""
    bad = ~np.isfinite(column)
    judged = counted & ~bad
    if ratio < np.inf:
        bad[judged] = sentinels.far_cells(column[judged], ratio)
    if not counted.all():
        bad |= ~counted & (np.abs(column) / sentinels.RATIO > np.abs(column[judged]).max(initial=1))
    return bad


def _refusal(name: str, value: float, index: tuple[int, ...], names: Names) -> ValueError:
    if np.isfinite(value):
        return sentinels.sentinel_error(name, value, index, names)
    return _not_finite(name, value, index, names, GIVE_WEIGHT_ZERO)


@jit()
def _fill_traced(covariates: Array) -> tuple[Array, Array]:
    finite = jnp.isfinite(covariates)
    return jnp.where(finite, covariates, jnp.zeros_like(covariates)), ~jnp.all(finite.reshape(len(finite), -1), axis=1)


def fill_incomplete_sparse(
    name: str, matrix: scipy.sparse.csr_array, weights: Numbers | None
) -> tuple[scipy.sparse.csr_array, np.ndarray | None]:
    """`fill_incomplete` for a sparse matrix, whose filled rows are zero."""
    sizes = np.abs(matrix.data)
    if sizes.max(initial=0) < sentinels.RATIO:
        return matrix, None
    typical = np.median(np.nan_to_num(sizes[sentinels.sample_of(range(len(sizes)))], posinf=0))
    counted, by_column = _counted(weights, matrix.shape[0]), matrix.tocsc()
    incomplete, total = np.zeros_like(counted), np.count_nonzero(counted)
    for j in np.unique(matrix.indices[~(sizes / sentinels.RATIO < max(typical, 1))]).tolist():
        stored = slice(*by_column.indptr[j : j + 2])
        rows = by_column.indices[stored]
        zeros = min(int(total - np.count_nonzero(counted[rows])), _IMPLICIT_ZEROS)
        column = np.r_[by_column.data[stored], np.zeros(zeros)]
        bad = _unusable(column, np.r_[counted[rows], np.ones(zeros, bool)], sentinels.RATIO)[: len(rows)]
        if is_concrete(weights) and (refused := bad & counted[rows]).any():
            raise _refusal(name, column[refused.argmax()], (int(rows[refused.argmax()]), j), None)
        incomplete[rows[bad]] = True
    if not incomplete.any():
        return matrix, None
    data = np.where(np.repeat(incomplete, np.diff(matrix.indptr)), 0, matrix.data)
    return scipy.sparse.csr_array((data, matrix.indices, matrix.indptr), shape=matrix.shape), incomplete


def fill_incomplete_kernels(kernels: Numbers, weights: Numbers | None) -> tuple[Numbers, Numbers | None]:
    """`fill_incomplete` for kernels (..., n, n). A bad input spoils a row and a column, so the diagonal shows it."""
    if not is_concrete(kernels):
        return (kernels, None) if weights is None else prepare(_fill_traced_kernels, kernels, weights)
    n = kernels.shape[-1]
    counted = _counted(weights, n)
    with immediately(), np.errstate(all="ignore"):
        xp = namespace(kernels)
        incomplete = np.zeros(n, bool)
        for k, diagonal in enumerate(on_host(xp.linalg.diagonal(kernels)).reshape(-1, n).astype(np.float64)):
            bad = _unusable(diagonal, counted, _KERNEL_RATIO)
            if is_concrete(weights) and (bad & counted).any():
                row = int((bad & counted).argmax())
                raise _refusal("K", diagonal[row], (k, row, row)[-kernels.ndim :], None)
            incomplete |= bad
        if not incomplete.any() and np.isfinite(kernels.sum()):  # type: ignore[arg-type]
            return kernels, None
        needed, not_finite = counted & ~incomplete, ~xp.isfinite(kernels).reshape(-1, n, n)
        incomplete |= ~counted & on_host(xp.any(not_finite & needed[None, None], axis=(0, 2)))
        cleared = (not_finite & _in_row_or_column(~needed)) | _in_row_or_column(incomplete)
        kernels = xp.where(cleared.reshape(kernels.shape), 0, kernels)
    check_finite("K", kernels, remedy=GIVE_WEIGHT_ZERO)
    return kernels, incomplete


@jit()
def _fill_traced_kernels(kernels: Array, weights: Array) -> tuple[Array, Array]:
    not_finite = ~jnp.isfinite(kernels).reshape(-1, *kernels.shape[-2:])
    incomplete = jnp.any(not_finite & positive(weights)[None, None], axis=(0, 2))
    cleared = not_finite | _in_row_or_column(incomplete)
    return jnp.where(cleared.reshape(kernels.shape), jnp.zeros_like(kernels), kernels), incomplete


def _in_row_or_column(rows: Numbers) -> Numbers:
    """The cells (1, n, n) of a stack of kernels that involve any of these rows."""
    return rows[None, :, None] | rows[None, None, :]
