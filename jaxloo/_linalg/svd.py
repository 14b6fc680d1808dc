"""Singular values to their own relative accuracy, however the columns are scaled.

The matrix is rotated from the left until its rows are orthogonal. That treats each column alone, and the cosines
between the rows show when it is done. It takes only products and `eigh`, which a GPU runs on a whole batch at once.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxloo._core.control import repair_if
from jaxloo._core.precision import eps, jit
from jaxloo._linalg import lapack
from jaxloo._linalg.arithmetic import divide, norms
from jaxloo._linalg.products import outer
from jaxloo._linalg.tolerances import tolerance

_LEAST_SPLIT = 128  # rows; with fewer, a smaller `eigh` saves less than it costs to compile
_MOST_PASSES = 256  # each resolves three decades or more, and float64 spans 600

Svd = tuple[Array, Array, Array]  # U, s and Vᵀ


class _Turned(NamedTuple):
    """The matrix is u·rows."""

    u: Array
    rows: Array
    s: Array  # the rows' lengths
    cosines: Array  # between different rows

    @property
    def excess(self) -> Array:
        """The largest cosine, over the largest allowed."""
        return jnp.max(jnp.abs(self.cosines), initial=0) / tolerance(self.s)

    def result(self) -> tuple[Svd, Array]:
        return (self.u, self.s, divide(self.rows, self.s[:, None])), self.excess <= 1


def _measure(u: Array, rows: Array, active: Array) -> _Turned:
    s = norms(rows, 1) * active
    _, cosines = outer(rows, lambda whole: divide(whole, s[:, None]))
    return _Turned(u, rows, s, cosines - jnp.diag(active.astype(s.dtype)))


def _eigenvectors(squared: Array, leading: Array) -> Array:
    """Of the leading block, largest first. The other rows stay as they are."""
    inside = jnp.outer(leading, leading)
    vectors = lapack.eigh(jnp.where(inside, squared, -jnp.diag(~leading).astype(squared.dtype)))[1]
    return jnp.where(inside, vectors[:, ::-1], jnp.eye(len(squared), dtype=squared.dtype))


def svd_by_eigh(matrix: Array, active: Array) -> tuple[Svd, Array]:
    """The SVD after one turn, and whether it is accurate. The `active` rows, first, have full rank."""
    count = min(matrix.shape)
    unit = divide(matrix, jnp.max(jnp.abs(matrix), initial=0))
    u = _eigenvectors(unit @ unit.T, active)[:, :count]
    return _measure(u, u.T @ matrix, active[:count]).result()


def _angles(found: _Turned) -> tuple[Array, Array]:
    """Jacobi's angle for each pair of rows, if its square is below rounding; and which rows need a larger one."""
    ratio = found.s[:, None] / found.s
    angles = found.cosines / (ratio - ratio.T)
    small = jnp.abs(angles) < eps(angles) ** 0.5
    return jnp.where(small, angles, 0), jnp.any(~small & (jnp.abs(found.cosines) > tolerance(angles) / 2), axis=1)


@jit()
def refined(u: Array, rows: Array, active: Array, noise: Array | float = 0.0) -> tuple[Svd, Array]:
    """The same for u·rows, whose u is orthonormal, after more turns. A row no longer than `noise` counts as zero."""
    active, few = active[: len(rows)], -(-len(rows) // 3)

    def measure(u: Array, rows: Array) -> _Turned:
        return _measure(u, rows, active & (norms(rows, 1) > noise))

    def by_small_angles(found: _Turned) -> _Turned:
        angles, _ = _angles(found)
        return measure(found.u + found.u @ angles.T, found.rows + angles @ found.rows)

    def by_large_angles(found: _Turned, unresolved: Array, most: int) -> _Turned:
        some = jnp.argsort(~unresolved, stable=True)[:most]
        s = jnp.where(unresolved, found.s, 0)[some]
        s = divide(s, jnp.max(s))
        turn = _eigenvectors(s[:, None] * found.cosines[some][:, some] * s + jnp.diag(s**2), unresolved[some])
        u, rows = found.u.at[:, some].set(found.u[:, some] @ turn), found.rows.at[some].set(turn.T @ found.rows[some])
        return measure(u, rows)

    def step(state: tuple[_Turned, Array, Array]) -> tuple[_Turned, Array, Array]:
        found, passes, spare = by_small_angles(state[0]), state[1] + 1, state[2] + (state[0].excess <= 1)
        _, unresolved = _angles(found)
        if len(rows) < _LEAST_SPLIT:
            return by_large_angles(found, unresolved, len(rows)), passes, spare
        left = jnp.sum(unresolved) * (found.excess > 1)
        found = repair_if((left > 0) & (left <= few), lambda: by_large_angles(found, unresolved, few), found)
        return repair_if(left > few, lambda: by_large_angles(found, unresolved, len(rows)), found), passes, spare

    def unfinished(state: tuple[_Turned, Array, Array]) -> Array:
        found, passes, spare = state
        # A short row's entry in a huge column is far below what its cosines show. A spare pass gains it eps.
        logs = jnp.log(found.s)
        spanned = (jnp.max(logs, initial=-jnp.inf) - jnp.min(logs, where=found.s > 0, initial=jnp.inf)) / -math.log(
            eps(logs)
        )
        return ((found.excess > 1) | (spare + 1 < spanned)) & (passes < _MOST_PASSES)

    return lax.while_loop(unfinished, step, (measure(u, rows), jnp.int32(0), jnp.int32(0)))[0].result()


@jit()
def finished(svd: Svd, active: Array) -> Svd:
    """From the result of `svd_by_eigh`. A failure gives NaN."""
    u, s, vt = svd
    (u, s, vt), accurate = refined(u, s[:, None] * vt, active)
    return jnp.where(accurate, u, jnp.nan), s, vt
