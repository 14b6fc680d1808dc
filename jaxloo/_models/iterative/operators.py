"""Sparse matrices and linear functions, behind one interface."""

import math
from abc import abstractmethod
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
import scipy.sparse.linalg
from jax import Array
from jax.experimental import sparse as jax_sparse
from jax.tree_util import Partial
from jax.typing import DTypeLike

from jaxloo import _inputs as inputs
from jaxloo._core.compiled import prepare
from jaxloo._core.tree import Tree, is_concrete, static
from jaxloo._core.types import ArrayLike, Numbers
from jaxloo._inputs.missing import fill_incomplete_sparse
from jaxloo._linalg.arithmetic import masked

_LONGEST_SEGMENT = 32  # a product's code has a gather for each entry of a segment


class Operator(Tree):
    """A matrix A that is only ever applied to blocks of column vectors."""

    shape: tuple[int, int] = static()

    @abstractmethod
    def apply(self, block: Array) -> Array:
        """A·block."""

    @abstractmethod
    def transpose(self, block: Array) -> Array:
        """Aᵀ·block."""

    def column_squares(self, w: Array) -> Array | None:
        """Σᵢ wᵢAᵢⱼ², if the entries are at hand."""
        return None

    def diagonal(self) -> Array | None:
        """Aⱼⱼ, if the entries are at hand."""
        return None


class Dense(Operator):
    matrix: Array

    def apply(self, block: Array) -> Array:
        return self.matrix @ block

    def transpose(self, block: Array) -> Array:
        return self.matrix.T @ block

    def column_squares(self, w: Array) -> Array:
        return w @ self.matrix**2

    def diagonal(self) -> Array:
        return jnp.diagonal(self.matrix)


class Segments(Tree):
    """A sparse matrix's rows, cut into pieces of one length. A product then gathers, and scatters little."""

    columns: Array  # (length, segments)
    values: Array
    rows: Array | None  # (segments,); None if each row is one segment

    def times(self, block: Array, count: int) -> Array:
        def piece(columns: Array, values: Array) -> Array:
            # Written out, the sum fuses with the gathers, and no (segments, length, vectors) array is made.
            terms = (
                v[:, None] * block.at[c].get(mode="promise_in_bounds") for c, v in zip(columns.T, values.T, strict=True)
            )
            return sum(terms)  # type: ignore[return-value]

        if self.rows is None:
            return piece(self.columns.T, self.values.T)
        return jax.ops.segment_sum(piece(self.columns.T, self.values.T), self.rows, count)


def _segments(matrix: scipy.sparse.csr_array | scipy.sparse.csc_array) -> Segments:
    lengths = np.diff(matrix.indptr)
    # Whole rows need no scatter, which is worth padding them to twice their mean length.
    whole = lengths.max() <= min(_LONGEST_SEGMENT, 2 * lengths.mean())
    length = max(1, lengths.max() if whole else min(_LONGEST_SEGMENT, math.ceil(lengths.mean())))
    counts = np.maximum(-(-lengths // length), 1)
    places = np.arange(matrix.nnz) + np.repeat((np.cumsum(counts) - counts) * length - matrix.indptr[:-1], lengths)
    columns, values = (np.zeros(counts.sum() * length, dtype) for dtype in (np.int32, matrix.dtype))
    columns[places], values[places] = matrix.indices, matrix.data
    rows = None if counts.max() == 1 else np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    fields = {"columns": columns.reshape(-1, length).T, "values": values.reshape(-1, length).T, "rows": rows}
    return Segments(**prepare(jax.device_put, fields))


class Sparse(Operator):
    by_row: Segments
    by_column: Segments

    def apply(self, block: Array) -> Array:
        return self.by_row.times(block, self.shape[0])

    def transpose(self, block: Array) -> Array:
        return self.by_column.times(block, self.shape[1])

    def column_squares(self, w: Array) -> Array:
        return self.by_column.replace(values=self.by_column.values**2).times(w[:, None], self.shape[1])[:, 0]

    def diagonal(self) -> Array:
        own = self.by_row
        rows = jnp.arange(self.shape[0], dtype=own.columns.dtype) if own.rows is None else own.rows
        return jax.ops.segment_sum(jnp.sum(masked(own.values, own.columns == rows[None]), axis=0), rows, self.shape[0])


class Function(Operator):
    function: Partial
    coef_shape: tuple[int, ...] = static()

    def _one(self, vector: Array) -> Array:
        return self.function(vector.reshape(self.coef_shape)).astype(vector.dtype).ravel()

    def apply(self, block: Array) -> Array:
        return jax.vmap(self._one, 1, 1)(block)

    def transpose(self, block: Array) -> Array:
        pull_back = jax.vjp(self._one, jnp.zeros(self.shape[1], block.dtype))[1]
        return jax.vmap(pull_back, 1, 1)(block)[0]


Unchecked: TypeAlias = Numbers | scipy.sparse.csr_array | Operator


def is_matrix(value: object) -> bool:
    return scipy.sparse.issparse(value) or isinstance(value, jax_sparse.JAXSparse)


def entries(name: str, value: ArrayLike) -> Numbers | None:
    """The numbers in a matrix, for choosing the float type; None for a function."""
    if isinstance(value, scipy.sparse.linalg.LinearOperator):
        raise TypeError(f"{name} is a SciPy LinearOperator, which JAX cannot trace; pass a function written in JAX.")
    if scipy.sparse.issparse(value):
        return inputs.read_numbers(name, np.empty(0, value.dtype))
    return None if callable(value) else inputs.read_numbers(name, value.data if is_matrix(value) else value)


def read_operator(name: str, value: ArrayLike, coef_shape: tuple[int, ...], dtype: DTypeLike) -> Operator:
    """A penalty, or rows to predict at."""
    matrix = _read(name, value, coef_shape, dtype)
    if isinstance(matrix, scipy.sparse.csr_array):
        if not (finite := np.isfinite(matrix.data)).all():
            row, column = np.searchsorted(matrix.indptr, finite.argmin(), "right") - 1, matrix.indices[finite.argmin()]
            raise ValueError(f"{name} has NaN or infinity at row {row}, column {column}; remove or replace it.")
    elif not isinstance(matrix, Operator):
        inputs.check_finite(name, matrix, inputs.column_names(value))
    return _as_operator(matrix, dtype)


def read_design(
    X: ArrayLike, weights: Numbers | None, rows: int, coef_shape: tuple[int, ...], dtype: DTypeLike
) -> tuple[Operator, Numbers | None]:
    """X, and its incomplete rows, as from `inputs.fill_incomplete`."""
    matrix, incomplete = _read("X", X, coef_shape, dtype), None
    if matrix.shape[0] != rows:
        raise ValueError(f"X has shape {matrix.shape}, but y has {rows} rows.")
    if isinstance(matrix, scipy.sparse.csr_array):
        matrix, incomplete = fill_incomplete_sparse("X", matrix, weights)
    elif not isinstance(matrix, Operator):
        matrix, incomplete = inputs.fill_incomplete("X", matrix, weights, inputs.column_names(X))  # type: ignore[assignment]
    return _as_operator(matrix, dtype), incomplete


def _as_operator(matrix: Unchecked, dtype: DTypeLike) -> Operator:
    rows, columns = matrix.shape
    if isinstance(matrix, scipy.sparse.csr_array):
        return Sparse(shape=(rows, columns), by_row=_segments(matrix), by_column=_segments(matrix.tocsc()))
    return matrix if isinstance(matrix, Operator) else Dense(shape=(rows, columns), matrix=inputs.own(matrix, dtype))


def _read(name: str, value: ArrayLike, coef_shape: tuple[int, ...], dtype: DTypeLike) -> Unchecked:
    """An array or a CSR matrix, whose cells are yet to be checked, or an operator whose cells cannot be."""
    entries(name, value)
    if callable(value):
        return _read_function(name, value, coef_shape, dtype)
    if isinstance(value, jax_sparse.JAXSparse):
        value = value.to_bcoo() if isinstance(value, jax_sparse.BCSR) else value
        if not isinstance(value, jax_sparse.BCOO) or value.n_sparse != 2 or value.ndim != 2:
            raise TypeError(f"{name} must be a BCOO or BCSR matrix with two sparse dimensions, but is {value!r}.")
        data, indices = inputs.own(value.data, dtype), value.indices
        if is_concrete(value):
            data, indices = jax.device_get((data, indices))
        stored = (indices[:, 0] < value.shape[0]) & (indices[:, 1] < value.shape[1])  # BCOO pads beyond its shape
        data, (rows, columns) = masked(data, stored), masked(indices, stored[:, None]).T
        if not is_concrete(value):
            by_row, by_column = (
                Segments(columns=c[None], values=data[None], rows=r) for r, c in [(rows, columns), (columns, rows)]
            )
            return Sparse(shape=value.shape, by_row=by_row, by_column=by_column)  # type: ignore[arg-type]
        value = scipy.sparse.coo_array((data, (rows, columns)), shape=value.shape)
    if not scipy.sparse.issparse(value):
        return inputs.read_matrix(name, value)
    if value.ndim != 2 or 0 in value.shape:
        raise ValueError(f"{name} must have shape (rows, columns), with some of each, but has shape {value.shape}.")
    return scipy.sparse.csr_array(value, dtype=dtype)


def _read_function(
    name: str, function: Callable[[Array], Array], coef_shape: tuple[int, ...], dtype: DTypeLike
) -> Function:
    function = function if isinstance(function, Partial) else Partial(function)
    try:
        output = jax.eval_shape(function, jax.ShapeDtypeStruct(coef_shape, jax.dtypes.canonicalize_dtype(dtype)))
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be a JAX function of an array of shape {coef_shape}; set coef_shape.") from error
    if not jnp.issubdtype(output.dtype, jnp.floating):
        raise TypeError(f"{name} must return real numbers, but returns {output.dtype}.")
    owned: Partial = prepare(jax.device_put, function, may_alias=False)  # the arrays that a `Partial` holds
    return Function(shape=(output.size, math.prod(coef_shape)), function=owned, coef_shape=coef_shape)
