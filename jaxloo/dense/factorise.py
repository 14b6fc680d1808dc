"""From a design matrix and its penalties to a basis and an engine.

Each stage is compiled alone. On concrete data a careful route is then compiled only if it is needed.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from ..host import stage
from ..linalg import graded_svd, norms, repair_if, svd_by_eigh, tolerance
from ..precision import cast, eps, jit
from ..rows import outer, times
from ..smoother import Weights
from ..tree import Tree
from .basis import Basis, exact_outside, spanned_by
from .dual import decompose
from .engine import Engine
from .orthonormal import Centre, Orthonormal, centre_of, orthonormalise
from .penalties import Penalties
from .reduced import reduced
from .spectral import spectral, spectral_from_svd
from .standard_form import Coefficients, StandardForm, standard_form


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
        found, delicate = _wide_ridge(X, weights, intercept)
        return repair_if(delicate, in_float64 if widen else lambda: _as_wide(general()), found)
    return general()


def _from_qr(
    centre: Centre, rows: Array, qr: Orthonormal, weights: Weights, penalties: Penalties, intercept: bool
) -> Factorisation:
    form, svd, graded = _small_problem(qr, penalties)
    if svd is not None:
        svd = repair_if(graded, lambda: graded_svd(form.R), svd)
    basis, engine, delicate = _assemble(rows, weights, penalties, qr, form, svd, intercept)
    outside, pinned = repair_if(delicate, lambda: exact_outside(basis, weights.values), (basis.outside, basis.pinned))
    basis = basis.replace(outside=outside, pinned=pinned)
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


@stage("intercept")
def _wide_ridge(X: Array, weights: Weights, intercept: bool) -> tuple[Factorisation, Array]:
    """The fast route through XXᵀ, and whether the data needs the careful one."""
    centre = centre_of(X, weights.values, intercept)
    centred, kernel = outer(X, centre)
    found, delicate = _from_outer(decompose(kernel, weights, intercept), centre, weights, intercept)
    return found.replace(engine=found.engine.replace(right=centred)), delicate


@jit("intercept")
def _from_outer(
    spectrum: tuple[Array, Array, Array], centre: Centre, weights: Weights, intercept: bool
) -> tuple[Factorisation, Array]:
    s2, penalised, alive = spectrum
    accurate = jnp.all(~alive | (eps(s2) * s2[-1] < tolerance(s2) * s2))
    basis, _ = spanned_by(penalised[:, :0], penalised, alive, jnp.zeros((), int), weights, intercept)
    mix = weights.values[:, None] * penalised / jnp.where(alive, s2, 1)
    engine = spectral(jnp.log(s2), alive, penalised[:, :0], mix).replace(defect=jnp.zeros_like(mix))
    found = Factorisation(
        basis=basis, engine=engine, coefficients=Coefficients(), centre=centre, condition=jnp.ones((), s2.dtype)
    )
    return found, ~accurate & jnp.all(jnp.isfinite(centre.offset))


def _as_wide(found: Factorisation) -> Factorisation:
    """Give the careful route's result the structure of the fast route's."""
    alive = found.basis.alive
    return found.replace(
        engine=found.engine.replace(mix=lax.convert_element_type(jnp.diag(alive), found.condition.dtype))
    )
