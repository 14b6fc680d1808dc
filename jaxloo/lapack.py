"""Every factorisation that jaxloo calls, of one matrix, and with no derivative.

On a CPU, jaxlib shares a batch of matrices among its threads and blocks one of them until all are done.
As many batched calls at once as there are cores therefore deadlock (seen in jaxlib 0.10.2 on two cores).
With few cores, a batch goes through these functions one matrix at a time.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import psutil
from jax import Array, lax
from jax.custom_batching import sequential_vmap

F = TypeVar("F", bound=Callable[..., Any])

_process = psutil.Process()
_FEW_CORES = (len(_process.cpu_affinity()) if hasattr(_process, "cpu_affinity") else psutil.cpu_count()) <= 4


def _safe_in_batches(function: F) -> F:
    @functools.wraps(function)
    def wrapped(*arrays: Any, **options: Any) -> Any:
        one = functools.partial(function, **options)
        return (sequential_vmap(one) if _FEW_CORES and jax.default_backend() == "cpu" else one)(*arrays)

    return wrapped  # type: ignore[return-value]


@_safe_in_batches
def eigh(matrix: Array) -> tuple[Array, Array]:
    """Eigenvalues in rising order, and eigenvectors, from the lower triangle."""
    vectors, values = lax.linalg.eigh(matrix, symmetrize_input=False)
    return values, vectors


@_safe_in_batches
def cholesky(gram: Array) -> tuple[Array, Array]:
    """Upper R with RᵀR = gram, and R⁻¹."""
    upper = lax.linalg.cholesky(gram, symmetrize_input=False).T
    return upper, lax.linalg.triangular_solve(upper, jnp.eye(len(upper), dtype=upper.dtype), left_side=True)


@_safe_in_batches
def qr(matrix: Array, *, mode: str = "reduced") -> Any:
    return jnp.linalg.qr(matrix, mode=mode)


@_safe_in_batches
def svd(matrix: Array, *, algorithm: Any = None) -> Any:
    return lax.linalg.svd(matrix, full_matrices=False, algorithm=algorithm)


lu_factor = _safe_in_batches(jax.scipy.linalg.lu_factor)
lu_solve = _safe_in_batches(jax.scipy.linalg.lu_solve)
