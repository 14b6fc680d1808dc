"""Cross-validation that leaves out groups of rows."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxloo._contract.smoother import Smoother
from jaxloo._core.grouping import padded_groups
from jaxloo._core.rows import weighted_total
from jaxloo._core.tree import is_concrete
from jaxloo._inputs.folds import Folds, _longest_span, _with_buffer
from jaxloo._inputs.frames import check_index
from jaxloo._inputs.labels import read_labels
from jaxloo._inputs.options import check_count
from jaxloo._scores.criteria import Loss, mean_loss, read_loss
from jaxloo._scores.dispatch import check_smoother, evaluate
from jaxloo._scores.surrogates import Keywords, at_one_lam


def read_folds(smoother: Smoother, folds: Any, buffer: Any) -> Folds:
    check_smoother(smoother)
    buffer, n = check_count("buffer", buffer, 0), len(smoother.response.y)
    if isinstance(folds, Folds):
        if buffer:
            raise ValueError("buffer must be given beside folds: call tune(smoother, fold_cv, folds=..., buffer=...).")
        return folds
    levels, labels = read_labels("folds", folds, n, smoother.weights.values if is_concrete(smoother.weights) else None)
    check_index("folds", folds, smoother.index_digest)
    labels[labels < 0] = len(levels)  # rows of weight zero, in a fold that scores nothing
    if len(levels) < 2:
        raise ValueError("folds has one label, which leaves nothing to fit on; give at least two.")
    owners, rows = _with_buffer(labels, min(buffer, n))
    dropped = padded_groups(owners, rows, n)
    positions = smoother.positions()
    spans = [n if positions is None else _longest_span(positions, stack) for _, stack in dropped]
    return Folds(
        labels=labels,
        dropped=tuple(stack for _, stack in dropped),
        owners=tuple(label for label, _ in dropped),
        spans=tuple(spans),
        buffer=buffer,
    )


def _fold_keywords(smoother: Smoother, keywords: Keywords) -> Keywords:
    if keywords.get("folds") is None:
        return keywords
    folds = read_folds(smoother, keywords["folds"], keywords.get("buffer", 0))
    # A fold is hardest to resolve at the least λ.
    if _may_spare_refits(smoother, folds):
        least = np.asarray(smoother.prepared().log_lam_floor()).reshape(-1).max()
        score = fold_cv(smoother, None if smoother.penalty_shape is None else least, folds.replace(refits=False))
        folds = folds.replace(refits=not (is_concrete(score) and np.isfinite(np.asarray(score)).all()))
    return {**keywords, "folds": folds, "buffer": 0}


def _may_spare_refits(smoother: Smoother, folds: Folds) -> bool:
    """Refits are slow to compile and seldom needed, which a trial on concrete data can show."""
    return folds.refits and smoother.refits_folds and is_concrete((smoother.valid, folds))


@at_one_lam(_fold_keywords)
def fold_cv(
    smoother: Smoother, log_lam: Any = None, folds: Any = None, buffer: int = 0, loss: Loss | None = None
) -> Array:
    """The weighted mean squared error of refitting without each fold: exact, and from one fit.

    It is +inf if the rows outside some fold do not determine the predictions inside it.

    Args:
        folds: a label for each row, of any sortable type. Folds may differ in size.
        buffer: also leave out, but do not score, this many rows before and after each row of a fold.
            With `folds=np.arange(n)`, that is leave-one-out for a time series with correlated noise.
        loss: as for `loo`.
    """
    if folds is None:
        raise TypeError("fold_cv needs folds: a label for each row.")
    folds, loss = read_folds(smoother, folds, buffer), read_loss(loss)
    if _may_spare_refits(smoother, folds) and is_concrete(log_lam):
        score = evaluate(_fold_cv, smoother, log_lam, (folds.replace(refits=False), loss))
        if is_concrete(score) and not np.isnan(np.asarray(score)).any():
            return score
    return evaluate(_fold_cv, smoother, log_lam, (folds, loss))


def _fold_cv(smoother: Smoother, log_lam: Array, options: tuple[Folds, Loss]) -> Array:
    folds, loss = options
    errors, undefined = smoother.at(log_lam).fold_residuals(folds)
    w = smoother.weights
    return mean_loss(smoother, weighted_total(w.values, loss(errors)), jnp.any(undefined & w.counted))
