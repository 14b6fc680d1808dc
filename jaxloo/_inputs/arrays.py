"""From whatever holds the data to an array."""

import numbers
from typing import Any, NamedTuple, overload

import jax
import jax.numpy as jnp
import narwhals.stable.v2 as nw
import numpy as np
import scipy.sparse
from jax import Array
from jax.experimental import multihost_utils
from jax.typing import DTypeLike
from narwhals import Series

from jaxloo._core.precision import immediately
from jaxloo._core.small import aligned, as_small, in_numpy_if_small
from jaxloo._core.tree import is_concrete
from jaxloo._core.types import ArrayLike, Numbers
from jaxloo._inputs import times
from jaxloo._inputs.frames import as_frame, as_series, is_categorical, place


class Cells(NamedTuple):
    """Numbers, times, text or other objects, in the machine's byte order."""

    values: Numbers
    masked: np.ndarray | np.bool_ = np.False_  # cells whose values mean nothing; NaN and NaT may be missing too
    zoned: bool = False  # whether these are dates that had a time zone, and are now in UTC

    @property
    def missing(self) -> np.ndarray:
        values = np.asarray(self.values)
        return self.masked | (np.zeros(values.shape, bool) if values.dtype == object else values != values)

    @property
    def holds_numbers(self) -> bool:
        if self.values.dtype == object:
            return all(map(_is_number, self.values[~self.missing]))
        return self.values.dtype.kind in "biuf" or jnp.issubdtype(self.values.dtype, jnp.floating)


def read_cells(name: str, value: ArrayLike) -> Cells:
    """The one reader of arrays, lists and series, under numbers, times and labels alike."""
    if isinstance(value, jax.Array):
        # `float_type` tells JAX's integers from NumPy's.
        return Cells(in_numpy_if_small(value) if jnp.issubdtype(value.dtype, jnp.floating) else value)
    if (series := as_series(value)) is not None:
        return _series_cells(name, series)
    if isinstance(value, list | tuple):
        if not is_concrete(value):
            return Cells(jnp.asarray(value))
        value = _from_list(name, value)
    masked = np.ma.getmaskarray(value) if isinstance(value, np.ma.MaskedArray) else np.False_
    array = np.asarray(value)
    if array.dtype == object:
        return _object_cells(name, array, masked)
    # JAX has no long double, and would take another byte order for its own.
    if array.dtype.char == "g":
        array = array.astype(np.float64)
    return Cells(array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("=")), masked)


def _from_list(name: str, items: list[ArrayLike] | tuple[ArrayLike, ...]) -> np.ndarray:
    kinds = set(map(type, items))
    if str in kinds and float in kinds:  # NumPy would spell a NaN out
        return np.array(items, object)
    try:
        return np.ma.stack(items) if any(issubclass(kind, np.ma.MaskedArray) for kind in kinds) else np.asarray(items)
    except ValueError as error:
        raise ValueError(f"{name} is ragged; pass a rectangular array.") from error


def _series_cells(name: str, series: Series[Any]) -> Cells:
    native = series.to_native()
    if nw.dependencies.is_pandas_series(native) and (isinstance(native.dtype, np.dtype) or hasattr(native, "sparse")):
        return read_cells(name, np.asarray(native))
    if getattr(series.dtype, "time_zone", None):
        return Cells(series.dt.convert_time_zone("UTC").dt.replace_time_zone(None).to_numpy(), zoned=True)
    if (series.dtype.is_integer() or series.dtype == nw.Boolean) and series.null_count():
        # As floats, long integers would lose digits.
        return Cells(
            series.fill_null(False if series.dtype == nw.Boolean else 0).to_numpy(), series.is_null().to_numpy()
        )
    return read_cells(name, series.to_numpy())


def _object_cells(name: str, array: np.ndarray, masked: np.ndarray | np.bool_) -> Cells:
    not_available = getattr(nw.dependencies.get_pandas(), "NA", None)
    absent = (item is None or item is not_available or _is_nan(item) for item in array.flat)
    masked = masked | np.fromiter(absent, bool, array.size).reshape(array.shape)
    present = array[~masked]
    if present.size and any(all(isinstance(item, kind) for item in present) for kind in (times.DATES, times.DURATIONS)):
        converted, zoned = times.from_objects(name, present)
        array = np.zeros(array.shape, converted.dtype)
        array[~masked] = converted
        return Cells(array, masked, zoned)
    return Cells(array, masked)


def _is_nan(item: object) -> bool:
    """NaN and NaT, of any library, are the scalars that differ from themselves."""
    return isinstance(differs := item != item, bool | np.bool_) and bool(differs)


def _is_number(item: object) -> bool:
    return isinstance(item, numbers.Number | np.bool_) and not isinstance(
        item, complex | np.complexfloating | np.timedelta64
    )


def read_numbers(name: str, value: ArrayLike) -> Numbers:
    """A NumPy or JAX array of real numbers, in the type it came in. Missing values become NaN."""
    if scipy.sparse.issparse(value):
        raise TypeError(f"{name} is a sparse matrix; use matrix_free, or pass {name}.toarray().")
    if (frame := as_frame(value)) is not None:
        columns = [_series_numbers(f"{name}'s column {s.name!r}", s) for s in frame.iter_columns()]
        return np.array(columns).T if columns else np.empty((len(frame), 0))
    if (series := as_series(value)) is not None:
        return _series_numbers(name, series)
    return numbers_of(name, read_cells(name, value))


def _series_numbers(name: str, series: Series[Any]) -> Numbers:
    check_not_categorical(name, series)
    column = numbers_of(name, _series_cells(name, series))
    return column if column.dtype.kind == "f" else column.astype(np.float64)


def check_not_categorical(name: str, value: ArrayLike) -> None:
    if is_categorical(value):
        raise TypeError(f"{name} holds categories; convert it to real numbers, or drop it.")


def numbers_of(name: str, cells: Cells) -> Numbers:
    values = cells.values
    if not cells.holds_numbers:
        kind = {"c": "complex numbers", "U": "text", "S": "text", "T": "text"}.get(values.dtype.kind, "values")
        contents = f"{kind} of type {values.dtype}"
        if values.dtype == object:
            missing = cells.missing
            index, item = next((i, v) for i, v in np.ndenumerate(values) if not (missing[i] or _is_number(v)))
            contents = (
                f"{'text' if isinstance(item, str | bytes) else f'a {type(item).__name__}'} ({item!r}){place(index)}"
            )
        raise TypeError(f"{name} holds {contents}; convert it to real numbers, or drop it.")
    if cells.masked.any():
        values = np.where(cells.masked, np.nan, values)
    return values.astype(np.float64) if values.dtype == object else values


def read_matrix(name: str, value: ArrayLike) -> Numbers:
    matrix = read_numbers(name, value)
    if matrix.ndim != 2:
        hint = f" For one column, pass {name}[:, None]." if matrix.ndim == 1 else ""
        raise ValueError(f"{name} must have shape (rows, columns), but has shape {matrix.shape}.{hint}")
    return matrix


def float_type(*data: Numbers, weights: Numbers | None = None) -> np.dtype:
    """The promoted float type. NumPy integers count as float64; integer weights take the data's type."""
    arrays = [*data] if weights is None else [*data, weights]
    sizes = [a.dtype.itemsize for a in arrays if jnp.issubdtype(a.dtype, jnp.floating)]
    sizes += [8 for a in data if a.dtype.kind in "iu" and (isinstance(a, np.ndarray) or a.dtype.itemsize == 8)]
    return np.dtype(np.float32 if sizes and max(sizes) <= 4 else np.float64)


@overload
def own(array: Numbers, dtype: DTypeLike) -> Array: ...
@overload
def own(array: None, dtype: DTypeLike) -> None: ...
def own(array: Numbers | None, dtype: DTypeLike) -> Numbers | None:
    """The array in this type, in memory that the caller cannot change: NumPy's if it is small, else the device's."""
    if array is None:
        return None
    if not is_concrete(array):
        return array.astype(jax.dtypes.canonicalize_dtype(dtype))
    if (small := as_small(array)) is not None:
        return np.array(small, dtype, order="C")
    with immediately():
        if isinstance(array, jax.Array):
            return array.astype(dtype)
        copy = aligned(array.shape, dtype)
        copy[...] = array
        return jax.device_put(copy)


def on_host(array: Numbers) -> np.ndarray:
    """A concrete array in NumPy, even if other machines hold parts of it."""
    if isinstance(array, jax.Array) and not (array.is_fully_addressable or array.is_fully_replicated):
        with immediately():
            return multihost_utils.process_allgather(array, tiled=True)
    return np.asarray(array)


def positive(weights: Numbers) -> Numbers:
    """`weights > 0`, for weights as they came. Under strict promotion, JAX will not compare booleans with 0."""
    return weights > weights.dtype.type(0)
