"""What all the plots share: axes, bands, clouds of points and rugs."""

from collections.abc import Hashable
from typing import Any

import numpy as np
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter

from jaxloo._plots.labels import space_ticks, wrapped

CURVE_POINTS = 200  # smooth to the eye at a figure's usual size
CONTOURS = 13
BAND: dict[str, Any] = {"alpha": 0.2, "lw": 0}  # faint enough for others to show through
GUIDE: dict[str, Any] = {"color": "0.7", "lw": 0.8, "zorder": 1}
_RUG_HEIGHT = 0.03  # of the Axes
_RUG_PLACES = 1000  # along it; closer marks cannot be told apart
_FEW_POINTS = 200  # beyond which each is drawn smaller and fainter
_MOST_VECTOR_POINTS = 5000  # more are saved as an image, or a PDF would be slow to open


def axes(ax: Axes | None, x: Hashable, y: Hashable) -> Axes:
    ax = pyplot.gca() if ax is None else ax
    # Column names are text, even with dollar signs in them.
    ax.set_xlabel(wrapped(x), parse_math=False)
    ax.set_ylabel(wrapped(y), parse_math=False)
    return ax


def finish(ax: Axes) -> Axes:
    """Write dates briefly, and keep the ticks' labels apart."""
    for axis in (ax.xaxis, ax.yaxis):
        if isinstance(locator := axis.get_major_locator(), AutoDateLocator):
            axis.set_major_formatter(ConciseDateFormatter(locator, locator.tz))
    space_ticks(ax.xaxis)
    return ax


def drawable(values: np.ndarray) -> np.ndarray:
    """Matplotlib knows numbers and dates. Durations are drawn in seconds, and dates with a time zone in UTC."""
    if values.dtype == object:
        return np.array([date.replace(tzinfo=None) for date in values], "M8[us]")
    return values / np.timedelta64(1, "s") if values.dtype.kind == "m" else values


def cloud(ax: Axes, x: np.ndarray, y: np.ndarray, **style: Any) -> None:
    crowding = min(1, _FEW_POINTS / max(y.size, 1)) ** 0.25
    own = {"alpha": max(0.7 * crowding, 0.2), "ms": max(7 * crowding, 3.5), "mew": 0}
    ax.plot(x, y, ".", rasterized=y.size > _MOST_VECTOR_POINTS, **own | style)


def distinct(x: np.ndarray) -> np.ndarray:
    """The rows of x, (n, columns), that are far enough apart to be seen."""
    places = np.round(_RUG_PLACES * (x - x.min(axis=0)) / np.where((span := np.ptp(x, axis=0)) > 0, span, 1))
    return x[np.unique(places @ (_RUG_PLACES + 1.0) ** np.arange(x.shape[1]), return_index=True)[1]]


def draw_rug(ax: Axes, values: np.ndarray, colour: Any) -> None:
    marks = [[(x, 0), (x, _RUG_HEIGHT)] for x in ax.convert_xunits(values)]
    style = {"colors": colour, "linewidths": 0.5, "alpha": 0.6, "transform": ax.get_xaxis_transform()}
    ax.add_collection(LineCollection(marks, **style), autolim=False)
