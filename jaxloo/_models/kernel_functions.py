"""Kernel functions, with a length scale for each input."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxloo import _inputs as inputs
from jaxloo._core.compiled import jit
from jaxloo._core.precision import answer, narrowed
from jaxloo._core.rows import map_rows
from jaxloo._core.tree import is_concrete
from jaxloo._inputs.axis import nearest_zero

_FARTHEST = 1e3  # in length scales: a kernel is zero here, and its polynomial has not yet overflowed


def rbf(X: Any, other: Any = None, *, length_scale: Any = 1.0) -> Array:
    """The kernel exp(−d²/2), where d is the distance between rows after dividing by `length_scale`.

    Args:
        X: (n, inputs), or (n,) for one input.
        other: the rows for the kernel's columns, such as the training rows. The default is X.
        length_scale: one positive number, or one for each input.
    """
    return _kernel(_gaussian, X, other, length_scale)


def matern(X: Any, other: Any = None, *, length_scale: Any = 1.0, nu: float = 2.5) -> Array:
    """The Matérn kernel of smoothness `nu`, which is 0.5, 1.5 or 2.5. Other arguments are as for `rbf`."""
    if nu not in _MATERN:
        raise ValueError(f"nu must be 0.5, 1.5 or 2.5, but is {nu!r}; the limit of large nu is rbf.")
    return _kernel(_MATERN[nu], X, other, length_scale)


def _gaussian(squared: Array) -> Array:
    return jnp.exp(-squared / 2)


def _of_distance(nu: float, polynomial: Callable[[Array], Any]) -> Callable[[Array], Array]:
    def profile(squared: Array) -> Array:
        # The square root has no derivative at zero, where the squared distance's own is zero.
        d = jnp.sqrt(2 * nu * jnp.where(squared == 0, 1, jnp.minimum(squared, _FARTHEST**2)))
        return jnp.where(squared == 0, 1, polynomial(d) * jnp.exp(-d))

    return profile


_MATERN = {
    0.5: _of_distance(0.5, lambda d: 1),
    1.5: _of_distance(1.5, lambda d: 1 + d),
    2.5: _of_distance(2.5, lambda d: 1 + d + d * d / 3),
}


def _kernel(profile: Callable[[Array], Array], X: Any, other: Any, length_scale: Any) -> Array:
    rows = inputs.read_points("X", X)
    names = inputs.column_names(X)
    columns = rows if other is None else inputs.read_points("other", other, rows.shape[1], names)
    inputs.check_finite("X", rows, names)
    if other is not None:
        inputs.check_finite("other", columns, names)
    scale = inputs.read_numbers("length_scale", length_scale)
    if scale.shape not in [(), (1,), rows.shape[1:]] or (is_concrete(scale) and not np.all(np.asarray(scale) > 0)):
        raise ValueError(f"length_scale must be one positive number or {rows.shape[1]} of them, but is {length_scale}.")
    dtype = inputs.float_type(rows, columns)
    if is_concrete((rows, columns)):
        inputs.check_memory("This kernel", len(rows) * len(columns), dtype, "Use additive, or ridge on features.", rows)
    rows, columns = (a.astype(dtype) if isinstance(a, np.ndarray) else a for a in (rows, columns))
    if isinstance(rows, np.ndarray) and isinstance(columns, np.ndarray) and len(columns):
        # Shifting first keeps the differences exact if JAX goes on to narrow them.
        origin = nearest_zero(columns)
        rows, columns = rows - origin, columns - origin
    return answer(dtype, lambda: _evaluate(profile, rows, columns, scale, dtype))


@jit("profile", "dtype")
def _evaluate(profile: Callable[[Array], Array], rows: Array, columns: Array, scale: Array, dtype: Any) -> Array:
    dtype = narrowed(np.zeros((), dtype)).dtype
    rows, columns, scale = (a.astype(dtype) for a in (rows, columns, scale))

    def block(rows: Array) -> Array:
        # Differences, unlike ‖a‖² + ‖b‖² − 2a·b, keep close rows' distances accurate.
        squared = ((rows.T[:, :, None] - columns.T[:, None]) * (1 / scale.reshape(-1, 1, 1))) ** 2
        # XLA fuses a short sum that is written out, but not a reduction.
        return profile(sum(squared) if len(squared) <= 16 else jnp.sum(squared, axis=0))  # type: ignore[arg-type]

    return map_rows(block, rows, width=columns.size)
