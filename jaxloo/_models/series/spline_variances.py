"""The posterior variance of a natural spline whose knots are the distinct x that count.

The filters' process also wanders between the knots, which the spline does not. So the state here is (f, f′, f″), f″
is linear across a gap and zero at the two ends, and the penalty on a gap h from f″ = a to b is
λh·((a + b)²/4 + (a − b)²/12). Nothing is subtracted from a variance, so it keeps its digits at any λ.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxloo._core.rows import map_rows
from jaxloo._core.tree import select
from jaxloo._models.series.information import Row, Stacked, Unrolled
from jaxloo._models.series.process import Process

_REVERSED = np.outer([1, -1, 1], [1, -1, 1])[:, :, None, None]  # what reversing x does to `Stacked.upper`
_NUMBERS_PER_POINT = 64  # three triangles of information, and the four derivatives


class Gap(NamedTuple):
    """From one knot to the next. Its unknowns are f″ at its start, then the state at its end."""

    length: Array
    start_bends: Array  # 1, or 0 at the spline's end, where f″ is zero
    end_bends: Array


def _crossed(information: Unrolled, gap: Gap, lam: Array) -> Unrolled:
    """What is known of a gap's unknowns, from its penalty and from the information on the state at its start."""
    (h, a, b), zero = gap, jnp.zeros_like(gap.length)
    crossed = Unrolled([Row(zero, [zero] * (4 - j)) for j in range(4)])
    for precision, entries in ((lam * h / 4, [a, zero, zero, b]), (lam * h / 12, [a, zero, zero, -b])):
        crossed = crossed.absorb(precision, [*entries, zero])[0]
    for j, (precision, tail) in enumerate(information.rows):
        f, slope, bend = [zero] * j + [zero + 1] + tail[:-1]
        old, new = f * h * h / 6 - slope * h / 2 + bend, f * h * h / 3 - slope * h / 2
        crossed = crossed.absorb(precision, [a * old, f, slope - f * h, b * new, zero])[0]
    return crossed


def _filtered(gaps: Gap, w: Array, lam: Array) -> Stacked:
    """The information at each row from itself and those before it. Arrays are (rows, lanes, 1)."""

    def step(information: Unrolled, row: tuple[Gap, Array]) -> tuple[Unrolled, Unrolled]:
        moved = Unrolled(_crossed(information, row[0], lam).rows[1:])
        seen = select(row[0].length > 0, moved, information).observe(row[1], jnp.zeros_like(row[1]))[0]
        return seen, seen

    zero = jnp.zeros_like(w[0])
    start = Unrolled([Row(zero, [zero] * (3 - j)) for j in range(3)])
    return lax.scan(jax.checkpoint(step, prevent_cse=False), start, (gaps, w))[1].stacked()


def spline_variances(process: Process, knots: Array, w: Array, unit: Array, x: Array, chosen: Array) -> Array:
    """Of the derivative that `chosen` marks, at x. `unit` is the typical gap, and the weights' mean is 1."""
    n, counted, per_unit = len(knots), w > 0, process.scale / unit
    lam = 1 / jnp.maximum(process.variance, 1 / process.rigid)
    # A row of weight zero is no knot, so it joins the counted one before it.
    knots = knots[lax.cummax(jnp.where(counted, jnp.arange(n, dtype=np.int32), jnp.argmax(counted).astype(np.int32)))]
    bends = ((knots > knots[0]) & (knots < knots[-1])).astype(w.dtype)

    def both_ways(array: Array) -> Array:
        return jnp.stack([array, array[::-1]], axis=1)[:, :, None]

    along, bending = both_ways(knots) * np.array([[[1], [-1]]], w.dtype), both_ways(bends)
    gaps = Gap(jnp.diff(along, axis=0, prepend=along[:1]) * per_unit, jnp.roll(bending, 1, axis=0), bending)
    information = _filtered(gaps, both_ways(w), lam)
    first_inner, last_inner = jnp.sum(knots == knots[0]), n - jnp.sum(knots == knots[-1])

    def at(x: Array) -> Array:
        following = jnp.searchsorted(knots, x, side="right")
        right = jnp.clip(following, first_inner.astype(following.dtype), last_inner.astype(following.dtype))
        # Across a wide gap only the expansion about the nearer knot keeps its digits, so the gap is crossed towards it.
        onwards = knots[right] - x <= x - knots[right - 1]
        near, far = jnp.where(onwards, right, right - 1), jnp.where(onwards, right - 1, right)

        def side(rows: Array, forwards: Array) -> Stacked:
            place, lane = jnp.where(forwards, rows, n - 1 - rows), (~forwards).astype(rows.dtype)
            return jax.tree.map(lambda a: a[..., place, lane, :], information)

        sign = jnp.where(onwards, 1, -1).astype(x.dtype)
        t, h = (sign * per_unit * (end - start) for end, start in ((x, knots[near]), (knots[near], knots[far])))
        inside = ((following > 0) & (following < n)).astype(x.dtype)
        t, h, a, b, inside = (column[:, None] for column in (t, h, bends[far], bends[near], inside))
        posterior = _crossed(Unrolled.of(side(far, onwards)), Gap(h, a, b), lam)
        beyond = side(near, ~onwards)  # whose filter sees the slope reversed
        posterior = posterior.join(Unrolled.of(beyond._replace(upper=beyond.upper * _REVERSED.astype(x.dtype))))

        zero, one = jnp.zeros_like(t), jnp.ones_like(t)
        f, slope = jnp.stack([zero, one, zero, zero]), jnp.stack([zero, zero, one, zero])
        f2, f3, t = (
            jnp.stack([zero, zero, zero, inside * b]),
            jnp.stack([-a, zero, zero, b]) * (inside / h)[None],
            t[None],
        )
        derivatives = [f + t * (slope + t * (f2 / 2 + t * f3 / 6)), slope + t * (f2 + t * f3 / 2), f2 + t * f3, f3]
        return posterior.stacked().variance(jnp.select(list(chosen), derivatives))[:, 0]

    return map_rows(at, x.astype(w.dtype), width=_NUMBERS_PER_POINT) * (per_unit**2) ** jnp.argmax(chosen).astype(
        w.dtype
    )
