"""Leverages and cross-validation scores, for any smoother."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .dispatch import check_smoother, evaluate, user_shape
from .inputs import read_numbers
from .linalg import divide
from .precision import answer, jit, narrowed
from .smoother import Hat, Smoother
from .tree import is_concrete


def hat_diag(smoother: Smoother, log_lam: Any = None) -> Array:
    """The leverages hᵢ = Hᵢᵢ, one a row. A row of weight zero has leverage zero."""
    return evaluate(_hat_diag, smoother, log_lam)


def _hat_diag(smoother: Smoother, log_lam: Array, _: None) -> Array:
    return jnp.where(smoother.weights.counted, smoother.at(log_lam).leverages(), 0)


def df(smoother: Smoother, log_lam: Any = None) -> Array:
    """The effective degrees of freedom, tr H. An intercept counts as one."""
    return evaluate(_df, smoother, log_lam)


def _df(smoother: Smoother, log_lam: Array, _: None) -> Array:
    return smoother.at(log_lam).df()


def loo_residuals(smoother: Smoother, log_lam: Any = None) -> Array:
    """Each row's error when the model is refitted without it: rᵢ = eᵢ/(1 − hᵢ), in y's units.

    It is NaN where hᵢ = 1. In a row of weight zero it is the prediction error.
    """
    return evaluate(_loo_residuals, smoother, log_lam)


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


def loo(smoother: Smoother, log_lam: Any = None) -> Array:
    """The leave-one-out score Σwr²/Σw, from one fit. It is +inf if some row has leverage 1.

    >>> import jaxloo as jl
    >>> round(float(jl.loo(jl.ols([[-1], [0], [1]], [1, 0, 1]))), 6)
    3.0
    """
    return evaluate(_loo, smoother, log_lam)


def _loo(smoother: Smoother, log_lam: Array, _: None) -> Array:
    hat, w = smoother.at(log_lam), smoother.weights
    r, undefined = hat.loo_residuals()
    score = jnp.sum(w.values[:, None] * r**2 / hat.loo_inflation(), axis=0) / w.total
    return smoother.shaped(jnp.where(jnp.any(undefined), jnp.inf, score))


def gcv(smoother: Smoother, log_lam: Any = None, gamma: Any = 1.0) -> Array:
    """Generalised cross-validation, (Σwe²/Σw)/(1 − γ·df/n)². It is +inf where γ·df ≥ n.

    `gamma` above 1 (1.4 is usual) asks for smoother fits.

    >>> import jaxloo as jl
    >>> round(float(jl.gcv(jl.ols([[-1], [0], [1]], [1, 0, 1]))), 6)
    2.0
    """
    return evaluate(_gcv, smoother, log_lam, read_gamma(gamma))


def read_gamma(gamma: Any) -> Any:
    gamma = read_numbers("gamma", gamma)
    if gamma.shape != () or (is_concrete(gamma) and not 0 <= float(gamma) < np.inf):
        raise ValueError(f"gamma must be one finite number, not negative, but is {gamma}.")
    return np.float64(gamma) if is_concrete(gamma) else gamma


def _gcv(smoother: Smoother, log_lam: Array, gamma: Array) -> Array:
    hat, w, gamma = smoother.at(log_lam), smoother.weights, gamma.astype(smoother.dtype)
    room = (gamma * hat.residual_df() + (1 - gamma) * w.count) / w.count  # 1 − γ·df/n
    score = divide(hat.rss() / w.total, room**2, ~(room <= 0), jnp.inf)
    return smoother.shaped(jnp.where(gamma >= 0, score, jnp.nan))


def log_lam_range(smoother: Smoother) -> tuple[Array, Array]:
    """(low, high), shaped like log λ: beyond them, each penalty is effectively zero or infinite."""
    check_penalised(smoother, "log_lam_range")
    return answer(smoother.dtype, lambda: _log_lam_range(smoother))


@jit()
def _log_lam_range(smoother: Smoother) -> tuple[Array, Array]:
    low, high = (user_shape(smoother, end) for end in search_range(narrowed(smoother)))
    return low, high


def search_range(smoother: Smoother) -> tuple[Array, Array]:
    low, high = (jnp.where(smoother.valid, end, jnp.nan) for end in lax.stop_gradient(smoother).log_lam_range())
    return low, high


def check_penalised(smoother: Smoother, function: str) -> None:
    check_smoother(smoother)
    if smoother.penalty_shape is None:
        raise ValueError(f"{function} needs a smoother with a penalty, and this one has none; use ridge.")
