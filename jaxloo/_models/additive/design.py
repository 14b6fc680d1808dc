"""The model matrix and its penalties, put together from those of the terms."""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from jaxloo._core.compiled import numpy_or_jit, prepare
from jaxloo._core.control import map_members
from jaxloo._core.precision import immediately
from jaxloo._core.rows import map_rows
from jaxloo._core.small import NUMPY_NUMBERS, as_small, in_numpy_if_on_host
from jaxloo._core.tree import Tree, is_concrete, is_numpy, namespace, stacked, static, unstacked
from jaxloo._core.types import Numbers, PyTree, T
from jaxloo._inputs.arrays import on_host
from jaxloo._models.additive.protocol import Covariates, Grouping, Levels, Lines, Term
from jaxloo._models.additive.table import Columns, key
from jaxloo._models.dense.penalties import Penalty


class Layout(NamedTuple):
    """Where a term sits in the model matrix."""

    term: Term
    counts: tuple[int, ...]  # of its factors' levels
    kept: tuple[range, ...]  # the stretches of its basis that the model matrix holds
    start: int
    apart: bool = False  # whether it is the large factor, which the matrix leaves out; it may hold a zero column

    @property
    def stop(self) -> int:
        return self.start + sum(map(len, self.kept))

    @property
    def span(self) -> slice:
        return slice(self.start, self.stop)

    def covariates(self, columns: Columns, dtype: np.dtype) -> Covariates:
        numbers = tuple(columns.numbers[key(column)].astype(dtype, copy=False) for column in self.term.numeric)
        codes = tuple(columns.codes[key(column)] for column in self.term.categorical)
        return Covariates(numbers=numbers, codes=codes, counts=self.counts, dtype=dtype)

    def matrix(self, learnt: PyTree, rows: Covariates) -> Array:
        if self.apart:
            return namespace(rows).zeros((len(rows.codes[0]), self.stop - self.start), rows.dtype)
        basis = self.term.basis(learnt, rows)
        return _joined([basis[:, stretch.start : stretch.stop] for stretch in self.kept] or [basis[:, :0]])

    def in_model(self, penalty: Penalty, width: int) -> Penalty:
        """A penalty on the term's basis of this width, as one on the model's columns."""
        places = np.full(width, -1)
        places[list(itertools.chain(*self.kept))] = np.arange(self.start, self.stop)
        places = places[slice(None) if penalty.columns is None else penalty.columns]
        return Penalty(penalty.block[np.ix_(places >= 0, places >= 0)], places[places >= 0])


def levels_of(term: Term, levels: Mapping[Grouping, Levels]) -> list[Levels]:
    return [levels[column] for column in term.categorical]


def lay_out(terms: Sequence[Term], levels: Mapping[Grouping, Levels], apart: Term | None) -> tuple[Layout, ...]:
    def complexity(term: Term) -> tuple[int, int, int]:
        return (
            len(term.columns) - len(term.numeric),
            len(term.numeric),
            term.size(levels_of(term, levels)).penalties_per_column,
        )

    lines = Lines()
    kept = {term: term.kept(levels_of(term, levels), lines) for term in sorted(terms, key=complexity)}
    if apart is not None:
        kept[apart] = range(not any(len(kept[term]) for term in terms if term != apart))  # a matrix needs a column
    layouts: list[Layout] = []
    for term in terms:
        counts, start = tuple(map(len, levels_of(term, levels))), layouts[-1].stop if layouts else 0
        layouts.append(Layout(term, counts, _stretches(kept[term]), start, term == apart))
    return tuple(layouts)


def _stretches(positions: Sequence[int]) -> tuple[range, ...]:
    pieces = np.split(np.asarray(positions), np.flatnonzero(np.diff(positions) != 1) + 1)
    return tuple(range(piece[0], piece[-1] + 1) for piece in pieces if len(piece))


class Run(Tree):
    """Adjacent terms that differ only in their columns, and so share one copy of the compiled code."""

    learnt: PyTree  # stacked along a leading axis
    layouts: tuple[Layout, ...] = static()

    def matrix(self, rows: Covariates) -> Array:
        """From the terms' covariates, stacked."""
        blocks = map_members(self.layouts[0].matrix, self.learnt, rows, axis=1)
        return blocks.reshape(len(blocks), self.layouts[-1].stop - self.layouts[0].start)


class Design(Tree):
    """The terms, with what they learnt from the data."""

    runs: tuple[Run, ...]

    @property
    def layouts(self) -> list[Layout]:
        return [layout for run in self.runs for layout in run.layouts]

    @property
    def width(self) -> int:
        return self.runs[-1].layouts[-1].stop

    def matrix(self, columns: Columns, dtype: np.dtype) -> Array:
        def of_rows(*blocks: Covariates) -> Array:
            return _joined([run.matrix(_transposed(rows)) for run, rows in zip(self.runs, blocks, strict=True)])

        stacks = (_transposed(_stacked_covariates(run.layouts, columns, dtype)) for run in self.runs)
        return map_rows(of_rows, *stacks, width=self.width)

    def each_term(self) -> Iterator[tuple[Layout, PyTree]]:
        """Each term's layout and what it learnt, in NumPy where that is concrete."""
        for run in self.runs:
            learnt = jax.tree.map(lambda a: on_host(a) if is_concrete(a) else a, run.learnt)
            yield from zip(run.layouts, unstacked(learnt, len(run.layouts)), strict=True)

    @property
    def apart(self) -> Layout | None:
        return next((layout for layout in self.layouts if layout.apart), None)

    def level_entries(self, columns: Columns, dtype: np.dtype) -> tuple[Array, Array]:
        """The large factor's code and value in each row. A level that is not allowed has the value NaN."""
        layout, learnt = next(pair for pair in self.each_term() if pair[0].apart)
        rows = layout.covariates(columns, dtype)
        return rows.codes[0].clip(0), namespace(rows).where(
            rows.codes[0] < 0, np.nan, layout.term.entries(learnt, rows)
        )

    def penalties(self, levels: Mapping[Grouping, Levels], select: bool) -> list[tuple[str, Penalty | None]]:
        """Each λ's name and penalty, which is None for the large factor."""
        penalties: list[tuple[str, Penalty | None]] = []
        for layout, learnt in self.each_term():
            if layout.apart:
                penalties.append((layout.term.name, None))
                continue
            term, own = layout.term, levels_of(layout.term, levels)
            width = term.size(own).width
            named = [(name, layout.in_model(penalty, width)) for name, penalty in term.penalties(learnt, own)]
            penalties += named + (_on_null_spaces(named) if select and term.is_smooth else [])
        return penalties

    def labels(self, levels: Mapping[Grouping, Levels], of_matrix: bool = False) -> tuple[str, ...]:
        """Of the coefficients, or of the model matrix, which leaves out the large factor."""
        labels = []
        for layout in self.layouts:
            own = layout.term.labels(levels_of(layout.term, levels))
            labels += own if layout.apart and not of_matrix else [own[j] for j in itertools.chain(*layout.kept)]
        return tuple(labels)

    def columns_of(self, chosen: Callable[[Term], bool]) -> np.ndarray:
        """A mask of the model matrix."""
        return np.concatenate([np.full(layout.stop - layout.start, chosen(layout.term)) for layout in self.layouts])


def _on_null_spaces(named: list[tuple[str, Penalty]]) -> list[tuple[str, Penalty]]:
    """For each curve of a smooth, whose penalties are diagonal, a ridge penalty on the columns that they leave."""
    penalties = []
    for columns, group in itertools.groupby(named, lambda pair: tuple(pair[1].columns)):  # type: ignore[arg-type]
        names, own = zip(*group, strict=True)
        if len(null := np.array(columns)[sum(np.diag(penalty.block) for penalty in own) == 0]):
            curve = names[0] if len(names) == 1 else names[0].rpartition(" ")[0]
            penalties.append((f"{curve} null space", Penalty(np.eye(len(null)), null)))
    return penalties


def learn_design(layouts: Sequence[Layout], columns: Columns, origins: Mapping[str, Numbers], w: Array) -> Design:
    """`origins` are those that the numeric columns are measured from."""

    def learn_run(alike: tuple[Layout, ...]) -> Run:
        term, own = alike[0].term, columns.used_by(*(layout.term for layout in alike))
        if not term.learns_on_host:
            return prepare(_learnt, *in_numpy_if_on_host((own, origins, w)), alike=alike)
        if not is_concrete(own):
            raise TypeError(f"{term.name} places its knots by the data, so its columns cannot be traced; use tensor.")
        counted = on_host(w) if is_concrete(w) else np.ones(len(w), w.dtype)
        return _learnt(jax.tree.map(on_host, own), origins, counted, alike)  # type: ignore[arg-type]

    def kind(layout: Layout) -> Hashable:
        return (
            layout
            if layout.term.learns_on_host
            else (layout.term.anonymous(), layout.counts, layout.kept, layout.apart)
        )

    return Design(runs=tuple(learn_run(tuple(alike)) for _, alike in itertools.groupby(layouts, kind)))


@numpy_or_jit("alike")
def _learnt(columns: Columns, origins: Mapping[str, Numbers], w: Array, alike: tuple[Layout, ...]) -> Run:
    rows = _stacked_covariates(alike, columns, w.dtype)
    starts = stacked([tuple(origins[key(column)] for column in layout.term.numeric) for layout in alike])
    return Run(learnt=map_members(functools.partial(alike[0].term.learn, w=w), rows, starts), layouts=alike)


def for_matrix_of(numbers: int, arrays: T) -> T:
    """The arrays, where a `numpy_or_jit` function should find them: the matrix's size decides, and not theirs."""
    if numbers < NUMPY_NUMBERS and (small := as_small(arrays)) is not None:
        return small
    with immediately():
        return jax.device_put(arrays) if is_numpy(arrays) else arrays


def _stacked_covariates(layouts: Sequence[Layout], columns: Columns, dtype: np.dtype) -> Covariates:
    return stacked([layout.covariates(columns, dtype) for layout in layouts])


def _transposed(stack: Covariates) -> Covariates:
    return jax.tree.map(lambda a: a.T, stack)


def _joined(blocks: Sequence[Array]) -> Array:
    return blocks[0] if len(blocks) == 1 else namespace(blocks).concatenate(blocks, axis=1)
