"""A penalty matrix's eigenvalues, and which of them are only rounding."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxloo._core.precision import eps
from jaxloo._core.tree import is_numpy, namespace
from jaxloo._linalg import lapack
from jaxloo._linalg.arithmetic import masked

# Sizes are relative to the largest entry or eigenvalue.
_EIGH_ULPS = 8  # `eigh`'s own error, below which an eigenvalue means nothing
_GIVEN_ULPS = 16  # the rounding of a few operations in the type that the matrix came in
_COMPUTED_ENTRY = 2e-13  # a thousand ulps of float64, which a chain of products can leave in place of a zero
_COMPUTED_EIGENVALUE = 2e-12  # ten times that, since an eigenvalue gathers the errors of a whole row
_GAP = 100  # no smooth spectrum has such a ratio between neighbours: a second difference penalty's largest is 8
# A matrix must be symmetric and semi-definite to this share of its digits: 2e-9 in float64, 2e-4 in float32.
# That passes the rounding of an inverse or a change of basis, and stops a matrix that was built wrongly.
_CHECKED_DIGITS = 0.55


class Spectrum(NamedTuple):
    """S = D·V·diag(values)·Vᵀ·D, for one matrix or a stack. D = diag(scale) takes out the columns' units."""

    scale: Array
    vectors: Array
    values: Array  # in rising order
    positive: Array  # which values are more than rounding

    @property
    def _root_values(self) -> Array:
        xp = namespace(self)
        return xp.sqrt(xp.where(self.positive, self.values, 1))[..., None]

    @property
    def root(self) -> Array:
        """R, with RᵀR = S. Its rows for the null space are zero."""
        return masked(self._root_values * self.vectors.mT * self.scale[..., None, :], self.positive[..., None])

    @property
    def directions(self) -> Array:
        """Rows G, with GSGᵀ = diag(positive)."""
        return self.vectors.mT / self.scale[..., None, :] / self._root_values

    @property
    def uncertainty(self) -> Array:
        """For each direction, how many units of rounding the null space may be off by: S's condition on its range."""
        xp = namespace(self)
        smallest = xp.min(xp.where(self.positive, self.values, np.inf), axis=-1, keepdims=True)
        return xp.broadcast_to(1 + self.values[..., -1:] / smallest, self.values.shape)


def spectrum_of(matrices: Array, given_eps: float) -> Spectrum:
    """`given_eps` is that of the type that the matrices came in."""
    scale = _scale(matrices, given_eps)
    values, vectors = eigh((matrices + matrices.mT) / 2 / scale[..., None] / scale[..., None, :])
    return Spectrum(scale, vectors, values, _positive(values, given_eps))


def faults_of(matrices: Array, spectrum: Spectrum, given_eps: float) -> dict[str, Array]:
    """For each way of not being a penalty, which of the matrices have that fault."""
    allowed, scale, values = given_eps**_CHECKED_DIGITS, spectrum.scale, spectrum.values
    skew = (abs(matrices - matrices.mT) / scale[..., None] / scale[..., None, :]).max(axis=(-2, -1))
    return {
        "is not symmetric; pass (S + S.T) / 2 if that is what you mean": ~(skew <= allowed),
        "is not positive semi-definite; build it as D.T @ D": ~(values[..., 0] >= -allowed * abs(values[..., -1])),
    }


def eigh(matrices: Array) -> tuple[Array, Array]:
    if is_numpy(matrices):
        return np.linalg.eigh(matrices)  # type: ignore[return-value]
    return jnp.vectorize(lapack.eigh, signature="(n,n)->(n),(n,n)")(matrices)


def _scale(matrices: Array, given_eps: float) -> Array:
    """The root of the diagonal. A row that should be zero may hold rounding from the others, and is not scaled up."""
    xp = namespace(matrices)
    diagonal = xp.linalg.diagonal(matrices)
    largest = abs(diagonal).max(axis=-1, keepdims=True)
    faint = abs(matrices).max(axis=-1) <= max(_GIVEN_ULPS * given_eps, _COMPUTED_ENTRY) * largest
    # A faint row that touches only faint rows is a penalty in small units.
    only_rounding = (diagonal <= 0) | (faint & xp.any((matrices != 0) & ~faint[..., None, :], axis=-1))
    return xp.sqrt(xp.where(only_rounding, xp.where(largest > 0, largest, 1), diagonal))


def _positive(values: Array, given_eps: float) -> Array:
    """Rounding in a computed penalty can be well above eps, but then a gap sets it apart.

    The eigenvalues of a long difference penalty fall as low, with no gap.
    """
    xp = namespace(values)
    relative = values / xp.maximum(values[..., -1:], 1)
    next_up = xp.concatenate([relative[..., 1:], relative[..., -1:]], axis=-1)
    small = relative < max(_GIVEN_ULPS * given_eps, _COMPUTED_EIGENVALUE)
    null = (relative <= _EIGH_ULPS * eps(values)) | (small & (next_up > _GAP * relative))
    return xp.cumsum(null[..., ::-1], axis=-1)[..., ::-1] == 0  # all below a null value are null
