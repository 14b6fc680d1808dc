"""Penalty matrices, taken apart once so that no λ can erase another.

Coefficients are rewritten as β = free·α + penalised·γ. No penalty touches α. Penalties on separate
columns each become a plain sum of squares of their own part of γ; overlapping ones become ‖Eₖγ‖².
Concrete matrices are analysed in NumPy and float64, traced ones by the same code in JAX.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array, lax
from scipy.sparse.csgraph import connected_components

from jaxloo._core.grouping import padded_groups
from jaxloo._core.precision import full_precision
from jaxloo._core.tree import Tree, is_concrete, static
from jaxloo._inputs import Names, check_finite, read_numbers
from jaxloo._linalg import lapack


@jax.tree_util.register_pytree_node_class
class Penalty:
    """The penalty βᵀ·block·β on some of the coefficients.

    Args:
        block: a symmetric, positive semi-definite matrix.
        columns: the columns of X that it applies to, as positions, a slice, a mask or a frame's names.
            The default is all of them.
    """

    def __init__(self, block: Any, columns: Any = None) -> None:
        if not is_concrete(columns):
            raise TypeError("columns sets array shapes, so it cannot be traced; close over it or make it static.")
        self.block = block
        self.columns = columns

    def tree_flatten(self) -> tuple[Any, Any]:
        if isinstance(self.columns, slice):
            return (self.block,), (True, (self.columns.start, self.columns.stop, self.columns.step))
        return (self.block,), (False, None if self.columns is None else tuple(np.ravel(self.columns).tolist()))

    @classmethod
    def tree_unflatten(cls, columns: Any, leaves: Any) -> "Penalty":
        return cls(leaves[0], slice(*columns[1]) if columns[0] else columns[1])


class Owners(Tree):
    """Which penalty each row of the stacked square roots belongs to."""

    labels: Any  # (m,)
    members: tuple[Any, ...]  # the rows of each penalty, stacked with others of like size and padded with m
    count: int = static()


class Blocks(Tree):
    """Penalties of one size, as the user gave them."""

    matrices: Array  # (count, size, size)
    columns: Array  # (count, size)
    labels: Array  # (count,)


class Penalties(Tree):
    """A ridge penalty has only `owners`: there, β = γ."""

    owners: Owners
    free: Array | None = None  # (p, q)
    uncertainty: Array | None = None  # (q,): how many units of rounding each free direction may be off by
    penalised: Array | None = None  # (p, d)
    overlap: Array | None = None  # (m, d): the Eₖ, stacked
    roots: Array | None = None  # (m, p): the same in terms of β
    inverse_roots: Array | None = None  # (m, p)
    valid: Any = np.True_
    data_eps: float | None = static(default=None)  # of the type that X came in, if it has been widened since


def owners_of(labels: np.ndarray, count: int) -> Owners:
    members = [rows for _, rows in padded_groups(labels, np.arange(len(labels)), len(labels))] if count > 1 else []
    return Owners(labels=labels.astype(np.int32), members=tuple(members), count=count)


def read_penalties(penalties: Any, width: int, names: Names) -> tuple[tuple[Blocks, ...], tuple[int, ...]]:
    """The checked matrices, cut to the columns that they touch, and the shape of log λ."""
    shape: tuple[int, ...]
    if isinstance(penalties, Penalty):
        items, shape = [penalties], ()
    elif isinstance(penalties, list | tuple) and all(isinstance(s, Penalty) or np.ndim(s) == 2 for s in penalties):
        items, shape = [s if isinstance(s, Penalty) else Penalty(s) for s in penalties], (len(penalties),)
    else:
        stack = read_numbers("penalties", penalties.toarray() if scipy.sparse.issparse(penalties) else penalties)
        if stack.ndim not in (2, 3):
            raise ValueError(f"penalties must have shape (p, p) or (k, p, p), but has shape {stack.shape}.")
        stack = np.asarray(stack) if is_concrete(stack) else stack
        items, shape = [Penalty(s) for s in (stack if stack.ndim == 3 else [stack])], stack.shape[:-2]
    if not items:
        raise ValueError("penalties is empty; give at least one, or use ols.")

    by_size: dict[int, list[Any]] = {}
    for k, item in enumerate(items):
        matrix, columns = _read_penalty(f"penalties[{k}]" if shape else "penalties", item, width, names)
        by_size.setdefault(len(columns), []).append((matrix, columns, np.int32(k)))
    stacked = ([_namespace(part).stack(part) for part in zip(*group, strict=True)] for group in by_size.values())
    return tuple(Blocks(matrices=m, columns=c, labels=k) for m, c, k in stacked), shape


def _read_penalty(name: str, penalty: Penalty, width: int, names: Names) -> tuple[Any, np.ndarray]:
    block = penalty.block
    matrix = read_numbers(name, block.toarray() if scipy.sparse.issparse(block) else block)
    columns = _read_columns(name, penalty.columns, width, names)
    if matrix.shape != (len(columns),) * 2 or not len(columns):
        raise ValueError(f"{name} has shape {matrix.shape}, but applies to {len(columns)} columns; they must match.")
    if not is_concrete(matrix):
        return matrix.astype(jnp.result_type(matrix, 1.0)), columns
    matrix = np.asarray(matrix)
    touched = matrix != 0
    used = np.flatnonzero(touched.any(axis=0) | touched.any(axis=1))
    used = used if len(used) else np.arange(1)
    cut = matrix[np.ix_(used, used)]
    if not np.isfinite(cut).all():
        check_finite(name, matrix)
    return cut.astype(np.float64 if cut.dtype.kind in "biu" else cut.dtype), columns[used]


def _read_columns(name: str, columns: Any, width: int, names: Names) -> np.ndarray:
    everything = np.arange(width, dtype=np.int32)
    if columns is None or isinstance(columns, slice):
        return everything[columns or slice(None)]
    chosen = np.atleast_1d(np.asarray(columns))
    if chosen.dtype.kind in "UO" and names is not None and set(chosen) <= set(names):
        chosen = np.array([names.index(column) for column in chosen])
    try:
        positions = everything[chosen]
    except IndexError:
        raise ValueError(f"{name} has columns={columns!r}, which are not all among X's {width} columns.") from None
    if positions.ndim != 1 or len(set(positions)) != len(positions):
        raise ValueError(f"{name} has columns={columns!r}; list each column once.")
    return positions


def _namespace(arrays: Any) -> Any:
    return np if is_concrete(arrays) else jnp


def _eigh(matrices: Any) -> Any:
    return (
        np.linalg.eigh(matrices)
        if is_concrete(matrices)
        else jnp.vectorize(lapack.eigh, signature="(n,n)->(n),(n,n)")(matrices)
    )


def _spectra(xp: Any, matrices: Any, given_eps: float) -> tuple[Any, Any, Any, Any]:
    """Each S as diag(scale)·V·diag(values)·Vᵀ·diag(scale), and which values are not just rounding."""
    diagonal = xp.linalg.diagonal(matrices)
    largest = xp.max(xp.abs(diagonal), axis=-1, keepdims=True)
    # A row that should be zero often holds rounding from the others, which must not be scaled up.
    faint = xp.max(xp.abs(matrices), axis=-1) <= max(16 * given_eps, 2e-13) * largest
    stray = (diagonal <= 0) | (faint & xp.any((matrices != 0) & ~faint[..., None, :], axis=-1))
    scale = xp.sqrt(xp.where(stray, xp.where(largest > 0, largest, 1), diagonal))
    values, vectors = _eigh((matrices + matrices.mT) / 2 / scale[..., None] / scale[..., None, :])
    relative = values / xp.maximum(values[..., -1:], 1)
    # Rounding in a computed penalty can reach well above eps, but then a gap sets it apart. The
    # eigenvalues of a long difference penalty fall as low, with no gap.
    gap = xp.concatenate([relative[..., 1:] > 100 * relative[..., :-1], relative[..., :1] < -1], axis=-1)
    null = (relative <= 8 * xp.finfo(values.dtype).eps) | (gap & (relative < max(16 * given_eps, 2e-12)))
    return scale, vectors, values, xp.cumsum(null[..., ::-1], axis=-1)[..., ::-1] == 0


def _check_blocks(xp: Any, block: Blocks, matrices: Any, scale: Any, values: Any, given_eps: float) -> Any:
    allowed = given_eps**0.55
    skew = xp.max(xp.abs(matrices - matrices.mT) / scale[..., None] / scale[..., None, :], axis=(-2, -1))
    faults = {
        "is not symmetric; pass (S + S.T) / 2 if that is what you mean": ~(skew <= allowed),
        "is not positive semi-definite; build it as D.T @ D": ~(values[:, 0] >= -allowed * xp.abs(values[:, -1])),
    }
    for fault, found in faults.items():
        if xp is np and found.any():
            raise ValueError(f"Penalty {block.labels[found.argmax()]} of penalties {fault}.")
    return ~xp.any(xp.stack(list(faults.values())))


def supports_of(blocks: Sequence[Blocks]) -> tuple[Any, Any]:
    """Every pair of a penalty and a column that it acts on."""
    labels = np.concatenate([np.repeat(b.labels, b.columns.shape[1]) for b in blocks])
    return labels, np.concatenate([b.columns.ravel() for b in blocks])


@full_precision
def analyse(blocks: Sequence[Blocks], width: int) -> Penalties:
    xp, valid = _namespace([b.matrices for b in blocks]), np.True_
    parts = []
    for block in blocks:
        given_eps = float(jnp.finfo(block.matrices.dtype).eps)
        matrices = block.matrices.astype(np.float64) if xp is np else lax.stop_gradient(jnp.asarray(block.matrices))
        scale, vectors, values, ranked = _spectra(xp, matrices, given_eps)
        valid = valid & _check_blocks(xp, block, matrices, scale, values, given_eps)
        root = xp.sqrt(xp.where(ranked, values, 1))[..., None]
        smallest = xp.min(xp.where(ranked, values, xp.inf), axis=-1, keepdims=True)
        parts.append(
            (
                _spread(xp, root * vectors.mT * scale[:, None] * ranked[..., None], block.columns, width),
                _spread(xp, vectors.mT / scale[:, None] / root, block.columns, width),
                ranked.reshape(-1),
                xp.broadcast_to(1 + values[:, -1:] / smallest, values.shape).reshape(-1),
            )
        )
    roots, directions, ranked, uncertainty = (xp.concatenate(part) for part in zip(*parts, strict=True))
    labels, columns = supports_of(blocks)
    count = int(labels.max()) + 1

    inverse_roots = directions * ranked[:, None]
    if xp is np:
        roots, inverse_roots, labels_kept = roots[ranked], inverse_roots[ranked], labels[ranked]
    else:
        labels_kept = labels
    overlapping = len(set(columns)) < len(columns)
    if overlapping:
        order = _by_component(labels, columns, width)
        directions, ranked, uncertainty = _common_basis(xp, roots, labels_kept, count, order, width)

    # Concrete penalties keep only the directions of each kind; traced ones zero the others.
    free, penalised = (directions[m] if xp is np else directions * m[:, None] for m in (~ranked, ranked))
    uncertainty = uncertainty[~ranked] if xp is np else uncertainty
    untouched = np.setdiff1d(np.arange(width), columns)
    overlap = roots @ penalised.T if overlapping else None
    if overlap is not None and xp is jnp:
        # A unit penalty on the zeroed directions keeps the problem regular, and changes nothing else.
        overlap = jnp.concatenate([overlap, jnp.diag(~ranked)])
        roots, inverse_roots = (jnp.pad(a, ((0, len(ranked)), (0, 0))) for a in (roots, inverse_roots))
        labels_kept = np.concatenate([labels, np.zeros(len(ranked), int)])
    return Penalties(
        owners=owners_of(labels_kept, count),
        free=xp.concatenate([free, (untouched[:, None] == np.arange(width)).astype(free.dtype)]).T,
        uncertainty=xp.concatenate([uncertainty, np.ones(len(untouched), free.dtype)]),
        penalised=penalised.T,
        overlap=overlap,
        roots=roots,
        inverse_roots=inverse_roots,
        valid=valid,
    )


def _spread(xp: Any, rows: Any, columns: Any, width: int) -> Any:
    """Stack the blocks' rows, (count, size, size), with each entry under its column of X."""
    count, size = columns.shape
    source = np.full((count, 1, width), size)
    np.put_along_axis(source, columns[:, None], np.arange(size), axis=-1)
    return xp.take_along_axis(xp.pad(rows, ((0, 0), (0, 0), (0, 1))), source, axis=-1).reshape(-1, width)


def _by_component(labels: np.ndarray, columns: np.ndarray, width: int) -> np.ndarray:
    """The penalised columns, with those linked by penalties adjacent, so that `eigh` keeps the others apart."""
    nodes = width + labels.max() + 1
    links = scipy.sparse.coo_array((np.ones(len(labels)), (columns, width + labels)), shape=(nodes, nodes))
    used = np.unique(columns)
    return used[np.argsort(connected_components(links, directed=False)[1][used], kind="stable")]


def _common_basis(xp: Any, roots: Any, labels: np.ndarray, count: int, order: np.ndarray, width: int) -> Any:
    """Directions that split the sum of the penalties into its null space and its range."""
    sizes = xp.sum(roots**2, axis=1) @ (labels[:, None] == np.arange(count)).astype(roots.dtype)
    unit = roots[:, order] / xp.sqrt(xp.where(sizes > 0, sizes, 1))[labels, None]
    scale, vectors, values, ranked = _spectra(xp, unit.T @ unit, float(xp.finfo(unit.dtype).eps))
    directions = vectors / scale[:, None] / xp.sqrt(xp.where(ranked, values, 1))
    # With the sum whitened, a generic mixture's eigenvectors diagonalise any two penalties that share
    # columns. Cholesky is then accurate whatever the ratio of their λ.
    whitened = unit @ (directions * ranked)
    mixture = whitened.T @ (whitened * (1 + labels[:, None]).astype(unit.dtype))
    rotation = _eigh(mixture - xp.diag(xp.where(ranked, 0, len(ranked) - xp.arange(len(ranked)))))[1]
    uncertainty = 1 + values[-1] / xp.min(xp.where(ranked, values, xp.inf))
    spread = _spread(xp, (directions @ rotation).T[None], order[None], width)
    return spread, ranked, xp.broadcast_to(uncertainty, ranked.shape)
