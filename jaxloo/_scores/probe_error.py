"""The noise that random probes put on a score."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxloo._contract.smoother import Smoother
from jaxloo._core.compiled import jit
from jaxloo._core.precision import answer, narrowed
from jaxloo._core.types import ArrayLike
from jaxloo._scores.built_in import Criterion, takes_tuned
from jaxloo._scores.criteria import default_criterion
from jaxloo._scores.dispatch import read_log_lam, with_padding
from jaxloo._scores.objective import Objective, read_objective


@takes_tuned
def probe_error(
    smoother: Smoother, log_lam: ArrayLike = None, criterion: Criterion | None = None, **keywords: Any
) -> Array:
    """The standard error that the random probes put on a score, by the infinitesimal jackknife.

    With m probes, it is √(m/(m − 1)·Σⱼ(∂score/∂sⱼ)²), where sⱼ = 1 is probe j's weight in their mean.

    Args:
        smoother: from `hutchinson` or `matrix_free`.
        log_lam: as for the criterion.
        criterion: a score such as `gcv` or `loo`. The default is that of `tune`. Keywords go to it.

    Returns:
        An error shaped like the score. It is 0 for an exact smoother.

    >>> import jax
    >>> import jaxloo as jl
    >>> estimated = jl.hutchinson(jl.whittaker([0, 3, 1, 4], order=1), key=jax.random.key(0))
    >>> bool(0 < jl.probe_error(estimated, 0.0) < jl.gcv(estimated, 0.0) / 10)
    True
    """
    log_lam, objective = (
        read_log_lam(smoother, log_lam),
        read_objective(smoother, criterion or default_criterion(smoother), keywords),
    )
    smoother = smoother.prepared()
    if objective.built_in:
        smoother, objective = with_padding(smoother, objective, log_lam)
    return answer(smoother.dtype, lambda: _probe_error(smoother, log_lam, objective))


@jit()
def _probe_error(smoother: Smoother, log_lam: Array, objective: Objective) -> Array:
    smoother, objective = narrowed((smoother, objective))
    log_lam = log_lam.astype(smoother.dtype)
    if (shares := smoother.probe_shares) is None:
        return jnp.zeros_like(objective(smoother, log_lam))
    m, jacobian = len(shares), jax.jacrev if smoother.one_target else jax.jacfwd
    influence = jacobian(lambda shares: objective(smoother.replace(shares=shares), log_lam))(shares)
    return jnp.sqrt(jnp.sum(influence**2, axis=-1) * m / (m - 1))
