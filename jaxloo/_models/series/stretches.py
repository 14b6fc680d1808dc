"""Summaries of stretches of a series, and how to join many of them in few steps.

A summary is the information on (the state at a stretch's last row, the state before its first gap).
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxloo._core.tree import select
from jaxloo._core.types import T
from jaxloo._models.series.information import Information, Stacked
from jaxloo._models.series.process import Process, Series


class Sides(NamedTuple):
    """What the rows before and the rows after some place say about the state there."""

    before: Stacked
    after: Stacked


def pick(tree: T, lanes: Array | slice) -> T:
    if isinstance(lanes, slice):
        return jax.tree.map(lambda a: a[..., lanes, :], tree)
    return jax.tree.map(lambda a: jnp.take(a, lanes, axis=-2, mode="clip"), tree)


def empty(process: Process, lanes: int, targets: int) -> Stacked:
    """The summary of no rows: its two states are equal."""
    m = process.order
    precision, upper, target = Stacked.nothing(2 * m, targets, process.variance.dtype)
    precision = jnp.where(np.arange(2 * m)[:, None, None] < m, process.rigid, precision)
    upper -= np.eye(2 * m, k=m, dtype=upper.dtype)[:, :, None, None]
    return Stacked(*(jnp.broadcast_to(a, (*a.shape[:-2], lanes, a.shape[-1])) for a in (precision, upper, target)))


def summarise(process: Process, stretches: Series) -> Stacked:
    """Stretches of shape (rows, lanes, …)."""

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def step(information: Information, row: Series) -> tuple[Information, None]:
        return process.forwards(information, row.gap)[0].observe(row.w, row.y)[0], None

    return lax.scan(step, process.working(empty(process, *stretches.y.shape[1:])), stretches)[0].stacked()


def _insert(array: Array, place: int, count: int, axis: int = 0) -> Array:
    """`count` zeros at this place along an axis."""
    left, right = jnp.split(array, [place], axis)
    zeros = jnp.zeros((*array.shape[:axis], count, *array.shape[axis + 1 :]), array.dtype)
    return jnp.concatenate([left, zeros, right], axis)


def _widened(information: Stacked, place: int, count: int) -> Stacked:
    """With `count` more unknowns at this place, of which nothing is known."""
    precision, upper, target = (_insert(a, place, count) for a in information)
    diagonal = np.diag(np.insert(np.zeros(len(information.precision), upper.dtype), place, np.ones(count)))
    return Stacked(precision, _insert(upper, place, count, 1) + diagonal[:, :, None, None], target)


def concatenate(first: Stacked, second: Stacked) -> Stacked:
    """The summary of one stretch followed by another."""
    m = len(first.precision) // 2
    # The unknowns are the states in the middle, at the end and at the start. Dropping the first rows frees the middle.
    end, middle = jnp.split(second.upper, 2, axis=1)
    rows = second._replace(upper=jnp.concatenate([middle, end, jnp.zeros_like(end)], axis=1))
    return _widened(first, m, m).join(rows).block(m, 3 * m)


def _double(summaries: Stacked) -> tuple[tuple[Stacked, Stacked], Stacked]:
    """Sklansky's scan in both directions: every prefix and suffix, and the table that `between` reads.

    Each step doubles the blocks within which prefixes and suffixes are known. Only a prefix in a block's second
    half changes, or a suffix in its first, so one join a lane serves both.
    """
    count = summaries.target.shape[-2]
    lanes = jnp.arange(count, dtype=jnp.int32)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def step(known: tuple[Stacked, Stacked], half: Array) -> tuple[tuple[Stacked, Stacked], Stacked]:
        (prefixes, suffixes), middle = known, (lanes | half) & -half
        late = (lanes >= middle)[:, None]
        joined = concatenate(
            select(late, pick(prefixes, middle - 1), suffixes), select(late, prefixes, pick(suffixes, middle))
        )
        unchanged = late | (middle >= count)[:, None]
        return (select(late, joined, prefixes), select(unchanged, suffixes, joined)), select(late, prefixes, suffixes)

    return lax.scan(step, (summaries, summaries), 2 ** np.arange(max(count - 1, 1).bit_length(), dtype=np.int32))


def boundaries(summaries: Stacked, ends: Sides) -> Sides:
    """The sides of the start of each stretch, and of the end of the last. `ends` is what lies beyond them all."""
    m = len(ends.before.precision)
    parts = _widened(ends.before, m, m), summaries, _widened(ends.after, 0, m)
    prefixes, suffixes = _double(jax.tree.map(lambda *a: jnp.concatenate(a, axis=-2), *parts))[0]
    return Sides(pick(prefixes, slice(-1)).block(0, m), pick(suffixes, slice(1, None)).block(m, 2 * m))


def tabulate(summaries: Stacked) -> Stacked:
    """A disjoint sparse table, with its levels end to end: any run of the stretches is two of its entries."""
    return jax.tree.map(
        lambda a: jnp.moveaxis(a, 0, -3).reshape(*a.shape[1:-2], -1, a.shape[-1]), _double(summaries)[1]
    )


def between(process: Process, table: Stacked, count: int, start: Array, stop: Array) -> tuple[Stacked, Stacked]:
    """Two summaries that make up each run [start, stop) of the `count` stretches in a table."""
    last, none = stop - 1, empty(process, 1, table.target.shape[-1])
    level = jnp.maximum(31 - lax.clz(start ^ last), 0)
    return (
        select((start <= last)[:, None], pick(table, level * count + start), none),
        select((start < last)[:, None], pick(table, level * count + last), none),
    )
