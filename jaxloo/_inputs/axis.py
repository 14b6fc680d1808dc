"""One variable that may be far from zero, or a date."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxloo._core.precision import narrowed
from jaxloo._core.tree import Tree, is_concrete, static
from jaxloo._core.types import ArrayLike, Numbers
from jaxloo._inputs.arrays import check_not_categorical, numbers_of, read_cells, read_numbers
from jaxloo._inputs.frames import as_frame
from jaxloo._inputs.missing import check_finite, fill_incomplete
from jaxloo._inputs.times import to_objects

_ZONED, _NAIVE = "dates with a time zone", "dates with no time zone"
_LARGEST_INTEGER_ORIGIN = 2**62  # it then fits in an int64, as does its distance from any value no larger
_LEAST_RELATIVE_SPAN = 1e-5  # a span below this share of the values' size is only about a hundred float32 steps
_MICROSECONDS = 1e6  # in a second


class Axis(Tree):
    """Measures values from an origin, in float64 where they are concrete. Times count in seconds."""

    origin: Numbers
    coarse: Numbers  # whether float32 is too coarse for values of this size and spread
    kind: str = static(default="numbers")  # or "durations", or one of the two kinds of dates

    def measure(self, name: str, values: ArrayLike) -> Numbers:
        kind, whole, fraction = _split(name, values)
        check_finite(name, whole)
        if kind != self.kind:
            raise TypeError(f"{name} holds {kind}, but the fit was made on {self.kind}; use the same.")
        return self.distance(whole) + fraction

    def distance(self, values: Numbers) -> Numbers:
        if not is_concrete((values, self)):
            dtype = jax.dtypes.canonicalize_dtype(values.dtype if jnp.issubdtype(values.dtype, jnp.floating) else float)
            distance = values.astype(dtype) - narrowed(self.origin).astype(dtype)[None]
            return jnp.where(self.coarse[None] & (dtype == jnp.float32), jnp.nan, distance)
        values, origin = np.asarray(values), np.asarray(self.origin, np.float64)
        if values.dtype.kind == "i" and np.all((origin % 1 == 0) & (np.abs(origin) < _LARGEST_INTEGER_ORIGIN)):
            return (values.astype(np.int64) - origin.astype(np.int64)).astype(np.float64)
        return values.astype(np.float64) - origin

    def values_at(self, distances: np.ndarray) -> np.ndarray:
        values = distances + np.float64(self.origin)
        if self.kind == "numbers":
            return values
        times = np.round(_MICROSECONDS * values).astype("m8[us]" if self.kind == "durations" else "M8[us]")
        return to_objects(times, zoned=True) if self.kind == _ZONED else times


def nearest_zero(values: np.ndarray) -> np.ndarray:
    """Each column's value of least size. Unlike a far row, it is an origin that costs no value its digits."""
    return np.take_along_axis(values, np.argmin(np.abs(values), axis=0, keepdims=True), axis=0)[0, ...]


def axis_for(values: Numbers, kind: str = "numbers", weights: Numbers | None = None) -> Axis:
    """An axis for values (rows,), or one for each column of values (rows, inputs)."""
    if not is_concrete(values) or not len(values):
        return Axis(origin=np.zeros(values.shape[1:], np.float32), coarse=np.zeros(values.shape[1:], bool), kind=kind)
    narrow, values = values.dtype == np.float32, np.asarray(values, np.float64)
    values = values if weights is None or not is_concrete(weights) else values[np.asarray(weights) > 0]
    origin, span = nearest_zero(values), np.ptp(values, axis=0)
    coarse = (span < _LEAST_RELATIVE_SPAN * np.abs(origin)) & (span > 0) & (not narrow)
    return Axis(origin=origin[()], coarse=coarse, kind=kind)


class Covariate(NamedTuple):
    axis: Axis
    distances: Numbers  # along the axis
    given: Numbers  # the values in the type that they came in
    incomplete: Numbers | None  # as from `fill_incomplete`


def read_covariate(name: str, values: ArrayLike, weights: Numbers | None, refuse_sentinels: bool = True) -> Covariate:
    """One variable to fit on, beside checked weights of its length, or None."""
    kind, whole, fraction = _split(name, values)
    whole, incomplete = fill_incomplete(name, whole, weights, refuse_sentinels=refuse_sentinels)
    if incomplete is not None and isinstance(fraction, np.ndarray):
        fraction = np.where(incomplete, fraction[incomplete.argmin()], fraction)
    axis = axis_for(whole, kind, weights)
    return Covariate(axis, axis.distance(whole) + fraction, whole, incomplete)


class _Split(NamedTuple):
    """Times are held as whole seconds and their fractions, so that nanoseconds survive. Numbers are left whole."""

    kind: str
    whole: Numbers
    fraction: np.ndarray | float = 0.0


def _split(name: str, values: ArrayLike) -> _Split:
    if (frame := as_frame(values)) is not None:
        values = frame[:, 0].to_native() if frame.shape[1] == 1 else read_numbers(name, values)
    check_not_categorical(name, values)
    cells = read_cells(name, values)
    shape = cells.values.shape
    if len(shape) == 0 or shape[1:] not in [(), (1,)]:
        raise ValueError(f"{name} must have shape (rows,), but has shape {shape}.")
    if cells.values.dtype.kind not in "mM":
        numbers = numbers_of(name, cells)
        return _Split("numbers", numbers[:, 0] if numbers.ndim == 2 else numbers)
    times, missing = np.ravel(cells.values), cells.missing.ravel()
    seconds = times.astype(f"{times.dtype.kind}8[s]")
    fine = np.datetime_data(times.dtype)[0] in ("ms", "us", "ns", "ps")
    fraction = (times - seconds) / np.timedelta64(1, "s") if fine else 0.0
    kind = "durations" if times.dtype.kind == "m" else _ZONED if cells.zoned else _NAIVE
    return _Split(kind, np.where(missing, np.nan, seconds.astype(np.int64)), fraction)
