"""Prediction intervals from the refits that leave-one-out stands for."""

from typing import NamedTuple

import numpy as np
from jax import Array

from jaxloo._contract.predictor import Predictor
from jaxloo._contract.smoother import Hat, Smoother, check_smoother
from jaxloo._core.chunks import CHUNK_NUMBERS
from jaxloo._core.control import segment_reduce
from jaxloo._core.precision import is_untransformed
from jaxloo._core.rows import BLOCK_NUMBERS
from jaxloo._core.types import ArrayLike, Numbers, PyTree
from jaxloo._inputs.folds import Folds
from jaxloo._inputs.options import check_share
from jaxloo._linalg.selection import smallest
from jaxloo._scores.built_in import takes_tuned
from jaxloo._scores.dispatch import evaluate, read_log_lam
from jaxloo._scores.fit import Interval, read_offset, with_offset
from jaxloo._scores.folds import read_folds

_LEAST_BLOCK_ROWS = 32  # with fewer new rows at once, the products wait for memory
_RANK_ROUNDING = 1e-13  # relative: 0.55·100 is a little above 55 in floats, and must not round up to 56


class _Errors(NamedTuple):
    values: Array  # (n, targets), zero where they are undefined or do not count
    undefined: Array  # (n,): rows whose refit is not determined


class _Question(NamedTuple):
    predictor: Predictor
    new: PyTree
    ranks: Numbers  # ⌈level·(n + 1)⌉ for each n, since the count of rows may be traced
    labels: Array | None
    errors: Folds | _Errors | None  # or how to find them


@takes_tuned
def jackknife_plus(
    smoother: Smoother,
    log_lam: ArrayLike = None,
    new: ArrayLike = None,
    level: float = 0.9,
    folds: ArrayLike = None,
    offset: ArrayLike = None,
) -> Interval:
    """The jackknife+ prediction interval, or with folds CV+, from one fit.

    Its upper end is the ⌈level·(n + 1)⌉-th least of the n values ŷ₋ᵢ(x) + |rᵢ|, where ŷ₋ᵢ is the refit without row i,
    or without its fold, and rᵢ is that refit's error in row i. Its lower end is as far from the greatest of
    ŷ₋ᵢ(x) − |rᵢ|. For exchangeable rows and a λ chosen without them, jackknife+ covers at least 2·level − 1 of new y.

    Args:
        smoother, log_lam: as for `loo`. The smoother must be exact and Gaussian. Its weights shape the refits, and
            each row of positive weight then counts once.
        new, offset: as for `Fit.predict`.
        level: the coverage to aim for, between 0 and 1.
        folds: as for `fold_cv`.

    Returns:
        An `Interval`, (lower, upper). It is infinite if n is below level/(1 − level).

    >>> import jaxloo as jl
    >>> line = jl.ols([[-1], [0], [1]], [1, 0, 1])
    >>> print([round(float(end[0]), 6) for end in jl.jackknife_plus(line, None, [[0]], level=0.75)])
    [-2.0, 2.0]
    """
    check_smoother(smoother)
    if smoother.family is not None:
        raise TypeError(f"jackknife_plus needs the Gaussian family, not {smoother.family.name}; use fit(...).interval.")
    if new is None:
        raise TypeError("jackknife_plus needs new: the rows to predict at.")
    level, checked = check_share("level", level), read_log_lam(smoother, log_lam)
    smoother, offset = smoother.prepared(checked), read_offset(smoother.response.offset is not None, offset)
    predictor, sizes = smoother.predictor(), np.arange(1, len(smoother.response.y) + 2)
    ranks = np.ceil(level * sizes * (1 - _RANK_ROUNDING)).astype(np.int32)
    question = _Question(predictor, predictor.read(new), ranks, None, None)
    if folds is not None:
        errors = folds = read_folds(smoother, folds, 0)
        # Folds are compiled, but the rest then need not be.
        if checked.ndim == 1 and smoother.solves_in_numpy and is_untransformed():
            errors = evaluate(_errors, smoother, log_lam, folds, pad=False)
        question = question._replace(labels=folds.labels, errors=errors)
    ends = evaluate(_ends, smoother, log_lam, question, pad=False)
    return Interval(*(with_offset(smoother.dtype, None, end, offset) for end in ends))


def _errors(smoother: Smoother, hat: Hat, folds: Folds | None) -> _Errors:
    xp, counted = hat.xp, hat.weights.counted
    r, undefined = hat.loo_residuals() if folds is None else hat.fold_residuals(folds)
    undefined = (undefined & counted).astype(r.dtype)
    if folds is not None:
        undefined = segment_reduce("max", undefined, folds.labels, len(r))[folds.labels]
    return _Errors(xp.where((counted & (undefined == 0))[:, None], r, 0), undefined)


def _ends(smoother: Smoother, hat: Hat, question: _Question) -> Interval:
    xp, counted, errors = hat.xp, hat.weights.counted, question.errors
    r, undefined = errors if isinstance(errors, _Errors) else _errors(smoother, hat, errors)
    refits, count = hat.refits(question.predictor, r, question.labels), counted.sum(dtype=np.int32)
    rank = question.ranks[count]
    # An infinite margin puts a row last, where one that does not count changes no rank.
    margins = xp.where((counted & (undefined == 0))[None], abs(r.T), np.inf)[None]

    def of_block(new: PyTree) -> Interval:
        predictions = refits.predict(new)
        failed = xp.isnan(predictions).any(axis=-1) | xp.isnan(r).any(axis=0)[None]
        below = xp.where(predictions == np.inf, np.inf, margins - predictions)
        lower, upper = (
            xp.where(failed, np.nan, xp.where(rank > count, np.inf, smallest(values, xp.minimum(rank, count))))
            for values in (below, margins + predictions)
        )
        return Interval(-lower, upper)

    width = refits.width * r.size
    rows = max(1, min(CHUNK_NUMBERS // width, max(_LEAST_BLOCK_ROWS, BLOCK_NUMBERS // width)))
    return smoother.shaped(question.predictor.map_new(of_block, question.new, rows))
