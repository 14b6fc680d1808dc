"""How a regression and a kernel model predict."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxloo import _inputs as inputs
from jaxloo._contract.predictor import WithCoefficients, variances_at
from jaxloo._core.precision import eps
from jaxloo._core.tree import fetched, is_concrete, namespace, static
from jaxloo._core.types import ArrayLike, Numbers, PyTree, T
from jaxloo._inputs import Names, read_new_rows
from jaxloo._models.dense.hat import Parameters
from jaxloo._models.dense.orthonormal import Centre

_MOST_NARROWING = 0.01  # of y's spread: how far the rounding of narrowed columns may move a prediction


class LinearPredictor(WithCoefficients):
    centre: Centre
    column_names: Names = static()
    made_in_float64: bool = static()

    uses_namespace: ClassVar[bool] = True

    def read(self, new: ArrayLike) -> Numbers:
        return read_new_rows(new, self.centre.origin.shape[-1], self.column_names)

    def uncentring(self) -> Array:
        centre = fetched(self.centre)
        return centre.origin + centre.offset

    def predict(self, parameters: Parameters, new: Array) -> Array:
        coef, origin = parameters["coef"], self.centre.origin
        value = self.centre(new.astype(origin.dtype)) @ coef + parameters["level"][None]
        if self.made_in_float64 and origin.dtype == jnp.float32:
            # The caller's transformation has narrowed the columns, which may have flattened one.
            flattened = eps(origin) * abs(origin) @ abs(coef) > _MOST_NARROWING * parameters["spread"]
            return namespace(value).where(flattened[None], jnp.nan, value)
        return value


def linear_parameters(coef: Array, level: Array, spread: Array, centre: Centre) -> Parameters:
    """What a `LinearPredictor` needs. `level` is the fit at the centre, and `spread` is y's."""
    return {"coef": coef, "level": level, "intercept": level - (centre.origin + centre.offset) @ coef, "spread": spread}


class Cross(NamedTuple):
    """New rows, as a kernel's standard errors need them."""

    kernel: Array  # between them and the old rows
    diagonal: Array | None  # between each and itself


class KernelPredictor(WithCoefficients):
    shape: tuple[int, ...] = static()  # of one row of the cross-kernel: (n,) or (k, n)

    uses_namespace: ClassVar[bool] = True

    def read(self, new: ArrayLike) -> Numbers:
        cross = inputs.read_numbers("new", new)
        if cross.ndim != len(self.shape) + 1 or (*cross.shape[:-2], cross.shape[-1]) != self.shape:
            wanted = ", ".join(map(str, (*self.shape[:-1], "rows", self.shape[-1])))
            raise ValueError(
                f"new must be the kernel between new and old rows, of shape ({wanted}), but has {cross.shape}."
            )
        inputs.check_finite("new", cross)
        return cross

    def variances(self, evaluate: Callable[..., PyTree], new: ArrayLike, diagonal: ArrayLike = None) -> Array:  # type: ignore[override]
        cross = self.read(new)
        if diagonal is not None:
            diagonal = inputs.read_numbers("diagonal", diagonal)
            if diagonal.shape not in [(), cross.shape[:-1]]:
                raise ValueError(
                    f"diagonal must be the kernel between each new row and itself, of shape {cross.shape[:-1]}, "
                    f"but has shape {diagonal.shape}."
                )
            inputs.check_finite("diagonal", diagonal)
            if is_concrete(diagonal) and (np.asarray(diagonal) < 0).any():
                raise ValueError("diagonal is negative, which no kernel between a row and itself is.")
        return evaluate(variances_at, Cross(cross, diagonal))  # type: ignore[arg-type]

    def for_predicting(self, options: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in options.items() if name != "diagonal"}

    def map_new(self, function: Callable[[Array], T], new: Array, rows: int) -> T:
        return super().map_new(lambda block: function(block.swapaxes(0, -2)), new.swapaxes(0, -2), rows)

    def predict(self, parameters: Parameters, new: Array) -> Array:
        terms = new.astype(parameters["coef"].dtype) @ parameters["coef"]
        return (terms if terms.ndim == 2 else terms.sum(axis=0)) + parameters["intercept"][None]
