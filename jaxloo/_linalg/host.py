"""Large linear algebra on concrete data on a CPU, which goes to BLAS and LAPACK.

Unlike XLA, BLAS computes one triangle of a symmetric product, and can write to NumPy's huge pages. The arrays
are shared with JAX, not copied. It is SciPy's BLAS, which JAX 0.10 uses too: NumPy's has other
threads, which would spin against theirs. BLAS reads a row-major array as its transpose.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np
from jax import Array
from numpy.typing import DTypeLike
from scipy.linalg import get_blas_funcs, get_lapack_funcs

from jaxloo._core.platforms import on_one_cpu
from jaxloo._core.precision import numpy_or_jit
from jaxloo._core.tree import is_concrete
from jaxloo._core.types import Numbers, PyTree

F = TypeVar("F", bound=Callable[..., Any])

_LEAST_NUMBERS = 2**20  # with fewer, calling a stage's parts one by one costs what BLAS saves
_LEAST_WIDTH = 128  # narrower data is bound by its passes, which XLA runs on every core
_BLOCK_ROWS = 2048  # enough for BLAS to run at full speed, while a transformed block stays small
_COPIED_ROWS = 8  # of wide data at a time, so that their transformed copy stays in cache
_ALIGNMENT = 64  # bytes
_MOST_SYEVD_ROWS = 32_766  # beyond this, the size of its workspace, 2n² + 6n + 1, overflows an int32


def holds(rows: Numbers, *others: PyTree) -> bool:
    """Whether products with `rows` go to BLAS."""
    if rows.size < _LEAST_NUMBERS or min(rows.shape) < _LEAST_WIDTH or not is_concrete((rows, others)):
        return False
    return on_one_cpu(rows)


def stage(*static: str) -> Callable[[F], F]:
    """`numpy_or_jit`, unless the host holds the first argument. It then runs as it is, so compile its parts."""

    def decorate(function: F) -> F:
        elsewhere = numpy_or_jit(*static)(function)

        @functools.wraps(function)
        def wrapped(*args: Any, **options: Any) -> Any:
            return (function if holds(*args) else elsewhere)(*args, **options)

        return wrapped  # type: ignore[return-value]

    return decorate


def aligned(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Empty memory on a boundary where JAX on a CPU adopts it. Its copy of any other is five times slower."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


def _beside(rows: Array, result: np.ndarray) -> Array:
    return jax.device_put(result, rows.sharding if rows.committed else None)


def _blocks(rows: Array, transform: PyTree, size: int) -> Iterator[tuple[slice, np.ndarray]]:
    """`transform` is a tree, and its result is new memory."""
    shared, transform = jax.tree.map(np.asarray, (rows, transform))
    for start in range(0, len(rows), size):
        yield slice(start, start + size), transform(shared[start : start + size])


def _mirrored(triangle: np.ndarray) -> np.ndarray:
    whole = np.add(triangle, triangle.T, out=aligned(triangle.shape, triangle.dtype))
    np.fill_diagonal(whole, triangle.diagonal())
    return whole


@np.errstate(all="ignore")
def gram(weights: Array, rows: Array, transform: PyTree) -> Array:
    syrk, total = get_blas_funcs("syrk", dtype=rows.dtype), np.zeros((rows.shape[1],) * 2, rows.dtype).T
    root_w = np.sqrt(np.asarray(weights))[:, None]
    for span, block in _blocks(rows, transform, _BLOCK_ROWS):
        if np.any(root_w[span] != 1):
            block *= root_w[span]
        total = syrk(1, block.T, beta=1, c=total, overwrite_c=True)
    return _beside(rows, _mirrored(total))


@np.errstate(all="ignore")
def times(rows: Array, transform: PyTree, matrices: tuple[Array, ...]) -> tuple[Array, ...]:
    gemm = get_blas_funcs("gemm", dtype=rows.dtype)
    products = [aligned((len(rows), matrix.shape[1]), rows.dtype) for matrix in matrices]
    for span, block in _blocks(rows, transform, _BLOCK_ROWS):
        for matrix, product in zip(matrices, products, strict=True):
            if product.size:
                gemm(1, np.asarray(matrix).T, block.T, c=product[span].T, overwrite_c=True)
    return tuple(_beside(rows, product) for product in products)


@np.errstate(all="ignore")
def outer(rows: Array, transform: PyTree) -> tuple[Array, Array]:
    whole = aligned(rows.shape, rows.dtype)
    for span, block in _blocks(rows, transform, _COPIED_ROWS):
        whole[span] = block
    return _with_square(rows, whole)


def outer_of_product(rows: Array, left: Array) -> tuple[Array, Array]:
    whole = aligned((len(left), rows.shape[1]), rows.dtype)
    get_blas_funcs("gemm", dtype=rows.dtype)(1, np.asarray(rows).T, np.asarray(left).T, c=whole.T, overwrite_c=True)
    return _with_square(rows, whole)


def _with_square(rows: Array, whole: np.ndarray) -> tuple[Array, Array]:
    triangle = get_blas_funcs("syrk", dtype=rows.dtype)(1, whole.T, trans=True)
    return _beside(rows, whole), _beside(rows, _mirrored(triangle))


def eigh(matrix: Array) -> tuple[Array, Array]:
    """As `lapack.eigh`, which in jaxlib 0.12.2 takes twice as long. A failure gives NaN."""
    driver = "syevd" if len(matrix) <= _MOST_SYEVD_ROWS else "syevr"
    values, vectors, *_, failed = get_lapack_funcs(driver, dtype=matrix.dtype)(np.asarray(matrix).T)
    shared = aligned(matrix.shape, matrix.dtype)
    shared[...] = vectors
    return _beside(matrix, values * np.nan if failed else values), _beside(matrix, shared)
