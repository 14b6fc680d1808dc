"""X, y and the weights, as an estimator is given them."""

from typing import TypeAlias

import numpy as np
import scipy.sparse

from jaxloo import _inputs as inputs
from jaxloo._core.types import ArrayLike

Matrix: TypeAlias = np.ndarray | scipy.sparse.csr_array

FLOATS = [np.float64, np.float32]


def plain(name: str, value: ArrayLike) -> ArrayLike:
    """jaxloo reads frames, so that errors name the column, and masked arrays, whose masks scikit-learn drops."""
    ours = np.ma.is_masked(value) or (name == "X" and inputs.as_frame(value) is not None)
    return inputs.read_numbers(name, value) if ours else value


def read_target(y: ArrayLike, sample_weight: ArrayLike) -> ArrayLike:
    """A regressor's y, with zero for what is missing in a row of weight zero."""
    if y is None or sample_weight is None:
        return plain("y", y)
    if (w := np.asarray(inputs.read_numbers("sample_weight", sample_weight))).all():
        return plain("y", y)
    y = np.asarray(inputs.read_response(y, w).y)
    return np.where(np.isfinite(y), y, 0)


def check_unmasked(labels: ArrayLike) -> ArrayLike:
    if np.ma.is_masked(labels):
        raise ValueError("y has a missing label; give every row one.")
    return labels


def read_weights(sample_weight: ArrayLike, rows: int, dtype: np.dtype) -> np.ndarray:
    w = np.asarray(inputs.read_numbers("sample_weight", 1 if sample_weight is None else sample_weight), dtype)
    if w.shape not in [(), (rows,)]:
        raise ValueError(f"sample_weight must have shape ({rows},), but has shape {w.shape}.")
    return np.broadcast_to(w, rows)


def read_grid(name: str, values: ArrayLike) -> np.ndarray:
    grid = np.atleast_1d(np.asarray(inputs.read_numbers(name, values), float))
    if grid.size == 0 or not np.all(grid >= 0):
        raise ValueError(f"{name} must hold at least one number, and must not be negative, but is {grid}.")
    return grid
