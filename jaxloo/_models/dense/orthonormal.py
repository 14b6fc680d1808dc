"""A QR factorisation of the centred design, orthonormal under the weights, that reveals its rank.

Everything tall is a matrix product. Well-conditioned data takes one Cholesky QR. Other data is first
rotated and rescaled until Cholesky QR is accurate on it. A product treats each row alone, so light rows
keep their digits without any sorting, and the basis is stored without the weights.
"""

import math
from typing import NamedTuple

import numpy as np
from jax import Array

from jaxloo._core.compiled import numpy_or_jit
from jaxloo._core.control import repair_if
from jaxloo._core.precision import eps
from jaxloo._core.rows import pick, sum_rows
from jaxloo._core.tree import Tree, namespace
from jaxloo._linalg import lapack
from jaxloo._linalg.arithmetic import diagonal, divide, mask_matrix, masked, norms, squares
from jaxloo._linalg.factorisations import cholesky, graded_basis
from jaxloo._linalg.products import gram, times
from jaxloo._linalg.svd import refined
from jaxloo._linalg.tolerances import FLOAT32_CONDITION_LIMIT, RANK_ULPS, tolerance

_WEAK_ULPS = 6  # of the largest singular value: the rounding in the smallest, as measured
_COMPUTED_DIGITS = 0.6  # the share of its digits that a computed column keeps: 4e-10 in float64, 7e-5 in float32
_GAP_DIGITS = 1 / 3  # the share of the digits that lies between real singular values and rounding: 6e-6 in float64
_LEVEL_DIGITS = 1 / 3  # the most that a column is taken to have lost to its level, so that timestamps still count
_SAFE_EXPONENTS = 1 / 4  # the share of the exponent range in which a length's square, times another's, stays finite
_POLISH_MARGIN = 10  # the last Cholesky QR must be this far within `tolerance`, since nothing checks it
_MOST_SKEW = 0.1  # columns whose cosines have a smaller norm have singular values within a twentieth of their lengths


def is_rounding(sizes: Array, ceiling: Array | float, unit_roundoff: float) -> Array:
    """Which singular values, relative to the columns' lengths, are below the ceiling and a wide gap.

    Columns that were computed, as a basis or another unit is, carry rounding far above that of their last
    digit. The gap tells it from a spectrum that merely decays.
    """
    xp = namespace(sizes)
    clear = xp.where(sizes >= ceiling, sizes, 1).min(initial=1)
    return sizes < xp.minimum(ceiling, unit_roundoff**_GAP_DIGITS * clear)


class Centre(Tree):
    """The weighted mean, as a row of the data plus an offset, so that timestamps keep their digits."""

    origin: Array
    offset: Array

    def __call__(self, rows: Array) -> Array:
        rows = rows - self.origin[None]
        rows -= self.offset[None]  # in place, for NumPy
        return rows

    @property
    def finite(self) -> Array:
        """Whether the data was."""
        return namespace(self.offset).isfinite(self.offset).all()


@numpy_or_jit("intercept")
def centre_of(rows: Array, w: Array, intercept: bool) -> Centre:
    """Zero without an intercept. Either way, the offset of a column that is not finite is NaN."""
    origin = pick(rows, w.argmax()) * int(intercept)
    total = sum_rows(lambda w, block: w @ (block - origin[None]), w, rows)
    return Centre(origin=origin, offset=total / w.sum() * int(intercept))


class Orthonormal(Tree):
    """Centred X = QR, where Q = centre(rows)·to_basis and QᵀWQ = diag(active).

    `rows`, which is X or a rotation of it, is kept apart: a compiled function would copy it.
    """

    centre: Centre
    to_basis: Array
    R: Array  # (r, p), rows that are active first, the rest zero
    right_inverse: Array  # (p, r)
    active: Array
    condition: Array  # of the columns scaled to unit length, where the fast route was not enough
    noise: Array  # (p,): each column's rounding, as far as it falls on directions too weak for float32
    evenness: Array | float = 1.0  # a direction seen only in rows of typical weight is this much smaller for it


class Qr(NamedTuple):
    centre: Centre  # of X
    rows: Array
    factors: Orthonormal


class Attempt(NamedTuple):
    """A factorisation from a Gram matrix, which may have lost too many digits to serve as it is."""

    factors: Orthonormal
    gram: Array
    ill_conditioned: Array


def orthonormalise(X: Array, w: Array, intercept: bool, computed: bool) -> Qr:
    """The factorisation, by whichever route the data needs.

    `computed` says that X may hold bases that were computed from the data, and so carry more rounding.
    """
    if X.shape[1] > X.shape[0]:
        return _wide_qr(X, w, computed, intercept)
    fast = fast_qr(X, w, intercept)
    centre = fast.factors.centre
    rows, factors = repair_if(
        fast.ill_conditioned, lambda: _careful_qr(X, w, centre, fast.gram, computed, intercept), (X, fast.factors)
    )
    return Qr(centre, rows, factors)


@numpy_or_jit("intercept")
def fast_qr(X: Array, w: Array, intercept: bool) -> Attempt:
    """One Cholesky QR of tall X, which is its own `rows`."""
    centre = centre_of(X, w, intercept)
    normal = gram(w, X, centre)
    factors, ill_conditioned = _cholesky_qr(normal, centre)
    return Attempt(factors, normal, ill_conditioned)


@numpy_or_jit()
def _cholesky_qr(normal: Array, centre: Centre, active: Array | None = None) -> tuple[Orthonormal, Array]:
    xp = namespace(normal)
    upper, inverse, accurate = cholesky(normal if active is None else normal + mask_matrix(~active, normal))
    if active is not None:
        upper, inverse = masked(upper, active[None]), masked(inverse, active[None])
    factors = Orthonormal(
        centre=centre,
        to_basis=inverse,
        R=upper,
        right_inverse=inverse,
        active=xp.ones(len(normal), bool) if active is None else active,
        condition=xp.ones((), normal.dtype),
        noise=xp.zeros(len(normal), normal.dtype),
    )
    return factors, ~accurate & centre.finite


class Rotation(Tree):
    """rotated = (centre(X)/spread)·matrix."""

    centre: Centre
    spread: Array  # the lengths of the centred columns
    matrix: Array


@numpy_or_jit("intercept")
def _careful_qr(
    X: Array, w: Array, centre: Centre, normal: Array, computed: bool, intercept: bool
) -> tuple[Array, Orthonormal]:
    """`rows` and the factorisation, for tall X of any rank and scaling."""
    scaled, out_of_range = _scale_to_unit(normal)
    rotation, to_rotated = _rotation(centre, *repair_if(out_of_range, lambda: _unit_gram(X, w, centre), scaled))
    return _from_rotated(times(X, centre, to_rotated)[0], w, rotation, computed, intercept)


@numpy_or_jit()
def _scale_to_unit(normal: Array) -> tuple[tuple[Array, Array], Array]:
    """The columns' lengths, their Gram matrix at length 1, and whether squaring them left the float type's range."""
    xp = namespace(normal)
    spread = xp.sqrt(diagonal(normal))
    in_range = abs(xp.log(spread)) < _SAFE_EXPONENTS * math.log(np.finfo(normal.dtype).max)
    return (spread, normal / xp.outer(spread, spread)), ~in_range.all()


def _spread(X: Array, w: Array, centre: Centre) -> Array:
    """The lengths of the centred columns. A subnormal one has no reciprocal, and is zero, as XLA has it on a CPU."""
    xp = namespace(X)
    spread = norms(xp.sqrt(w / w.max())[:, None] * centre(X), 0) * xp.sqrt(w.max())
    return xp.where(spread < np.finfo(X.dtype).tiny, 0, spread)


@numpy_or_jit()
def _unit_gram(X: Array, w: Array, centre: Centre) -> tuple[Array, Array]:
    spread = _spread(X, w, centre)
    return spread, gram(w, X, lambda block: divide(centre(block), spread[None]))


@numpy_or_jit()
def _rotation(centre: Centre, spread: Array, unit_gram: Array) -> tuple[Rotation, Array]:
    matrix = lapack.eigh(unit_gram)[1]
    return Rotation(centre=centre, spread=spread, matrix=matrix), divide(matrix, spread[:, None])


@numpy_or_jit("intercept")
def _wide_qr(X: Array, w: Array, computed: bool, intercept: bool) -> Qr:
    centre = centre_of(X, w, intercept)
    spread = _spread(X, w, centre)
    row_space = _row_space(namespace(X).where(w[:, None] > 0, divide(X - centre.origin[None], spread[None]), 0))
    coordinates = divide(centre(X), spread[None]) @ row_space
    axes = lapack.eigh(gram(w, coordinates))[1]
    rotation = Rotation(centre=centre, spread=spread, matrix=row_space @ axes)
    return Qr(centre, *_from_rotated(coordinates @ axes, w, rotation, computed, intercept))


def _row_space(rows: Array) -> Array:
    """Columns that span the rows. They are orthonormal, but fade to zero where only rounding is left to span."""
    xp, unit = namespace(rows), divide(rows, norms(rows, 1)[:, None])
    return graded_basis(xp.vstack([unit.T, eps(rows) * xp.eye(len(rows), dtype=rows.dtype)])).W[: rows.shape[1]]


def _from_rotated(
    rotated: Array, w: Array, rotation: Rotation, computed: bool, intercept: bool
) -> tuple[Array, Orthonormal]:
    centre = centre_of(rotated, w, intercept)
    nearly = _reveal_rank(gram(w, rotated, centre), w, centre, rotation, computed)

    def measure_again() -> tuple[Array, tuple[Orthonormal, Array]]:
        (rows,) = times(rotated, centre, nearly.factors.to_basis)
        identity = namespace(rows).eye(rows.shape[1], dtype=rows.dtype)
        factors = nearly.factors.replace(centre=centre_of(rows, w, intercept), to_basis=identity)
        return rows, (factors, gram(w, rows, factors.centre))

    rows, measured = repair_if(nearly.ill_conditioned, measure_again, (rotated, (nearly.factors, nearly.gram)))
    return rows, _polish(*measured)


@numpy_or_jit()
def _reveal_rank(second: Array, w: Array, centre: Centre, rotation: Rotation, computed: bool) -> Attempt:
    """A nearly orthonormal basis. If it is ill-conditioned, its Gram matrix must be measured again on the rows."""
    # The rotation leaves what the first Gram matrix could not resolve in small columns of their own.
    # The second resolves those, so its square root has X's singular values down to rounding.
    xp, spread = namespace(second), rotation.spread
    length = xp.sqrt(diagonal(second))
    s, vt = _singular_directions(divide(second, xp.outer(length, length)), length)
    directions = rotation.matrix @ vt.T

    # A column far from zero was rounded more coarsely than its spread suggests.
    level = (rotation.centre.origin + rotation.centre.offset) * xp.sqrt(w.sum())
    coarseness = xp.clip(divide(xp.hypot(spread, level), spread), 1, eps(w) ** -_LEVEL_DIGITS)
    noise = RANK_ULPS * eps(w) * xp.maximum(s[0], norms(coarseness[:, None] * directions, 0))
    evenness = _evenness(w)
    ceiling = masked(evenness, computed) * eps(w) ** _COMPUTED_DIGITS
    active = (s > noise) & ~is_rounding(xp.where(s > noise, s, 0), ceiling, eps(w))
    order = xp.argsort(~active, stable=True)
    active, s, vt, directions = active[order], s[order], vt[order], directions[:, order]

    # What a weak direction loses to rounding, or to being taken for zero. Their errors average, and do not add.
    lost = masked(_WEAK_ULPS * eps(w) * s.max(), s * FLOAT32_CONDITION_LIMIT < s.max()) + masked(s, ~active)
    lost *= divide(lost.max(), norms(lost, 0))

    whiten = divide(vt.T, s[None], active[None])
    factors = Orthonormal(
        centre=centre,
        to_basis=whiten,
        R=s[:, None] * directions.T * spread[None],
        right_inverse=divide(divide(directions, s[None], active[None]), spread[:, None]),
        active=active,
        condition=divide(s.max(), s, active).max(),
        noise=spread * norms(directions * lost[None], 1),
        evenness=evenness,
    )
    error = eps(w) * xp.sqrt(squares(squares(length[:, None] * whiten, 0)))
    return Attempt(factors, whiten.T @ second @ whiten, error > tolerance(w) / _POLISH_MARGIN)


def _evenness(w: Array) -> Array:
    """The root of the positive weights' geometric mean over their arithmetic mean."""
    xp, count = namespace(w), (w > 0).sum().astype(w.dtype)
    log_typical = xp.log(xp.where(w > 0, w / w.max(), 1)).sum() / count
    return xp.exp(log_typical / 2) * xp.sqrt(count * w.max() / w.sum())


def _singular_directions(cosines: Array, length: Array) -> tuple[Array, Array]:
    """Roughly the singular values and Vᵀ, largest first, of columns with these cosines and lengths."""
    xp = namespace(cosines)
    identity = xp.eye(len(length), dtype=length.dtype)

    def largest_first(s: Array, vt: Array) -> tuple[Array, Array]:
        order = xp.argsort(-s, stable=True)
        return s[order], vt[order]

    def by_svd() -> tuple[Array, Array]:
        values, vectors = lapack.eigh(cosines)
        columns = length[:, None] * vectors * xp.sqrt(xp.maximum(values, 0))[None]
        svd, _ = refined(identity, columns, length > 0, eps(length) * length.max())
        return svd.s, svd.u.T

    visible = length > RANK_ULPS * eps(length) * length.max()
    skew = squares(masked(cosines - identity, visible[:, None] & visible[None]))
    return largest_first(*repair_if(skew > _MOST_SKEW**2, by_svd, (length, identity)))


@numpy_or_jit()
def _polish(nearly: Orthonormal, normal: Array) -> Orthonormal:
    step, _ = _cholesky_qr(normal, nearly.centre, nearly.active)
    return nearly.replace(
        to_basis=nearly.to_basis @ step.to_basis,
        R=step.R @ nearly.R,
        right_inverse=nearly.right_inverse @ step.to_basis,
    )
