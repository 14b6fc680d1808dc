"""The fit of one variable, with its band and its data."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import numpy as np
from matplotlib.axes import Axes

from jaxloo._core.types import ArrayLike
from jaxloo._models.additive.table import key
from jaxloo._models.glm.families import Huber, LogLink
from jaxloo._models.local import Points
from jaxloo._models.series.curves import Spline
from jaxloo._models.series.model import StateSpace
from jaxloo._plots.canvas import BAND, CURVE_POINTS, axes, cloud, drawable, finish
from jaxloo._plots.checks import values_by_row
from jaxloo._plots.labels import legend, short
from jaxloo._plots.sample import Sample, sample_of
from jaxloo._scores.additive_fit import AdditiveFit
from jaxloo._scores.fit import Fit
from jaxloo._tuning.result import Tuned

_POINTS_PER_DF, _MOST_POINTS = 8, 10_000  # enough for each wiggle, up to more than a page has dots


class _Variable(NamedTuple):
    name: Hashable
    distances: np.ndarray  # of every row
    values_at: Callable[[np.ndarray], np.ndarray]


def curve(
    fit: Fit | Tuned,
    x: ArrayLike = None,
    new: ArrayLike = None,
    *,
    level: float = 0.95,
    kind: str = "mean",
    target: int | None = None,
    ax: Axes | None = None,
    **options: Any,
) -> Axes:
    """The data of a model of one variable, with the fitted mean and the band of `Fit.interval`.

    Any offset is taken out of both, so counts with an exposure are drawn as rates. Classes get a curve each, of their
    probability, and no band.

    Args:
        fit: a fit, or a result of `tune`.
        x, new: for a regression or a kernel, which does not know its variable: that variable's value in each row, and
            the same rows as `predict` takes them. Series, local and additive fits need neither.
        level, kind, options: as for `Fit.interval`.
        target: which column of y, by default the first; or which class, by default all.
        ax: where to draw.

    Returns:
        The Axes.

    >>> import jaxloo as jl
    >>> from matplotlib.figure import Figure
    >>> line = jl.fit(jl.additive({"dose": [0, 1, 2, 4]}, [1, 3, 4, 8], [jl.linear("dose")]))
    >>> curve(line, ax=Figure().subplots()).get_xlabel()
    'dose'
    """
    sample = sample_of(fit, target)
    fit, y = sample.fit, _without_offset(sample)
    if (x is None) != (new is None):
        raise ValueError("x and new go together: the variable in each row, and those rows as predict takes them.")
    if x is None:
        name, distances, values_at = _variable(sample)
        distances, points = distances[sample.counted], _POINTS_PER_DF * np.max(np.asarray(fit.df))
        grid = np.linspace(distances.min(), distances.max(), int(np.clip(points, CURVE_POINTS, _MOST_POINTS)))
        grid = np.union1d(grid, distances) if len(distances) <= len(grid) else grid  # so that no corner is cut
        x, new, rows = values_at(distances), values_at(grid), np.arange(len(grid))
        along = drawable(new)
    else:
        name, x = values_by_row("x", x, sample)
        along, rows = drawable(np.sort(x)), np.flatnonzero(sample.counted)[np.argsort(x)]
    offset = 0 if fit.has_offset else None
    mean = sample.chosen(fit.predict(new, offset, **fit.predictor.for_predicting(options)))[rows]
    if sample.classes:
        ax = axes(ax, name, "probability")
        legend(ax, ax.plot(along, mean), list(map(short, sample.classes)))
        return finish(ax)
    lower, upper = (sample.chosen(end)[rows, 0] for end in fit.interval(new, level, kind, offset, **options))
    ax = axes(ax, name, "y, at an offset of 0" if fit.has_offset else "y")
    cloud(ax, drawable(x), y, color="0.35", zorder=0.5)
    ax.fill_between(along, lower, upper, color=ax.plot(along, mean)[0].get_color(), **BAND)
    return finish(ax)


def _without_offset(sample: Sample) -> np.ndarray:
    family, offset = sample.family, sample.model.response.offset
    if family is None or offset is None or family.has_classes:
        return sample.y
    offset = np.asarray(offset)[sample.counted, 0]
    if not isinstance(family, LogLink | Huber):
        raise TypeError(f"An offset cannot be taken out of {family.name} data, so they lie about no one curve.")
    return sample.y * np.exp(-offset) if isinstance(family, LogLink) else sample.y - offset


def _variable(sample: Sample) -> _Variable:
    fit, model, predictor = sample.fit, sample.model, sample.fit.predictor
    if isinstance(model, StateSpace) and isinstance(predictor, Spline):
        layout, knots = jax.tree.map(np.asarray, (model.layout, predictor.knots))
        return _Variable("x", np.asarray(layout.as_given(knots), float), predictor.axis.values_at)
    if isinstance(model, StateSpace):
        return _Variable("position", np.arange(len(sample.counted), dtype=float), np.asarray)
    if isinstance(predictor, Points) and predictor.x.shape[1] == 1:
        return _Variable((predictor.names or "x")[0], np.asarray(predictor.x, float)[:, 0], predictor.axis.values_at)
    if isinstance(fit, AdditiveFit):
        table, (column, *others) = fit.predictor.table, {c for term in fit.terms for c in fit.term(term).columns}
        if others or table.factors:
            raise ValueError("curve draws a model of one numeric column; for this one use plot.partial or plot.terms.")
        return _Variable(column, np.asarray(table.rows.numbers[key(column)], float), table.axes[key(column)].values_at)
    raise ValueError("This fit does not know one variable to be drawn against; pass x and new.")
