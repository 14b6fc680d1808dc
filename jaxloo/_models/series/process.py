"""A penalty on the m-th derivative or difference, as a prior under which the state (f, f′, …) drifts."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxloo._core.tree import Tree, static
from jaxloo._core.types import Numbers
from jaxloo._models.series.information import Information, Stacked, Unrolled

_HIGHEST_UNROLLED_ORDER = 3  # unrolled code grows faster than the cube of the order


class Series(NamedTuple):
    """Rows in order. A row of zeros is padding, and changes nothing."""

    gap: Array  # (n, 1): from the row before
    w: Array  # (n, 1)
    y: Array  # (n, targets)


class Process(Tree):
    """The state's derivatives are in a unit of length near the bandwidth, so that they are of like size."""

    scale: Array  # takes a gap to that unit
    variance: Array  # of the drift, per unit of length: 1/λ
    rigid: Array  # a precision that is as good as infinite
    order: int = static()
    continuous: bool = static()
    one_scan: bool = static()  # whether to filter in the way that compiles quickest

    def working(self, information: Stacked) -> Information:
        """The form in which to pass over the rows."""
        return Unrolled.of(information) if self.order <= _HIGHEST_UNROLLED_ORDER else information

    def _add_noise(self, information: Information, gap: Array) -> tuple[Information, Array]:
        if not self.continuous:
            return information.blur([*[0.0] * (self.order - 1), 1.0], self.variance * gap)
        # The covariance of integrated Brownian motion, as two independent parts.
        information, first = information.blur([gap / 2, 1.0], self.variance * gap)
        information, second = information.blur([1.0], self.variance * gap * gap * gap / 12)
        return information, first + second

    def forwards(self, information: Information, gap: Array) -> tuple[Information, Array]:
        gap = gap * self.scale
        return self._add_noise(information.shift(self.order, gap, True), gap)

    def backwards(self, information: Information, gap: Array) -> Information:
        gap = gap * self.scale
        return self._add_noise(information, gap)[0].shift(self.order, gap, False)

    def either_way(self, information: Information, gap: Array, forwards: Numbers) -> tuple[Information, Array]:
        """`forwards` in the lanes of this mask, and `backwards` in the others."""
        gap = gap * self.scale
        information, drop = self._add_noise(information.shift(self.order, jnp.where(forwards, gap, 0), True), gap)
        return information.shift(self.order, jnp.where(forwards, 0, gap), False), drop
