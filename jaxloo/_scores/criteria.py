"""Leverages and cross-validation scores, for any smoother."""

from typing import NamedTuple

import numpy as np
from jax import Array
from jax.tree_util import Partial

from jaxloo._contract.model import Model, Solution, check_model
from jaxloo._contract.smoother import Hat, Loss, Smoother
from jaxloo._core.rows import weighted_total
from jaxloo._core.tree import is_concrete, namespace
from jaxloo._core.types import ArrayLike, Numbers
from jaxloo._inputs.arrays import read_numbers
from jaxloo._inputs.folds import Folds, single_rows
from jaxloo._inputs.options import check_flag
from jaxloo._linalg.arithmetic import divide, squares
from jaxloo._scores.built_in import Criterion, built_in
from jaxloo._scores.dispatch import evaluate, evaluate_checked, own_rows


def _hat_diag(smoother: Smoother, hat: Hat, _: None) -> Array:
    return hat.xp.where(smoother.weights.counted, hat.leverages(), 0)


@built_in(_hat_diag)
def hat_diag(smoother: Smoother, log_lam: ArrayLike = None) -> Array:
    """The leverages hᵢ = Hᵢᵢ: how far each row's fitted value moves with its own y.

    Args:
        smoother, log_lam: as for `loo`.

    Returns:
        (n,), or (n, targets) with a λ for each target. A row of weight zero has leverage zero.

    >>> import jaxloo as jl
    >>> print(jl.hat_diag(jl.ols([[-1], [0], [1]], [1, 0, 1])).round(3))
    [0.833 0.333 0.833]
    """
    return evaluate(_hat_diag, smoother, log_lam, direct=True, trim=own_rows)


def _df(model: Model, solution: Solution, _: None) -> Array:
    return solution.df()


def df_at(model: Model, log_lam: Array) -> Array:
    """For a log λ that is already checked."""
    return evaluate_checked(_df, model, log_lam, None)


@built_in(_df, check=check_model)
def df(smoother: Model, log_lam: ArrayLike = None) -> Array:
    """The effective degrees of freedom, tr H. An intercept counts as one.

    Args:
        smoother, log_lam: as for `loo`.

    Returns:
        One number, or (targets,) with a λ for each target.

    >>> import jaxloo as jl
    >>> round(float(jl.df(jl.ridge([[-1], [0], [1]], [1, 0, 1]), 0.0)), 3)
    1.667
    """
    return evaluate(_df, smoother, log_lam, direct=True)


def _loo_residuals(smoother: Smoother, hat: Hat, _: None) -> Array:
    r, undefined = hat.loo_residuals()
    return smoother.shaped(hat.with_uncounted_rows(nan_in_rows(r, undefined)))


def nan_in_rows(array: Array, rows: Array) -> Array:
    return namespace(array).where(rows.reshape(-1, *[1] * (array.ndim - 1)), np.nan, array)


@built_in(_loo_residuals)
def loo_residuals(smoother: Smoother, log_lam: ArrayLike = None) -> Array:
    """Each row's error when the model is refitted without it: rᵢ = eᵢ/(1 − hᵢ), in y's units.

    Under a family it is y less `loo_predictions`.

    Args:
        smoother, log_lam: as for `loo`.

    Returns:
        An array shaped like y. It is NaN where hᵢ = 1. In a row of weight zero it is the prediction error.

    >>> import jaxloo as jl
    >>> print(jl.loo_residuals(jl.ols([[-1], [0], [1]], [1, 0, 1])).round(6))
    [ 2. -1.  2.]
    """
    return evaluate(_loo_residuals, smoother, log_lam, direct=True, trim=own_rows)


def _loo_predictions(smoother: Smoother, hat: Hat, on_link: Array) -> Array:
    link, undefined = hat.loo_link()
    link = nan_in_rows(link, undefined if smoother.incomplete is None else undefined | smoother.incomplete)
    return smoother.shaped(hat.xp.where(on_link, link, hat.mean(link)))


def read_scale(smoother: Model | None, scale: str = "mean") -> np.bool_:
    """Whether it is the link's."""
    if scale not in ("mean", "link"):
        raise ValueError(f"scale must be 'mean' or 'link', but is {scale!r}.")
    return np.bool_(scale == "link")


@built_in(_loo_predictions, read_scale)
def loo_predictions(smoother: Smoother, log_lam: ArrayLike = None, scale: str = "mean") -> Array:
    """Each row's prediction when the model is refitted without it.

    Under a family that is one Newton step from the full fit, η̃ᵢ = ηᵢ + wᵢgᵢqᵢ/(1 − hᵢ), where g = ½∂d/∂η and
    qᵢ = xᵢᵀ(XᵀWCX + ΣλS)⁻¹xᵢ. For the Gaussian family the step is exact.

    Args:
        smoother, log_lam: as for `loo`.
        scale: "mean", or "link" for η̃.

    Returns:
        An array shaped like y, or (n, classes). It is NaN where hᵢ = 1.

    >>> import jaxloo as jl
    >>> print(jl.loo_predictions(jl.ols([[-1], [0], [1]], [1, 0, 1])).round(6))
    [-1.  1. -1.]
    """
    return evaluate(_loo_predictions, smoother, log_lam, read_scale(smoother, scale), direct=True, trim=own_rows)


def read_loss(smoother: Smoother, loss: Loss | None = None) -> Loss | None:
    if loss is not None and not callable(loss):
        raise TypeError(f"loss must be a function of the residuals, such as jnp.abs, but is {loss!r}.")
    return loss if loss is None or isinstance(loss, Partial) else Partial(loss)


class LooOptions(NamedTuple):
    loss: Loss | None
    rows: Folds | None  # each alone, if they are to be refitted


def _read_loo(smoother: Smoother, loss: Loss | None = None, exact: bool = False) -> LooOptions:
    refits = check_flag("exact", exact) and smoother.family is not None
    rows = single_rows(len(smoother.response.y)).replace(exact=True) if refits else None
    return LooOptions(read_loss(smoother, loss), rows)


def _loo_error(smoother: Smoother, hat: Hat, options: LooOptions) -> Array:
    (loss, rows), w = options, smoother.weights
    losses, undefined = hat.loo_losses(loss) if rows is None else hat.fold_losses(rows, loss)
    undefined &= w.counted
    shares = w.values / w.total
    deviations = shares[:, None] * (losses - (shares @ losses)[None])
    error = hat.xp.sqrt(squares(deviations, 0) * w.count / (w.count - 1))
    return smoother.shaped(hat.xp.where(hat.xp.any(undefined), np.inf, error))


@built_in(_loo_error, _read_loo)
def loo_error(smoother: Smoother, log_lam: ArrayLike = None, loss: Loss | None = None, exact: bool = False) -> Array:
    """The standard error of `loo`, with the rows' losses ℓᵢ taken to be independent.

    Its square is n/(n − 1) · Σ(wᵢ/Σw)²(ℓᵢ − LOO)².

    Args:
        smoother, log_lam, loss, exact: as for `loo`.

    Returns:
        One number for each target.

    >>> import jaxloo as jl
    >>> round(float(jl.loo_error(jl.ols([[-1], [0], [1]], [1, 0, 1]))), 6)
    1.0
    """
    return evaluate(_loo_error, smoother, log_lam, _read_loo(smoother, loss, exact), direct=True)


def mean_over_folds(smoother: Smoother, hat: Hat, options: tuple[Loss | None, Folds]) -> Array:
    (loss, folds), w = options, smoother.weights
    losses, undefined = hat.fold_losses(folds, loss)
    return smoother.shaped(
        hat.xp.where((undefined & w.counted).any(), np.inf, weighted_total(w.values, losses) / w.total)
    )


def _loo(smoother: Smoother, hat: Hat, options: LooOptions) -> Array:
    if options.rows is not None:
        return mean_over_folds(smoother, hat, (options.loss, options.rows))
    return smoother.shaped(hat.loo_total(options.loss) / smoother.weights.total)


@built_in(_loo, _read_loo, standard_error=loo_error)
def loo(smoother: Smoother, log_lam: ArrayLike = None, loss: Loss | None = None, exact: bool = False) -> Array:
    """The leave-one-out score Σwr²/Σw with rᵢ = eᵢ/(1 − hᵢ), from one fit.

    Under a family it is the mean deviance Σw·d(y, η̃)/Σw, with η̃ as in `loo_predictions`.

    Args:
        smoother: from a constructor such as `ridge`. A result of `tune` takes the place of this and `log_lam`.
        log_lam: the natural log of λ: one number, one for each penalty, or those for each target. `ols` takes none.
        loss: replaces the square. It maps residuals to losses, as `jnp.abs` and `optax.huber_loss` do.
            Under a family it replaces the deviance, and is given y − μ.
        exact: under a family, go on from one Newton step to the true refit without each row.

    Returns:
        One score for each target. It is +inf if some row has leverage 1.

    References:
        Rifkin and Lippert (2007), Notes on Regularized Least Squares.

    >>> import jaxloo as jl
    >>> round(float(jl.loo(jl.ols([[-1], [0], [1]], [1, 0, 1]))), 6)
    3.0
    """
    return evaluate(_loo, smoother, log_lam, _read_loo(smoother, loss, exact), direct=True)


def _reml(smoother: Smoother, hat: Hat, _: None) -> Array:
    return smoother.shaped(hat.reml())


@built_in(_reml, direct=False, is_likelihood=True)
def reml(smoother: Smoother, log_lam: ArrayLike = None) -> Array:
    """Minus the restricted log likelihood of the Gaussian model, with σ² profiled out.

    It is ½[m·(1 + log 2πσ²) − log det₊(I − H) − Σ log w], where σ² = yᵀW(I − H)y/m and m is n less the
    unpenalised dimension. That is mgcv's REML score up to a constant. It undersmooths less often than GCV.
    Under a family it is Laplace's approximation, as in mgcv, with any unknown scale profiled out.

    Args:
        smoother, log_lam: as for `loo`. The smoother must be exact, and minimise a penalised sum of squares.

    Returns:
        One score for each target.

    >>> import jaxloo as jl
    >>> smoother = jl.ridge([[-1], [0], [1]], [0, 1, 3])
    >>> bool(jl.reml(smoother, -2.0) < jl.reml(smoother, 2.0))
    True
    """
    return evaluate(_reml, smoother, log_lam)


def _read_gamma(smoother: Smoother, gamma: ArrayLike = 1.0) -> Numbers:
    gamma = read_numbers("gamma", gamma)
    if gamma.shape != () or (is_concrete(gamma) and not 0 <= float(gamma) < np.inf):
        raise ValueError(f"gamma must be one finite number, not negative, but is {gamma}.")
    return np.array(gamma, np.float64) if is_concrete(gamma) else gamma


def _gcv(smoother: Smoother, hat: Hat, gamma: Array) -> Array:
    w, gamma = smoother.weights, gamma.astype(smoother.dtype)
    rss, residual_df, scale = hat.gcv_terms()
    room = gamma * residual_df / w.count + (1 - gamma) / scale  # 1 − γ·df/n
    score = divide(rss / w.total, room**2, ~(room <= 0), np.inf)
    return smoother.shaped(hat.xp.where(gamma >= 0, score, np.nan))


@built_in(_gcv, _read_gamma)
def gcv(smoother: Smoother, log_lam: ArrayLike = None, gamma: ArrayLike = 1.0) -> Array:
    """Generalised cross-validation, (Σwe²/Σw)/(1 − γ·df/n)². Under a family the deviance takes the place of e².

    Args:
        smoother, log_lam: as for `loo`.
        gamma: above 1 (1.4 is usual) asks for smoother fits.

    Returns:
        One score for each target. It is +inf where γ·df ≥ n.

    References:
        mgcv's manual, `gam.selection`.

    >>> import jaxloo as jl
    >>> round(float(jl.gcv(jl.ols([[-1], [0], [1]], [1, 0, 1]))), 6)
    2.0
    """
    return evaluate(_gcv, smoother, log_lam, _read_gamma(smoother, gamma), direct=True)


def default_criterion(smoother: Model) -> Criterion:
    return gcv if smoother.family is None else loo if smoother.family.free_range is None else reml
