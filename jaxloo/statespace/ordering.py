"""Putting x in order, on the device that holds it."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from .. import inputs
from ..axis import Axis, axis_for, read_axis
from ..platforms import on_one_cpu
from ..precision import jit, prepare
from ..tree import is_concrete

Numbers = Array | np.ndarray


class Ordered(NamedTuple):
    sorting: Numbers  # the rows in order of x
    knots: Numbers  # their distances along the axis
    gaps: Numbers  # each one's from the one before


def read_in_order(x: Any) -> tuple[Numbers, Axis, Ordered]:
    """x in the type that it came in, its axis, and its order.

    The origin is never far larger than another value, which would lose its digits when measured from there.
    """
    if (
        isinstance(x, Array)
        and is_concrete(x)
        and not on_one_cpu(x)
        and x.ndim
        and x.size
        and x.shape[1:] in [(), (1,)]
    ):
        inputs.check_finite("x", inputs.read_numbers("x", x))
        landmarks, ordered = prepare(_from_least, x)
        return x.reshape(-1), axis_for(np.asarray(landmarks)), ordered
    axis, distances, given = read_axis("x", x)
    if not is_concrete(distances):
        return given, axis, _ordered(distances)
    sizes = np.abs(np.asarray(given, np.float64))
    if len(sizes) and sizes[0] > 2 * sizes.min():
        axis = axis.replace(origin=np.float64(np.asarray(given)[sizes.argmin()]))
        distances = axis.measure("x", x)
    return given, axis, _ordered(distances)


def _ordered(distances: Numbers) -> Ordered:
    # On a CPU, NumPy's sort is far quicker than XLA's.
    xp: Any = np if isinstance(distances, np.ndarray) else jnp
    sorting = xp.argsort(distances).astype(np.int32)
    knots = distances[sorting]
    return Ordered(sorting, knots, xp.diff(knots, prepend=knots[:1]))


@jit()
def _from_least(x: Array) -> tuple[Array, Ordered]:
    """Measured from the value nearest zero. Also that value and the extremes, which are all that an axis needs."""
    x = x.reshape(-1)
    wide = x.astype(jnp.float64 if jnp.issubdtype(x.dtype, jnp.floating) else jnp.int64)
    origin = jnp.argmin(jnp.abs(wide))
    ordered = _ordered((wide - wide[origin].astype(jnp.float64).astype(wide.dtype)).astype(jnp.float64))
    return x[jnp.stack([origin, ordered.sorting[0], ordered.sorting[-1]])], ordered
