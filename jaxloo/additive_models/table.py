"""Columns of an array, a data frame or a dict."""

from collections.abc import Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..inputs import as_frame, read_labels
from ..tree import is_concrete


def read_table(name: str, data: Any) -> dict[Hashable, Any]:
    """Each column under its name, and under its position unless that is a name too."""
    if isinstance(data, Mapping):
        return dict(data)
    if (frame := as_frame(data)) is not None:
        columns = {series.name: series.to_native() for series in frame.iter_columns()}
        return {**dict(enumerate(columns.values())), **columns}
    array = data if isinstance(data, jax.Array | np.ndarray) else np.array(data, dtype=object)
    array = np.asarray(array) if is_concrete(array) else array
    if array.ndim not in (1, 2):
        raise ValueError(f"{name} must be a data frame, a dict of columns or a 2-D array, but has shape {array.shape}.")
    return dict(enumerate([array] if array.ndim == 1 else array.T))


def column_of(name: str, table: dict[Hashable, Any], column: Hashable) -> Any:
    if column not in table:
        known: list[Any] = [key for key in table if isinstance(key, str)] or list(table)
        raise ValueError(f"{name} has no column {column!r}; its columns are {known}.")
    return table[column]


def levels_of(column: Hashable, values: Any) -> tuple[Any, ...]:
    if not is_concrete(values):
        raise TypeError(f"Column {column!r} is traced, so its levels are unknown; list factor({column!r}, levels=...).")
    return tuple(read_labels(f"Column {column!r}", values, len(values))[0].tolist())


def codes_of(column: Hashable, values: Any, levels: tuple[Any, ...]) -> Any:
    """Each value's position among the levels; −1 for a traced value that is not one of them."""
    if not is_concrete(values):
        matches = values[:, None] == jnp.asarray(levels, values.dtype)
        return jnp.where(jnp.any(matches, axis=1), jnp.argmax(matches, axis=1), -1)
    seen, codes = read_labels(f"Column {column!r}", values, len(values))
    places = {level: i for i, level in enumerate(levels)}
    if unseen := [level for level in seen.tolist() if level not in places]:
        raise ValueError(
            f"Column {column!r} has levels that the model does not know: {unseen[:10]}. It knows {list(levels[:20])}."
        )
    return np.array([places[level] for level in seen.tolist()], np.int32)[codes]
