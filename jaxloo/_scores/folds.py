"""Cross-validation that leaves out groups of rows."""

import numpy as np
from jax import Array

from jaxloo._contract.smoother import Loss, Smoother
from jaxloo._core.grouping import padded_groups
from jaxloo._core.tree import is_concrete
from jaxloo._core.types import ArrayLike
from jaxloo._inputs.folds import Folds
from jaxloo._inputs.frames import check_index
from jaxloo._inputs.labels import read_labels
from jaxloo._inputs.limits import check_memory
from jaxloo._inputs.options import check_count, check_flag
from jaxloo._scores.built_in import built_in
from jaxloo._scores.criteria import mean_over_folds, read_loss
from jaxloo._scores.dispatch import evaluate


def read_folds(smoother: Smoother, folds: ArrayLike, buffer: int) -> Folds:
    buffer, n = check_count("buffer", buffer, 0), len(smoother.response.y)
    levels, labels = read_labels("folds", folds, n, smoother.weights.values if is_concrete(smoother.weights) else None)
    check_index("folds", folds, smoother.index_digest)
    labels[labels < 0] = len(levels)  # rows of weight zero, in a fold that scores nothing
    if len(levels) < 2:
        raise ValueError("folds has one label, which leaves nothing to fit on; give at least two.")
    owners, rows = _with_buffer(labels, min(buffer, n))
    dropped = padded_groups(owners, rows, n)
    positions = smoother.costs.positions
    unordered = positions is None or not is_concrete(positions)
    spans = [n if unordered else _longest_span(np.asarray(positions), stack) for _, stack in dropped]
    return Folds(
        labels=labels,
        dropped=tuple(stack for _, stack in dropped),
        owners=tuple(label for label, _ in dropped),
        spans=tuple(spans),
        buffer=buffer,
    )


def _read_options(
    smoother: Smoother, folds: ArrayLike = None, buffer: int = 0, loss: Loss | None = None, exact: bool = False
) -> tuple[Loss | None, Folds]:
    if folds is None:
        raise TypeError("fold_cv needs folds: a label for each row.")
    exact = check_flag("exact", exact) and smoother.family is not None
    return read_loss(smoother, loss), read_folds(smoother, folds, buffer).replace(exact=exact)


def _for_any_lam(smoother: Smoother, options: tuple[Loss | None, Folds]) -> tuple[Loss | None, Folds]:
    loss, folds = options
    if _may_spare_refits(smoother, folds):
        # A fold is hardest to resolve at the least λ.
        least = None if smoother.penalty_shape is None else np.max(np.asarray(smoother.prepared().log_lam_floor()))
        score = evaluate(mean_over_folds, smoother, least, (None, folds.replace(refits=False)))
        folds = folds.replace(refits=not (is_concrete(score) and np.isfinite(np.asarray(score)).all()))
    return loss, folds


def _may_spare_refits(smoother: Smoother, folds: Folds) -> bool:
    """Refits are slow to compile and seldom needed, which a trial on concrete data can show."""
    return smoother.costs.refits_folds and is_concrete((smoother.valid, folds))


@built_in(mean_over_folds, _read_options, direct=False, trial=_for_any_lam)
def fold_cv(
    smoother: Smoother,
    log_lam: ArrayLike = None,
    folds: ArrayLike = None,
    buffer: int = 0,
    loss: Loss | None = None,
    exact: bool = False,
) -> Array:
    """Σwr²/Σw for the errors r of refitting without each fold D. They are exact, and solve (I − H)_DD·r = e_D.

    Under a family it is the mean deviance, after one Newton step towards each refit.

    Args:
        smoother, log_lam, loss, exact: as for `loo`.
        folds: a label for each row, of any sortable type. Folds may differ in size.
        buffer: also leave out, but do not score, this many rows before and after each row of a fold.
            With `folds=np.arange(n)`, that is leave-one-out for a time series with correlated noise.

    Returns:
        One score for each target. It is +inf if the rows outside some fold do not determine the predictions inside it.

    >>> import jaxloo as jl
    >>> round(float(jl.fold_cv(jl.ols([[0], [1], [2], [3]], [0, 1, 2, 4]), folds=["a", "a", "b", "b"])), 6)
    1.5
    """
    loss, folds = _read_options(smoother, folds, buffer, loss, exact)
    if _may_spare_refits(smoother, folds) and is_concrete(log_lam):
        score = evaluate(mean_over_folds, smoother, log_lam, (loss, folds.replace(refits=False)))
        if is_concrete(score) and not np.isnan(np.asarray(score)).any():
            return score
    return evaluate(mean_over_folds, smoother, log_lam, (loss, folds))


def _with_buffer(labels: np.ndarray, buffer: int) -> tuple[np.ndarray, np.ndarray]:
    """Every pair of a fold and a row that is left out of its fit."""
    rows = np.argsort(labels, kind="stable")
    owners, starts, stops = labels[rows], np.maximum(rows - buffer, 0), np.minimum(rows + buffer + 1, len(rows))
    starts[1:] = np.where(owners[1:] == owners[:-1], np.maximum(starts[1:], stops[:-1]), starts[1:])
    lengths = stops - starts
    # Sorting the pairs into folds holds about eight arrays of them at once.
    check_memory(f"buffer={buffer}", 8 * int(lengths.sum()), np.int64, "Use a shorter buffer, or fewer, longer folds.")
    return np.repeat(owners, lengths), np.arange(lengths.sum()) + np.repeat(stops - np.cumsum(lengths), lengths)


def _longest_span(positions: np.ndarray, dropped: np.ndarray) -> int:
    places = positions[np.where(dropped < len(positions), dropped, dropped[:, :1])]
    return int(np.max(np.ptp(places, axis=1))) + 1
