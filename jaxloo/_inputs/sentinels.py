"""Cells such as 1e20 that stand for a missing value.

A fit keeps about 16 − log₁₀(cell/spread of the rest of its column) digits. What sets a sentinel apart from a
heavy tail is the gap below it, and what sets it apart from a softmax's largest entry is its size.
"""

from collections.abc import Iterator

import numpy as np
from jax import Array

from jaxloo._inputs.frames import Names, place
from jaxloo._linalg.arithmetic import masked

RATIO = 1e9  # of a cell to the spread of the rest, which leaves seven digits
_LEAST_CODE = 999.0  # no smaller cell is a sentinel, whatever the column's units
_SMALL_CODE_ALLOWANCE = 100  # a code such as 999999, in a column of small units, passes while five digits are left
_LEAST_REPEATED_CODE = 1e14  # a smaller one, among cells that are all equal, is a dummy in odd units and fits well
_MOST_CODES = 3  # different ones in a column, unless they are a small share of its values
_WIDEST_MEASUREMENT = 1e3  # its range over that of evenly spaced values; a bump's tail spans far more
_SAMPLE_ROWS = 16  # enough to bound a column's spread from below, and few enough to cost nothing beside a pass


def sample_of(rows: np.ndarray | range) -> np.ndarray:
    """A few of these row numbers, evenly spread."""
    return np.asarray(rows[:: -(-len(rows) // _SAMPLE_ROWS) or 1], np.int32)


def could_hold_sentinel(lengths: np.ndarray) -> np.ndarray:
    """Which columns of these Euclidean lengths are long enough. A length that is not finite counts."""
    return np.flatnonzero(~(lengths < _LEAST_CODE))


def suspects(lengths: np.ndarray, sample: np.ndarray) -> np.ndarray:
    """The columns that are too long for the spread in a sample of their rows. No others need a closer look."""
    columns = could_hold_sentinel(lengths)
    with np.errstate(all="ignore"):
        gaps = np.diff(np.sort(sample[:, columns].astype(np.float64), axis=0), axis=0)
        least = np.min(gaps, axis=0, where=gaps > 0, initial=np.inf)
        # Among few distinct values, even the least gap may be one to a sentinel.
        spread = np.where(np.count_nonzero(gaps > 0, axis=0) > _MOST_CODES, least, np.minimum(least, 1))
        # The half allows for a cell's distance from the rest being more than its size.
        return columns[~(lengths[columns] < RATIO * spread / 2)]


@np.errstate(all="ignore")
def far_cells(column: np.ndarray, ratio: float = RATIO) -> np.ndarray:
    """Which of these finite numbers are sentinels."""
    column, nothing = column.astype(np.float64, copy=False), np.zeros(len(column), bool)
    if len(column) <= 2 or np.ptp(column) < _LEAST_CODE:
        return nothing
    # Each distinct value counts once, so a code is found even if it fills most of the column.
    values = np.unique(column)
    count = len(values)
    centre = min(values[(count - 1) // 2], values[count // 2], key=abs)
    if count == 2:
        far = column != centre
        least = ratio * max(abs(centre), 1) if far.sum() == 1 else max(ratio * abs(centre), _LEAST_REPEATED_CODE)
        return far if np.ptp(values) >= least else nothing
    distances = np.sort(np.abs(values - centre))
    # Sentinels may be up to a quarter of the distinct values, or a few of them if that is at most half.
    first = count - max(count // 4, min(count // 2, _MOST_CODES))
    spread, beyond = distances[first - 1 : -1], distances[first:]  # the two sides of each gap that may set them apart
    even_range = count * np.partition(np.diff(values), count // 4)[count // 4]  # at the lower quartile of the steps
    measured = (count > 2 * _MOST_CODES) & (spread <= _WIDEST_MEASUREMENT * even_range)
    least = np.where(measured, np.clip(_SMALL_CODE_ALLOWANCE * ratio * spread, _LEAST_CODE, ratio), ratio)
    gaps = np.flatnonzero(beyond >= np.maximum(ratio * spread, least))
    return np.abs(column - centre) > spread[gaps[0]] if len(gaps) else nothing


def plainly_holds_sentinel(matrix: Array, counted: Array) -> Array:
    """`far_cells` for traced data, without a sort: most of some column is tiny beside a huge cell, yet not zero."""
    sizes = masked(abs(matrix), counted[:, None])
    largest = sizes.max(axis=0)
    tiny = (sizes < largest[None] / RATIO) & (sizes > 0)
    return ((largest >= RATIO) & (2 * tiny.sum(axis=0) >= (sizes > 0).sum(axis=0))).any()


def sentinel_error(name: str, value: float, index: tuple[int, ...], names: Names) -> ValueError:
    return ValueError(
        f"{name} has {value:g}{place(index, names)}, so far from the other values that a fit would lose their "
        "digits. If it stands for a missing value, give its row weight zero, or replace it."
    )


class StreamCheck:
    """Looks for sentinels chunk by chunk. A few early rows are kept, so that a chunk full of one is found too."""

    def __init__(self, width: int, names: Names) -> None:
        self.names, self.lengths = names, np.zeros(width)
        self.early, self.early_rows = np.empty((0, width)), np.empty(0, int)

    def note(self, lengths: np.ndarray) -> None:
        """Take in the lengths of a piece's columns."""
        self.lengths = np.hypot(self.lengths, lengths)

    def check(self, X: np.ndarray, weights: np.ndarray, start: int) -> None:
        rows = np.flatnonzero(weights)
        sample = sample_of(rows)
        for j, column in self._suspects(X, rows, sample):
            if (far := far_cells(column)).any():
                row = np.r_[self.early_rows, start + rows][far.argmax()]
                raise sentinel_error("X", column[far.argmax()], (int(row), j), self.names)
        if not len(self.early):
            self.early, self.early_rows = X[sample], start + sample.astype(int)

    def _suspects(self, X: np.ndarray, rows: np.ndarray, sample: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        for j in suspects(self.lengths, np.vstack([self.early, X[sample]])).tolist():
            yield j, np.r_[self.early[:, j], X[rows, j]]
