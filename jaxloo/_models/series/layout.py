"""A series' rows as the filters take them."""

from typing import NamedTuple

import numpy as np
from jax import Array

from jaxloo._core.control import stop_gradient
from jaxloo._core.small import padded_to
from jaxloo._core.tree import Tree
from jaxloo._inputs.weights import Weights
from jaxloo._models.series.scales import Scales


class Levelled(NamedTuple):
    """A response's summary."""

    y: Array  # (n, targets): in order, less the level
    level: Array  # (targets,): a typical value


class Layout(Tree):
    """The rows are in order of x, and a typical gap and the mean weight are 1."""

    gaps: Array
    w: Array
    essential: Array  # the rows without which the others determine no curve
    log_gap: Array  # the typical one, in the user's units
    scales: Scales
    sorting: Array | None = None  # the rows in order of x; None if they came so
    ranks: Array | None = None  # its inverse

    def in_order(self, array: Array) -> Array:
        return array if self.sorting is None else array[self.sorting]

    def as_given(self, array: Array) -> Array:
        return array if self.ranks is None else array[self.ranks]

    def levelled(self, y: Array, weights: Weights) -> Levelled:
        level = stop_gradient(y[weights.values.argmax()])
        return Levelled(self.in_order(y) - level[None], level)

    def padded(self, rows: int) -> "Layout":
        """The added rows come last, with no gap and no weight."""
        gaps, w, essential = (padded_to(a, rows) for a in (self.gaps, self.w, self.essential))
        own = np.arange(rows, dtype=np.int32)
        sorting, ranks = (a if a is None else padded_to(a, rows, own) for a in (self.sorting, self.ranks))
        return self.replace(gaps=gaps, w=w, essential=essential, sorting=sorting, ranks=ranks)
