"""From the penalty matrices that a user gives to checked blocks, stacked by size."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array

from jaxloo._core.tree import Tree, is_concrete, namespace
from jaxloo._core.types import ArrayLike, Numbers
from jaxloo._inputs import Names, check_finite, read_numbers


@jax.tree_util.register_pytree_node_class
class Penalty:
    """The penalty βᵀ·block·β on some of the coefficients.

    Args:
        block: a symmetric, positive semi-definite matrix.
        columns: the columns of X that it applies to, as positions, a slice, a mask or a frame's names.
            The default is all of them.

    >>> import jaxloo as jl
    >>> second_only = jl.Penalty([[1.0]], columns=[1])
    >>> model = jl.penalized([[1, 0], [0, 1]], [2, 2], second_only, intercept=False)
    >>> [round(float(b), 6) for b in jl.fit(model, 0.0).coef]
    [2.0, 1.0]
    """

    def __init__(self, block: ArrayLike, columns: ArrayLike | slice | None = None) -> None:
        if not is_concrete(columns):
            raise TypeError("columns sets array shapes, so it cannot be traced; close over it or make it static.")
        self.block = block
        self.columns = columns

    def tree_flatten(self) -> tuple[tuple[ArrayLike], tuple[bool, tuple | None]]:
        if isinstance(self.columns, slice):
            return (self.block,), (True, (self.columns.start, self.columns.stop, self.columns.step))
        return (self.block,), (False, None if self.columns is None else tuple(np.ravel(self.columns).tolist()))

    @classmethod
    def tree_unflatten(cls, structure: tuple[bool, tuple], leaves: tuple[ArrayLike]) -> Self:
        is_slice, columns = structure
        return cls(leaves[0], slice(*columns) if is_slice else columns)


class Blocks(Tree):
    """Penalties of one size, as the user gave them."""

    matrices: Array  # (count, size, size)
    columns: Array  # (count, size)
    labels: Array  # (count,): their places among all the penalties


class _Block(NamedTuple):
    matrix: Numbers
    columns: np.ndarray
    label: int


def read_penalties(penalties: ArrayLike, width: int, names: Names) -> tuple[tuple[Blocks, ...], tuple[int, ...]]:
    """The checked matrices, cut to the columns that they touch, and the shape of log λ."""
    listed, shape = _listed(penalties)
    if not listed:
        raise ValueError("penalties is empty; give at least one, or use ols.")
    by_size: dict[int, list[_Block]] = {}
    for label, penalty in enumerate(listed):
        block = _Block(*_read_penalty(f"penalties[{label}]" if shape else "penalties", penalty, width, names), label)
        by_size.setdefault(len(block.columns), []).append(block)
    return tuple(map(_stacked, by_size.values())), shape


def supports_of(blocks: Sequence[Blocks]) -> tuple[np.ndarray, np.ndarray]:
    """Every pair of a penalty and a column that it acts on."""
    labels = np.concatenate([np.repeat(b.labels, b.columns.shape[1]) for b in blocks])
    return labels, np.concatenate([b.columns.ravel() for b in blocks])


def in_widest_type(matrices: Sequence[Numbers]) -> list[Array]:
    """The matrices in one library and one float type."""
    xp, dtype = namespace(matrices), max((matrix.dtype for matrix in matrices), key=lambda dtype: dtype.itemsize)
    return [xp.asarray(matrix, dtype if xp is np else jax.dtypes.canonicalize_dtype(dtype)) for matrix in matrices]


def _stacked(blocks: Iterable[_Block]) -> Blocks:
    matrices, columns, labels = zip(*blocks, strict=True)
    return Blocks(
        matrices=namespace(matrices).stack(in_widest_type(matrices)),
        columns=np.stack(columns),  # type: ignore[arg-type]
        labels=np.array(labels, np.int32),  # type: ignore[arg-type]
    )


def _listed(penalties: ArrayLike) -> tuple[list[Penalty], tuple[int, ...]]:
    """Each of the forms that `penalized` takes, as a list, and the shape of log λ."""
    if isinstance(penalties, Penalty):
        return [penalties], ()
    if isinstance(penalties, list | tuple) and all(isinstance(s, Penalty) or np.ndim(s) == 2 for s in penalties):
        return [s if isinstance(s, Penalty) else Penalty(s) for s in penalties], (len(penalties),)
    stack = _read_dense("penalties", penalties)
    if stack.ndim not in (2, 3):
        raise ValueError(f"penalties must have shape (p, p) or (k, p, p), but has shape {stack.shape}.")
    return [Penalty(s) for s in (stack if stack.ndim == 3 else [stack])], stack.shape[:-2]


def _read_dense(name: str, value: ArrayLike) -> Numbers:
    """In NumPy, unless it is traced."""
    numbers = read_numbers(name, value.toarray() if scipy.sparse.issparse(value) else value)
    return np.asarray(numbers) if is_concrete(numbers) else numbers


def _read_penalty(name: str, penalty: Penalty, width: int, names: Names) -> tuple[Numbers, np.ndarray]:
    matrix, columns = _read_dense(name, penalty.block), _read_columns(name, penalty.columns, width, names)
    if matrix.shape != (len(columns),) * 2 or not len(columns):
        raise ValueError(f"{name} has shape {matrix.shape}, but applies to {len(columns)} columns; they must match.")
    if is_concrete(matrix):
        nonzero = matrix != 0
        touched = np.flatnonzero(nonzero.any(axis=0) | nonzero.any(axis=1)) if nonzero.any() else np.arange(1)
        whole, matrix, columns = matrix, matrix[np.ix_(touched, touched)], columns[touched]
        if not np.isfinite(matrix).all():  # type: ignore[arg-type]
            check_finite(name, whole)
    return matrix if jnp.issubdtype(matrix.dtype, jnp.floating) else matrix.astype(float), columns


def _read_columns(name: str, columns: ArrayLike | slice | None, width: int, names: Names) -> np.ndarray:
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
