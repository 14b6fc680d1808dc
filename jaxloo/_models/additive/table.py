"""The columns that the terms use, from an array, a data frame or a dict."""

import functools
import operator
from collections.abc import Hashable, Iterable, Mapping, Sequence, Sized
from numbers import Number
from typing import TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxloo._contract.data import Data, observe
from jaxloo._core.tree import Tree, is_concrete, static
from jaxloo._core.types import ArrayLike, Numbers
from jaxloo._inputs import (
    Names,
    as_frame,
    check_aligned,
    column_names,
    index_digest,
    is_categorical,
    own,
    read_labels,
    read_response,
)
from jaxloo._inputs.axis import Axis, read_covariate
from jaxloo._inputs.float32 import check_not_flattened
from jaxloo._inputs.frames import as_series
from jaxloo._models.additive.protocol import Column, Grouping, Levels, Term, parts_of

RawColumns: TypeAlias = dict[Hashable, ArrayLike]


def key(column: Grouping) -> str:
    """Names and positions alike, in a form that sorts."""
    return repr(column)


class Columns(Tree):
    """Numbers measured along their axes, and factors coded, each under its `key`."""

    numbers: dict[str, Array]
    codes: dict[str, Array]

    def __len__(self) -> int:
        return len(jax.tree.leaves(self)[0])

    def used_by(self, *terms: Term) -> "Columns":
        numeric, categorical = ([key(column) for column in used] for used in _columns_used(terms))
        return Columns(numbers={c: self.numbers[c] for c in numeric}, codes={c: self.codes[c] for c in categorical})


class Table(Tree):
    """The rows that a model was fitted on, and how to read more like them."""

    rows: Columns
    incomplete: Numbers | None  # as in `Data`
    axes: dict[str, Axis]
    factors: tuple[tuple[Grouping, Levels], ...] = static()
    names: Names = static()  # the frame's, if the data was one

    @property
    def levels(self) -> dict[Grouping, Levels]:
        return dict(self.factors)

    def read(self, new: ArrayLike, terms: Sequence[Term]) -> Columns:
        """These terms' columns of new data, which may be just the values if they have one."""
        numeric, categorical = _columns_used(terms)
        used, frame = list(dict.fromkeys(column for term in terms for column in term.columns)), as_frame(new)
        strict = _columns_used([term for term in terms if not term.is_random])[1]
        if len(used) == 1 and frame is None and not isinstance(new, Mapping) and np.ndim(new) == 1:
            raw: RawColumns = {used[0]: new}
        else:
            raw = read_table("new", new)
            if self.names is not None and frame is not None:  # a position means the column that stood there
                stood = {c: c if c in self.names else self.names[c] for c in used}  # type: ignore[index]
                raw = _select("new", raw, list(stood.values()))
                raw = {c: raw[stood[c]] for c in used}
        raw = _select("new", raw, used)
        return Columns(
            numbers={key(c): self.axes[key(c)].measure(f"Column {c!r}", raw[c]) for c in numeric},  # type: ignore[misc]
            codes={key(c): _read_factor(c, raw, self.levels[c], lenient=c not in strict)[1] for c in categorical},  # type: ignore[misc]
        )

    def filled(self, columns: Columns, rows: int) -> Columns:
        """With zeros for the columns that are absent."""
        blank = jax.tree.map(lambda a: np.zeros(rows, a.dtype), self.rows)
        return Columns(numbers=blank.numbers | columns.numbers, codes=blank.codes | columns.codes)


def read_data(
    data: ArrayLike, y: ArrayLike, weights: ArrayLike, listed: list[Term], implied: list[Term]
) -> tuple[Table, Data]:
    """Check the terms' columns, y and the weights, and put them in one float type."""
    terms = listed + implied
    numeric, categorical = _columns_used(terms)
    raw = _select("data", read_table("data", data), [column for term in terms for column in term.columns])
    arguments = {**{f"column {c!r}": values for c, values in raw.items()}, "y": y, "weights": weights}
    check_aligned(arguments)
    given = read_response(y, weights, len(next(iter(raw.values()))))
    given = given._replace(index_digest=index_digest(*arguments.values()))

    numbers = {key(c): read_covariate(f"Column {c!r}", raw[c], given.weights) for c in numeric}
    levels, codes = {c: own_levels for term in terms for c, own_levels in term.listed_levels.items()}, {}
    for c in categorical:
        levels[c], codes[key(c)] = _read_factor(c, raw, levels.get(c), given.weights)
    for c in dict.fromkeys(column for term in implied for column in term.columns):
        _check_not_measured(c, raw[c], levels[c])
    for c in _columns_used([term for term in terms if term.needs_range])[0]:
        _check_range(c, numbers[key(c)].distances, given.weights)

    incomplete = None
    if given.weights is not None:
        incomplete = _any_of([*(x.incomplete for x in numbers.values()), *(code < 0 for code in codes.values())])
        codes = {name: code.clip(0) for name, code in codes.items()}
    observed = observe(given, *(x.given for x in numbers.values()), incomplete=incomplete, others=codes)
    check_not_flattened({f"Column {name}": x.given for name, x in numbers.items()}, observed.weights)
    distances = {name: own(x.distances, observed.dtype) for name, x in numbers.items()}
    table = Table(
        rows=Columns(numbers=distances, codes=codes),  # type: ignore[arg-type]
        incomplete=incomplete,
        axes={name: x.axis for name, x in numbers.items()},
        factors=tuple(levels.items()),
        names=column_names(data),
    )
    return table, observed


def _columns_used(terms: Sequence[Term]) -> tuple[list[Column], list[Grouping]]:
    """The numeric columns and the categorical ones, each once."""
    numeric = dict.fromkeys(column for term in terms for column in term.numeric)
    return list(numeric), list(dict.fromkeys(column for term in terms for column in term.categorical))


def _any_of(masks: Iterable[Numbers | None]) -> Numbers | None:
    """The union of masks, or None if it is known to be empty."""
    possible = [mask for mask in masks if mask is not None and (not is_concrete(mask) or mask.any())]
    return functools.reduce(operator.or_, possible) if possible else None


def read_table(name: str, data: ArrayLike) -> RawColumns:
    """Each column under its name, and under its position unless that is a name too."""
    if isinstance(data, Mapping):
        return dict(data)
    if as_series(data) is not None:
        return {0: data}
    if (frame := as_frame(data)) is not None:
        columns: RawColumns = {series.name: series.to_native() for series in frame.iter_columns()}
        return {**dict(enumerate(columns.values())), **columns}
    array = data if isinstance(data, jax.Array | np.ndarray) else np.array(data, dtype=object)
    array = np.asarray(array) if is_concrete(array) and not np.ma.isMaskedArray(array) else array
    if array.ndim not in (1, 2):
        raise ValueError(f"{name} must be a data frame, a dict of columns or a 2-D array, but has shape {array.shape}.")
    return dict(enumerate([array] if array.ndim == 1 else array.T))


def _select(name: str, table: RawColumns, columns: Sequence[Hashable]) -> RawColumns:
    """These columns, which must have the same rows."""
    for column in columns:
        if column not in table:
            known: list[Hashable] = [label for label in table if isinstance(label, str)] or list(table)
            raise ValueError(f"{name} has no column {column!r}; its columns are {known}.")
        if not isinstance(table[column], Sized) or getattr(table[column], "ndim", 1) == 0:
            raise ValueError(f"Column {column!r} of {name} must have shape (rows,), but is {table[column]!r}.")
    if len({len(table[column]) for column in columns}) > 1:
        raise ValueError(f"The columns of {name} differ in length; give each one value a row.")
    check_aligned({f"column {column!r}": table[column] for column in columns})
    return {column: table[column] for column in columns}


def _read_factor(
    grouping: Grouping, raw: RawColumns, levels: Levels | None, weights: Numbers | None = None, lenient: bool = False
) -> tuple[Levels, Numbers]:
    """The levels, by default those in the data, and each value's position among them, as `Covariates.codes` has it.

    A value that is missing, where `read_labels` allows it, gets −1. If it is `lenient`, a new level is no error.
    """
    parts = [raw[column] for column in parts_of(grouping)]
    if not is_concrete(parts):
        if levels is None:
            raise TypeError(
                f"Column {grouping!r} is traced, so its levels are unknown; list factor({grouping!r}, levels=...)."
            )
        known = np.reshape(levels, (len(levels), -1)).T  # type: ignore[arg-type, var-annotated]
        matches = jnp.stack(
            [jnp.asarray(a)[:, None] == jnp.asarray(b, a.dtype)[None] for a, b in zip(parts, known, strict=True)]
        ).all(axis=0)
        other = len(levels) if lenient else -1
        return levels, jnp.where(matches.any(axis=1), jnp.argmax(matches, axis=1), other).astype(np.int32)
    seen, codes = _labels_of(grouping, parts, weights)
    if levels is None:
        return seen, codes
    places = {level: i for i, level in enumerate(levels)}
    if not lenient and (unseen := [level for level in seen if level not in places]):
        raise ValueError(
            f"Column {grouping!r} has levels that the model does not know: {unseen[:10]}. It knows {list(levels[:20])}."
        )
    return levels, np.array([*(places.get(level, len(levels)) for level in seen), -1], np.int32)[codes]


def _labels_of(grouping: Grouping, parts: list[ArrayLike], weights: Numbers | None) -> tuple[Levels, np.ndarray]:
    """As `read_labels`. Those of crossed factors are tuples."""
    read = [read_labels(f"Column {c!r}", a, len(a), weights) for c, a in zip(parts_of(grouping), parts, strict=True)]
    labels, each = [seen.tolist() for seen, _ in read], np.column_stack([codes for _, codes in read])
    if len(read) == 1:
        return tuple(labels[0]), each[:, 0]
    present, codes = (each >= 0).all(axis=1), np.full(len(each), -1, np.int32)
    combinations, codes[present] = np.unique(each[present], axis=0, return_inverse=True)
    return tuple(tuple(own[i] for own, i in zip(labels, row, strict=True)) for row in combinations), codes


def column_named(data: ArrayLike, name: str) -> ArrayLike:
    return _select("data", read_table("data", data), [name])[name]


def _check_not_measured(column: Column, values: ArrayLike, levels: Levels) -> None:
    """Refuse `by=` on fractions, or on numbers or times that mostly occur once, unless they are categories."""
    if is_categorical(values) or any(isinstance(level, str | bytes) for level in levels):
        return
    fractional = any(isinstance(level, Number) and cast(float, level) % 1 != 0 for level in levels)
    if fractional or len(levels) > max(len(values) / 2, 2):
        raise ValueError(
            f"by={column!r} would fit a term for each of {len(levels)} values of what looks like a measurement. "
            f"For a varying coefficient use times=, and for an interaction, tensor. "
            f"If they are the levels of a factor, list factor({column!r}) too."
        )


def _check_range(column: Column, x: Numbers, weights: Numbers | None) -> None:
    if is_concrete((x, weights)) and np.ptp(x if weights is None else x[np.asarray(weights) > 0]) == 0:
        raise ValueError(f"Column {column!r} has only one distinct value, and a spline needs two; drop the term.")
