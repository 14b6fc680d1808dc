"""Which λ and which orders a float type can hold. A float64 smoother may be narrowed later, so none is stored."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxloo._contract.model import RANGE_MARGIN
from jaxloo._core.precision import USE_FLOAT64, eps
from jaxloo._core.tree import namespace

# Rounding grows about threefold with each order. At these it reaches 1e-4 and 1e-7 of a residual.
_HIGHEST_ORDER = {"float32": 6, "float64": 16}

# Powers of the largest float.
_DRIFT = 0.75  # the most that a weight times the drift's variance over a gap may be
_RIGID = 0.97  # the same for a rigid link, which so stays far more precise than any row
_WIDEST = 0.2  # a wider gap would pass `_DRIFT` within the range of λ

_INTERPOLATING = 1e-2  # a row is interpolated once λ is below this share of w·gap^power
# In log λ for each order m: the penalty's eigenvalues run from about 4^m down to about (π/span)^2m.
_ROUGHEST_PER_ORDER = 1.0
_SMOOTHEST_PER_ORDER = 2.3  # log π²


def check_order(order: int, dtype: DTypeLike) -> None:
    name = np.dtype(dtype).name
    if order > _HIGHEST_ORDER[name]:
        remedy = f" Or: {USE_FLOAT64}" if order <= _HIGHEST_ORDER["float64"] else ""
        raise ValueError(f"order is {order}, which {name} cannot hold; use at most {_HIGHEST_ORDER[name]}.{remedy}")


class Scales(NamedTuple):
    """Logs of lengths in typical gaps, and of weights in mean weights. λ has the units of w·gap^power."""

    span: Array
    narrowest: Array
    widest: Array
    lightest: Array
    typical_weight: Array
    heaviest: Array

    @property
    def _log_largest(self) -> float:
        return math.log(jnp.finfo(self.span.dtype).max)

    @property
    def too_wide(self) -> Array:
        return self.widest > _WIDEST * self._log_largest

    def _least(self, power: int) -> Array:
        return self.heaviest + power * self.widest - _DRIFT * self._log_largest

    def log_most_rigid(self, log_lam: Array, power: int) -> Array:
        return _RIGID * self._log_largest + log_lam - power * self.widest

    def computable(self, log_lam: Array, power: int, may_tie: bool) -> tuple[Array, Array]:
        """The log λ to compute at, which is NaN if the floats cannot hold it, and whether it stands for λ = 0."""
        interpolating = self.lightest + power * self.narrowest + math.log(_INTERPOLATING)
        # Both float types agree on what counts as zero.
        zero = log_lam < interpolating + math.log(np.finfo(np.float64).eps)
        floor = interpolating + math.log(eps(log_lam))
        # Below the floor only rounding changes, unless there are ties, whose REML goes on rising.
        log_lam = jnp.where(zero if may_tie else log_lam < floor, floor, log_lam)
        return jnp.where((log_lam < self._least(power)) | self.too_wide, jnp.nan, log_lam), zero

    def search_range(self, order: int, count: Array) -> tuple[Array, Array]:
        xp, power = namespace((self, count)), 2 * order - 1
        low = xp.maximum(self.typical_weight - RANGE_MARGIN - _ROUGHEST_PER_ORDER * order, self._least(power) + 1)
        return low, xp.log(count) + power * self.span + RANGE_MARGIN - _SMOOTHEST_PER_ORDER * order
