"""Regression on a design matrix, or on kernels."""

import numpy as np

from jaxloo import _inputs as inputs
from jaxloo._contract.data import observe
from jaxloo._contract.family import Family
from jaxloo._contract.smoother import Smoother
from jaxloo._core.types import ArrayLike
from jaxloo._models.dense.kernel import kernel_smoother
from jaxloo._models.dense.penalties import Penalties, analyse, owners_of, read_penalties
from jaxloo._models.dense.regression import regression
from jaxloo._models.glm.outcome import read_likelihood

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

    >>> import jaxloo as jl
    >>> round(float(jl.loo(jl.ols([[-1.0], [0.0], [1.0]], [1.0, 0.0, 1.0]))), 3)
    3.0
    """
    matrix, given, incomplete = inputs.read_design(X, y, weights)
    penalties = Penalties(owners=owners_of(np.zeros(matrix.shape[1], np.int32), 1))
    data = observe(given, matrix, incomplete=incomplete)
    return regression(
        matrix, data, inputs.check_flag("intercept", intercept), penalties, (), None, inputs.column_names(X)
    )


def ridge(
    X: ArrayLike,
    y: ArrayLike,
    *,
    groups: ArrayLike = None,
    weights: ArrayLike = None,
    intercept: bool = True,
    family: Family | str = "gaussian",
    offset: ArrayLike = None,
) -> Smoother:
    """Ridge regression, tall or wide: minimises Σwᵢ(yᵢ − fᵢ)² + λ‖β‖².

    Args:
        X, y, weights, intercept: as for `ols`.
        groups: a label for each column. Each label gets its own λ, in sorted order of the labels.
        family: "gaussian", "binomial", "multinomial", "poisson", "gamma", or one from `jaxloo.families`. Its unit
            deviance takes the place of the square.
        offset: a known part of the linear predictor, such as the log of an exposure: (n,), or shaped like y. For the
            multinomial family it is (n, classes).

    Returns:
        A smoother whose `log_lam` is a scalar, or with groups has shape (k,).

    >>> import jaxloo as jl
    >>> smoother = jl.ridge([[-1.0], [0.0], [1.0]], [0.0, 1.0, 3.0])
    >>> round(float(jl.df(smoother, 0.0)), 3)  # 1 + 2/(2 + λ)
    1.667

    References:
        Rifkin and Lippert, "Notes on Regularized Least Squares", MIT-CSAIL-TR-2007-025, for LOO at every λ from
        one decomposition.
    """
    intercept, likelihood = inputs.check_flag("intercept", intercept), read_likelihood(y, weights, family, offset, X)
    matrix, given, incomplete = inputs.read_design(X, likelihood.y, weights)
    if groups is None:
        labels, shape, group_names = np.zeros(matrix.shape[1], np.int32), (), None
    else:
        levels, labels = inputs.read_labels("groups", groups, matrix.shape[1])
        shape, group_names = levels.shape, tuple(map(str, levels.tolist()))
    penalties = Penalties(owners=owners_of(labels, (shape or (1,))[0]))
    data, names = observe(given, matrix, incomplete=incomplete), inputs.column_names(X)
    return likelihood.model(
        data, intercept, lambda data: regression(matrix, data, intercept, penalties, (), shape, names, group_names)
    )


def penalized(
    X: ArrayLike,
    y: ArrayLike,
    penalties: ArrayLike,
    *,
    weights: ArrayLike = None,
    intercept: bool = True,
    family: Family | str = "gaussian",
    offset: ArrayLike = None,
) -> Smoother:
    """Regression with quadratic penalties: minimises Σwᵢ(yᵢ − fᵢ)² + Σλₖ·βᵀSₖβ.

    Args:
        X, y, weights, intercept: as for `ols`.
        penalties: one symmetric, positive semi-definite (p, p) matrix, or k of them, which may overlap,
            or a list of `Penalty`.
        family, offset: as for `ridge`.

    Returns:
        A smoother whose `log_lam` is a scalar for one matrix, and has shape (k,) for k of them.

    >>> import jaxloo as jl
    >>> X, y = [[-1.0, 1.0], [0.0, -2.0], [1.0, 1.0], [0.0, 0.0]], [0.0, 1.0, 3.0, 1.0]
    >>> second_only = [[0.0, 0.0], [0.0, 1.0]]
    >>> round(float(jl.df(jl.penalized(X, y, second_only), 0.0)), 3)  # 2 + 6/(6 + λ)
    2.857
    """
    intercept, likelihood = inputs.check_flag("intercept", intercept), read_likelihood(y, weights, family, offset, X)
    matrix, given, incomplete = inputs.read_design(X, likelihood.y, weights)
    names = inputs.column_names(X)
    inputs.check_memory(
        "penalized", _PENALTY_COPIES * matrix.shape[1] ** 2, np.float64, "Use ridge with groups, or matrix_free."
    )
    blocks, shape = read_penalties(penalties, matrix.shape[1], names)
    data = observe(given, matrix, incomplete=incomplete, others=blocks)
    analysed = analyse(blocks, matrix.shape[1])
    return likelihood.model(
        data, intercept, lambda data: regression(matrix, data, intercept, analysed, blocks, shape, names)
    )


def kernel_ridge(
    K: ArrayLike,
    y: ArrayLike,
    *,
    weights: ArrayLike = None,
    intercept: bool = False,
    family: Family | str = "gaussian",
    offset: ArrayLike = None,
) -> Smoother:
    """Kernel ridge regression: H = G(G + W⁻¹)⁻¹ with G = ΣKₖ/λₖ. No jitter is added.

    Args:
        K: a symmetric, positive semi-definite kernel (n, n), which may be singular, or k of them.
        y, weights, intercept: as for `ols`.
        family, offset: as for `ridge`.

    Returns:
        A smoother with one λ for each kernel. Its fit predicts from the kernel between new and old rows,
        (rows, n) or (k, rows, n), and its `.coef` are the dual coefficients, (n,) or (k, n).

    References:
        Murphy, "Machine Learning: A Probabilistic Perspective", section 14.4.3.

    >>> import jaxloo as jl
    >>> fit = jl.fit(jl.kernel_ridge([[1, 0], [0, 3]], [2, 8]), 0.0)
    >>> [round(float(a), 6) for a in fit.coef]
    [1.0, 2.0]
    """
    intercept, likelihood = inputs.check_flag("intercept", intercept), read_likelihood(y, weights, family, offset)
    kernels, given, incomplete = inputs.read_kernels(K, likelihood.y, weights)
    data = observe(given, kernels, incomplete=incomplete)
    return likelihood.model(data, intercept, lambda data: kernel_smoother(kernels, data, intercept))
