"""Penalised least squares on a design matrix."""

from typing import Any

import jax
import numpy as np

from jaxloo import _inputs as inputs
from jaxloo._contract.smoother import Response, Smoother
from jaxloo._core.precision import narrowed, prepare
from jaxloo._core.tree import is_concrete
from jaxloo._inputs.float32 import check_not_flattened
from jaxloo._inputs.weights import weigh
from jaxloo._models.dense.penalties import Blocks, Penalties, analyse, owners_of, read_penalties, supports_of
from jaxloo._models.dense.stages import Regression, factorised, observed


def ols(X: Any, y: Any, *, weights: Any = None, intercept: bool = True) -> Smoother:
    """Least squares. It has no penalty, so functions of it take no `log_lam`.

    A rank-deficient X gives the projection onto its span, and the coefficients of least norm.

    Args:
        X: (n, p), any array-like or a data frame.
        y: (n,) or (n, targets).
        weights: (n,), not negative. A zero deletes its row, where X and y may then be NaN.
        intercept: whether to add an unpenalised constant.
    """
    index = inputs.index_digest(X, y, weights)
    matrix, y, weights, incomplete = inputs.read_design(X, y, weights)
    penalties = Penalties(owners=owners_of(np.zeros(matrix.shape[1], np.int32), 1))
    return regression(matrix, y, weights, intercept, penalties, (), None, inputs.column_names(X)).with_rows(
        incomplete, index
    )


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
    penalty_shape: tuple[int, ...] | None,
    names: inputs.Names,
    dtype: Any = None,
) -> Smoother:
    """The smoother, from checked inputs."""
    intercept, dtype = inputs.check_flag("intercept", intercept), dtype or inputs.float_type(X, y, weights=weights)
    X, y = inputs.own(X, dtype), inputs.own(y, dtype)
    row_weights = weigh(weights, len(X), dtype)
    check_not_flattened({"y": y}, row_weights)
    data = Regression(
        weights=row_weights,
        response=Response(y=y),
        valid=penalties.valid,
        one_target=y.ndim == 1,
        penalty_shape=penalty_shape,
        X=X,
        penalties=penalties,
        blocks=blocks,
        supports=supports_of(blocks) if blocks else (penalties.owners.labels, np.arange(X.shape[1], dtype=np.int32)),
        intercept=intercept,
        names=names,
    )
    is_ridge = penalties.penalised is None and penalty_shape is not None
    is_step = not is_concrete((X, row_weights)) and narrowed(np.zeros((), dtype)).dtype == np.float32
    # Stacking the penalty under rows that are spread over devices would move them.
    if is_ridge and is_step and jax.typeof(X).sharding.mesh.empty:
        return prepare(observed, data)
    return factorised(data)
