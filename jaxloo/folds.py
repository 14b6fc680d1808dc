"""Leaving out groups of rows."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from .chunks import map_chunks
from .criteria import Loss, mean_loss, read_loss
from .dispatch import check_smoother, evaluate
from .grouping import padded_groups
from .inputs import check_count, check_index, check_memory, read_labels
from .rows import weighted_total
from .smoother import Smoother
from .stand_ins import Keywords, at_one_lam
from .tree import Tree, is_concrete, static


class Folds(Tree):
    """Folds of like size are stacked, and padded with the row number n."""

    labels: Any  # (n,): the fold in which each row is scored
    dropped: tuple[Any, ...]  # (folds, size): the rows left out of each fit, buffers included
    owners: tuple[Any, ...]  # (folds,): their labels
    spans: tuple[int, ...] = static()  # the longest stretch of `Smoother.positions` that each stack covers
    buffer: int = static()
    refits: bool = static(default=True)  # whether to refit a fold that the fit cannot resolve, or to give it NaN

    def each(self, refit: Callable[..., tuple[Array, Array]], width: int, spans: bool = False) -> tuple[Array, Array]:
        """Gather what `refit(rows)` gives, errors (size, targets) and where they are undefined, by row.

        A refit holds `width` numbers a row. With `spans`, it also takes the span, and holds that many rows.
        """
        n, parts = len(self.labels), []
        for dropped, owners, span in zip(self.dropped, self.owners, self.spans, strict=True):
            size = span if spans else dropped.shape[1]
            one = (lambda rows, span=span: refit(rows, span)) if spans else refit
            errors, undefined = map_chunks(one, dropped, footprint=4 * size * width)
            scored = jnp.where(take(self.labels, dropped) == owners[:, None], dropped, n)
            undefined = jnp.broadcast_to(undefined.reshape(len(dropped), -1), dropped.shape)
            parts.append((scored.ravel(), errors.reshape(dropped.size, -1), undefined.ravel()))
        rows, errors, undefined = (jnp.concatenate(part) for part in zip(*parts, strict=True))
        source = jnp.zeros(n, jnp.int32).at[rows].set(jnp.arange(len(rows), dtype=jnp.int32), mode="drop")
        return errors[source], undefined[source]


def single_rows(n: int) -> Folds:
    rows = jnp.arange(n, dtype=jnp.int32)
    return Folds(labels=rows, dropped=(rows[:, None],), owners=(rows,), spans=(1,), buffer=0)


def take(array: Array, rows: Array) -> Array:
    """`array[rows]`, with zeros for padding."""
    return array.at[rows].get(mode="fill", fill_value=0)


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
