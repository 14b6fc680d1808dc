"""Reading a scan of scores along one log λ: which points are minima, and where the true minimum lies."""

import jax.numpy as jnp
from jax import Array, lax

from jaxloo._core.precision import eps

COLLAPSE_SLOPE = 0.5  # a score that falls faster than √λ as λ → 0 is on its way to zero
_COARSE_SPACING = 1.5  # a score built from λ/(s² + λ) has no features much narrower than π in log λ


def coarse_grid(box: tuple[Array, Array], core: tuple[Array, Array], most: int) -> tuple[Array, Array]:
    """Even steps over the core and one step to each end of the box, padded to `most`; and how many they are."""
    (low, high), (first, last) = box, core
    step = jnp.clip(_COARSE_SPACING, (high - low) / (most - 1), (high - low) / 4)
    first = jnp.clip(first, low + step, high - 3 * step)
    last = jnp.clip(last, first + 2 * step, high - step)
    steps = jnp.clip(jnp.ceil((last - first) / _COARSE_SPACING), 2, most - 3)
    i = jnp.arange(-1, most - 1, dtype=low.dtype)
    grid = jnp.where(i < 0, low, jnp.where(i > steps, high, first + (last - first) * i / steps))
    return grid, jnp.int32(steps[0]) + 3


def _neighbours(scores: Array) -> tuple[Array, Array]:
    padded = jnp.pad(scores, [(0, 0)] * (scores.ndim - 1) + [(1, 1)], constant_values=jnp.inf)
    return padded[..., :-2], padded[..., 2:]


def minima(grid: Array, scores: Array) -> Array:
    """Which points of a scan from low to high λ are local minima, leaving out a collapse to zero."""
    before, after = _neighbours(scores)
    lowest = (scores < before) & (scores <= after)
    first = jnp.argmax(jnp.isfinite(scores))
    growth = jnp.exp(COLLAPSE_SLOPE * (grid[first + 1] - grid[first]))
    collapsing = (scores[first] >= 0) & (after[first] > scores[first] * growth)
    # Beside a collapse, a minimum must be more than rounding on a plateau.
    rise = scores + 1e3 * eps(scores) * jnp.abs(scores)
    peaks = jnp.where(jnp.isfinite(scores), scores, -jnp.inf)
    real = lowest & (lax.cummax(peaks) > rise)
    return jnp.where(collapsing & jnp.any(real), real, lowest)


def parabola_vertices(grid: Array, scores: Array) -> tuple[Array, Array]:
    """The lowest place on the parabola through each point and its neighbours, and a bound on the dip there."""
    before, after = _neighbours(scores)
    bend = before - 2 * scores + after
    curved = jnp.isfinite(bend) & (bend > 0)
    spacing = jnp.minimum(*(jnp.abs(side - grid) for side in _neighbours(grid)))
    return grid + jnp.where(curved, spacing * (before - after) / (2 * bend), 0), jnp.where(curved, bend / 4, 0)


def rational_vertices(grid: Array, scores: Array, count: Array) -> tuple[Array, Array]:
    """The same, from the ratio of two quadratics in λ through five points, where that has a minimum nearby.

    A score has this form towards both ends, and everywhere if the singular values are alike.
    """
    index = jnp.arange(len(grid))
    near = jnp.clip(index - 2, 0, count - 5) + jnp.array([2, 1, 3, 0, 4])[:, None]
    t, g = jnp.exp(grid[near] - grid), list(scores[near] - scores)
    unit = jnp.abs(g[3]) + jnp.abs(g[4])
    # Thiele's continued fraction g₀ + (t − t₀)/(g₁ + (t − t₁)/(g₂ + …)), multiplied out from the bottom.
    g = [value / unit for value in g]
    for j in range(1, 5):
        g[j:] = [(t[i] - t[j - 1]) / (g[i] - g[j - 1]) for i in range(j, 5)]
    zero = jnp.zeros_like(unit)
    p, q = [g[4], zero, zero], [zero + 1, zero, zero]
    for j in (3, 2, 1, 0):
        p, q = [g[j] * p[k] - t[j] * q[k] + (q[k - 1] if k else 0) for k in range(3)], p
    # The slope of p/q has the sign of a + 2bt + ct².
    a, b, c = p[1] * q[0] - p[0] * q[1], p[2] * q[0] - p[0] * q[2], p[2] * q[1] - p[1] * q[2]
    root = jnp.sqrt(b * b - a * c)
    best = jnp.where(b > 0, -a / (b + root), (root - b) / c)
    dip = -unit * (p[0] + best * (p[1] + best * p[2])) / (q[0] + best * (q[1] + best * q[2]))
    place = grid + jnp.log(best)
    found = (place > grid[jnp.maximum(index - 1, 0)]) & (place < grid[jnp.minimum(index + 1, count - 1)]) & (dip >= 0)
    rough_place, rough_dip = parabola_vertices(grid, scores)
    return jnp.where(found, place, rough_place), jnp.where(found, jnp.maximum(2 * dip, rough_dip), rough_dip)
