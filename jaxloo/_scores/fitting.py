"""The model at one λ."""

import numpy as np

from jaxloo._contract.model import Model, Solution
from jaxloo._contract.predictor import Fit
from jaxloo._core.types import ArrayLike, PyTree
from jaxloo._scores.criteria import with_uncounted_rows
from jaxloo._scores.dispatch import evaluate, own_rows


def fit(smoother: Model, log_lam: ArrayLike = None) -> Fit:
    """Fit the model at one λ: ŷ = Hy, and all that predicting needs.

    Args:
        smoother, log_lam: as for `loo`.

    Returns:
        A `Fit`.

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


def _fit(smoother: Model, solution: Solution, _: None) -> dict[str, PyTree]:
    fitted, residuals = (
        (solution.fitted(), with_uncounted_rows(solution, solution.residuals())) if solution.has_rows else (None, None)
    )
    if fitted is not None and smoother.incomplete is not None:
        fitted = solution.xp.where(smoother.incomplete[:, None], np.nan, fitted)
    by_target = {"fitted": fitted, "residuals": residuals, "parameters": solution.parameters()}
    return {**smoother.shaped(by_target), "df": solution.df(), "shared": solution.shared()}
