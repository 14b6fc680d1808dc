"""The terms that a user lists."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple

import numpy as np
from jax import Array

from jaxloo._core.types import ArrayLike
from jaxloo._inputs import check_count, check_flag, read_labels
from jaxloo._linalg.arithmetic import divide
from jaxloo._models.additive.margins import Margin
from jaxloo._models.additive.protocol import Column, Covariates, Levels, Lines, Size, Term, row_products
from jaxloo._models.dense.penalties import Penalty


@dataclasses.dataclass(frozen=True, kw_only=True)
class Slope(Term):
    @property
    def name(self) -> str:
        return f"linear({self.numeric[0]})"

    def size(self, levels: Sequence[Levels]) -> Size:
        return Size(1, 0)

    def basis(self, learnt: None, rows: Covariates) -> Array:
        return rows.numbers[0][:, None]

    def kept(self, levels: Sequence[Levels], lines: Lines) -> Sequence[int]:
        return [0] if lines.claim(self.numeric) else []


@dataclasses.dataclass(frozen=True, kw_only=True)
class Factor(Term):
    random: bool = False
    levels: Levels | None = None

    @property
    def name(self) -> str:
        return f"factor({self.categorical[0]})"

    @property
    def listed_levels(self) -> Mapping[Column, Levels]:
        return {} if self.levels is None else {self.categorical[0]: self.levels}

    def size(self, levels: Sequence[Levels]) -> Size:
        return Size(len(levels[0]), int(self.random))

    def basis(self, learnt: None, rows: Covariates) -> Array:
        return rows.indicators()

    def penalties(self, learnt: None, levels: Sequence[Levels]) -> list[tuple[str, Penalty]]:
        return [(self.name, Penalty(np.eye(len(levels[0]))))] if self.random else []

    def kept(self, levels: Sequence[Levels], lines: Lines) -> Sequence[int]:
        return range(0 if self.random else 1, len(levels[0]))  # the intercept is a fixed factor's first level


class Placement(NamedTuple):
    """Where the data puts a smooth."""

    ends: tuple[tuple[Array, Array], ...]  # of each margin
    level_means: Array | None  # (levels, width of one curve), which centre the curves of `by`


@dataclasses.dataclass(frozen=True, kw_only=True)
class Smooth(Term):
    """The tensor product of a margin for each numeric column: one curve, or one for each level of its factor."""

    margins: tuple[Margin, ...]

    needs_range: ClassVar[bool] = True

    @property
    def name(self) -> str:
        arguments = [*map(str, self.numeric), *(f"by={by}" for by in self.categorical)]
        return f"{'spline' if len(self.margins) == 1 else 'tensor'}({', '.join(arguments)})"

    @property
    def implied(self) -> tuple[Term, ...]:
        return tuple(map(factor, self.categorical))

    def size(self, levels: Sequence[Levels]) -> Size:
        return Size(math.prod(map(len, levels)) * math.prod(margin.k for margin in self.margins), len(self.margins))

    def learn(self, rows: Covariates, origins: tuple[Array, ...], w: Array) -> Placement:
        ends = tuple(m.ends(x, origin, w) for m, x, origin in zip(self.margins, rows.numbers, origins, strict=True))
        if not self.categorical:
            return Placement(ends, None)
        shares = w[None] * rows.indicators().T
        return Placement(ends, divide(shares, shares.sum(axis=1, keepdims=True)) @ self._curve(ends, rows))

    def basis(self, learnt: Placement, rows: Covariates) -> Array:
        curve = self._curve(learnt.ends, rows)
        if learnt.level_means is None:
            return curve
        by_level = rows.indicators()[:, :, None] * (curve[:, None] - learnt.level_means[None])
        return by_level.reshape(len(curve), learnt.level_means.size)

    def _curve(self, ends: tuple[tuple[Array, Array], ...], rows: Covariates) -> Array:
        margins = (m.basis(x, *pair) for m, x, pair in zip(self.margins, rows.numbers, ends, strict=True))
        return functools.reduce(row_products, margins)

    def penalties(self, learnt: Placement, levels: Sequence[Levels]) -> list[tuple[str, Penalty]]:
        diagonals, penalties = np.meshgrid(*(margin.eigenvalues for margin in self.margins), indexing="ij"), []
        for position, level in enumerate(itertools.product(*levels)):
            for column, diagonal in zip(self.numeric, diagonals, strict=True):
                name = " ".join(map(str, [self.name, *level, *([column] if len(self.margins) > 1 else [])]))
                span = slice(position * diagonal.size, (position + 1) * diagonal.size)
                penalties.append((name, Penalty(np.diag(diagonal.ravel()), span)))
        return penalties

    def kept(self, levels: Sequence[Levels], lines: Lines) -> Sequence[int]:
        def is_needed(level: int, *orders: int) -> bool:
            if any(order >= margin.unpenalised for order, margin in zip(orders, self.margins, strict=True)):
                return True
            return lines.claim(list(itertools.compress(self.numeric, orders)), self.categorical, level)

        columns = np.ndindex(math.prod(map(len, levels)), *(margin.k for margin in self.margins))
        return [position for position, column in enumerate(columns) if is_needed(*column)]


def _columns(*columns: Column) -> tuple[Column, ...]:
    for column in columns:
        if not isinstance(column, str | int | np.integer):
            raise TypeError(f"column must be one column's name or position, but is {column!r}.")
    return tuple(int(column) if isinstance(column, np.integer) else column for column in columns)


def spline(
    column: Column, k: int = 10, *, by: Column | None = None, cyclic: bool = False, period: ArrayLike = None
) -> Smooth:
    """A P-spline: ΣβⱼBⱼ(x) over k cubic B-splines on even knots, with the penalty λ·Σ(βⱼ₋₁ − 2βⱼ + βⱼ₊₁)².

    Args:
        column: a column's name or position.
        k: at least 4.
        by: a factor's column, for a curve and a λ for each level. The levels' own means are added as
            `factor(by)` unless the terms list it. Numbers that look like a measurement are refused unless they do.
        cyclic: whether the curve's ends join.
        period: (start, end) of the cycle, such as (0, 24). It implies `cyclic`. The default is the data's range.

    Returns:
        A term for `additive`.

    References:
        Eilers and Marx (1996), as in mgcv's `s(x, bs="ps")`.

    >>> import jaxloo as jl
    >>> jl.spline("hour", period=(0, 24), by="city").name
    'spline(hour, by=city)'
    """
    if period is not None:
        if np.shape(period) != (2,) or not -np.inf < period[0] < period[1] < np.inf:
            raise ValueError(f"period must be (start, end) with start < end, but is {period!r}.")
        period = (float(period[0]), float(period[1]))
    numeric = _columns(column)
    margin = Margin(check_count("k", k, 4), check_flag("cyclic", cyclic) or period is not None, period)
    return Smooth(numeric=numeric, categorical=() if by is None else _columns(by), margins=(margin,))


def tensor(*margins: Column | Smooth, k: int | Sequence[int] = 5, by: Column | None = None) -> Smooth:
    """A tensor product of P-splines, Σβᵢⱼ·Bᵢ(x)·Bⱼ(z), with a λ for the second differences along each margin.

    Args:
        margins: two or more columns, or `spline` terms (for a cyclic margin, say).
        k: the size of each margin that is given as a column, or one size for all.
        by: as for `spline`. A margin's own `by` applies to the whole tensor.

    Returns:
        A term for `additive`.

    >>> import jaxloo as jl
    >>> jl.tensor("depth", jl.spline("angle", 6, period=(0, 360))).name
    'tensor(depth, angle)'
    """
    margins = tuple(margins[0]) if len(margins) == 1 and isinstance(margins[0], list | tuple) else margins
    sizes = np.full(len(margins), k).tolist() if np.ndim(k) == 0 else list(k)  # type: ignore[arg-type]
    if len(margins) < 2 or len(sizes) != len(margins):
        raise ValueError(f"tensor needs two or more columns and a k for each, but has {len(margins)} and k={k!r}.")
    smooths = [m if isinstance(m, Smooth) else spline(m, size) for m, size in zip(margins, sizes, strict=True)]
    factors = {*(() if by is None else _columns(by)), *(column for s in smooths for column in s.categorical)}
    if len(factors) > 1:
        raise ValueError(f"A tensor takes one by, but it and its margins have {sorted(factors, key=str)}.")
    numeric = tuple(column for s in smooths for column in s.numeric)
    if len(set(numeric)) < len(numeric):
        raise ValueError(f"tensor's columns must differ, but are {numeric}.")
    return Smooth(numeric=numeric, categorical=tuple(factors), margins=tuple(m for s in smooths for m in s.margins))


def linear(column: Column) -> Term:
    """An unpenalised slope, β·x.

    Args:
        column: a column's name or position.

    Returns:
        A term for `additive`.

    >>> import jaxloo as jl
    >>> jl.linear("dose").name
    'linear(dose)'
    """
    return Slope(numeric=_columns(column))


def factor(column: Column, *, random: bool = False, levels: ArrayLike = None) -> Term:
    """A mean for each distinct value of a column.

    Args:
        column: a column's name or position.
        random: whether to shrink the means together as a random effect, by a penalty λ·Σβ² of its own.
        levels: the values, if the column is traced. By default they are those in the data.

    Returns:
        A term for `additive`.

    >>> import jaxloo as jl
    >>> jl.factor("school", random=True).name
    'factor(school)'
    """
    listed = None if levels is None else tuple(read_labels("levels", levels, len(levels))[0].tolist())
    return Factor(categorical=_columns(column), random=check_flag("random", random), levels=listed)
