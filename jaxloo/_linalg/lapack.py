"""Every factorisation that jaxloo calls, of one matrix, and with no derivative.

On a CPU, jaxlib shares a batch of matrices among its threads and blocks one of them until all are done.
As many batched calls at once as there are threads therefore deadlock (seen in jaxlib 0.10.2 on two cores).
With few threads, a batch goes through these functions one matrix at a time.

`eigh` and `cholesky` keep NumPy arrays in NumPy. A failure gives NaN there too.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxloo._core.platforms import by_platform, cpu_threads
from jaxloo._core.types import PyTree

F = TypeVar("F", bound=Callable[..., Any])

_FEW_THREADS = 4  # no program of jaxloo's has more factorisations than this ready at once
_LEAST_HALF = 32  # a smaller block costs less to invert than the calls to split it


def _safe_in_batches(function: F) -> F:
    @functools.wraps(function)
    def wrapped(*arrays: PyTree, **options: object) -> PyTree:
        one = functools.partial(function, **options)
        guarded = custom_vmap(one)

        @guarded.def_vmap
        def _(length: int, batched: list[PyTree], *arrays: PyTree) -> tuple[PyTree, PyTree]:
            def member(varying: PyTree) -> PyTree:
                return guarded(*jax.tree.map(lambda shared, a: shared if a is None else a, arrays, varying))

            def run(one_by_one: bool) -> PyTree:
                if one_by_one:
                    return lax.map(member, jax.tree.map(lambda a, b: a if b else None, arrays, tuple(batched)))
                return jax.vmap(one, jax.tree.map(lambda b: 0 if b else None, tuple(batched)))(*arrays)

            results = by_platform(run, cpu=cpu_threads() <= _FEW_THREADS, accelerator=False)
            return results, jax.tree.map(lambda _: True, results)

        return guarded(*arrays)

    return wrapped  # type: ignore[return-value]


def eigh(matrix: Array) -> tuple[Array, Array]:
    """Eigenvalues in rising order, and eigenvectors, from the lower triangle."""
    if not isinstance(matrix, np.ndarray):
        return _eigh(matrix)
    try:
        return tuple(np.linalg.eigh(matrix))
    except np.linalg.LinAlgError:
        return np.full_like(matrix[0], np.nan), np.full_like(matrix, np.nan)


def cholesky(gram: Array) -> tuple[Array, Array]:
    """Upper R with RᵀR = gram, and R⁻¹."""
    if not isinstance(gram, np.ndarray):
        return _cholesky(gram)
    try:
        upper = np.linalg.cholesky(gram).T
        return upper, _triangular_inverse(upper)
    except np.linalg.LinAlgError:
        return np.full_like(gram, np.nan), np.full_like(gram, np.nan)


def _triangular_inverse(upper: np.ndarray) -> np.ndarray:
    """By halves. NumPy's `inv` takes four times the work, and SciPy's would wake other threads than NumPy's."""
    if (half := len(upper) // 2) < _LEAST_HALF:
        return np.linalg.inv(upper)
    inverse = np.zeros_like(upper)
    inverse[:half, :half], inverse[half:, half:] = map(_triangular_inverse, (upper[:half, :half], upper[half:, half:]))
    inverse[:half, half:] = -inverse[:half, :half] @ upper[:half, half:] @ inverse[half:, half:]
    return inverse


@_safe_in_batches
def _eigh(matrix: Array) -> tuple[Array, Array]:
    vectors, values = lax.linalg.eigh(matrix, symmetrize_input=False)
    return values, vectors


@_safe_in_batches
def _cholesky(gram: Array) -> tuple[Array, Array]:
    upper = lax.linalg.cholesky(gram, symmetrize_input=False).T
    return upper, lax.linalg.triangular_solve(upper, jnp.eye(len(upper), dtype=upper.dtype), left_side=True)


lu_factor = _safe_in_batches(jax.scipy.linalg.lu_factor)
lu_solve = _safe_in_batches(jax.scipy.linalg.lu_solve)
