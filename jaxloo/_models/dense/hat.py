"""The hat matrix that a basis and a shrinkage make together."""

import functools
from abc import abstractmethod
from collections.abc import Callable
from typing import NamedTuple, Self, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxloo._contract.model import Solution
from jaxloo._contract.predictor import Predictor
from jaxloo._contract.smoother import Hat, Loss
from jaxloo._core.control import stop_gradient, take, updated
from jaxloo._core.precision import eps
from jaxloo._core.rows import sum_rows
from jaxloo._core.small import rounded_up
from jaxloo._core.tree import Tree, static
from jaxloo._core.types import PyTree
from jaxloo._inputs.folds import Folds, single_rows
from jaxloo._linalg.arithmetic import divide, squares
from jaxloo._models.dense.basis import Basis, Projection
from jaxloo._models.dense.blocks import Block, refit_limit, solve_block
from jaxloo._models.dense.engine import Shrinkage, combine

Parameters: TypeAlias = dict[str, Array]

_MOST_ROUNDING = 1e-3  # relative, in a LOO residual; beyond it the residual is NaN
_PROJECTION_ULPS = 10  # the rounding in I − W₁W₁ᵀ, whose square is left in a shrinkage that is not diagonal
_SOLVED, _DOUBTFUL, _FAILED, _UNDEFINED = range(4)  # verdicts on a fold


class Parametrisation(Tree):
    """The data behind a basis, and how coordinates in the basis become predictions.

    The methods mirror those of `Smoother` and `Hat`.
    """

    @abstractmethod
    def predictor(self) -> Predictor: ...

    @abstractmethod
    def parameters(self, hat: "ProjectedHat") -> Parameters: ...

    @abstractmethod
    def penalty_df(self, hat: "ProjectedHat", count: int, passed: Array | None = None) -> Array:
        """Under a family, the coordinates are multiplied by `passed` before they are smoothed."""

    @abstractmethod
    def prediction_variances(self, hat: "ProjectedHat", new: PyTree) -> Array: ...

    @abstractmethod
    def predict_own_rows(self, parameters: Parameters) -> Array: ...

    @abstractmethod
    def response_to(self, change: Self, hat: "ProjectedHat") -> tuple[Array | None, Array | None]:
        """A and S, each None if zero, such that `change` adds (I − H)ABᵀ + BAᵀ(I − H)ᵀ + BSBᵀ to HW⁻¹."""

    @abstractmethod
    def padded(self, rows: int) -> Self:
        """In NumPy, with each leaf that runs over the rows extended to `rows` by finite values."""

    def unpadded(self, parameters: Parameters) -> Parameters:
        return parameters

    def predict(self, parameters: Parameters, new: PyTree) -> Array:
        """At the rows that `prediction_variances` takes."""
        return self.predictor().predict(parameters, new)

    def unit_parameters(self, hat: "ProjectedHat") -> Parameters:
        """Those of the n targets y = I, whose predictions are the smoother's weights."""
        return hat.parameters_for(hat.xp.eye(len(hat.response.y), dtype=hat.response.y.dtype))

    def coefficient_weights(self, hat: "ProjectedHat") -> Array | None:
        return None

    def coefficient_covariance(self, hat: "ProjectedHat") -> Array:
        return Solution.coefficient_covariance(hat)

    def column_df(self, hat: "ProjectedHat", passed: Array | None = None) -> Array:
        return Solution.column_df(hat)

    def name_of(self, coef: np.ndarray) -> str:
        """For a message, the column that does most with these coefficients."""
        return "The intercept"

    def can_refit(self, at_zero: Array | bool) -> Array | bool:
        """Whether `refitted` can do better than the basis, given whether some λ is zero."""
        return False

    def refitted(
        self, hat: "ProjectedHat", folds: Folds, errors: Array, undefined: Array, doubtful: Array
    ) -> tuple[Array, Array]:
        """`errors` and `undefined`, from literal refits for the folds whose rows are `doubtful`."""
        return errors, undefined


class Perturbation(NamedTuple):
    """An infinitesimal change in the data."""

    exact: "ProjectedHat"  # the hat, with nothing changed but y
    change: PyTree  # of its parametrisation, with None for each leaf that stays
    dw: Array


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

    def perturbed(self, value: Array, change: Callable[[Perturbation], Array]) -> Array:
        """`value`, which was computed with the data held constant, plus its `change` if the data is perturbed."""
        return value

    def residuals(self) -> Array:
        return self.projection.outside + combine(self.basis.penalised, self.shrinkage.removed(self.projection.z))

    def leverages(self) -> Array:
        inside = squares(self.basis.free, 1) + self.shrinkage.kept_diagonal(self.basis.penalised)
        return self.xp.minimum(self.weights.values * inside, 1)

    def complements(self) -> Array:
        value = self.basis.outside + self.weights.values * self.shrinkage.removed_diagonal(self.basis.penalised)
        return self.xp.where(self.basis.pinned | (value <= self.shrinkage.resolution()), 0, value)

    def loo_residuals(self) -> tuple[Array, Array]:
        e, (divisors, undefined) = self.residuals(), self.loo_divisors()
        limit = refit_limit(e) if self.refits_rows else _MOST_ROUNDING
        inaccurate = self._rounding_exceeds(limit, e, divisors) & (self.weights.counted & ~undefined)[:, None]
        r = self.xp.where(inaccurate, np.nan, e / divisors)
        if not self.refits_rows:
            return r, undefined
        doubtful = self.xp.any(self.xp.isnan(r), axis=1) & self.model.can_refit(self.shrinkage.resolution() > 0)
        doubtful &= ~self.xp.any(self.xp.isnan(self.complements()))
        return self.model.refitted(self, single_rows(len(r)), r, undefined, doubtful)

    def _rounding_exceeds(self, limit: float, e: Array, complements: Array) -> Array:
        """Where the relative rounding of e/(1 − h) may be above `limit`, (n, targets)."""
        z, shrinkage, e, complements = stop_gradient((self.projection.z, self.shrinkage, e, complements))
        # A row that dominates a column has a tiny e and 1 − h, yet feels every direction through the basis's rounding.
        removed, squared = squares(shrinkage.removed(z), 0), squares(z, 0)
        share = self.xp.sqrt(self.xp.max(divide(removed, squared)))
        rounding = self.basis.rounding * share + (0 if shrinkage.diagonal else (_PROJECTION_ULPS * eps(e)) ** 2)
        noise = rounding * self.xp.sqrt(squared)[None]
        return (rounding > limit * complements) & (noise**2 > limit**2 * self.weights.values[:, None] * e**2)

    def on_rows(self, w: Array, penalised: Array, outside: Array, pinned: Array, y_outside: Array) -> Self:
        """The same fit seen in other rows, given their parts of the basis and of y. It serves LOO alone."""
        return self.replace(
            weights=self.weights.replace(values=w),
            basis=self.basis.replace(penalised=penalised, outside=outside, pinned=pinned),
            response=self.response.replace(summary=self.projection.replace(outside=y_outside)),
            refits_rows=False,
        )

    def loo_total(self, loss: Loss | None) -> Array:
        # Blocks of rows keep the products in cache. But a user's loss or a refit may look at all the rows at once,
        # and with several penalties a Hessian would compute each block twice.
        if loss is not None or self.refits_rows or not self.shrinkage.diagonal:
            return super().loo_total(loss)
        basis = self.basis
        rows = (self.weights.values, basis.penalised, basis.outside, basis.pinned, self.projection.outside)
        return sum_rows(lambda *block: Hat.loo_total(self.on_rows(*block), None), *rows)

    def df(self) -> Array:
        return self.basis.free_df + self.shrinkage.kept_trace()

    def residual_df(self) -> Array:
        # Whether or not some rows are padding, those that count then outnumber the columns twice over.
        if self.has_rows and not self.weights.given and len(self.weights.values) > rounded_up(2 * self.basis.width):
            return self.weights.count - self.df()  # at least n/2, so nothing cancels
        value = self.basis.outside_df + self.shrinkage.removed_trace()
        return self.xp.where(value <= self.shrinkage.resolution(), 0, value)

    def rss(self) -> Array:
        return self.projection.outside_rss + squares(self.shrinkage.removed(self.projection.z), 0)

    def penalised_rss(self) -> Array:
        z = self.projection.z
        return self.projection.outside_rss + self.xp.sum(z * self.shrinkage.removed(z), axis=0)

    def fitted_products(self) -> tuple[Array, Array]:
        z, kept, z_free = self.projection.z, self.shrinkage.kept(self.projection.z), self.projection.z_free
        level = self.projection.level * self.xp.sqrt(self.weights.total)
        z_free = updated(z_free, slice(1), z_free[:1] + level[None])
        return z_free.T @ z_free + z.T @ kept, z_free.T @ z_free + kept.T @ kept

    def log_determinant(self) -> tuple[Array, Array]:
        if not len(self.log_lam):
            return self.xp.zeros((), self.log_lam.dtype), self.basis.outside_df
        return self.shrinkage.log_determinant(), self.weights.count - self.basis.free_df

    def kept(self, z: Array) -> Array:
        """H on coordinates in the whole basis."""
        return self.shrinkage.kept_beside(self.basis.free.shape[1], z)

    def block_solver(self) -> tuple[Callable[[Array], Block], int]:
        """What leaving out some rows does, and how many numbers that holds for each."""
        e = self.residuals()
        return lambda rows: solve_block(self.basis, self.shrinkage, self.weights, rows, take(e, rows)), self.basis.width

    def fold_residuals(self, folds: Folds) -> tuple[Array, Array]:
        (block_of, width), counted = self.block_solver(), self.weights.counted
        at_zero = self.shrinkage.resolution() > 0

        def from_basis(rows: Array) -> tuple[Array, Array]:
            block = block_of(rows)
            hopeless = jnp.any(take(self.basis.pinned, rows))
            hopeless |= (jnp.sum(take(counted, rows)).astype(block.errors.dtype) == self.weights.count) & (
                self.basis.free_df > 0
            )
            verdicts = [hopeless, block.doubtful & self.model.can_refit(at_zero), block.failed & at_zero, block.failed]
            return block.errors, jnp.select(verdicts, [_UNDEFINED, _DOUBTFUL, _UNDEFINED, _FAILED], _SOLVED)

        errors, verdicts = folds.each(from_basis, width)
        undefined, doubtful = verdicts == _UNDEFINED, (verdicts == _DOUBTFUL) & counted
        errors = jnp.where((doubtful | (verdicts == _FAILED))[:, None], jnp.nan, errors)
        return self.model.refitted(self, folds, errors, undefined, doubtful) if folds.refits else (errors, undefined)

    def parameters(self) -> Parameters:
        return self.model.parameters(self)

    def coefficient_weights(self) -> Array | None:
        return self.model.coefficient_weights(self)

    def penalty_df(self, count: int) -> Array:
        return self.model.penalty_df(self, count)

    def scale(self) -> Array:
        return self.rss() / self.residual_df()

    def prediction_variances(self, new: PyTree) -> Array:
        return self.model.prediction_variances(self, new)

    def prediction_weights(self, predictor: Predictor) -> tuple[Callable[[PyTree], Array], int]:
        return functools.partial(predictor.predict, self.model.unit_parameters(self)), 1

    def coefficient_covariance(self) -> Array:
        return self.model.coefficient_covariance(self)

    def column_df(self) -> Array:
        return self.model.column_df(self)

    def parameters_for(self, y: Array) -> Parameters:
        """Those of another response."""
        return self.on(self.basis.project(y, stop_gradient(self.weights), self.intercept)).parameters()

    def fitted(self) -> Array:
        if not self.weights.given:  # any rows of weight zero are then padding, which is cut off
            return super().fitted()
        # A row of weight zero may lie outside the span of the others.
        return self.xp.where(
            self.weights.counted[:, None], super().fitted(), self.model.predict_own_rows(self.parameters())
        )
