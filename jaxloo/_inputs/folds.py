"""Leaving out groups of rows."""

import sys
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxloo._core.chunks import map_chunks
from jaxloo._core.control import take
from jaxloo._core.small import padded_to, rounded_up
from jaxloo._core.tree import Tree, static
from jaxloo._core.types import Numbers

_FEW = 16  # a count of folds, or a fold's size, up to this is likely the user's choice, and does not grow with n


class Folds(Tree):
    """Folds of like size are stacked, and padded with the row number n."""

    labels: Numbers  # (n,): the fold in which each row is scored
    dropped: tuple[Numbers, ...]  # (folds, size): the rows left out of each fit, buffers included
    owners: tuple[Numbers, ...]  # (folds,): their labels
    spans: tuple[int, ...] = static()  # the longest stretch of `Costs.positions` that each stack covers
    buffer: int = static()
    refits: bool = static(default=True)  # whether to refit a fold that the fit cannot resolve, or to give it NaN
    exact: bool = static(default=False)  # whether a family goes on from one Newton step to the true refit

    def padded(self, rows: int) -> "Folds":
        """For a padded smoother, with every size rounded up. The added rows and folds belong to nothing."""
        n, dropped, owners = len(self.labels), [], []
        for stack, labels in zip(self.dropped, self.owners, strict=True):
            count, size = (length if length <= _FEW else rounded_up(length) for length in stack.shape)
            stack = padded_to(np.where(stack == n, np.int32(rows), stack), size, rows, axis=1)
            dropped.append(padded_to(stack, count, stack[:1]))
            owners.append(padded_to(labels, count, -2))
        spans = tuple(span if span <= _FEW else min(rounded_up(span), rows) for span in self.spans)
        return self.replace(
            labels=padded_to(self.labels, rows, -1), dropped=tuple(dropped), owners=tuple(owners), spans=spans
        )

    def each(
        self, refit: Callable[..., tuple[Array, Array]], width: int, spans: bool = False, one_at_a_time: bool = False
    ) -> tuple[Array, Array]:
        """Gather what `refit(rows)` gives, errors (size, targets) and where they are undefined, by row.

        A refit holds `width` numbers a row. With `spans`, it also takes the span, and holds that many rows.
        With `one_at_a_time`, the folds are not batched, so a `cond` in `refit` stays a branch.
        """
        n, parts = len(self.labels), []
        for dropped, owners, span in zip(self.dropped, self.owners, self.spans, strict=True):
            size = span if spans else dropped.shape[1]
            one = (lambda rows, span=span: refit(rows, span)) if spans else refit
            errors, undefined = map_chunks(one, dropped, footprint=sys.maxsize if one_at_a_time else 4 * size * width)
            scored = jnp.where(take(self.labels, dropped) == owners[:, None], dropped, n)
            undefined = jnp.broadcast_to(undefined.reshape(len(dropped), -1), dropped.shape)
            parts.append((scored.ravel(), errors.reshape(dropped.size, -1), undefined.ravel()))
        rows, errors, undefined = (jnp.concatenate(part) for part in zip(*parts, strict=True))
        source = jnp.full(n, len(rows), jnp.int32).at[rows].set(jnp.arange(len(rows), dtype=jnp.int32), mode="drop")
        return take(errors, source), take(undefined, source)


def single_rows(n: int) -> Folds:
    rows = np.arange(n, dtype=np.int32)
    return Folds(labels=rows, dropped=(rows[:, None],), owners=(rows,), spans=(1,), buffer=0)
