"""Decomposing an n×n Gram matrix: a kernel, or XXᵀ for wide data."""

from typing import NamedTuple

import numpy as np
from jax import Array

from jaxloo._core.compiled import numpy_or_jit
from jaxloo._core.control import repair_if
from jaxloo._core.tree import namespace
from jaxloo._inputs.weights import Weights
from jaxloo._linalg import lapack
from jaxloo._linalg.arithmetic import diagonal, divide, masked

_SMALL_EIGENVALUE = 0.01  # of the largest: a norm this small rounds about as finely as the entries do


class Spectrum(NamedTuple):
    values: Array  # the eigenvalues of the weighted kernel beside the intercept, in rising order
    basis: Array  # the eigenvectors, without the weights
    active: Array  # the others, which come first, stand for the intercept and the rows of weight zero


@numpy_or_jit("intercept", "graded")
def decompose(kernel: Array, weights: Weights, intercept: bool, graded: bool = False) -> Spectrum:
    values, vectors = (graded_eigh if graded else lapack.eigh)(_weighted(kernel, weights, intercept))
    return Spectrum(values, *_unweighted(vectors, weights, intercept))


def _weighted(kernel: Array, weights: Weights, intercept: bool) -> Array:
    xp = namespace(kernel)
    root_w = xp.sqrt(weights.values)
    matrix = root_w[:, None] * kernel * root_w[None]
    # The intercept and the rows of weight zero are given a negative eigenvalue, which sets them apart.
    apart = abs(diagonal(matrix)).max()
    apart = xp.where(apart > 0, 2 * apart, 1)
    if intercept:
        q = root_w / xp.sqrt(weights.total)
        image = matrix @ q
        image = image - (q @ image - apart) / 2 * q
        matrix -= xp.stack([q, image], axis=1) @ xp.stack([image, q])
    return matrix - xp.diag(masked(apart, ~weights.counted)) if weights.given else matrix


def _unweighted(vectors: Array, weights: Weights, intercept: bool) -> tuple[Array, Array]:
    xp, n = namespace(vectors), len(vectors)
    active = xp.arange(n, dtype=vectors.dtype) >= n - weights.count + int(intercept)
    return masked(vectors, active[None]) * divide(1.0, xp.sqrt(weights.values))[:, None], active


def graded_eigh(matrix: Array) -> tuple[Array, Array]:
    """`eigh`, which in float32 is made as accurate as the entries are, and not just relative to the norm."""
    values, vectors = lapack.eigh(matrix)
    if matrix.dtype == np.float64:
        return values, vectors
    xp, threshold = namespace(matrix), _SMALL_EIGENVALUE * values[-1]
    small = values < threshold

    def of_small_block() -> tuple[Array, Array]:
        # The others keep their order and their vectors, but shrink to just above these, so as to add no rounding.
        shrunk = threshold * xp.linspace(2, 3, len(values), dtype=values.dtype)
        block = xp.where(small[:, None] & small[None], vectors.T @ (matrix @ vectors), xp.diag(shrunk))
        better, rotation = lapack.eigh(block)
        return xp.where(small, better, values), vectors @ rotation

    return repair_if(small.any() & (values[-1] > 0), of_small_block, (values, vectors))
