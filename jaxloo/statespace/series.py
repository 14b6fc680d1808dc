"""Smoothing splines and Whittaker's smoother."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .. import inputs
from ..axis import Axis
from ..float32 import check_not_flattened, not_flattened
from ..precision import USE_FLOAT64, eps, jit, prepare
from ..smoother import RANGE_MARGIN, Smoother, Weights, observe, weigh
from ..tree import is_concrete
from .curves import Grid, Spline
from .model import Scales, StateSpace
from .ordering import read_in_order

_DRIFT_POWER = 0.75  # of the largest float: the most that a weight times a drift's variance may be
_WIDEST_POWER = 0.2  # of the largest float: a wider gap, in typical gaps, would exceed that within the range of λ
_OUTLYING = 3.0  # a gap whose log is this far above the mean does not count towards the typical gap
_HIGHEST_ORDER = {np.dtype(np.float32): 40, np.dtype(np.float64): 120}


def smoothing_spline(x: Any, y: Any, *, weights: Any = None) -> Smoother:
    """The natural cubic spline that minimises Σwᵢ(yᵢ − f(xᵢ))² + λ∫f″², in O(n) time and memory.

    The fit continues linearly beyond the data, and `predict(new, derivative=1)` gives its derivatives.

    Args:
        x: (n,), in any order, with or without ties. Dates and durations count in seconds.
        y, weights: as for `ols`.
    """
    given, axis, (sorting, knots, gaps) = read_in_order(x)
    y, weights = inputs.read_response(y, weights, len(knots), beside=x)
    dtype = inputs.float_type(given, y, weights=weights)
    row_weights = prepare(weigh, inputs.own(weights, dtype), rows=len(y), dtype=dtype)
    check_not_flattened({"x": given, "y": y}, row_weights)
    arrays = (inputs.own(a, dtype) for a in (knots, gaps, y))
    smoother, distinct, far_row = prepare(_spline, *arrays, row_weights, sorting, axis)
    if is_concrete(distinct) and not distinct:
        raise ValueError("x has only one distinct value, and a spline needs two.")
    if is_concrete(far_row) and (row := int(far_row)) >= 0:
        raise ValueError(
            f"x at row {row} is too far from the other values for {dtype}. If it stands for a missing value, remove "
            f"the row.{' Otherwise: ' + USE_FLOAT64 if dtype == np.float32 else ''}"
        )
    return smoother


@jit()
def _spline(
    knots: Array, gaps: Array, y: Array, weights: Weights, sorting: Array, axis: Axis
) -> tuple[StateSpace, Array, Array]:
    """Also whether x has two distinct values, and a row that is too far from the others, or −1."""
    w, x = weights.values[sorting], lax.stop_gradient(knots)
    counted = w > 0
    low, high = jnp.min(jnp.where(counted, x, jnp.inf)), jnp.max(jnp.where(counted, x, -jnp.inf))
    at_low, at_high = counted & (x == low), counted & (x == high)
    alone = (at_low & (jnp.sum(at_low) == 1)) | (at_high & (jnp.sum(at_high) == 1))
    essential = alone & ~jnp.any(counted & (x > low) & (x < high))

    log_gaps = _logs(gaps)
    typical = jnp.nanmean(jnp.where(log_gaps < jnp.nanmean(log_gaps) + _OUTLYING, log_gaps, jnp.nan))
    unit, widest = jnp.exp(typical), jnp.argmax(gaps)
    extent = jnp.log(high - low) - typical, jnp.nanmin(log_gaps) - typical, log_gaps[widest] - typical
    too_wide = extent[2] > _WIDEST_POWER * np.log(jnp.finfo(x.dtype).max)
    far_row = sorting[widest - (jnp.abs(x[widest - 1]) > jnp.abs(x[widest]))]

    ranks = jnp.zeros_like(sorting).at[sorting].set(jnp.arange(len(x), dtype=sorting.dtype))
    curve = Spline(knots=knots, unit=unit, axis=axis)
    smoother = _state_space(
        y,
        weights,
        w,
        gaps / unit,
        extent,
        2,
        essential=essential,
        curve=curve,
        log_gap=typical,
        sorting=sorting,
        ranks=ranks,
    )
    valid = smoother.valid & jnp.isfinite(x[-1] - x[0]) & (high > low) & ~too_wide
    if y.dtype == jnp.float32:
        valid &= not_flattened((knots,), weights.replace(values=w))
    return smoother.replace(valid=valid), high > low, jnp.where(too_wide, far_row, -1)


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
    n, zero = len(y), jnp.zeros((), y.dtype)
    gaps, extent = jnp.ones(n, y.dtype).at[0].set(0), (zero + math.log(n), zero, zero)
    essential, curve = weights.counted & (weights.count <= order), Grid(length=n, order=order)
    smoother = _state_space(
        y,
        weights,
        weights.values,
        gaps,
        extent,
        order,
        essential=essential,
        curve=curve,
        log_gap=zero,
        sorting=None,
        ranks=None,
    )
    return smoother.replace(valid=smoother.valid & (weights.count >= order))


def _logs(array: Array) -> Array:
    """NaN for zeros."""
    return lax.stop_gradient(jnp.where(array > 0, jnp.log(array), jnp.nan))


def _state_space(
    y: Array, weights: Weights, w: Array, gaps: Array, extent: tuple[Array, Array, Array], order: int, **fields: Any
) -> StateSpace:
    """`w` and `gaps` are in order. `extent` is the logs of the span, the least gap and the widest, in typical gaps."""
    response, valid = observe(y, weights)
    w, power = w * lax.stop_gradient(weights.count / weights.total), 2 * order - 1
    (span, narrowest, widest), log_w = extent, _logs(w)
    least = jnp.nanmax(log_w) + power * widest - _DRIFT_POWER * math.log(jnp.finfo(w.dtype).max)
    # A row is interpolated once λ is well below w·gap^(2m − 1).
    scales = Scales(
        log_span=span,
        log_widest=widest,
        log_least=least,
        log_floor=jnp.nanmin(log_w) + power * narrowest + math.log(1e-2 * eps(w)),
        log_low=jnp.maximum(jnp.nanmean(log_w) - RANGE_MARGIN - order, least + 1),
        log_high=jnp.log(weights.count) + power * span + RANGE_MARGIN - 2.3 * order,
    )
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
        scales=scales,
        order=order,
        **fields,
    )
    return smoother.replace(response=smoother.respond(response.y).replace(missing=response.missing))
