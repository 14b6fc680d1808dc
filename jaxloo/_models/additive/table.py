"""Columns of an array, a data frame or a dict."""

from collections.abc import Hashable, Mapping, Sized
from numbers import Number
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxloo._core.tree import is_concrete
from jaxloo._inputs import as_frame, check_aligned, is_categorical, read_labels
from jaxloo._inputs.frames import as_series


def read_table(name: str, data: Any) -> dict[Hashable, Any]:
    """Each column under its name, and under its position unless that is a name too."""
    if isinstance(data, Mapping):
        return dict(data)
    if as_series(data) is not None:
        return {0: data}
    if (frame := as_frame(data)) is not None:
        columns: dict[Hashable, Any] = {series.name: series.to_native() for series in frame.iter_columns()}
        return {**dict(enumerate(columns.values())), **columns}
    array = data if isinstance(data, jax.Array | np.ndarray) else np.array(data, dtype=object)
    array = np.asarray(array) if is_concrete(array) and not np.ma.isMaskedArray(array) else array
    if array.ndim not in (1, 2):
        raise ValueError(f"{name} must be a data frame, a dict of columns or a 2-D array, but has shape {array.shape}.")
    return dict(enumerate([array] if array.ndim == 1 else array.T))


def select_columns(name: str, table: dict[Hashable, Any], columns: list[Hashable]) -> dict[Hashable, Any]:
    """These columns, which must have the same rows."""
    for column in columns:
        if column not in table:
            known: list[Any] = [key for key in table if isinstance(key, str)] or list(table)
            raise ValueError(f"{name} has no column {column!r}; its columns are {known}.")
        if not isinstance(table[column], Sized) or getattr(table[column], "ndim", 1) == 0:
            raise ValueError(f"Column {column!r} of {name} must have shape (rows,), but is {table[column]!r}.")
    if len({len(table[column]) for column in columns}) > 1:
        raise ValueError(f"The columns of {name} differ in length; give each one value a row.")
    check_aligned({f"column {column!r}": table[column] for column in columns})
    return {column: table[column] for column in columns}


def read_factor(
    column: Hashable, values: Any, levels: tuple[Any, ...] | None, weights: Any = None
) -> tuple[tuple[Any, ...], Any]:
    """The levels, by default those in the data, and each value's position among them.

    That is −1 for a value that is missing, where `read_labels` allows it, or is traced and not a level.
    """
    if not is_concrete(values):
        if levels is None:
            raise TypeError(
                f"Column {column!r} is traced, so its levels are unknown; list factor({column!r}, levels=...)."
            )
        matches = values[:, None] == jnp.asarray(levels, values.dtype)
        return levels, jnp.where(jnp.any(matches, axis=1), jnp.argmax(matches, axis=1), -1)
    seen, codes = read_labels(f"Column {column!r}", values, len(values), weights)
    if levels is None:
        return tuple(seen.tolist()), codes
    places = {level: i for i, level in enumerate(levels)}
    if unseen := [level for level in seen.tolist() if level not in places]:
        raise ValueError(
            f"Column {column!r} has levels that the model does not know: {unseen[:10]}. It knows {list(levels[:20])}."
        )
    return levels, np.array([*(places[level] for level in seen.tolist()), -1], np.int32)[codes]


def check_not_measured(column: Hashable, values: Any, levels: tuple[Any, ...]) -> None:
    """Refuse `by=` on fractions, or on numbers or times that mostly occur once, unless they are categories."""
    if is_categorical(values) or any(isinstance(level, str | bytes) for level in levels):
        return
    fractional = any(isinstance(level, Number) and cast(float, level) % 1 != 0 for level in levels)
    if fractional or len(levels) > max(len(values) / 2, 2):
        raise ValueError(
            f"by={column!r} would fit a curve for each of {len(levels)} values of what looks like a measurement. "
            f"For an interaction, use tensor. If they are the levels of a factor, list factor({column!r}) too."
        )
