"""A regression does no more work than the λ asked for need. It passes through up to three forms:

Regression     the data alone, which serves one λ at a time directly
Provisional    a draft of the factorisation, which serves λ above some floor; large wide data only
Projected      factorised for every λ

`factorise` says how a factorisation is made. This module says when, and what float32 can be trusted with.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxloo._contract.predictor import Predictor
from jaxloo._contract.smoother import Smoother
from jaxloo._core.chunks import in_chunks_under_vmap
from jaxloo._core.compiled import numpy_or_jit, prepare
from jaxloo._core.control import repair_if, stop_gradient
from jaxloo._core.precision import cast
from jaxloo._core.small import handed_over, in_numpy_if_on_host
from jaxloo._core.tree import is_concrete, namespace, static
from jaxloo._core.types import Numbers
from jaxloo._inputs import Names
from jaxloo._inputs.float32 import check_not_flattened, narrowing_noise
from jaxloo._inputs.sentinels import plainly_holds_sentinel
from jaxloo._inputs.weights import Weights
from jaxloo._linalg.tolerances import FLOAT32_CONDITION_LIMIT
from jaxloo._models.dense.basis import Projection
from jaxloo._models.dense.direct import DirectHat, direct_centre
from jaxloo._models.dense.factorise import WORKING_COPIES, Factorisation, factorise, factorise_float32
from jaxloo._models.dense.floor import Floor, hiding
from jaxloo._models.dense.linear import Linear
from jaxloo._models.dense.penalties import Blocks, Penalties
from jaxloo._models.dense.predictors import LinearPredictor
from jaxloo._models.dense.projected import Projected, is_dominated, may_be_dominated

_WEAK_MARGIN = 150  # √λ must be this many times the rounding in X's weak directions, for 1e-3 in a score as measured


class Regression(Smoother):
    """Ridge stays in this form when it is built in float32 under a trace, as in each step of a training loop."""

    X: Array
    penalties: Penalties
    blocks: tuple[Blocks, ...]
    supports: tuple[Numbers, Numbers]
    intercept: bool = static()
    names: Names = static()

    def prepared(self, log_lams: Numbers | None = None, direct: bool = False) -> Smoother:
        # At λ = 0 the rank must be decided.
        if direct and (log_lams is None or not is_concrete(log_lams) or not np.isneginf(log_lams).any()):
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
        predictor = LinearPredictor(centre=centre, column_names=self.names, made_in_float64=False)
        return predictor.grouped(self.supports, self.penalty_count)


class Refinement(NamedTuple):
    needed_below: float  # a log λ
    make: Callable[[], Projected]


class Provisional(Projected):
    """It is refined when a lower λ is asked for, or when JAX takes it apart and so could ask for any."""

    refinement: Refinement | None = static()  # None once the fields are the refined ones

    def prepared(self, log_lams: Numbers | None = None, direct: bool = False) -> Smoother:
        if self.refinement is None or log_lams is None or not is_concrete(log_lams) or not log_lams.size:
            return self._refined
        return self._unrefined if np.min(log_lams) >= self.refinement.needed_below else self._refined

    @property
    def _unrefined(self) -> Projected:
        return Projected(**{field.name: getattr(self, field.name) for field in dataclasses.fields(Projected)})

    @functools.cached_property
    def _refined(self) -> Projected:
        if self.refinement is None:
            return self._unrefined
        better = self.refinement.make()
        # The other fields may have been replaced since the draft was made.
        response = self.response.replace(summary=better.response.summary)
        return self._unrefined.replace(
            basis=better.basis, engine=better.engine, response=response, refits_rows=better.refits_rows
        )

    def tree_flatten(self) -> tuple[tuple[Projected], None]:
        return (self._refined,), None

    @classmethod
    def tree_unflatten(cls, _: None, children: tuple[Projected]) -> Self:
        return cls(**vars(children[0]), refinement=None)

    def __getstate__(self) -> dict[str, object]:
        return {**self._refined.__getstate__(), "refinement": None}


def factorised(data: Regression) -> Projected:
    problem, intercept = in_numpy_if_on_host((data.X, data.weights, data.penalties)), data.intercept
    if not is_concrete(problem):
        return _projected(data, *prepare(_under_a_trace, *problem, intercept=intercept))
    if data.X.dtype == np.float32:
        floor = _narrowing_floor(data)
        return _projected(data, prepare(factorise_float32, *problem, intercept=intercept), floor)

    draft = prepare(factorise, *problem, intercept=intercept)
    if not draft.needs_refinement:
        return _projected(data, draft.factorisation)
    refinement = Refinement(float(draft.accurate_above), lambda: _projected(data, prepare(draft.refined)))
    if math.isfinite(refinement.needed_below) and is_concrete(data):
        return Provisional(**vars(_projected(data, draft.factorisation)), refinement=refinement)
    return refinement.make()


def _narrowing_floor(data: Regression) -> Floor | None:
    """For concrete float32 data. Raises for a flattened column that no useful λ would hide."""
    noise, fatal = map(np.asarray, prepare(_narrowing, *in_numpy_if_on_host((data.X, data.weights, data.penalties))))
    if not noise.any():
        return None
    check_not_flattened({"X": data.X}, data.weights, data.names, excused=~fatal & (data.penalty_shape is not None))
    return Floor(log_lam=prepare(hiding, noise, data.penalties), serves_zero=np.False_)


@numpy_or_jit()
def _narrowing(X: Array, weights: Weights, penalties: Penalties) -> tuple[Array, Array]:
    """For each column, the √λ that would hide what narrowing to float32 did to it, and whether no useful λ would."""
    noise, overwhelming = narrowing_noise(X, weights)
    unpenalised = False if penalties.free is None else (penalties.free != 0).any(axis=1)
    return noise, overwhelming | (unpenalised & (noise > 0))


def _under_a_trace(
    X: Array, weights: Weights, penalties: Penalties, intercept: bool
) -> tuple[Factorisation, Floor | None]:
    """A trace can neither raise an error nor widen float32, so what it cannot serve gives NaN."""
    X, weights = stop_gradient((X, weights))
    footprint = (1 + WORKING_COPIES) * X.size
    result = in_chunks_under_vmap(lambda: factorise(X, weights, penalties, intercept).refined(), footprint)
    if X.dtype == np.float64:
        # Whole rows of a sentinel leave the other rows below rounding, so that X seems to have lost rank.
        has_weak_directions = jnp.any(result.noise > 0)
        spoilt = repair_if(has_weak_directions, lambda: plainly_holds_sentinel(X, weights.counted), jnp.array(False))
        centre = result.centre.replace(offset=jnp.where(spoilt, jnp.nan, result.centre.offset))
        return result.replace(centre=centre), None
    narrowing, fatal = _narrowing(X, weights, penalties)
    # No penalty can hide rounding in an unpenalised direction.
    fatal = jnp.any(fatal) | (result.free_condition > FLOAT32_CONDITION_LIMIT)
    floor = hiding(jnp.hypot(narrowing, _WEAK_MARGIN * result.noise), penalties)
    clear = (result.condition <= FLOAT32_CONDITION_LIMIT) & jnp.all(narrowing == 0)
    return result, Floor(log_lam=jnp.where(fatal, jnp.nan, floor), serves_zero=clear & ~fatal)


def _projected(data: Regression, factors: Factorisation, floor: Floor | None = None) -> Projected:
    arguments = data.response.y, data.weights, factors, (data.valid, data.penalties.valid)
    # With many targets, XLA's fused passes over y are worth compiling.
    arguments = in_numpy_if_on_host(arguments) if data.response.y.shape[1] == 1 else arguments
    summary, valid, suspect = prepare(_respond, *arguments, intercept=data.intercept)
    # Refits are slow to compile, so a traced smoother does without, and gives NaN where it would need them.
    dominated = is_concrete(suspect) and suspect and prepare(is_dominated, factors.basis, factors.engine, data.weights)
    if data.X.dtype == np.float32 and factors.condition.dtype != np.float32:
        with np.errstate(over="ignore"):
            factors, summary = (prepare(cast, part, dtype=np.float32) for part in (factors, summary))
    return _smoother(data, *handed_over((factors, summary)), valid, floor, bool(dominated))


def _smoother(
    data: Regression,
    factors: Factorisation,
    summary: Projection,
    valid: Array,
    floor: Floor | None = None,
    refits_rows: bool = False,
) -> Projected:
    model = Linear(
        made_in_float64=data.X.dtype == np.float64,
        supports=data.supports,
        X=data.X,
        blocks=data.blocks,
        owners=data.penalties.owners.labels,
        overlap=data.penalties.overlap,
        centre=factors.centre,
        coefficients=factors.coefficients,
        names=data.names,
    )
    return Projected(
        **vars(data.data.with_summary(summary, valid)),
        penalty_shape=data.penalty_shape,
        penalty_names=data.penalty_names,
        basis=factors.basis,
        engine=factors.engine,
        model=model,
        floor=floor,
        refits_rows=refits_rows,
        intercept=data.intercept,
    )


class _Responded(NamedTuple):
    summary: Projection
    valid: Array
    may_be_dominated: Array


@numpy_or_jit("intercept")
def _respond(
    y: Array, weights: Weights, factors: Factorisation, checks: tuple[Array, Array], intercept: bool
) -> _Responded:
    basis, constant = factors.basis, cast(stop_gradient((y, weights)), factors.condition.dtype)
    valid = checks[0] & checks[1] & namespace(y).isfinite(basis.outside).all() & factors.centre.finite
    return _Responded(basis.project(*constant, intercept).summary, valid, may_be_dominated(basis, factors.engine))
