"""Each term's columns of the model matrix, and its penalties.

A margin is written in the eigenvectors of its penalty: the constant, the straight line, then wiggles.
Every penalty is then diagonal, and every unpenalised column is a product of straight lines. A model is
made identifiable by keeping each such product once.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxloo._core.rows import map_rows
from jaxloo._core.tree import Tree, static
from jaxloo._linalg.arithmetic import divide
from jaxloo._models.additive.terms import Factor, Margin, Slope, Smooth, Term
from jaxloo._models.dense.penalties import Penalty

Levels = dict[Hashable, tuple[Any, ...]]


@functools.cache
def _eigenbasis(k: int, cyclic: bool) -> tuple[np.ndarray, np.ndarray]:
    identity = np.eye(k)
    differences = np.diff(np.vstack([identity, identity[:2]]) if cyclic else identity, 2, axis=0)
    _, s, vt = np.linalg.svd(differences)
    unpenalised = np.linalg.qr(np.vander(np.arange(k), 1 if cyclic else 2, increasing=True))[0]
    wiggles = k - unpenalised.shape[1]
    return np.hstack([unpenalised, vt[:wiggles][::-1].T]), np.r_[np.zeros(k - wiggles), s[:wiggles][::-1] ** 2]


def _b_spline(t: Array) -> Array:
    return (jnp.maximum(2 - jnp.abs(t), 0) ** 3 - 4 * jnp.maximum(1 - jnp.abs(t), 0) ** 3) / 6


def _margin_basis(margin: Margin, x: Array, low: Array, high: Array) -> Array:
    k, u = margin.k, ((x - low) / (high - low))[:, None]
    centres = jnp.arange(k, dtype=x.dtype)
    if margin.cyclic:
        splines = _b_spline((k * u - centres + k / 2) % k - k / 2)
    else:
        # The knots reach 0.1% beyond the data, as mgcv's do.
        position = (k - 3) * (u + 0.001) / 1.002
        inside = (k - 3) * (jnp.where(u < 0, 0, jnp.where(u > 1, 1, u)) + 0.001) / 1.002
        value, beyond = jax.jvp(lambda t: _b_spline(t + 1 - centres), (inside,), (position - inside,))
        splines = value + beyond
    return splines @ _eigenbasis(k, margin.cyclic)[0].astype(x.dtype)


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where a term sits in the model matrix."""

    term: Term
    start: int
    stop: int
    kept: tuple[tuple[int, ...], ...]  # for each level of `by`, which columns of the full basis
    levels: int


def size_of(terms: list[Term], levels: Levels) -> tuple[int, int]:
    """Upper bounds on the model matrix's columns and on the penalties' rows, without building either."""
    width = penalised = 0
    for term in terms:
        columns, penalties = _level_count(term, levels), int(isinstance(term, Factor) and term.random)
        if isinstance(term, Smooth):
            columns, penalties = columns * math.prod(m.k for m in term.margins), len(term.margins)
        width, penalised = width + columns, penalised + columns * penalties
    return width, penalised


def _level_count(term: Term, levels: Levels) -> int:
    column = term.by if isinstance(term, Smooth) else term.column if isinstance(term, Factor) else None
    return 1 if column is None else len(levels[column])


def lay_out(terms: list[Term], levels: Levels) -> tuple[tuple[Layout, ...], list[Penalty], tuple[str, ...]]:
    """The terms' layouts, the penalties and their names."""
    # Which levels of which factor each product of straight lines already covers; None for all rows.
    covered: set[tuple[frozenset[Hashable], Any, int]] = {
        (frozenset([t.column]), None, 0) for t in terms if isinstance(t, Slope)
    }
    kept_by_term = {}
    for smooth in sorted((t for t in terms if isinstance(t, Smooth)), key=lambda t: (t.by is not None, len(t.margins))):
        kept_by_term[smooth] = tuple(_kept(smooth, level, covered) for level in range(len(levels.get(smooth.by, [0]))))

    layouts, penalties, names, start = [], [], [], 0
    for term in terms:
        count = _level_count(term, levels)
        kept: tuple[tuple[int, ...], ...] = ((0,),)
        if isinstance(term, Smooth):
            kept, position = kept_by_term[term], start
            grids = np.meshgrid(*(_eigenbasis(m.k, m.cyclic)[1] for m in term.margins), indexing="ij")
            for level, columns in enumerate(kept):
                for margin, values in zip(term.margins, grids, strict=True):
                    penalties.append(
                        Penalty(np.diag(values.ravel()[list(columns)]), slice(position, position + len(columns)))
                    )
                    parts = [] if term.by is None else [levels[term.by][level]]
                    names.append(" ".join(map(str, [term.name, *parts, *[margin.column] * (len(grids) > 1)])))
                position += len(columns)
        elif isinstance(term, Factor):
            kept = (tuple(range(not term.random, count)),)
            if term.random:
                penalties.append(Penalty(np.eye(count), slice(start, start + count)))
                names.append(term.name)
        layouts.append(Layout(term, start, start + sum(map(len, kept)), kept, count))
        start = layouts[-1].stop
    return tuple(layouts), penalties, tuple(names)


def _kept(term: Smooth, level: int, covered: set[Any]) -> tuple[int, ...]:
    kept = []
    for column, index in enumerate(itertools.product(*(range(m.k) for m in term.margins))):
        if all(i < (1 if m.cyclic else 2) for i, m in zip(index, term.margins, strict=True)):
            lines = frozenset(m.column for i, m in zip(index, term.margins, strict=True) if i)
            # The levels' lines add up to the common one, so beside it the first level's is spare.
            if not lines or (lines, term.by, level) in covered or (level == 0 and (lines, None, 0) in covered):
                continue
            covered.add((lines, term.by, level))
        kept.append(column)
    return tuple(kept)


class Columns(Tree):
    """The data that terms use. Numbers are measured along their axes, and factors are coded."""

    numbers: dict[str, Array]
    codes: dict[str, Array]


def key(column: Hashable) -> str:
    """Names and positions alike, in a form that sorts."""
    return repr(column)


class Design(Tree):
    ranges: tuple[Any, ...]  # for each term, each margin's (low, high)
    level_means: tuple[Any, ...]  # for each term with `by`, (levels, width)
    layouts: tuple[Layout, ...] = static()

    def term(self, index: int, columns: Columns, dtype: Any) -> Array:
        layout = self.layouts[index]
        term = layout.term
        if isinstance(term, Slope):
            return columns.numbers[key(term.column)][:, None].astype(dtype)
        if isinstance(term, Factor):
            return _indicators(columns, term.column, layout.levels, dtype)[:, int(not term.random) :]
        basis = _smooth_basis(term, columns, self.ranges[index], dtype)
        if term.by is None:
            return _columns_of(basis, layout.kept[0])
        indicators, means = _indicators(columns, term.by, layout.levels, dtype), self.level_means[index]
        parts = [
            indicators[:, level, None] * _columns_of(basis - means[level], kept)
            for level, kept in enumerate(layout.kept)
        ]
        return jnp.concatenate(parts, axis=1)

    def matrix(self, columns: Columns, dtype: Any) -> Array:
        def of_rows(block: Columns) -> Array:
            return jnp.concatenate([self.term(i, block, dtype) for i in range(len(self.layouts))], axis=1)

        return map_rows(of_rows, columns, width=self.layouts[-1].stop)


def _columns_of(basis: Array, kept: tuple[int, ...]) -> Array:
    return basis[:, kept[0] :] if len(kept) == basis.shape[1] - kept[0] else basis[:, np.array(kept)]


def _indicators(columns: Columns, column: Hashable, levels: int, dtype: Any) -> Array:
    codes = columns.codes[key(column)]
    return jnp.where(codes[:, None] < 0, jnp.nan, jax.nn.one_hot(codes, levels, dtype=dtype))


def _smooth_basis(term: Smooth, columns: Columns, ranges: Any, dtype: Any) -> Array:
    margins = (
        _margin_basis(m, columns.numbers[key(m.column)].astype(dtype), *r)
        for m, r in zip(term.margins, ranges, strict=True)
    )
    return functools.reduce(lambda a, b: (a[:, :, None] * b[:, None]).reshape(len(a), a.shape[1] * b.shape[1]), margins)


def design_for(layouts: tuple[Layout, ...], columns: Columns, origins: dict[str, Array], w: Array) -> Design:
    """Place the knots, and centre each level's curve, on the rows of positive weight."""

    def extent(margin: Margin) -> tuple[Array, Array]:
        x, origin = columns.numbers[key(margin.column)], origins[key(margin.column)]
        if margin.period is not None:
            return (margin.period[0] - origin).astype(w.dtype), (margin.period[1] - origin).astype(w.dtype)
        return jnp.min(jnp.where(w > 0, x, jnp.inf)), jnp.max(jnp.where(w > 0, x, -jnp.inf))

    ranges, level_means = [], []
    for layout in layouts:
        term, means = layout.term, None
        ranges.append([extent(margin) for margin in term.margins] if isinstance(term, Smooth) else None)
        if isinstance(term, Smooth) and term.by is not None:
            shares = w * _indicators(columns, term.by, layout.levels, w.dtype).T
            means = divide(shares, jnp.sum(shares, axis=1, keepdims=True)) @ _smooth_basis(
                term, columns, ranges[-1], w.dtype
            )
        level_means.append(means)
    return Design(ranges=tuple(ranges), level_means=tuple(level_means), layouts=layouts)
