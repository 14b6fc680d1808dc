"""The terms that a user lists."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple

import numpy as np
from jax import Array

from jaxloo._core.tree import namespace
from jaxloo._core.types import ArrayLike, PyTree
from jaxloo._inputs import check_count, check_flag, read_labels
from jaxloo._linalg.arithmetic import divide
from jaxloo._models.additive.margins import Margin
from jaxloo._models.additive.protocol import (
    Column,
    Covariates,
    Grouping,
    Levels,
    Lines,
    Size,
    Term,
    parts_of,
    read_columns,
    row_products,
)
from jaxloo._models.dense.penalties import Penalty

_DEPENDENT = 1e-9  # the squared rest of a row of zeros and ones; an independent one keeps about 1/levels or more


def _by_level(name: str, levels: Levels) -> list[str]:
    return [f"{name}[{', '.join(map(str, level)) if isinstance(level, tuple) else level}]" for level in levels]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Slope(Term):
    @property
    def name(self) -> str:
        return f"linear({self.numeric[0]})"

    def size(self, levels: Sequence[Levels]) -> Size:
        return Size(1, 0)

    def basis(self, learnt: None, rows: Covariates) -> Array:
        return rows.numbers[0][:, None]

    def labels(self, levels: Sequence[Levels]) -> list[str]:
        return [self.name]

    def kept(self, levels: Sequence[Levels], lines: Lines) -> Sequence[int]:
        return [0] if lines.claim(self.numeric) else []


@dataclasses.dataclass(frozen=True, kw_only=True)
class ByLevel(Term):
    """A coefficient for each level."""

    random: bool = False

    @property
    def is_random(self) -> bool:
        return self.random

    def size(self, levels: Sequence[Levels]) -> Size:
        return Size(len(levels[0]), int(self.random))

    def penalties(self, learnt: PyTree, levels: Sequence[Levels]) -> list[tuple[str, Penalty]]:
        return [(self.name, Penalty(np.eye(len(levels[0]))))] if self.random else []

    def labels(self, levels: Sequence[Levels]) -> list[str]:
        return _by_level(self.name, levels[0])


@dataclasses.dataclass(frozen=True, kw_only=True)
class Slopes(ByLevel):
    @property
    def name(self) -> str:
        return f"linear({self.numeric[0]}, by={self.categorical[0]}{', random' * self.random})"

    @property
    def implied(self) -> tuple[Term, ...]:
        return () if self.random else (factor(self.categorical[0]),)

    def learn(self, rows: Covariates, origins: tuple[Array, ...], w: Array) -> Array:
        """Where each level's line crosses zero: at its mean x, or for random slopes at x = 0."""
        if self.random:
            return namespace((origins, w)).full(rows.counts[0], -origins[0], w.dtype)
        shares = w[None] * rows.indicators().T
        return divide(shares @ rows.numbers[0], shares.sum(axis=1))

    def basis(self, learnt: Array, rows: Covariates) -> Array:
        return rows.indicators() * (rows.numbers[0][:, None] - learnt[None])

    def entries(self, learnt: Array, rows: Covariates) -> Array:
        return rows.numbers[0] - learnt[0]

    def kept(self, levels: Sequence[Levels], lines: Lines) -> Sequence[int]:
        return [j for j in range(len(levels[0])) if self.random or lines.claim(self.numeric, self.categorical, j)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Factor(ByLevel):
    levels: Levels | None = None

    @property
    def name(self) -> str:
        return f"factor({', '.join(map(str, self.columns))})"

    @property
    def listed_levels(self) -> Mapping[Grouping, Levels]:
        return {} if self.levels is None else {self.categorical[0]: self.levels}

    def basis(self, learnt: None, rows: Covariates) -> Array:
        return rows.indicators()

    def kept(self, levels: Sequence[Levels], lines: Lines) -> Sequence[int]:
        if self.random:
            return range(len(levels[0]))
        coarser = [parts_of(other) for other in lines.factors if set(parts_of(other)) <= set(self.columns)]
        lines.factors.append(self.categorical[0])
        if not coarser:
            return range(1, len(levels[0]))  # the intercept is the first level
        return _beyond(levels[0], [[self.columns.index(column) for column in other] for other in coarser])


def _beyond(combinations: Levels, coarser: list[list[int]]) -> list[int]:
    """The combinations that need a coefficient beside those of some of their parts: all but the earliest."""
    labels = [[(i, *(level[j] for j in part)) for i, part in enumerate(coarser)] for level in combinations]  # type: ignore[index]
    places = {label: place for place, label in enumerate(dict.fromkeys(itertools.chain(*labels)))}
    spanned, needed = np.zeros((0, len(places))), []
    for position, own in enumerate(labels):
        row = np.bincount([places[label] for label in own], minlength=len(places)).astype(float)
        row -= spanned @ row @ spanned
        if row @ row < _DEPENDENT:
            needed.append(position)
        else:
            spanned = np.vstack([spanned, row / np.linalg.norm(row)])
    return needed


class Placement(NamedTuple):
    """Where the data puts a smooth."""

    ends: tuple[tuple[Array, Array], ...]  # of each margin
    level_means: Array | None  # (levels, width of one curve), which centre the curves of `by`
    origin: Array | None  # of the column that the curve multiplies


@dataclasses.dataclass(frozen=True, kw_only=True)
class Smooth(Term):
    """The tensor product of a margin for each numeric column: one curve, or one for each level of its factor.

    A last numeric column that has no margin multiplies the curve.
    """

    margins: tuple[Margin, ...]

    needs_range: ClassVar[bool] = True
    is_smooth: ClassVar[bool] = True

    @property
    def times(self) -> tuple[Column, ...]:
        return self.numeric[len(self.margins) :]

    @property
    def is_centred(self) -> bool:
        return not self.times

    @property
    def name(self) -> str:
        own = map(str, self.numeric[: len(self.margins)])
        arguments = [*own, *(f"times={z}" for z in self.times), *(f"by={by}" for by in self.categorical)]
        return f"{'spline' if len(self.margins) == 1 else 'tensor'}({', '.join(arguments)})"

    @property
    def implied(self) -> tuple[Term, ...]:
        return tuple(map(factor, self.categorical))

    def size(self, levels: Sequence[Levels]) -> Size:
        return Size(math.prod(map(len, levels)) * math.prod(margin.k for margin in self.margins), len(self.margins))

    def learn(self, rows: Covariates, origins: tuple[Array, ...], w: Array) -> Placement:
        ends = tuple(m.ends(x, origin, w) for m, x, origin in zip(self.margins, rows.numbers, origins, strict=False))
        if self.times or not self.categorical:
            return Placement(ends, None, origins[-1].astype(w.dtype) if self.times else None)
        shares = w[None] * rows.indicators().T
        return Placement(ends, divide(shares, shares.sum(axis=1, keepdims=True)) @ self._curve(ends, rows), None)

    def basis(self, learnt: Placement, rows: Covariates) -> Array:
        curve = self._curve(learnt.ends, rows)
        if learnt.origin is not None:
            curve = curve * (rows.numbers[-1] + learnt.origin)[:, None]
        if learnt.level_means is None:
            return row_products(rows.indicators(), curve) if self.categorical else curve
        by_level = rows.indicators()[:, :, None] * (curve[:, None] - learnt.level_means[None])
        return by_level.reshape(len(curve), learnt.level_means.size)

    def _curve(self, ends: tuple[tuple[Array, Array], ...], rows: Covariates) -> Array:
        margins = (m.basis(x, *pair) for m, x, pair in zip(self.margins, rows.numbers, ends, strict=False))
        return functools.reduce(row_products, margins)

    def labels(self, levels: Sequence[Levels]) -> list[str]:
        curves = _by_level(self.name, levels[0]) if levels else [self.name]
        return [f"{curve}.{j}" for curve in curves for j in range(math.prod(margin.k for margin in self.margins))]

    def penalties(self, learnt: Placement, levels: Sequence[Levels]) -> list[tuple[str, Penalty]]:
        diagonals, penalties = np.meshgrid(*(margin.eigenvalues for margin in self.margins), indexing="ij"), []
        for position, level in enumerate(itertools.product(*levels)):
            for column, diagonal in zip(self.numeric, diagonals, strict=False):
                name = " ".join(map(str, [self.name, *level, *([column] if len(self.margins) > 1 else [])]))
                span = slice(position * diagonal.size, (position + 1) * diagonal.size)
                penalties.append((name, Penalty(np.diag(diagonal.ravel()), span)))
        return penalties

    def kept(self, levels: Sequence[Levels], lines: Lines) -> Sequence[int]:
        def is_needed(level: int, *orders: int) -> bool:
            if any(order >= margin.unpenalised for order, margin in zip(orders, self.margins, strict=True)):
                return True
            return lines.claim([*itertools.compress(self.numeric, orders), *self.times], self.categorical, level)

        columns = np.ndindex(math.prod(map(len, levels)), *(margin.k for margin in self.margins))
        return [position for position, column in enumerate(columns) if is_needed(*column)]


def spline(
    column: Column,
    k: int = 10,
    *,
    by: Column | None = None,
    times: Column | None = None,
    cyclic: bool = False,
    period: ArrayLike = None,
) -> Smooth:
    """A P-spline: ΣβⱼBⱼ(x) over k cubic B-splines on even knots, with the penalty λ·Σ(βⱼ₋₁ − 2βⱼ + βⱼ₊₁)².

    Args:
        column: a column's name or position.
        k: at least 4.
        by: a factor's column, for a curve and a λ for each level. The levels' own means are added as
            `factor(by)` unless the terms list it. Numbers that look like a measurement are refused unless they do.
        times: a numeric column z, for the varying coefficient z·f(x). Its effect is not centred.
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
    numeric = read_columns(column, *([] if times is None else [times]))
    if len(set(numeric)) < len(numeric):
        raise ValueError(f"times must be another column than the spline's own, but both are {column!r}.")
    margin = Margin(check_count("k", k, 4), check_flag("cyclic", cyclic) or period is not None, period)
    return Smooth(numeric=numeric, categorical=() if by is None else read_columns(by), margins=(margin,))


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
    if any(smooth.times for smooth in smooths):
        raise ValueError("A tensor's margin cannot take times; list that column as a margin of its own.")
    factors = {*(() if by is None else read_columns(by)), *(column for s in smooths for column in s.categorical)}
    if len(factors) > 1:
        raise ValueError(f"A tensor takes one by, but it and its margins have {sorted(factors, key=str)}.")
    numeric = tuple(column for s in smooths for column in s.numeric)
    if len(set(numeric)) < len(numeric):
        raise ValueError(f"tensor's columns must differ, but are {numeric}.")
    return Smooth(numeric=numeric, categorical=tuple(factors), margins=tuple(m for s in smooths for m in s.margins))


def linear(column: Column, *, by: Column | None = None, random: bool = False) -> Term:
    """An unpenalised slope, β·x.

    Args:
        column: a column's name or position.
        by: a factor's column, for a slope for each level. Unless they are random, `factor(by)` is added too.
        random: whether to shrink those slopes towards zero, by a penalty λ·Σβ² of their own. List `linear(column)` too,
            for a common slope. The lines meet at x = 0, so centre x if that is far from the data.

    Returns:
        A term for `additive`.

    >>> import jaxloo as jl
    >>> jl.linear("dose").name
    'linear(dose)'
    """
    if by is not None:
        return Slopes(numeric=read_columns(column), categorical=read_columns(by), random=check_flag("random", random))
    if random:
        raise ValueError("random=True needs by, the factor whose levels get the slopes.")
    return Slope(numeric=read_columns(column))


def factor(column: Column | Sequence[Column], *, random: bool = False, levels: ArrayLike = None) -> Term:
    """A mean for each distinct value of a column.

    Args:
        column: a column's name or position, or a list of them for each combination that occurs.
        random: whether to shrink the means together as a random effect, by a penalty λ·Σβ² of its own. It is then
            reported uncentred, and is zero for a level never seen.
        levels: the values, if the column is traced. By default they are those in the data.

    Returns:
        A term for `additive`.

    >>> import jaxloo as jl
    >>> jl.factor("school", random=True).name
    'factor(school)'
    """
    listed = None if levels is None else tuple(read_labels("levels", levels, len(levels))[0].tolist())
    columns = read_columns(*(column if isinstance(column, list | tuple) else [column]))
    if not columns or len(set(columns)) < len(columns) or (len(columns) > 1 and listed):
        raise ValueError(f"factor takes one column, or different ones and no levels, but has {column!r}.")
    grouping = columns if len(columns) > 1 else columns[0]
    return Factor(categorical=(grouping,), random=check_flag("random", random), levels=listed)
