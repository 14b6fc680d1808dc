"""Catching data that was flattened when it was narrowed to float32, before jaxloo saw it."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from .inputs import Names
from .precision import USE_FLOAT64, eps, jit, prepare
from .smoother import Weights
from .tree import is_concrete

_LEAST_STEPS = 1000  # a column must span this many float32 steps, unless it is a modest constant


@jit()
def _flattened(data: Array, weights: Weights) -> Array:
    data, counted = data.reshape(len(data), -1), weights.counted[:, None]
    low, high = jnp.min(jnp.where(counted, data, jnp.inf), 0), jnp.max(jnp.where(counted, data, -jnp.inf), 0)
    size = jnp.maximum(jnp.abs(low), jnp.abs(high))
    # Whole numbers below 2²⁴ are exact, and a constant of that size is taken to be meant.
    exact = (size < 2**24) & ((high == low) | jnp.all((data == jnp.round(data)) & (size < 2**21) | ~counted, axis=0))
    return (high - low < _LEAST_STEPS * eps(data) * size) & ~exact


def not_flattened(arrays: tuple[Array, ...], weights: Weights) -> Array:
    return ~jnp.any(jnp.concatenate([_flattened(array, weights) for array in arrays]))


def check_not_flattened(arrays: dict[str, Any], weights: Weights, names: Names = None) -> None:
    """Raise for concrete float32 data. `names` are those of the first array's columns."""
    for position, (name, array) in enumerate(arrays.items()):
        if array.dtype != np.float32 or not is_concrete((array, weights)):
            continue
        for column in np.flatnonzero(prepare(_flattened, array, weights)).tolist():
            label = names[column] if names and position == 0 else column
            place = f"Column {label!r} of {name}" if array.ndim == 2 else name
            raise ValueError(
                f"{place} varies too little beside its size for float32, which has rounded its digits away. "
                f"{USE_FLOAT64} Or subtract a typical value before narrowing."
            )
