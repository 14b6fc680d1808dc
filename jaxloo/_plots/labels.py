"""Text that stays text, and finds room when it is drawn, whatever size the figure has by then."""

import itertools
import textwrap
from collections.abc import Hashable, Iterable, Sequence

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backend_bases import RendererBase
from matplotlib.text import Annotation, Text
from matplotlib.textpath import text_to_path
from matplotlib.ticker import Locator

from jaxloo._scores.summary import printable

_LONGEST = 28  # characters of a name; more would leave a panel no room for its data
_WIDEST = 34  # characters in a line of a title or an axis's label, which then stays within a small panel
_POINTS_PER_INCH = 72
_LINE, _GAP = 1.1, 0.9  # in ems: a label's height, and the space between two that are side by side
_MOST_AVOIDED = 5000  # points that a label keeps clear of; they mark out where the rest are
# Where a point's label may go, nearest first: rings of offsets, in points.
_OFFSETS = [
    (radius * np.cos(angle), radius * np.sin(angle))
    for radius in range(12, 150, 12)
    for angle in np.pi / 6 * np.arange(1, 13)
]


def short(name: Hashable) -> str:
    """On one line, with the middle cut from a long one, since names often share a start."""
    text, half = printable(name), _LONGEST // 2
    return text if len(text) <= _LONGEST else f"{text[:half]}…{text[1 - half :]}"


def wrapped(name: Hashable) -> str:
    return textwrap.fill(printable(name), _WIDEST)


def listing(names: Iterable[Hashable]) -> str:
    return ", ".join(map(short, names))


class Spaced(Locator):
    """Every k-th tick of another locator, for the least k at which their labels are apart."""

    axis: Axis

    def __init__(self, wanted: Locator) -> None:
        self.wanted = wanted

    def nonsingular(self, v0: float, v1: float) -> tuple[float, float]:
        return self.wanted.nonsingular(v0, v1)

    def __call__(self) -> Sequence[float]:
        ticks, axis, (low, high) = np.asarray(self.wanted(), float), self.axis, sorted(self.axis.get_view_interval())
        ticks, ax, is_level = ticks[(low <= ticks) & (ticks <= high)], axis.axes, axis is axis.axes.xaxis
        if len(ticks) < 2:
            return ticks.tolist()
        pixels = (ax.get_xaxis_transform() if is_level else ax.get_yaxis_transform()).transform(np.c_[ticks, ticks])
        places = pixels[:, 0 if is_level else 1] * _POINTS_PER_INCH / ax.figure.dpi
        font = axis.majorTicks[0].label1.get_fontproperties()

        def size(label: str) -> float:
            width, em = text_to_path.get_text_width_height_descent(label, font, False)[0], font.get_size_in_points()
            return width + _GAP * em if is_level else _LINE * em

        for step in range(1, len(ticks)):
            sizes = np.array([size(label) for label in axis.get_major_formatter().format_ticks(ticks[::step].tolist())])
            if (abs(np.diff(places[::step])) >= (sizes[1:] + sizes[:-1]) / 2).all():
                return ticks[::step].tolist()
        return ticks[:1].tolist()


def space_ticks(axis: Axis) -> None:
    if not isinstance(locator := axis.get_major_locator(), Spaced):
        axis.set_major_locator(Spaced(locator))


class _PointLabel(Annotation):
    """It takes the nearest place inside the Axes that covers no earlier label, and if it can no point."""

    def draw(self, renderer: RendererBase) -> None:
        assert isinstance(self.axes, Axes)
        labels = [text for text in self.axes.texts if isinstance(text, _PointLabel)]
        earlier = itertools.takewhile(lambda label: label is not self, labels)
        taken = [Text.get_window_extent(label, renderer) for label in earlier]
        points, frame = self.axes.transData.transform([label.xy for label in labels]), self.axes.bbox
        data = self.axes.transData.transform(np.concatenate([line.get_xydata() for line in self.axes.lines]))
        data = data[:: 1 + len(data) // _MOST_AVOIDED]

        def faults(offset: tuple[float, float]) -> tuple[int, bool, bool]:
            self.set_position(offset)
            self.update_positions(renderer)
            box = Text.get_window_extent(self, renderer).padded(renderer.points_to_pixels(2.0))  # type: ignore[arg-type]
            is_outside = frame.count_contains(box.corners()) < 4
            return box.count_overlaps(taken) + box.count_contains(points), is_outside, box.count_contains(data) > 0

        clear = next((offset for offset in _OFFSETS if not any(faults(offset))), None)
        self.set_position(clear or min(_OFFSETS, key=faults))
        super().draw(renderer)


def label_point(ax: Axes, text: str, x: float, y: float) -> None:
    leader = {"arrowstyle": "-", "color": "0.4", "lw": 0.5, "shrinkA": 0, "shrinkB": 2}
    label = _PointLabel(
        text, (x, y), _OFFSETS[0], textcoords="offset points", arrowprops=leader, parse_math=False, size="small"
    )
    label.set(ha="center", va="center", in_layout=False)
    ax.add_artist(label)


def legend(ax: Axes, handles: Sequence[Artist], names: Sequence[str]) -> None:
    box = ax.legend(handles, names, fontsize="small")
    box.set_in_layout(False)
    for text in box.get_texts():
        text.set_parse_math(False)
