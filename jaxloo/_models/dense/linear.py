"""Coefficients and predictions of a model that is linear in the columns of X."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloo._contract.predictor import Predictor, WithCoefficients
from jaxloo._core.chunks import any_in_batch
from jaxloo._core.precision import eps
from jaxloo._core.tree import static
from jaxloo._inputs import Names, read_new_rows
from jaxloo._inputs.folds import Folds, take
from jaxloo._linalg.arithmetic import squares
from jaxloo._models.dense.first_order import FirstOrderHat
from jaxloo._models.dense.orthonormal import Centre
from jaxloo._models.dense.penalties import Blocks
from jaxloo._models.dense.projected import Parametrisation, ProjectedHat
from jaxloo._models.dense.refit import Refit
from jaxloo._models.dense.standard_form import Coefficients


class LinearPredictor(WithCoefficients):
    centre: Centre
    column_names: Names = static()
    made_in_float64: bool = static()

    def read(self, new: Any) -> Any:
        return read_new_rows(new, self.centre.origin.shape[-1], self.column_names)

    def predict(self, parameters: Any, new: Array) -> Array:
        coef, origin = parameters["coef"], self.centre.origin
        value = self.centre(new.astype(origin.dtype)) @ coef + parameters["level"]
        if self.made_in_float64 and origin.dtype == jnp.float32:
            # The caller's transformation has narrowed the columns, which may have flattened one.
            return jnp.where(
                eps(origin) * jnp.abs(origin) @ jnp.abs(coef) > 0.01 * parameters["spread"], jnp.nan, value
            )
        return value


def linear_parameters(coef: Array, level: Array, spread: Array, centre: Centre) -> dict[str, Array]:
    """What a `LinearPredictor` needs. `level` is the fit at the centre, and `spread` is y's."""
    return {"coef": coef, "level": level, "intercept": level - (centre.origin + centre.offset) @ coef, "spread": spread}


class Linear(Parametrisation):
    """Below, X is centred, M = (XᵀWX + the penalties)⁻¹ and Z = XM, so that β = ZᵀWy."""

    X: Array
    blocks: tuple[Blocks, ...]
    supports: tuple[Any, Any]  # pairs of a penalty and a column that it acts on
    owners: Array  # as in `Penalties`
    overlap: Array | None
    centre: Centre
    coefficients: Coefficients
    names: Names = static()
    made_in_float64: bool = static()

    def predictor(self) -> Predictor:
        return LinearPredictor(centre=self.centre, column_names=self.names, made_in_float64=self.made_in_float64)

    def predict_own_rows(self, parameters: Any) -> Array:
        return self.centre(self.X) @ parameters["coef"] + parameters["level"]

    def parameters(self, hat: ProjectedHat) -> dict[str, Array]:
        z, level = hat.projection, hat.projection.level
        coef = self.coefficients(z.z_free, hat.shrinkage.gamma(z.z))
        if isinstance(hat, FirstOrderHat):
            w, dw, y = hat.exact.weights.values, hat.dw, hat.response.y - level
            coef += (self._Z(hat) - hat.exact.model._Z(hat.exact)).T @ (w[:, None] * y)
            coef += hat.exact.model._Z(hat.exact).T @ (dw[:, None] * y)
            level += hat.intercept * (dw @ y / hat.weights.total - self._drift(hat) @ coef)
        spread = jnp.sqrt(
            lax.stop_gradient((squares(z.z_free, 0) + squares(z.z, 0) + z.outside_rss) / hat.weights.total)
        )
        return linear_parameters(coef, level, spread, self.centre)

    def coefficient_weights(self, hat: ProjectedHat) -> Array:
        Z = self._Z(hat)
        if not hat.intercept:
            return Z
        mean = self.centre.origin + self.centre.offset + (self._drift(hat) if isinstance(hat, FirstOrderHat) else 0)
        return jnp.column_stack([1 / hat.weights.total - Z @ mean, Z])

    def column_df(self, hat: ProjectedHat) -> Array:
        return hat.weights.values @ (self._Z(hat) * self.centre(self.X))

    def penalty_df(self, hat: ProjectedHat, count: int) -> Array:
        return jax.ops.segment_sum(self.column_df(hat)[self.supports[1]], self.supports[0], count)

    def can_refit(self, at_zero: Array | bool) -> Array | bool:
        dual = self.coefficients.penalised is None and self.X.shape[1] > self.X.shape[0]
        return (at_zero & dual) ^ True  # the dual form divides by λ

    def refitted(
        self, hat: ProjectedHat, folds: Folds, errors: Array, undefined: Array, doubtful: Array
    ) -> tuple[Array, Array]:
        def fold(rows: Array) -> tuple[Array, Array]:
            known, wanted = (take(errors, rows), take(undefined, rows)), take(doubtful, rows)

            def again() -> tuple[Array, Array]:
                found, undetermined = self.refit(hat, rows)
                return jnp.where(wanted[:, None], found, known[0]), jnp.where(wanted, undetermined, known[1])

            return lax.cond(any_in_batch(wanted), again, lambda: known)

        # So wide a footprint takes the folds one at a time, which lets `cond` pass over the sound ones.
        return lax.cond(any_in_batch(doubtful), lambda: folds.each(fold, 2**40), lambda: (errors, undefined))

    def refit(self, hat: ProjectedHat, rows: Array) -> tuple[Array, Array]:
        """The errors in `rows` from a fit on the others, and whether they are undetermined."""
        G, roots, free, dtype = self.coefficients.penalised, self.overlap, self.coefficients.free, self.X.dtype
        if G is not None:
            free, roots = G[:, :0] if free is None else free, jnp.eye(G.shape[1]) if roots is None else roots
            G, roots = jnp.hstack([free, G]), jnp.pad(roots.astype(dtype), ((0, 0), (free.shape[1], 0)))
        log_lam = hat.log_lam if len(hat.log_lam) else jnp.full(1, -jnp.inf, dtype)
        problem = Refit(
            X=self.X, y=hat.response.y, w=hat.weights.values, G=G, roots=roots, log_lam=log_lam[self.owners]
        )
        if isinstance(hat, FirstOrderHat):
            return problem.errors(rows, hat.intercept, lambda v: self._penalty_change(hat.change, hat.log_lam, v))
        return problem.errors(rows, hat.intercept, jnp.zeros_like)

    def inverse(self, hat: ProjectedHat, v: Array) -> Array:
        """Mv."""
        solved = self.coefficients.inverse(hat.shrinkage.solve, v)
        if not isinstance(hat, FirstOrderHat):
            return solved
        return solved - self.inverse(hat.exact, self._normal_change(hat, solved))

    def _from_basis(self, hat: ProjectedHat) -> Array:
        """L, with Z = BLᵀ."""
        identity, q = jnp.eye(hat.basis.width, dtype=self.X.dtype), hat.basis.free.shape[1]
        return self.coefficients(identity[:q], hat.shrinkage.gamma(identity[q:]))

    def _Z(self, hat: ProjectedHat) -> Array:
        Z = hat.basis.whole @ self._from_basis(hat).T
        if not isinstance(hat, FirstOrderHat):
            return Z
        return Z + self.inverse(hat.exact, self._dX(hat).T - self._normal_change(hat, Z.T)).T

    def _drift(self, hat: FirstOrderHat) -> Array:
        """The change in the columns' means."""
        moved = hat.dw @ self.centre(hat.exact.model.X)
        moved += 0 if hat.change.X is None else hat.exact.weights.values @ hat.change.X
        return hat.intercept * moved / hat.exact.weights.total

    def _dX(self, hat: FirstOrderHat) -> Array:
        return (jnp.zeros_like(self.X) if hat.change.X is None else hat.change.X) - self._drift(hat)

    def _normal_change(self, hat: FirstOrderHat, v: Array) -> Array:
        """The change in XᵀWX + the penalties, times v."""
        X, dX, w = self.centre(hat.exact.model.X), self._dX(hat), hat.exact.weights.values[:, None]
        product = jnp.linalg.multi_dot
        moved = product([dX.T, w * X, v]) + product([X.T, w * dX + hat.dw[:, None] * X, v])
        return moved + self._penalty_change(hat.change, hat.log_lam, v)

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
