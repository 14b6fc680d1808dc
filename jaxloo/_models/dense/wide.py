"""One ridge penalty on wide data, through n×n matrices.

The eigenvectors U of XXᵀ serve every λ that outweighs the rounding in XXᵀ. For lower λ they still make the
rows of UᵀWX nearly orthogonal, so that those can be squared safely and their Cholesky factor stands in for X.
"""

import jax.numpy as jnp
from jax import Array

from jaxloo._core.compiled import jit
from jaxloo._core.control import repair_if
from jaxloo._core.precision import eps
from jaxloo._inputs.weights import Weights
from jaxloo._linalg import lapack
from jaxloo._linalg.arithmetic import divide, norms, squares
from jaxloo._linalg.factorisations import survives_squaring
from jaxloo._linalg.host import stage
from jaxloo._linalg.products import outer, outer_of_product
from jaxloo._linalg.svd import refined
from jaxloo._linalg.tolerances import RANK_ULPS, tolerance
from jaxloo._models.dense.basis import Basis, spanned_by, with_exact_outside
from jaxloo._models.dense.dual import decompose
from jaxloo._models.dense.orthonormal import Centre, centre_of
from jaxloo._models.dense.spectral import Spectral, spectral, spectral_from_svd

LEAST_TURNED = 128  # rows; with fewer, a QR factorisation is quick, and quicker to compile
LARGE = 256  # rows; from here the careful routes cost real time
_LARGE_BOUND = 1e-7  # on eps·‖XXᵀ‖/(λ + s²) for large data; measured errors in scores are a fiftieth of it or less

Found = tuple[Basis, Spectral, Array]  # the last is whether some λ needs a more careful route


@stage("intercept")
def by_eigh(X: Array, weights: Weights, intercept: bool) -> tuple[Centre, Found, Array]:
    """Also a log λ above which the result is accurate, whatever the spectrum."""
    centre = centre_of(X, weights.values, intercept)
    centred, kernel = outer(X, centre)
    (basis, engine, delicate), least = _from_spectrum(decompose(kernel, weights, intercept), centre, weights, intercept)
    return centre, (basis, engine.replace(right=centred), delicate), least


@jit("intercept")
def _from_spectrum(
    spectrum: tuple[Array, Array, Array], centre: Centre, weights: Weights, intercept: bool
) -> tuple[Found, Array]:
    (s2, U, active), w = spectrum, weights.values
    # Light rows feel the rounding of heavy ones.
    evenness = jnp.sqrt(jnp.min(w, where=weights.counted, initial=jnp.inf) / jnp.max(w))
    least = eps(s2) * s2[-1] / jnp.maximum(tolerance(s2), _LARGE_BOUND * evenness * (len(s2) >= LARGE))
    accurate = jnp.all(~active | (least < s2))
    s2 = jnp.maximum(s2, eps(s2) ** 2 * s2[-1])  # a direction that rounding has hidden still has a coefficient
    basis, _ = spanned_by(U[:, :0], U, active, jnp.zeros((), int), weights, intercept)
    mix = w[:, None] * U / jnp.where(active, s2, 1)
    engine = spectral(jnp.log(s2), active, U[:, :0], mix).replace(defect=jnp.zeros_like(mix))
    return (basis, engine, ~accurate & jnp.all(jnp.isfinite(centre.offset))), jnp.log(least)


def by_turned_rows(rough: Found, weights: Weights, intercept: bool) -> Found:
    rows, (root, inverse, usable) = _turn(rough[1].right, rough[0], weights)

    def finish() -> Found:
        (basis, engine, failed), delicate, dropped = _from_root(rough[0], root, inverse, weights, intercept)
        failed = repair_if(jnp.any(dropped), lambda: failed | ~_are_null(dropped, rows, engine.log_s2), failed)
        return with_exact_outside(basis, delicate, weights), engine.replace(right=rows), failed

    return repair_if(usable, finish, rough)


@stage()
def _turn(centred: Array, rough: Basis, weights: Weights) -> tuple[Array, tuple[Array, Array, Array]]:
    """UᵀWX, longest row first, and the root of its square."""
    rows, square = outer_of_product(centred, _weighted_transpose(rough, weights))
    return rows, _root(square, rough.active[::-1], weights)


@jit()
def _weighted_transpose(rough: Basis, weights: Weights) -> Array:
    return rough.penalised.T[::-1] * weights.values


@jit()
def _root(square: Array, active: Array, weights: Weights) -> tuple[Array, Array, Array]:
    """L with LLᵀ = square, L⁻ᵀ, and whether they will do."""
    # A row that depends on the others gets a pivot the size of rounding, and not zero.
    w, rounding = weights.values, eps(square) * jnp.sqrt(square[0, 0])
    upper, inverse = lapack.cholesky(square + jnp.diag(rounding**2 + ~active))
    upper, inverse = upper * active, inverse * active
    accurate = survives_squaring(square, inverse * (jnp.diagonal(upper) > 1e3 * rounding))
    even = jnp.all(~weights.counted | (w > eps(w) ** 0.5 * jnp.max(w)))  # U loses the digits of light rows
    return upper.T, inverse, accurate & even


@jit("intercept")
def _from_root(
    rough: Basis, root: Array, inverse: Array, weights: Weights, intercept: bool
) -> tuple[Found, Array, Array]:
    """Also whether some leverage is near 1, and the combinations of the turned rows that were taken for zero."""
    U, spanned = rough.penalised[:, ::-1], rough.active[::-1]
    (turn, s, vt), accurate = refined(jnp.eye(len(U), dtype=U.dtype), root, spanned)
    # Above this, no scaling of the columns would make a direction count as null.
    active = s > RANK_ULPS * tolerance(s) * jnp.max(s)
    engine, rotation = spectral_from_svd(root, active, (turn, s, vt))
    engine = engine.replace(right=U[:, :0], mix=inverse @ engine.right.T)
    basis, delicate = spanned_by(U[:, :0], U @ rotation, active, jnp.zeros((), int), weights, intercept)
    return (basis, engine, ~accurate), delicate, turn * (spanned & ~active)


@jit()
def _are_null(directions: Array, rows: Array, log_s2: Array) -> Array:
    """Whether these combinations of the rows are rounding, even with the columns scaled to unit length."""
    spread = norms(rows, 0)
    # Two lower bounds on the largest singular value after that scaling.
    largest = jnp.maximum(jnp.exp(jnp.max(log_s2) / 2) / jnp.max(spread), jnp.sqrt(jnp.sum(spread > 0) / len(rows)))
    return jnp.all(squares(divide(directions.T @ rows, spread), 1) < (RANK_ULPS * eps(rows) * largest) ** 2)
