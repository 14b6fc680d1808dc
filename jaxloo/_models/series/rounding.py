"""How far rounding may have moved a float32 score. The constants are fitted to comparisons with float64."""

import functools

import jax.numpy as jnp
from jax import Array, lax

from jaxloo._core.precision import eps
from jaxloo._models.series.filters import longest_chunk
from jaxloo._models.series.process import Process, Series

_MOST_ERROR = 1e-3  # relative; a score that may be further out is NaN
_ROUNDINGS_PER_ROW = 1 / 8  # of one eps each, that a row within a bandwidth adds to a prediction
_SHARE_ACROSS_CHUNKS = 1 / 3  # of that, for a row in another chunk
_DEVIATIONS = 3  # at which random rounding is taken


def _prediction_error(process: Process, series: Series) -> Array:
    """The rounding in each row's prediction, were that a plain average of its neighbours."""
    n: Array | int = len(series.y)
    chunk: Array | int = longest_chunk(len(series.y))
    if process.one_scan:  # padding adds no rounding
        n = chunk = jnp.sum((series.gap > 0) | (series.w > 0), dtype=series.y.dtype)
    unit, bandwidth = eps(series.y), jnp.minimum(1 / process.scale, n)
    # Each row within a bandwidth adds its rounding, as far as a chunk's end. Beyond it, what compounds is the
    # change in a summary that is too small to register.
    change = process.variance * (chunk * process.scale) ** (2 * process.order - 1)
    within = _ROUNDINGS_PER_ROW * jnp.minimum(bandwidth, chunk)
    across = _SHARE_ACROSS_CHUNKS * bandwidth * jnp.minimum(change / unit, _ROUNDINGS_PER_ROW)
    typical = jnp.sqrt(jnp.sum(series.w * series.y**2, axis=0, keepdims=True) / jnp.sum(series.w))
    return unit * (1 + within + across) * jnp.maximum(jnp.abs(series.y), typical)


def _interpolation_gain(process: Process, series: Series) -> Array:
    """How much more than `LeftOut.amplification` a fit magnifies rounding as it nears interpolation."""
    if not process.continuous:
        # On a grid it is a chunk's end that suffers, where the rounding of a heavy row competes with λ.
        return 1 + eps(series.y) * process.variance * jnp.max(series.w)
    # Two close rows beside a row set the slope that predicts it: the gaps one and two back, and two and three on.
    gap = jnp.pad(series.gap * process.scale, ((2, 3), (0, 0)))
    steepness = gap / (gap * gap + process.variance ** (-2 / 3))
    beside = [steepness[2 + offset :][: len(series.gap)] for offset in (-2, -1, 2, 3)]
    return functools.reduce(jnp.maximum, beside, jnp.ones_like(series.gap))


def relative_error(process: Process, series: Series, residuals: Array, amplification: Array) -> Array:
    """Of Σ residuals², where each is a prediction's error times a factor, and `amplification` includes that factor."""
    errors = amplification * _interpolation_gain(process, series) * _prediction_error(process, series)
    total, noise = jnp.sum(residuals**2, axis=0), jnp.sum(errors**2, axis=0)
    # Rounding is partly random, and partly smooth, which meets the residuals' smooth part.
    smooth = jnp.maximum(jnp.sum(residuals[1:] * residuals[:-1], axis=0), 0) / total
    deviation = 2 * jnp.sqrt(jnp.sum(residuals**2 / total[None] * (errors**2 / total[None]), axis=0))
    return jnp.where(noise > 0, noise / total + _DEVIATIONS * deviation + jnp.sqrt(smooth * noise / total), 0)


def trust(process: Process, series: Series, residuals: Array, amplification: Array) -> Array:
    """1 for each target, or NaN where a sum of these squared residuals may be too far out."""
    error = relative_error(*lax.stop_gradient((process, series, residuals, amplification)))
    return jnp.where(error <= _MOST_ERROR, 1, jnp.nan).astype(residuals.dtype)
