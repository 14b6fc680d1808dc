"""How far rounding may have moved a float32 score. The constants are fitted to comparisons with float64."""

import functools

import jax.numpy as jnp
from jax import Array, lax

from jaxloo._core.precision import eps
from jaxloo._models.series.filters import longest_chunk
from jaxloo._models.series.process import Process, Series

_MOST_ERROR = 1e-3


def _prediction_error(process: Process, series: Series) -> Array:
    """The rounding in each row's prediction, were that a plain average of its neighbours."""
    n, unit = len(series.y), eps(series.y)
    chunk, bandwidth = longest_chunk(n), jnp.minimum(1 / process.scale, n)
    # Each row within a bandwidth adds its rounding, as far as a chunk's end. Beyond it, what compounds is the
    # change in a summary that is too small to register.
    change = process.variance * (chunk * process.scale) ** (2 * process.order - 1)
    roundings = 1 + jnp.minimum(bandwidth, chunk) / 8 + bandwidth * jnp.minimum(change / unit, 1 / 8) / 3
    typical = jnp.sqrt(jnp.sum(series.w * series.y**2, axis=0) / jnp.sum(series.w))
    return unit * roundings * jnp.maximum(jnp.abs(series.y), typical)


def _interpolation_gain(process: Process, series: Series) -> Array:
    """How much more than `reach` a fit magnifies rounding as it nears interpolation."""
    if not process.continuous:
        # On a grid it is a chunk's end that suffers, where the rounding of a heavy row competes with λ.
        return 1 + eps(series.y) * process.variance * jnp.max(series.w)
    # Two close rows beside a row set the slope that predicts it.
    gap = series.gap * process.scale
    steepness = gap / (gap * gap + process.variance ** (-2 / 3))
    return functools.reduce(
        jnp.maximum, [jnp.roll(steepness, rows, axis=0) for rows in (2, 1, -2, -3)], jnp.ones_like(gap)
    )


def relative_error(process: Process, series: Series, residuals: Array, reach: Array) -> Array:
    """Of Σ residuals², where each is a prediction's error times a factor, and `reach` includes that factor."""
    squares, errors = residuals**2, reach * _interpolation_gain(process, series) * _prediction_error(process, series)
    total, noise = jnp.sum(squares, axis=0), jnp.sum(errors**2, axis=0)
    # Rounding is partly random, taken at three deviations, and partly smooth, which meets the residuals' smooth part.
    smooth = jnp.maximum(jnp.sum(residuals[1:] * residuals[:-1], axis=0), 0) / total
    random = jnp.sum(squares / total * (errors**2 / total), axis=0)
    return jnp.where(noise > 0, noise / total + 6 * jnp.sqrt(random) + jnp.sqrt(smooth * noise / total), 0)


def trust(process: Process, series: Series, residuals: Array, reach: Array) -> Array:
    """1 for each target, or NaN where a sum of these squared residuals may be too far out."""
    error = relative_error(*lax.stop_gradient((process, series, residuals, reach)))
    return jnp.where(error <= _MOST_ERROR, 1, jnp.nan).astype(residuals.dtype)
