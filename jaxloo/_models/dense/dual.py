"""Decomposing an n×n Gram matrix: a kernel, or XXᵀ for wide data."""

import jax.numpy as jnp
from jax import Array, lax

from jaxloo._core.control import repair_if
from jaxloo._core.precision import jit
from jaxloo._inputs.weights import Weights
from jaxloo._linalg import host, lapack
from jaxloo._linalg.arithmetic import divide

_SMALL_EIGENVALUE = 0.01  # of the largest: a norm this small rounds about as finely as the entries do


@host.stage("intercept", "graded")
def decompose(kernel: Array, weights: Weights, intercept: bool, graded: bool = False) -> tuple[Array, Array, Array]:
    """Eigenvalues of the weighted kernel beside the intercept, their unweighted basis, and which are active."""
    matrix = _weighted(kernel, weights, intercept)
    values, vectors = (graded_eigh if graded else _eigh)(matrix)
    return values, *_unweighted(vectors, weights, intercept)


@jit("intercept")
def _weighted(kernel: Array, weights: Weights, intercept: bool) -> Array:
    root_w = jnp.sqrt(weights.values)
    matrix = root_w[:, None] * kernel * root_w
    # The intercept and the rows of weight zero are given a negative eigenvalue, which sets them apart.
    apart = jnp.max(jnp.abs(jnp.diagonal(matrix)))
    apart = jnp.where(apart > 0, 2 * apart, 1)
    if intercept:
        q = root_w * lax.rsqrt(weights.total)
        image = matrix @ q
        image = image - (q @ image - apart) / 2 * q
        matrix = matrix - jnp.outer(q, image) - jnp.outer(image, q)
    return matrix - jnp.diag(apart * ~weights.counted)


@jit("intercept")
def _unweighted(vectors: Array, weights: Weights, intercept: bool) -> tuple[Array, Array]:
    active = jnp.arange(len(vectors)) >= len(vectors) - weights.count + intercept
    return divide(vectors * active, jnp.sqrt(weights.values)[:, None]), active


def _eigh(matrix: Array) -> tuple[Array, Array]:
    return (host.eigh if host.holds(matrix) else lapack.eigh)(matrix)


def graded_eigh(matrix: Array) -> tuple[Array, Array]:
    """`eigh`, which in float32 is made as accurate as the entries are, and not just relative to the norm."""
    values, vectors = _eigh(matrix)
    if matrix.dtype == jnp.float64:
        return values, vectors
    small = values < _SMALL_EIGENVALUE * values[-1]

    def of_small_block() -> tuple[Array, Array]:
        # The others keep their order and their vectors, but shrink so as to add no rounding.
        shrunk = _SMALL_EIGENVALUE * values[-1] * jnp.linspace(2, 3, len(values), dtype=values.dtype)
        block = jnp.where(jnp.outer(small, small), vectors.T @ (matrix @ vectors), jnp.diag(shrunk))
        better, rotation = lapack.eigh(block)
        return jnp.where(small, better, values), vectors @ rotation

    return repair_if(jnp.any(small) & (values[-1] > 0), of_small_block, (values, vectors))
