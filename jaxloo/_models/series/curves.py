"""Predicting between and beyond the rows of a smoothed series."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxloo import _inputs as inputs
from jaxloo._contract.predictor import Predictor
from jaxloo._core.tree import is_concrete, static
from jaxloo._inputs.axis import Axis
from jaxloo._linalg.arithmetic import divide


class Spline(Predictor):
    """Its parameters are f, f′, and f″ just before and just after each row, with x measured in `unit`."""

    knots: Array  # in order, less the origin
    unit: Array
    axis: Axis

    def read(self, new: Any, derivative: int = 0) -> Any:
        if inputs.check_count("derivative", derivative, 0) > 3:
            raise ValueError(f"derivative must be 0, 1, 2 or 3, but is {derivative}.")
        return self.axis.measure("new", new), np.arange(4) == derivative

    def predict(self, parameters: Any, new: Any) -> Array:
        x, chosen = new
        x, (f, slope, bend_before, bend_after) = x.astype(self.knots.dtype), parameters
        following = jnp.searchsorted(self.knots, x, side="right")
        left, right = jnp.maximum(following - 1, 0), jnp.minimum(following, len(self.knots) - 1)
        # Across a wide gap, only the expansion about the nearer knot keeps its digits.
        onwards = x - self.knots[left] <= self.knots[right] - x
        near, inside = jnp.where(onwards, left, right), (left < right)[:, None]
        t, gap = (
            ((x - self.knots[near]) / self.unit)[:, None],
            ((self.knots[right] - self.knots[left]) / self.unit)[:, None],
        )
        f2 = jnp.where(inside, jnp.where(onwards[:, None], bend_after[left], bend_before[right]), 0)
        f3 = divide(bend_before[right] - bend_after[left], gap, inside)
        value = f[near] + t * (slope[near] + t * (f2 / 2 + t * f3 / 6))
        derivatives = [value, slope[near] + t * (f2 + t * f3 / 2), f2 + t * f3, f3]
        return jnp.select(list(chosen), [d / self.unit**order for order, d in enumerate(derivatives)])


class Grid(Predictor):
    """Its parameters are f at each position, and its differences at the two ends."""

    length: int = static()
    order: int = static()

    def read(self, new: Any) -> Any:
        positions = inputs.read_numbers("new", new)
        if positions.ndim != 1:
            raise ValueError(f"new must be positions on the grid, of shape (rows,), but has shape {positions.shape}.")
        inputs.check_finite("new", positions)
        return np.asarray(positions, np.float64) if is_concrete(positions) else positions

    def predict(self, parameters: Any, new: Array) -> Array:
        """Linear between positions. Beyond them, what rows of weight zero would get: a polynomial."""
        f, slopes = parameters
        x, last = new.astype(f.dtype)[:, None], self.length - 1
        left = jnp.clip(jnp.floor(x[:, 0]).astype(int), 0, max(last - 1, 0))
        value = f[left] + (jnp.clip(x, 0, last) - left[:, None]) * (f[jnp.minimum(left + 1, last)] - f[left])
        for end, steps in enumerate([jnp.minimum(x, 0), jnp.maximum(x - last, 0)]):
            binomial: Any = 1.0
            for j in range(1, self.order):
                binomial = binomial * (steps - j + 1) / j
                value += binomial * slopes[j - 1][end]
        return value
