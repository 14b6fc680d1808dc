"""Reading a scan of scores along one log λ: which points are minima, and where the true minimum lies.

A scan runs from low to high λ, along the last axis.
"""

import numpy as np
from jax import Array

from jaxloo._core.control import running_max
from jaxloo._core.precision import eps
from jaxloo._core.tree import namespace
from jaxloo._scores.ranges import Box

COLLAPSE_SLOPE = 0.5  # a score that falls faster than √λ as λ → 0 is on its way to zero
PLATEAU_ULPS = 1e3  # the rounding on a plateau, which makes many false minima
_COARSE_SPACING = 1.5  # a score built from λ/(s² + λ) has no features much narrower than π in log λ


def coarse_grid(box: Box, core: Box, most: int) -> tuple[Array, Array]:
    """Even steps over the core and one step to each end of the box, padded to `most`; and how many they are."""
    xp, (low, high), (first, last) = namespace(box), box, core
    step = xp.minimum(xp.maximum(_COARSE_SPACING, (high - low) / (most - 1)), (high - low) / 4)
    first = xp.clip(first, low + step, high - 3 * step)
    last = xp.clip(last, first + 2 * step, high - step)
    steps = xp.fmin(xp.fmax(xp.ceil((last - first) / _COARSE_SPACING), 2), most - 3)
    i = xp.arange(-1, most - 1, dtype=low.dtype)
    grid = xp.where(i < 0, low, xp.where(i > steps, high, first + (last - first) * i / steps))
    return grid, steps[0].astype(np.int32) + 3


def _neighbours(scores: Array) -> tuple[Array, Array]:
    xp = namespace(scores)
    edge = xp.full_like(scores[..., :1], np.inf)
    return xp.concatenate([edge, scores[..., :-1]], axis=-1), xp.concatenate([scores[..., 1:], edge], axis=-1)


def minima(grid: Array, scores: Array) -> Array:
    """Which points are local minima, leaving out a collapse to zero."""
    xp, (before, after) = namespace(scores), _neighbours(scores)
    lowest = (scores < before) & (scores <= after)
    first = xp.argmax(xp.isfinite(scores), axis=-1, keepdims=True)
    spacing, score, following = (xp.take_along_axis(a, first, -1) for a in (_neighbours(grid)[1] - grid, scores, after))
    collapsing = (score >= 0) & (following > score * xp.exp(COLLAPSE_SLOPE * spacing))
    # Beside a collapse, a minimum must have a peak before it that is more than rounding.
    peaks = xp.where(xp.isfinite(scores), scores, -np.inf)
    real = lowest & (running_max(peaks) > scores + PLATEAU_ULPS * eps(scores) * abs(scores))
    return xp.where(collapsing & real.any(axis=-1, keepdims=True), real, lowest)


def parabola_vertices(grid: Array, scores: Array) -> tuple[Array, Array]:
    """The lowest place on the parabola through each point and its neighbours, and a bound on the dip there."""
    xp, (before, after) = namespace(scores), _neighbours(scores)
    bend = before - 2 * scores + after
    curved = xp.isfinite(bend) & (bend > 0)
    spacing = xp.minimum(*(abs(side - grid) for side in _neighbours(grid)))
    return grid + xp.where(curved, spacing * (before - after) / (2 * bend), 0), xp.where(curved, bend / 4, 0)


def rational_vertices(grid: Array, scores: Array, count: Array) -> tuple[Array, Array]:
    """The same, from the ratio of two quadratics in λ through five points, where that has a minimum nearby.

    A score has this form towards both ends, and everywhere if the singular values are alike. From a coarse scan
    it often leaves Newton's method a single step, which halves the time that many targets take.
    """
    xp = namespace(scores)
    index = xp.arange(len(grid), dtype=np.int32)
    near = xp.clip(index - 2, 0, count - 5)[None] + np.array([[2], [1], [3], [0], [4]], np.int32)
    t, g = xp.exp(grid[near] - grid[None]), list(scores[near] - scores[None])
    best, dip = rational_minimum(t, g)
    place = grid + xp.log(best)
    nearby = (place > grid[xp.maximum(index - 1, 0)]) & (place < grid[xp.minimum(index + 1, count - 1)]) & (dip >= 0)
    plain_place, plain_dip = parabola_vertices(grid, scores)
    return xp.where(nearby, place, plain_place), xp.where(nearby, xp.maximum(2 * dip, plain_dip), plain_dip)


def rational_minimum(t: Array, g: list[Array]) -> tuple[Array, Array]:
    """Where the ratio of two quadratics through five points (t, g) has its minimum, and minus its value there."""
    xp = namespace(t)
    unit = abs(g[3]) + abs(g[4])
    # Thiele's continued fraction g₀ + (t − t₀)/(g₁ + (t − t₁)/(g₂ + …)), multiplied out from the bottom.
    g = [value / unit for value in g]
    for j in range(1, 5):
        g[j:] = [(t[i] - t[j - 1]) / (g[i] - g[j - 1]) for i in range(j, 5)]
    zero = xp.zeros_like(unit)
    p, q = [g[4], zero, zero], [zero + 1, zero, zero]
    for j in (3, 2, 1, 0):
        p, q = [g[j] * p[k] - t[j] * q[k] + (q[k - 1] if k else 0) for k in range(3)], p
    # The slope of p/q has the sign of a + 2bt + ct².
    a, b, c = p[1] * q[0] - p[0] * q[1], p[2] * q[0] - p[0] * q[2], p[2] * q[1] - p[1] * q[2]
    root = xp.sqrt(b * b - a * c)
    best = xp.where(b > 0, -a / (b + root), (root - b) / c)
    dip = -unit * (p[0] + best * (p[1] + best * p[2])) / (q[0] + best * (q[1] + best * q[2]))
    return best, dip
