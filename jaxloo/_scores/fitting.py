"""The model at one λ."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxloo._contract.model import Model
from jaxloo._contract.predictor import Fit
from jaxloo._contract.smoother import Smoother
from jaxloo._core.types import PyTree
from jaxloo._scores.criteria import with_uncounted_rows
from jaxloo._scores.dispatch import evaluate, own_rows


def fit(smoother: Smoother, log_lam: Any = None) -> Fit:
    """Fit the model at `log_lam`.

    >>> import jaxloo as jl
    >>> line = jl.fit(jl.ols([[0], [1], [2]], [1, 3, 5]))
    >>> print(line.coef.round(6), line.predict([[3]]).round(6))
    [2.] [7.]
    """
    results = evaluate(_fit, smoother, log_lam, direct=True, trim=_trimmed)
    predictor = smoother.predictor()
    return (predictor.fit_type or Fit)(**results, predictor=predictor, one_target=smoother.one_target)


def _trimmed(results: dict[str, PyTree], model: Model) -> dict[str, PyTree]:
    by_row = own_rows({name: results[name] for name in ("fitted", "residuals")}, model)
    return {**results, **by_row, "parameters": model.unpadded(results["parameters"])}


def _fit(smoother: Smoother, log_lam: Array, _: None) -> dict[str, Any]:
    hat = smoother.at(log_lam)
    fitted, residuals = (hat.fitted(), with_uncounted_rows(hat, hat.residuals())) if hat.has_rows else (None, None)
    if fitted is not None and smoother.incomplete is not None:
        fitted = jnp.where(smoother.incomplete[:, None], jnp.nan, fitted)
    by_target = {"fitted": fitted, "residuals": residuals, "parameters": hat.parameters()}
    return {**smoother.shaped(by_target), "df": hat.df(), "shared": hat.shared()}
