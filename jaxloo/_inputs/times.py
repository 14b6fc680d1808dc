"""Dates and durations that are held as Python objects."""

import datetime

import numpy as np

from jaxloo._core.types import ArrayLike

DATES = (datetime.date, np.datetime64)
DURATIONS = (datetime.timedelta, np.timedelta64)


def from_objects(name: str, items: np.ndarray) -> tuple[np.ndarray, bool]:
    """Dates, or durations, as NumPy's, and whether they have time zones. If so they are in UTC."""
    zoned = {getattr(item, "tzinfo", None) is not None for item in items}
    if len(zoned) > 1:
        raise TypeError(f"{name} mixes dates that have a time zone with dates that have none; use one kind.")
    return np.array([_from_object(item) for item in items]), zoned.pop()


def _from_object(item: ArrayLike) -> np.datetime64 | np.timedelta64:
    if hasattr(item, "to_numpy"):  # pandas' own types, whose nanoseconds NumPy would drop
        return item.to_numpy()
    if getattr(item, "tzinfo", None) is not None:
        return np.datetime64(item.replace(tzinfo=None)) - np.timedelta64(item.utcoffset())
    return np.datetime64(item) if isinstance(item, DATES) else np.timedelta64(item)


def to_objects(times: np.ndarray, zoned: bool) -> np.ndarray:
    """Objects that are equal for equal times, whatever unit those were held in."""

    def one(time: np.datetime64 | np.timedelta64) -> object:
        if (coarse := time.astype(f"{times.dtype.kind}8[us]")) != time:
            return time  # Python's types have no nanoseconds
        item = coarse.item()
        if not isinstance(item, datetime.datetime):
            return item
        return item.replace(tzinfo=datetime.UTC) if zoned else item if item.time() != datetime.time() else item.date()

    return np.fromiter(map(one, times), object, len(times))
