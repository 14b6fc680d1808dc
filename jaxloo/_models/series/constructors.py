"""Smoothing splines and Whittaker's smoother."""

import functools
import math
from collections.abc import Sized
from typing import NamedTuple

import jax
import numpy as np
from jax import Array, lax

from jaxloo import _inputs as inputs
from jaxloo._contract.data import Data, observe
from jaxloo._contract.smoother import Smoother
from jaxloo._core.compiled import numpy_or_jit, prepare
from jaxloo._core.control import stop_gradient, updated
from jaxloo._core.precision import USE_FLOAT64
from jaxloo._core.tree import is_concrete, is_numpy, namespace
from jaxloo._core.types import ArrayLike
from jaxloo._inputs.data import Given
from jaxloo._inputs.float32 import check_not_flattened, not_flattened
from jaxloo._inputs.weights import Weights
from jaxloo._models.series.curves import Curve, Grid, Spline
from jaxloo._models.series.layout import Layout, Levelled
from jaxloo._models.series.model import StateSpace
from jaxloo._models.series.ordering import Abscissae, read_in_order
from jaxloo._models.series.scales import Scales, check_order
from jaxloo._models.series.separate import read_series, series_smoother

_OUTLYING = 3.0  # a gap whose log is this far above the mean does not count towards the typical gap


class _SetUp(NamedTuple):
    layout: Layout
    summary: Levelled
    valid: Array


class _Spacing(NamedTuple):
    unit: Array  # the typical gap
    distinct: Array  # whether x has two distinct values
    far_row: Array  # one that is too far from the others, or −1


def smoothing_spline(x: ArrayLike, y: ArrayLike, *, weights: ArrayLike = None) -> Smoother:
    """The natural cubic spline that minimises Σwᵢ(yᵢ − f(xᵢ))² + λ∫f″², in O(n) time and memory.

    Args:
        x: (n,), in any order, with or without ties. Dates and durations count in seconds.
        y, weights: as for `ols`. The weights may also be (n, targets), so that each series has its own gaps.

    Returns:
        A smoother with one penalty. Its fit continues linearly beyond the data, and
        `predict(new, derivative=1)` gives its derivatives.

    >>> import jaxloo as jl
    >>> tent = jl.smoothing_spline([0, 1, 2], [0, 1, 0])
    >>> round(float(jl.fit(tent, 0.0).predict([1])[0]), 6)
    0.4

    References:
        Wahba (1990), Spline Models for Observational Data, SIAM.
    """
    rows = len(x) if isinstance(x, Sized) and getattr(x, "shape", None) != () else None
    given, table = read_series(y, weights, rows, x)
    return series_smoother(functools.partial(_spline, read_in_order(x, given.weights)), given, table)


def _spline(x: Abscissae, given: Given) -> StateSpace:
    values, axis, ordered, incomplete = x
    data = observe(given, values, incomplete=incomplete)
    check_not_flattened({"x": values}, data.weights)
    knots, gaps = inputs.own(ordered.knots, data.dtype), inputs.own(ordered.gaps, data.dtype)
    set_up, spacing = prepare(_set_up_spline, data, knots, gaps, ordered.sorting)
    if is_concrete(spacing) and not spacing.distinct:
        raise ValueError("x has only one distinct value, and a spline needs two.")
    if is_concrete(spacing) and (row := int(spacing.far_row)) >= 0:
        raise ValueError(
            f"x at row {row} is too far from the other values for {data.dtype}. If it stands for a missing value, "
            f"remove the row.{' Otherwise: ' + USE_FLOAT64 if data.dtype == np.float32 else ''}"
        )
    return _state_space(data, set_up, Spline(knots=knots, unit=spacing.unit, axis=axis))


@numpy_or_jit()
def _set_up_spline(data: Data, knots: Array, gaps: Array, sorting: Array) -> tuple[_SetUp, _Spacing]:
    xp, x = namespace(knots), stop_gradient(knots)
    weights = data.weights.replace(values=data.weights.values[sorting]) if data.weights.given else data.weights
    counted = weights.counted
    low, high = xp.min(x, where=counted, initial=np.inf), xp.max(x, where=counted, initial=-np.inf)
    at_low, at_high = counted & (x == low), counted & (x == high)
    alone = (at_low & (xp.count_nonzero(at_low) == 1)) | (at_high & (xp.count_nonzero(at_high) == 1))
    essential = alone & ~xp.any(counted & (x > low) & (x < high))

    log_gaps, apart, widest = xp.log(stop_gradient(gaps)), gaps > 0, xp.argmax(gaps)
    typical = _mean(log_gaps, apart & (log_gaps < _mean(log_gaps, apart) + _OUTLYING))
    narrowest = xp.min(log_gaps, where=apart, initial=np.inf)
    w, log_weights = _relative(weights)
    scales = Scales(xp.log(high - low) - typical, narrowest - typical, log_gaps[widest] - typical, *log_weights)
    far_row = sorting[xp.where(abs(x[widest - 1]) > abs(x[widest]), widest - 1, widest)]

    unit, ranks = xp.exp(typical), updated(xp.zeros_like(sorting), sorting, xp.arange(len(x), dtype=sorting.dtype))
    layout = Layout(
        gaps=gaps / unit, w=w, essential=essential, log_gap=typical, scales=scales, sorting=sorting, ranks=ranks
    )
    valid = data.valid & xp.isfinite(x[-1] - x[0]) & (high > low) & ~scales.too_wide
    if data.dtype == np.float32 and not is_concrete(knots):
        valid &= not_flattened((knots,), weights)
    spacing = _Spacing(unit, high > low, xp.where(scales.too_wide, far_row, -1))
    return _SetUp(layout, layout.levelled(data.response.y, data.weights), valid), spacing


def whittaker(y: ArrayLike, *, order: int = 2, weights: ArrayLike = None) -> Smoother:
    """Whittaker's smoother on a regular grid: minimises Σwᵢ(yᵢ − fᵢ)² + λ‖Dᵒʳᵈᵉʳf‖², in O(n).

    Args:
        y, weights: as for `ols`. Give a gap weight zero. The weights may also be (n, targets), so that each
            series has its own gaps.
        order: of the differences, from 1 to 16, or to 6 in float32.

    Returns:
        A smoother with one penalty. Its fit predicts at positions 0 to n − 1, linearly between them, and beyond
        them as a polynomial of degree `order` − 1. `predict(new, derivative=1)` gives its differences for each
        step, each placed at the middle of its values and joined linearly: (fᵢ₊₁ − fᵢ₋₁)/2 at position i.

    >>> import jaxloo as jl
    >>> step = jl.whittaker([0, 3], order=1)
    >>> [round(float(f), 6) for f in jl.fit(step, 0.0).fitted]
    [1.0, 2.0]

    References:
        Eilers (2003), A perfect smoother, Analytical Chemistry 75, 3631–3636.
    """
    return series_smoother(
        functools.partial(_whittaker, inputs.check_count("order", order, 1)), *read_series(y, weights)
    )


def _whittaker(order: int, given: Given) -> StateSpace:
    known = given.weights is not None and is_concrete(given.weights)
    if (rows := np.count_nonzero(np.asarray(given.weights)) if known else len(given.y)) < order:
        raise ValueError(f"order is {order}, which needs as many rows of positive weight, but y has {rows}.")
    data = observe(given)
    check_order(order, data.dtype)
    return _state_space(data, prepare(_set_up_grid, data, order=order), Grid(order=order))


@numpy_or_jit("order")
def _set_up_grid(data: Data, order: int) -> _SetUp:
    xp, weights, n = namespace(data), data.weights, len(data.response.y)
    zero, (w, log_weights) = xp.zeros((), data.dtype), _relative(weights)
    widest = xp.log(_longest_step(weights.counted).astype(data.dtype)) if weights.given else zero
    layout = Layout(
        gaps=updated(xp.ones(n, data.dtype), 0, 0),
        w=w,
        essential=weights.counted & (weights.count <= order),
        log_gap=zero,
        scales=Scales(zero + math.log(n), zero, widest, *log_weights),
    )
    return _SetUp(layout, layout.levelled(data.response.y, weights), data.valid & (weights.count >= order))


def _longest_step(counted: Array) -> Array:
    """From one counted position to the next."""
    xp = namespace(counted)
    positions = xp.arange(len(counted), dtype=np.int32)
    running_max = np.maximum.accumulate if is_numpy(counted) else lax.cummax  # JAX's `accumulate` is a sequential loop
    latest = running_max(xp.where(counted, positions, xp.argmax(counted).astype(np.int32)))  # type: ignore[operator]
    return xp.max(xp.diff(latest), initial=1)


def _mean(values: Array, mask: Array) -> Array:
    xp = namespace(values)
    return xp.sum(xp.where(mask, values, 0)) / xp.asarray(xp.count_nonzero(mask), values.dtype)


def _relative(weights: Weights) -> tuple[Array, list[Array]]:
    """The weights over their mean, and the least, the mean and the greatest log of those that are positive."""
    xp = namespace(weights)
    if not weights.given:
        return weights.values, [xp.zeros_like(weights.total)] * 3
    w = weights.values * stop_gradient(weights.count / weights.total)
    logs = xp.log(stop_gradient(w))
    return w, [xp.min(logs, where=w > 0, initial=np.inf), _mean(logs, w > 0), xp.max(logs)]


def _state_space(data: Data, set_up: _SetUp, curve: Curve) -> StateSpace:
    data = data.with_summary(set_up.summary, set_up.valid)
    smoother = StateSpace(**vars(data), penalty_shape=(), layout=set_up.layout, curve=curve)
    if not (smoother.is_long and is_numpy(smoother)):
        return smoother
    # Each score would copy these to the device again.
    by_row = {"weights": data.weights, "response": data.response, "layout": set_up.layout}
    return smoother.replace(**prepare(jax.device_put, by_row))
