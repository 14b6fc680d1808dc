"""The terms that a user lists."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from jaxloo._inputs import check_count, check_flag, read_labels


@dataclasses.dataclass(frozen=True)
class Margin:
    column: Hashable
    k: int
    cyclic: bool = False
    period: tuple[float, float] | None = None


@dataclasses.dataclass(frozen=True)
class Smooth:
    margins: tuple[Margin, ...]
    by: Hashable | None

    @property
    def columns(self) -> tuple[Hashable, ...]:
        return tuple(margin.column for margin in self.margins)

    @property
    def name(self) -> str:
        arguments = [*map(str, self.columns), *([] if self.by is None else [f"by={self.by}"])]
        return f"{'spline' if len(self.margins) == 1 else 'tensor'}({', '.join(arguments)})"


@dataclasses.dataclass(frozen=True)
class Slope:
    column: Hashable

    @property
    def name(self) -> str:
        return f"linear({self.column})"


@dataclasses.dataclass(frozen=True)
class Factor:
    column: Hashable
    random: bool = False
    levels: tuple[Any, ...] | None = None

    @property
    def name(self) -> str:
        return f"factor({self.column})"


Term = Smooth | Slope | Factor


def _column(column: Any) -> Hashable:
    if not isinstance(column, str | int | np.integer):
        raise TypeError(f"column must be one column's name or position, but is {column!r}.")
    return int(column) if isinstance(column, np.integer) else column


def spline(column: Any, k: int = 10, *, by: Any = None, cyclic: bool = False, period: Any = None) -> Smooth:
    """A P-spline: k cubic B-splines on even knots, with a penalty on their coefficients' second differences.

    Args:
        column: a column's name or position.
        k: at least 4.
        by: a factor's column, for a curve and a λ for each level. The levels' own means are added as
            `factor(by)` unless the terms list it. Numbers that look like a measurement are refused unless they do.
        cyclic: whether the curve's ends join.
        period: (start, end) of the cycle, such as (0, 24). It implies `cyclic`. The default is the data's range.
    """
    if period is not None:
        if np.shape(period) != (2,) or not -np.inf < period[0] < period[1] < np.inf:
            raise ValueError(f"period must be (start, end) with start < end, but is {period!r}.")
        period = (float(period[0]), float(period[1]))
    margin = Margin(_column(column), check_count("k", k, 4), check_flag("cyclic", cyclic) or period is not None, period)
    return Smooth((margin,), None if by is None else _column(by))


def tensor(*margins: Any, k: int | Sequence[int] = 5, by: Any = None) -> Term:
    """A tensor product of P-splines, with a λ for each margin.

    Args:
        margins: two or more columns, or `spline` terms (for a cyclic margin, say).
        k: the size of each margin that is given as a column, or one size for all.
        by: as for `spline`. A margin's own `by` applies to the whole tensor.
    """
    margins = tuple(margins[0]) if len(margins) == 1 and isinstance(margins[0], list | tuple) else margins
    sizes = np.full(len(margins), k).tolist() if np.ndim(k) == 0 else list(k)  # type: ignore[arg-type]
    if len(margins) < 2 or len(sizes) != len(margins):
        raise ValueError(f"tensor needs two or more columns and a k for each, but has {len(margins)} and k={k!r}.")
    smooths = [m if isinstance(m, Smooth) else spline(m, size) for m, size in zip(margins, sizes, strict=True)]
    factors = {None if by is None else _column(by), *(s.by for s in smooths)} - {None}
    if len(factors) > 1:
        raise ValueError(f"A tensor takes one by, but it and its margins have {sorted(factors, key=str)}.")
    term = Smooth(tuple(m for s in smooths for m in s.margins), factors.pop() if factors else None)
    if len(set(term.columns)) < len(term.columns):
        raise ValueError(f"tensor's columns must differ, but are {term.columns}.")
    return term


def linear(column: Any) -> Term:
    """An unpenalised slope."""
    return Slope(_column(column))


def factor(column: Any, *, random: bool = False, levels: Any = None) -> Term:
    """A mean for each distinct value of a column.

    Args:
        random: whether to shrink the means together as a random effect, with a λ of its own.
        levels: the values, if the column is traced. By default they are those in the data.
    """
    listed = None if levels is None else tuple(read_labels("levels", levels, len(levels))[0].tolist())
    return Factor(_column(column), check_flag("random", random), listed)
