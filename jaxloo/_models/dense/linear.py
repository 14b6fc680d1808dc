"""Coefficients and predictions of a model that is linear in the columns of X."""

from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxloo._contract.predictor import Predictor
from jaxloo._core.chunks import any_in_batch
from jaxloo._core.control import segment_reduce, stop_gradient, take
from jaxloo._core.rows import map_rows
from jaxloo._core.small import padded_to
from jaxloo._core.tree import static
from jaxloo._core.types import Numbers
from jaxloo._inputs import Names
from jaxloo._inputs.arrays import on_host
from jaxloo._inputs.folds import Folds
from jaxloo._linalg.arithmetic import squares
from jaxloo._models.dense.hat import Parameters, Parametrisation, Perturbation, ProjectedHat
from jaxloo._models.dense.orthonormal import Centre
from jaxloo._models.dense.penalties import Blocks
from jaxloo._models.dense.predictors import LinearPredictor, linear_parameters
from jaxloo._models.dense.refit import Refit, is_dual
from jaxloo._models.dense.standard_form import Coefficients


class Linear(Parametrisation):
    """Below, X is centred, M = (XᵀWX + the penalties)⁻¹ and Z = XM, so that β = ZᵀWy."""

    X: Array
    blocks: tuple[Blocks, ...]
    supports: tuple[Numbers, Numbers]  # pairs of a penalty and a column that it acts on
    owners: Array  # as in `Penalties`
    overlap: Array | None
    centre: Centre
    coefficients: Coefficients
    names: Names = static()
    made_in_float64: bool = static()

    def predictor(self) -> Predictor:
        return LinearPredictor(centre=self.centre, column_names=self.names, made_in_float64=self.made_in_float64)

    def padded(self, rows: int) -> Self:
        return self.replace(X=padded_to(self.X, rows))

    def predict_own_rows(self, parameters: Parameters) -> Array:
        return self.centre(self.X) @ parameters["coef"] + parameters["level"][None]

    def parameters(self, hat: ProjectedHat) -> Parameters:
        z, level, total = hat.projection, hat.projection.level, hat.weights.total

        def of_coef(moved: Perturbation) -> Array:
            y, Z = hat.response.y - z.level[None], self._Z(moved.exact)
            return (self._Z(hat) - Z).T @ (moved.exact.weights.values[:, None] * y) + Z.T @ (moved.dw[:, None] * y)

        def of_level(moved: Perturbation) -> Array:
            return moved.dw @ (hat.response.y - z.level[None]) / total - self._mean_change(moved) @ coef

        coef = hat.perturbed(self.coefficients(z.z_free, hat.shrinkage.gamma(z.z)), of_coef)
        level = hat.perturbed(level, of_level) if hat.intercept else level
        spread = hat.xp.sqrt(stop_gradient((squares(z.z_free, 0) + squares(z.z, 0) + z.outside_rss) / total))
        return self.parameters_from(coef, level, spread)

    def parameters_from(self, coef: Array, level: Array, spread: Array) -> Parameters:
        return linear_parameters(coef, level, spread, self.centre)

    def coefficient_weights(self, hat: ProjectedHat) -> Array:
        Z = self._Z(hat)
        if not hat.intercept:
            return Z
        mean = hat.perturbed(self.centre.origin + self.centre.offset, self._mean_change)
        return hat.xp.column_stack([1 / hat.weights.total - Z @ mean, Z])

    def unit_parameters(self, hat: ProjectedHat) -> Parameters:
        w = hat.weights.values
        coef, level = (w[:, None] * self._Z(hat)).T, int(hat.intercept) * w / hat.weights.total
        level = hat.perturbed(level, lambda moved: -self._mean_change(moved) @ coef) if hat.intercept else level
        return linear_parameters(coef, level, hat.xp.full_like(w, np.inf), self.centre)

    def column_df(self, hat: ProjectedHat, passed: Array | None = None) -> Array:
        Z = self._Z(hat) if passed is None else hat.basis.whole @ (self._from_basis(hat) @ passed).T
        return hat.weights.values @ (Z * self.centre(self.X))

    def penalty_df(self, hat: ProjectedHat, count: int, passed: Array | None = None) -> Array:
        return segment_reduce("add", self.column_df(hat, passed)[self.supports[1]], self.supports[0], count)

    def prediction_variances(self, hat: ProjectedHat, new: Array) -> Array:
        def of_rows(rows: Array) -> Array:
            rows = hat.perturbed(self.centre(rows), lambda moved: -self._mean_change(moved)[None] * int(hat.intercept))
            return (rows.T * self.inverse(hat, rows.T)).sum(axis=0) + int(hat.intercept) / hat.weights.total

        return map_rows(of_rows, new.astype(self.X.dtype))

    def coefficient_covariance(self, hat: ProjectedHat) -> Array:
        xp, M = hat.xp, self.inverse(hat, hat.xp.eye(self.X.shape[1], dtype=self.X.dtype))
        if not hat.intercept:
            return (M + M.T) / 2
        # The centre is held constant, so a change in the data moves the mean away from it.
        away = hat.perturbed(0 * M[0], lambda moved: -M @ self._mean_change(moved))
        first = xp.concatenate([(1 / hat.weights.total)[None], away])
        return xp.concatenate([first[None], xp.concatenate([away[:, None], (M + M.T) / 2], axis=1)])

    def name_of(self, coef: np.ndarray) -> str:
        column = self.strongest_column(coef)
        return f"Column {column if self.names is None else self.names[column]!r} of X"

    def strongest_column(self, coef: np.ndarray) -> int:
        return int((abs(coef).max(axis=1) * np.ptp(on_host(self.X), axis=0)).argmax())

    def can_refit(self, at_zero: Array | bool) -> Array | bool:
        return (at_zero & is_dual(self.X, self.coefficients.penalised)) ^ True  # "not", for a bool or an array

    def refitted(
        self, hat: ProjectedHat, folds: Folds, errors: Array, undefined: Array, doubtful: Array
    ) -> tuple[Array, Array]:
        def fold(rows: Array) -> tuple[Array, Array]:
            known, wanted = (take(errors, rows), take(undefined, rows)), take(doubtful, rows)

            def again() -> tuple[Array, Array]:
                refitted, undetermined = self.refit(hat, rows)
                return jnp.where(wanted[:, None], refitted, known[0]), jnp.where(wanted, undetermined, known[1])

            return lax.cond(any_in_batch(wanted), again, lambda: known)

        def each_fold() -> tuple[Array, Array]:
            return folds.each(fold, self.X.shape[1], one_at_a_time=True)

        return lax.cond(any_in_batch(doubtful), each_fold, lambda: (errors, undefined))

    def refit(self, hat: ProjectedHat, rows: Array) -> tuple[Array, Array]:
        """The errors in `rows` from a fit on the others, and whether they are undetermined."""
        G, roots, free, dtype = self.coefficients.penalised, self.overlap, self.coefficients.free, self.X.dtype
        if G is not None:
            free = G[:, :0] if free is None else free
            roots = jnp.eye(G.shape[1]) if roots is None else roots
            G, roots = jnp.hstack([free, G]), jnp.pad(roots.astype(dtype), ((0, 0), (free.shape[1], 0)))
        log_lam = hat.log_lam if len(hat.log_lam) else jnp.full(1, -jnp.inf, dtype)
        problem = Refit(
            X=self.X, y=hat.response.y, w=hat.weights.values, G=G, roots=roots, log_lam=log_lam[self.owners]
        )

        def penalty_change(v: Array) -> Array:
            return hat.perturbed(jnp.zeros_like(v), lambda moved: self._penalty_change(moved.change, hat.log_lam, v))

        return problem.errors(rows, hat.intercept, penalty_change)

    def inverse(self, hat: ProjectedHat, v: Array) -> Array:
        """Mv."""
        solved = self.coefficients.inverse(hat.shrinkage.solve, v)
        return hat.perturbed(solved, lambda moved: -self.inverse(moved.exact, self._normal_change(moved, solved)))

    def _from_basis(self, hat: ProjectedHat) -> Array:
        """L, with Z = BLᵀ."""
        identity, q = hat.xp.eye(hat.basis.width, dtype=self.X.dtype), hat.basis.free.shape[1]
        return self.coefficients(identity[:q], hat.shrinkage.gamma(identity[q:]))

    def _Z(self, hat: ProjectedHat) -> Array:
        Z = hat.basis.whole @ self._from_basis(hat).T
        return hat.perturbed(
            Z, lambda moved: self.inverse(moved.exact, self._dX(moved).T - self._normal_change(moved, Z.T)).T
        )

    def _mean_change(self, moved: Perturbation) -> Array:
        weights = moved.exact.weights
        change = moved.dw @ self.centre(lax.stop_gradient(self.X))
        return (change if moved.change.X is None else change + weights.values @ moved.change.X) / weights.total

    def _dX(self, moved: Perturbation) -> Array:
        """The change in the centred X."""
        dX = jnp.zeros_like(self.X) if moved.change.X is None else moved.change.X
        return dX - self._mean_change(moved)[None] if moved.exact.intercept else dX

    def _normal_change(self, moved: Perturbation, v: Array) -> Array:
        """The change in XᵀWX + the penalties, times v."""
        X, dX, w = self.centre(lax.stop_gradient(self.X)), self._dX(moved), moved.exact.weights.values[:, None]
        product = jnp.linalg.multi_dot
        change = product([dX.T, w * X, v]) + product([X.T, w * dX + moved.dw[:, None] * X, v])
        return change + self._penalty_change(moved.change, moved.exact.log_lam, v)

    def _penalty_change(self, change: Self, log_lam: Array, v: Array) -> Array:
        total = jnp.zeros_like(v)
        for block, moved in zip(self.blocks, change.blocks, strict=True):
            if moved.matrices is not None:
                dS = jnp.exp(log_lam)[block.labels, None, None] * (moved.matrices + moved.matrices.mT) / 2
                total = total.at[block.columns].add(dS.astype(v.dtype) @ v[block.columns])
        return total

    def response_to(self, change: Self, hat: ProjectedHat) -> tuple[Array | None, Array | None]:
        L, penalties_move = self._from_basis(hat), any(block.matrices is not None for block in change.blocks)
        return (
            None if change.X is None else change.X @ L,
            -L.T @ self._penalty_change(change, hat.log_lam, L) if penalties_move else None,
        )
