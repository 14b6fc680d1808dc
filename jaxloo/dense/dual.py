"""Decomposing an n×n Gram matrix: a kernel, or XXᵀ for wide data."""

import jax.numpy as jnp
from jax import Array, lax

from .. import host, lapack
from ..linalg import divide
from ..precision import jit
from ..smoother import Weights


@host.stage("intercept")
def decompose(kernel: Array, weights: Weights, intercept: bool) -> tuple[Array, Array, Array]:
    """Eigenvalues of the weighted kernel beside the intercept, their unweighted basis, and which are alive."""
    matrix = _weighted(kernel, weights, intercept)
    values, vectors = (host.eigh if host.holds(matrix) else lapack.eigh)(matrix)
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
    alive = jnp.arange(len(vectors)) >= len(vectors) - weights.count + intercept
    return divide(vectors * alive, jnp.sqrt(weights.values)[:, None]), alive
