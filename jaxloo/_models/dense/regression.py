"""Penalised least squares on a design matrix."""

import jax
import numpy as np

from jaxloo import _inputs as inputs
from jaxloo._contract.data import Data, observe
from jaxloo._contract.smoother import Smoother
from jaxloo._core.precision import narrowed
from jaxloo._core.tree import is_concrete
from jaxloo._core.types import ArrayLike, Numbers
from jaxloo._models.dense.penalties import Blocks, Penalties, analyse, owners_of, read_penalties, supports_of
from jaxloo._models.dense.stages import Regression, factorised

_PENALTY_COPIES = 3  # p×p matrices: a penalty, its root and the inverse of that


def ols(X: ArrayLike, y: ArrayLike, *, weights: ArrayLike = None, intercept: bool = True) -> Smoother:
    """Least squares: minimises Σwᵢ(yᵢ − fᵢ)², where fᵢ = b + xᵢᵀβ.

    It has no penalty, so functions of it take no `log_lam`.
    A rank-deficient X gives the projection onto its span, and the coefficients of least norm.

    Args:
        X: (n, p), any array-like or a data frame.
        y: (n,) or (n, targets).
        weights: (n,), not negative. A zero deletes its row, where X and y may then be NaN.
        intercept: whether to add an unpenalised constant, b.

    Returns:
        A smoother, for `loo`, `gcv`, `fit` and the other functions of one.

    Example:
        >>> import jaxloo as jl
        >>> round(float(jl.loo(jl.ols([[-1.0], [0.0], [1.0]], [1.0, 0.0, 1.0]))), 3)
        3.0
    """
    matrix, given, incomplete = inputs.read_design(X, y, weights)
    penalties = Penalties(owners=owners_of(np.zeros(matrix.shape[1], np.int32), 1))
    data = observe(given, matrix, incomplete=incomplete)
    return regression(matrix, data, intercept, penalties, (), None, inputs.column_names(X))


def ridge(
    X: ArrayLike, y: ArrayLike, *, groups: ArrayLike = None, weights: ArrayLike = None, intercept: bool = True
) -> Smoother:
    """Ridge regression, tall or wide: minimises Σwᵢ(yᵢ − fᵢ)² + λ‖β‖².

    Args:
        X, y, weights, intercept: as for `ols`.
        groups: a label for each column. Each label gets its own λ, in sorted order of the labels.

    Returns:
        A smoother whose `log_lam` is a scalar, or with groups has shape (k,).

    Example:
        >>> import jaxloo as jl
        >>> smoother = jl.ridge([[-1.0], [0.0], [1.0]], [0.0, 1.0, 3.0])
        >>> round(float(jl.df(smoother, 0.0)), 3)  # 1 + 2/(2 + λ)
        1.667

    References:
        Rifkin and Lippert, "Notes on Regularized Least Squares", MIT-CSAIL-TR-2007-025, for LOO at every λ from
        one decomposition.
    """
    matrix, given, incomplete = inputs.read_design(X, y, weights)
    if groups is None:
        labels, shape, group_names = np.zeros(matrix.shape[1], np.int32), (), None
    else:
        levels, labels = inputs.read_labels("groups", groups, matrix.shape[1])
        shape, group_names = levels.shape, tuple(map(str, levels.tolist()))
    penalties = Penalties(owners=owners_of(labels, (shape or (1,))[0]))
    data = observe(given, matrix, incomplete=incomplete)
    return regression(matrix, data, intercept, penalties, (), shape, inputs.column_names(X), group_names)


def penalized(
    X: ArrayLike, y: ArrayLike, penalties: ArrayLike, *, weights: ArrayLike = None, intercept: bool = True
) -> Smoother:
    """Regression with quadratic penalties: minimises Σwᵢ(yᵢ − fᵢ)² + Σλₖ·βᵀSₖβ.

    Args:
        X, y, weights, intercept: as for `ols`.
        penalties: one symmetric, positive semi-definite (p, p) matrix, or k of them, which may overlap,
            or a list of `Penalty`.

    Returns:
        A smoother whose `log_lam` is a scalar for one matrix, and has shape (k,) for k of them.

    Example:
        >>> import jaxloo as jl
        >>> X, y = [[-1.0, 1.0], [0.0, -2.0], [1.0, 1.0], [0.0, 0.0]], [0.0, 1.0, 3.0, 1.0]
        >>> second_only = [[0.0, 0.0], [0.0, 1.0]]
        >>> round(float(jl.df(jl.penalized(X, y, second_only), 0.0)), 3)  # 2 + 6/(6 + λ)
        2.857
    """
    matrix, given, incomplete = inputs.read_design(X, y, weights)
    names = inputs.column_names(X)
    inputs.check_memory(
        "penalized", _PENALTY_COPIES * matrix.shape[1] ** 2, np.float64, "Use ridge with groups, or matrix_free."
    )
    blocks, shape = read_penalties(penalties, matrix.shape[1], names)
    data = observe(given, matrix, incomplete=incomplete, others=blocks)
    return regression(matrix, data, intercept, analyse(blocks, matrix.shape[1]), blocks, shape, names)


def regression(
    X: Numbers,
    data: Data,
    intercept: bool,
    penalties: Penalties,
    blocks: tuple[Blocks, ...],
    penalty_shape: tuple[int, ...] | None,
    names: inputs.Names,
    penalty_names: tuple[str, ...] | None = None,
) -> Smoother:
    """The smoother, from checked inputs."""
    # A trace may have narrowed y, and with it `data.dtype`, while X can still be factorised in float64.
    dtype = inputs.float_type(X, data.response.y, weights=data.weights.values)
    intercept, X = inputs.check_flag("intercept", intercept), inputs.own(X, dtype)
    problem = Regression(
        **vars(data),
        penalty_shape=penalty_shape,
        penalty_names=penalty_names,
        X=X,
        penalties=penalties,
        blocks=blocks,
        supports=supports_of(blocks) if blocks else (penalties.owners.labels, np.arange(X.shape[1], dtype=np.int32)),
        intercept=intercept,
        names=names,
    )
    is_ridge = penalties.penalised is None and penalty_shape is not None
    is_step = not is_concrete((X, data.weights)) and narrowed(np.zeros((), data.dtype)).dtype == np.float32
    # Stacking the penalty under rows that are spread over devices would move them.
    if is_ridge and is_step and jax.typeof(X).sharding.mesh.empty:
        return narrowed(problem)
    return factorised(problem)
