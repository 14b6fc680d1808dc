"""A QR factorisation of the centred design, orthonormal under the weights, that reveals its rank.

Everything tall is a matrix product. Well-conditioned data takes one Cholesky QR. Other data is first
rotated and rescaled until Cholesky QR is accurate on it. A product treats each row alone, so light rows
keep their digits without any sorting, and the basis is stored without the weights.
"""

import jax.numpy as jnp
from jax import Array

from .. import lapack
from ..linalg import cholesky, divide, norms, repair_if
from ..precision import eps, jit
from ..rows import gram, map_rows, pick, sum_rows
from ..tree import Tree

_RANK_ULPS = 16


class Centre(Tree):
    """The weighted mean, as a row of the data plus an offset, so that timestamps keep their digits."""

    origin: Array
    offset: Array

    def __call__(self, rows: Array) -> Array:
        return (rows - self.origin) - self.offset


def centre_of(rows: Array, w: Array, intercept: bool) -> Centre:
    """Zero without an intercept. Either way, the offset of a column that is not finite is NaN."""
    origin = pick(rows, jnp.argmax(w)) * intercept
    total = sum_rows(lambda w, block: w @ (block - origin), w, rows)
    return Centre(origin=origin, offset=total / jnp.sum(w) * intercept)


class Orthonormal(Tree):
    """Centred X = QR, where Q = centre(rows)·to_basis and QᵀWQ = diag(alive)."""

    centre: Centre
    to_basis: Array
    R: Array  # (r, p), rows that are alive first, the rest zero
    right_inverse: Array  # (p, r)
    alive: Array
    condition: Array  # of the columns scaled to unit length, where the fast route was not enough


@jit("intercept")
def cholesky_qr(rows: Array, w: Array, intercept: bool, alive: Array | None = None) -> tuple[Orthonormal, Array]:
    """The fast route, and whether the data needs the careful one."""
    alive = jnp.ones(rows.shape[1], bool) if alive is None else alive
    centre = centre_of(rows, w, intercept)
    upper, inverse, accurate = cholesky(gram(w, rows, centre) + jnp.diag(~alive))
    upper, inverse = upper * alive, inverse * alive
    condition = jnp.ones((), rows.dtype)
    found = Orthonormal(
        centre=centre, to_basis=inverse, R=upper, right_inverse=inverse, alive=alive, condition=condition
    )
    return found, ~accurate & jnp.all(jnp.isfinite(centre.offset))


@jit("intercept")
def careful_qr(X: Array, w: Array, intercept: bool) -> tuple[Array, Orthonormal]:
    """`rows` and the factorisation, for X of any shape, rank and scaling."""
    centre, root_w = centre_of(X, w, intercept), jnp.sqrt(w / jnp.max(w))[:, None]
    spread = norms(root_w * centre(X), 0)
    size = jnp.hypot(spread, (centre.origin + centre.offset) * jnp.linalg.norm(root_w))
    spread, size = spread * jnp.sqrt(jnp.max(w)), size * jnp.sqrt(jnp.max(w))

    def unit(block: Array) -> Array:
        return divide(centre(block), spread)

    if X.shape[1] > X.shape[0]:
        row_space, upper = lapack.qr(unit(X).T)
        rotation = lapack.eigh(gram(w, upper.T))[1]
        rotated, rotation = upper.T @ rotation, row_space @ rotation
    else:
        rotation = lapack.eigh(gram(w, X, unit))[1]
        rotated = map_rows(lambda block: unit(block) @ rotation, X)

    # The rotation leaves what the first Gram matrix could not resolve in small columns of their own.
    # The second resolves those, so its square root has X's singular values down to rounding.
    second = gram(w, rotated)
    length = jnp.sqrt(jnp.diagonal(second))
    values, vectors = lapack.eigh(divide(second, jnp.outer(length, length)))
    _, s, vt = lapack.svd(jnp.sqrt(jnp.maximum(values, 0))[:, None] * vectors.T * length)
    directions = rotation @ vt.T

    # A column far from zero was rounded more coarsely than its spread suggests.
    coarseness = jnp.clip(divide(size, spread), 1, eps(X) ** (-1 / 3))
    noise = _RANK_ULPS * eps(X) * jnp.maximum(s[0], norms(coarseness[:, None] * directions, 0))
    order = jnp.argsort(~(s > noise), stable=True)
    alive, s, vt, directions = (s > noise)[order], s[order], vt[order], directions[:, order]

    whiten = divide(vt.T, s, alive)
    rows = map_rows(lambda block: block @ whiten, rotated)
    polished, _ = cholesky_qr(rows, w, intercept, alive)
    return rows, polished.replace(
        R=polished.R @ (s[:, None] * directions.T * spread),
        right_inverse=divide(divide(directions, s, alive), spread[:, None]) @ polished.to_basis,
        condition=jnp.max(divide(jnp.max(s), s, alive)),
    )


def orthonormalise(X: Array, w: Array, intercept: bool) -> tuple[Array, Orthonormal]:
    """`rows` and the factorisation, by whichever route the data needs."""
    if X.shape[1] > X.shape[0]:
        return careful_qr(X, w, intercept)
    found, delicate = cholesky_qr(X, w, intercept)
    return repair_if(delicate, lambda: careful_qr(X, w, intercept), (X, found))
