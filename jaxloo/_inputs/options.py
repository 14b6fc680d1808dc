"""Flags and counts."""

import numbers

import numpy as np


def check_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, but is {value!r}.")
    return bool(value)


def check_count(name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a Python integer, but is {value!r}.")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, but is {value}.")
    return int(value)


def check_share(name: str, value: object) -> float:
    if not isinstance(value, numbers.Real) or not 0 < float(value) < 1:
        raise ValueError(f"{name} must be a number between 0 and 1, such as 0.95, but is {value!r}.")
    return float(value)
