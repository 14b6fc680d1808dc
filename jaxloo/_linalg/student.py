"""Student's t quantile, which JAX lacks."""

import numpy as np
import scipy.special
from jax import Array

from jaxloo._core.tree import namespace

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(48)
_REACH = 9.0  # beyond which a normal tail is rounding
_NEWTON_STEPS = 5


def two_sided_quantile(level: float, df: Array) -> Array:
    """The t such that P(|T| ≤ t) = `level`. It is differentiable in `df`.

    In u = √(df·log(1 + t²/df)) the density is nearly normal, so quadrature gives its tail, and Newton's method starts
    from the normal quantile.
    """
    xp, df = namespace(df), df[..., None]
    nodes, weights = (
        (a * _REACH / 2).astype(df.dtype).reshape((1,) * (df.ndim - 1) + (-1,)) for a in (_NODES + 1, _WEIGHTS)
    )

    def density(u: Array) -> Array:
        return xp.exp(-u * u / 2) * u / xp.sqrt(-xp.expm1(-u * u / df))

    def tail(u: Array) -> Array:
        return (density(u + nodes) * weights).sum(axis=-1, keepdims=True)

    u = xp.full_like(df, -scipy.special.ndtri((1 - level) / 2))
    wanted = (1 - level) * tail(xp.zeros_like(u))
    for _ in range(_NEWTON_STEPS):
        u += xp.log(tail(u) / wanted) * tail(u) / density(u)
    return xp.sqrt(df * xp.expm1(u * u / df))[..., 0]
