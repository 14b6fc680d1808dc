"""Smoothing splines and Whittaker's smoother."""

import math
from collections.abc import Sized
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxloo import _inputs as inputs
from jaxloo._contract.data import Data, observe
from jaxloo._contract.smoother import Smoother
from jaxloo._core.compiled import jit, prepare
from jaxloo._core.precision import USE_FLOAT64
from jaxloo._core.tree import is_concrete
from jaxloo._inputs.axis import Axis
from jaxloo._inputs.float32 import check_not_flattened, not_flattened
from jaxloo._models.series.curves import Grid, Spline
from jaxloo._models.series.model import StateSpace
from jaxloo._models.series.ordering import read_in_order
from jaxloo._models.series.scales import Scales, check_order

_OUTLYING = 3.0  # a gap whose log is this far above the mean does not count towards the typical gap


def smoothing_spline(x: Any, y: Any, *, weights: Any = None) -> Smoother:
    """The natural cubic spline that minimises Σwᵢ(yᵢ − f(xᵢ))² + λ∫f″², in O(n) time and memory.

    The fit continues linearly beyond the data, and `predict(new, derivative=1)` gives its derivatives.

    Args:
        x: (n,), in any order, with or without ties. Dates and durations count in seconds.
        y, weights: as for `ols`.
    """
    rows = len(x) if isinstance(x, Sized) and getattr(x, "shape", None) != () else None
    given = inputs.read_response(y, weights, rows, beside=x)
    values, axis, (sorting, knots, gaps), incomplete = read_in_order(x, given.weights)
    data = observe(given, values, incomplete=incomplete)
    dtype = data.dtype
    check_not_flattened({"x": values}, data.weights)
    smoother, distinct, far_row = prepare(
        _spline, inputs.own(knots, dtype), inputs.own(gaps, dtype), data, sorting, axis
    )
    if is_concrete(distinct) and not distinct:
        raise ValueError("x has only one distinct value, and a spline needs two.")
    if is_concrete(far_row) and (row := int(far_row)) >= 0:
        raise ValueError(
            f"x at row {row} is too far from the other values for {dtype}. If it stands for a missing value, remove "
            f"the row.{' Otherwise: ' + USE_FLOAT64 if dtype == np.float32 else ''}"
        )
    return smoother.replace(index_digest=data.index_digest)


@jit()
def _spline(knots: Array, gaps: Array, data: Data, sorting: Array, axis: Axis) -> tuple[StateSpace, Array, Array]:
    """Also whether x has two distinct values, and a row that is too far from the others, or −1."""
    w, x = data.weights.values[sorting], lax.stop_gradient(knots)
    counted = w > 0
    low, high = jnp.min(jnp.where(counted, x, jnp.inf)), jnp.max(jnp.where(counted, x, -jnp.inf))
    at_low, at_high = counted & (x == low), counted & (x == high)
    alone = (at_low & (jnp.sum(at_low) == 1)) | (at_high & (jnp.sum(at_high) == 1))
    essential = alone & ~jnp.any(counted & (x > low) & (x < high))

    log_gaps = _logs(gaps)
    typical = jnp.nanmean(jnp.where(log_gaps < jnp.nanmean(log_gaps) + _OUTLYING, log_gaps, jnp.nan))
    unit, widest = jnp.exp(typical), jnp.argmax(gaps)
    extent = jnp.log(high - low) - typical, jnp.nanmin(log_gaps) - typical, log_gaps[widest] - typical
    far_row = sorting[widest - (jnp.abs(x[widest - 1]) > jnp.abs(x[widest]))]

    ranks = jnp.zeros_like(sorting).at[sorting].set(jnp.arange(len(x), dtype=sorting.dtype))
    curve = Spline(knots=knots, unit=unit, axis=axis)
    smoother = _state_space(
        data,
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
    too_wide = smoother.scales.too_wide
    valid = smoother.valid & jnp.isfinite(x[-1] - x[0]) & (high > low) & ~too_wide
    if data.dtype == jnp.float32:
        valid &= not_flattened((knots,), data.weights.replace(values=w))
    return smoother.replace(valid=valid), high > low, jnp.where(too_wide, far_row, -1)


def whittaker(y: Any, *, order: int = 2, weights: Any = None) -> Smoother:
    """Whittaker's smoother on a regular grid: minimises Σwᵢ(yᵢ − fᵢ)² + λ‖Dᵒʳᵈᵉʳf‖², in O(n).

    Give a gap weight zero. The fit predicts at positions 0 to n − 1, linearly between them, and beyond
    them as a polynomial of degree `order` − 1.

    Args:
        y, weights: as for `ols`.
        order: of the differences, from 1 to 16, or to 6 in float32.
    """
    order, given = inputs.check_count("order", order, 1), inputs.read_response(y, weights)
    known = given.weights is not None and is_concrete(given.weights)
    if (rows := np.count_nonzero(np.asarray(given.weights)) if known else len(given.y)) < order:
        raise ValueError(f"order is {order}, which needs as many rows of positive weight, but y has {rows}.")
    data = observe(given)
    check_order(order, data.dtype)
    return prepare(_whittaker, data, order=order).replace(index_digest=data.index_digest)


@jit("order")
def _whittaker(data: Data, order: int) -> StateSpace:
    weights, n, zero = data.weights, len(data.response.y), jnp.zeros((), data.dtype)
    widest = jnp.log(_longest_step(weights.counted).astype(data.dtype)) if weights.given else zero
    gaps, extent = jnp.ones(n, data.dtype).at[0].set(0), (zero + math.log(n), zero, widest)
    essential, curve = weights.counted & (weights.count <= order), Grid(length=n, order=order)
    smoother = _state_space(
        data,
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


def _longest_step(counted: Array) -> Array:
    """From one counted position to the next."""
    positions = jnp.arange(len(counted), dtype=jnp.int32)
    latest = lax.cummax(jnp.where(counted, positions, jnp.argmax(counted).astype(jnp.int32)))
    return jnp.max(jnp.diff(latest), initial=1)


def _logs(array: Array) -> Array:
    """NaN for zeros."""
    return lax.stop_gradient(jnp.where(array > 0, jnp.log(array), jnp.nan))


def _state_space(
    data: Data, w: Array, gaps: Array, extent: tuple[Array, Array, Array], order: int, **fields: Any
) -> StateSpace:
    """`w` and `gaps` are in order. `extent` is the logs of the span, the least gap and the widest, in typical gaps."""
    w = w * lax.stop_gradient(data.weights.count / data.weights.total)
    log_w = _logs(w)
    scales = Scales(*extent, jnp.nanmin(log_w), jnp.nanmean(log_w), jnp.nanmax(log_w))
    smoother = StateSpace(**vars(data), penalty_shape=(), gaps=gaps, w=w, scales=scales, order=order, **fields)
    return smoother.with_summary(smoother.respond(data.response.y).summary, data.valid)
