"""Names for the kinds of value that have no narrower type."""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import numpy as np
from jax import Array

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

Numbers: TypeAlias = Array | np.ndarray
PyTree: TypeAlias = Any  # nested containers and `Tree`s, with arrays for leaves
ArrayLike: TypeAlias = Any  # data as a user holds it: a number, list, array, series or frame, of any library
