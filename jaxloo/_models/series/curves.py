"""Predicting between and beyond the rows of a smoothed series."""

import dataclasses
from abc import abstractmethod
from typing import ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxloo import _inputs as inputs
from jaxloo._contract.predictor import Predictor
from jaxloo._core.small import padded_to
from jaxloo._core.tree import is_concrete, namespace, static
from jaxloo._core.types import ArrayLike, Numbers, PyTree
from jaxloo._inputs.axis import Axis
from jaxloo._linalg.arithmetic import divide


class Curve(Predictor):
    """Its parameters are two lists of arrays: those with a row for each of the series', and those for its two ends."""

    order: int = static()  # of the derivative or difference that is penalised
    knots: Array | None = None  # in order, less the origin; None on a regular grid

    uses_namespace: ClassVar[bool] = True

    @abstractmethod
    def parameters(self, f: Array, others: list[Array]) -> PyTree:
        """From the fit at each row, and its derivatives or differences there."""

    def padded(self, rows: int) -> Self:
        return self if self.knots is None else self.replace(knots=padded_to(self.knots, rows, self.knots[-1]))


class Spline(Curve):
    """Each row has f, f′, and f″ just before and just after it, with x measured in `unit`."""

    order: int = static(default=2)
    knots: Array = dataclasses.field()  # required here
    unit: Array
    axis: Axis

    def parameters(self, f: Array, others: list[Array]) -> PyTree:
        return [f, *others], []

    def read(self, new: ArrayLike, derivative: int = 0) -> tuple[Numbers, np.ndarray]:
        if inputs.check_count("derivative", derivative, 0) > 3:
            raise ValueError(f"derivative must be 0, 1, 2 or 3, but is {derivative}.")
        return self.axis.measure("new", new), np.arange(4) == derivative

    def predict(self, parameters: PyTree, new: tuple[Array, Array]) -> Array:
        xp, knots, (x, chosen) = namespace((self, parameters, new)), self.knots, new
        x, (f, slope, bend_before, bend_after) = x.astype(knots.dtype), parameters[0]
        following = xp.searchsorted(knots, x, side="right")
        left, right = xp.maximum(following - 1, 0), xp.minimum(following, len(knots) - 1)
        # Across a wide gap, only the expansion about the nearer knot keeps its digits.
        onwards = x - knots[left] <= knots[right] - x
        near, inside = xp.where(onwards, left, right), (left < right)[:, None]
        t, gap = (x - knots[near])[:, None] / self.unit, (knots[right] - knots[left])[:, None] / self.unit
        f2 = xp.where(inside, xp.where(onwards[:, None], bend_after[left], bend_before[right]), 0)
        f3 = divide(bend_before[right] - bend_after[left], gap, inside)
        value = f[near] + t * (slope[near] + t * (f2 / 2 + t * f3 / 6))
        derivatives = [value, slope[near] + t * (f2 + t * f3 / 2), f2 + t * f3, f3]
        return xp.select(list(chosen), [d / self.unit**order for order, d in enumerate(derivatives)])


class Grid(Curve):
    """Each row has f, and the two ends have its differences."""

    def parameters(self, f: Array, others: list[Array]) -> PyTree:
        return [f], [jnp.stack([difference[0], difference[-1]]) for difference in others]

    def read(self, new: ArrayLike) -> Numbers:
        positions = inputs.read_numbers("new", new)
        if positions.ndim != 1:
            raise ValueError(f"new must be positions on the grid, of shape (rows,), but has shape {positions.shape}.")
        inputs.check_finite("new", positions)
        return np.asarray(positions, np.float64) if is_concrete(positions) else positions

    def predict(self, parameters: PyTree, new: Array) -> Array:
        """Linear between positions. Beyond them, what rows of weight zero would get: a polynomial."""
        xp, ((f,), differences) = namespace((parameters, new)), parameters
        x, last = new.astype(f.dtype)[:, None], len(f) - 1
        whole = xp.clip(xp.floor(x), 0, max(last - 1, 0))
        left = whole[:, 0].astype(np.int32)
        value = f[left] + (xp.clip(x, 0, last) - whole) * (f[xp.minimum(left + 1, last)] - f[left])
        for end, steps in enumerate([xp.minimum(x, 0), xp.maximum(x - last, 0)]):
            binomial = xp.ones_like(steps)
            for j, difference in enumerate(differences, start=1):
                binomial = binomial * (steps - j + 1) / j
                value += binomial * difference[end][None]
        return value
