"""Scores over λ, and the search that lowered them."""

from typing import Any

import numpy as np
from jax import Array
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.colors import BoundaryNorm
from matplotlib.ticker import MaxNLocator

from jaxloo._contract.smoother import Smoother
from jaxloo._core.types import ArrayLike, Numbers
from jaxloo._plots.canvas import BAND, CONTOURS, GUIDE, axes, finish
from jaxloo._plots.labels import short
from jaxloo._scores import criteria, paths
from jaxloo._scores.built_in import Criterion, declaration_of
from jaxloo._scores.objective import criterion_name
from jaxloo._scores.probe_error import probe_error
from jaxloo._scores.ranges import log_lam_range
from jaxloo._tuning.result import Tuned
from jaxloo._tuning.summary import penalty_names

# How finely things are drawn: smooth to the eye at a figure's usual size.
_PATH_POINTS = 100
_SURFACE_POINTS = 30  # along each side; every point is a score
_FLAT_ENDS = 0.1  # the share of log λ's range to leave off each end, where a score no longer moves
_REACH = 6.0  # in log λ, either side of an optimum
_TRACK_MARGIN = 0.5  # in log λ, so that the optimiser's track is not on the frame


def _criterion_of(tuned: Tuned) -> Criterion:
    """The one that it was tuned by, if that needs no options."""
    known = {criterion_name(criterion): criterion for criterion in (criteria.loo, criteria.gcv, criteria.reml)}
    return known.get(tuned.criterion_name) or criteria.default_criterion(tuned.smoother)


def _mean_over_targets(scores: Numbers) -> np.ndarray:
    scores = np.asarray(scores).reshape(len(scores), -1).mean(axis=1)
    return np.where(np.isfinite(scores), scores, np.nan)


def _default_grid(smoother: Smoother) -> np.ndarray:
    low, high = (np.asarray(end) for end in log_lam_range(smoother))
    return np.linspace(low + _FLAT_ENDS * (high - low), high - _FLAT_ENDS * (high - low), _PATH_POINTS)


def _probe_error_of(smoother: Smoother, log_lam: Numbers, of: Criterion, **keywords: Any) -> Array:
    return probe_error(smoother, log_lam, of, **keywords)


def _standard_errors(smoother: Smoother, log_lams: Numbers, criterion: Criterion, **keywords: Any) -> Numbers | None:
    if smoother.probe_shares is not None:
        return paths.path(smoother, log_lams, _probe_error_of, of=criterion, **keywords).scores
    declaration = declaration_of(criterion)
    if declaration is None or declaration.standard_error is None:
        return None
    return paths.path(smoother, log_lams, declaration.standard_error, **keywords).scores


def path(
    smoother: Smoother | Tuned,
    log_lams: ArrayLike = None,
    criterion: Criterion | None = None,
    *,
    ax: Axes | None = None,
    **keywords: Any,
) -> Axes:
    """A score against log λ, with its lowest point marked.

    The band is one standard error: from the probes if there are any, or else, for LOO, over the rows.
    With several penalties, x is the mean of their log λ. With targets, y is their mean score.

    Args:
        smoother, log_lams, criterion, keywords: as for `jaxloo.path`. The default is LOO over `log_lam_range`.
            For a result of `tune` it is the LOO, GCV or REML that was tuned, with all λ moved about their best.
        ax: where to draw.

    Returns:
        The Axes.

    >>> import jaxloo as jl
    >>> from matplotlib.figure import Figure
    >>> model = jl.ridge([[0], [1], [2], [4]], [1, 0, 3, 4])
    >>> path(model, [-1, 0, 1], jl.gcv, ax=Figure().subplots()).get_ylabel()
    'GCV'
    """
    best = None
    if isinstance(smoother, Tuned):
        best, criterion = np.asarray(smoother.log_lam), criterion or _criterion_of(smoother)
        smoother = smoother.smoother
        best = best if best.shape == smoother.penalty_shape else None  # each target may have its own
    if log_lams is None and best is not None:
        log_lams = np.add.outer(np.linspace(-_REACH, _REACH, _PATH_POINTS + 1), best)
    criterion = criterion or criteria.loo
    scored = paths.path(smoother, _default_grid(smoother) if log_lams is None else log_lams, criterion, **keywords)
    x = np.asarray(scored.log_lams).reshape(len(scored.df), -1).mean(axis=1)
    order = np.argsort(x)
    x, scores = x[order], _mean_over_targets(scored.scores)[order]
    ax = axes(ax, f"log {smoother.lam_symbol}", "score" if ax is not None and ax.lines else criterion_name(criterion))
    (line,) = ax.plot(x, scores, label=criterion_name(criterion))
    if (errors := _standard_errors(smoother, scored.log_lams, criterion, **keywords)) is not None:
        band = _mean_over_targets(errors)[order]
        ax.fill_between(x, scores - band, scores + band, color=line.get_color(), **BAND)
    if best is not None:
        ax.axvline(best.mean(), **GUIDE)
    if not np.isnan(scores).all():
        ax.plot(x[np.nanargmin(scores)], np.nanmin(scores), "o", color=line.get_color())
    return finish(ax)


def surface(
    tuned: Tuned,
    criterion: Criterion | None = None,
    *,
    penalties: tuple[int, int] = (0, 1),
    reach: float = _REACH,
    ax: Axes | None = None,
    **keywords: Any,
) -> Axes:
    """The score over two penalties, with the others at their best, and the optimiser's track if it was kept.

    Args:
        tuned: a result of `tune`, with two or more penalties that all targets share.
        criterion, keywords: as for `path`.
        penalties: the positions of the two.
        reach: how far to look either side of the optimum, in log λ.
        ax: where to draw.

    Returns:
        The Axes.

    >>> import jaxloo as jl
    >>> from matplotlib.figure import Figure
    >>> model = jl.ridge([[0, 1], [1, 0], [2, 2], [4, 1], [3, 5]], [1, 0, 3, 4, 7], groups=["a", "b"])
    >>> surface(jl.tune(model), ax=Figure().subplots()).get_xlabel()
    'log λ: a'
    """
    smoother, best, pair = tuned.smoother, np.asarray(tuned.log_lam), list(penalties)
    criterion = criterion or _criterion_of(tuned)
    if smoother.penalty_count < 2 or best.ndim != 1:
        raise ValueError("surface needs a result with two or more penalties, shared by all targets; use plot.path.")
    track = best[None, pair] if tuned.history is None else np.asarray(tuned.history.log_lam)[: int(tuned.steps), pair]
    low = np.minimum(best[pair] - reach, track.min(axis=0) - _TRACK_MARGIN)
    high = np.maximum(best[pair] + reach, track.max(axis=0) + _TRACK_MARGIN)
    xs, ys = np.linspace(low, high, _SURFACE_POINTS).T
    points = np.tile(best, (_SURFACE_POINTS**2, 1))
    points[:, pair] = np.stack(np.meshgrid(xs, ys), axis=-1).reshape(-1, 2)
    scores = _mean_over_targets(paths.path(smoother, points, criterion, **keywords).scores).reshape(len(ys), len(xs))
    if np.isnan(scores).all():
        raise ValueError(f"{criterion_name(criterion)} is not finite anywhere near the optimum; try another criterion.")
    ax = axes(ax, *(f"log {smoother.lam_symbol}: {short(penalty_names(smoother)[k])}" for k in pair))
    # Levels at quantiles show the valley floor as clearly as its walls.
    levels = np.unique(np.nanquantile(scores, np.linspace(0, 1, CONTOURS) ** 2))
    colours = pyplot.get_cmap("viridis")
    filled = ax.contourf(xs, ys, scores, levels, norm=BoundaryNorm(levels, colours.N), cmap=colours)
    digits = 1 + np.ceil(np.log10(abs(levels).max() / np.diff(levels).min()))  # enough to tell the levels apart
    ax.figure.colorbar(filled, ax=ax, label=criterion_name(criterion), format=f"%.{digits:.0f}g")
    ax.plot(*track.T, ".-", color="white", lw=0.8)
    ax.plot(*best[pair], "*", color="red", markersize=12)
    ax.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]))
    return finish(ax)


def convergence(tuned: Tuned, *, ax: Axes | None = None) -> Axes:
    """How far each step's score was above the best, as (score − best)/|best|. A jump is a new start.

    Args:
        tuned: a result of `tune(..., history=True)`.
        ax: where to draw.

    Returns:
        The Axes.

    >>> import jaxloo as jl
    >>> from matplotlib.figure import Figure
    >>> tuned = jl.tune(jl.ridge([[0], [1], [2], [4]], [1, 0, 3, 4]), history=True)
    >>> convergence(tuned, ax=Figure().subplots()).get_xlabel()
    'step'
    """
    if tuned.history is None:
        raise ValueError("convergence needs the steps; call tune with history=True.")
    scores = np.asarray(tuned.history.score)[: int(np.max(np.asarray(tuned.steps)))]
    best = np.nanmin(scores, axis=0)
    ax = axes(ax, "step", f"{tuned.criterion_name}: relative excess over the best")
    ax.semilogy(np.maximum((scores - best) / np.abs(best), np.finfo(scores.dtype).eps), ".-")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return finish(ax)
