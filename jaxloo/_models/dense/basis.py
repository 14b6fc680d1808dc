"""The span of a model, split by whether λ shrinks it, and everything outside that span."""

import jax.numpy as jnp
from jax import Array, lax

from jaxloo._contract.data import Response
from jaxloo._contract.model import RANGE_MARGIN
from jaxloo._core.control import repair_if
from jaxloo._core.precision import eps, jit
from jaxloo._core.rows import map_rows, pick
from jaxloo._core.tree import Tree
from jaxloo._inputs.weights import Weights
from jaxloo._linalg.arithmetic import divide, squares
from jaxloo._linalg.tolerances import negligible
from jaxloo._models.dense.orthonormal import centre_of

_DEAR_PASS = 2**22  # multiplications
DELICATE = 0.02  # below this, 1 − h is not found by subtraction


class Projection(Tree):
    """y = level + free·z_free + penalised·z + outside."""

    level: Array
    z_free: Array
    z: Array
    outside: Array
    outside_rss: Array


class Basis(Tree):
    """Columns that are orthonormal under the weights, or else zero."""

    free: Array  # (n, q): never shrunk; an intercept comes first
    penalised: Array  # (n, r)
    active: Array  # (r,): which penalised columns are not zero
    free_df: Array
    outside: Array  # (n,): 1 − h at λ = 0
    outside_df: Array  # their sum over the counted rows
    pinned: Array  # (n,): rows with h = 1 at every λ
    rounding: Array  # the eps of the type that it was computed in

    @property
    def width(self) -> int:
        return self.free.shape[1] + self.penalised.shape[1]

    @property
    def whole(self) -> Array:
        return jnp.concatenate([self.free, self.penalised], axis=1)

    def project(self, y: Array, weights: Weights, intercept: bool) -> Response:
        return Response(y=y, summary=map_rows(lambda y: self._project(y, weights.values, intercept), y, axis=-1))

    def _project(self, y: Array, w: Array, intercept: bool) -> Projection:
        centre = centre_of(y, w, intercept)

        def remove_span(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            outside, z_free, z = state
            step_free, step = (((w[:, None] * outside).T @ part).T for part in (self.free, self.penalised))
            return outside - self.free @ step_free - self.penalised @ step, z_free + step_free, z + step

        z_free, z = (jnp.zeros((part.shape[1], y.shape[1]), y.dtype) for part in (self.free, self.penalised))
        first = remove_span((centre(y), z_free, z))
        # A second pass removes the rounding of the first, which is relative to y and not to the residuals.
        if y.size * self.width < _DEAR_PASS:
            outside, z_free, z = remove_span(first)
        else:
            small = jnp.any(w @ first[0] ** 2 < 0.01 * (squares(first[1], 0) + squares(first[2], 0)))
            outside, z_free, z = lax.cond(
                small | jnp.any(self.outside < DELICATE), remove_span, lambda state: state, first
            )
        outside = jnp.where(self.outside[:, None] > 0, outside, 0)
        return Projection(
            level=centre.origin + centre.offset,
            z_free=z_free,
            z=z,
            outside=outside,
            outside_rss=jnp.sum(w[:, None] * outside**2, axis=0),
        )

    def low_margin(self, projection: Projection) -> Array:
        """How far below the spectrum log λ still matters."""
        # A row of high leverage feels λ/s² as small as its own 1 − h.
        nearest = jnp.min(jnp.where(self.outside > 0, 10 * self.outside, 1), initial=1)
        # With little noise, the optimum is near λ/s² = σ²/z². An exact fit has no optimum to make room for.
        signal, rss = squares(projection.z, 0), projection.outside_rss
        noisy = (rss > negligible(rss) * signal) & (signal > 0) & (self.outside_df > 2)
        quietest = jnp.min(divide(rss, self.outside_df * signal, noisy, 1.0))
        margin = jnp.maximum(RANGE_MARGIN - jnp.log(nearest), 4 - jnp.log(quietest))
        return jnp.minimum(margin, RANGE_MARGIN - jnp.log(eps(rss)))


def spanned_by(
    free: Array, penalised: Array, active: Array, free_df: Array, weights: Weights, intercept: bool
) -> tuple[Basis, Array]:
    """The basis, and whether some leverage is so near 1 that it needs `with_exact_outside`."""
    # A compiled function copies whatever it returns, and this is the largest array.
    basis, delicate = _spanned_by(free, penalised, active, free_df, weights, intercept)
    return basis.replace(penalised=penalised), delicate


@jit("intercept")
def _spanned_by(
    free: Array, penalised: Array, active: Array, free_df: Array, weights: Weights, intercept: bool
) -> tuple[Basis, Array]:
    w = weights.values
    if intercept:
        free = jnp.concatenate([jnp.broadcast_to(lax.rsqrt(weights.total), (len(w), 1)), free], axis=1)
    free_df = (free_df + intercept).astype(w.dtype)
    outside_df = weights.count - free_df - jnp.sum(active).astype(w.dtype)
    shrinkable = w * squares(penalised, 1)
    outside = jnp.where((outside_df > 0) | (w == 0), 1 - w * squares(free, 1) - shrinkable, 0)
    pinned = (outside < DELICATE) & (shrinkable < negligible(w))
    basis = Basis(
        free=free,
        penalised=penalised[:0],
        active=active,
        free_df=free_df,
        outside=outside,
        outside_df=outside_df,
        pinned=pinned,
        rounding=jnp.array(eps(w), w.dtype),
    )
    return basis, (outside_df > 0) & jnp.any(outside < DELICATE)


def with_exact_outside(basis: Basis, delicate: Array, weights: Weights) -> Basis:
    outside, pinned = repair_if(delicate, lambda: _exact_outside(basis, weights.values), (basis.outside, basis.pinned))
    return basis.replace(outside=outside, pinned=pinned)


@jit()
def _exact_outside(basis: Basis, w: Array) -> tuple[Array, Array]:
    """`outside` and `pinned`, with each small 1 − hᵢ found as ‖(I − QQᵀ)eᵢ‖², a sum of squares."""
    n, root_w = len(w), jnp.sqrt(w)[:, None]
    chunk, index = min(n, basis.width, 64), jnp.arange(n)[:, None]

    def step(state: tuple[Array, Array]) -> tuple[Array, Array]:
        outside, pending = state
        # The first pending row of each residue class: unlike a sort, this moves no rows between devices.
        rows = jnp.min(jnp.where(pending[:, None] & (index % chunk == jnp.arange(chunk)), index, n), axis=0)
        chosen, safe = index == rows, jnp.minimum(rows, n - 1)
        inside = sum(part @ (pick(root_w, safe) * pick(part, safe)).T for part in (basis.free, basis.penalised))
        value = squares(root_w * inside - chosen, 0)
        found, done = jnp.sum(jnp.where(chosen & (value >= negligible(w)), value, 0), axis=1), jnp.any(chosen, axis=1)
        return jnp.where(done, found, outside), pending & ~done

    outside, _ = lax.while_loop(lambda state: jnp.any(state[1]), step, (basis.outside, basis.outside < DELICATE))
    return outside, basis.pinned & (outside == 0)
