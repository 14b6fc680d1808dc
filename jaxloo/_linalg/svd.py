"""Singular values to their own relative accuracy, however the columns are scaled.

The matrix is rotated from the left until its rows are orthogonal. That treats each column alone, and the cosines
between the rows show when it is done. It takes only products and `eigh`, which a GPU runs on a whole batch at once.
"""

import math
from typing import NamedTuple

import numpy as np
from jax import Array

from jaxloo._core.compiled import numpy_or_jit
from jaxloo._core.control import repair_if, updated, while_loop
from jaxloo._core.precision import eps
from jaxloo._core.tree import namespace
from jaxloo._linalg import lapack
from jaxloo._linalg.arithmetic import divide, mask_matrix, masked, norms
from jaxloo._linalg.products import outer
from jaxloo._linalg.tolerances import tolerance

_LEAST_SPLIT = 128  # rows; with fewer, a smaller `eigh` saves less than it costs to compile
_SPLIT = 3  # the smaller `eigh` takes one row in this many, and so 1/27 of the arithmetic
_MOST_PASSES = 256  # each resolves three decades or more, and float64 spans 600


class Svd(NamedTuple):
    u: Array
    s: Array
    vt: Array


class _Rotated(NamedTuple):
    """The matrix is u·rows."""

    u: Array
    rows: Array
    s: Array  # the rows' lengths
    cosines: Array  # between different rows

    @property
    def excess(self) -> Array:
        """The largest cosine, over the largest allowed."""
        return abs(self.cosines).max(initial=0) / tolerance(self.s)

    def result(self) -> tuple[Svd, Array]:
        return Svd(self.u, self.s, divide(self.rows, self.s[:, None])), self.excess <= 1


class _Progress(NamedTuple):
    rotated: _Rotated
    passes: Array | np.int32
    spare: Array  # passes made after the cosines were small enough


def _measure(u: Array, rows: Array, active: Array) -> _Rotated:
    s = masked(norms(rows, 1), active)
    _, cosines = outer(rows, divide, s[:, None])
    return _Rotated(u, rows, s, cosines - mask_matrix(active, s))


def _eigenvectors(squared: Array, leading: Array) -> Array:
    """Of the leading block, largest first. The other rows stay as they are."""
    xp, inside = namespace(squared), leading[:, None] & leading[None]
    vectors = lapack.eigh(xp.where(inside, squared, -mask_matrix(~leading, squared)))[1]
    return xp.where(inside, vectors[:, ::-1], xp.eye(len(squared), dtype=squared.dtype))


def svd_by_eigh(matrix: Array, active: Array) -> tuple[Svd, Array]:
    """The SVD after one rotation, and whether it is accurate. The `active` rows, first, have full rank."""
    count = min(matrix.shape)
    unit = divide(matrix, abs(matrix).max(initial=0))
    u = _eigenvectors(unit @ unit.T, active)[:, :count]
    return _measure(u, u.T @ matrix, active[:count]).result()


def _angles(rotated: _Rotated) -> tuple[Array, Array]:
    """Jacobi's angle for each pair of rows, if its square is below rounding; and which rows need a larger one."""
    ratio = rotated.s[:, None] / rotated.s[None]
    angles = rotated.cosines / (ratio - ratio.T)
    small = abs(angles) < math.sqrt(eps(angles))
    skew = abs(rotated.cosines) > tolerance(angles) / 2  # half, so that rounding cannot lift the rest over the limit
    return namespace(angles).where(small, angles, 0), (~small & skew).any(axis=1)


@numpy_or_jit()
def refined(u: Array, rows: Array, active: Array, noise: Array | float = 0.0) -> tuple[Svd, Array]:
    """The SVD of u·rows, whose u is orthonormal, and whether it is accurate. Rows up to `noise` long are zero."""
    xp, active, few = namespace(rows), active[: len(rows)], -(-len(rows) // _SPLIT)

    def measure(u: Array, rows: Array) -> _Rotated:
        return _measure(u, rows, active & (norms(rows, 1) > noise))

    def by_small_angles(now: _Rotated) -> _Rotated:
        angles, _ = _angles(now)
        return measure(now.u + now.u @ angles.T, now.rows + angles @ now.rows)

    def by_large_angles(now: _Rotated, unresolved: Array, most: int) -> _Rotated:
        some = xp.argsort(~unresolved, stable=True)[:most]
        s = xp.where(unresolved, now.s, 0)[some]
        s = divide(s, s.max())
        rotation = _eigenvectors(s[:, None] * now.cosines[some][:, some] * s[None] + xp.diag(s**2), unresolved[some])
        u = updated(now.u, np.s_[:, some], now.u[:, some] @ rotation)
        return measure(u, updated(now.rows, some, rotation.T @ now.rows[some]))

    def one_pass(before: _Rotated) -> _Rotated:
        now = by_small_angles(before)
        _, unresolved = _angles(now)
        if len(rows) < _LEAST_SPLIT:
            return by_large_angles(now, unresolved, len(rows))
        left = masked(unresolved.sum(), now.excess > 1)
        now = repair_if((left > 0) & (left <= few), lambda: by_large_angles(now, unresolved, few), now)
        return repair_if(left > few, lambda: by_large_angles(now, unresolved, len(rows)), now)

    def step(state: _Progress) -> _Progress:
        was_done = (state.rotated.excess <= 1).astype(rows.dtype)
        return _Progress(one_pass(state.rotated), state.passes + 1, state.spare + was_done)

    def unfinished(state: _Progress) -> Array:
        # A short row's entry in a huge column is far below what its cosines show. A spare pass gains it eps.
        s = state.rotated.s
        log_range = xp.log(s).max(initial=-np.inf) - xp.log(s).min(where=s > 0, initial=np.inf)
        wants_spare = state.spare + 1 < log_range / -math.log(eps(s))
        return ((state.rotated.excess > 1) | wants_spare) & (state.passes < _MOST_PASSES)

    start = _Progress(measure(u, rows), np.int32(0), xp.zeros((), rows.dtype))
    return while_loop(unfinished, step, start).rotated.result()


@numpy_or_jit()
def finished(svd: Svd, active: Array) -> Svd:
    """The result of `svd_by_eigh`, made accurate. A failure gives NaN."""
    svd, accurate = refined(svd.u, svd.s[:, None] * svd.vt, active)
    return svd._replace(u=namespace(svd).where(accurate, svd.u, np.nan))
