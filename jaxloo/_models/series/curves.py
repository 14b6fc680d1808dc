"""Predicting between and beyond the rows of a smoothed series."""

import dataclasses
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxloo import _inputs as inputs
from jaxloo._contract.predictor import Predictor, padded_variances
from jaxloo._core.small import padded_to
from jaxloo._core.tree import is_concrete, namespace, static
from jaxloo._core.types import ArrayLike, Numbers, PyTree, T
from jaxloo._inputs.axis import Axis
from jaxloo._linalg.arithmetic import divide
from jaxloo._models.series.grid_variances import grid_variances
from jaxloo._models.series.process import Process, Series
from jaxloo._models.series.spline_variances import spline_variances

_HIGHEST_DERIVATIVE = 3  # a cubic has no more


def _read_derivative(derivative: int) -> int:
    if inputs.check_count("derivative", derivative, 0) > _HIGHEST_DERIVATIVE:
        raise ValueError(f"derivative must be 0, 1, 2 or 3, but is {derivative}.")
    return derivative


class Curve(Predictor):
    """Its parameters are two lists of arrays: those with a row for each of the series', and those for its two ends.

    New rows are their positions, and an array that says which derivative is wanted.
    """

    order: int = static()  # of the derivative or difference that is penalised
    knots: Array | None = None  # in order, less the origin; None on a regular grid

    uses_namespace: ClassVar[bool] = True

    @abstractmethod
    def parameters(self, f: Array, others: list[Array]) -> PyTree:
        """From the fit at each row, and its derivatives or differences there."""

    @abstractmethod
    def posterior_variances(self, process: Process, series: Series, new: tuple[Array, Array]) -> Array:
        """With the series' weights, whose mean is 1."""

    def variances(self, evaluate: Callable[..., PyTree], new: ArrayLike, **options: Any) -> Array:
        x, derivative = self.read(new, **options)
        return padded_variances(evaluate, x, lambda x: (x, derivative))

    def map_new(self, function: Callable[[tuple[Array, Array]], T], new: tuple[Array, Array], rows: int) -> T:
        return super().map_new(lambda x: function((x, new[1])), new[0], rows)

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
        return self.axis.measure("new", new), np.arange(_HIGHEST_DERIVATIVE + 1) == _read_derivative(derivative)

    def posterior_variances(self, process: Process, series: Series, new: tuple[Array, Array]) -> Array:
        return spline_variances(process, self.knots, series.w[:, 0], self.unit, *new)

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

    def read(self, new: ArrayLike, derivative: int = 0) -> tuple[Numbers, np.ndarray]:
        positions = inputs.read_numbers("new", new)
        if positions.ndim != 1:
            raise ValueError(f"new must be positions on the grid, of shape (rows,), but has shape {positions.shape}.")
        inputs.check_finite("new", positions)
        difference = np.diff(np.eye(_read_derivative(derivative) + 1), derivative)[:, 0]
        return np.asarray(positions, np.float64) if is_concrete(positions) else positions, difference

    @staticmethod
    def _window(new: tuple[Array, Array], dtype: np.dtype) -> tuple[Array, Array]:
        """Whole positions and their factors, (window, rows): a difference belongs to the middle of its values."""
        xp, (x, difference) = namespace(new), (a.astype(dtype) for a in new)
        start = x[None] - (len(difference) - 1) / 2
        share = start - xp.floor(start)
        factors = xp.pad(difference, (0, 1))[:, None] * (1 - share) + xp.pad(difference, (1, 0))[:, None] * share
        return xp.floor(start) + xp.arange(len(factors), dtype=dtype)[:, None], factors

    def posterior_variances(self, process: Process, series: Series, new: tuple[Array, Array]) -> Array:
        return grid_variances(process, series, *self._window(new, series.w.dtype))

    def predict(self, parameters: PyTree, new: tuple[Array, Array]) -> Array:
        if len(new[1]) == 1:
            return self._values(parameters, new[0])
        window = zip(*self._window(new, parameters[0][0].dtype), strict=True)
        return sum(factor[:, None] * self._values(parameters, x) for x, factor in window)  # type: ignore[return-value]

    def _values(self, parameters: PyTree, new: Array) -> Array:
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
