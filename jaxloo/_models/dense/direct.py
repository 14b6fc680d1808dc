"""Ridge at one λ, straight from the rows, with no decomposition that other λ could share.

With A the weighted rows and q the intercept's unit vector, the smaller of two stacks is orthonormalised into W:

    primal   [A q; √λ·I 0]     H is the top left corner of WWᵀ
    dual     [Aᵀ; √λ·I]        I − H is the bottom right corner, less the part along q

So the work, and the rounding, depend on the conditioning of the penalised problem and not on that of X.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxloo._contract.smoother import Hat
from jaxloo._core.compiled import jit
from jaxloo._core.precision import eps, full_precision
from jaxloo._core.tree import Tree, static
from jaxloo._core.types import PyTree
from jaxloo._inputs.weights import Weights
from jaxloo._linalg.arithmetic import LAST, MAX, SUM, divide, masked, reduce_together, squares
from jaxloo._linalg.factorisations import cholesky_qr
from jaxloo._linalg.tolerances import SMALL_COMPLEMENT
from jaxloo._models.dense.hat import Parameters
from jaxloo._models.dense.orthonormal import Centre
from jaxloo._models.dense.predictors import linear_parameters

_SQUARING_ERROR = 1e-4  # that the last pass may leave, a tenth of what a float32 score may have
_MOST_AVERAGING = 6  # rows for each column; gradients gain nothing from more
_LOG_LAM_LIMIT = 78.0  # exp(±78) stands for a λ of 0 or ∞, and is still a normal float32
_LEAST_ROOT = np.exp(-_LOG_LAM_LIMIT / 2)
_UNRESOLVED = 1e-18  # a smaller 1 − h has no square in float32, and stands for zero
# Scores measured against float64 stay within 1e-3 up to these two estimates of their rounding.
_FIT_ROUNDING = 1e-3
_LOO_ROUNDING = 2e-4


def _inner(a: Array, b: Array) -> Array:
    """aᵀb, with no transpose for XLA to compile."""
    return lax.dot_general(a, b, (((0,), (0,)), ((), ())))


class _Orthonormal(NamedTuple):
    W: Array  # with no derivative
    top: Array  # its two parts, with theirs
    bottom: Array
    converged: Array


def _orthonormalised(blocks: list[Array], root: Array, accuracy: float) -> _Orthonormal:
    """W = [blocks, side by side; diag(root)]·T."""
    top, bottom = lax.stop_gradient((blocks, root))
    W, _, done = cholesky_qr(lax.concatenate([lax.concatenate(top, 1), jnp.diag(bottom)], 0), None, accuracy)
    moving_top, moving_bottom = _following(W, blocks, root)
    return _Orthonormal(W, moving_top, moving_bottom, done)


@jax.custom_jvp
def _following(W: Array, blocks: list[Array], root: Array) -> list[Array]:
    """W's top and bottom, with the derivatives that keep W an orthonormal basis of the stack."""
    return list(lax.split(W, [len(blocks[0]), len(root)]))


@functools.partial(_following.defjvp, symbolic_zeros=True)
@full_precision
def _(primals: tuple[Array, list[Array], Array], tangents: PyTree) -> tuple[list[Array], list[Array]]:
    (_, blocks, root), (_, d_blocks, d_root), (top, bottom) = primals, tangents, _following(*primals)
    T = bottom / root[:, None]
    parts = zip(d_blocks, lax.split(T, [block.shape[1] for block in blocks]), strict=True)
    d_top = [d @ rows for d, rows in parts if not isinstance(d, SymbolicZero)]
    d_bottom = [] if isinstance(d_root, SymbolicZero) else [d_root[:, None] * T]
    # Results depend on the span of W, not on W, so W may move in whichever way keeps it orthonormal.
    overlap = functools.reduce(lax.add, [_inner(top, d) for d in d_top] + [_inner(bottom, d) for d in d_bottom])
    rotation = -0.5 * (overlap + overlap.T)
    return [top, bottom], [sum(d_top, top @ rotation), sum(d_bottom, bottom @ rotation)]


@jax.custom_jvp
def _valued(exact: Array, plain: Array) -> Array:
    """The value of `exact`, with the derivatives of `plain`, which are cheaper and accurate enough."""
    return exact


_valued.defjvp(lambda primals, tangents: (_valued(*primals), tangents[1]))


class DirectSolution(Tree):
    """In weighted rows. What is not used is not compiled."""

    residuals: Array
    complements: Array
    leverages: Array
    coef: Array
    inflation: Array  # the largest variance inflation factor; NaN after a failure
    cancellation: Array  # (targets,): the squared size of the terms that cancel in the residuals


def _primal(A: Array, q: Array | None, y: Array, root: Array) -> DirectSolution:
    n, p = A.shape
    blocks, root = ([A], root) if q is None else ([A, q], lax.pad(root, A.dtype.type(_LEAST_ROOT), [(0, 1, 0)]))
    # The error of squaring has random signs, so it averages out where there are many rows for each column.
    W, top, bottom, done = _orthonormalised(blocks, root, _SQUARING_ERROR * min(n / p, _MOST_AVERAGING) ** 2)
    z = _inner(top, y)
    exact = _to_all_digits(*lax.stop_gradient((W, A, y, z, root)), done)
    leverages = _valued(exact.leverages, squares(top, 1))
    return exact.replace(
        residuals=_valued(exact.residuals, y - top @ z),
        complements=_valued(exact.complements, 1 - leverages),
        leverages=leverages,
        coef=_valued(exact.coef, bottom[:p] @ z / root[:p, None]),
    )


@jit()
def _to_all_digits(W: Array, A: Array, y: Array, z: Array, root: Array, done: Array) -> DirectSolution:
    (n, p), lengths = A.shape, squares(W, 1)
    # A second projection removes the rounding of the first, which is relative to y and not to the residuals.
    e = lax.pad(y, y.dtype.type(0), [(0, len(root), 0), (0, 0, 0)]) - W @ z
    e -= W @ _inner(W, e)
    coef, columns, roots = e[n : n + p], squares(A, 0)[:, None], root[:p, None]
    coef, inflations = -coef / roots, columns * (lengths[n : n + p, None] / (roots * roots))
    inflation, cancellation = reduce_together(
        (MAX, jnp.broadcast_to(inflations, coef.shape)), (SUM, columns * coef * coef)
    )
    return DirectSolution(
        residuals=e[:n],
        complements=_exact_complements(W, lengths, n),
        leverages=lengths[:n],
        coef=coef,
        inflation=jnp.where(done, inflation[0], np.nan),
        cancellation=cancellation,
    )


def _exact_complements(W: Array, leverages: Array, n: int) -> Array:
    """Each small 1 − hᵢ of the first n as the squared length of what two projections leave of its unit vector."""

    def one_row(state: tuple[Array, Array]) -> tuple[Array, Array]:
        (complements, row), rows = state, lax.iota(np.int32, len(W))
        left = (rows == row).astype(W.dtype) - W @ lax.dynamic_index_in_dim(
            W, row, keepdims=False, allow_negative_indices=False
        )
        inside = lax.pad(left @ W, W.dtype.type(0), [(0, n, 0)])
        earlier = lax.select((leverages > 1 - SMALL_COMPLEMENT) & (rows < row), rows, lax.full_like(rows, -1))
        value, next_row = reduce_together((SUM, left * left - inside * inside), (LAST, earlier))
        return lax.dynamic_update_index_in_dim(complements, value, row, 0, allow_negative_indices=False), next_row

    # The last row is taken whatever its leverage, which costs less than compiling a search for the first.
    return lax.while_loop(lambda state: state[1] >= 0, one_row, (1 - leverages[:n], np.int32(n - 1)))[0]  # type: ignore[arg-type]


def _dual(A: Array, q: Array | None, y: Array, root: Array) -> DirectSolution:
    # Each column is rescaled so that the least λ serves them all.
    (n, p), least = A.shape, lax.stop_gradient(jnp.min(root))
    top = (least / root)[:, None] * A.T
    # Centring leaves q in the null space of Aᵀ. A row of its own keeps that from spoiling the conditioning.
    size = lax.stop_gradient(jnp.max(jnp.abs(top)))
    stack = top if q is None else jnp.vstack([top, size * q.T])
    _, W, bottom, done = _orthonormalised([stack], jnp.full(n, least), _SQUARING_ERROR)
    T = bottom / least
    if q is not None:
        along = q[:, 0] @ T
        along *= lax.rsqrt(squares(along))
        T -= jnp.outer(T @ along, along)
    e, lengths = least * T @ (least * T.T @ y), squares(T, 1)

    def coef_of(y: Array) -> Array:
        return (least / root)[:, None] * (W[:p] @ (T.T @ y))

    coef, unexplained = coef_of(y), jnp.maximum(1 - squares(W[:p], 1), eps(W))
    inflation = jnp.max(squares(top, 1) * unexplained) * jnp.max(masked(lengths, squares(A, 1) > 0))
    return DirectSolution(
        residuals=e,
        complements=least**2 * lengths,
        leverages=1 - least**2 * lengths,
        coef=_valued(coef + coef_of(y - e - A @ coef), coef),  # which gives a large column's coefficient its digits
        inflation=jnp.where(done, lax.stop_gradient(inflation), np.nan),
        cancellation=jnp.zeros_like(y[0]),
    )


@jit()
def _loo_trust(solution: DirectSolution, count: Array) -> Array:
    """1 or NaN for each target. Rounding moves each eᵢ about alike, and the score in proportion to rᵢ/(1 − hᵢ)."""
    e, inverse = solution.residuals, 1 / jnp.maximum(solution.complements, _UNRESOLVED)[:, None]
    r2 = lax.square(e * inverse)
    e2, total, once, twice = reduce_together(*((SUM, a) for a in (e * e, r2, r2 * inverse, r2 * inverse * inverse)))
    share = 1 / total
    variance = solution.inflation * (e2 * share) * twice + (solution.cancellation * share) * once
    return jnp.where((variance <= (_LOO_ROUNDING / eps(e)) ** 2 * count * total) | (total == 0), 1, np.nan)


def _approximate_mean(rows: Array, weights: Weights) -> Array:
    """With no derivative. The intercept takes up what is left, so `centre_of` would only add kernels to compile."""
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
        return rows - _approximate_mean(rows, self.weights)[None] if self.intercept else rows

    @functools.cached_property
    def _solution(self) -> DirectSolution:
        (n, p), log_lam, q = self.X.shape, self.log_lam, lax.rsqrt(self.weights.total)
        A, y, q = self._centred(self.X), self.response.y, lax.full((n, 1), q)
        if self.weights.given:
            A, y, q = (self._root_w * rows for rows in (A, self._centred(y), q))
        elif self.intercept:
            y -= lax.stop_gradient(y[:1])  # any row will do as an origin, and it saves compiling a sum
        root = jnp.exp(lax.clamp(-_LOG_LAM_LIMIT, log_lam, _LOG_LAM_LIMIT) / 2)
        refused = (root < self.noise) | (abs(log_lam) > _LOG_LAM_LIMIT) & jnp.isfinite(log_lam)
        solve = _dual if p >= n - self.intercept else _primal
        return solve(A, q if self.intercept else None, y, jnp.where(refused, np.nan, root))

    @functools.cached_property
    def _trust(self) -> Array:
        return jnp.where(self._solution.inflation <= (_FIT_ROUNDING / eps(self.X)) ** 2, 1, np.nan)

    def residuals(self) -> Array:
        e = self._solution.residuals
        return self._trust * (divide(e, self._root_w) if self.weights.given else e)

    def leverages(self) -> Array:
        return self._trust * self._solution.leverages

    def complements(self) -> Array:
        c = self._solution.complements
        return self._trust * jnp.where(c < _UNRESOLVED, 0, c)

    def loo_residuals(self) -> tuple[Array, Array]:
        r, undefined = super().loo_residuals()
        return r * _loo_trust(*lax.stop_gradient((self._solution, self.weights.count)))[None], undefined

    def fitted(self) -> Array:
        parameters = self.parameters()
        return self._centred(self.X) @ parameters["coef"] + parameters["level"][None]

    def parameters(self) -> Parameters:
        y, shares, coef = self.response.y, self.weights.values / self.weights.total, self._trust * self._solution.coef
        level = int(self.intercept) * shares @ (y - self._centred(self.X) @ coef)
        spread = lax.stop_gradient(jnp.sqrt(shares @ self._centred(y) ** 2))
        return linear_parameters(coef, level, spread, direct_centre(self.X, self.weights, self.intercept))


@jit("intercept")
def direct_centre(X: Array, weights: Weights, intercept: bool) -> Centre:
    zero = jnp.zeros(X.shape[1], X.dtype)
    return Centre(origin=_approximate_mean(X, weights) if intercept else zero, offset=zero)
