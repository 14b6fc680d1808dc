"""Catching data that was flattened when it was narrowed to float32, before jaxloo saw it."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxloo._core.compiled import jit, prepare
from jaxloo._core.precision import USE_FLOAT64, eps
from jaxloo._core.tree import is_concrete
from jaxloo._inputs import Names
from jaxloo._inputs.weights import Weights
from jaxloo._linalg.arithmetic import MAX, reduce_together

_LEAST_STEPS = 1000  # a column must span this many float32 steps, unless it is a modest constant
_NOISE_MARGIN = 30  # a penalty's root must be this many times a column's rounding, which then moves a score by 1e-3


@jit()
def _flattened(data: Array, weights: Weights) -> tuple[Array, Array]:
    """For each column, the step between its values if it is flattened, else zero; and its range."""
    data = lax.stop_gradient(data.reshape(len(data), -1))
    parts = [data, -data, data - lax.floor(data)]
    parts = [jnp.where(weights.counted[:, None], part, -jnp.inf) for part in parts] if weights.given else parts
    high, minus_low, fraction = reduce_together(*((MAX, part) for part in parts))
    size, extent = lax.max(high, minus_low), high + minus_low
    # Whole numbers below 2²⁴ are exact, and a constant of that size is taken to be meant.
    exact = (size < 2**24) & ((extent == 0) | (size < 2**21) & (fraction == 0))
    step = eps(data) * size
    return lax.select((extent < _LEAST_STEPS * step) & ~exact, step, lax.full_like(step, 0)), extent


def narrowing_noise(X: Array, weights: Weights) -> tuple[Array, Array]:
    """For each column, the √λ that would hide what narrowing did to it, and whether that would hide all of X too."""
    steps, ranges = _flattened(X, weights)
    noise = _NOISE_MARGIN * steps
    return noise * jnp.sqrt(lax.stop_gradient(weights.total)), noise > jnp.max(jnp.where(steps > 0, 0, ranges))


def not_flattened(arrays: tuple[Array, ...], weights: Weights) -> Array:
    """Whether every column is finite, and has kept its digits."""
    sound = [(steps == 0) & lax.is_finite(extents) for steps, extents in (_flattened(a, weights) for a in arrays)]
    return lax.reduce_and(lax.concatenate(sound, 0), [0])


def check_not_flattened(arrays: dict[str, Any], weights: Weights, names: Names = None, excused: Any = False) -> None:
    """Raise for concrete float32 data. `names` are those of the first array's columns, and `excused` is a mask."""
    for position, (name, array) in enumerate(arrays.items()):
        if array.dtype != np.float32 or not is_concrete((array, weights)):
            continue
        for column in np.flatnonzero(np.where(excused, 0, prepare(_flattened, array, weights)[0])).tolist():
            label = names[column] if names and position == 0 else column
            place = f"Column {label!r} of {name}" if array.ndim == 2 else name
            raise ValueError(
                f"{place} varies too little beside its size for float32, which has rounded its digits away. "
                f"{USE_FLOAT64} Or subtract a typical value before narrowing."
            )
