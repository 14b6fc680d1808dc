"""Literally refitting without some rows, for the few folds that the basis has too few digits for.

A fold that holds nearly all of some column leaves a block of I − H that is singular to rounding, although the refit
may be a tame problem. Here it is solved from the other rows, in coordinates θ with β = Gθ, unpenalised ones first.
"""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import sequential_vmap

from jaxloo._core.compiled import jit
from jaxloo._core.precision import eps, full_precision
from jaxloo._core.tree import Tree
from jaxloo._inputs.folds import take
from jaxloo._linalg.arithmetic import norms, squares
from jaxloo._linalg.factorisations import graded_basis
from jaxloo._models.dense.orthonormal import centre_of

_UNDETERMINED = 1e-4  # of a prediction, the share that may rest on the token penalty
_ROUNDING = 1e-2  # a bound on the errors' relative rounding, at which the measured error in a score nears 1e-3


class Refit(Tree):
    X: Array
    y: Array
    w: Array  # of every row
    G: Array | None  # None for ridge, where β = θ
    roots: Array | None  # the penalties' square roots on θ; None for the identity
    log_lam: Array  # for each row of `roots`

    def errors(self, rows: Array, intercept: bool, penalty_change: Callable[[Array], Array]) -> tuple[Array, Array]:
        """The errors in `rows`, which are NaN if rounding swamps them, and whether they are undetermined."""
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
    def dual(self) -> bool:
        return self.G is None and self.X.shape[1] > self.X.shape[0]

    @property
    def _lam(self) -> Array:
        limit = 0.8 * jnp.log(jnp.finfo(self.X.dtype).max)
        return jnp.exp(jnp.clip(self.log_lam, -limit, limit))

    def _on_theta(self, v: Array) -> Array:
        return v if self.G is None else self.G.T @ v

    def _centred(self, rows: Array, intercept: bool) -> tuple[Array, Array, Array]:
        w = self.w.at[rows].set(0, mode="drop")
        X, y = (centre_of(a, w, intercept)(a) if intercept else a for a in (self.X, self.y))
        return w[:, None], X, y

    def _inverse(self, A: Array, T: Array, v: Array) -> Array:
        if not self.dual:
            return T @ (T.T @ v)
        lam = self._lam[:, None]
        return (v - A.T @ (T @ (T.T @ (A @ (v / lam))))) / lam

    @jit("intercept")
    def _solved(self, rows: Array, intercept: bool) -> tuple[Array, Array, Array]:
        """θ, the root T of an inverse, and whether the predictions in `rows` are undetermined."""
        w, X, y = self._centred(rows, intercept)
        X, root = self._on_theta(X.T).T, jnp.sqrt(self._lam)[:, None]
        A, b, token = jnp.sqrt(w) * X, jnp.sqrt(w) * y, jnp.zeros_like(X[0])
        if self.dual:
            W, T, _ = graded_basis(jnp.vstack([A.T / root, jnp.eye(len(A), dtype=A.dtype)]))
            theta = W[: len(root)] @ (T.T @ b) / root
            theta += W[: len(root)] @ (T.T @ (b - T @ (T.T @ b) - A @ theta)) / root
        else:
            # Unpenalised columns get a token penalty, just above rounding, to show if a prediction rests on it.
            bottom = jnp.diag(root[:, 0]) if self.roots is None else root * self.roots
            bare = jnp.all(bottom == 0, axis=0) | jnp.any(self.log_lam == -jnp.inf)
            size = norms(jnp.sqrt(self.w)[:, None] * X, 0)
            token = bare * jnp.where(size > 0, eps(A) ** 0.75 * size, 1)
            W, T, _ = graded_basis(jnp.vstack([A, bottom, jnp.diag(token)]))
            theta = T @ (W[: len(A)].T @ b)

        root_w = jnp.sqrt(take(self.w, rows))[:, None]
        pull = self._inverse(A, T, (root_w * take(X, rows)).T)
        undetermined = eps(A) ** 0.75 * jnp.sqrt(squares(token[:, None] * pull)) > _UNDETERMINED
        noise = eps(A) ** 2 * squares(norms(A, 0)[:, None] * pull) * squares(b - A @ theta, 0) / jnp.sum(w > 0)
        swamped = noise > _ROUNDING**2 * squares(root_w * (take(y, rows) - take(X, rows) @ theta), 0)
        return jnp.where(undetermined, 0, jnp.where(swamped, jnp.nan, theta)), T, undetermined
