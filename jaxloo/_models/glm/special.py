"""Special functions that keep their digits where a likelihood's terms cancel."""

import math

import jax.scipy.special
import numpy as np
import scipy.special
from jax import Array

from jaxloo._core.tree import is_numpy, namespace

_SERIES_FROM = 20.0  # where the series below is good to 1e-15
_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680)  # of x⁻¹, x⁻³, x⁻⁵ and x⁻⁷


def logistic_pair(eta: Array) -> tuple[Array, Array]:
    """σ(η) and 1 − σ(η), each accurate where it is tiny, and so are their derivatives."""
    xp, positive = namespace(eta), eta > 0
    small = xp.exp(xp.where(positive, -eta, eta))
    large = 1 / (1 + small)
    return xp.where(positive, large, small * large), xp.where(positive, small * large, large)


def softplus(eta: Array) -> Array:
    xp, positive = namespace(eta), eta > 0
    return xp.where(positive, eta, 0) + xp.log1p(xp.exp(xp.where(positive, -eta, eta)))


def log_or_zero(y: Array) -> Array:
    xp = namespace(y)
    return xp.log(xp.where(y > 0, y, 1))


def stirling_remainder(x: Array) -> Array:
    """log Γ(x) − (x − ½)·log x + x − ½·log 2π."""
    xp, special = namespace(x), scipy.special if is_numpy(x) else jax.scipy.special
    low, high = xp.where(x < _SERIES_FROM, x, 1), xp.where(x < _SERIES_FROM, np.inf, x)
    exact = special.gammaln(low) - (low - 0.5) * xp.log(low) + low - math.log(2 * math.pi) / 2
    return xp.where(x < _SERIES_FROM, exact, sum(a * (1 / high) ** (2 * i + 1) for i, a in enumerate(_STIRLING)))
