"""Penalty matrices, taken apart once so that no λ can erase another.

Adding up ΣλₖSₖ would round away a penalty whose λ is small, and would blur the null space that no λ should touch.
So the coefficients are rewritten, whatever the λ, as

    β = free·α + penalised·γ,    Σλₖ·βᵀSₖβ = Σλₖ‖Eₖγ‖².

1. Each Sₖ's eigenvectors give a root Rₖ, with RₖᵀRₖ = Sₖ, and directions that are either in its null space or
   scaled to a penalty of 1.
2. If no two penalties share a column, those directions serve: Eₖ just picks penalty k's own part of γ.
3. Otherwise the directions come from the penalties' sum, whose null space is the one that they share, and
   Eₖ = Rₖ·penalised.
4. Columns that no penalty touches are free too.

Concrete matrices are analysed in NumPy and float64. Traced ones pass through the same code in JAX, where shapes
cannot depend on a rank, so a direction of the wrong kind is set to zero instead of dropped.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array
from scipy.sparse.csgraph import connected_components

from jaxloo._core.control import segment_reduce, stop_gradient
from jaxloo._core.grouping import padded_groups
from jaxloo._core.precision import eps, full_precision
from jaxloo._core.tree import Tree, is_numpy, namespace, static
from jaxloo._core.types import Numbers
from jaxloo._linalg.arithmetic import masked, squares
from jaxloo._models.dense.penalties.reading import Blocks, in_widest_type, supports_of
from jaxloo._models.dense.penalties.spectrum import Spectrum, eigh, faults_of, spectrum_of


class Owners(Tree):
    """Which penalty each row of the stacked roots belongs to."""

    labels: Array  # (m,)
    members: tuple[Numbers, ...]  # the rows of each penalty, stacked with others of like size and padded with m
    count: int = static()


def owners_of(labels: np.ndarray, count: int) -> Owners:
    members = [rows for _, rows in padded_groups(labels, np.arange(len(labels)), len(labels))] if count > 1 else []
    return Owners(labels=labels.astype(np.int32), members=tuple(members), count=count)  # type: ignore[arg-type]


class Penalties(Tree):
    """A ridge penalty has only `owners`: there, β = γ."""

    owners: Owners
    free: Array | None = None  # (p, q)
    uncertainty: Array | None = None  # (q,): how many units of rounding each free direction may be off by
    penalised: Array | None = None  # (p, d)
    overlap: Array | None = None  # (m, d): the Eₖ, stacked, if penalties share columns
    roots: Array | None = None  # (m, p): the Rₖ, stacked
    inverse_roots: Array | None = None  # (m, p): for each row of Rₖ, the β that Rₖ maps to that row's unit vector
    valid: Numbers | np.bool_ = np.True_  # false if a traced matrix is not a penalty
    data_eps: float | None = static(default=None)  # of the type that X came in, if it has been widened since


class _Directions(NamedTuple):
    """A basis for the coefficients of the columns that some penalty touches."""

    rows: Array  # (directions, p)
    penalised: Array  # which of them have a penalty of 1; the others have none
    uncertainty: Array


class _Roots(NamedTuple):
    rows: Array  # (m, p)
    inverse: Array
    labels: np.ndarray


@full_precision
def analyse(blocks: Sequence[Blocks], width: int) -> Penalties:
    """Take the module's four steps, for X of this many columns."""
    spectra, valid = _checked_spectra(blocks)
    labels, columns = supports_of(blocks)
    count, xp = int(labels.max()) + 1, namespace(spectra)
    roots, directions = _each_alone(spectra, blocks, labels, width)

    overlapping = len(set(columns)) < len(columns)
    if overlapping:
        directions = _in_common(roots, count, _linked_order(labels, columns, width))
    penalised = _only(directions.rows, directions.penalised).T
    overlap = roots.rows @ penalised if overlapping else None
    if overlap is not None and not is_numpy(overlap):
        overlap, roots = _with_zeros_penalised(overlap, roots, ~directions.penalised)

    untouched = (np.setdiff1d(np.arange(width), columns)[:, None] == np.arange(width)).astype(penalised.dtype)
    uncertainty = directions.uncertainty[~directions.penalised] if is_numpy(directions) else directions.uncertainty
    return Penalties(
        owners=owners_of(roots.labels, count),
        free=xp.concatenate([_only(directions.rows, ~directions.penalised), untouched]).T,
        uncertainty=xp.concatenate([uncertainty, np.ones(len(untouched), penalised.dtype)]),
        penalised=penalised,
        overlap=overlap,
        roots=roots.rows,
        inverse_roots=roots.inverse,
        valid=valid,
    )


def _checked_spectra(blocks: Sequence[Blocks]) -> tuple[list[Spectrum], Numbers | np.bool_]:
    """Each stack's spectrum, and whether all its matrices are penalties. A concrete one that is not is an error."""
    given = [block.matrices for block in blocks]
    stacks = [stack.astype(np.float64) for stack in given] if is_numpy(given) else in_widest_type(given)
    spectra, valid = [], np.True_
    for block, stack in zip(blocks, stop_gradient(stacks), strict=True):
        spectra.append(spectrum_of(stack, eps(block.matrices)))
        for fault, faulty in faults_of(stack, spectra[-1], eps(block.matrices)).items():
            if is_numpy(faulty) and faulty.any():
                raise ValueError(f"Penalty {block.labels[faulty.argmax()]} of penalties {fault}.")
            valid = ~faulty.any() & valid  # type: ignore[assignment]
    return spectra, valid


def _each_alone(
    spectra: list[Spectrum], blocks: Sequence[Blocks], labels: np.ndarray, width: int
) -> tuple[_Roots, _Directions]:
    """Every penalty's own root and directions, stacked."""
    join, pairs = namespace(spectra).concatenate, list(zip(spectra, blocks, strict=True))
    directions = _Directions(
        rows=join([_spread(spectrum.directions, block.columns, width) for spectrum, block in pairs]),
        penalised=join([spectrum.positive.ravel() for spectrum in spectra]),
        uncertainty=join([spectrum.uncertainty.ravel() for spectrum in spectra]),
    )
    roots = join([_spread(spectrum.root, block.columns, width) for spectrum, block in pairs])
    labels = labels[directions.penalised] if is_numpy(roots) else labels
    return _Roots(_only(roots, directions.penalised), _only(directions.rows, directions.penalised), labels), directions


def _in_common(roots: _Roots, count: int, order: np.ndarray) -> _Directions:
    """Directions that split the sum of the penalties into its null space and its range."""
    xp, dtype = namespace(roots), roots.rows.dtype
    # At trace 1 each, no penalty is lost in the sum.
    traces = segment_reduce("add", squares(roots.rows, 1), roots.labels, count)
    unit = roots.rows[:, order] / xp.sqrt(xp.where(traces > 0, traces, 1))[roots.labels, None]
    total = spectrum_of(unit.T @ unit, eps(unit))

    # Where the sum is the identity, the eigenvectors of an unequal mixture diagonalise any two penalties that share
    # columns. Cholesky is then accurate whatever the ratio of their λ.
    whitened = unit @ masked(total.directions, total.positive[:, None]).T
    mixture = whitened.T @ (whitened * (1 + roots.labels[:, None]).astype(dtype))
    # Distinct negative eigenvalues keep the null directions first, and unmixed.
    null_values = xp.where(total.positive, 0, np.arange(-len(order), 0).astype(dtype))
    rotation = eigh(mixture + xp.diag(null_values))[1]
    rows = _spread((rotation.T @ total.directions)[None], order[None], roots.rows.shape[1])
    return _Directions(rows, total.positive, total.uncertainty)


def _linked_order(labels: np.ndarray, columns: np.ndarray, width: int) -> np.ndarray:
    """The penalised columns, with those linked by penalties adjacent, so that `eigh` keeps the others apart."""
    nodes = width + labels.max() + 1
    links = scipy.sparse.coo_array((np.ones(len(labels)), (columns, width + labels)), shape=(nodes, nodes))
    used = np.unique(columns)
    return used[np.argsort(connected_components(links, directed=False)[1][used], kind="stable")]


def _with_zeros_penalised(overlap: Array, roots: _Roots, zeroed: Array) -> tuple[Array, _Roots]:
    """A unit penalty on the directions that were set to zero keeps the problem regular, and changes nothing else."""
    more = (0, len(zeroed))
    rows, inverse = (jnp.pad(part, (more, (0, 0))) for part in (roots.rows, roots.inverse))
    overlap = jnp.concatenate([overlap, jnp.diag(zeroed.astype(overlap.dtype))])
    return overlap, _Roots(rows, inverse, np.pad(roots.labels, more))


def _only(rows: Array, chosen: Array) -> Array:
    """The chosen rows. Under a trace the others stay, as zeros."""
    return rows[chosen] if is_numpy(rows) else masked(rows, chosen[:, None])


def _spread(rows: Array, columns: Numbers, width: int) -> Array:
    """Stack the blocks' rows, (count, size, size), with each entry under its column of X."""
    xp, (count, size) = namespace(rows), columns.shape
    source = np.full((count, 1, width), size)
    np.put_along_axis(source, np.asarray(columns)[:, None], np.arange(size), axis=-1)
    return xp.take_along_axis(xp.pad(rows, ((0, 0), (0, 0), (0, 1))), source, axis=-1).reshape(-1, width)
