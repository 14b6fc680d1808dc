"""The rows of an additive model's summary, in NumPy."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxloo._models.additive.design import Layout
from jaxloo._models.additive.model import AdditivePredictor
from jaxloo._scores import significance

_NEARLY_FULL = 0.9  # of a smooth's columns: with more df than this, its penalty hardly acts


class Evidence(NamedTuple):
    """One target's fit. Arrays run over the columns of the model matrix."""

    coef: np.ndarray
    unscaled: np.ndarray  # their covariance over the scale
    scale: float
    dof: float  # as in `significance`
    penalty: np.ndarray  # ΣλS
    curvatures: np.ndarray  # (n,): wc
    residuals: np.ndarray  # (n,): y − μ


def penalty_matrix(predictor: AdditivePredictor, lam: np.ndarray) -> np.ndarray:
    total = np.zeros((predictor.design.width,) * 2)
    for (_, penalty), factor in zip(
        predictor.design.penalties(predictor.table.levels, predictor.select), lam, strict=True
    ):
        if penalty is not None:
            total[np.ix_(penalty.columns, penalty.columns)] += factor * penalty.block  # type: ignore[arg-type, index]
    return total


def p_values(predictor: AdditivePredictor, evidence: Evidence) -> Iterator[float]:
    """Each term's. That of the large factor, or of a term with no columns of its own, is NaN."""
    influence = np.eye(len(evidence.coef)) - evidence.unscaled @ evidence.penalty  # F
    ranks = 2 * influence.diagonal() - (influence * influence.T).sum(axis=1)
    for layout, learnt in predictor.design.each_term():
        span, dof = layout.span, evidence.dof
        coef, covariance = evidence.coef[span], evidence.scale * evidence.unscaled[span, span]
        penalised = evidence.penalty.diagonal()[span] > 0
        if layout.apart or not len(coef) or not np.isfinite(covariance).all():
            yield np.nan
        elif not penalised.any():
            yield significance.unpenalised_p_value(coef, covariance, dof)
        elif penalised.all():
            yield significance.random_p_value(coef, covariance, influence[span, span], dof)
        else:
            X = predictor.columns_of(layout, learnt, predictor.table.rows, evidence.coef.dtype)
            gram = X.T @ (evidence.curvatures[:, None] * X)
            yield significance.smooth_p_value(coef, covariance, gram, max(ranks[span].sum(), 0), dof)


def hint(predictor: AdditivePredictor, layout: Layout, df: float, evidence: Evidence) -> str | None:
    """Why this term's k may be too small."""
    if not layout.term.is_smooth:
        return None
    if df > _NEARLY_FULL * (width := layout.stop - layout.start):
        return f"{layout.term.name} uses {df:.1f} of its {width} df; try a larger k."
    rows, counted = layout.covariates(predictor.table.rows, np.dtype(float)), evidence.curvatures > 0
    if significance.has_pattern(np.column_stack(rows.numbers + rows.codes)[counted], evidence.residuals[counted]):
        return f"The residuals still follow {layout.term.name}; try a larger k, or look for correlated noise."
    return None
