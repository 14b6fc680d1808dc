"""Smoothing splines and Whittaker's smoother."""

import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .. import inputs
from ..axis import Axis, read_axis
from ..float32 import check_not_flattened, not_flattened
from ..folds import Folds, take
from ..precision import eps, jit, prepare
from ..smoother import RANGE_MARGIN, Hat, Predictor, Response, Smoother, Weights, observe, weigh
from ..tree import is_concrete, static
from . import information
from .curves import Grid, Spline
from .filters import Process, Series, smooth
from .information import Information, first_variance, join, mean


class StateSpace(Smoother):
    """Internally the rows are in order, x spans 1, the weights add up to 1 and y is less a typical value."""

    gaps: Array
    w: Array
    sorting: Array | None  # the rows in order of x
    ranks: Array | None
    log_unit: Array  # of λ
    ends: Array  # log λ: what stands for zero, then the range's low and high
    curve: Spline | Grid
    order: int = static()

    by_differences: ClassVar[bool] = True

    def at(self, log_lam: Array) -> "SeriesHat":
        floored = log_lam[0] < self.ends[0]
        variance = jnp.exp(self.log_unit - jnp.where(floored, self.ends[0], log_lam[0]))
        process = Process(variance=variance, order=self.order, continuous=isinstance(self.curve, Spline))
        return SeriesHat(weights=self.weights, response=self.response, smoother=self, process=process, floored=floored)

    def respond(self, y: Array) -> Response:
        level = lax.stop_gradient(y[jnp.argmax(self.weights.values)])
        return Response(y=y, summary=(self.in_order(y) - level, level))

    def in_order(self, array: Array) -> Array:
        return array if self.sorting is None else array[self.sorting]

    def as_given(self, array: Array) -> Array:
        return array if self.ranks is None else array[self.ranks]

    def log_lam_range(self) -> tuple[Array, Array]:
        return self.ends[1:2], self.ends[2:]

    def predictor(self) -> Predictor:
        return self.curve

    def positions(self) -> Any:
        if self.ranks is None:
            return np.arange(len(self.w))
        return np.asarray(self.ranks) if is_concrete(self.ranks) else None

    @property
    def scan_points(self) -> int:
        # The bandwidth goes as λ^(1/2m), so on a long series the score's features are broad.
        return 64 if len(self.w) <= 10_000 else 20

    @property
    def step_cost(self) -> float:
        return 20_000.0 * self.response.y.size

    @property
    def footprint(self) -> int:
        return 12 * self.order * len(self.w)


def _left_out(before: Information, after: Information, row: Series) -> tuple[Array, Array]:
    """The row's LOO residual, and h/(1 − h)."""
    both = join(before, after)
    variance, unknown = first_variance(both)
    odds = row.w * variance
    unknown |= odds > eps(odds) ** -1.75
    return row.y - mean(both)[0], jnp.where(unknown, jnp.inf, odds)


class SeriesHat(Hat):
    smoother: StateSpace
    process: Process
    floored: Array

    @property
    def series(self) -> Series:
        return Series(self.smoother.gaps[:, None], self.smoother.w[:, None], self.response.summary[0])

    @functools.cached_property
    def _filtered(self) -> tuple[Array, Array, Array, Array]:
        """In order of x: LOO residuals, h and 1 − h; then the log determinant."""
        (r, odds), log_determinant = smooth(self.process, self.series, _left_out)
        pinned = (odds > jnp.where(self.floored, 1e-4 / eps(odds), jnp.finfo(odds.dtype).max)) & (self.series.w > 0)
        odds = jnp.where(pinned | (self.series.w == 0), 0, odds)
        return r, jnp.where(pinned, 1, odds / (1 + odds)), jnp.where(pinned, 0, 1 / (1 + odds)), log_determinant

    def residuals(self) -> Array:
        r, _, complements, _ = self._filtered
        return self.smoother.as_given(r * complements)

    def leverages(self) -> Array:
        return self.smoother.as_given(self._filtered[1][:, 0])

    def complements(self) -> Array:
        return self.smoother.as_given(self._filtered[2][:, 0])

    def loo_residuals(self) -> tuple[Array, Array]:
        return self.smoother.as_given(self._filtered[0]), self.complements() == 0

    def df(self) -> Array:
        return jnp.sum(self._filtered[1])

    def residual_df(self) -> Array:
        return jnp.sum(jnp.where(self.series.w > 0, self._filtered[2], 0))

    def rss(self) -> Array:
        r, _, complements, _ = self._filtered
        return jnp.sum(self.series.w * (r * complements) ** 2, axis=0) * lax.stop_gradient(self.weights.total)

    def penalised_rss(self) -> Array:
        (r, _, complements, _), (_, w, y) = self._filtered, self.series
        return jnp.sum(w * y * r * complements, axis=0) * lax.stop_gradient(self.weights.total)

    def log_determinant(self) -> tuple[Array, Array]:
        w, m = self.series.w, self.process.order
        # The filter's is that of W + λS over that of λS. This takes out the units that it was computed in.
        units = m * jnp.log(lax.stop_gradient(self.weights.total))
        units += m * (m - 1) * (self.smoother.log_unit - jnp.log(lax.stop_gradient(self.weights.total))) / (2 * m - 1)
        value = jnp.where(self.floored, -jnp.inf, -self._filtered[3] - units)
        return value, jnp.sum(w > 0).astype(w.dtype) - m

    def parameters(self) -> Any:
        def state(before: Information, after: Information, row: Series) -> list[Array]:
            x = mean(information.observe(join(before, after), row.w, row.y))
            if not self.process.continuous:
                return x
            # λf″ is the pull of the earlier rows on the slope. This needs no division by a gap.
            (d0, (u, b0)), (d1, (b1,)) = before
            return [*x, -self.process.variance * (d0 * u * (b0 - x[0] - u * x[1]) + d1 * (b1 - x[1]))]

        f, *rest = smooth(self.process, self.series, state)[0]
        f = f + self.response.summary[1]
        return (f, *rest) if self.process.continuous else (f, [a[jnp.array([0, -1])] for a in rest])

    def fold_residuals(self, folds: Folds) -> tuple[Array, Array]:
        """Filter again over just the stretch that a fold covers, from the information on either side."""
        series, n = self.series, len(folds.labels)

        def sides(before: Information, after: Information, row: Series) -> tuple[Information, Information]:
            return before, after

        befores, afters = smooth(self.process, series, sides)[0]

        def refit(rows: Array, span: int) -> tuple[Array, Array]:
            places = jnp.where(rows < n, rows, rows[0])
            places = places if self.smoother.ranks is None else self.smoother.ranks[places]
            start = jnp.minimum(jnp.min(places), n - span)
            gap, w, y = (lax.dynamic_slice_in_dim(a, start, span) for a in series)
            stretch = Series(gap.at[0].set(0), w.at[places - start].set(0), y)
            ends = [jax.tree.map(lambda a: a[start], befores), jax.tree.map(lambda a: a[start + span - 1], afters)]
            r, odds = smooth(self.process, stretch, _left_out, ends)[0]
            return take(r, places - start), take(odds[:, 0], places - start) == jnp.inf

        return folds.each(refit, 3 * self.process.order * (1 + series.y.shape[1]), spans=True)


def smoothing_spline(x: Any, y: Any, *, weights: Any = None) -> Smoother:
    """The natural cubic spline that minimises Σwᵢ(yᵢ − f(xᵢ))² + λ∫f″², in O(n) time and memory.

    The fit continues linearly beyond the data, and `predict(new, derivative=1)` gives its derivatives.

    Args:
        x: (n,), in any order, with or without ties. Dates and durations count in seconds.
        y, weights: as for `ols`.
    """
    axis, distances, given = read_axis("x", x)
    y, weights = inputs.read_response(y, weights, len(distances), beside=x)
    dtype = inputs.float_type(given, y, weights=weights)
    row_weights = prepare(weigh, inputs.own(weights, dtype), rows=len(y), dtype=dtype)
    check_not_flattened({"x": given, "y": y}, row_weights)
    xp: Any = np if is_concrete(distances) else jnp
    sorting = xp.argsort(distances).astype(np.int32)
    knots = distances[sorting]
    counted = knots if weights is None or not is_concrete((weights, knots)) else distances[np.asarray(weights) > 0]
    if is_concrete(counted) and np.ptp(counted) == 0:
        raise ValueError("x has only one distinct value, and a spline needs two.")
    arrays = (inputs.own(a, dtype) for a in (knots, xp.diff(knots, prepend=knots[:1]), y))
    return prepare(_spline, *arrays, row_weights, sorting, axis)


@jit()
def _spline(knots: Array, gaps: Array, y: Array, weights: Weights, sorting: Array, axis: Axis) -> StateSpace:
    span = lax.stop_gradient(knots[-1] - knots[0])
    smoother = _state_space(gaps / span, span, y, weights, sorting, Spline(knots=knots, span=span, axis=axis), 2)
    valid = smoother.valid & jnp.isfinite(span) & (span > 0)
    return smoother.replace(valid=valid & not_flattened((knots,), weights) if y.dtype == jnp.float32 else valid)


def whittaker(y: Any, *, order: int = 2, weights: Any = None) -> Smoother:
    """Whittaker's smoother on a regular grid: minimises Σwᵢ(yᵢ − fᵢ)² + λ‖Dᵒʳᵈᵉʳf‖², in O(n).

    Give a gap weight zero. The fit predicts at positions 0 to n − 1, linearly between them, and beyond
    them as a polynomial of degree `order` − 1.

    Args:
        y, weights: as for `ols`.
        order: of the differences, from 1.
    """
    order = inputs.check_count("order", order, 1)
    y, weights = inputs.read_response(y, weights)
    rows = len(y) if weights is None or not is_concrete(weights) else np.count_nonzero(np.asarray(weights))
    if rows < order:
        raise ValueError(f"order is {order}, which needs as many rows of positive weight, but y has {rows}.")
    dtype = inputs.float_type(y, weights=weights)
    row_weights = prepare(weigh, inputs.own(weights, dtype), rows=len(y), dtype=dtype)
    check_not_flattened({"y": y}, row_weights)
    return prepare(_whittaker, inputs.own(y, dtype), row_weights, order=order)


@jit("order")
def _whittaker(y: Array, weights: Weights, order: int) -> StateSpace:
    n = len(y)
    gaps = jnp.full(n, 1 / n, y.dtype).at[0].set(0)
    return _state_space(gaps, jnp.array(n, y.dtype), y, weights, None, Grid(length=n, order=order), order)


def _state_space(
    gaps: Array, span: Array, y: Array, weights: Weights, sorting: Array | None, curve: Spline | Grid, order: int
) -> StateSpace:
    response, valid = observe(y, weights)
    total, n, power = lax.stop_gradient(weights.total), len(y), 2 * order - 1
    w = (weights.values if sorting is None else weights.values[sorting]) / total
    ranks = None if sorting is None else jnp.zeros_like(sorting).at[sorting].set(jnp.arange(n, dtype=sorting.dtype))
    log_unit = jnp.log(total) + power * jnp.log(span)

    # A row is interpolated once λ is well below w·gap^(2m − 1).
    log_gaps, log_w = (jnp.where(a > 0, jnp.log(a), jnp.nan) for a in lax.stop_gradient((gaps, w)))
    low = jnp.nanmean(log_w) + power * jnp.nan_to_num(jnp.nanmean(log_gaps)) - RANGE_MARGIN - order
    floor = jnp.nanmin(log_w) + power * jnp.nan_to_num(jnp.nanmin(log_gaps)) + jnp.log(1e-2 * eps(w))
    least = -0.75 * np.log(jnp.finfo(w.dtype).max)
    ends = log_unit + jnp.maximum(jnp.stack([floor, low, jnp.zeros_like(low) + RANGE_MARGIN - 2.3 * order]), least)
    if y.dtype == jnp.float32:
        valid &= not_flattened((response.y,), weights)
    smoother = StateSpace(
        weights=weights,
        response=response,
        valid=valid,
        one_target=y.ndim == 1,
        penalty_shape=(),
        gaps=gaps,
        w=w,
        sorting=sorting,
        ranks=ranks,
        log_unit=log_unit,
        ends=ends,
        curve=curve,
        order=order,
    )
    return smoother.replace(response=smoother.respond(response.y).replace(missing=response.missing))
