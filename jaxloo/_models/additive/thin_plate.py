"""Thin-plate regression splines: the radial functions at the data, cut to their leading eigenvectors."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import numpy as np
import scipy.linalg
import scipy.sparse.linalg
from jax import Array

from jaxloo._core.rows import map_rows
from jaxloo._core.tree import namespace
from jaxloo._inputs import check_count
from jaxloo._models.additive.protocol import Column, Covariates, Levels, Lines, Size, Term, read_columns
from jaxloo._models.dense.penalties import Penalty

_MOST_KNOTS = 2000  # as in mgcv; more would change the leading eigenvectors little
_WIGGLES = (8, 27, 100)  # mgcv's default beyond the polynomials, for one, two, and more columns
_LANCZOS_SHARE = 0.1  # of the eigenvectors; for more, finding them all is as quick


class Plate(NamedTuple):
    centre: Array
    unit: Array  # a length, which makes λ independent of the columns' common unit
    knots: Array  # (knots, columns), from the centre in that unit
    wiggles: Array  # (knots, width): the radial functions' weights, each column with a penalty of 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class ThinPlate(Term):
    k: int

    needs_range: ClassVar[bool] = True
    learns_on_host: ClassVar[bool] = True
    is_smooth: ClassVar[bool] = True

    @property
    def name(self) -> str:
        return f"thin_plate({', '.join(map(str, self.numeric))})"

    @property
    def monomials(self) -> list[tuple[int, ...]]:
        return _monomials(len(self.numeric))

    def size(self, levels: Sequence[Levels]) -> Size:
        return Size(self.k, 1)

    def learn(self, rows: Covariates, origins: tuple[Array, ...], w: Array) -> Plate:
        knots = np.unique(np.column_stack(rows.numbers)[w > 0].astype(np.float64), axis=0)
        if len(knots) < self.k:
            raise ValueError(f"{self.name} has k={self.k}, but only {len(knots)} distinct points; lower k.")
        knots = knots[np.sort(np.random.default_rng(0).permutation(len(knots))[: max(_MOST_KNOTS, self.k)])]
        centre, unit = knots.mean(axis=0), np.ptp(knots, axis=0).max()
        knots = (knots - centre) / unit
        values, vectors = _leading(_radial(knots, knots, unit), self.k)  # type: ignore[arg-type]
        # The radial weights must be orthogonal to the polynomials, or the curve's energy is infinite.
        allowed = scipy.linalg.null_space(self._polynomials(knots).T @ vectors)
        if allowed.shape[1] != self.k - len(self.monomials):
            raise ValueError(f"The points of {self.name} lie on a line or a plane; drop one of its columns.")
        energies, rotation = np.linalg.eigh(allowed.T @ (values[:, None] * allowed))
        wiggles = vectors @ allowed @ (rotation / np.sqrt(abs(energies)))[:, ::-1]
        return Plate(*(np.asarray(a, w.dtype) for a in (centre, unit, knots, wiggles)))  # type: ignore[arg-type]

    def _polynomials(self, x: Array) -> Array:
        one = namespace(x).ones(len(x), x.dtype)
        return namespace(x).stack([math.prod((x[:, j] for j in term), start=one) for term in self.monomials], axis=1)

    def basis(self, learnt: Plate, rows: Covariates) -> Array:
        xp = namespace((learnt, rows))
        x = (xp.stack(rows.numbers, axis=1) - learnt.centre[None]) / learnt.unit

        def wiggles(x: Array) -> Array:
            return _radial(x, learnt.knots, learnt.unit) @ learnt.wiggles

        return xp.concatenate([self._polynomials(x), map_rows(wiggles, x, width=4 * len(learnt.knots))], axis=1)

    def penalties(self, learnt: Plate, levels: Sequence[Levels]) -> list[tuple[str, Penalty]]:
        return [(self.name, Penalty(np.diag(1.0 * (np.arange(self.k) >= len(self.monomials)))))]

    def kept(self, levels: Sequence[Levels], lines: Lines) -> Sequence[int]:
        needed = [len(set(term)) < len(term) or lines.claim([self.numeric[j] for j in term]) for term in self.monomials]
        return [*itertools.compress(range(self.k), needed), *range(len(needed), self.k)]


def _order(dimension: int) -> int:
    """Of the penalised derivatives: the least that makes the surface smooth."""
    return (dimension + 3) // 2


def _monomials(dimension: int) -> list[tuple[int, ...]]:
    """The unpenalised ones, each as the columns that it multiplies."""
    degrees = range(_order(dimension))
    return [term for degree in degrees for term in itertools.combinations_with_replacement(range(dimension), degree)]


def _radial(x: Array, knots: Array, unit: Array) -> Array:
    """The penalty's Green's function, up to a factor. Its log is of the distance in the data's units, as in mgcv."""
    xp, dimension = namespace((x, knots)), x.shape[1]
    squared = sum((x[:, j, None] - knots[None, :, j]) ** 2 for j in range(dimension))
    safe, power = xp.where(squared > 0, squared, 1), 2 * _order(dimension) - dimension
    rest = xp.sqrt(safe) if dimension % 2 else xp.log(safe) / 2 + xp.log(unit)
    return squared ** (power // 2) * rest


def _leading(matrix: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The eigenvalues of greatest size, and their eigenvectors."""
    if count < _LANCZOS_SHARE * len(matrix):
        return scipy.sparse.linalg.eigsh(matrix, count, v0=np.random.default_rng(0).normal(size=len(matrix)))
    values, vectors = np.linalg.eigh(matrix)
    chosen = np.argsort(-abs(values))[:count]
    return values[chosen], vectors[:, chosen]


def thin_plate(*columns: Column, k: int | None = None) -> Term:
    """mgcv's default smooth, with one λ for the integral of its squared second derivatives (third, in 3 or 4 columns).

    It is isotropic, so its columns should share a unit, as a map's do. They cannot be traced while it is built.

    Args:
        columns: one or more names or positions.
        k: the size of the basis. The default is mgcv's: 10 for one column, 30 for two, and 110 for three.

    Returns:
        A term for `additive`.

    References:
        mgcv's manual, `smooth.construct.tp.smooth.spec`.

    >>> import jaxloo as jl
    >>> jl.thin_plate("east", "north").k
    30
    """
    numeric = read_columns(*columns)
    if not numeric or len(set(numeric)) < len(numeric):
        raise ValueError(f"thin_plate needs one or more columns, all different, but has {numeric}.")
    polynomials = len(_monomials(len(numeric)))
    default = polynomials + _WIGGLES[min(len(numeric), len(_WIGGLES)) - 1]
    return ThinPlate(numeric=numeric, k=default if k is None else check_count("k", k, polynomials + 1))
