"""Products with a basis B, for an η that has m coordinates in each row.

Coordinates in the basis are (m, r), and a matrix that acts on them is (m·r, m·r).
"""

import functools
import operator

import numpy as np
from jax import Array

from jaxloo._core.control import take
from jaxloo._core.rows import map_rows, sum_rows
from jaxloo._core.tree import Tree, is_numpy, namespace
from jaxloo._linalg.products import gram, quadratic_forms


class Span(Tree):
    parts: tuple[Array, ...]  # side by side they are B, which is joined only a block of rows at a time

    @property
    def width(self) -> int:
        return sum(part.shape[1] for part in self.parts)

    def on_rows(self, rows: Array) -> "Span":
        return Span(parts=tuple(take(part, rows) for part in self.parts))

    def times(self, z: Array) -> Array:
        """Bzᵀ, (n, m)."""
        pieces = namespace(z).split(z, np.cumsum([part.shape[1] for part in self.parts[:-1]]), axis=1)
        return functools.reduce(operator.add, (part @ z.T for part, z in zip(self.parts, pieces, strict=True)))

    def coordinates(self, g: Array) -> Array:
        """gᵀB, (m, r)."""
        return namespace((g, self)).concatenate([g.T @ part for part in self.parts], axis=1)

    def gram(self, curvatures: Array) -> Array:
        """Σᵢ cᵢ ⊗ bᵢbᵢᵀ, for symmetric cᵢ, (n, m, m)."""
        (n, m, _), r = curvatures.shape, self.width
        if m == 1:
            # A derivative cannot pass through the root of a curvature that may be zero.
            return gram(curvatures[:, 0, 0], self.parts, joined, signed=not is_numpy(curvatures))
        upper, places = _pairs(m)

        def blocks(kept: Array, c: Array, *parts: Array) -> Array:
            B = joined(parts)
            return ((kept[:, None] * c)[:, :, None] * B[:, None]).reshape(len(B), -1).T @ B

        ones, pairs = namespace(curvatures).ones(n, curvatures.dtype), curvatures[:, *upper]
        total = sum_rows(blocks, ones, pairs, *self.parts, width=pairs.shape[1] * r)
        return total.reshape(-1, r, r)[places].swapaxes(1, 2).reshape(m * r, m * r)

    def variances(self, covariance: Array) -> Array:
        """bᵢᵀΣbᵢ, (n, m, m)."""
        r = self.width
        if (m := len(covariance) // r) == 1:
            return map_rows(lambda *parts: quadratic_forms(joined(parts), covariance), *self.parts)[:, None, None]
        upper, places = _pairs(m)
        blocks = covariance.reshape(m, r, m, r).swapaxes(1, 2)[upper].reshape(-1, r)

        def forms(*parts: Array) -> Array:
            B = joined(parts)
            return ((B @ blocks.T).reshape(len(B), -1, r) @ B[:, :, None])[:, :, 0]

        return map_rows(forms, *self.parts, width=len(blocks))[:, places]


def joined(parts: tuple[Array, ...]) -> Array:
    return namespace(parts).concatenate(parts, axis=1)


def _pairs(m: int) -> tuple[tuple[np.ndarray, ...], np.ndarray]:
    """The entries of an upper triangle, and for each entry of a symmetric matrix its place among them."""
    upper, places = np.triu_indices(m), np.zeros((m, m), np.int32)
    places[upper] = places.T[upper] = np.arange(len(upper[0]))
    return upper, places
