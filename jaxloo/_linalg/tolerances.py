"""How much rounding is allowed: the tolerances that several modules share."""

from jaxloo._core.precision import eps
from jaxloo._core.types import Numbers

TOLERANCE_DIGITS = 2 / 3  # the share of the digits that a fast route must keep
_NOISE_DIGITS = 0.625  # a little fewer, so that what a fast route leaves of an exact zero counts as rounding
RANK_ULPS = 16  # a singular value within this many roundings of zero is zero: each step of a factorisation adds a few
FLOAT32_CONDITION_LIMIT = 1e4  # float32 keeps about three digits at this condition number
SMALL_COMPLEMENT = 0.02  # below this, 1 − h is not found by subtraction, which would amplify rounding over fiftyfold


def tolerance(array: Numbers) -> float:
    """The relative error that a fast route may have: 4e-11 in float64, 2e-5 in float32."""
    return eps(array) ** TOLERANCE_DIGITS


def negligible(array: Numbers) -> float:
    """A relative sum of squares below this is rounding: 3e-20 in float64, 2e-9 in float32."""
    return eps(array) ** (2 * _NOISE_DIGITS)
