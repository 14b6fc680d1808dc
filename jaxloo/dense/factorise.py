"""From a design matrix and its penalties to a basis and an engine.

Each stage is compiled alone. On concrete data a careful route is then compiled only if it is needed.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from ..host import stage
from ..linalg import norms, repair_if
from ..precision import cast, jit
from ..rows import times
from ..smoother import Weights
from ..svd import LEAST_REFINED, graded_svd, refined, svd_by_eigh
from ..tree import Tree
from .basis import Basis, spanned_by, with_exact_outside
from .engine import Engine
from .orthonormal import Centre, Orthonormal, orthonormalise
from .penalties import Penalties
from .reduced import reduced
from .spectral import spectral_from_svd
from .standard_form import Coefficients, StandardForm, standard_form
from .wide import wide_ridge


class Factorisation(Tree):
    basis: Basis
    engine: Engine
    coefficients: Coefficients
    centre: Centre
    condition: Array  # 1 if the fast route was accurate


def factorise(X: Array, weights: Weights, penalties: Penalties, intercept: bool, widen: bool = False) -> Factorisation:
    """With `widen`, for concrete data, whatever the fast route cannot do in X's type is done in float64."""

    def in_float64() -> Factorisation:
        return factorise(*cast((X, weights, penalties), jnp.float64), intercept)

    def general() -> Factorisation:
        found = orthonormalise(X, weights.values, intercept, fast_only=widen)
        return in_float64() if found is None else _from_qr(*found, weights, cast(penalties, X.dtype), intercept)

    if X.shape[1] >= X.shape[0] and penalties.owners.count == 1 and penalties.penalised is None:
        centre, basis, engine, delicate = wide_ridge(X, weights, intercept, fast_only=widen)
        found = Factorisation(
            basis=basis, engine=engine, coefficients=Coefficients(), centre=centre, condition=jnp.ones((), X.dtype)
        )
        return repair_if(delicate, in_float64 if widen else lambda: _as_wide(general()), found)
    return general()


def _from_qr(
    centre: Centre, rows: Array, qr: Orthonormal, weights: Weights, penalties: Penalties, intercept: bool
) -> Factorisation:
    form, svd, graded = _small_problem(qr, penalties)
    if svd is not None:
        if min(form.R.shape) >= LEAST_REFINED:
            svd, accurate = repair_if(graded, lambda: refined(svd, form.alive), (svd, ~graded))
            graded = ~accurate
        svd = repair_if(graded, lambda: graded_svd(form.R), svd)
    basis, engine, delicate = _assemble(rows, weights, penalties, qr, form, svd, intercept)
    basis = with_exact_outside(basis, delicate, weights)
    return Factorisation(
        basis=basis, engine=engine, coefficients=form.coefficients, centre=centre, condition=qr.condition
    )


@jit()
def _small_problem(qr: Orthonormal, penalties: Penalties) -> tuple[StandardForm, Any, Any]:
    form = standard_form(qr, penalties)
    if penalties.owners.count > 1 and form.R.size:
        return form, None, None
    svd, accurate = svd_by_eigh(form.R, form.alive)
    return form, svd, ~accurate & jnp.all(jnp.isfinite(form.R))


@stage("intercept")
def _assemble(
    rows: Array, weights: Weights, penalties: Penalties, qr: Orthonormal, form: StandardForm, svd: Any, intercept: bool
) -> tuple[Basis, Engine, Array]:
    engine, to_penalised, alive = _engine(penalties, qr, form, svd)
    free, penalised = times(rows, qr.centre, form.to_free, to_penalised)
    basis, delicate = spanned_by(free, penalised, alive, form.free_df, weights, intercept)
    return basis, engine, delicate


@jit()
def _engine(penalties: Penalties, qr: Orthonormal, form: StandardForm, svd: Any) -> tuple[Engine, Array, Array]:
    """The engine, the map from the centred rows to its basis, and which of those columns are alive."""
    if svd is None:
        return _many_penalties(qr, form, penalties), form.to_penalised, form.alive
    one, rotation = spectral_from_svd(form.R, form.alive, svd)
    ends = {name: jnp.repeat(getattr(one, name), penalties.owners.count) for name in ("low", "high")}
    return one.replace(**ends), form.to_penalised @ rotation, one.alive


def _many_penalties(qr: Orthonormal, form: StandardForm, penalties: Penalties) -> Engine:
    separate = penalties.overlap is None
    reach = norms(form.R if separate or penalties.inverse_roots is None else qr.R @ penalties.inverse_roots.T, 0)
    resistance = norms(qr.right_inverse if penalties.roots is None else penalties.roots @ qr.right_inverse, 1)
    dual = separate and form.R.shape[1] > form.R.shape[0]
    return reduced(form.R, form.alive, penalties.owners, penalties.overlap, reach, resistance, qr.condition, dual)


def _as_wide(found: Factorisation) -> Factorisation:
    """Give the careful route's result the structure of the fast route's."""
    alive = found.basis.alive
    return found.replace(
        engine=found.engine.replace(mix=lax.convert_element_type(jnp.diag(alive), found.condition.dtype))
    )
