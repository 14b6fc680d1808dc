"""Forward and backward information filters over a series.

What the rows before and after row i say about its state, joined without the row itself, gives its LOO
prediction directly.

A long series is cut into chunks that advance together. A first pass sums up each chunk. Joining those
summaries, in a logarithmic number of steps, gives every chunk its starting information.

A short series in an eager call waits for the compiler, not for its steps. It takes one scan, with the two filters
side by side, which compiles to about a seventh as many kernels.
"""

import functools
import math
from collections.abc import Callable
from typing import Generic, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxloo._core.compiled import jit
from jaxloo._core.control import take
from jaxloo._core.platforms import by_platform
from jaxloo._core.precision import eps
from jaxloo._core.types import PyTree, T
from jaxloo._linalg.arithmetic import divide
from jaxloo._models.series.information import Information, Stacked
from jaxloo._models.series.process import Process, Series
from jaxloo._models.series.stretches import Sides, boundaries, pick, summarise

Read = Callable[[Information, Information, Series], T]

_ONE_CHUNK = 512  # a series up to this long is not worth the code that chunks need
_ONE_SCAN = 4096  # beyond this, a search's steps over single rows add up to a good part of what compiling chunks takes
_VECTOR_LANES = 8  # the float64 numbers in a CPU's widest vector
_ACCELERATOR_CHUNK = 64  # a step there is expensive, but with shorter chunks joining them would be most of the work


class Smoothed(NamedTuple, Generic[T]):
    rows: T
    log_determinant: Array  # of W + λS, over that of λS
    misfit: Array  # (targets,): the least value of the penalised sum of squares


def _cpu_lanes(n: int) -> int:
    """Lanes fill a CPU's vectors, and √n of them stay in its cache."""
    return 1 if n <= _ONE_CHUNK else max(math.isqrt(n) // _VECTOR_LANES, 1) * _VECTOR_LANES


def fits_one_scan(n: int, dtype: np.dtype) -> bool:
    """Rounding builds up along a chunk, so float32 keeps its chunks."""
    return n <= (_ONE_CHUNK if dtype == np.float32 else _ONE_SCAN)


def longest_chunk(n: int) -> int:
    """On any platform."""
    return -(-n // _cpu_lanes(n))


def no_ends(process: Process, series: Series) -> Sides:
    return Sides(*[Stacked.nothing(process.order, series.y.shape[-1], series.y.dtype)] * 2)


def in_chunks(series: Series, lanes: int, length: int) -> Series:
    """Padded, and shaped (length, lanes, …)."""
    padding = ((0, lanes * length - len(series.y)), (0, 0))
    return jax.tree.map(lambda a: jnp.pad(a, padding).reshape(lanes, length, -1).swapaxes(0, 1), series)


def smooth(process: Process, series: Series, read: Read[T], ends: Sides | None = None) -> Smoothed[T]:
    """`read(before, after, row)` for every row, and the totals that REML needs.

    `ends` is the information from beyond the series: on the state before its first gap, and at its last row.
    """
    n, ends = len(series.y), ends or no_ends(process, series)
    if process.one_scan:
        sides = _side_by_side(process, series, ends)
        return Smoothed(read(*sides.rows, series), sides.log_determinant, sides.misfit)
    lanes = _cpu_lanes(n)
    wide = lanes if n <= _ACCELERATOR_CHUNK**2 else max(lanes, -(-n // _ACCELERATOR_CHUNK))
    return by_platform(functools.partial(_smooth, process, series, read, ends), cpu=lanes, accelerator=wide)


@jit()  # so that every score and fit of a series shares one trace
def _side_by_side(process: Process, series: Series, ends: Sides) -> Smoothed[tuple[Information, Information]]:
    """The information before and after each row. A step observes a row and crosses a gap, in both directions."""
    ahead = np.arange(len(series.y) + 1, dtype=np.int32)  # the last of these is padding
    crossed, seen = np.c_[ahead, ahead[::-1]], np.c_[np.roll(ahead, 1), ahead[::-1]]
    rows = Series(take(series.gap, crossed), take(series.w, seen), take(series.y, seen))
    start = process.working(jax.tree.map(lambda *a: jnp.concatenate(a, axis=-2), *ends))
    leaves, structure = jax.tree.flatten(start)
    # XLA compiles a kernel for each array that a step gives, and one more to store it, so like entries share one.
    alike = len({leaf.shape for leaf in leaves}) == 1

    def packed(information: Information) -> PyTree:
        return jnp.stack(jax.tree.leaves(information)) if alike else information

    def unpacked(entries: PyTree) -> Information:
        return jax.tree.unflatten(structure, list(entries)) if alike else entries

    def step(carry: Smoothed[PyTree], row: Series) -> tuple[Smoothed[PyTree], PyTree]:
        observed, misfit = unpacked(carry.rows).observe(row.w, row.y)
        moved, drop = process.either_way(observed, row.gap, forwards=np.array([[True], [False]]))
        return Smoothed(packed(moved), carry.log_determinant + drop, carry.misfit + misfit), carry.rows

    zeros = jnp.zeros_like(rows.w[0]), jnp.zeros_like(rows.y[0])
    (final, drops, misfits), history = lax.scan(step, Smoothed(packed(start), *zeros), rows)
    before = unpacked(jax.tree.map(lambda a: jnp.moveaxis(a[1:, ..., 0, :], 0, -2), history))
    after = unpacked(jax.tree.map(lambda a: jnp.moveaxis(a[:0:-1, ..., 1, :], 0, -2), history))
    log_determinant = drops[0, 0] + jnp.sum(jnp.log(unpacked(final).stacked().precision[:, 0]))
    return Smoothed((before, after), log_determinant, misfits[0])


@jit()  # a fit passes over the rows twice, and traces this once
def _chunk_ends(process: Process, chunks: Series, ends: Sides) -> Sides:
    before, after = boundaries(summarise(process, chunks), ends)
    return Sides(pick(before, slice(-1)), pick(after, slice(1, None)))


def _smooth(process: Process, series: Series, read: Read[T], ends: Sides, lanes: int) -> Smoothed[T]:
    n = len(series.y)
    chunks = in_chunks(series, lanes, -(-n // lanes))
    ends = _chunk_ends(process, chunks, ends) if lanes > 1 else ends

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def forwards(carry: Smoothed[Information], row: Series) -> tuple[Smoothed[Information], Information]:
        before, drop = process.forwards(carry.rows, row.gap)
        seen, misfit = before.observe(row.w, row.y)
        return Smoothed(seen, carry.log_determinant + drop, carry.misfit + misfit), before

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def backwards(after: Information, item: tuple[Series, Information]) -> tuple[Information, T]:
        row, before = item
        return process.backwards(after.observe(row.w, row.y)[0], row.gap), read(before, after, row)

    def in_order(a: Array) -> Array:
        return jnp.moveaxis(a, 0, -2).reshape(*a.shape[1:-2], -1, a.shape[-1])[..., :n, :]

    start = Smoothed(process.working(ends.before), jnp.zeros_like(chunks.w[0]), jnp.zeros_like(chunks.y[0]))
    (final, drops, misfits), befores = lax.scan(forwards, start, chunks)
    rows = lax.scan(backwards, process.working(ends.after), (chunks, befores), reverse=True)[1]
    log_determinant = jnp.sum(drops) + jnp.sum(jnp.log(final.stacked().precision[:, -1]))
    return Smoothed(jax.tree.map(in_order, rows), log_determinant, jnp.sum(misfits, axis=0))


class LeftOut(NamedTuple):
    error: Array  # (rows, targets)
    variance: Array  # (rows, 1): of the prediction; infinite if the floats hold no information on it
    amplification: Array  # (rows, 1): about how much the prediction magnifies the rounding in y


def left_out(before: Information, after: Information, row: Series) -> LeftOut:
    """The row's prediction from the information on its two sides."""
    both = before.join(after)  # type: ignore[arg-type]
    loadings, least = both.loadings(), jnp.finfo(row.y.dtype).tiny / eps(row.y)
    variance = sum(divide(a * a, d, d > least) + jnp.where((d <= least) & (a != 0), jnp.inf, 0) for a, d in loadings)
    amplification = sum(jnp.abs(a) for a, _ in loadings) + jnp.zeros_like(row.w)
    return LeftOut(row.y - both.mean()[0], jnp.asarray(variance), amplification)
