"""A QR factorisation of the centred design, orthonormal under the weights, that reveals its rank.

Everything tall is a matrix product. Well-conditioned data takes one Cholesky QR. Other data is first
rotated and rescaled until Cholesky QR is accurate on it. A product treats each row alone, so light rows
keep their digits without any sorting, and the basis is stored without the weights.
"""

import jax.numpy as jnp
from jax import Array

from jaxloo._core.control import repair_if
from jaxloo._core.precision import eps, jit
from jaxloo._core.rows import pick, sum_rows
from jaxloo._core.tree import Tree
from jaxloo._linalg import lapack
from jaxloo._linalg.arithmetic import divide, norms, squares
from jaxloo._linalg.factorisations import cholesky, graded_basis
from jaxloo._linalg.host import stage
from jaxloo._linalg.products import gram, times
from jaxloo._linalg.svd import refined
from jaxloo._linalg.tolerances import tolerance

RANK_ULPS = 16
_WEAK_ULPS = 6  # of the largest singular value: the rounding in the smallest, as measured
FLOAT32_CONDITION_LIMIT = 1e4  # float32 keeps about three digits at this condition number
_COMPUTED_DIGITS = 0.6  # the share of its digits that a computed column keeps: 4e-10 in float64, 7e-5 in float32


def is_rounding(sizes: Array, ceiling: Array | float, unit_roundoff: float) -> Array:
    """Which singular values, relative to the columns' lengths, are below the ceiling and a wide gap.

    Columns that were computed, as a basis or another unit is, carry rounding far above that of their last
    digit. The gap tells it from a spectrum that merely decays.
    """
    clear = jnp.min(jnp.where(sizes >= ceiling, sizes, 1), initial=1)
    return sizes < jnp.minimum(ceiling, unit_roundoff ** (1 / 3) * clear)


class Centre(Tree):
    """The weighted mean, as a row of the data plus an offset, so that timestamps keep their digits."""

    origin: Array
    offset: Array

    def __call__(self, rows: Array) -> Array:
        rows = rows - self.origin
        rows -= self.offset  # in place, for NumPy
        return rows


@jit("intercept")
def centre_of(rows: Array, w: Array, intercept: bool) -> Centre:
    """Zero without an intercept. Either way, the offset of a column that is not finite is NaN."""
    origin = pick(rows, jnp.argmax(w)) * intercept
    total = sum_rows(lambda w, block: w @ (block - origin), w, rows)
    return Centre(origin=origin, offset=total / jnp.sum(w) * intercept)


class Orthonormal(Tree):
    """Centred X = QR, where Q = centre(rows)·to_basis and QᵀWQ = diag(active)."""

    centre: Centre
    to_basis: Array
    R: Array  # (r, p), rows that are active first, the rest zero
    right_inverse: Array  # (p, r)
    active: Array
    condition: Array  # of the columns scaled to unit length, where the fast route was not enough
    noise: Array  # (p,): each column's rounding, as far as it falls on directions too weak for float32
    evenness: Array | float = 1.0  # a direction seen only in rows of typical weight is this much smaller for it


def orthonormalise(
    X: Array, w: Array, intercept: bool, fast_only: bool, computed: bool
) -> tuple[Centre, Array, Orthonormal] | None:
    """X's centre, `rows` and the factorisation, by whichever route the data needs, unless that is ruled out.

    `computed` says that X may hold bases that were computed from the data, and so carry more rounding.
    """
    if X.shape[1] > X.shape[0]:
        return None if fast_only else _wide_qr(X, w, computed, intercept)
    found, normal, delicate = _fast_qr(X, w, intercept)
    if fast_only and delicate:
        return None
    return found.centre, *repair_if(
        delicate, lambda: _careful_qr(X, w, found.centre, normal, computed, intercept), (X, found)
    )


@stage("intercept")
def _fast_qr(X: Array, w: Array, intercept: bool) -> tuple[Orthonormal, Array, Array]:
    """The factorisation, XᵀWX, and whether the data needs the careful route."""
    centre = centre_of(X, w, intercept)
    normal = gram(w, X, centre)
    found, delicate = _cholesky_qr(normal, centre)
    return found, normal, delicate


@jit()
def _cholesky_qr(normal: Array, centre: Centre, active: Array | None = None) -> tuple[Orthonormal, Array]:
    active = jnp.ones(len(normal), bool) if active is None else active
    upper, inverse, accurate = cholesky(normal + jnp.diag(~active))
    upper, inverse = upper * active, inverse * active
    found = Orthonormal(
        centre=centre,
        to_basis=inverse,
        R=upper,
        right_inverse=inverse,
        active=active,
        condition=jnp.ones((), normal.dtype),
        noise=jnp.zeros(len(normal), normal.dtype),
    )
    return found, ~accurate & jnp.all(jnp.isfinite(centre.offset))


class Rotation(Tree):
    """rotated = (centre(X)/spread)·matrix."""

    centre: Centre
    spread: Array  # the lengths of the centred columns
    matrix: Array


@stage("intercept")
def _careful_qr(
    X: Array, w: Array, centre: Centre, normal: Array, computed: bool, intercept: bool
) -> tuple[Array, Orthonormal]:
    """`rows` and the factorisation, for tall X of any rank and scaling."""
    scaled, out_of_range = _scale_to_unit(normal)
    rotation, to_rotated = _rotation(centre, *repair_if(out_of_range, lambda: _unit_gram(X, w, centre), scaled))
    return _from_rotated(times(X, centre, to_rotated)[0], w, rotation, computed, intercept)


@jit()
def _scale_to_unit(normal: Array) -> tuple[tuple[Array, Array], Array]:
    """The columns' lengths, their Gram matrix at length 1, and whether squaring them left the float type's range."""
    spread = jnp.sqrt(jnp.diagonal(normal))
    in_range = jnp.abs(jnp.log(spread)) < jnp.log(jnp.finfo(normal.dtype).max) / 4
    return (spread, normal / jnp.outer(spread, spread)), ~jnp.all(in_range)


def _spread(X: Array, w: Array, centre: Centre) -> Array:
    return norms(jnp.sqrt(w / jnp.max(w))[:, None] * centre(X), 0) * jnp.sqrt(jnp.max(w))


@jit()
def _unit_gram(X: Array, w: Array, centre: Centre) -> tuple[Array, Array]:
    spread = _spread(X, w, centre)
    return spread, gram(w, X, lambda block: divide(centre(block), spread))


@jit()
def _rotation(centre: Centre, spread: Array, unit_gram: Array) -> tuple[Rotation, Array]:
    matrix = lapack.eigh(unit_gram)[1]
    return Rotation(centre=centre, spread=spread, matrix=matrix), divide(matrix, spread[:, None])


@jit("intercept")
def _wide_qr(X: Array, w: Array, computed: bool, intercept: bool) -> tuple[Centre, Array, Orthonormal]:
    centre = centre_of(X, w, intercept)
    spread = _spread(X, w, centre)
    row_space = _row_space(jnp.where(w[:, None] > 0, divide(X - centre.origin, spread), 0))
    coordinates = divide(centre(X), spread) @ row_space
    turn = lapack.eigh(gram(w, coordinates))[1]
    rotation = Rotation(centre=centre, spread=spread, matrix=row_space @ turn)
    return centre, *_from_rotated(coordinates @ turn, w, rotation, computed, intercept)


def _row_space(rows: Array) -> Array:
    """Columns that span the rows. They are orthonormal, but fade to zero where only rounding is left to span."""
    unit = divide(rows, norms(rows, 1)[:, None])
    return graded_basis(jnp.vstack([unit.T, eps(rows) * jnp.eye(len(rows), dtype=rows.dtype)]))[0][: rows.shape[1]]


def _from_rotated(
    rotated: Array, w: Array, rotation: Rotation, computed: bool, intercept: bool
) -> tuple[Array, Orthonormal]:
    centre = centre_of(rotated, w, intercept)
    rough, normal, unresolved = _reveal_rank(gram(w, rotated, centre), w, centre, rotation, computed)

    def measure_again() -> tuple[Array, Orthonormal, Array]:
        (rows,) = times(rotated, centre, rough.to_basis)
        again = rough.replace(centre=centre_of(rows, w, intercept), to_basis=jnp.eye(len(normal), dtype=w.dtype))
        return rows, again, gram(w, rows, again.centre)

    rows, basis, measured = repair_if(unresolved, measure_again, (rotated, rough, normal))
    return rows, _polish(basis, measured)


@jit()
def _reveal_rank(
    second: Array, w: Array, centre: Centre, rotation: Rotation, computed: bool
) -> tuple[Orthonormal, Array, Array]:
    """A nearly orthonormal basis, its Gram matrix, and whether that must be measured on the rows instead."""
    # The rotation leaves what the first Gram matrix could not resolve in small columns of their own.
    # The second resolves those, so its square root has X's singular values down to rounding.
    length, spread = jnp.sqrt(jnp.diagonal(second)), rotation.spread
    s, vt = _singular_directions(divide(second, jnp.outer(length, length)), length)
    directions = rotation.matrix @ vt.T

    # A column far from zero was rounded more coarsely than its spread suggests.
    level = (rotation.centre.origin + rotation.centre.offset) * jnp.sqrt(jnp.sum(w))
    coarseness = jnp.clip(divide(jnp.hypot(spread, level), spread), 1, eps(w) ** (-1 / 3))
    noise = RANK_ULPS * eps(w) * jnp.maximum(s[0], norms(coarseness[:, None] * directions, 0))
    log_typical = jnp.sum(jnp.log(jnp.where(w > 0, w / jnp.max(w), 1))) / jnp.sum(w > 0, dtype=w.dtype)
    evenness = jnp.exp(log_typical / 2) * jnp.sqrt(jnp.sum(w > 0, dtype=w.dtype) * jnp.max(w) / jnp.sum(w))
    ceiling = computed * evenness * eps(w) ** _COMPUTED_DIGITS
    active = (s > noise) & ~is_rounding(jnp.where(s > noise, s, 0), ceiling, eps(w))
    order = jnp.argsort(~active, stable=True)
    active, s, vt, directions = active[order], s[order], vt[order], directions[:, order]

    # What a weak direction loses to rounding, or to being taken for zero. Their errors average, and do not add.
    lost = (s * FLOAT32_CONDITION_LIMIT < jnp.max(s)) * _WEAK_ULPS * eps(w) * jnp.max(s) + ~active * s
    lost *= divide(jnp.max(lost), norms(lost, 0))

    whiten = divide(vt.T, s, active)
    rough = Orthonormal(
        centre=centre,
        to_basis=whiten,
        R=s[:, None] * directions.T * spread,
        right_inverse=divide(divide(directions, s, active), spread[:, None]),
        active=active,
        condition=jnp.max(divide(jnp.max(s), s, active)),
        noise=spread * norms(directions * lost, 1),
        evenness=evenness,
    )
    inflation = squares(length[:, None] * whiten, 0)
    return rough, whiten.T @ second @ whiten, eps(w) * jnp.sqrt(squares(inflation)) > tolerance(w) / 10


def _singular_directions(cosines: Array, length: Array) -> tuple[Array, Array]:
    """Roughly the singular values and Vᵀ, largest first, of columns with these cosines and lengths."""

    def by_svd() -> tuple[Array, Array]:
        values, vectors = lapack.eigh(cosines)
        columns = length[:, None] * vectors * jnp.sqrt(jnp.maximum(values, 0))
        (v, s, _), _ = refined(identity, columns, length > 0, eps(length) * jnp.max(length))
        return jnp.sort(s, descending=True), v.T[jnp.argsort(s, descending=True)]

    order, identity = jnp.argsort(-length), jnp.eye(len(length), dtype=length.dtype)
    visible = length > RANK_ULPS * eps(length) * jnp.max(length)
    skew = squares((cosines - identity) * jnp.outer(visible, visible))
    return repair_if(skew > 0.1**2, by_svd, (length[order], identity[order]))


@jit()
def _polish(rough: Orthonormal, normal: Array) -> Orthonormal:
    step, _ = _cholesky_qr(normal, rough.centre, rough.active)
    return rough.replace(
        to_basis=rough.to_basis @ step.to_basis, R=step.R @ rough.R, right_inverse=rough.right_inverse @ step.to_basis
    )
