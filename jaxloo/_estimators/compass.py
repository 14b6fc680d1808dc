"""A search that only compares scores, since a scorer is not JAX's to differentiate, and may have steps."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxloo._scores.ranges import Box

_FINEST_STEP = 2**-8  # in log λ, where a smooth score is within about a millionth of its best
_FINEST_STEP_OF_SEVERAL = 2**-4  # each halving then costs two scores for every penalty
_MOST_SWEEPS = 200


class Merit(NamedTuple):
    """Larger is better. Where scores tie, as accuracies do, minus the squared error decides."""

    score: float
    closeness: float


class Found(NamedTuple):
    log_lam: np.ndarray
    score: float
    converged: bool
    at_bound: np.ndarray


def compass_search(
    merit: Callable[[np.ndarray], Merit], start: np.ndarray, box: tuple[np.ndarray, np.ndarray], core: Box
) -> Found:
    """Scan the core with all the penalties moved together, then step along each axis, halving when no step helps."""
    low, high = np.ceil(box[0]), np.ceil(box[1])

    @functools.cache
    def ranked(point: tuple[float, ...]) -> tuple[float, ...]:
        return tuple(-np.inf if np.isnan(value) else value for value in merit(np.array(point)))

    def best_of(*points: np.ndarray) -> np.ndarray:
        return np.array(max((tuple(np.clip(point, low, high)) for point in points), key=ranked))

    top, bottom = np.ceil(np.max(core[1] - start)), np.floor(np.min(core[0] - start))
    x = best_of(*(start + shift for shift in np.arange(top, bottom - 1, -1)))
    step, finest = 1.0, _FINEST_STEP if len(x) == 1 else _FINEST_STEP_OF_SEVERAL
    for _ in range(_MOST_SWEEPS):
        before = x
        for axis in step * np.eye(len(x)):
            x = best_of(x, x + axis, x - axis)
        if np.array_equal(x, before) and (step := step / 2) < finest:
            break
    return Found(x, ranked(tuple(x))[0], step < finest, (x > high - 1).astype(int) - (x < low + 1))
