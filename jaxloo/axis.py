"""One variable that may be far from zero, or a date."""

from typing import Any

import jax.numpy as jnp
import narwhals.stable.v2 as nw
import numpy as np

from .inputs import check_finite, read_numbers
from .precision import narrowed
from .tree import Tree, is_concrete, static


class Axis(Tree):
    """Measures values from an origin, in float64 where they are concrete. Times count in seconds."""

    origin: Any
    coarse: Any  # whether float32 is too coarse for values of this size and spread
    kind: str = static(default="numbers")  # or "dates" or "durations"

    def measure(self, name: str, values: Any) -> Any:
        kind, whole, fraction = _split(name, values)
        if kind != self.kind:
            raise TypeError(f"{name} holds {kind}, but the fit was made on {self.kind}; use the same.")
        return self.distance(whole) + fraction

    def distance(self, values: Any) -> Any:
        if not is_concrete((values, self)):
            distance = values - narrowed(self.origin).astype(jnp.result_type(values, 1.0))
            return jnp.where(self.coarse & (distance.dtype == jnp.float32), jnp.nan, distance)
        values, origin = np.asarray(values), np.asarray(self.origin, np.float64)
        if values.dtype.kind == "i" and np.all((origin % 1 == 0) & (np.abs(origin) < 2**62)):
            return (values.astype(np.int64) - origin.astype(np.int64)).astype(np.float64)
        return values.astype(np.float64) - origin

    def values_at(self, distances: np.ndarray) -> np.ndarray:
        values = distances + np.float64(self.origin)
        if self.kind == "numbers":
            return values
        return np.round(1e6 * values).astype("M8[us]" if self.kind == "dates" else "m8[us]")


def axis_for(values: Any, kind: str = "numbers") -> Axis:
    """An axis for values (rows,), or one for each column of values (rows, inputs)."""
    if not is_concrete(values) or not len(values):
        return Axis(origin=np.zeros(values.shape[1:], np.float32), coarse=np.zeros(values.shape[1:], bool), kind=kind)
    narrow, values = values.dtype == np.float32, np.asarray(values, np.float64)
    coarse = (np.ptp(values, axis=0) < 1e-5 * np.abs(values[0])) & (np.ptp(values, axis=0) > 0) & (not narrow)
    return Axis(origin=values[0].copy(), coarse=coarse, kind=kind)


def read_axis(name: str, values: Any) -> tuple[Axis, Any, Any]:
    """The axis, the values measured along it, and the values in the type that they came in."""
    kind, whole, fraction = _split(name, values)
    axis = axis_for(whole, kind)
    return axis, axis.distance(whole) + fraction, whole


def _split(name: str, values: Any) -> tuple[str, Any, Any]:
    """Times become whole seconds and their fractions, so that nanoseconds survive."""
    series = nw.from_native(values, series_only=True, pass_through=True)
    if isinstance(series, nw.Series) and series.dtype.is_temporal():
        zoned = getattr(series.dtype, "time_zone", None)
        values = (series.dt.convert_time_zone("UTC").dt.replace_time_zone(None) if zoned else series).to_numpy()
    elif (
        is_concrete(values)
        and np.ndim(values) == 1
        and len(values)
        and hasattr(first := next(iter(values)), "timetuple")
    ):
        values = np.array(
            [np.datetime64(int(v.timestamp() * 1e6), "us") if getattr(first, "tzinfo", None) else v for v in values],
            "M8[us]",
        )
    elif hasattr(values, "dtype") and getattr(values.dtype, "kind", "") in "mM" and is_concrete(values):
        values = np.asarray(values)

    kind, fraction = "numbers", 0.0
    if isinstance(values, np.ndarray) and values.dtype.kind in "mM":
        check_finite(name, np.where(np.isnat(values), np.nan, 0))
        kind, seconds = "dates" if values.dtype.kind == "M" else "durations", values.astype(f"{values.dtype.kind}8[s]")
        fine = np.datetime_data(values.dtype)[0] in ("ms", "us", "ns")
        values, fraction = seconds.astype(np.int64), (values - seconds) / np.timedelta64(1, "s") if fine else 0.0
    numbers = read_numbers(name, values)
    numbers = numbers[:, 0] if numbers.shape[1:] == (1,) else numbers
    if numbers.ndim != 1:
        raise ValueError(f"{name} must have shape (rows,), but has shape {numbers.shape}.")
    check_finite(name, numbers)
    return kind, numbers, np.ravel(fraction) if np.ndim(fraction) else fraction
