"""Regression on more rows than memory holds.

One pass reduces [1, X, y] to the R of a QR factorisation. Those few rows have the same sums of squares as the
data, so GCV and the coefficients come from an ordinary smoother on them. LOO takes a second pass.
"""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar, NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxloo import _inputs as inputs
from jaxloo._contract.costs import Costs
from jaxloo._contract.data import Response
from jaxloo._contract.smoother import Hat, Smoother
from jaxloo._core.chunks import map_chunks
from jaxloo._core.compiled import jit
from jaxloo._core.precision import immediately
from jaxloo._core.progress import progress_bar
from jaxloo._core.small import aligned
from jaxloo._core.tree import static
from jaxloo._core.types import ArrayLike, Numbers
from jaxloo._inputs.folds import Folds
from jaxloo._inputs.missing import GIVE_WEIGHT_ZERO, column_lengths
from jaxloo._inputs.options import check_flag
from jaxloo._inputs.sentinels import StreamCheck
from jaxloo._linalg.arithmetic import masked, squares
from jaxloo._linalg.factorisations import Cholesky, cholesky
from jaxloo._linalg.products import gram
from jaxloo._linalg.tolerances import negligible
from jaxloo._models.constructors import ols, penalized, ridge
from jaxloo._models.dense.hat import ProjectedHat
from jaxloo._models.dense.linear import Linear
from jaxloo._models.dense.orthonormal import Centre, orthonormalise
from jaxloo._models.dense.projected import Projected

_CHUNK_NUMBERS = 2**21  # 16 MB: enough that the work for each chunk outweighs the calls
_LEAST_ASPECT = 4  # rows for each column of a chunk, so that merging its factor costs less than making it
_PIECE_ROWS = 2**16  # of an array are read and checked at a time, so that a memory-mapped one is never loaded whole
_IN_SPAN = 1e-12  # a smaller 1 − h at λ = 0 is the rounding of the subtraction that gave it
_NO_ROWS = "A streamed smoother keeps no rows. Use gcv, reml, df or fit on it, or jaxloo.stream_loo for LOO."

Piece: TypeAlias = Sequence[ArrayLike]  # (X, y) or (X, y, weights), as the user gave them


class StreamedHat(ProjectedHat):
    centred: bool = static()  # whether the data has an intercept, which the rows of R are already free of

    has_rows: ClassVar[bool] = False

    def prediction_variances(self, new: Array) -> Array:
        return self.model.prediction_variances(self.replace(intercept=self.centred), new)

    def coefficient_covariance(self) -> Array:
        return self.model.coefficient_covariance(self.replace(intercept=self.centred))

    def residuals(self) -> Array:
        raise TypeError(_NO_ROWS)

    def penalty_df(self, count: int) -> Array:
        return Hat.penalty_df(self, count)

    def fold_residuals(self, folds: Folds) -> tuple[Array, Array]:
        raise TypeError(_NO_ROWS)

    def leverages(self) -> Array:
        raise TypeError(_NO_ROWS)

    def complements(self) -> Array:
        raise TypeError(_NO_ROWS)


class Streamed(Projected):
    """Its rows are those of the factor R, while its counts and means are the data's."""

    to_basis: Array  # from a centred row of X to its coordinates
    mean_y: Centre
    centred: bool = static()

    @property
    def costs(self) -> Costs:
        return super().costs._replace(cheap_leverages=False)

    def at(self, log_lam: Array) -> StreamedHat:
        return StreamedHat(**vars(super().at(log_lam)), centred=self.centred)

    def padded(self, rows: int) -> Self:
        return self  # its shapes do not depend on n

    def first_order(self, change: Self) -> Smoother:
        raise TypeError("A streamed smoother keeps no rows, so it has no derivatives in the data.")

    def respond(self, y: Array) -> Response:
        raise TypeError(_NO_ROWS)


class Chunk(NamedTuple):
    rows: np.ndarray  # [X, y]
    w: np.ndarray
    first: Piece  # of the whole stream, which sets its shapes and names


class _Checked(NamedTuple):
    X: np.ndarray
    y: np.ndarray  # (rows, targets)
    w: np.ndarray
    lengths: np.ndarray  # of X's columns, in the rows that count


def read_chunks(X: ArrayLike, y: ArrayLike, weights: ArrayLike, progress: bool) -> Iterator[Chunk]:
    """Checked chunks, padded to one length so that nothing compiles twice."""
    if y is None and (weights is not None or not isinstance(X, Iterable) or hasattr(X, "shape")):
        raise TypeError("Pass arrays X and y, or one iterable of (X, y) or (X, y, weights) chunks.")
    if y is not None and {len(a) for a in (X, y, weights) if a is not None} != {len(X)}:
        raise ValueError(f"X has {len(X)} rows, and y and weights must have as many.")
    step = _PIECE_ROWS
    pieces = (
        X
        if y is None
        else ([a if a is None else a[i : i + step] for a in (X, y, weights)] for i in range(0, len(X), step))
    )
    first, filled, seen, rows, w = None, 0, 0, np.empty((0, 0)), np.empty(0)
    with progress_bar(check_flag("progress", progress), total=None if y is None else len(X), unit="rows") as bar:
        for piece in pieces:
            first = piece if first is None else first
            part_X, part_y, part_w, lengths = _read_piece(piece, first, seen)
            p, start = part_X.shape[1], 0
            if seen == 0:
                sentinels, length = StreamCheck(p, inputs.column_names(first[0])), _chunk_length(p + part_y.shape[1])
            sentinels.note(lengths)
            while start < len(part_X):
                if filled == 0:
                    rows, w = aligned((length, p + part_y.shape[1]), np.float64), np.zeros(length)
                count = min(length - filled, len(part_X) - start)
                source, place = slice(start, start + count), slice(filled, filled + count)
                rows[place, :p], rows[place, p:], w[place] = part_X[source], part_y[source], part_w[source]
                rows[place][w[place] == 0] = 0
                start, filled, seen = start + count, (filled + count) % length, seen + count
                if filled == 0 and w.any():
                    sentinels.check(rows[:, :p], w, seen - length)
                    yield Chunk(rows, w, first)
            if bar is not None:
                bar.update(len(part_X))
    if filled and w.any():
        rows[filled:] = 0
        sentinels.check(rows[:, :p], w, seen - filled)
        assert first is not None
        yield Chunk(rows, w, first)


def _chunk_length(width: int) -> int:
    length = max(_CHUNK_NUMBERS // width, _LEAST_ASPECT * width)
    inputs.check_memory(f"Streaming {width} columns", 2 * length * width + 4 * width**2, np.float64, "Use matrix_free.")
    return length


def _read_piece(piece: Piece, first: Piece, seen: int) -> _Checked:
    if not isinstance(piece, tuple | list) or len(piece) not in (2, 3):
        raise TypeError(f"Each chunk must be (X, y) or (X, y, weights), but one is a {type(piece).__name__}.")
    X, y, weights = piece[0], piece[1], piece[2] if len(piece) == 3 else None
    names = inputs.column_names(first[0])
    try:
        matrix = np.asarray(inputs.read_matrix("X", inputs.by_name(X, names)))
        if (matrix.shape[1:], np.shape(y)[1:]) != (np.shape(first[0])[1:], np.shape(first[1])[1:]):
            raise ValueError(f"X and y have shapes {matrix.shape} and {np.shape(y)}, unlike those of the first chunk.")
        inputs.check_aligned({"X": X, "y": y, "weights": weights})
        w = np.ones(len(matrix)) if weights is None else np.asarray(inputs.read_numbers("weights", weights))
        if len(matrix) == len(y) and w.shape == (len(y),) and not w.any():
            return _Checked(matrix, np.zeros((len(y), math.prod(np.shape(y)[1:]))), w, np.zeros(matrix.shape[1]))
        y = np.asarray(inputs.read_response(y, None if weights is None else w, len(matrix))[0])
        if not np.isfinite(lengths := column_lengths(matrix)).all():
            inputs.check_finite("X", matrix, names, w > 0, GIVE_WEIGHT_ZERO)
            lengths = column_lengths(matrix[w > 0])
    except ValueError as error:
        raise ValueError(f"In the chunk that starts at row {seen}: {error}") from None
    return _Checked(matrix, y.reshape(len(y), -1), w, lengths)


def _factor(rows: np.ndarray, w: np.ndarray, origin: np.ndarray, intercept: bool) -> Numbers:
    """R for the columns [1, rows − origin]. Only its first column is sure to be triangular."""
    on_device = jax.device_put((rows, w, origin))
    # A column of ones spares a well-conditioned chunk the pass that `orthonormalise` takes to centre it.
    upper, _, accurate = _cholesky_with_ones(*on_device)
    if accurate:
        return upper
    qr = orthonormalise(on_device[0], on_device[1], intercept, computed=False)
    centre, R = jax.tree.map(np.asarray, (qr.centre, qr.factors.R))
    mean = np.append(1, centre.origin - origin + centre.offset)
    return np.vstack([math.sqrt(w.sum()) * mean, np.pad(R, ((0, 0), (1, 0)))])


@jit()
def _cholesky_with_ones(rows: Array, w: Array, origin: Array) -> Cholesky:
    return cholesky(gram(w, rows, lambda block: jnp.pad(block - origin[None], ((0, 0), (1, 0)), constant_values=1)))


@jit()
def _merge(first: Numbers, second: Numbers) -> Array:
    return jnp.linalg.qr(jnp.concatenate([first, second]), mode="r")


def stream(
    X: ArrayLike,
    y: ArrayLike = None,
    *,
    groups: ArrayLike = None,
    penalties: ArrayLike = None,
    weights: ArrayLike = None,
    intercept: bool = True,
    progress: bool = False,
) -> Smoother:
    """`ridge` or `penalized` from one pass over the rows, in float64 and in memory that does not depend on n.

    Args:
        X, y, weights: arrays, which may be memory-mapped. Or leave out y, and give as X an iterable of
            `(X, y)` or `(X, y, weights)` chunks of any lengths.
        groups: as for `ridge`.
        penalties: as for `penalized`.
        intercept: as for `ols`.
        progress: show a tqdm bar.

    Returns:
        A smoother for `gcv`, `reml`, `df`, `path`, `tune` and `fit`, whose `.fitted` and `.residuals` are None.
        For LOO, see `stream_loo`.

    >>> import jaxloo as jl
    >>> chunks = [([[0], [1]], [1, 3]), ([[2]], [5])]
    >>> round(float(jl.fit(jl.stream(chunks), -float("inf")).coef[0]), 6)
    2.0
    """
    if groups is not None and penalties is not None:
        raise ValueError("Give groups or penalties, not both.")
    intercept, factors, count, origin = inputs.check_flag("intercept", intercept), [], 0, None
    with immediately():
        for number, (rows, w, first) in enumerate(read_chunks(X, y, weights, progress), 1):  # noqa: B007
            origin = rows[w.argmax()] * intercept if origin is None else origin
            factors.append(_factor(rows, w, origin, intercept))
            count += int(np.count_nonzero(w))
            # Merging in pairs, as in a binary counter, keeps rounding from growing with the number of chunks.
            for _ in range((number & -number).bit_length() - 1):
                factors.append(_merge(factors.pop(), factors.pop()))
        if origin is None:
            raise ValueError("The data has no rows of positive weight; an iterator may have been used up already.")
        R = np.asarray(functools.reduce(_merge, reversed(factors)))
        return _from_factor(R, origin, count, first, groups, penalties, intercept)


@jit()
def _coefficients(unpenalised: Smoother) -> Array:
    return unpenalised.at(jnp.zeros(0, unpenalised.dtype)).parameters()["coef"]


def _from_factor(
    R: np.ndarray,
    origin: np.ndarray,
    count: int,
    first: Piece,
    groups: ArrayLike,
    penalties: ArrayLike,
    intercept: bool,
) -> Streamed:
    p, names = np.shape(first[0])[1], inputs.column_names(first[0])
    offset, rows = intercept * R[0, 1:] / R[0, 0], R[int(intercept) :, 1:]
    X, y = rows[:, :p], rows[:, p:] if np.ndim(first[1]) == 2 else rows[:, p]
    small = (
        ridge(X, y, groups=groups, intercept=False)
        if penalties is None
        else penalized(X, y, penalties, intercept=False)
    )
    small = small.prepared()
    assert isinstance(small, Projected) and isinstance(small.model, Linear)
    basis, summary = small.basis, small.response.summary
    outside_df = np.float64(max(float(basis.outside_df) + count - len(X) - intercept, 0))
    changed = {
        "weights": small.weights.replace(count=np.float64(count), total=R[0, 0] ** 2),
        "response": small.response.replace(
            summary=summary.replace(
                level=(origin + offset)[p:], outside_rss=masked(summary.outside_rss, bool(outside_df > 0))
            )
        ),
        "basis": basis.replace(free_df=basis.free_df + int(intercept), outside_df=outside_df),
        "model": small.model.replace(centre=Centre(origin=origin[:p], offset=offset[:p]), names=names),  # type: ignore[arg-type]
    }
    to_basis = _coefficients(ols(X, basis.whole, intercept=False))
    mean_y = Centre(origin=origin[p:], offset=offset[p:])  # type: ignore[arg-type]
    return Streamed(**{**vars(small), **changed}, to_basis=to_basis, mean_y=mean_y, centred=intercept)


@jit()
def loo_sums(smoother: Streamed, grid: Array, rows: Array, w: Array) -> Array:
    """`Hat.loo_total` over one chunk, at each point of the grid."""
    assert isinstance(smoother.model, Linear)
    p, q, summary = len(smoother.to_basis), smoother.basis.free.shape[1], smoother.response.summary
    B = smoother.model.centre(rows[:, :p]) @ smoother.to_basis
    outside = 1 - w * (int(smoother.centred) / smoother.weights.total + squares(B, 1))
    in_span, fitted = outside < _IN_SPAN, B @ jnp.concatenate([summary.z_free, summary.z])
    outside, pinned = jnp.where(in_span, 0, outside), in_span & (w * squares(B[:, q:], 1) < negligible(w))
    y_outside = jnp.where(in_span[:, None], 0, smoother.mean_y(rows[:, p:]) - fitted)

    def point(log_lam: Array) -> Array:
        hat = Projected.at(smoother, log_lam).on_rows(w, B[:, q:], outside, pinned, y_outside)
        return Hat.loo_total(hat, None)  # a chunk is a block already

    return map_chunks(point, grid, footprint=smoother.costs.footprint + 2 * y_outside.size)
