"""Refitting a series without each of its folds, in time that is about linear in the rows.

A fold whose rows are close together is filtered again over the stretch that it covers. A scattered one skips
from each of its rows to the next, with a summary of what lies between.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloo._core.control import take
from jaxloo._inputs.folds import Folds
from jaxloo._models.series.filters import LeftOut, in_chunks, left_out, no_ends, smooth
from jaxloo._models.series.information import Stacked
from jaxloo._models.series.process import Process, Series
from jaxloo._models.series.stretches import Sides, between, boundaries, concatenate, pick, summarise, tabulate

_BLOCK = 16  # rows to a tabulated stretch, which makes the table about as large as the filters' own arrays
_SKIP_COST = 100  # a skip takes about as much time and memory as filtering this many rows


def refitter(process: Process, series: Series, folds: Folds) -> tuple[Folds, Callable[[Array, int], LeftOut]]:
    """The folds with spans that measure their cost, and `refit(places, span)`. Padding has place n."""
    limits = [_SKIP_COST * dropped.shape[1] for dropped in folds.dropped]
    scattered = [span >= limit for span, limit in zip(folds.spans, limits, strict=True)]
    skip = _skipping(process, series) if any(scattered) else None
    refilter = None if all(scattered) else _refiltering(process, series)

    def refit(places: Array, span: int) -> LeftOut:
        return skip(places) if span >= _SKIP_COST * len(places) else refilter(places, span)  # type: ignore[misc]

    return folds.replace(spans=tuple(map(min, folds.spans, limits))), refit


def _refiltering(process: Process, series: Series) -> Callable[[Array, int], LeftOut]:
    n = len(series.y)
    befores, afters = smooth(process, series, lambda before, after, _: (before, after)).rows

    def refit(places: Array, span: int) -> LeftOut:
        start = jnp.minimum(jnp.min(places), n - span)
        gap, w, y = (lax.dynamic_slice_in_dim(a, start, span) for a in series)
        stretch = Series(gap.at[0].set(0), w.at[places - start].set(0, mode="drop"), y)
        ends = Sides(pick(befores, start[None]).stacked(), pick(afters, start[None] + span - 1).stacked())
        return pick(smooth(process, stretch, left_out, ends).rows, places - start)

    return refit


def _skipping(process: Process, series: Series) -> Callable[[Array], LeftOut]:
    n = len(series.y)
    blocks = -(-n // _BLOCK)
    table = tabulate(summarise(process, in_chunks(series, blocks, _BLOCK)))

    def summaries(start: Array, stop: Array) -> Stacked:
        """Of rows [start, stop), leaving out the last one's observation: a head, whole blocks and a tail."""
        first, last = -(-start // _BLOCK), (stop - 1) // _BLOCK
        head_stop = jnp.minimum(first * _BLOCK, stop)
        starts = jnp.concatenate([start, jnp.maximum(last * _BLOCK, head_stop)])
        rows = starts[None] + jnp.arange(_BLOCK, dtype=starts.dtype)[:, None]
        rows = jnp.where(rows < jnp.concatenate([head_stop, stop])[None], rows, n)
        observed = jnp.where(rows == jnp.tile(stop - 1, (1, 2)), n, rows)
        edges = summarise(process, Series(take(series.gap, rows), take(series.w, observed), take(series.y, rows)))
        head, tail = pick(edges, slice(len(start))), pick(edges, slice(len(start), None))
        rest = jax.tree.map(lambda *a: jnp.stack(a), *between(process, table, blocks, first, last), tail)
        return lax.scan(jax.checkpoint(lambda a, b: (concatenate(a, b), None), prevent_cse=False), head, rest)[0]

    def refit(places: Array) -> LeftOut:
        order = jnp.argsort(places)
        edges = jnp.pad(places[order] + 1, 1, constant_values=(0, n + 1))
        sides = boundaries(summaries(edges[:-1], edges[1:]), no_ends(process, series))
        before, after = (process.working(side) for side in pick(sides, jnp.argsort(order) + 1))
        return left_out(before, after, jax.tree.map(lambda a: take(a, places), series))

    return refit


def undetermined(counted: Array, knots: Array | None, order: int) -> Callable[[Array], Array]:
    """A function from a fold's places to those that the other rows do not determine.

    It counts rows and distinct x. No size of a variance can tell, since one far x makes that as large as it likes.
    """
    n, count = len(counted), jnp.sum(counted)
    ranks = jnp.where(counted, jnp.cumsum(counted) - 1, n)
    by_rank = None if knots is None else jnp.zeros_like(knots).at[ranks].set(knots, mode="drop")

    def first_free(taken: Array) -> Array:
        return jnp.argmin(jnp.zeros(len(taken) + 1, bool).at[taken].set(True, mode="drop"))

    def check(places: Array) -> Array:
        dropped = take(counted, places)
        left, taken = count - jnp.sum(dropped), take(ranks, places)
        if knots is None or by_rank is None:
            return jnp.broadcast_to(left < order, places.shape)
        low = by_rank[first_free(jnp.where(dropped, taken, n + 1))]
        high = by_rank[count - 1 - first_free(jnp.where(dropped, count - 1 - taken, n + 1))]
        return (left == 0) | ((low == high) & (take(knots, places) != low))

    return check
