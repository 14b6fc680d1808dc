"""Leaving out groups of rows."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxloo._core.chunks import map_chunks
from jaxloo._core.tree import Tree, static
from jaxloo._inputs import check_memory


class Folds(Tree):
    """Folds of like size are stacked, and padded with the row number n."""

    labels: Any  # (n,): the fold in which each row is scored
    dropped: tuple[Any, ...]  # (folds, size): the rows left out of each fit, buffers included
    owners: tuple[Any, ...]  # (folds,): their labels
    spans: tuple[int, ...] = static()  # the longest stretch of `Smoother.positions` that each stack covers
    buffer: int = static()
    refits: bool = static(default=True)  # whether to refit a fold that the fit cannot resolve, or to give it NaN

    def each(self, refit: Callable[..., tuple[Array, Array]], width: int, spans: bool = False) -> tuple[Array, Array]:
        """Gather what `refit(rows)` gives, errors (size, targets) and where they are undefined, by row.

        A refit holds `width` numbers a row. With `spans`, it also takes the span, and holds that many rows.
        """
        n, parts = len(self.labels), []
        for dropped, owners, span in zip(self.dropped, self.owners, self.spans, strict=True):
            size = span if spans else dropped.shape[1]
            one = (lambda rows, span=span: refit(rows, span)) if spans else refit
            errors, undefined = map_chunks(one, dropped, footprint=4 * size * width)
            scored = jnp.where(take(self.labels, dropped) == owners[:, None], dropped, n)
            undefined = jnp.broadcast_to(undefined.reshape(len(dropped), -1), dropped.shape)
            parts.append((scored.ravel(), errors.reshape(dropped.size, -1), undefined.ravel()))
        rows, errors, undefined = (jnp.concatenate(part) for part in zip(*parts, strict=True))
        source = jnp.zeros(n, jnp.int32).at[rows].set(jnp.arange(len(rows), dtype=jnp.int32), mode="drop")
        return errors[source], undefined[source]


def single_rows(n: int) -> Folds:
    rows = jnp.arange(n, dtype=jnp.int32)
    return Folds(labels=rows, dropped=(rows[:, None],), owners=(rows,), spans=(1,), buffer=0)


def take(array: Array, rows: Array) -> Array:
    """`array[rows]`, with zeros for padding."""
    return array.at[rows].get(mode="fill", fill_value=0)


def _with_buffer(labels: np.ndarray, buffer: int) -> tuple[np.ndarray, np.ndarray]:
    """Every pair of a fold and a row that is left out of its fit."""
    rows = np.argsort(labels, kind="stable")
    owners, starts, stops = labels[rows], np.maximum(rows - buffer, 0), np.minimum(rows + buffer + 1, len(rows))
    starts[1:] = np.where(owners[1:] == owners[:-1], np.maximum(starts[1:], stops[:-1]), starts[1:])
    lengths = stops - starts
    # Sorting the pairs into folds holds about eight arrays of them at once.
    check_memory(f"buffer={buffer}", 8 * int(lengths.sum()), np.int64, "Use a shorter buffer, or fewer, longer folds.")
    return np.repeat(owners, lengths), np.arange(lengths.sum()) + np.repeat(stops - np.cumsum(lengths), lengths)


def _longest_span(positions: np.ndarray, dropped: np.ndarray) -> int:
    places = positions[np.where(dropped < len(positions), dropped, dropped[:, :1])]
    return int(np.max(np.ptp(places, axis=1))) + 1
