"""The part of a fitted model that predicts."""

from abc import abstractmethod
from collections.abc import Hashable
from typing import Any, ClassVar

import jax
import numpy as np
from jax import Array

from jaxloo._core.compiled import jit
from jaxloo._core.precision import answer, narrowed
from jaxloo._core.small import as_small
from jaxloo._core.tree import Tree, static
from jaxloo._core.types import ArrayLike, PyTree
from jaxloo._inputs.frames import Names


class Predictor(Tree):
    """The part of a fitted model that depends on neither y nor λ."""

    fit_type: ClassVar["type[Fit] | None"] = None  # for a model that reports more
    uses_namespace: ClassVar[bool] = False  # whether `predict` can run in NumPy too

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


class Fit(Tree):
    """A fitted model.

    Attributes:
        fitted: ŷ = Hy in every row, those of weight zero included; NaN where a covariate is missing.
        residuals: y − ŷ.
        df: tr H.
    """

    fitted: Array
    residuals: Array
    df: Array
    parameters: PyTree
    shared: PyTree
    predictor: Predictor
    one_target: bool = static()

    @property
    def coef(self) -> Array:
        """The coefficients, for the columns as they were given."""
        return self.predictor.coef(self.parameters)

    @property
    def named_coef(self) -> dict[Hashable, Array]:
        """The coefficients of a regression under its frame's column names, or else their positions."""
        return dict(zip(self.predictor.coef_names() or range(len(self.coef)), self.coef, strict=True))

    @property
    def intercept(self) -> Array:
        """The intercept; zero for a regression without one."""
        return self.predictor.intercept(self.parameters)

    def predict(self, new: ArrayLike, **options: Any) -> Array:
        """Predictions at new rows, given in the form that the smoother's constructor took."""
        arrays = self.predictor.read(new, **options)
        return answer(self.df.dtype, lambda: self.predictor.run(self.parameters, arrays, self.one_target))

    def __repr__(self) -> str:
        return f"<jaxloo fit: df {self.df}>"


@np.errstate(all="ignore")
def _predict(predictor: Predictor, parameters: PyTree, new: PyTree, one_target: bool) -> Array:
    if not one_target:
        return predictor.predict(parameters, new)
    return predictor.predict(jax.tree.map(lambda a: a[..., None], parameters), new)[:, 0]


@jit("one_target")
def _compiled_predict(predictor: Predictor, parameters: PyTree, new: PyTree, one_target: bool) -> Array:
    return _predict(*narrowed((predictor, parameters, new)), one_target)
