"""One ridge penalty on wide data, through n×n matrices. Below, X is centred, and W holds the weights.

`by_eigh` decomposes XXᵀ = U·diag(s²)·Uᵀ. Squaring X blurs every s² below eps·‖X‖², so that serves only the λ that
outweigh the blur. On well-conditioned data, every λ does.

`by_rotated_rows` recovers the small s. However blurred, U makes the rows of UᵀWX nearly orthogonal, and squaring
nearly orthogonal rows loses nothing. The Cholesky factor of their square is an n×n matrix with X's singular values,
whose SVD is cheap. This fails for very uneven weights, or where the columns' scales hide the rank.
"""

import math
from typing import NamedTuple

import numpy as np
from jax import Array

from jaxloo._core.compiled import numpy_or_jit
from jaxloo._core.control import repair_if
from jaxloo._core.precision import eps
from jaxloo._core.tree import namespace
from jaxloo._inputs.weights import Weights
from jaxloo._linalg import lapack
from jaxloo._linalg.arithmetic import diagonal, divide, masked, norms, squares
from jaxloo._linalg.factorisations import survives_squaring
from jaxloo._linalg.products import outer, outer_of_product
from jaxloo._linalg.svd import refined
from jaxloo._linalg.tolerances import RANK_ULPS, tolerance
from jaxloo._models.dense.basis import Basis, spanned_by, with_exact_outside
from jaxloo._models.dense.dual import Spectrum, decompose
from jaxloo._models.dense.orthonormal import Centre, centre_of
from jaxloo._models.dense.spectral import Spectral, spectral, spectral_from_svd

LEAST_ROTATED = 128  # rows; with fewer, a QR factorisation is quick, and quicker to compile than `by_rotated_rows`
LARGE = 256  # rows; from here the careful routes cost real time
_LARGE_BOUND = 1e-7  # on eps·‖XXᵀ‖/(λ + s²) for large data; measured errors in scores are a fiftieth of it or less
_DEPENDENT_PIVOT = 1e3  # roundings; a smaller pivot marks a row that depends on the others, which `_are_null` judges


class Wide(NamedTuple):
    """A step's result. The engine's `right` holds the n×p rows that the coefficients are combined from."""

    basis: Basis
    engine: Spectral
    needs_refinement: Array  # whether some λ needs the next step


class FirstStep(NamedTuple):
    wide: Wide
    centre: Centre
    accurate_above: Array  # a log λ, above which it needs no refinement


@numpy_or_jit("intercept")
def by_eigh(X: Array, weights: Weights, intercept: bool) -> FirstStep:
    centre = centre_of(X, weights.values, intercept)
    centred, kernel = outer(X, centre)
    wide, accurate_above = _from_spectrum(decompose(kernel, weights, intercept), centre, weights, intercept)
    return FirstStep(_with_rows(wide, centred), centre, accurate_above)


def _with_rows(wide: Wide, rows: Array) -> Wide:
    """They are attached last, because a compiled function copies whatever it returns."""
    return wide._replace(engine=wide.engine.replace(right=rows))


def _from_spectrum(spectrum: Spectrum, centre: Centre, weights: Weights, intercept: bool) -> tuple[Wide, Array]:
    xp, (s2, U, active), w = namespace(spectrum), spectrum, weights.values
    allowed = tolerance(s2)
    if len(s2) >= LARGE:
        # Light rows feel the rounding of heavy ones.
        evenness = xp.sqrt(w.min(where=weights.counted, initial=np.inf) / w.max())
        allowed = xp.maximum(allowed, _LARGE_BOUND * evenness)
    # Of λ + s². Squares that are subnormal have lost digits too.
    least_resolved = (eps(s2) * s2[-1] + np.finfo(s2.dtype).tiny) / allowed
    accurate = (~active | (least_resolved < s2)).all()
    s2 = xp.maximum(s2, eps(s2) ** 2 * s2[-1])  # a direction that rounding has hidden still has a coefficient
    basis, _ = spanned_by(U[:, :0], U, active, 0, weights, intercept)
    mix = w[:, None] * U / xp.where(active, s2, 1)[None]
    engine = spectral(xp.log(s2), active, U[:, :0], mix).replace(defect=xp.zeros_like(mix))
    return Wide(basis, engine, ~accurate & centre.finite), xp.log(least_resolved)


class _Root(NamedTuple):
    """Of the square of the rotated rows."""

    lower: Array  # L, with LLᵀ = the square
    inverse: Array  # L⁻ᵀ
    accurate: Array


class _FromRoot(NamedTuple):
    wide: Wide
    high_leverage: Array
    dropped: Array  # in its columns, the combinations of the rotated rows that were taken for zero


def by_rotated_rows(first: Wide, weights: Weights, intercept: bool) -> Wide:
    """The result of `by_eigh`, refined. Where that cannot be done, the result still `needs_refinement`."""
    rows, root = _rotate(first.engine.right, first.basis, weights)

    def finish() -> Wide:
        (basis, engine, failed), high_leverage, dropped = _from_root(first.basis, root, weights, intercept)
        failed = repair_if(dropped.any(), lambda: failed | ~_are_null(dropped, rows, engine.log_s2), failed)
        return _with_rows(Wide(with_exact_outside(basis, high_leverage, weights), engine, failed), rows)

    return repair_if(root.accurate, finish, first)


@numpy_or_jit()
def _rotate(centred: Array, first: Basis, weights: Weights) -> tuple[Array, _Root]:
    """UᵀWX, longest row first, and the root of its square."""
    rows, square = outer_of_product(centred, first.penalised.T[::-1] * weights.values[None])
    return rows, _root(square, first.active[::-1], weights)


def _root(square: Array, active: Array, weights: Weights) -> _Root:
    xp, w = namespace(square), weights.values
    # A row that depends on the others gets a pivot the size of rounding, and not zero.
    rounding = eps(square) * xp.sqrt(square[0, 0])
    shifted = square + xp.diag(rounding**2 + (~active).astype(w.dtype))
    upper, inverse = (masked(part, active[None]) for part in lapack.cholesky(shifted))
    independent = diagonal(upper) > _DEPENDENT_PIVOT * rounding
    even = (~weights.counted | (w > math.sqrt(eps(w)) * w.max())).all()  # U loses the digits of light rows
    return _Root(upper.T, inverse, survives_squaring(square, masked(inverse, independent[None])) & even)


@numpy_or_jit("intercept")
def _from_root(first: Basis, root: _Root, weights: Weights, intercept: bool) -> _FromRoot:
    U, spanned = first.penalised[:, ::-1], first.active[::-1]
    svd, accurate = refined(namespace(U).eye(len(U), dtype=U.dtype), root.lower, spanned)
    # Above this, no scaling of the columns would make a direction count as null.
    active = svd.s > RANK_ULPS * tolerance(svd.s) * svd.s.max()
    engine, rotation = spectral_from_svd(root.lower, active, svd)
    engine = engine.replace(right=U[:, :0], mix=root.inverse @ engine.right.T)
    basis, high_leverage = spanned_by(U[:, :0], U @ rotation, active, 0, weights, intercept)
    return _FromRoot(Wide(basis, engine, ~accurate), high_leverage, masked(svd.u, (spanned & ~active)[None]))


@numpy_or_jit()
def _are_null(directions: Array, rows: Array, log_s2: Array) -> Array:
    """Whether these combinations of the rows are rounding, even with the columns scaled to unit length."""
    xp, spread = namespace(rows), norms(rows, 0)
    columns = (spread > 0).sum().astype(rows.dtype)
    # Two lower bounds on the largest singular value after that scaling.
    largest = xp.maximum(xp.exp(log_s2.max() / 2) / spread.max(), xp.sqrt(columns / len(rows)))
    return (squares(divide(directions.T @ rows, spread[None]), 1) < (RANK_ULPS * eps(rows) * largest) ** 2).all()
