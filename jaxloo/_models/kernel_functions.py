"""Kernel functions, with a length scale for each input."""

import functools
from collections.abc import Callable
from typing import TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.spatial.distance import cdist

from jaxloo import _inputs as inputs
from jaxloo._core.compiled import jit
from jaxloo._core.precision import answer, is_untransformed, narrowed
from jaxloo._core.rows import map_rows
from jaxloo._core.small import NUMPY_NUMBERS, as_small
from jaxloo._core.tree import is_concrete, namespace
from jaxloo._core.types import ArrayLike
from jaxloo._inputs.axis import nearest_zero

_FARTHEST = 1e3  # in length scales: a kernel is zero here, and its polynomial has not yet overflowed
_MOST_FUSED = 16  # inputs; a longer sum that is written out would be slow to compile

Profile: TypeAlias = Callable[[Array], Array]  # the kernel as a function of d²


def rbf(X: ArrayLike, other: ArrayLike = None, *, length_scale: ArrayLike = 1.0) -> Array:
    """The kernel exp(−d²/2), where d is the distance between rows after dividing by `length_scale`.

    Args:
        X: (n, inputs), or (n,) for one input.
        other: the rows for the kernel's columns, such as the training rows. The default is X.
        length_scale: one positive number, or one for each input.

    Returns:
        The kernel, (n, rows of `other`).

    References:
        Rasmussen and Williams (2006), "Gaussian Processes for Machine Learning".

    >>> import jaxloo as jl
    >>> round(float(jl.rbf([0], [2], length_scale=2).item()), 4)
    0.6065
    """
    return _kernel(_gaussian, X, other, length_scale)


def matern(X: ArrayLike, other: ArrayLike = None, *, length_scale: ArrayLike = 1.0, nu: float = 2.5) -> Array:
    """The Matérn kernel: exp(−r) times 1, 1 + r or 1 + r + r²/3, where r = √(2ν)·d and d is as for `rbf`.

    Args:
        X, other, length_scale: as for `rbf`.
        nu: the smoothness ν, which is 0.5, 1.5 or 2.5.

    Returns:
        The kernel, (n, rows of `other`).

    References:
        Rasmussen and Williams (2006), "Gaussian Processes for Machine Learning".

    >>> import jaxloo as jl
    >>> round(float(jl.matern([0], [1], nu=0.5).item()), 4)
    0.3679
    """
    if nu not in _MATERN:
        raise ValueError(f"nu must be 0.5, 1.5 or 2.5, but is {nu!r}; the limit of large nu is rbf.")
    return _kernel(_MATERN[nu], X, other, length_scale)


def _gaussian(squared: Array) -> Array:
    return namespace(squared).exp(-squared / 2)


def _of_distance(nu: float, polynomial: Callable[[Array], Array | float]) -> Profile:
    def profile(squared: Array) -> Array:
        xp = namespace(squared)
        # The square root has no derivative at zero, where the squared distance's own is zero.
        r = xp.sqrt(2 * nu * xp.where(squared == 0, 1, xp.minimum(squared, _FARTHEST**2)))
        return xp.where(squared == 0, 1, polynomial(r) * xp.exp(-r))

    return profile


_MATERN = {
    0.5: _of_distance(0.5, lambda r: 1),
    1.5: _of_distance(1.5, lambda r: 1 + r),
    2.5: _of_distance(2.5, lambda r: 1 + r + r * r / 3),
}


def _kernel(profile: Profile, X: ArrayLike, other: ArrayLike, length_scale: ArrayLike) -> Array:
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
    if is_untransformed() and len(rows) * len(columns) < NUMPY_NUMBERS and (small := as_small((rows, columns, scale))):
        return answer(dtype, lambda: _on_host(profile, *small).astype(dtype, copy=False))  # type: ignore[arg-type]
    rows, columns = (a.astype(dtype) if isinstance(a, np.ndarray) else a for a in (rows, columns))
    if isinstance(rows, np.ndarray) and isinstance(columns, np.ndarray) and len(columns):
        # Shifting first keeps the differences exact if JAX goes on to narrow them.
        origin = nearest_zero(columns)
        rows, columns = rows - origin, columns - origin
    return answer(dtype, lambda: _compiled(profile, rows, columns, scale, dtype))  # type: ignore[arg-type]


# Both take differences, which unlike ‖a‖² + ‖b‖² − 2a·b keep close rows' distances accurate.


@np.errstate(all="ignore")
def _on_host(profile: Profile, rows: Array, columns: Array, scale: Array) -> Array:
    # Scaling by powers of two is exact, and leaves weights whose squares neither overflow nor underflow.
    mantissa, exponent = np.frexp(np.broadcast_to(scale, rows.shape[1:]).astype(np.float64))
    scaled = (np.ldexp(a.astype(np.float64), -exponent) for a in (rows, columns))
    return profile(cdist(*scaled, "sqeuclidean", w=mantissa**-2))


@jit("profile", "dtype")
def _compiled(profile: Profile, rows: Array, columns: Array, scale: Array, dtype: np.dtype) -> Array:
    dtype = narrowed(np.zeros((), dtype)).dtype
    rows, columns, scale = (a.astype(dtype) for a in (rows, columns, scale))

    def block(rows: Array) -> Array:
        squared = ((rows.T[:, :, None] - columns.T[:, None]) * (1 / scale.reshape(-1, 1, 1))) ** 2
        # XLA fuses a short sum that is written out, but not a reduction.
        return profile(functools.reduce(jnp.add, squared) if len(squared) <= _MOST_FUSED else jnp.sum(squared, axis=0))

    return map_rows(block, rows, width=columns.size)
