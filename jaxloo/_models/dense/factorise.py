"""From a design matrix and its penalties to a basis and an engine.

Each stage is compiled alone. On concrete data a careful route is then compiled only if it is needed.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxloo._core.compiled import jit
from jaxloo._core.control import repair_if
from jaxloo._core.precision import cast, eps
from jaxloo._core.tree import Tree
from jaxloo._inputs import check_memory
from jaxloo._inputs.weights import Weights
from jaxloo._linalg.arithmetic import norms
from jaxloo._linalg.host import stage
from jaxloo._linalg.products import times
from jaxloo._linalg.svd import finished, svd_by_eigh
from jaxloo._models.dense import wide
from jaxloo._models.dense.basis import Basis, spanned_by, with_exact_outside
from jaxloo._models.dense.engine import Engine
from jaxloo._models.dense.orthonormal import Centre, Orthonormal, fast_qr, orthonormalise
from jaxloo._models.dense.penalties import Penalties
from jaxloo._models.dense.reduced import reduced
from jaxloo._models.dense.spectral import Spectral, spectral_from_svd
from jaxloo._models.dense.standard_form import Coefficients, StandardForm, standard_form


class Factorisation(Tree):
    basis: Basis
    engine: Engine
    coefficients: Coefficients
    centre: Centre
    condition: Array | np.ndarray  # 1 if the fast route was accurate
    free_condition: Array | np.ndarray  # the same for the unpenalised directions alone
    noise: Array | np.ndarray  # as in `Orthonormal`


def factorise(X: Array, weights: Weights, penalties: Penalties, intercept: bool, widen: bool = False) -> Factorisation:
    """With `widen`, for concrete data, whatever the fast route cannot do in X's type is done in float64."""
    found: Factorisation | None
    if is_wide_ridge(X, penalties):
        found, delicate, _ = rough_wide(X, weights, intercept)
        found = None if widen and delicate else refine_wide(found, delicate, X, weights, penalties, intercept)
    else:
        found = _by_qr(X, weights, penalties, intercept, fast_only=widen)
    if found is not None:
        return found
    check_memory("Factorising float32 X in float64", 3 * X.size, np.float64, "Use stream.", X)
    return factorise(*cast((X, weights, penalties.replace(data_eps=eps(X))), jnp.float64), intercept)


def is_wide_ridge(X: Array, penalties: Penalties) -> bool:
    return X.shape[1] >= X.shape[0] and penalties.owners.count == 1 and penalties.penalised is None


def rough_wide(X: Array, weights: Weights, intercept: bool) -> tuple[Factorisation, Array, Array]:
    """Also whether it needs `refine_wide` for some λ, and a log λ above which it does not."""
    centre, (basis, engine, delicate), least = wide.by_eigh(X, weights, intercept)
    found = Factorisation(
        basis=basis,
        engine=engine,
        coefficients=Coefficients(),
        centre=centre,
        condition=np.ones((), X.dtype),
        free_condition=np.ones((), X.dtype),
        noise=np.zeros(X.shape[1], X.dtype),
    )
    return found, delicate, least


def refine_wide(
    found: Factorisation, delicate: Array, X: Array, weights: Weights, penalties: Penalties, intercept: bool
) -> Factorisation:
    # Rotated rows show no rank below their own tolerance, so in float32 they could not tell where its floor is.
    if len(X) >= wide.LEAST_TURNED and X.dtype == np.float64:
        assert isinstance(found.engine, Spectral)
        rough = found.basis, found.engine, delicate
        basis, engine, delicate = repair_if(delicate, lambda: wide.by_turned_rows(rough, weights, intercept), rough)
        found = found.replace(basis=basis, engine=engine)
    return repair_if(delicate, lambda: _as_wide(_by_qr(X, weights, penalties, intercept)), found)


def _by_qr(
    X: Array, weights: Weights, penalties: Penalties, intercept: bool, fast_only: bool = False
) -> Factorisation | None:
    if fast_only and (X.shape[1] > X.shape[0] or fast_qr(X, weights.values, intercept).ill_conditioned):
        return None
    orthonormal = orthonormalise(X, weights.values, intercept, computed=penalties.penalised is not None)
    (centre, rows, qr), penalties = orthonormal, cast(penalties, X.dtype)
    form, svd, graded, free_condition = _small_problem(qr, penalties)
    if svd is not None:
        svd = repair_if(graded, lambda: finished(svd, form.active), svd)
    basis, engine, delicate = _assemble(rows, weights, penalties, qr, form, svd, intercept)
    if fast_only and delicate:
        return None
    return Factorisation(
        basis=with_exact_outside(basis, delicate, weights),
        engine=engine,
        coefficients=form.coefficients,
        centre=centre,
        condition=qr.condition,
        free_condition=free_condition,
        noise=qr.noise,
    )


@jit()
def _small_problem(qr: Orthonormal, penalties: Penalties) -> tuple[StandardForm, Any, Any, Array]:
    form = standard_form(qr, penalties)
    free = jnp.zeros_like(qr.R.T[:, :0]) if form.coefficients.free is None else form.coefficients.free
    free_condition = jnp.minimum(qr.condition, norms((norms(qr.R, 0)[:, None] * free).ravel(), 0))
    if penalties.owners.count > 1 and form.R.size:
        return form, None, None, free_condition
    svd, accurate = svd_by_eigh(form.R, form.active)
    return form, svd, ~accurate & jnp.all(jnp.isfinite(form.R)), free_condition


@stage("intercept")
def _assemble(
    rows: Array, weights: Weights, penalties: Penalties, qr: Orthonormal, form: StandardForm, svd: Any, intercept: bool
) -> tuple[Basis, Engine, Array]:
    engine, to_penalised, active = _engine(penalties, qr, form, svd)
    free, penalised = times(rows, qr.centre, form.to_free, to_penalised)
    basis, delicate = spanned_by(free, penalised, active, form.free_df, weights, intercept)
    return basis, engine, delicate


@jit()
def _engine(penalties: Penalties, qr: Orthonormal, form: StandardForm, svd: Any) -> tuple[Engine, Array, Array]:
    """The engine, the map from the centred rows to its basis, and which of those columns are active."""
    if svd is None:
        return _many_penalties(qr, form, penalties), form.to_penalised, form.active
    one, rotation = spectral_from_svd(form.R, form.active, svd)
    ends = {name: jnp.repeat(getattr(one, name), penalties.owners.count) for name in ("low", "high")}
    return one.replace(**ends), form.to_penalised @ rotation, one.active


def _many_penalties(qr: Orthonormal, form: StandardForm, penalties: Penalties) -> Engine:
    separate = penalties.overlap is None
    reach = norms(form.R if separate or penalties.inverse_roots is None else qr.R @ penalties.inverse_roots.T, 0)
    resistance = norms(qr.right_inverse if penalties.roots is None else penalties.roots @ qr.right_inverse, 1)
    dual = separate and form.R.shape[1] > form.R.shape[0]
    return reduced(form.R, form.active, penalties.owners, penalties.overlap, reach, resistance, qr.condition, dual)


def _as_wide(found: Factorisation | None) -> Factorisation:
    """Give the careful route's result the structure of the fast route's."""
    assert found is not None
    active = found.basis.active
    return found.replace(
        engine=found.engine.replace(mix=lax.convert_element_type(jnp.diag(active), found.condition.dtype))
    )
