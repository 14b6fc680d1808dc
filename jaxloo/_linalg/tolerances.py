"""How much rounding is allowed: the tolerances that several modules share."""

from jaxloo._core.precision import eps
from jaxloo._core.types import Numbers

RANK_ULPS = 16  # a singular value within this many roundings of zero is zero: each step of a factorisation adds a few
FLOAT32_CONDITION_LIMIT = 1e4  # float32 keeps about three digits at this condition number
SMALL_COMPLEMENT = 0.02  # below this, 1 − h is not found by subtraction, which would amplify rounding over fiftyfold


def tolerance(array: Numbers) -> float:
    """The relative error that a fast route may have, a third of the digits: 4e-11 in float64, 2e-5 in float32."""
    return eps(array) ** (2 / 3)


def negligible(array: Numbers) -> float:
    """A relative sum of squares below this is rounding: 3e-20 in float64, 2e-9 in float32.

    It is a little above the square of `tolerance`, which is what a fast route may leave of an exact zero.
    """
    return eps(array) ** 1.25
