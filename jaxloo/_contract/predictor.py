"""The part of a fitted model that predicts."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import numpy as np
from jax import Array

from jaxloo._core.compiled import jit
from jaxloo._core.precision import is_untransformed, narrowed
from jaxloo._core.rows import map_blocks
from jaxloo._core.small import as_small, padded_to, rounded_up
from jaxloo._core.tree import Tree, static
from jaxloo._core.types import ArrayLike, Numbers, PyTree, T
from jaxloo._inputs.frames import Names


class Predictor(Tree):
    """The part of a fitted model that depends on neither y nor λ."""

    uses_namespace: ClassVar[bool] = False  # whether `predict` can run in NumPy too
    has_errors: ClassVar[bool] = True  # whether its fit should keep the model, for standard errors

    @abstractmethod
    def read(self, new: ArrayLike) -> PyTree:
        """Check what the user wants predictions at, and turn it into NumPy or JAX arrays."""

    @abstractmethod
    def predict(self, parameters: PyTree, new: PyTree) -> Array:
        """(rows, targets), from `Solution.parameters` and the result of `read`."""

    def run(self, parameters: PyTree, new: PyTree, one_target: bool) -> Array:
        """`predict`, shaped as the user's y was: in NumPy if it can be, else compiled."""
        if self.uses_namespace and (small := as_small((self, parameters, new))) is not None:
            return _predict(*small, one_target=one_target)
        return _compiled_predict(self, parameters, new, one_target)

    def variances(self, evaluate: Callable[..., PyTree], new: ArrayLike, **options: Any) -> Array:
        """`Solution.prediction_variances` at the user's rows. `evaluate(function, options)` reaches the solution."""
        return evaluate(variances_at, self.read(new, **options))

    def map_new(self, function: Callable[[PyTree], T], new: PyTree, rows: int) -> T:
        """`function` on blocks of at most so many of the rows that `read` gave, joined."""
        return map_blocks(function, (new,), max(1, -(-len(jax.tree.leaves(new)[0]) // rows)))

    def for_predicting(self, options: dict[str, Any]) -> dict[str, Any]:
        """Those of the options to `variances` that `read` takes."""
        return options

    def in_parts(self) -> "Predictor":
        """One whose predictions are each group's or kernel's part, along a leading axis."""
        raise TypeError("split=True is for ridge, penalized and kernel_ridge. An additive model's fit has .partial.")

    def of_target(self, target: int) -> "Predictor":
        """For that target's parameters alone."""
        return self

    def uncentring(self) -> Array | None:
        """The centre of X, if `intercept` is not the fit there."""
        return None

    def coef(self, parameters: PyTree) -> Array:
        raise AttributeError("This smoother has no coefficients; use .fitted or .predict.")

    def coef_names(self) -> Names:
        return None

    def intercept(self, parameters: PyTree) -> Array:
        raise AttributeError("This smoother has no intercept; use .fitted or .predict.")


class WithCoefficients(Predictor):
    column_names: Names = static(default=None)

    def coef_names(self) -> Names:
        return self.column_names

    def coef(self, parameters: PyTree) -> Array:
        return parameters["coef"]

    def intercept(self, parameters: PyTree) -> Array:
        return parameters["intercept"]


def variances_at(model: PyTree, solution: PyTree, new: PyTree) -> Array:
    return solution.prediction_variances(new)


def padded_variances(evaluate: Callable[..., PyTree], points: Numbers, wrap: Callable[[Numbers], PyTree]) -> Array:
    """For a model that must be compiled. An eager call pads its rows and the new ones, `wrap(points)`."""
    if not (is_untransformed() and len(points) and (small := as_small(points)) is not None):
        return evaluate(variances_at, wrap(points))
    padded = padded_to(small, rounded_up(len(small)), small[0])
    return np.asarray(evaluate(variances_at, wrap(padded), pad=True))[: len(small)]  # type: ignore[return-value]


@np.errstate(all="ignore")
def _predict(predictor: Predictor, parameters: PyTree, new: PyTree, one_target: bool) -> Array:
    if not one_target:
        return predictor.predict(parameters, new)
    return predictor.predict(jax.tree.map(lambda a: a[..., None], parameters), new)[..., 0]


@jit("one_target")
def _compiled_predict(predictor: Predictor, parameters: PyTree, new: PyTree, one_target: bool) -> Array:
    return _predict(*narrowed((predictor, parameters, new)), one_target)
