"""Decomposing an n×n Gram matrix: a kernel, or XXᵀ for wide data."""

import jax.numpy as jnp
from jax import Array, lax

from .. import lapack
from ..linalg import divide
from ..smoother import Weights


def decompose(kernel: Array, weights: Weights, intercept: bool) -> tuple[Array, Array, Array]:
    """Eigenvalues of the weighted kernel beside the intercept, their unweighted basis, and which are alive."""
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
    values, vectors = lapack.eigh(matrix - jnp.diag(apart * ~weights.counted))
    alive = jnp.arange(len(values)) >= len(values) - weights.count + intercept
    return values, divide(vectors * alive, root_w[:, None]), alive
