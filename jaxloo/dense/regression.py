"""Penalised least squares on a design matrix."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .. import inputs
from ..chunks import in_chunks_under_vmap
from ..float32 import check_not_flattened, not_flattened
from ..precision import USE_FLOAT64, cast, jit, prepare
from ..smoother import Response, Smoother, Weights, observe, weigh
from ..tree import is_concrete
from .factorise import Factorisation, factorise
from .linear import Linear
from .penalties import Blocks, Penalties, analyse, owners_of, read_penalties, supports_of
from .projected import Projected
from .reduced import FLOAT32_CONDITION_LIMIT


def ols(X: Any, y: Any, *, weights: Any = None, intercept: bool = True) -> Smoother:
    """Least squares. It has no penalty, so functions of it take no `log_lam`.

    A rank-deficient X gives the projection onto its span, and the coefficients of least norm.

    Args:
        X: (n, p), any array-like or a data frame.
        y: (n,) or (n, targets).
        weights: (n,), not negative. A zero deletes its row, where X and y may then be NaN.
        intercept: whether to add an unpenalised constant.
    """
    return ridge(X, y, weights=weights, intercept=intercept).replace(penalty_shape=None)


def ridge(X: Any, y: Any, *, groups: Any = None, weights: Any = None, intercept: bool = True) -> Smoother:
    """Ridge regression, tall or wide: minimises Σwᵢ(yᵢ − fᵢ)² + λ‖β‖².

    Args:
        X, y, weights, intercept: as for `ols`.
        groups: a label for each column. Each label gets its own λ, in sorted order of the labels.
    """
    index = inputs.index_digest(X, y, weights)
    matrix, y, weights, incomplete = inputs.read_design(X, y, weights)
    if groups is None:
        labels, shape, group_names = np.zeros(matrix.shape[1], np.int32), (), None
    else:
        levels, labels = inputs.read_labels("groups", groups, matrix.shape[1])
        shape, group_names = levels.shape, tuple(map(str, levels.tolist()))
    penalties = Penalties(owners=owners_of(labels, (shape or (1,))[0]))
    smoother = regression(matrix, y, weights, intercept, penalties, (), shape, inputs.column_names(X))
    return smoother.replace(penalty_names=group_names).with_rows(incomplete, index)


def penalized(X: Any, y: Any, penalties: Any, *, weights: Any = None, intercept: bool = True) -> Smoother:
    """Regression with quadratic penalties: minimises Σwᵢ(yᵢ − fᵢ)² + Σλₖ·βᵀSₖβ.

    Args:
        X, y, weights, intercept: as for `ols`.
        penalties: one symmetric, positive semi-definite (p, p) matrix, or k of them, which may overlap,
            or a list of `Penalty`.
    """
    index = inputs.index_digest(X, y, weights)
    matrix, y, weights, incomplete = inputs.read_design(X, y, weights)
    names = inputs.column_names(X)
    inputs.check_memory("penalized", 3 * matrix.shape[1] ** 2, np.float64, "Use ridge with groups, or matrix_free.")
    blocks, shape = read_penalties(penalties, matrix.shape[1], names)
    smoother = regression(matrix, y, weights, intercept, analyse(blocks, matrix.shape[1]), blocks, shape, names)
    return smoother.with_rows(incomplete, index)


def regression(
    X: Any,
    y: Any,
    weights: Any,
    intercept: bool,
    penalties: Penalties,
    blocks: tuple[Blocks, ...],
    penalty_shape: tuple[int, ...],
    names: inputs.Names,
    dtype: Any = None,
) -> Projected:
    """The smoother, from checked inputs."""
    intercept, dtype = inputs.check_flag("intercept", intercept), dtype or inputs.float_type(X, y, weights=weights)
    X, y, weights = (inputs.own(array, dtype) for array in (X, y, weights))
    row_weights = prepare(weigh, weights, rows=len(X), dtype=dtype)
    check_not_flattened({"X": X, "y": y}, row_weights, names)
    found = prepare(_factorise, X, row_weights, penalties, intercept=intercept)
    response, valid = prepare(_respond, y, row_weights, found, penalties.valid, intercept=intercept)
    response = response.replace(y=y) if response.y is None else response
    if dtype == np.float32 and found.condition.dtype != dtype:
        found, response = (prepare(cast, part, dtype=dtype) for part in (found, response))
    model = Linear(
        made_in_float64=X.dtype == np.float64,
        supports=supports_of(blocks) if blocks else (penalties.owners.labels, np.arange(X.shape[1], dtype=np.int32)),
        X=X,
        blocks=blocks,
        centre=found.centre,
        coefficients=found.coefficients,
        names=names,
    )
    return Projected(
        weights=row_weights,
        response=response,
        valid=valid,
        one_target=y.ndim == 1,
        penalty_shape=penalty_shape,
        basis=found.basis,
        engine=found.engine,
        model=model,
        intercept=intercept,
    )


def _factorise(X: Array, weights: Weights, penalties: Penalties, intercept: bool) -> Factorisation:
    if not is_concrete((X, weights, penalties)):
        X, weights = lax.stop_gradient((X, weights))
        found = in_chunks_under_vmap(lambda: factorise(X, weights, penalties, intercept), 4 * X.size)
        sound = X.dtype == np.float64 or (found.condition <= FLOAT32_CONDITION_LIMIT) & not_flattened((X,), weights)
        return found.replace(condition=jnp.where(sound, found.condition, jnp.nan))
    found = factorise(X, weights, penalties, intercept, widen=X.dtype == np.float32)
    if X.dtype == np.float32 and penalties.owners.count > 1 and found.condition > FLOAT32_CONDITION_LIMIT:
        raise ValueError(
            f"X is too collinear for several penalties in float32: its condition number, with columns scaled, is "
            f"{float(found.condition):.0e}, and the limit is {FLOAT32_CONDITION_LIMIT:.0e}. {USE_FLOAT64}"
        )
    return found


@jit("intercept")
def _respond(y: Array, weights: Weights, found: Factorisation, valid: Array, intercept: bool) -> tuple[Response, Array]:
    response, observed = observe(y, weights)
    constant = cast(lax.stop_gradient((response.y, weights)), found.condition.dtype)
    summary = found.basis.project(*constant, intercept).summary
    valid = valid & observed & jnp.all(jnp.isfinite(found.basis.outside)) & jnp.all(jnp.isfinite(found.centre.offset))
    valid &= ~jnp.isnan(found.condition)
    if y.dtype == jnp.float32:
        valid &= not_flattened((response.y,), weights)
    # Returning y unchanged would copy it, and with many targets it is the largest array of all.
    return response.replace(summary=summary, y=None if y.ndim == 2 and not weights.given else response.y), valid
