"""The smoother that a basis and an engine make together."""

from typing import ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxloo._contract.costs import Costs
from jaxloo._contract.data import Response
from jaxloo._contract.model import RANGE_MARGIN
from jaxloo._contract.predictor import Predictor
from jaxloo._contract.smoother import Smoother
from jaxloo._core.compiled import numpy_or_jit
from jaxloo._core.small import padded_to
from jaxloo._core.tree import namespace, shifted, static
from jaxloo._core.types import Numbers, PyTree
from jaxloo._inputs.weights import Weights
from jaxloo._models.dense.basis import Basis
from jaxloo._models.dense.blocks import refit_limit
from jaxloo._models.dense.engine import Engine
from jaxloo._models.dense.first_order import FirstOrderHat, first_order_hat
from jaxloo._models.dense.floor import Floor
from jaxloo._models.dense.hat import Parameters, Parametrisation, ProjectedHat
from jaxloo._models.dense.predictors import LinearPredictor

# In log λ. This far beyond the spectrum, λ/s² or s²/λ is small enough for a short series in it.
_CORE_BELOW, _CORE_ABOVE = 1, 2


class Projected(Smoother):
    """A decomposition that serves every λ. `model` ties it to the data that it came from."""

    basis: Basis
    engine: Engine
    model: Parametrisation
    floor: Floor | None = None
    intercept: bool = static()
    refits_rows: bool = static(default=False)  # whether LOO refits literally the rows that the basis cannot resolve

    uses_namespace: ClassVar[bool] = True

    @property
    def solves_in_numpy(self) -> bool:
        return self.engine.uses_namespace and not self.refits_rows

    def prepared(self, log_lams: Numbers | None = None, direct: bool = False) -> Smoother:
        if self.floor is not None and log_lams is not None and log_lams.ndim == 1:
            self.floor.check(log_lams)  # type: ignore[arg-type]
        return self

    def padded(self, rows: int) -> Self:
        basis, engine, projection = self.basis, self.engine, self.response.summary
        n, width = basis.penalised.shape
        if width == n:  # as for wide data and kernels, whose basis grows with the rows
            basis = basis.replace(
                penalised=np.pad(basis.penalised, (0, rows - n)), active=padded_to(basis.active, rows)
            )
            engine, projection = engine.widened(rows - n), projection.replace(z=padded_to(projection.z, rows))
        else:
            basis = basis.replace(penalised=padded_to(basis.penalised, rows))
        basis = basis.replace(
            free=padded_to(basis.free, rows),
            outside=padded_to(basis.outside, rows, 1),
            pinned=padded_to(basis.pinned, rows),
        )
        padded = self.with_rows(rows)
        response = padded.response.replace(summary=projection.replace(outside=padded_to(projection.outside, rows)))
        return padded.replace(response=response, basis=basis, engine=engine, model=self.model.padded(rows))

    def unpadded(self, parameters: Parameters) -> Parameters:
        return self.model.unpadded(parameters)

    def at(self, log_lam: Array) -> ProjectedHat:
        xp = namespace(log_lam)
        shrinking = log_lam if len(log_lam) else xp.full(1, -np.inf, log_lam.dtype)
        if self.floor is not None and self.floor.strict:
            shrinking = xp.where(self.floor.admits(shrinking), shrinking, np.nan)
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
        low, floor = self.engine.low - self.basis.low_margin(self.response.summary), self.log_lam_floor()
        xp = namespace((low, floor, self.engine.high))
        low = xp.maximum(low, floor)
        return low, xp.maximum(self.engine.high, low) + RANGE_MARGIN

    def log_lam_floor(self) -> Array | float:
        return -jnp.inf if self.floor is None else self.floor.log_lam

    def log_lam_core(self) -> tuple[Array, Array]:
        margin = self.basis.low_margin(self.response.summary) - RANGE_MARGIN
        return self.engine.low - margin - _CORE_BELOW, self.engine.largest() + _CORE_ABOVE

    def predictor(self) -> Predictor:
        predictor = self.model.predictor()
        if isinstance(predictor, LinearPredictor):
            return predictor.grouped(self.model.supports, self.penalty_count)  # type: ignore[attr-defined]
        return predictor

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
        response = self.response.replace(offset=shifted(self.response.offset, change.response.offset))
        if change.response.y is not None:
            y = response.y + change.response.y
            response = response.replace(y=y, summary=self.respond(y).summary)
        return FirstOrder(
            weights=shifted(self.weights, change.weights),
            response=response,
            valid=self.valid,
            one_target=self.one_target,
            penalty_shape=self.penalty_shape,
            exact=self,
            change=change.model,
            dw=change.weights.values,
        )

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


class FirstOrder(Smoother):
    """A `Projected` whose data is perturbed, to first order."""

    exact: Projected
    change: PyTree  # of its parametrisation
    dw: Array | None

    def at(self, log_lam: Array) -> FirstOrderHat:
        return first_order_hat(self.exact.at(log_lam).on(self.response), self.change, self.weights, self.dw)

    def respond(self, y: Array) -> Response:
        return self.exact.respond(y)

    def log_lam_range(self) -> tuple[Array, Array]:
        return self.exact.log_lam_range()

    def predictor(self) -> Predictor:
        return self.exact.predictor()


def _least_resolved(basis: Basis) -> Array:
    """The smallest 1 − h that the basis gives as accurately as a refit would be asked to."""
    return basis.rounding / refit_limit(basis.outside)


def may_be_dominated(basis: Basis, engine: Engine) -> Array:
    """A cheap test that `is_dominated` must pass too."""
    least = _least_resolved(basis)
    return (basis.outside.min() < least) & ((engine.low - engine.high).min() < namespace(least).log(least))


@numpy_or_jit()
def is_dominated(basis: Basis, engine: Engine, weights: Weights) -> Array:
    """Whether some row's 1 − h is too small for the basis, at the λ that begins to shrink the weakest direction."""
    complements = basis.outside + weights.values * engine.at(engine.low).removed_diagonal(basis.penalised)
    return complements.min(where=~basis.pinned, initial=1) < _least_resolved(basis)
