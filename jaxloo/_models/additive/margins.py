"""A P-spline in one column, written in the eigenvectors of its penalty: the constant, the straight line, then wiggles.

The penalties of a spline or a tensor are then diagonal, and each unpenalised column is a product of straight lines.
"""

import dataclasses
import functools

import numpy as np
from jax import Array

from jaxloo._core.tree import namespace

_OVERHANG = 0.001  # of the data's range: how far the knots extend beyond each end, as mgcv's do


@dataclasses.dataclass(frozen=True)
class Margin:
    k: int
    cyclic: bool = False
    period: tuple[float, float] | None = None

    @property
    def unpenalised(self) -> int:
        """The constant, and the straight line unless the ends must join."""
        return 1 if self.cyclic else 2

    @property
    def eigenvalues(self) -> np.ndarray:
        return _penalty_spectrum(self.k, self.cyclic)[0]

    def ends(self, x: Array, origin: Array, w: Array) -> tuple[Array, Array]:
        """The period, or else the range of the rows of positive weight, measured like x from `origin`."""
        if self.period is not None:
            return (self.period[0] - origin).astype(w.dtype), (self.period[1] - origin).astype(w.dtype)
        xp = namespace((x, w))
        return xp.where(w > 0, x, np.inf).min(), xp.where(w > 0, x, -np.inf).max()

    def basis(self, x: Array, low: Array, high: Array) -> Array:
        """(rows, k). Beyond its ends, a curve repeats if it is cyclic, and goes straight on if not."""
        u = ((x - low) / (high - low))[:, None]
        splines = _cyclic_splines(u, self.k) if self.cyclic else _open_splines(u, self.k)
        return splines @ _penalty_spectrum(self.k, self.cyclic)[1].astype(x.dtype)


@functools.cache
def _penalty_spectrum(k: int, cyclic: bool) -> tuple[np.ndarray, np.ndarray]:
    """The second difference penalty's eigenvalues, in rising order, and its eigenvectors."""
    identity, unpenalised = np.eye(k), Margin(k, cyclic).unpenalised
    _, s, vt = np.linalg.svd(np.diff(np.vstack([identity, identity[:2]]) if cyclic else identity, 2, axis=0))
    polynomials, wiggles = np.linalg.qr(np.vander(np.arange(k), unpenalised, increasing=True))[0], k - unpenalised
    return np.r_[np.zeros(unpenalised), s[:wiggles][::-1] ** 2], np.hstack([polynomials, vt[:wiggles][::-1].T])


def _cyclic_splines(u: Array, k: int) -> Array:
    return _b_spline((k * u - np.arange(k, dtype=u.dtype)[None] + k / 2) % k - k / 2)


def _open_splines(u: Array, k: int) -> Array:
    xp, intervals = namespace(u), (k - 3) / (1 + 2 * _OVERHANG)  # between knots, in one unit of u

    def from_centres(u: Array) -> Array:
        return intervals * (u + _OVERHANG) + 1 - np.arange(k, dtype=u.dtype)[None]

    inside = xp.where(u < 0, 0, xp.where(u > 1, 1, u))  # `clip` would halve the derivative at the ends
    slopes = intervals * _b_spline_slope(from_centres(np.array([[0], [1]], u.dtype)))  # type: ignore[arg-type]
    return _b_spline(from_centres(inside)) + (u - inside) * xp.where(u < 0, slopes[:1], slopes[1:])


def _b_spline(t: Array) -> Array:
    """The cubic B-spline on the knots −2, −1, 0, 1, 2."""
    outer, inner = _ramps(t)
    return (outer * outer * outer - 4 * inner * inner * inner) / 6


def _b_spline_slope(t: Array) -> Array:
    outer, inner = _ramps(t)
    return namespace(t).sign(t) * (4 * inner * inner - outer * outer) / 2


def _ramps(t: Array) -> tuple[Array, Array]:
    xp, distance = namespace(t), abs(t)
    return xp.maximum(2 - distance, 0), xp.maximum(1 - distance, 0)
