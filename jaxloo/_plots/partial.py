"""The terms of an additive model."""

import math
from collections.abc import Hashable, Mapping

import numpy as np
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm
from matplotlib.figure import FigureBase
from scipy.spatial import KDTree

from jaxloo._inputs import check_count
from jaxloo._models.additive.protocol import Column, Term
from jaxloo._plots.canvas import BAND, CONTOURS, CURVE_POINTS, axes, cloud, distinct, draw_rug, drawable, finish
from jaxloo._plots.effect import Effect, describe, effect_of
from jaxloo._plots.labels import legend, short, wrapped
from jaxloo._plots.levels import draw_levels
from jaxloo._plots.sample import sample_of
from jaxloo._scores.additive_fit import AdditiveFit
from jaxloo._tuning.result import Tuned

_SURFACE_POINTS = 80  # along each side, so that the mask's edge is smooth
_MOST_CURVES = 10  # that can be told apart: the default colours repeat from here
_PANEL = 4.0, 3.1  # inches


def partial(
    fit: AdditiveFit | Tuned,
    term: Term | str | int,
    *,
    target: int | None = None,
    at: Mapping[Column, Hashable] | None = None,
    rug: bool = True,
    too_far: float = 0.1,
    ax: Axes | None = None,
) -> Axes:
    """A term's partial effect ± 2 standard errors, on the scale of the link.

    It is a curve, one for each level of `by`, or a point for each level of a factor. A varying coefficient z·f(x) shows
    f(x), and random slopes the slopes. Over 20 levels are sorted: against normal quantiles, if they are random. A
    smooth of two columns is drawn as contours, without errors.

    Args:
        fit: of an additive model, or a result of `tune` on one.
        term: the term, its name, its position among the terms, or a column that no other term uses.
        target: which column of y, by default the first; or which class, by default all, or for contours the first.
        at: values at which to hold some of the term's columns. By default contours hold any third column at its
            median, and `by` at its first level. The title says so.
        rug: whether to mark where the data is.
        too_far: contours are left out where no row is this near, with both columns scaled to a range of 1.
        ax: where to draw.

    Returns:
        The Axes.

    >>> import jaxloo as jl
    >>> from matplotlib.figure import Figure
    >>> line = jl.fit(jl.additive({"dose": [0, 1, 2]}, [1, 3, 4], [jl.linear("dose")]))
    >>> partial(line, 0, ax=Figure().subplots()).get_xlabel()
    'dose'
    """
    return _draw(effect_of(sample_of(fit, target), term, at), rug, too_far, ax)


def terms(
    fit: AdditiveFit | Tuned,
    *,
    target: int | None = None,
    columns: int = 3,
    rug: bool = True,
    too_far: float = 0.1,
    figure: FigureBase | None = None,
) -> FigureBase:
    """`partial` for every term, each in a panel under its name and df. Contours get one for each level and class.

    Args:
        fit, target, rug, too_far: as for `partial`.
        columns: the most panels in a row.
        figure: an empty figure or subfigure to draw in. By default a new one is made, of a size to suit.

    Returns:
        The figure.

    >>> import jaxloo as jl
    >>> from matplotlib.figure import Figure
    >>> line = jl.fit(jl.additive({"dose": [0, 1, 2]}, [1, 3, 4], [jl.linear("dose")]))
    >>> [ax.get_title("left") for ax in terms(line, figure=Figure()).axes]
    ['linear(dose), df 1.0']
    """
    sample = sample_of(fit, target)
    model = effect_of(sample, 0, None).fit
    panels = [panel for term in range(len(model.terms)) for panel in _panels(effect_of(sample, term, None))]
    rows = math.ceil(len(panels) / check_count("columns", columns, 1))
    columns, df = math.ceil(len(panels) / rows), model.term_df
    if figure is None:
        figure = pyplot.figure(figsize=(_PANEL[0] * columns, _PANEL[1] * rows), layout="constrained")
    for place, effect in enumerate(panels, 1):
        ax, own = figure.add_subplot(rows, columns, place), np.ravel(df[effect.term.name])
        heading = f"{wrapped(effect.term.name)}, df {own[sample.columns[0] if len(own) > 1 else 0]:.1f}"
        _title(ax, heading, _draw(effect, rug, too_far, ax).get_title("left"))
    return figure


def _panels(effect: Effect) -> list[Effect]:
    if len(effect.drawn) < 2:
        return [effect]
    return [
        effect._replace(sample=effect.sample._replace(columns=(column,)), held={**effect.held, **level})
        for level, _ in effect.levels()
        for column in effect.sample.columns
    ]


def _title(ax: Axes, *lines: str) -> None:
    ax.set_title("\n".join(filter(None, lines)), loc="left", fontsize="medium", parse_math=False)


def _draw(effect: Effect, rug: bool, too_far: float, ax: Axes | None) -> Axes:
    if len(effect.drawn) == 2:
        return finish(_contours(_panels(effect)[0], rug, too_far, ax))
    ax = _curves(effect, rug, ax) if effect.drawn else draw_levels(effect, ax)
    if effect.held:
        _title(ax, wrapped(describe(effect.held)))
    return finish(ax)


def _curves(effect: Effect, rug: bool, ax: Axes | None) -> Axes:
    """Each level's curve spans its own data."""
    (column,), levels, classes = effect.drawn, effect.levels(), effect.sample.classes
    ax, distances, lines, names = axes(ax, column, effect.name), effect.distances(column), [], []
    is_crowded = len(levels) * len(effect.sample.columns) > _MOST_CURVES
    for level, rows in levels:
        x = effect.values(column, np.linspace(distances[rows].min(), distances[rows].max(), CURVE_POINTS))
        value, error = effect.at({column: x}, level)
        for j, (mean, reach) in enumerate(zip(value.T, 2 * error.T, strict=True)):
            lines += ax.plot(drawable(x), mean)
            names.append(
                ", ".join(filter(None, [*map(short, classes[j : j + 1]), "" if is_crowded else describe(level)]))
            )
            if is_crowded:
                lines[-1].set(color=f"C{j}", lw=0.8, alpha=0.6)
            else:
                ax.fill_between(drawable(x), mean - reach, mean + reach, color=lines[-1].get_color(), **BAND)
        if rug:
            colour = lines[-1].get_color() if level and not classes and not is_crowded else "0.2"
            draw_rug(ax, drawable(effect.values(column, distinct(distances[rows, None])[:, 0])), colour)
    shown = len(classes) if is_crowded else len(lines)
    if any(names[:shown]) and shown <= _MOST_CURVES:
        legend(ax, lines[:shown], names[:shown])
    return ax


def _contours(effect: Effect, rug: bool, too_far: float, ax: Axes | None) -> Axes:
    if not too_far > 0:
        raise ValueError(f"too_far must be positive, but is {too_far!r}.")
    ((_, rows),), data = effect.levels(), np.column_stack([effect.distances(column) for column in effect.drawn])
    low, span, data = data.min(axis=0), np.ptp(data, axis=0), distinct(data[rows])
    steps = np.linspace(0, 1, _SURFACE_POINTS)
    grid = np.stack(np.meshgrid(steps, steps), axis=-1).reshape(-1, 2)

    def in_units(points: np.ndarray) -> dict[Column, np.ndarray]:
        return {column: effect.values(column, x) for column, x in zip(effect.drawn, points.T, strict=True)}

    new, is_far = in_units(low + span * grid), KDTree((data - low) / span).query(grid)[0] > too_far
    value = np.ma.masked_array(effect.at(new, {})[0][:, 0], is_far)
    ax, square = axes(ax, *effect.drawn), [a.reshape(len(steps), -1) for a in (*map(drawable, new.values()), value)]
    filled = ax.contourf(*square, CONTOURS + 1, cmap="RdBu_r", norm=CenteredNorm())
    ax.contour(filled, colors="0.3", linewidths=0.3, linestyles="solid")
    ax.set_facecolor("0.88")  # the colours have white for zero
    ax.figure.colorbar(filled, ax=ax, label=effect.name)
    if rug:
        cloud(ax, *map(drawable, in_units(data).values()), color="k", ms=2.5)
    if title := ", ".join(filter(None, [*map(short, effect.sample.classes), describe(effect.held)])):
        _title(ax, wrapped(title))
    return ax
