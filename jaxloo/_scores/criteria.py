"""Leverages and cross-validation scores, for any smoother."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from jaxloo._contract.model import check_model
from jaxloo._contract.smoother import Hat, Loss, Smoother
from jaxloo._core.precision import answer, jit, narrowed
from jaxloo._core.tree import is_concrete
from jaxloo._inputs import read_numbers
from jaxloo._linalg.arithmetic import divide, squares
from jaxloo._scores.dispatch import evaluate, own_rows
from jaxloo._scores.surrogates import Keywords, at_one_lam


@at_one_lam()
def hat_diag(smoother: Smoother, log_lam: Any = None) -> Array:
    """The leverages hᵢ = Hᵢᵢ, one a row. A row of weight zero has leverage zero."""
    return evaluate(_hat_diag, smoother, log_lam, direct=True, trim=own_rows)


def _hat_diag(smoother: Smoother, log_lam: Array, _: None) -> Array:
    return jnp.where(smoother.weights.counted, smoother.at(log_lam).leverages(), 0)


@at_one_lam()
def df(smoother: Smoother, log_lam: Any = None) -> Array:
    """The effective degrees of freedom, tr H. An intercept counts as one."""
    return evaluate(_df, smoother, log_lam, direct=True)


def _df(smoother: Smoother, log_lam: Array, _: None) -> Array:
    return smoother.at(log_lam).df()


@at_one_lam()
def loo_residuals(smoother: Smoother, log_lam: Any = None) -> Array:
    """Each row's error when the model is refitted without it: rᵢ = eᵢ/(1 − hᵢ), in y's units.

    It is NaN where hᵢ = 1. In a row of weight zero it is the prediction error.
    """
    return evaluate(_loo_residuals, smoother, log_lam, direct=True, trim=own_rows)


def _loo_residuals(smoother: Smoother, log_lam: Array, _: None) -> Array:
    hat = smoother.at(log_lam)
    r, undefined = hat.loo_residuals()
    return smoother.shaped(with_uncounted_rows(hat, jnp.where(undefined[:, None], jnp.nan, r)))


def with_uncounted_rows(hat: Hat, errors: Array) -> Array:
    """Put the prediction error in rows of weight zero."""
    if hat.response.missing is None:
        return errors
    unseen = jnp.where(hat.response.missing, jnp.nan, hat.response.y - hat.fitted())
    return jnp.where(hat.weights.counted[:, None], errors, unseen)


@at_one_lam()
def loo_error(smoother: Smoother, log_lam: Any = None, loss: Loss | None = None) -> Array:
    """The standard error of `loo`, as the weighted mean of the rows' losses taken to be independent."""
    return evaluate(_loo_error, smoother, log_lam, read_loss(loss), direct=True)


@at_one_lam(standard_error=loo_error)
def loo(smoother: Smoother, log_lam: Any = None, loss: Loss | None = None) -> Array:
    """The leave-one-out score Σwr²/Σw, from one fit. It is +inf if some row has leverage 1.

    `loss` replaces the square. It maps residuals to losses, as `jnp.abs` and `optax.huber_loss` do.

    >>> import jaxloo as jl
    >>> round(float(jl.loo(jl.ols([[-1], [0], [1]], [1, 0, 1]))), 6)
    3.0
    """
    return evaluate(_loo, smoother, log_lam, read_loss(loss), direct=True)


def read_loss(loss: Loss | None) -> Any:
    if loss is not None and not callable(loss):
        raise TypeError(f"loss must be a function of the residuals, such as jnp.abs, but is {loss!r}.")
    return loss if loss is None or isinstance(loss, Partial) else Partial(loss)


def _loo(smoother: Smoother, log_lam: Array, loss: Loss) -> Array:
    return smoother.shaped(smoother.at(log_lam).loo_total(loss) / smoother.weights.total)


def _loo_error(smoother: Smoother, log_lam: Array, loss: Loss) -> Array:
    (losses, undefined), w = smoother.at(log_lam).loo_losses(loss), smoother.weights
    shares = w.values / w.total
    error = jnp.sqrt(squares(shares[:, None] * (losses - shares @ losses), 0) * w.count / (w.count - 1))
    return smoother.shaped(jnp.where(jnp.any(undefined), jnp.inf, error))


@at_one_lam()
def reml(smoother: Smoother, log_lam: Any = None) -> Array:
    """Minus the restricted log likelihood of the Gaussian model, with σ² profiled out.

    It is mgcv's REML score up to a constant, and undersmooths less often than GCV.
    """
    return evaluate(_reml, smoother, log_lam)


def _reml(smoother: Smoother, log_lam: Array, _: None) -> Array:
    hat, w = smoother.at(log_lam), smoother.weights
    log_determinant, contrasts = hat.log_determinant()
    variance = hat.penalised_rss() / contrasts
    log_weights = jnp.sum(jnp.log(jnp.where(w.counted, w.values, 1)))
    score = (contrasts * (1 + jnp.log(2 * jnp.pi * variance)) - log_determinant - log_weights) / 2
    return smoother.shaped(jnp.where((log_determinant == -jnp.inf) | (contrasts <= 0), jnp.inf, score))


def _gcv_keywords(_: Smoother, keywords: Keywords) -> Keywords:
    return {name: read_gamma(value) if name == "gamma" else value for name, value in keywords.items()}


@at_one_lam(_gcv_keywords)
def gcv(smoother: Smoother, log_lam: Any = None, gamma: Any = 1.0) -> Array:
    """Generalised cross-validation, (Σwe²/Σw)/(1 − γ·df/n)². It is +inf where γ·df ≥ n.

    `gamma` above 1 (1.4 is usual) asks for smoother fits.

    >>> import jaxloo as jl
    >>> round(float(jl.gcv(jl.ols([[-1], [0], [1]], [1, 0, 1]))), 6)
    2.0
    """
    return evaluate(_gcv, smoother, log_lam, read_gamma(gamma), direct=True)


def read_gamma(gamma: Any) -> Any:
    gamma = read_numbers("gamma", gamma)
    if gamma.shape != () or (is_concrete(gamma) and not 0 <= float(gamma) < np.inf):
        raise ValueError(f"gamma must be one finite number, not negative, but is {gamma}.")
    return np.float64(gamma) if is_concrete(gamma) else gamma


def _gcv(smoother: Smoother, log_lam: Array, gamma: Array) -> Array:
    hat, w, gamma = smoother.at(log_lam), smoother.weights, gamma.astype(smoother.dtype)
    rss, residual_df, scale = hat.gcv_terms()
    room = gamma * residual_df / w.count + (1 - gamma) / scale  # 1 − γ·df/n
    score = divide(rss / w.total, room**2, ~(room <= 0), jnp.inf)
    return smoother.shaped(jnp.where(gamma >= 0, score, jnp.nan))


def log_lam_range(smoother: Smoother) -> tuple[Array, Array]:
    """(low, high), shaped like log λ: beyond them, each penalty is effectively zero or infinite."""
    check_penalised(smoother, "log_lam_range")
    return answer(smoother.dtype, lambda: _log_lam_range(smoother.prepared()))


@jit()
def _log_lam_range(smoother: Smoother) -> tuple[Array, Array]:
    low, high = (smoother.user_shape(end) for end in search_range(narrowed(smoother)))
    return low, high


def search_range(smoother: Smoother) -> tuple[Array, Array]:
    low, high = (jnp.where(smoother.valid, end, jnp.nan) for end in lax.stop_gradient(smoother).log_lam_range())
    return low, high


def check_penalised(smoother: Smoother, function: str) -> None:
    check_model(smoother)
    if smoother.penalty_shape is None:
        raise ValueError(f"{function} needs a smoother with a penalty, and this one has none; use ridge.")
