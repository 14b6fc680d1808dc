"""The span of a model, split by whether λ shrinks it, and everything outside that span."""

import math
from typing import NamedTuple

from jax import Array

from jaxloo._contract.data import Response
from jaxloo._contract.model import RANGE_MARGIN
from jaxloo._core.compiled import numpy_or_jit
from jaxloo._core.control import cond, repair_if, while_loop
from jaxloo._core.precision import eps
from jaxloo._core.rows import map_rows, pick
from jaxloo._core.tree import Tree, namespace
from jaxloo._inputs.weights import Weights
from jaxloo._linalg.arithmetic import divide, squares
from jaxloo._linalg.tolerances import SMALL_COMPLEMENT, negligible
from jaxloo._models.dense.orthonormal import centre_of

_EXPENSIVE_PASS = 2**22  # multiplications; from here a second pass over y is made only where it is needed
_CLOSE_FIT = 0.01  # residual over fitted sum of squares; below this, one pass costs the residuals over a digit
_HIGH_LEVERAGE = 0.1  # a 1 − h above this is within what `RANGE_MARGIN` allows for
_NOISE_MARGIN = 4  # in log λ, below the optimum that the noise suggests, which is only an estimate
_LEAST_NOISE_DF = 2  # with no more residual degrees of freedom, 1/σ̂² has no finite mean
_ROWS_AT_ONCE = 64  # whose 1 − h is recomputed: enough for an efficient product, in n times as many numbers


class Projection(Tree):
    """y = level + free·z_free + penalised·z + outside."""

    level: Array
    z_free: Array
    z: Array
    outside: Array
    outside_rss: Array


class _Split(NamedTuple):
    outside: Array
    z_free: Array
    z: Array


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
        return namespace(self.penalised).concatenate([self.free, self.penalised], axis=1)

    def project(self, y: Array, weights: Weights, intercept: bool) -> Response:
        return Response(y=y, summary=map_rows(lambda y: self._project(y, weights.values, intercept), y, axis=-1))

    def _project(self, y: Array, w: Array, intercept: bool) -> Projection:
        xp, centre = namespace((y, w, self.penalised)), centre_of(y, w, intercept)

        def remove_span(split: _Split) -> _Split:
            step_free, step = (((w[:, None] * split.outside).T @ part).T for part in (self.free, self.penalised))
            outside = split.outside - self.free @ step_free - self.penalised @ step
            return _Split(outside, split.z_free + step_free, split.z + step)

        zeros = (xp.zeros((part.shape[1], y.shape[1]), y.dtype) for part in (self.free, self.penalised))
        first = remove_span(_Split(centre(y), *zeros))
        # A second pass removes the rounding of the first, which is relative to y and not to the residuals.
        if y.size * self.width < _EXPENSIVE_PASS:
            split = remove_span(first)
        else:
            close = w @ first.outside**2 < _CLOSE_FIT * (squares(first.z_free, 0) + squares(first.z, 0))
            needed = close.any() | (self.outside < SMALL_COMPLEMENT).any()
            split = cond(needed, lambda: remove_span(first), lambda: first)
        outside = xp.where(self.outside[:, None] > 0, split.outside, 0)
        return Projection(
            level=centre.origin + centre.offset,
            z_free=split.z_free,
            z=split.z,
            outside=outside,
            outside_rss=(w[:, None] * outside**2).sum(axis=0),
        )

    def low_margin(self, projection: Projection) -> Array:
        """How far below the spectrum log λ still matters."""
        xp = namespace((self.outside, projection.z))
        # A row of high leverage feels λ/s² as small as its own 1 − h.
        nearest = xp.where(self.outside > 0, self.outside / _HIGH_LEVERAGE, 1).min(initial=1)
        # With little noise, the optimum is near λ/s² = σ²/z². An exact fit has no optimum to make room for.
        signal, rss = squares(projection.z, 0), projection.outside_rss
        noisy = (rss > negligible(rss) * signal) & (signal > 0) & (self.outside_df > _LEAST_NOISE_DF)
        quietest = divide(rss, self.outside_df * signal, noisy, 1.0).min()
        margin = xp.maximum(RANGE_MARGIN - xp.log(nearest), _NOISE_MARGIN - xp.log(quietest))
        return xp.minimum(margin, RANGE_MARGIN - math.log(eps(rss)))


def spanned_by(
    free: Array, penalised: Array, active: Array, free_df: Array | int, weights: Weights, intercept: bool
) -> tuple[Basis, Array]:
    """The basis, and whether some leverage is so near 1 that it needs `with_exact_outside`."""
    # A compiled function copies whatever it returns, and this is the largest array.
    basis, high_leverage = _spanned_by(free, penalised, active, free_df, weights, intercept)
    return basis.replace(penalised=penalised), high_leverage


@numpy_or_jit("intercept")
def _spanned_by(
    free: Array, penalised: Array, active: Array, free_df: Array | int, weights: Weights, intercept: bool
) -> tuple[Basis, Array]:
    xp, w = namespace(penalised), weights.values
    if intercept:
        free = xp.concatenate([xp.full((len(w), 1), 1 / xp.sqrt(weights.total)), free], axis=1)
    free_df = xp.asarray(free_df + int(intercept), w.dtype)
    outside_df = weights.count - free_df - active.sum().astype(w.dtype)
    shrinkable = w * squares(penalised, 1)
    outside = xp.where((outside_df > 0) | (w == 0), 1 - w * squares(free, 1) - shrinkable, 0)
    high_leverage = outside < SMALL_COMPLEMENT
    basis = Basis(
        free=free,
        penalised=penalised[:0],
        active=active,
        free_df=free_df,
        outside=outside,
        outside_df=outside_df,
        pinned=high_leverage & (shrinkable < negligible(w)),
        rounding=xp.array(eps(w), w.dtype),
    )
    return basis, (outside_df > 0) & high_leverage.any()


def with_exact_outside(basis: Basis, high_leverage: Array, weights: Weights) -> Basis:
    by_subtraction = basis.outside, basis.pinned
    outside, pinned = repair_if(high_leverage, lambda: _exact_outside(basis, weights.values), by_subtraction)
    return basis.replace(outside=outside, pinned=pinned)


@numpy_or_jit()
def _exact_outside(basis: Basis, w: Array) -> tuple[Array, Array]:
    """`outside` and `pinned`, with each small 1 − hᵢ computed as ‖(I − QQᵀ)eᵢ‖², a sum of squares."""
    xp, n = namespace(w), len(w)
    root_w, chunk, index = xp.sqrt(w)[:, None], min(n, basis.width, _ROWS_AT_ONCE), xp.arange(n)[:, None]

    def step(state: tuple[Array, Array]) -> tuple[Array, Array]:
        outside, pending = state
        # The first pending row of each residue class: unlike a sort, this moves no rows between devices.
        rows = xp.where(pending[:, None] & (index % chunk == xp.arange(chunk)[None]), index, n).min(axis=0)
        chosen, safe = index == rows[None], xp.minimum(rows, n - 1)
        inside = sum(part @ (pick(root_w, safe) * pick(part, safe)).T for part in (basis.free, basis.penalised))
        value = squares(root_w * inside - chosen.astype(w.dtype), 0)[None]
        exact, done = xp.where(chosen & (value >= negligible(w)), value, 0).sum(axis=1), chosen.any(axis=1)
        return xp.where(done, exact, outside), pending & ~done

    outside, _ = while_loop(lambda state: state[1].any(), step, (basis.outside, basis.outside < SMALL_COMPLEMENT))
    return outside, basis.pinned & (outside == 0)
