"""Plots. Each function draws on the Axes that it is given, or on the current one, and returns it.

This module needs the `plot` extra.
"""

from typing import Any

import numpy as np
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.colors import BoundaryNorm, CenteredNorm
from matplotlib.ticker import MaxNLocator

from jaxloo._contract.smoother import Smoother
from jaxloo._models.additive.model import AdditiveFit
from jaxloo._models.additive.terms import Factor, Smooth
from jaxloo._models.probes import Probed
from jaxloo._scores import criteria, paths
from jaxloo._scores.built_in import Criterion
from jaxloo._scores.objective import criterion_name
from jaxloo._scores.probe_error import probe_error
from jaxloo._scores.ranges import log_lam_range
from jaxloo._tuning.result import Tuned
from jaxloo._tuning.summary import penalty_names


def _axes(ax: Axes | None, x: Any, y: Any) -> Axes:
    ax = pyplot.gca() if ax is None else ax
    # Column names are text, even with dollar signs in them.
    ax.set_xlabel(str(x), parse_math=False)
    ax.set_ylabel(str(y), parse_math=False)
    return ax


def _mean_over_targets(scores: Any) -> np.ndarray:
    scores = np.asarray(scores).reshape(len(scores), -1).mean(axis=1)
    return np.where(np.isfinite(scores), scores, np.nan)


def _grid(smoother: Smoother, points: int) -> np.ndarray:
    low, high = (np.asarray(end) for end in log_lam_range(smoother))
    return np.linspace(low + 0.1 * (high - low), high - 0.1 * (high - low), points)


def _probe_band(smoother: Smoother, log_lam: Any, of: Criterion, **keywords: Any) -> Any:
    return probe_error(smoother, log_lam, of, **keywords)


def path(
    smoother: Smoother,
    log_lams: Any = None,
    criterion: Criterion = criteria.loo,
    *,
    ax: Axes | None = None,
    **keywords: Any,
) -> Axes:
    """A score against log λ, with its lowest point marked.

    The band is one standard error: from the probes if there are any, or else, for LOO, over the rows.
    With several penalties, x is the mean of their log λ. With targets, y is their mean score.
    """
    found = paths.path(smoother, _grid(smoother, 100) if log_lams is None else log_lams, criterion, **keywords)
    x = np.asarray(found.log_lams).reshape(len(found.df), -1).mean(axis=1)
    order, scores = np.argsort(x), _mean_over_targets(found.scores)
    ax = _axes(ax, f"log {smoother.lam_symbol}", "score" if ax is not None and ax.lines else criterion_name(criterion))
    (line,) = ax.plot(x[order], scores[order], label=criterion_name(criterion))
    errors = None
    if isinstance(smoother, Probed):
        errors = paths.path(smoother, found.log_lams, _probe_band, of=criterion, **keywords).scores
    elif criterion is criteria.loo:
        errors = paths.path(smoother, found.log_lams, criteria.loo_error, **keywords).scores
    if errors is not None:
        band = _mean_over_targets(errors)
        ax.fill_between(
            x[order], (scores - band)[order], (scores + band)[order], color=line.get_color(), alpha=0.2, lw=0
        )
    if not np.isnan(scores).all():
        ax.plot(x[np.nanargmin(scores)], np.nanmin(scores), "o", color=line.get_color())
    return ax


def surface(
    tuned: Tuned,
    criterion: Criterion = criteria.gcv,
    *,
    penalties: tuple[int, int] = (0, 1),
    reach: float = 6.0,
    ax: Axes | None = None,
    **keywords: Any,
) -> Axes:
    """The score over two penalties, with the others at their best, and the optimiser's track if it was kept.

    `reach` is how far to look either side of the optimum, in log λ.
    """
    smoother, best, pair = tuned.smoother, np.asarray(tuned.log_lam), list(penalties)
    if smoother.penalty_count < 2 or best.ndim != 1:
        raise ValueError("surface needs a result with two or more penalties, shared by all targets; use plot.path.")
    track = best[None, pair] if tuned.history is None else np.asarray(tuned.history.log_lam)[: int(tuned.steps), pair]
    low, high = (
        np.minimum(best[pair] - reach, track.min(axis=0) - 0.5),
        np.maximum(best[pair] + reach, track.max(axis=0) + 0.5),
    )
    xs, ys = np.linspace(low, high, 30).T
    points = np.tile(best, (900, 1))
    points[:, pair] = np.stack(np.meshgrid(xs, ys), axis=-1).reshape(-1, 2)
    scores = _mean_over_targets(paths.path(smoother, points, criterion, **keywords).scores).reshape(30, 30)
    if np.isnan(scores).all():
        raise ValueError(f"{criterion_name(criterion)} is not finite anywhere near the optimum; try another criterion.")
    ax = _axes(ax, *(f"log {smoother.lam_symbol}: {penalty_names(smoother)[k]}" for k in pair))
    # Levels at quantiles show the valley floor as clearly as its walls.
    levels = np.unique(np.nanquantile(scores, np.linspace(0, 1, 13) ** 2))
    filled = ax.contourf(xs, ys, scores, levels, norm=BoundaryNorm(levels, 256), cmap="viridis")
    ax.figure.colorbar(filled, ax=ax, label=criterion_name(criterion), format="%.5g")
    ax.plot(*track.T, ".-", color="white", lw=0.8)
    ax.plot(*best[pair], "*", color="red", markersize=12)
    ax.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]))
    return ax


def convergence(tuned: Tuned, *, ax: Axes | None = None) -> Axes:
    """How far each step's score was above the best, from `tune(..., history=True)`. A jump is a new start."""
    if tuned.history is None:
        raise ValueError("convergence needs the steps; call tune with history=True.")
    scores = np.asarray(tuned.history.score)[: int(np.max(np.asarray(tuned.steps)))]
    best = np.nanmin(scores, axis=0)
    ax = _axes(ax, "step", f"{tuned.criterion_name}: relative excess over the best")
    ax.semilogy(np.maximum((scores - best) / np.abs(best), np.finfo(scores.dtype).eps), ".-")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return ax


def leverage(smoother: Smoother, log_lam: Any = None, *, labelled: int = 3, ax: Axes | None = None) -> Axes:
    """Each row's LOO residual against its leverage. The rows that move the fit most are numbered."""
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


def partial(fit: AdditiveFit | Tuned, term: Any, *, target: int = 0, ax: Axes | None = None) -> Axes:
    """A term's partial effect ± 2 standard errors: a curve, one for each level of `by`, or a point for each
    level of a factor. A tensor of two columns is drawn as contours, without errors."""
    model = fit.fit if isinstance(fit, Tuned) else fit
    if not isinstance(model, AdditiveFit):
        raise TypeError("partial needs the fit of an additive model.")
    spec, levels = model.term(term), dict(model.predictor.levels)

    def effect(new: Any) -> list[np.ndarray]:
        return [np.asarray(a) if model.one_target else np.asarray(a)[:, target] for a in model.partial(term, new)]

    if isinstance(spec, Factor):
        ax, names = _axes(ax, spec.column, "partial effect"), levels[spec.column]
        value, error = effect({spec.column: np.array(names, object)})
        ax.errorbar(range(len(names)), value, 2 * error, fmt="o")
        ax.set_xticks(range(len(names)), [str(name) for name in names], parse_math=False)
        return ax

    columns, by = (spec.columns, spec.by) if isinstance(spec, Smooth) else ((spec.column,), None)
    grids = [model.predictor.grid(column, 200 if len(columns) == 1 else 40) for column in columns]
    if len(columns) > 1:
        if len(columns) > 2 or by is not None:
            raise ValueError("partial draws tensors of two columns without `by`; use fit.partial for others.")
        mesh, ax = np.meshgrid(*grids), _axes(ax, *columns)
        value = effect({column: grid.ravel() for column, grid in zip(columns, mesh, strict=True)})[0]
        filled = ax.contourf(*mesh, value.reshape(40, 40), 14, cmap="RdBu_r", norm=CenteredNorm())
        ax.figure.colorbar(filled, ax=ax, label="partial effect")
        return ax

    ax, lines = _axes(ax, columns[0], "partial effect"), []
    for level in levels.get(by, [None]):
        value, error = effect({columns[0]: grids[0], **({} if by is None else {by: [level] * 200})})
        lines += ax.plot(grids[0], value)
        ax.fill_between(grids[0], value - 2 * error, value + 2 * error, color=lines[-1].get_color(), alpha=0.2, lw=0)
    if by is not None:
        for text in ax.legend(lines, [f"{by} = {level}" for level in levels[by]]).get_texts():
            text.set_parse_math(False)
    return ax
