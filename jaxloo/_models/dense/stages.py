"""A regression does no more work than the λ asked for need. It passes through up to three forms:

Regression     the data alone, which serves one λ at a time directly
Provisional    large wide data, decomposed only well enough for λ above some floor
Projected      decomposed for every λ
"""

import dataclasses
import functools
import math
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxloo._contract.predictor import Predictor
from jaxloo._contract.smoother import Smoother
from jaxloo._core.chunks import in_chunks_under_vmap
from jaxloo._core.compiled import jit, prepare
from jaxloo._core.control import repair_if
from jaxloo._core.precision import cast
from jaxloo._core.tree import is_concrete, static
from jaxloo._inputs import Names
from jaxloo._inputs.float32 import check_not_flattened, narrowing_noise
from jaxloo._inputs.sentinels import plainly_holds_sentinel
from jaxloo._inputs.weights import Weights
from jaxloo._linalg.tolerances import FLOAT32_CONDITION_LIMIT
from jaxloo._models.dense import wide
from jaxloo._models.dense.basis import Projection
from jaxloo._models.dense.direct import DirectHat, direct_centre
from jaxloo._models.dense.factorise import Factorisation, factorise, is_wide_ridge, refine_wide, rough_wide
from jaxloo._models.dense.floor import Floor, hiding
from jaxloo._models.dense.linear import Linear, LinearPredictor
from jaxloo._models.dense.penalties import Blocks, Penalties
from jaxloo._models.dense.projected import Projected, is_dominated, may_be_dominated

_WEAK_MARGIN = 150  # √λ must be this many times the rounding in X's weak directions, for 1e-3 in a score as measured


class Regression(Smoother):
    """Ridge stays in this form when it is built in float32 under a trace, as in each step of a training loop."""

    X: Array
    penalties: Penalties
    blocks: tuple[Blocks, ...]
    supports: tuple[Any, Any]
    intercept: bool = static()
    names: Names = static()

    def prepared(self, log_lams: Any = None, direct: bool = False) -> Smoother:
        # At λ = 0 the rank must be decided.
        if direct and not (is_concrete(log_lams) and np.isneginf(log_lams).any()):
            return self
        return factorised(self).prepared(log_lams)

    def at(self, log_lam: Array) -> DirectHat:
        return DirectHat(
            weights=self.weights,
            response=self.response,
            X=self.X,
            log_lam=log_lam[self.penalties.owners.labels] if len(log_lam) > 1 else jnp.repeat(log_lam, self.X.shape[1]),
            noise=narrowing_noise(self.X, self.weights)[0],
            intercept=self.intercept,
        )

    def log_lam_range(self) -> tuple[Array, Array]:
        return self.prepared().log_lam_range()

    def predictor(self) -> Predictor:
        centre = direct_centre(self.X, self.weights, self.intercept)
        return LinearPredictor(centre=centre, column_names=self.names, made_in_float64=False)


class Provisional(Projected):
    """It is refined when a lower λ is asked for, or when JAX takes it apart and so could ask for any."""

    refinement: Any = static()  # log λ below which it is needed, and a function that makes it; or None

    def prepared(self, log_lams: Any = None, direct: bool = False) -> Smoother:
        known = self.refinement and log_lams is not None and is_concrete(log_lams) and log_lams.size
        return self._rough if known and np.min(log_lams) >= self.refinement[0] else self._refined

    @property
    def _rough(self) -> Projected:
        return Projected(**{field.name: getattr(self, field.name) for field in dataclasses.fields(Projected)})

    @functools.cached_property
    def _refined(self) -> Projected:
        return self.refinement[1](self._rough) if self.refinement else self._rough

    def tree_flatten(self) -> tuple[tuple[Projected], None]:
        return (self._refined,), None

    @classmethod
    def tree_unflatten(cls, _: None, children: tuple[Projected]) -> Self:
        return cls(**vars(children[0]), refinement=None)

    def __getstate__(self) -> dict[str, Any]:
        return {**self._refined.__getstate__(), "refinement": None}


def factorised(data: Regression) -> Projected:
    X, weights, penalties, intercept = data.X, data.weights, data.penalties, data.intercept
    if not is_concrete((X, weights, penalties)):
        return _projected(data, *prepare(_under_a_trace, X, weights, penalties, intercept=intercept))
    if X.dtype == np.float32:
        floor = _narrowing_floor(data)
        return _projected(data, prepare(factorise, X, weights, penalties, intercept=intercept, widen=True), floor)
    if not (is_wide_ridge(X, penalties) and len(X) >= wide.LARGE and is_concrete(data)):
        return _projected(data, prepare(factorise, X, weights, penalties, intercept=intercept))

    found, delicate, least = prepare(rough_wide, X, weights, intercept=intercept)
    rough = _projected(data, found)
    if not delicate:
        return rough

    def refine(rough: Projected) -> Projected:
        better = _projected(data, prepare(refine_wide, found, delicate, X, weights, penalties, intercept=intercept))
        response = rough.response.replace(summary=better.response.summary)
        return rough.replace(
            basis=better.basis, engine=better.engine, response=response, refits_rows=better.refits_rows
        )

    return Provisional(**vars(rough), refinement=(float(least), refine)) if math.isfinite(least) else refine(rough)


def _narrowing_floor(data: Regression) -> Floor | None:
    """For concrete float32 data. Raises for a flattened column that no useful λ would hide."""
    noise, fatal = map(np.asarray, prepare(_narrowing, data.X, data.weights, data.penalties))
    if not noise.any():
        return None
    check_not_flattened({"X": data.X}, data.weights, data.names, excused=~fatal & (data.penalty_shape is not None))
    return Floor(log_lam=prepare(hiding, noise, data.penalties).astype(np.float32), serves_zero=np.False_)


@jit()
def _narrowing(X: Array, weights: Weights, penalties: Penalties) -> tuple[Array, Array]:
    noise, overwhelming = narrowing_noise(X, weights)
    unpenalised = False if penalties.free is None else jnp.any(penalties.free != 0, axis=1)
    return noise, overwhelming | (unpenalised & (noise > 0))


def _under_a_trace(
    X: Array, weights: Weights, penalties: Penalties, intercept: bool
) -> tuple[Factorisation, Floor | None]:
    X, weights = lax.stop_gradient((X, weights))
    found = in_chunks_under_vmap(lambda: factorise(X, weights, penalties, intercept), 4 * X.size)
    if X.dtype == np.float64:
        # Whole rows of a sentinel leave the other rows below rounding, so that X seems to have lost rank.
        spoilt = repair_if(
            jnp.any(found.noise > 0), lambda: plainly_holds_sentinel(X, weights.counted), jnp.array(False)
        )
        return found.replace(centre=found.centre.replace(offset=jnp.where(spoilt, jnp.nan, found.centre.offset))), None
    narrowing, fatal = _narrowing(X, weights, penalties)
    # No penalty can hide rounding in an unpenalised direction.
    fatal = jnp.any(fatal) | (found.free_condition > FLOAT32_CONDITION_LIMIT)
    floor = hiding(jnp.hypot(narrowing, _WEAK_MARGIN * found.noise), penalties)
    clear = (found.condition <= FLOAT32_CONDITION_LIMIT) & jnp.all(narrowing == 0)
    return found, Floor(log_lam=jnp.where(fatal, jnp.nan, floor), serves_zero=clear & ~fatal)


def _projected(data: Regression, found: Factorisation, floor: Floor | None = None) -> Projected:
    y, penalties = data.response.y, data.penalties
    checks = data.valid, penalties.valid
    summary, valid, suspect = prepare(_respond, y, data.weights, found, checks, intercept=data.intercept)
    # Refits are slow to compile, so a traced smoother does without, and gives NaN where it would need them.
    dominated = is_concrete(suspect) and suspect and prepare(is_dominated, found.basis, found.engine, data.weights)
    if data.X.dtype == np.float32 and found.condition.dtype != np.float32:
        found, summary = (prepare(cast, part, dtype=np.float32) for part in (found, summary))
    model = Linear(
        made_in_float64=data.X.dtype == np.float64,
        supports=data.supports,
        X=data.X,
        blocks=data.blocks,
        owners=penalties.owners.labels,
        overlap=penalties.overlap,
        centre=found.centre,
        coefficients=found.coefficients,
        names=data.names,
    )
    return Projected(
        **vars(data.data.with_summary(summary, valid)),
        penalty_shape=data.penalty_shape,
        penalty_names=data.penalty_names,
        basis=found.basis,
        engine=found.engine,
        model=model,
        floor=floor,
        refits_rows=bool(dominated),
        intercept=data.intercept,
    )


@jit("intercept")
def _respond(
    y: Array, weights: Weights, found: Factorisation, checks: tuple[Array, Array], intercept: bool
) -> tuple[Projection, Array, Array]:
    constant = cast(lax.stop_gradient((y, weights)), found.condition.dtype)
    summary = found.basis.project(*constant, intercept).summary
    valid = (
        checks[0] & checks[1] & jnp.all(jnp.isfinite(found.basis.outside)) & jnp.all(jnp.isfinite(found.centre.offset))
    )
    return summary, valid, may_be_dominated(found.basis, found.engine)
