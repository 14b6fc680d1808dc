"""Putting x in order, on the device that holds it."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxloo import _inputs as inputs
from jaxloo._core.compiled import jit, prepare
from jaxloo._core.platforms import on_one_cpu
from jaxloo._core.tree import is_concrete, namespace
from jaxloo._core.types import ArrayLike, Numbers
from jaxloo._inputs.axis import Axis, axis_for, read_covariate


class Ordered(NamedTuple):
    sorting: Numbers  # the rows in order of x
    knots: Numbers  # their distances along the axis
    gaps: Numbers  # each one's from the one before


class Abscissae(NamedTuple):
    values: Numbers  # x in the type that it came in
    axis: Axis
    ordered: Ordered
    incomplete: Numbers | None  # the rows of weight zero in which it is missing


def read_in_order(x: ArrayLike, weights: Numbers | None) -> Abscissae:
    if isinstance(x, Array) and is_concrete(x) and not on_one_cpu(x) and x.ndim and x.shape[1:] in [(), (1,)]:
        x, incomplete = inputs.fill_incomplete("x", inputs.read_numbers("x", x), weights, refuse_sentinels=False)
        landmarks, ordered = prepare(_from_least, x)
        return Abscissae(x.reshape(-1), axis_for(np.asarray(landmarks)), ordered, incomplete)
    axis, distances, given, incomplete = read_covariate("x", x, weights, refuse_sentinels=False)
    return Abscissae(given, axis, _ordered(distances), incomplete)


def _ordered(distances: Numbers) -> Ordered:
    # On a CPU, NumPy's sort is far quicker than XLA's.
    xp = namespace(distances)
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
    return x[jnp.stack([origin.astype(jnp.int32), ordered.sorting[0], ordered.sorting[-1]])], ordered
