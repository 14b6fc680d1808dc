"""Ridge at one λ, straight from the rows, with no decomposition that other λ could share.

With A the weighted rows and q the intercept's unit vector, the smaller of two stacks is orthonormalised into W:

    primal   [A q; √λ·I 0]     H is the top left corner of WWᵀ
    dual     [Aᵀ; √λ·I]        I − H is the bottom right corner, less the part along q

So the work, and the rounding, depend on the conditioning of the penalised problem and not on that of X.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from ..linalg import LAST, MAX, SUM, Reduction, cholesky_qr, divide, reduce_together, squares
from ..precision import eps, full_precision, jit
from ..smoother import Hat, Weights
from ..tree import Tree, static
from .basis import DELICATE
from .linear import linear_parameters
from .orthonormal import Centre

_SQUARING_ERROR = 1e-4  # that the last pass may leave, a tenth of what a float32 score may have
_MOST_AVERAGING = 6  # rows for each column; gradients gain nothing from more
_LOG_LAM_LIMIT = 78.0  # exp(±78) stands for a λ of 0 or ∞, and is still a normal float32
_LEAST_ROOT = np.exp(-_LOG_LAM_LIMIT / 2)
_UNRESOLVED = 1e-18  # a smaller 1 − h has no square in float32, and stands for zero
# Scores measured against float64 stay within 1e-3 up to these two estimates of their rounding.
_FIT_ROUNDING = 1e-3
_LOO_ROUNDING = 2e-4


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _orthonormalised(accuracy: float, top: Array, root: Array) -> tuple[Array, Array]:
    """W = [top; diag(root)]·T, and whether it was found. T is the bottom of W over `root`."""
    W, _, _, done = cholesky_qr(lax.concatenate([top, jnp.diag(root)], 0), accuracy)
    return W, done


@functools.partial(_orthonormalised.defjvp, symbolic_zeros=True)
@full_precision
def _(accuracy: float, primals: tuple[Array, Array], tangents: tuple[Any, Any]) -> tuple[Any, Any]:
    (top, root), (W, done) = primals, _orthonormalised(accuracy, *primals)
    T = W[len(top) :] / root[:, None]
    d_top = jnp.zeros_like(top) if isinstance(tangents[0], SymbolicZero) else tangents[0] @ T
    d_bottom = jnp.zeros_like(T) if isinstance(tangents[1], SymbolicZero) else tangents[1][:, None] * T
    # Results depend on the span of W, not on W, so W may move in whichever way keeps it orthonormal.
    dW = lax.concatenate([d_top, d_bottom], 0)
    overlap = W.T @ dW
    return (W, done), (dW + W @ (-0.5 * (overlap + overlap.T)), np.zeros((), jax.dtypes.float0))


def _valued(exact: Array, plain: Array) -> Array:
    """The value of `exact`, with the derivatives of `plain`, which are cheaper and accurate enough."""
    return lax.stop_gradient(exact) + (plain - lax.stop_gradient(plain))


class Solution(Tree):
    """In weighted rows. What is not used is not compiled."""

    residuals: Array
    complements: Array
    leverages: Array
    coef: Array
    amplification: Array  # the most that a relative error in one column can grow by; NaN after a failure
    cancellation: Array  # (targets,): the squared size of the terms that cancel in the residuals


def _primal(A: Array, q: Array | None, y: Array, root: Array) -> Solution:
    n, p = A.shape
    if q is not None:
        A, root = lax.concatenate([A, q[:, None]], 1), lax.pad(root, A.dtype.type(_LEAST_ROOT), [(0, 1, 0)])
    # The error of squaring has random signs, so it averages out where there are many rows for each column.
    W, done = _orthonormalised(_SQUARING_ERROR * min(n / p, _MOST_AVERAGING) ** 2, A, root)
    fixed, y = lax.stop_gradient(W), lax.pad(y, y.dtype.type(0), [(0, len(root), 0), (0, 0, 0)])
    rough = y - W @ (W.T @ y)
    # A second projection removes the rounding of the first, which is relative to y and not to the residuals.
    e = _valued(rough - fixed @ (fixed.T @ rough), rough)
    coef, lengths = -e[n : n + p] / root[:p, None], squares(W, 1)
    columns = squares(lax.stop_gradient(A), 0)[:p, None]
    inflation, cancellation = reduce_together(
        (MAX, columns * (lengths[n : n + p] / root[:p] ** 2)[:, None]), (SUM, columns * coef**2)
    )
    return Solution(
        residuals=e[:n],
        complements=_valued(_exact_complements(fixed, lax.stop_gradient(lengths), n), 1 - lengths[:n]),
        leverages=lengths[:n],
        coef=coef,
        amplification=jnp.where(done, jnp.sqrt(inflation[0]), np.nan),
        cancellation=cancellation,
    )


def _exact_complements(W: Array, leverages: Array, n: int) -> Array:
    """Each small 1 − hᵢ of the first n as the squared length of what two projections leave of its unit vector."""
    rows = lax.iota(np.int32, len(W))

    def delicate_before(row: Array | int) -> tuple[Reduction, Array]:
        return LAST, jnp.where((leverages > 1 - DELICATE) & (rows < row), rows, -1)

    def one_row(state: tuple[Array, Array]) -> tuple[Array, Array]:
        complements, row = state
        left = (rows == row) - W @ lax.dynamic_index_in_dim(W, row, keepdims=False)
        inside = lax.pad(left @ W, W.dtype.type(0), [(0, n, 0)])
        value, next_row = reduce_together((SUM, left * left - inside * inside), delicate_before(row))
        return jnp.where(rows[:n] == row, value, complements), next_row

    start = 1 - leverages[:n], reduce_together(delicate_before(n))[0]
    return lax.while_loop(lambda state: state[1] >= 0, one_row, start)[0]


def _dual(A: Array, q: Array | None, y: Array, root: Array) -> Solution:
    # Each column is rescaled so that the least λ serves them all.
    (n, p), least = A.shape, lax.stop_gradient(jnp.min(root))
    top = (least / root)[:, None] * A.T
    # Centring leaves q in the null space of Aᵀ. A row of its own keeps that from spoiling the conditioning.
    size = lax.stop_gradient(jnp.max(jnp.abs(top)))
    W, done = _orthonormalised(_SQUARING_ERROR, top if q is None else jnp.vstack([top, size * q]), jnp.full(n, least))
    T = W[-n:] / least
    if q is not None:
        along = q @ T
        along *= lax.rsqrt(squares(along))
        T -= jnp.outer(T @ along, along)
    e, lengths = least * T @ (least * T.T @ y), squares(T, 1)

    def coef_of(y: Array) -> Array:
        return (least / root)[:, None] * (W[:p] @ (T.T @ y))

    coef, unexplained = coef_of(y), jnp.maximum(1 - squares(W[:p], 1), eps(W))
    inflation = jnp.max(squares(top, 1) * unexplained) * jnp.max(lengths * (squares(A, 1) > 0))
    return Solution(
        residuals=e,
        complements=least**2 * lengths,
        leverages=1 - least**2 * lengths,
        coef=_valued(coef + coef_of(y - e - A @ coef), coef),  # which gives a large column's coefficient its digits
        amplification=jnp.where(done, jnp.sqrt(lax.stop_gradient(inflation)), np.nan),
        cancellation=jnp.zeros_like(y[0]),
    )


def mean_of(rows: Array, weights: Weights) -> Array:
    """Roughly, and with no derivative: the intercept takes up what is left."""
    rows, weights = lax.stop_gradient((rows, weights))
    return (weights.values @ rows if weights.given else jnp.sum(rows, axis=0)) / weights.total


class DirectHat(Hat):
    """Its results are NaN where rounding could move them by 1e-3."""

    X: Array
    log_lam: Array  # (p,)
    noise: Array  # (p,): the least √λ that each column allows
    intercept: bool = static()

    @functools.cached_property
    def _root_w(self) -> Array:
        w = self.weights.values[:, None]
        return jnp.where(w > 0, jnp.sqrt(jnp.where(w > 0, w, 1)), 0)

    def _centred(self, rows: Array) -> Array:
        return rows - mean_of(rows, self.weights) if self.intercept else rows

    @functools.cached_property
    def _solution(self) -> Solution:
        (n, p), log_lam, q = self.X.shape, self.log_lam, lax.rsqrt(self.weights.total)
        A, y, q = self._centred(self.X), self._centred(self.response.y), jnp.full((n, 1), q)
        if self.weights.given:
            A, y, q = (self._root_w * rows for rows in (A, y, q))
        root = jnp.exp(lax.clamp(-_LOG_LAM_LIMIT, log_lam, _LOG_LAM_LIMIT) / 2)
        found = (_dual if p >= n - self.intercept else _primal)(A, q[:, 0] if self.intercept else None, y, root)
        (refused,) = reduce_together(
            (MAX, ((root < self.noise) | (abs(log_lam) > _LOG_LAM_LIMIT) & jnp.isfinite(log_lam)) * 1.0)
        )
        return found.replace(amplification=jnp.where(refused, np.nan, found.amplification))

    def _trusted(self, values: Array) -> Array:
        return values * jnp.where(eps(values) * self._solution.amplification <= _FIT_ROUNDING, 1, np.nan)

    def residuals(self) -> Array:
        e = self._solution.residuals
        return self._trusted(divide(e, self._root_w) if self.weights.given else e)

    def leverages(self) -> Array:
        return self._trusted(self._solution.leverages)

    def complements(self) -> Array:
        c = self._solution.complements
        return self._trusted(jnp.where(c < _UNRESOLVED, 0, c))

    def loo_residuals(self) -> tuple[Array, Array]:
        (r, undefined), found = super().loo_residuals(), lax.stop_gradient(self._solution)
        # Rounding moves each eᵢ about alike, and the score in proportion to rᵢ/(1 − hᵢ).
        c = jnp.maximum(found.complements, _UNRESOLVED)[:, None]
        r2 = (found.residuals / c) ** 2
        e2, total, once, twice = reduce_together((SUM, found.residuals**2), (SUM, r2), (SUM, r2 / c), (SUM, r2 / c / c))
        variance = found.amplification**2 * (e2 / total) * (twice / total) + found.cancellation / total * once / total
        accurate = (eps(r) ** 2 * variance <= _LOO_ROUNDING**2 * self.weights.count) | (total == 0)
        return r * jnp.where(accurate, 1, np.nan), undefined

    def fitted(self) -> Array:
        parameters = self.parameters()
        return self._centred(self.X) @ parameters["coef"] + parameters["level"]

    def parameters(self) -> dict[str, Array]:
        y, shares, coef = self.response.y, self.weights.values / self.weights.total, self._trusted(self._solution.coef)
        level = self.intercept * shares @ (y - self._centred(self.X) @ coef)
        spread = lax.stop_gradient(jnp.sqrt(shares @ self._centred(y) ** 2))
        return linear_parameters(coef, level, spread, direct_centre(self.X, self.weights, self.intercept))


@jit("intercept")
def direct_centre(X: Array, weights: Weights, intercept: bool) -> Centre:
    zero = jnp.zeros(X.shape[1], X.dtype)
    return Centre(origin=mean_of(X, weights) if intercept else zero, offset=zero)
