"""The model at one λ."""

import numpy as np

from jaxloo._contract.model import Model, Solution
from jaxloo._contract.predictor import Predictor
from jaxloo._core.precision import answer, full_precision, immediately, is_untransformed, scope_for
from jaxloo._core.small import in_numpy_if_on_host
from jaxloo._core.tree import fetched, is_concrete
from jaxloo._core.types import ArrayLike, PyTree
from jaxloo._models.additive.model import AdditivePredictor
from jaxloo._models.dense.each_target import can_share, each_target
from jaxloo._models.dense.projected import Projected
from jaxloo._scores.additive_fit import AdditiveFit
from jaxloo._scores.built_in import takes_tuned
from jaxloo._scores.criteria import nan_in_rows
from jaxloo._scores.dispatch import evaluate, own_rows, read_log_lam
from jaxloo._scores.fit import Fit, source_of


@takes_tuned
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
    checked = read_log_lam(smoother, log_lam)
    smoother = smoother.prepared(checked, direct=checked.ndim == 1)
    if is_untransformed() and is_concrete(checked):
        with scope_for(smoother.dtype):
            smoother = smoother.near(checked)
    if is_untransformed() and is_concrete(checked) and can_share(smoother, checked):
        results, predictor = answer(smoother.dtype, lambda: _together(smoother, np.asarray(checked)))
    else:
        results, predictor = evaluate(_fit, smoother, log_lam, direct=True, trim=_trimmed), smoother.predictor()
    has_classes = smoother.family is not None and smoother.family.has_classes
    return (AdditiveFit if isinstance(predictor, AdditivePredictor) else Fit)(
        **results,
        family=smoother.shaped(fetched(smoother.family)),
        predictor=predictor,  # type: ignore[arg-type]
        source=source_of(smoother if predictor.has_errors else None, smoother.user_shape(checked)),
        one_target=smoother.one_target and not has_classes,
        has_offset=smoother.response.offset is not None,
    )


@np.errstate(all="ignore")
@full_precision
def _together(smoother: Projected, log_lams: np.ndarray) -> tuple[dict[str, PyTree], Predictor]:
    with immediately():
        solution = each_target(smoother := in_numpy_if_on_host(smoother), log_lams)
        return _fit(smoother, solution, None), solution.predictor


_BY_ROW = ("fitted", "residuals", "family_link")


def _trimmed(results: dict[str, PyTree], model: Model) -> dict[str, PyTree]:
    by_row = own_rows({name: results[name] for name in _BY_ROW}, model)
    return {**results, **by_row, "parameters": model.unpadded(results["parameters"])}


def _fit(smoother: Model, solution: Solution, _: None) -> dict[str, PyTree]:
    by_row = dict.fromkeys(_BY_ROW)
    if solution.has_rows:
        link = solution.link() if smoother.incomplete is None else nan_in_rows(solution.link(), smoother.incomplete)
        residuals = solution.with_uncounted_rows(solution.residuals())
        by_row = {"fitted": solution.mean(link), "residuals": residuals, "family_link": smoother.family and link}
    by_target = {**by_row, "parameters": solution.parameters(), "scale": solution.scale()}
    return {**smoother.shaped(by_target), "df": solution.df()}
