"""Every factorisation that jaxloo calls, of one matrix, and with no derivative.

On a CPU, jaxlib shares a batch of matrices among its threads and blocks one of them until all are done.
As many batched calls at once as there are threads therefore deadlock (seen in jaxlib 0.10.2 on two cores).
With few threads, a batch goes through these functions one matrix at a time.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import jax.scipy.linalg
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxloo._core.platforms import by_platform, cpu_threads

F = TypeVar("F", bound=Callable[..., Any])

_FEW_THREADS = 4  # no program of jaxloo's has more factorisations than this ready at once


def _safe_in_batches(function: F) -> F:
    @functools.wraps(function)
    def wrapped(*arrays: Any, **options: Any) -> Any:
        one = functools.partial(function, **options)
        guarded = custom_vmap(one)

        @guarded.def_vmap
        def _(length: int, batched: list[Any], *arrays: Any) -> tuple[Any, Any]:
            def member(varying: Any) -> Any:
                return guarded(*jax.tree.map(lambda shared, a: shared if a is None else a, arrays, varying))

            def run(in_turn: bool) -> Any:
                if in_turn:
                    return lax.map(member, jax.tree.map(lambda a, b: a if b else None, arrays, tuple(batched)))
                return jax.vmap(one, jax.tree.map(lambda b: 0 if b else None, tuple(batched)))(*arrays)

            results = by_platform(run, cpu=cpu_threads() <= _FEW_THREADS, accelerator=False)
            return results, jax.tree.map(lambda _: True, results)

        return guarded(*arrays)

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


lu_factor = _safe_in_batches(jax.scipy.linalg.lu_factor)
lu_solve = _safe_in_batches(jax.scipy.linalg.lu_solve)
