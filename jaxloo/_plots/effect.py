"""A term's effect, as a function of what is drawn along the axes."""

import itertools
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np

from jaxloo._core.types import ArrayLike
from jaxloo._models.additive.protocol import Column, Term, parts_of
from jaxloo._models.additive.table import Table, key
from jaxloo._models.additive.terms import Slopes, Smooth
from jaxloo._plots.labels import listing, short
from jaxloo._plots.sample import Sample
from jaxloo._scores.additive_fit import AdditiveFit

Level = dict[Column, Hashable]  # a value for each column of a term's factors


class Effect(NamedTuple):
    sample: Sample
    fit: AdditiveFit
    term: Term
    held: Mapping[Column, Hashable]  # the columns that are not drawn, and their values

    @property
    def table(self) -> Table:
        return self.fit.predictor.table

    @property
    def multipliers(self) -> tuple[Column, ...]:
        """A column that only scales the effect. It is held at 1, which leaves its coefficient."""
        if isinstance(self.term, Slopes) and self.term.random:
            return self.term.numeric
        return self.term.times if isinstance(self.term, Smooth) else ()

    @property
    def drawn(self) -> list[Column]:
        return [column for column in self.term.numeric if column not in (*self.multipliers, *self.held)]

    @property
    def name(self) -> str:
        name = f"coefficient of {listing(self.multipliers)}" if self.multipliers else "partial effect"
        return name if self.fit.family is None else f"{name} (link scale)"

    def distances(self, column: Column) -> np.ndarray:
        """Along the column's axis, in the rows that count."""
        return np.asarray(self.table.rows.numbers[key(column)], float)[self.sample.counted]

    def values(self, column: Column, distances: np.ndarray) -> np.ndarray:
        return self.table.axes[key(column)].values_at(distances)

    def levels(self) -> list[tuple[Level, np.ndarray]]:
        """Each level that has data and agrees with `held`, and its counted rows. With no factor there is one."""
        groupings, counted = self.term.categorical, self.sample.counted
        codes = np.zeros(np.count_nonzero(counted), int)
        for grouping in groupings:
            codes = codes * len(self.table.levels[grouping]) + np.asarray(self.table.rows.codes[key(grouping)])[counted]
        labels = list(itertools.product(*(self.table.levels[grouping] for grouping in groupings)))
        order, levels = np.argsort(codes, kind="stable"), []
        for rows in np.split(order, np.flatnonzero(np.diff(codes[order])) + 1):
            level: Level = {}
            for grouping, label in zip(groupings, labels[codes[rows[0]]], strict=True):
                level.update(zip(parts_of(grouping), label if isinstance(grouping, tuple) else [label], strict=True))  # type: ignore[arg-type]
            if all(self.held.get(column, value) == value for column, value in level.items()):
                levels.append((level, rows))
        if not levels:
            raise ValueError(f"{self.term.name} has no data at {dict(self.held)}.")
        return levels

    def at(self, columns: Mapping[Column, ArrayLike], level: Level) -> tuple[np.ndarray, np.ndarray]:
        """The effect and its standard error, each (rows, classes or 1)."""
        ones = {c: self.values(c, np.ones(1) - self.table.axes[key(c)].origin)[0] for c in self.multipliers}
        rows = len(next(iter(columns.values())))
        new = {column: [value] * rows for column, value in {**self.held, **ones, **level}.items()} | dict(columns)
        value, error = map(self.sample.chosen, self.fit.partial(self.term, new))
        return value, error


def describe(level: Mapping[Column, Hashable]) -> str:
    return ", ".join(f"{short(c)} = {f'{a:.4g}' if isinstance(a, float) else short(a)}" for c, a in level.items())


def effect_of(sample: Sample, term: Term | str | int, at: Mapping[Column, Hashable] | None) -> Effect:
    if not isinstance(fit := sample.fit, AdditiveFit):
        raise TypeError("Partial effects need the fit of an additive model.")
    effect = Effect(sample, fit, fit.term(term), dict(at or {}))
    if unknown := [c for c in effect.held if c not in effect.term.columns or c in effect.multipliers]:
        raise ValueError(f"at can hold only the columns that {effect.term.name} is drawn over, but has {unknown}.")
    if not effect.drawn and not effect.term.categorical:
        raise ValueError(f"at holds every column of {effect.term.name}, which leaves nothing to draw.")
    medians = {c: effect.values(c, np.median(effect.distances(c), keepdims=True))[0] for c in effect.drawn[2:]}
    return effect._replace(held={**effect.held, **medians})
