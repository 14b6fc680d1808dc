"""From a design matrix and its penalties to a basis and an engine. This module chooses the route.

    data                              draft                           refinement, where the draft needs it
    p ≥ n and one ridge penalty       `wide.by_eigh`                  `wide.by_rotated_rows`, and if that fails, QR
    anything else                     QR, by `orthonormalise`         1 − h again, in rows of high leverage

Concrete float32 data is never refined: if the fastest route is not enough, it is factorised in float64.
Concrete data in the host's memory runs in NumPy. On a device each stage is compiled alone, so that a careful
route is compiled only if it is needed.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jax import Array

from jaxloo._core.compiled import numpy_or_jit
from jaxloo._core.control import repair_if
from jaxloo._core.precision import cast, eps
from jaxloo._core.tree import Tree, namespace
from jaxloo._core.types import Numbers
from jaxloo._inputs import check_memory
from jaxloo._inputs.weights import Weights
from jaxloo._linalg.arithmetic import mask_matrix, norms
from jaxloo._linalg.products import times
from jaxloo._linalg.svd import Svd, finished, svd_by_eigh
from jaxloo._models.dense import wide
from jaxloo._models.dense.basis import Basis, spanned_by, with_exact_outside
from jaxloo._models.dense.engine import Engine
from jaxloo._models.dense.orthonormal import Centre, Orthonormal, Qr, fast_qr, orthonormalise
from jaxloo._models.dense.penalties import Penalties
from jaxloo._models.dense.reduced import Reduced, reduced
from jaxloo._models.dense.spectral import Spectral, spectral_from_svd
from jaxloo._models.dense.standard_form import Coefficients, StandardForm, standard_form

WORKING_COPIES = 3  # of X that a factorisation holds at once, beside X itself


class Factorisation(Tree):
    basis: Basis
    engine: Engine
    coefficients: Coefficients
    centre: Centre
    condition: Numbers  # 1 if the fast route was accurate
    free_condition: Numbers  # the same for the unpenalised directions alone
    noise: Numbers  # as in `Orthonormal`


class Draft(NamedTuple):
    """A factorisation that is usually final."""

    factorisation: Factorisation
    needs_refinement: Array  # whether some λ needs more
    refined: Callable[[], Factorisation]  # one that serves every λ; it does no work unless that is needed
    accurate_above: Array | float = np.inf  # a log λ, given only where refinement is expensive enough to put off


def factorise(X: Array, weights: Weights, penalties: Penalties, intercept: bool) -> Draft:
    if _is_wide_ridge(X, penalties):
        return _by_wide_route(X, weights, penalties, intercept)
    return _by_qr(X, weights, penalties, intercept)


def factorise_float32(X: Array, weights: Weights, penalties: Penalties, intercept: bool) -> Factorisation:
    """For concrete data. The result is in float64 if the fastest route is not enough."""
    if _is_wide_ridge(X, penalties):
        if not (draft := _by_wide_route(X, weights, penalties, intercept)).needs_refinement:
            return draft.factorisation
        del draft  # it is as large as X
    elif X.shape[1] <= len(X) and not (fast := fast_qr(X, weights.values, intercept)).ill_conditioned:
        draft = _from_qr(Qr(fast.factors.centre, X, fast.factors), weights, penalties, intercept)
        if not draft.needs_refinement:
            return draft.factorisation
        del draft
    check_memory("Factorising float32 X in float64", WORKING_COPIES * X.size, np.float64, "Use stream.", X)
    return factorise(*cast((X, weights, penalties.replace(data_eps=eps(X))), np.float64), intercept).refined()


def _is_wide_ridge(X: Array, penalties: Penalties) -> bool:
    return X.shape[1] >= X.shape[0] and penalties.owners.count == 1 and penalties.penalised is None


def _by_wide_route(X: Array, weights: Weights, penalties: Penalties, intercept: bool) -> Draft:
    first, centre, accurate_above = wide.by_eigh(X, weights, intercept)

    def as_factorisation(step: wide.Wide) -> Factorisation:
        one, noise = np.ones((), X.dtype), np.zeros(X.shape[1], X.dtype)
        return Factorisation(
            basis=step.basis,
            engine=step.engine,
            coefficients=Coefficients(),
            centre=centre,
            condition=one,
            free_condition=one,
            noise=noise,
        )

    def by_qr() -> Factorisation:
        careful = _by_qr(X, weights, penalties, intercept).refined()
        # Under a trace, every route's result must have one structure.
        return careful.replace(engine=careful.engine.replace(mix=mask_matrix(careful.basis.active, X)))

    def refined() -> Factorisation:
        best = first
        # Rotated rows show no rank below their own tolerance, so in float32 they could not tell where its floor is.
        if len(X) >= wide.LEAST_ROTATED and X.dtype == np.float64:
            best = repair_if(first.needs_refinement, lambda: wide.by_rotated_rows(first, weights, intercept), first)
        return repair_if(best.needs_refinement, by_qr, as_factorisation(best))

    draft = Draft(as_factorisation(first), first.needs_refinement, refined)
    return draft._replace(accurate_above=accurate_above) if len(X) >= wide.LARGE else draft


def _by_qr(X: Array, weights: Weights, penalties: Penalties, intercept: bool) -> Draft:
    qr = orthonormalise(X, weights.values, intercept, computed=penalties.penalised is not None)
    return _from_qr(qr, weights, penalties, intercept)


def _from_qr(qr: Qr, weights: Weights, penalties: Penalties, intercept: bool) -> Draft:
    penalties = cast(penalties, qr.rows.dtype)
    form, free_condition, first_svd = _small_problem(qr.factors, penalties)
    svd = None if first_svd is None else _accurate(*first_svd, form.active)
    (basis, high_leverage), engine = _assemble(qr.rows, weights, penalties, qr.factors, form, svd, intercept)
    result = Factorisation(
        basis=basis,
        engine=engine,
        coefficients=form.coefficients,
        centre=qr.centre,
        condition=qr.factors.condition,
        free_condition=free_condition,
        noise=qr.factors.noise,
    )
    return Draft(result, high_leverage, lambda: result.replace(basis=with_exact_outside(basis, high_leverage, weights)))


class _SmallProblem(NamedTuple):
    """All that can be done without the rows."""

    form: StandardForm
    free_condition: Array
    first_svd: tuple[Svd, Array] | None = None  # of `form.R`, and whether it is unfinished; for one penalty only


@numpy_or_jit()
def _small_problem(qr: Orthonormal, penalties: Penalties) -> _SmallProblem:
    xp, form = namespace(qr.R), standard_form(qr, penalties)
    free_condition = xp.zeros((), qr.R.dtype)
    if form.coefficients.free is not None:
        free_condition = xp.minimum(qr.condition, norms((norms(qr.R, 0)[:, None] * form.coefficients.free).ravel(), 0))
    if penalties.owners.count > 1 and form.R.size:
        return _SmallProblem(form, free_condition)
    svd, accurate = svd_by_eigh(form.R, form.active)
    return _SmallProblem(form, free_condition, (svd, ~accurate & xp.isfinite(form.R).all()))


def _accurate(svd: Svd, unfinished: Array, active: Array) -> Svd:
    return repair_if(unfinished, lambda: finished(svd, active), svd)


@numpy_or_jit("intercept")
def _assemble(
    rows: Array,
    weights: Weights,
    penalties: Penalties,
    qr: Orthonormal,
    form: StandardForm,
    svd: Svd | None,
    intercept: bool,
) -> tuple[tuple[Basis, Array], Engine]:
    """The result of `spanned_by`, and the engine."""
    engine, to_penalised = _engine(penalties, qr, form, svd)
    free, penalised = times(rows, qr.centre, form.to_free, to_penalised)
    return spanned_by(free, penalised, engine.active, form.free_df, weights, intercept), engine


def _engine(
    penalties: Penalties, qr: Orthonormal, form: StandardForm, svd: Svd | None
) -> tuple[Spectral | Reduced, Array]:
    """The engine, and the map from the centred rows to its basis."""
    if svd is None:
        return _many_penalties(qr, form, penalties), form.to_penalised
    engine, rotation = spectral_from_svd(form.R, form.active, svd)
    if (count := penalties.owners.count) > 1:  # several penalties, with nothing to penalise
        engine = engine.replace(low=engine.low.repeat(count), high=engine.high.repeat(count))
    return engine, form.to_penalised @ rotation


def _many_penalties(qr: Orthonormal, form: StandardForm, penalties: Penalties) -> Reduced:
    separate = penalties.overlap is None
    sizes = norms(form.R if separate or penalties.inverse_roots is None else qr.R @ penalties.inverse_roots.T, 0)
    inverse_sizes = norms(qr.right_inverse if penalties.roots is None else penalties.roots @ qr.right_inverse, 1)
    dual = separate and form.R.shape[1] > form.R.shape[0]
    return reduced(form.R, form.active, penalties.owners, penalties.overlap, sizes, inverse_sizes, qr.condition, dual)
