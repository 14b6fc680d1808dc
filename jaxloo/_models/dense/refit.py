"""Literally refitting without some rows, for the few folds that the basis has too few digits for.

A fold that holds nearly all of some column leaves a block of I − H that is singular to rounding, although the refit
may be a tame problem. Here it is solved from the other rows, in coordinates θ with β = Gθ, unpenalised ones first.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import sequential_vmap

from jaxloo._core.compiled import jit
from jaxloo._core.control import take
from jaxloo._core.precision import eps, full_precision
from jaxloo._core.tree import Tree
from jaxloo._linalg.arithmetic import masked, norms, squares
from jaxloo._linalg.factorisations import graded_basis
from jaxloo._models.dense.orthonormal import centre_of

_UNDETERMINED = 1e-4  # of a prediction, the share that may rest on the token penalty
_ROUNDING = 1e-2  # a bound on the errors' relative rounding, at which the measured error in a score nears 1e-3
_TOKEN_DIGITS = 0.75  # a token penalty's root is eps to this power times its column: above rounding, far below the data
_EXPONENT_SHARE = 0.8  # of the float type's range, which λ may use; the rest is left for its products with the data


def is_dual(X: Array, G: Array | None) -> bool:
    """Whether a refit solves for the rows and not the columns, as for wide ridge. That form divides by λ."""
    return G is None and X.shape[1] > X.shape[0]


class _Rows(NamedTuple):
    w: Array  # (n, 1)
    X: Array
    y: Array


class _Solved(NamedTuple):
    theta: Array
    T: Array  # TTᵀ is the inverse of the normal matrix, or of its dual
    undetermined: Array  # whether the left-out rows' predictions are


class Refit(Tree):
    X: Array
    y: Array
    w: Array  # of every row
    G: Array | None  # None for ridge, where β = θ
    roots: Array | None  # the penalties' square roots on θ; None for the identity
    log_lam: Array  # for each row of `roots`

    def errors(self, rows: Array, intercept: bool, penalty_change: Callable[[Array], Array]) -> tuple[Array, Array]:
        """The errors in `rows`, which are NaN if rounding outweighs them, and whether they are undetermined."""
        # Each member of a batch would hold a copy of the data, even if it never came here.
        solve = sequential_vmap(functools.partial(Refit._solved, intercept=intercept))
        theta, T, undetermined = solve(*lax.stop_gradient((self, rows)))
        w, X, y = self._centred(rows, intercept)

        def to_beta(theta: Array) -> Array:
            return theta if self.G is None else self.G @ theta

        @full_precision
        def normal(theta: Array) -> Array:
            product = X.T @ (w * (X @ to_beta(theta))) + penalty_change(to_beta(theta))
            if self.roots is None:
                return product + self._lam[:, None] * theta
            return self._on_theta(product) + self.roots.T @ (self._lam[:, None] * (self.roots @ theta))

        # This Newton step is zero, and carries every derivative.
        slope, (fixed, A) = self._on_theta(X.T @ (w * y)) - normal(theta), lax.stop_gradient((self, jnp.sqrt(w) * X))
        inverse = full_precision(lambda _, v: fixed._inverse(A, T, v))
        theta += lax.custom_linear_solve(normal, slope - lax.stop_gradient(slope), inverse, symmetric=True)
        return take(y, rows) - take(X, rows) @ to_beta(theta), undetermined

    @property
    def _lam(self) -> Array:
        limit = _EXPONENT_SHARE * math.log(jnp.finfo(self.X.dtype).max)
        return jnp.exp(jnp.clip(self.log_lam, -limit, limit))

    def _on_theta(self, v: Array) -> Array:
        return v if self.G is None else self.G.T @ v

    def _centred(self, rows: Array, intercept: bool) -> _Rows:
        """The data, weighted and centred as if `rows` were absent."""
        w = self.w.at[rows].set(0, mode="drop")
        X, y = (centre_of(a, w, intercept)(a) if intercept else a for a in (self.X, self.y))
        return _Rows(w[:, None], X, y)

    def _inverse(self, A: Array, T: Array, v: Array) -> Array:
        if not is_dual(self.X, self.G):
            return T @ (T.T @ v)
        lam = self._lam[:, None]
        return (v - A.T @ (T @ (T.T @ (A @ (v / lam))))) / lam

    @jit("intercept")
    def _solved(self, rows: Array, intercept: bool) -> _Solved:
        w, X, y = self._centred(rows, intercept)
        X, root = self._on_theta(X.T).T, jnp.sqrt(self._lam)[:, None]
        A, b, token = jnp.sqrt(w) * X, jnp.sqrt(w) * y, jnp.zeros_like(X[0])
        if is_dual(self.X, self.G):
            W, T, _ = graded_basis(jnp.vstack([A.T / root, jnp.eye(len(A), dtype=A.dtype)]))
            theta = W[: len(root)] @ (T.T @ b) / root
            theta += W[: len(root)] @ (T.T @ (b - T @ (T.T @ b) - A @ theta)) / root
        else:
            # Unpenalised columns get a token penalty, just above rounding, to show if a prediction rests on it.
            bottom = jnp.diag(root[:, 0]) if self.roots is None else root * self.roots
            unpenalised = jnp.all(bottom == 0, axis=0) | jnp.any(self.log_lam == -jnp.inf)
            size = norms(jnp.sqrt(self.w)[:, None] * X, 0)
            token = masked(jnp.where(size > 0, eps(A) ** _TOKEN_DIGITS * size, 1), unpenalised)
            W, T, _ = graded_basis(jnp.vstack([A, bottom, jnp.diag(token)]))
            theta = T @ (W[: len(A)].T @ b)

        root_w = jnp.sqrt(take(self.w, rows))[:, None]
        sensitivity = self._inverse(A, T, (root_w * take(X, rows)).T)
        undetermined = eps(A) ** _TOKEN_DIGITS * jnp.sqrt(squares(token[:, None] * sensitivity)) > _UNDETERMINED
        variance = squares(b - A @ theta, 0) / jnp.sum(w > 0).astype(A.dtype)
        noise = eps(A) ** 2 * squares(norms(A, 0)[:, None] * sensitivity) * variance
        inaccurate = noise > _ROUNDING**2 * squares(root_w * (take(y, rows) - take(X, rows) @ theta), 0)
        return _Solved(jnp.where(undetermined, 0, jnp.where(inaccurate[None], jnp.nan, theta)), T, undetermined)
