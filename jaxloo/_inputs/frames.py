"""Data frames and series: their column names, and their indexes."""

import zlib
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import narwhals.stable.v2 as nw
import numpy as np

from jaxloo._core.tree import is_concrete
from jaxloo._core.types import ArrayLike, Numbers

Names = tuple[Hashable, ...] | None
_PLAIN = (np.ndarray, jax.Array, np.generic, float, int, list, tuple)  # not worth asking narwhals about


def as_frame(data: ArrayLike) -> nw.DataFrame[Any] | None:
    """`data` as a narwhals frame, or None if it is not a frame."""
    if isinstance(data, _PLAIN):
        return None
    frame = nw.from_native(data, eager_only=True, pass_through=True)
    return frame if isinstance(frame, nw.DataFrame) else None


def as_series(data: ArrayLike) -> nw.Series[Any] | None:
    """`data` as a narwhals series, or None. A pandas index or extension array counts as one."""
    if isinstance(data, _PLAIN):
        return None
    pandas = nw.dependencies.get_pandas()
    if pandas is not None and isinstance(data, pandas.Index | pandas.api.extensions.ExtensionArray):
        data = pandas.Series(data.to_flat_index() if isinstance(data, pandas.MultiIndex) else data)
    series = nw.from_native(data, series_only=True, pass_through=True)
    return series if isinstance(series, nw.Series) else None


def is_categorical(data: ArrayLike) -> bool:
    series = as_series(data)
    return series is not None and series.dtype in (nw.Categorical, nw.Enum)


def column_names(data: ArrayLike) -> Names:
    frame = as_frame(data)
    return None if frame is None else tuple(frame.columns)


def by_name(new: ArrayLike, names: Names) -> ArrayLike:
    """A frame's columns in the order of `names`, if it is a frame and there are names."""
    if names is None or (frame := as_frame(new)) is None:
        return new
    columns: list[Hashable] = list(frame.columns)
    if missing := [name for name in names if name not in columns]:
        raise ValueError(f"The new data lacks the columns {missing}, which the fit uses.")
    return frame[:, [columns.index(name) for name in names]].to_native()


def place(index: tuple[int, ...], names: Names = None) -> str:
    """Where a cell is, for a message."""
    if len(index) == 2:
        return f" at row {index[0]}, column {names[index[1]] if names else index[1]!r}"
    return "" if not index else f" at row {index[0]}" if len(index) == 1 else f" at index {index}"


def _index_of(value: ArrayLike) -> ArrayLike:
    """Its pandas index, or None."""
    pandas = nw.dependencies.get_pandas()
    return value.index if pandas is not None and isinstance(value, pandas.DataFrame | pandas.Series) else None


def _misaligned(name: str, other: str) -> ValueError:
    return ValueError(
        f"The index of {name} differs from that of {other}. Align them with .loc, or use .to_numpy() to match "
        "rows by position."
    )


def check_aligned(arguments: Mapping[str, ArrayLike]) -> None:
    """Rows are matched by position, so pandas objects must agree on what each position is."""
    indexed = [(name, index) for name, value in arguments.items() if (index := _index_of(value)) is not None]
    for name, index in indexed[1:]:
        if len(index) == len(indexed[0][1]) and not index.equals(indexed[0][1]):
            raise _misaligned(name, indexed[0][0])


def index_digest(*arguments: ArrayLike) -> np.ndarray | None:
    """A checksum of the first pandas index among the arguments. Unlike the index, it can cross `jit` as data."""
    index = next((index for value in arguments if (index := _index_of(value)) is not None), None)
    if index is None:
        return None
    pandas = nw.dependencies.get_pandas()
    if index.equals(pandas.RangeIndex(len(index))):
        return np.zeros((), np.uint32)
    return np.array(zlib.crc32(pandas.util.hash_pandas_object(index, categorize=False).to_numpy()), np.uint32)


def check_index(name: str, value: ArrayLike, digest: Numbers | None) -> None:
    """`check_aligned`, for an argument that comes after the data, of which only `index_digest` is left."""
    if digest is not None and is_concrete(digest) and (own := index_digest(value)) is not None and own != int(digest):
        raise _misaligned(name, "the smoother's data")
