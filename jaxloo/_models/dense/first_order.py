"""Derivatives in the data, with the basis B held constant.

H does not depend on the basis, so this has no trouble with repeated singular values. Write H = JW.
Whatever moves, X, the weights, a penalty or a kernel, J changes by YBᵀ + BYᵀ for one tall matrix Y.
"""

import functools
from collections.abc import Callable
from typing import Self

import jax.numpy as jnp
from jax import Array

from jaxloo._contract.data import Response
from jaxloo._contract.smoother import Hat, Loss
from jaxloo._core.control import take
from jaxloo._core.tree import shifted
from jaxloo._core.types import PyTree
from jaxloo._inputs.weights import Weights
from jaxloo._linalg.factorisations import solve
from jaxloo._models.dense.blocks import Block, solve_block
from jaxloo._models.dense.hat import Perturbation, ProjectedHat


class FirstOrderHat(ProjectedHat):
    exact: ProjectedHat  # these three are as in `Perturbation`
    change: PyTree
    dw: Array
    Y: Array

    def perturbed(self, value: Array, change: Callable[[Perturbation], Array]) -> Array:
        return value + change(Perturbation(self.exact, self.change, self.dw))

    def on(self, response: Response) -> Self:
        return self.replace(response=response, exact=self.exact.on(response))

    def _change_of_H(self, v: Array, rows: Array | None = None) -> Array:
        """dH·v, or the same for the block of H on some rows."""
        arrays = (self.basis.whole, self.Y, self.exact.weights.values[:, None], self.dw[:, None])
        B, Y, w, dw = arrays if rows is None else (take(a, rows) for a in arrays)
        return Y @ (B.T @ (w * v)) + B @ (Y.T @ (w * v) + self.kept(B.T @ (dw * v)))

    def _change_of_leverages(self) -> Array:
        w = self.exact.weights.values
        relative = self.dw / jnp.where(w > 0, w, 1)
        return 2 * w * jnp.sum(self.Y * self.basis.whole, axis=1) + relative * self.exact.leverages()

    def residuals(self) -> Array:
        return self.exact.residuals() - self._change_of_H(self.response.y - self.projection.level[None])

    def leverages(self) -> Array:
        return self.exact.leverages() + self._change_of_leverages()

    def complements(self) -> Array:
        return self.exact.complements() - self._change_of_leverages()

    def df(self) -> Array:
        return self.exact.df() + jnp.sum(self._change_of_leverages())

    def residual_df(self) -> Array:
        return self.exact.residual_df() - jnp.sum(self._change_of_leverages())

    def loo_total(self, loss: Loss | None) -> Array:
        return Hat.loo_total(self, loss)

    def rss(self) -> Array:
        return Hat.rss(self)

    def penalised_rss(self) -> Array:
        return self.weights.values @ ((self.response.y - self.projection.level[None]) * self.residuals())

    def fitted_products(self) -> tuple[Array, Array]:
        return Hat.fitted_products(self)

    def log_determinant(self) -> tuple[Array, Array]:
        value, contrasts = self.exact.log_determinant()
        if not len(self.log_lam):
            return value, contrasts
        B, w, active = self.basis.penalised, self.exact.weights.values[:, None], self.basis.active
        Y = self.Y[:, self.basis.free.shape[1] :]
        change = 2 * B.T @ (w * Y) + self.shrinkage.kept(B.T @ (self.dw[:, None] * B))
        N = self.shrinkage.removed(jnp.eye(len(active), dtype=B.dtype)) + jnp.diag((~active).astype(B.dtype))
        return value - jnp.trace(solve(N, change)), contrasts

    def block_solver(self) -> tuple[Callable[[Array], Block], int]:
        e, moved = self.exact.residuals(), self.residuals()
        solved = functools.partial(solve_block, self.basis, self.shrinkage, self.exact.weights)

        def fold(rows: Array) -> Block:
            r = solved(rows, take(e, rows)).errors
            return solved(rows, take(moved, rows) + self._change_of_H(r, rows))

        return fold, 3 * self.basis.width  # the rows of B for each solve, and of Y


def first_order_hat(hat: ProjectedHat, change: PyTree, weights: Weights, dw: Array | None) -> FirstOrderHat:
    """`hat` after `change` to its parametrisation, and after `dw` has made its weights `weights`."""
    B, w = hat.basis.whole, hat.weights.values[:, None]
    A, S = hat.model.response_to(change, hat)
    Y = jnp.zeros_like(B) if A is None else A - B @ hat.kept(B.T @ (w * A))
    if S is not None:
        Y += B @ S / 2
    if dw is not None:
        Y -= B @ hat.kept(hat.kept(B.T @ (dw[:, None] * B)).T) / 2
    fields = {**vars(hat), "weights": weights, "model": shifted(hat.model, change)}
    return FirstOrderHat(**fields, exact=hat, change=change, Y=Y, dw=jnp.zeros_like(w[:, 0]) if dw is None else dw)
