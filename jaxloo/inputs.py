"""Reading and checking what users pass in."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import narwhals.stable.v2 as nw
import numpy as np
import psutil
import scipy.sparse

from .host import aligned
from .precision import immediately
from .tree import is_concrete

Names = tuple[Any, ...] | None


def as_frame(data: Any) -> Any:
    """`data` as a narwhals frame, or None if it is not a frame."""
    if isinstance(data, np.ndarray | jax.Array):
        return None
    frame = nw.from_native(data, eager_only=True, pass_through=True)
    return frame if isinstance(frame, nw.DataFrame) else None


def column_names(data: Any) -> Names:
    frame = as_frame(data)
    return None if frame is None else tuple(frame.columns)


def read_numbers(name: str, value: Any) -> Any:
    """A NumPy or JAX array of real numbers, in the type it came in. Missing values become NaN."""
    if not isinstance(value, jax.Array) and type(value) is not np.ndarray:
        value = _to_array(name, value)
    if value.dtype == object:
        value = _from_objects(name, value)
    if value.dtype.kind not in "biuf" and not jnp.issubdtype(value.dtype, jnp.floating):
        kind = {"c": "complex numbers", "U": "text", "S": "text", "T": "text"}.get(value.dtype.kind, "values")
        raise TypeError(f"{name} holds {kind} of type {value.dtype}; convert it to real numbers.")
    return value


def _to_array(name: str, value: Any) -> Any:
    if scipy.sparse.issparse(value):
        raise TypeError(f"{name} is a sparse matrix; use matrix_free, or pass {name}.toarray().")
    if isinstance(value, np.ma.MaskedArray):
        return np.where(value.mask, np.nan, read_numbers(name, np.asarray(value.data)))
    if (frame := as_frame(value)) is not None:
        columns = [_read_series(f"{name}'s column {s.name!r}", s) for s in frame.iter_columns()]
        return np.array(columns).T if columns else np.empty((len(frame), 0))
    if isinstance(series := nw.from_native(value, series_only=True, pass_through=True), nw.Series):
        return _read_series(name, series)
    if isinstance(value, list | tuple) and not is_concrete(value):
        return jnp.asarray(value)
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is ragged; pass a rectangular array.") from error


def _read_series(name: str, series: Any) -> np.ndarray:
    if series.dtype == nw.Object:
        return _from_objects(name, series.to_numpy())
    if not (series.dtype.is_numeric() or series.dtype == nw.Boolean):
        kind = "text" if series.dtype == nw.String else f"values of type {series.dtype}"
        raise TypeError(f"{name} holds {kind}; convert it to real numbers, or drop it.")
    native, dtype = (nw.Float32, np.float32) if series.dtype == nw.Float32 else (nw.Float64, np.float64)
    return series.cast(native).to_numpy().astype(dtype, copy=False)


def _from_objects(name: str, value: np.ndarray) -> np.ndarray:
    for index, item in np.ndenumerate(value):
        if item is not None and (isinstance(item, complex) or not isinstance(item, numbers.Number | np.bool_)):
            kind = "text" if isinstance(item, str | bytes) else f"a {type(item).__name__}"
            raise TypeError(f"{name} holds {kind} ({item!r}){_place(index)}; convert it to real numbers.")
    return value.astype(np.float64)


def _place(index: tuple[int, ...], names: Names = None) -> str:
    if len(index) == 2:
        return f" at row {index[0]}, column {names[index[1]] if names else index[1]!r}"
    return "" if not index else f" at row {index[0]}" if len(index) == 1 else f" at index {index}"


def check_finite(name: str, array: Any, names: Names = None, rows: Any = None) -> None:
    """Raise if a concrete array holds NaN or infinity, in the given `rows` (a mask) or anywhere."""
    if not is_concrete((array, rows)) or array.dtype.kind in "biu":
        return
    with immediately(), np.errstate(all="ignore"):
        if np.isfinite(array.sum()):
            return
        xp = array.__array_namespace__() if rows is None or isinstance(rows, np.ndarray) else jnp
        bad = ~xp.isfinite(array) & (True if rows is None else rows.reshape(-1, *[1] * (array.ndim - 1)))
        found = bad.any()
    if found:
        bad = np.asarray(bad)
        index = tuple(int(i) for i in np.unravel_index(bad.argmax(), bad.shape))
        kind = "a missing value (NaN)" if np.isnan(np.asarray(array)[index]) else "an infinite value"
        raise ValueError(f"{name} has {kind}{_place(index, names)}; remove or replace it.")


def read_matrix(name: str, value: Any) -> Any:
    matrix = read_numbers(name, value)
    if matrix.ndim != 2:
        hint = f" For one column, pass {name}[:, None]." if matrix.ndim == 1 else ""
        raise ValueError(f"{name} must have shape (rows, columns), but has shape {matrix.shape}.{hint}")
    return matrix


def read_points(name: str, value: Any, width: int | None = None, names: Names = None) -> Any:
    """Checked points (rows, inputs), which may be given as (rows,) if there is one input."""
    points = read_numbers(name, by_name(value, names))
    points = points[:, None] if points.ndim == 1 and width in (None, 1) else points
    if points.ndim != 2 or points.shape[1] != (width or max(points.shape[1], 1)):
        raise ValueError(f"{name} must have shape (rows, {width or 'inputs'}), but has shape {points.shape}.")
    check_finite(name, points, names or column_names(value))
    return points


def read_response(y: Any, weights: Any, rows: int | None = None, beside: Any = None) -> tuple[Any, Any]:
    """Checked y and weights (or None), for `rows` rows. `beside` is the predictor as the user gave it."""
    check_aligned({"the predictors": beside, "y": y, "weights": weights})
    names, y = column_names(y), read_numbers("y", y)
    if y.ndim not in (1, 2) or 0 in y.shape[1:]:
        raise ValueError(f"y must have shape (rows,) or (rows, targets), but has shape {y.shape}.")
    if rows is not None and len(y) != rows:
        raise ValueError(f"y has {len(y)} rows but the predictors have {rows}; give one y for each row.")
    if len(y) == 0:
        raise ValueError("y has no rows; a fit needs at least one.")
    counted = None
    if weights is not None:
        weights = read_numbers("weights", weights)
        if weights.shape != y.shape[:1]:
            raise ValueError(f"weights must have shape {y.shape[:1]}, one a row, but has shape {weights.shape}.")
        if not is_concrete(weights):
            return y, weights
        check_finite("weights", weights)
        with immediately():
            least, counted = weights.min(), weights > 0
            if least < 0:
                raise ValueError(f"weights is negative ({least}) at row {weights.argmin()}; use 0 to drop a row.")
            if not counted.any():
                raise ValueError("weights are all zero, which leaves no rows; at least one must be positive.")
    check_finite("y", y, names, counted)
    return y, weights


def check_aligned(arguments: dict[str, Any]) -> None:
    """Rows are matched by position, so pandas objects must agree on what each position is."""
    indexed = [
        (name, value.index)
        for name, value in arguments.items()
        if hasattr(value, "index")
        and (nw.dependencies.is_pandas_like_dataframe(value) or nw.dependencies.is_pandas_like_series(value))
    ]
    for name, index in indexed[1:]:
        if len(index) == len(indexed[0][1]) and not index.equals(indexed[0][1]):
            raise ValueError(
                f"The index of {name} differs from that of {indexed[0][0]}. Align them, as in "
                f"{name}.loc[X.index], or pass {name}.to_numpy() to match rows by position."
            )


def by_name(new: Any, names: Names) -> Any:
    """A frame's columns in the order of `names`, if it is a frame and there are names."""
    if names is None or (frame := as_frame(new)) is None:
        return new
    if missing := [name for name in names if name not in frame.columns]:
        raise ValueError(f"The new data lacks the columns {missing}, which the fit uses.")
    return frame[:, [frame.columns.index(name) for name in names]].to_native()


def read_new_rows(new: Any, width: int, names: Names = None) -> Any:
    """Checked rows to predict at."""
    rows = read_numbers("new", by_name(new, names))
    if rows.ndim != 2 or rows.shape[1] != width:
        raise ValueError(f"new must have shape (rows, {width}), but has shape {rows.shape}.")
    check_finite("new", rows, names)
    return rows


def read_labels(name: str, labels: Any, length: int) -> tuple[np.ndarray, np.ndarray]:
    """The distinct labels in sorted order, and each item's position among them."""
    if not is_concrete(labels):
        raise TypeError(f"{name} sets array shapes, so it cannot be traced; close over it or make it static.")
    labels = np.asarray(labels)
    if labels.shape != (length,):
        raise ValueError(f"{name} must have shape ({length},), but has shape {labels.shape}.")
    try:
        levels, codes = np.unique(labels, return_inverse=True)
        if (levels != levels).any() or (levels.dtype == object and any(level is None for level in levels)):
            raise ValueError(f"{name} has a missing label; give every item one.")
    except TypeError as error:
        raise ValueError(f"{name} has missing labels, or mixes types; use one sortable type.") from error
    return levels, codes.astype(np.int32)


def check_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, but is {value!r}.")
    return bool(value)


def check_count(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a Python integer, but is {value!r}.")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, but is {value}.")
    return int(value)


def check_memory(job: str, count: float, dtype: Any, remedy: str) -> None:
    """Refuse a job that needs `count` numbers at once, if the device plainly cannot hold them."""
    needed = count * np.dtype(dtype).itemsize
    if needed < 2**28:
        return
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", psutil.virtual_memory().total)
    if needed > limit * jax.device_count():
        raise ValueError(
            f"{job} needs about {needed / 1e9:,.0f} GB of memory, and the device has {limit / 1e9:,.0f} GB. {remedy}"
        )


def float_type(*data: Any, weights: Any = None) -> np.dtype:
    """The promoted float type. NumPy integers count as float64; integer weights take the data's type."""
    arrays = [*data] if weights is None else [*data, weights]
    sizes = [a.dtype.itemsize for a in arrays if jnp.issubdtype(a.dtype, jnp.floating)]
    sizes += [8 for a in data if a.dtype.kind in "iu" and (isinstance(a, np.ndarray) or a.dtype.itemsize == 8)]
    return np.dtype(np.float32 if sizes and max(sizes) <= 4 else np.float64)


def own(array: Any, dtype: Any) -> Any:
    """The array on the device in this type, in memory that the caller cannot change afterwards."""
    if array is None:
        return None
    if not is_concrete(array):
        return array.astype(jax.dtypes.canonicalize_dtype(dtype))
    if isinstance(array, np.ndarray) and array.size < 2**15:
        return np.array(array, dtype)  # `jit` moves a small array faster than `device_put` does
    with immediately():
        if isinstance(array, jax.Array):
            return array.astype(dtype)
        copy = aligned(array.shape, dtype)
        copy[...] = array
        return jax.device_put(copy)
