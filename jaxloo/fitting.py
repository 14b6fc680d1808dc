"""The model at one λ."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .criteria import with_uncounted_rows
from .dispatch import evaluate
from .precision import answer, jit, narrowed
from .smoother import Predictor, Smoother
from .tree import Tree, static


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
    parameters: Any
    shared: Any
    predictor: Predictor
    one_target: bool = static()

    @property
    def coef(self) -> Array:
        """The coefficients, for the columns as they were given."""
        return self.predictor.coef(self.parameters)

    @property
    def named_coef(self) -> dict[Any, Array]:
        """The coefficients of a regression under its frame's column names, or else their positions."""
        names = getattr(self.predictor, "column_names", None)
        return dict(zip(names or range(len(self.coef)), self.coef, strict=True))

    @property
    def intercept(self) -> Array:
        """The intercept; zero for a regression without one."""
        return self.predictor.intercept(self.parameters)

    def predict(self, new: Any, **options: Any) -> Array:
        """Predictions at new rows, given in the form that the smoother's constructor took."""
        arrays = self.predictor.read(new, **options)
        return answer(self.df.dtype, lambda: _predict(self.predictor, self.parameters, arrays, self.one_target))

    def __repr__(self) -> str:
        return f"<jaxloo fit: df {self.df}>"


@jit("one_target")
def _predict(predictor: Predictor, parameters: Any, new: Any, one_target: bool) -> Array:
    predictor, parameters, new = narrowed((predictor, parameters, new))
    if not one_target:
        return predictor.predict(parameters, new)
    return predictor.predict(jax.tree.map(lambda a: jnp.expand_dims(a, -1), parameters), new)[:, 0]


def fit(smoother: Smoother, log_lam: Any = None) -> Fit:
    """Fit the model at `log_lam`.

    >>> import jaxloo as jl
    >>> line = jl.fit(jl.ols([[0], [1], [2]], [1, 3, 5]))
    >>> print(line.coef.round(6), line.predict([[3]]).round(6))
    [2.] [7.]
    """
    results = evaluate(_fit, smoother, log_lam, direct=True)
    predictor = smoother.predictor()
    return (predictor.fit_type or Fit)(**results, predictor=predictor, one_target=smoother.one_target)


def _fit(smoother: Smoother, log_lam: Array, _: None) -> dict[str, Any]:
    hat = smoother.at(log_lam)
    fitted, residuals = (hat.fitted(), with_uncounted_rows(hat, hat.residuals())) if hat.has_rows else (None, None)
    if fitted is not None and smoother.incomplete is not None:
        fitted = jnp.where(smoother.incomplete[:, None], jnp.nan, fitted)
    by_target = {"fitted": fitted, "residuals": residuals, "parameters": hat.parameters()}
    return {**smoother.shaped(by_target), "df": hat.df(), "shared": hat.shared()}
