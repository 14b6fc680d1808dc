"""An effect that has one number for each level."""

import numpy as np
from matplotlib.axes import Axes

from jaxloo._plots.canvas import GUIDE, axes, cloud
from jaxloo._plots.checks import normal_scores, spread_ranks
from jaxloo._plots.effect import Effect
from jaxloo._plots.labels import label_point, legend, listing, short, space_ticks

_MOST_NAMED = 20  # levels, which is as many lines of text as a small panel has
_MOST_CHARACTERS = 24  # that fit side by side under one
_ROOM_FOR_LEGEND = 0.4  # of the effects' range, since Matplotlib would lay a legend over error bars
_DODGE = 0.5  # of the gap between levels, which the classes share


def draw_levels(effect: Effect, ax: Axes | None) -> Axes:
    levels = [level for level, _ in effect.levels()]
    value, error = effect.at({column: [level[column] for level in levels] for column in levels[0]}, {})
    names, factor = [listing(level.values()) for level in levels], listing(levels[0])
    if len(names) <= _MOST_NAMED:
        ax, handles = _named(ax, factor, effect.name, names, value, error)
    else:
        x = f"{factor}: {'normal quantile' if effect.term.is_random else 'rank'}"
        handles = _sorted(ax := axes(ax, x, effect.name), effect.term.is_random, names, value, error)
    if effect.sample.classes:
        ax.margins(_ROOM_FOR_LEGEND)
        legend(ax, handles, list(map(short, effect.sample.classes)))
    return ax


def _named(
    ax: Axes | None, factor: str, effect: str, names: list[str], value: np.ndarray, error: np.ndarray
) -> tuple[Axes, list]:
    """Names that would not fit under the Axes go down its side."""
    places, count, handles = np.arange(len(names)), value.shape[1], []
    is_upright = len(names) * (1 + max(map(len, names))) <= _MOST_CHARACTERS
    ax = axes(ax, factor, effect) if is_upright else axes(ax, effect, factor)
    for j, (mean, reach) in enumerate(zip(value.T, 2 * error.T, strict=True)):
        own = places + _DODGE * (j - (count - 1) / 2) / count
        x, y, x_reach, y_reach = (own, mean, None, reach) if is_upright else (mean, own, reach, None)
        handles.append(ax.errorbar(x, y, y_reach, x_reach, fmt="o", markersize=4))
    (ax.axhline if is_upright else ax.axvline)(0, **GUIDE)
    ax.set(**{"xlim": (-0.5, len(names) - 0.5)} if is_upright else {"ylim": (len(names) - 0.5, -0.5)})
    (axis := ax.xaxis if is_upright else ax.yaxis).set_ticks(places, names, parse_math=False)
    space_ticks(axis)
    return ax, handles


def _sorted(ax: Axes, is_random: bool, names: list[str], value: np.ndarray, error: np.ndarray) -> list:
    """Normal random effects lie along a line. Only the two extremes are named, and of many only some have bars."""
    count, handles = len(names), []
    x, ranks = normal_scores(count) if is_random else np.arange(1.0, count + 1), spread_ranks(count)
    for mean, reach in zip(value.T, 2 * error.T, strict=True):
        order = np.argsort(mean)
        mean, reach = mean[order], reach[order]
        cloud(ax, x, mean, alpha=1)
        handles.append(ax.lines[-1])
        ax.vlines(x[ranks], (mean - reach)[ranks], (mean + reach)[ranks], handles[-1].get_color(), lw=0.6, alpha=0.4)
        for rank in (0, -1) if value.shape[1] == 1 else ():
            label_point(ax, names[order[rank]], x[rank], mean[rank])
    ax.axhline(0, **GUIDE)
    return handles
