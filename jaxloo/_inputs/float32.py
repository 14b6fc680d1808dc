"""Catching data that was flattened when it was narrowed to float32, before jaxloo saw it."""

import numpy as np
from jax import Array

from jaxloo._core.compiled import jit, prepare
from jaxloo._core.control import stop_gradient
from jaxloo._core.precision import USE_FLOAT64, eps
from jaxloo._core.small import as_small
from jaxloo._core.tree import is_concrete, is_numpy, namespace
from jaxloo._core.types import Numbers
from jaxloo._inputs.frames import Names
from jaxloo._inputs.weights import Weights
from jaxloo._linalg.arithmetic import MAX, reduce_together

_LEAST_STEPS = 1000  # a column must span this many float32 steps, unless it is a modest constant
_NOISE_MARGIN = 30  # a penalty's root must be this many times a column's rounding, which then moves a score by 1e-3
_EXACT_INTEGERS = 2**24  # float32 holds every whole number below this, and a constant of that size is taken to be meant
_VISIBLE_FRACTIONS = 2**21  # below this it holds eighths, so a column with no fractions was whole before narrowing


@np.errstate(all="ignore")
def _flattened(data: Array, weights: Weights) -> tuple[Array, Array]:
    """For each column, the step between its values if it is flattened, else zero; and its range."""
    xp, data = namespace(data), stop_gradient(data.reshape(len(data), -1))
    parts = [data, -data, data - xp.floor(data)]
    parts = [xp.where(weights.counted[:, None], part, -np.inf) for part in parts] if weights.given else parts
    high, minus_low, fraction = _column_maxima(parts)
    size, extent = xp.maximum(high, minus_low), high + minus_low
    exact = (size < _EXACT_INTEGERS) & ((extent == 0) | (size < _VISIBLE_FRACTIONS) & (fraction == 0))
    step = eps(data) * size
    return xp.where((extent < _LEAST_STEPS * step) & ~exact, step, 0), extent


def _column_maxima(parts: list[Array]) -> list[Array]:
    return [part.max(axis=0) for part in parts] if is_numpy(parts) else reduce_together(*((MAX, a) for a in parts))


_compiled_flattened = jit()(_flattened)


def _steps_and_ranges(data: Numbers, weights: Weights) -> tuple[Array, Array]:
    """`_flattened`. Large data is compiled for even if it is in NumPy, which would pass over it many times."""
    small = as_small((data, weights))
    return _compiled_flattened(data, weights) if small is None else _flattened(*small)  # type: ignore[arg-type]


@np.errstate(all="ignore")
def narrowing_noise(X: Array, weights: Weights) -> tuple[Array, Array]:
    """For each column, the √λ that would hide what narrowing did to it, and whether that would hide all of X too."""
    steps, ranges = _steps_and_ranges(X, weights)
    xp, noise = namespace(steps), _NOISE_MARGIN * steps
    return noise * xp.sqrt(stop_gradient(weights.total)), noise > xp.max(xp.where(steps > 0, 0, ranges))


def not_flattened(arrays: tuple[Array, ...], weights: Weights) -> Array:
    """Whether every column is finite, and has kept its digits."""
    columns = [_steps_and_ranges(array, weights) for array in arrays]
    xp = namespace(columns)
    return xp.all(xp.concatenate([(steps == 0) & xp.isfinite(ranges) for steps, ranges in columns]))


def check_not_flattened(
    arrays: dict[str, Numbers], weights: Weights, names: Names = None, excused: Numbers | bool = False
) -> None:
    """Raise for concrete float32 data. `names` are those of the first array's columns, and `excused` is a mask."""
    for position, (name, array) in enumerate(arrays.items()):
        if array.dtype != np.float32 or not is_concrete((array, weights)):
            continue
        for column in np.flatnonzero(np.where(excused, 0, prepare(_steps_and_ranges, array, weights)[0])).tolist():
            label = names[column] if names and position == 0 else column
            place = f"Column {label!r} of {name}" if array.ndim == 2 else name
            raise ValueError(
                f"{place} varies too little beside its size for float32, which has rounded its digits away. "
                f"{USE_FLOAT64} Or subtract a typical value before narrowing."
            )
