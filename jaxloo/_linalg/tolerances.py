"""How much rounding is allowed, as powers of the float type's eps."""

from typing import Any

from jax import Array

from jaxloo._core.precision import eps


def tolerance(array: Any) -> float:
    """The relative error that a fast route may have: 4e-11 in float64, 2e-5 in float32."""
    return eps(array) ** (2 / 3)


def negligible(array: Array) -> float:
    """A relative sum of squares below this is rounding: 3e-20 in float64, 2e-9 in float32."""
    return eps(array) ** 1.25
