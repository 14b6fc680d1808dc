"""Plots. Each function draws on the Axes that it is given, or on the current one, and returns it.

This module needs the `plot` extra.
"""

import itertools
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.colors import BoundaryNorm, CenteredNorm
from matplotlib.ticker import MaxNLocator

from jaxloo._contract.smoother import Smoother
from jaxloo._core.types import ArrayLike, Numbers
from jaxloo._models.additive.protocol import Column, Levels, Term
from jaxloo._scores import criteria, paths
from jaxloo._scores.additive_fit import AdditiveFit, Partial
from jaxloo._scores.built_in import Criterion, declaration_of
from jaxloo._scores.objective import criterion_name
from jaxloo._scores.probe_error import probe_error
from jaxloo._scores.ranges import log_lam_range
from jaxloo._tuning.result import Tuned
from jaxloo._tuning.summary import penalty_names

# How finely things are drawn: smooth to the eye at a figure's usual size.
_PATH_POINTS = 100
_SURFACE_POINTS = 30  # along each side; every point is a score
_CURVE_POINTS = 200
_TENSOR_POINTS = 40  # along each side
_CONTOURS = 13
_FLAT_ENDS = 0.1  # the share of log λ's range to leave off each end, where a score no longer moves
_TRACK_MARGIN = 0.5  # in log λ, so that the optimiser's track is not on the frame
_BAND: dict[str, Any] = {"alpha": 0.2, "lw": 0}  # a band's style, faint enough for others to show through


def _axes(ax: Axes | None, x: Column, y: Column) -> Axes:
    ax = pyplot.gca() if ax is None else ax
    # Column names are text, even with dollar signs in them.
    ax.set_xlabel(str(x), parse_math=False)
    ax.set_ylabel(str(y), parse_math=False)
    return ax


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
    smoother: Smoother,
    log_lams: ArrayLike = None,
    criterion: Criterion = criteria.loo,
    *,
    ax: Axes | None = None,
    **keywords: Any,
) -> Axes:
    """A score against log λ, with its lowest point marked.

    The band is one standard error: from the probes if there are any, or else, for LOO, over the rows.
    With several penalties, x is the mean of their log λ. With targets, y is their mean score.

    Args:
        smoother, log_lams, criterion, keywords: as for `jaxloo.path`. The default grid spans `log_lam_range`.
        ax: where to draw.

    Returns:
        The Axes.

    >>> import jaxloo as jl
    >>> from matplotlib.figure import Figure
    >>> model = jl.ridge([[0], [1], [2], [4]], [1, 0, 3, 4])
    >>> path(model, [-1, 0, 1], jl.gcv, ax=Figure().subplots()).get_ylabel()
    'GCV'
    """
    scored = paths.path(smoother, _default_grid(smoother) if log_lams is None else log_lams, criterion, **keywords)
    x = np.asarray(scored.log_lams).reshape(len(scored.df), -1).mean(axis=1)
    order = np.argsort(x)
    x, scores = x[order], _mean_over_targets(scored.scores)[order]
    ax = _axes(ax, f"log {smoother.lam_symbol}", "score" if ax is not None and ax.lines else criterion_name(criterion))
    (line,) = ax.plot(x, scores, label=criterion_name(criterion))
    if (errors := _standard_errors(smoother, scored.log_lams, criterion, **keywords)) is not None:
        band = _mean_over_targets(errors)[order]
        ax.fill_between(x, scores - band, scores + band, color=line.get_color(), **_BAND)
    if not np.isnan(scores).all():
        ax.plot(x[np.nanargmin(scores)], np.nanmin(scores), "o", color=line.get_color())
    return ax


def surface(
    tuned: Tuned,
    criterion: Criterion | None = None,
    *,
    penalties: tuple[int, int] = (0, 1),
    reach: float = 6.0,
    ax: Axes | None = None,
    **keywords: Any,
) -> Axes:
    """The score over two penalties, with the others at their best, and the optimiser's track if it was kept.

    Args:
        tuned: a result of `tune`, with two or more penalties that all targets share.
        criterion, keywords: as for `jaxloo.path`.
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
    criterion = criterion or criteria.default_criterion(smoother)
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
    ax = _axes(ax, *(f"log {smoother.lam_symbol}: {penalty_names(smoother)[k]}" for k in pair))
    # Levels at quantiles show the valley floor as clearly as its walls.
    levels = np.unique(np.nanquantile(scores, np.linspace(0, 1, _CONTOURS) ** 2))
    colours = pyplot.get_cmap("viridis")
    filled = ax.contourf(xs, ys, scores, levels, norm=BoundaryNorm(levels, colours.N), cmap=colours)
    ax.figure.colorbar(filled, ax=ax, label=criterion_name(criterion), format="%.5g")
    ax.plot(*track.T, ".-", color="white", lw=0.8)
    ax.plot(*best[pair], "*", color="red", markersize=12)
    ax.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]))
    return ax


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
    ax = _axes(ax, "step", f"{tuned.criterion_name}: relative excess over the best")
    ax.semilogy(np.maximum((scores - best) / np.abs(best), np.finfo(scores.dtype).eps), ".-")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return ax


def leverage(smoother: Smoother, log_lam: ArrayLike = None, *, labelled: int = 3, ax: Axes | None = None) -> Axes:
    """Each row's LOO residual r against its leverage h. The rows that move the fit most, by w·h·r², are numbered.

    Args:
        smoother, log_lam: as for `jaxloo.hat_diag`.
        labelled: how many rows to number.
        ax: where to draw.

    Returns:
        The Axes.

    >>> import jaxloo as jl
    >>> from matplotlib.figure import Figure
    >>> model = jl.ols([[0], [1], [2], [9]], [0, 1, 2, 0])
    >>> [text.get_text() for text in leverage(model, labelled=1, ax=Figure().subplots()).texts]
    ['3']
    """
    h, r = (np.asarray(f(smoother, log_lam)) for f in (criteria.hat_diag, criteria.loo_residuals))
    rows, r = np.flatnonzero(np.asarray(smoother.weights.values)), r.reshape(len(r), -1)
    h = np.broadcast_to(h.reshape(len(h), -1), r.shape)
    ax = _axes(ax, "leverage", "LOO residual")
    ax.axhline(0, color="0.7", lw=0.8)
    ax.plot(h[rows], r[rows], ".", alpha=0.7)
    pull = np.nan_to_num(np.asarray(smoother.weights.values)[:, None] * h * r**2)
    for row in rows[np.argsort(-pull[rows].max(axis=1))[:labelled]]:
        target = pull[row].argmax()
        ax.annotate(str(row), (h[row, target], r[row, target]), xytext=(4, 2), textcoords="offset points")
    return ax


def partial(fit: AdditiveFit | Tuned, term: Term | str | int, *, target: int = 0, ax: Axes | None = None) -> Axes:
    """A term's partial effect ± 2 standard errors.

    It is a curve, one for each level of `by`, or a point for each level of a factor. A tensor of two columns is
    drawn as contours, without errors.

    Args:
        fit: of an additive model, or a result of `tune` on one.
        term: the term, its name, or its position among the terms.
        target: which column of y, if it has several.
        ax: where to draw.

    Returns:
        The Axes.

    >>> import jaxloo as jl
    >>> from matplotlib.figure import Figure
    >>> line = jl.fit(jl.additive({"dose": [0, 1, 2]}, [1, 3, 4], [jl.linear("dose")]))
    >>> partial(line, 0, ax=Figure().subplots()).get_xlabel()
    'dose'
    """
    model = fit.fit if isinstance(fit, Tuned) else fit
    if not isinstance(model, AdditiveFit):
        raise TypeError("partial needs the fit of an additive model.")
    effect = _Effect(model, model.term(term), target)
    if len(effect.term.numeric) + len(effect.term.categorical) > 2 and len(effect.term.numeric) > 1:
        raise ValueError("partial draws tensors of two columns without `by`; use fit.partial for others.")
    return (_points, _curves, _contours)[len(effect.term.numeric)](effect, ax)


class _Effect(NamedTuple):
    """One term's effect on one target."""

    fit: AdditiveFit
    term: Term
    target: int

    def at(self, *columns: ArrayLike) -> Partial:
        """At these values of the term's numeric columns, then of its factors."""
        new = dict(zip(self.term.numeric + self.term.categorical, columns, strict=True))
        parts = map(np.asarray, self.fit.partial(self.term, new))
        return Partial(*(part if self.fit.one_target else part[:, self.target] for part in parts))  # type: ignore[arg-type]

    def grids(self, points: int) -> list[np.ndarray]:
        return [self.fit.predictor.table.grid(column, points) for column in self.term.numeric]

    def combinations(self) -> list[Levels]:
        """Of its factors' levels. With no factor there is one, which is empty."""
        return list(itertools.product(*(self.fit.predictor.table.levels[column] for column in self.term.categorical)))


def _listing(items: Iterable[Hashable]) -> str:
    return ", ".join(map(str, items))


def _points(effect: _Effect, ax: Axes | None) -> Axes:
    ax, levels = _axes(ax, _listing(effect.term.categorical), "partial effect"), effect.combinations()
    value, error = effect.at(*np.array(levels, object).T)
    ax.errorbar(range(len(levels)), value, 2 * error, fmt="o")
    ax.set_xticks(range(len(levels)), list(map(_listing, levels)), parse_math=False)
    return ax


def _curves(effect: _Effect, ax: Axes | None) -> Axes:
    ax, (x,), lines = _axes(ax, effect.term.numeric[0], "partial effect"), effect.grids(_CURVE_POINTS), []
    for levels in effect.combinations():
        value, error = effect.at(x, *([level] * len(x) for level in levels))
        lines += ax.plot(x, value)
        ax.fill_between(x, value - 2 * error, value + 2 * error, color=lines[-1].get_color(), **_BAND)
    if by := _listing(effect.term.categorical):
        for text in ax.legend(lines, [f"{by} = {_listing(levels)}" for levels in effect.combinations()]).get_texts():
            text.set_parse_math(False)
    return ax


def _contours(effect: _Effect, ax: Axes | None) -> Axes:
    ax, (xs, ys) = _axes(ax, *effect.term.numeric), np.meshgrid(*effect.grids(_TENSOR_POINTS))
    value = effect.at(xs.ravel(), ys.ravel()).effect.reshape(xs.shape)
    filled = ax.contourf(xs, ys, value, _CONTOURS + 1, cmap="RdBu_r", norm=CenteredNorm())
    ax.figure.colorbar(filled, ax=ax, label="partial effect")
    return ax
