"""What a term answers. A new kind of term is one subclass of `Term`; nothing else knows the kinds apart."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from typing import ClassVar, NamedTuple, Self, TypeAlias

import numpy as np
from jax import Array

from jaxloo._core.tree import Tree, namespace, static
from jaxloo._core.types import PyTree
from jaxloo._models.dense.penalties import Penalty

Column: TypeAlias = str | int  # a name or a position
Grouping: TypeAlias = Column | tuple[Column, ...]  # a factor, or several that are crossed
Levels: TypeAlias = tuple[Hashable, ...]  # a factor's distinct values


def read_columns(*columns: Column) -> tuple[Column, ...]:
    for column in columns:
        if not isinstance(column, str | int | np.integer):
            raise TypeError(f"column must be one column's name or position, but is {column!r}.")
    return tuple(int(column) if isinstance(column, np.integer) else column for column in columns)


def parts_of(grouping: Grouping) -> tuple[Column, ...]:
    return grouping if isinstance(grouping, tuple) else (grouping,)


class Covariates(Tree):
    """Some rows of a term's columns, in the order of `Term.numeric` and `Term.categorical`."""

    numbers: tuple[Array, ...]  # measured from an origin near the data
    codes: tuple[Array, ...]  # positions among the levels; their count for a new one, or −1 if that is not allowed
    counts: tuple[int, ...] = static()  # of the levels
    dtype: np.dtype = static()

    def indicators(self, factor: int = 0) -> Array:
        """(rows, levels): 1 under each row's level. A level that is not allowed gives NaN."""
        codes = self.codes[factor][:, None]
        matches = codes == np.arange(self.counts[factor], dtype=codes.dtype)[None]
        return namespace(codes).where(codes < 0, np.nan, matches.astype(self.dtype))


def row_products(left: Array, right: Array) -> Array:
    """Each row's Kronecker product: the columns of an interaction."""
    return (left[:, :, None] * right[:, None]).reshape(len(left), left.shape[1] * right.shape[1])


class Size(NamedTuple):
    """Of a term's whole basis, known before anything is built."""

    width: int
    penalties_per_column: int


class Lines:
    """The unpenalised products of numeric columns that the model has so far. It is identifiable if each comes once."""

    def __init__(self) -> None:
        self._held: set[tuple[frozenset[Column], tuple[Grouping, ...], int]] = set()
        self.factors: list[Grouping] = []  # those whose means are unpenalised

    def claim(self, columns: Sequence[Column], by: tuple[Grouping, ...] = (), level: int = 0) -> bool:
        """Take the product of these columns, within one level of `by` if any, and say whether it was new."""
        product = frozenset(columns)
        # The intercept and the factors hold the constants. The levels' lines add up to the common one, so beside
        # it the first level's is spare.
        if not product or (product, by, level) in self._held or (level == 0 and (product, (), 0) in self._held):
            return False
        self._held.add((product, by, level))
        return True


@dataclasses.dataclass(frozen=True, kw_only=True)
class Term(ABC):
    """A block of the model matrix, and its penalties. A subclass is a frozen dataclass of the user's options.

    `learn` and `basis` are written against `namespace`. They must not look at the columns' names, since adjacent
    terms that differ only in those are evaluated together. `levels` has one entry for each of `categorical`.
    """

    numeric: tuple[Column, ...] = ()  # the columns that it reads as numbers or times
    categorical: tuple[Grouping, ...] = ()  # and those that it reads as factors

    needs_range: ClassVar[bool] = False  # whether a numeric column with one distinct value is an error
    learns_on_host: ClassVar[bool] = False  # whether `learn` needs concrete columns, and gets them in NumPy
    is_smooth: ClassVar[bool] = False  # whether it has a k, and `select` penalises what its penalties leave

    @property
    def is_random(self) -> bool:
        """Whether its coefficients are independent draws, one for each level, and zero for a level never seen."""
        return False

    @property
    def is_centred(self) -> bool:
        """Whether its effect is reported with a mean of zero over the data."""
        return not self.is_random

    @property
    def columns(self) -> tuple[Column, ...]:
        return self.numeric + tuple(column for grouping in self.categorical for column in parts_of(grouping))

    @property
    @abstractmethod
    def name(self) -> str:
        """What results call it. No two terms of a model may share one."""

    @abstractmethod
    def size(self, levels: Sequence[Levels]) -> Size: ...

    def learn(self, rows: Covariates, origins: tuple[Array, ...], w: Array) -> PyTree:
        """What the basis takes from the rows of positive weight, such as knots. `origins` are the numbers' own."""
        return None

    @abstractmethod
    def basis(self, learnt: PyTree, rows: Covariates) -> Array:
        """(rows, width), where each row depends on its own covariates alone."""

    def penalties(self, learnt: PyTree, levels: Sequence[Levels]) -> list[tuple[str, Penalty]]:
        """For each λ, its name and its penalty, whose columns are positions in the basis."""
        return []

    def entries(self, learnt: PyTree, rows: Covariates) -> Array:
        """For a random term, the one entry in each row of its basis that is not zero."""
        return namespace(rows).ones(len(rows.codes[0]), rows.dtype)

    def labels(self, levels: Sequence[Levels]) -> list[str]:
        """A name for each column of the basis."""
        return [f"{self.name}.{j}" for j in range(self.size(levels).width)]

    def kept(self, levels: Sequence[Levels], lines: Lines) -> Sequence[int]:
        """The basis's columns that the rest of the model does not span. Simpler terms are asked first."""
        return range(self.size(levels).width)

    @property
    def implied(self) -> tuple["Term", ...]:
        """Terms that join the model with it, unless one of their name is listed."""
        return ()

    @property
    def listed_levels(self) -> Mapping[Grouping, Levels]:
        """The levels that the user gave for its factors, in place of those in the data."""
        return {}

    def anonymous(self) -> Self:
        """The same term on columns with no names of their own."""
        numeric, categorical = (tuple(range(len(columns))) for columns in (self.numeric, self.categorical))
        return dataclasses.replace(self, numeric=numeric, categorical=categorical)
