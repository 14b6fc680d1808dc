"""The smoother that a basis and an engine make together."""

from collections.abc import Callable
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxloo._contract.costs import Costs
from jaxloo._contract.data import Response
from jaxloo._contract.model import RANGE_MARGIN
from jaxloo._contract.predictor import Predictor
from jaxloo._contract.smoother import Hat, Loss, Smoother
from jaxloo._core.precision import eps, jit
from jaxloo._core.rows import sum_rows, weighted_total
from jaxloo._core.tree import Tree, namespace, static
from jaxloo._inputs.folds import Folds, single_rows, take
from jaxloo._inputs.weights import Weights
from jaxloo._linalg.arithmetic import divide, squares
from jaxloo._linalg.tolerances import tolerance
from jaxloo._models.dense.basis import Basis, Projection
from jaxloo._models.dense.blocks import Block, solve_block
from jaxloo._models.dense.engine import Engine, Shrinkage, combine
from jaxloo._models.dense.floor import Floor

_SWAMPED = 1e-3  # a LOO residual's relative rounding, beyond which it is NaN
_DOUBTFUL_ROW = 1e-9  # the same, beyond which a literal refit is worth its cost
_SOLVED, _DOUBTFUL, _FAILED, _UNDEFINED = range(4)  # verdicts on a fold


class Parametrisation(Tree):
    """The data behind a basis, and how coordinates in the basis become predictions."""

    def predictor(self) -> Predictor:
        raise NotImplementedError

    def parameters(self, hat: "ProjectedHat") -> Any:
        raise NotImplementedError

    def predict_own_rows(self, parameters: Any) -> Array:
        raise NotImplementedError

    def coefficient_weights(self, hat: "ProjectedHat") -> Array | None:
        return None

    def penalty_df(self, hat: "ProjectedHat", count: int) -> Array:
        raise NotImplementedError

    def shared(self, hat: "ProjectedHat") -> Any:
        return None

    def can_refit(self, at_zero: Array | bool) -> Array | bool:
        """Whether `refitted` can do better than the basis, given whether some λ is zero."""
        return False

    def refitted(
        self, hat: "ProjectedHat", folds: Folds, errors: Array, undefined: Array, doubtful: Array
    ) -> tuple[Array, Array]:
        """`errors` and `undefined`, found again by literal refits for the folds whose rows are `doubtful`."""
        return errors, undefined

    def response_to(self, change: Self, hat: "ProjectedHat") -> tuple[Array | None, Array | None]:
        """A and S, each None if zero, such that `change` adds (I − H)ABᵀ + BAᵀ(I − H)ᵀ + BSBᵀ to HW⁻¹."""
        raise NotImplementedError


class ProjectedHat(Hat):
    """I − H is the identity outside the basis, zero on its free part, and N on its penalised part."""

    basis: Basis
    model: Parametrisation
    shrinkage: Shrinkage
    log_lam: Array
    intercept: bool = static()
    refits_rows: bool = static()

    @property
    def projection(self) -> Projection:
        return self.response.summary

    def residuals(self) -> Array:
        return self.projection.outside + combine(self.basis.penalised, self.shrinkage.removed(self.projection.z))

    def leverages(self) -> Array:
        inside = squares(self.basis.free, 1) + self.shrinkage.kept_diagonal(self.basis.penalised)
        return jnp.minimum(self.weights.values * inside, 1)

    def complements(self) -> Array:
        value = self.basis.outside + self.weights.values * self.shrinkage.removed_diagonal(self.basis.penalised)
        return jnp.where(self.basis.pinned | (value <= self.shrinkage.resolution()), 0, value)

    def _left_out(self, e: Array, limit: float) -> tuple[Array, Array]:
        """LOO residuals, NaN where their relative rounding may pass `limit`, and the rows where they are undefined."""
        (divisors, undefined), w = self.loo_divisors(), self.weights
        z, shrinkage, e0, c = lax.stop_gradient((self.projection.z, self.shrinkage, e, divisors))
        # A row that dominates a column has a tiny e and 1 − h, yet feels every direction through the basis's rounding.
        removed, squared = squares(shrinkage.removed(z), 0), squares(z, 0)
        share = jnp.sqrt(jnp.max(divide(removed, squared)))
        rounding = self.basis.rounding * share + (0 if shrinkage.diagonal else (10 * eps(e)) ** 2)
        noise = rounding * jnp.sqrt(squared)
        swamped = (rounding > limit * c) & (noise**2 > limit**2 * w.values[:, None] * e0**2) & ~undefined[:, None]
        return jnp.where(swamped & w.counted[:, None], jnp.nan, e / divisors), undefined

    def loo_residuals(self) -> tuple[Array, Array]:
        if not self.refits_rows:
            return self._left_out(self.residuals(), _SWAMPED)
        r, undefined = self._left_out(self.residuals(), max(_DOUBTFUL_ROW, tolerance(self.log_lam)))
        doubtful = jnp.any(jnp.isnan(r), axis=1) & self.model.can_refit(self.shrinkage.resolution() > 0)
        doubtful &= ~jnp.any(jnp.isnan(self.complements()))
        return self.model.refitted(self, single_rows(len(r)), r, undefined, doubtful)

    def loo_total(self, loss: Loss | None) -> Array:
        # A user's loss may look at all the rows at once.
        if loss is not None or self.refits_rows:
            return super().loo_total(loss)
        basis, removed = self.basis, self.shrinkage.removed(self.projection.z)

        def of_rows(w: Array, penalised: Array, outside: Array, pinned: Array, y_outside: Array) -> Array:
            block = basis.replace(penalised=penalised, outside=outside, pinned=pinned)
            hat = self.replace(basis=block, weights=self.weights.replace(values=w))
            r, undefined = hat._left_out(y_outside + combine(penalised, removed), _SWAMPED)
            return weighted_total(w, jnp.where(undefined[:, None], jnp.inf, jnp.square(r)))

        rows = (self.weights.values, basis.penalised, basis.outside, basis.pinned, self.projection.outside)
        # Blocks keep the products in cache. With several penalties, a Hessian would compute each block twice.
        return sum_rows(of_rows, *rows) if self.shrinkage.diagonal else of_rows(*rows)

    def df(self) -> Array:
        return self.basis.free_df + self.shrinkage.kept_trace()

    def residual_df(self) -> Array:
        if self.has_rows and not self.weights.given and len(self.weights.values) >= 2 * self.basis.width:
            return self.weights.count - self.df()  # at least n/2, so nothing cancels
        value = self.basis.outside_df + self.shrinkage.removed_trace()
        return jnp.where(value <= self.shrinkage.resolution(), 0, value)

    def rss(self) -> Array:
        return self.projection.outside_rss + squares(self.shrinkage.removed(self.projection.z), 0)

    def penalised_rss(self) -> Array:
        z = self.projection.z
        return self.projection.outside_rss + jnp.sum(z * self.shrinkage.removed(z), axis=0)

    def fitted_products(self) -> tuple[Array, Array]:
        z, kept, z_free = self.projection.z, self.shrinkage.kept(self.projection.z), self.projection.z_free
        level = self.projection.level * jnp.sqrt(self.weights.total)
        z_free = z_free.at[:1].add(level)
        return z_free.T @ z_free + z.T @ kept, z_free.T @ z_free + kept.T @ kept

    def log_determinant(self) -> tuple[Array, Array]:
        if not len(self.log_lam):
            return jnp.zeros((), self.log_lam.dtype), self.basis.outside_df
        return self.shrinkage.log_determinant(), self.weights.count - self.basis.free_df

    def kept(self, z: Array) -> Array:
        """H on coordinates in the whole basis."""
        q = self.basis.free.shape[1]
        return jnp.concatenate([z[:q], self.shrinkage.kept(z[q:])])

    def block_solver(self) -> tuple[Callable[[Array], Block], int]:
        """What leaving out some rows does, and how many numbers that holds for each."""
        e = self.residuals()
        return lambda rows: solve_block(self, rows, take(e, rows)), self.basis.width

    def fold_residuals(self, folds: Folds) -> tuple[Array, Array]:
        (block_of, width), counted = self.block_solver(), self.weights.counted
        at_zero = self.shrinkage.resolution() > 0

        def from_basis(rows: Array) -> tuple[Array, Array]:
            block = block_of(rows)
            hopeless = jnp.any(take(self.basis.pinned, rows))
            hopeless |= (jnp.sum(take(counted, rows)) == self.weights.count) & (self.basis.free_df > 0)
            verdicts = [hopeless, block.doubtful & self.model.can_refit(at_zero), block.failed & at_zero, block.failed]
            return block.errors, jnp.select(verdicts, [_UNDEFINED, _DOUBTFUL, _UNDEFINED, _FAILED], _SOLVED)

        errors, verdicts = folds.each(from_basis, width)
        undefined, doubtful = verdicts == _UNDEFINED, (verdicts == _DOUBTFUL) & counted
        errors = jnp.where((doubtful | (verdicts == _FAILED))[:, None], jnp.nan, errors)
        return self.model.refitted(self, folds, errors, undefined, doubtful) if folds.refits else (errors, undefined)

    def parameters(self) -> Any:
        return self.model.parameters(self)

    def coefficient_weights(self) -> Array | None:
        return self.model.coefficient_weights(self)

    def penalty_df(self, count: int) -> Array:
        return self.model.penalty_df(self, count)

    def shared(self) -> Any:
        return self.model.shared(self)

    def fitted(self) -> Array:
        if not self.weights.given:
            return super().fitted()
        # A row of weight zero may lie outside the span of the others.
        return jnp.where(
            self.weights.counted[:, None], super().fitted(), self.model.predict_own_rows(self.parameters())
        )


class Projected(Smoother):
    basis: Basis
    engine: Engine
    model: Parametrisation
    floor: Floor | None = None
    intercept: bool = static()
    refits_rows: bool = static(default=False)  # whether LOO refits literally the rows that the basis cannot resolve

    def prepared(self, log_lams: Any = None, direct: bool = False) -> Smoother:
        if self.floor is not None and np.ndim(log_lams) == 1:
            self.floor.check(log_lams)
        return self

    def at(self, log_lam: Array) -> ProjectedHat:
        shrinking = log_lam if len(log_lam) else jnp.full(1, -jnp.inf, log_lam.dtype)
        if self.floor is not None and self.floor.strict:
            shrinking = jnp.where(self.floor.admits(shrinking), shrinking, jnp.nan)
        return ProjectedHat(
            weights=self.weights,
            response=self.response,
            basis=self.basis,
            model=self.model,
            shrinkage=self.engine.at(shrinking),
            log_lam=log_lam,
            intercept=self.intercept,
            refits_rows=self.refits_rows,
        )

    def log_lam_range(self) -> tuple[Array, Array]:
        low = jnp.maximum(self.engine.low - self.basis.low_margin(self.response.summary), self.log_lam_floor())
        return low, jnp.maximum(self.engine.high, low) + RANGE_MARGIN

    def log_lam_floor(self) -> Array | float:
        return -jnp.inf if self.floor is None else self.floor.log_lam

    def log_lam_core(self) -> tuple[Array, Array]:
        margin = self.basis.low_margin(self.response.summary) - RANGE_MARGIN
        return self.engine.low - margin - 1, self.engine.largest() + 2

    def predictor(self) -> Predictor:
        return self.model.predictor()

    def respond(self, y: Array) -> Response:
        return self.basis.project(y, self.weights, self.intercept)

    def along_axes(self, log_lam: Array) -> Smoother:
        return self.replace(engine=self.engine.along_axes(log_lam))

    def taylor_model(self, log_lam: Array) -> Smoother:
        return self.replace(engine=self.engine.taylor_model(log_lam))

    @property
    def holds_data_constant(self) -> bool:
        return True

    def first_order(self, change: Self) -> Smoother:
        from jaxloo._models.dense.first_order import first_order

        return first_order(self, change)

    @property
    def costs(self) -> Costs:
        (n, r), targets, several = self.basis.penalised.shape, self.response.y.shape[1], self.penalty_count > 1
        return Costs(
            step=4.0 * r * (self.engine.footprint(0) + n * (r / 2 if several else targets)),
            footprint=self.engine.footprint(len(self.response.y)),
            fold_factor=1 + self.basis.width / targets if self.penalty_count == 1 else 1,
            by_products=True,
            refits_folds=bool(self.model.can_refit(False)),
        )


def _least_resolved(basis: Basis) -> Array:
    return basis.rounding / max(_DOUBTFUL_ROW, tolerance(basis.outside))


def may_be_dominated(basis: Basis, engine: Engine) -> Array:
    """A cheap test that `is_dominated` must pass too."""
    least = _least_resolved(basis)
    return (basis.outside.min() < least) & ((engine.low - engine.high).min() < namespace(least).log(least))


@jit()
def is_dominated(basis: Basis, engine: Engine, weights: Weights) -> Array:
    """Whether some row's 1 − h is too small for the basis, at the λ that begins to shrink the weakest direction."""
    complements = basis.outside + weights.values * engine.at(engine.low).removed_diagonal(basis.penalised)
    return jnp.min(complements, where=~basis.pinned, initial=1) < _least_resolved(basis)
