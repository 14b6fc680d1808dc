"""The noise that random probes put on a score."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxloo._contract.smoother import Smoother
from jaxloo._core.compiled import jit
from jaxloo._core.precision import answer, narrowed
from jaxloo._models.probes import Probed
from jaxloo._scores.built_in import Criterion
from jaxloo._scores.criteria import gcv
from jaxloo._scores.dispatch import read_log_lam
from jaxloo._scores.objective import Objective, read_objective


def probe_error(smoother: Smoother, log_lam: Any = None, criterion: Criterion = gcv, **keywords: Any) -> Array:
    """The standard error that the random probes put on a score. It is 0 for an exact smoother."""
    log_lam, objective = read_log_lam(smoother, log_lam), read_objective(smoother, criterion, keywords)
    return answer(smoother.dtype, lambda: _probe_error(smoother.prepared(), log_lam, objective))


@jit()
def _probe_error(smoother: Smoother, log_lam: Array, objective: Objective) -> Array:
    smoother, objective = narrowed((smoother, objective))
    log_lam = log_lam.astype(smoother.dtype)
    if not isinstance(smoother, Probed):
        zero = jnp.zeros(jax.eval_shape(objective, smoother, log_lam).shape, smoother.dtype)
        return jnp.where(smoother.valid, zero, jnp.nan)
    # The infinitesimal jackknife: each probe's influence is the score's derivative in its share.
    m, jacobian = len(smoother.shares), jax.jacrev if smoother.one_target else jax.jacfwd
    influence = jacobian(lambda shares: objective(smoother.replace(shares=shares), log_lam))(smoother.shares)
    return jnp.sqrt(jnp.sum(influence**2, axis=-1) * m / (m - 1))
