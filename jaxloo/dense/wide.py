"""One ridge penalty on wide data, through n×n matrices.

The eigenvectors U of XXᵀ are accurate up to a condition number of about 400. Beyond that they still make the
rows of UᵀWX nearly orthogonal, so that those can be squared safely and their Cholesky factor stands in for X.
"""

import jax.numpy as jnp
from jax import Array

from .. import lapack
from ..host import stage
from ..linalg import divide, norms, repair_if, squares, survives_squaring, tolerance
from ..precision import eps, jit
from ..rows import gram, outer
from ..smoother import Weights
from ..svd import LEAST_REFINED, refined
from .basis import Basis, spanned_by, with_exact_outside
from .dual import decompose
from .orthonormal import RANK_ULPS, Centre, centre_of
from .spectral import Spectral, spectral, spectral_from_svd

Found = tuple[Basis, Spectral, Array]  # the last is whether the data needs a more careful route


def wide_ridge(X: Array, weights: Weights, intercept: bool, fast_only: bool) -> tuple[Centre, Basis, Spectral, Array]:
    centre, found = _by_eigh(X, weights, intercept)
    if fast_only or len(X) < LEAST_REFINED:
        return centre, *found
    return centre, *repair_if(found[2], lambda: _by_turned_rows(found, weights, intercept), found)


@stage("intercept")
def _by_eigh(X: Array, weights: Weights, intercept: bool) -> tuple[Centre, Found]:
    centre = centre_of(X, weights.values, intercept)
    centred, kernel = outer(X, centre)
    basis, engine, delicate = _from_spectrum(decompose(kernel, weights, intercept), centre, weights, intercept)
    return centre, (basis, engine.replace(right=centred), delicate)


@jit("intercept")
def _from_spectrum(spectrum: tuple[Array, Array, Array], centre: Centre, weights: Weights, intercept: bool) -> Found:
    s2, U, alive = spectrum
    accurate = jnp.all(~alive | (eps(s2) * s2[-1] < tolerance(s2) * s2))
    basis, _ = spanned_by(U[:, :0], U, alive, jnp.zeros((), int), weights, intercept)
    mix = weights.values[:, None] * U / jnp.where(alive, s2, 1)
    engine = spectral(jnp.log(s2), alive, U[:, :0], mix).replace(defect=jnp.zeros_like(mix))
    return basis, engine, ~accurate & jnp.all(jnp.isfinite(centre.offset))


def _by_turned_rows(rough: Found, weights: Weights, intercept: bool) -> Found:
    rows, root, inverse, usable = _turn(rough[0], rough[1].right, weights)

    def finish() -> Found:
        basis, engine, delicate, failed = _from_root(rough[0], rows, root, inverse, weights, intercept)
        return with_exact_outside(basis, delicate, weights), engine.replace(right=rows), failed

    return repair_if(usable, finish, rough)


@jit()
def _turn(rough: Basis, centred: Array, weights: Weights) -> tuple[Array, Array, Array, Array]:
    """UᵀWX, longest row first; L with LLᵀ its square; L⁻ᵀ; and whether they are accurate."""
    w, alive = weights.values, rough.alive[::-1]
    rows = (w[:, None] * rough.penalised[:, ::-1]).T @ centred
    square = gram(jnp.ones(rows.shape[1], w.dtype), rows.T)
    # A row that depends on the others gets a pivot the size of rounding, and not zero.
    rounding = eps(w) * jnp.sqrt(square[0, 0])
    upper, inverse = lapack.cholesky(square + jnp.diag(rounding**2 + ~alive))
    upper, inverse = upper * alive, inverse * alive
    accurate = survives_squaring(square, inverse * (jnp.diagonal(upper) > 1e3 * rounding))
    even = jnp.all(~weights.counted | (w > eps(w) ** 0.5 * jnp.max(w)))  # U loses the digits of light rows
    return rows, upper.T, inverse, accurate & even


@jit("intercept")
def _from_root(
    rough: Basis, rows: Array, root: Array, inverse: Array, weights: Weights, intercept: bool
) -> tuple[Basis, Spectral, Array, Array]:
    """The basis, the engine, whether some leverage is near 1, and whether this route failed."""
    U, spanned = rough.penalised[:, ::-1], rough.alive[::-1]
    (turn, s, vt), accurate = refined((jnp.eye(len(U), dtype=U.dtype), jnp.ones_like(U[0]), root), spanned)
    # Above this, no scaling of the columns would make a direction count as null.
    alive = s > RANK_ULPS * tolerance(s) * jnp.max(s)
    doubtful = spanned & ~alive
    clear = repair_if(jnp.any(doubtful), lambda: _are_null(turn * doubtful, rows, jnp.max(s)), jnp.array(True))
    engine, rotation = spectral_from_svd(root, alive, (turn, s, vt))
    basis, delicate = spanned_by(U[:, :0], U @ rotation, alive, jnp.zeros((), int), weights, intercept)
    return basis, engine.replace(right=U[:, :0], mix=inverse @ engine.right.T), delicate, ~(accurate & clear)


def _are_null(directions: Array, rows: Array, largest: Array) -> Array:
    """Whether these combinations of the rows are rounding, even with the columns scaled to unit length."""
    spread = norms(rows, 0)
    largest_scaled = jnp.maximum(largest / jnp.max(spread), jnp.sqrt(jnp.sum(spread > 0) / len(rows)))
    return jnp.all(squares(divide(directions.T @ rows, spread), 1) < (RANK_ULPS * eps(rows) * largest_scaled) ** 2)
