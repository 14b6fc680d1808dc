"""Tuning the parameters that a smoother is built from, together with log λ."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxloo._contract.smoother import Smoother
from jaxloo._core.precision import answer, cast, jit, narrowed
from jaxloo._core.progress import step_counter
from jaxloo._inputs import read_numbers
from jaxloo._inputs.options import check_flag
from jaxloo._scores.criteria import check_penalised, gcv, search_range
from jaxloo._scores.dispatch import read_log_lam
from jaxloo._scores.objective import Criterion, Objective, criterion_name, read_objective
from jaxloo._tuning.descent import History, Settings, descend, not_started
from jaxloo._tuning.newton import NEWTON
from jaxloo._tuning.tune import Tuned, optimum, read_settings, report

_LBFGS = optax.lbfgs()
_ROOM = 10.0  # the useful range of log λ moves with the parameters


class TunedJointly(Tuned):
    """A `Tuned` with the best `params` too. `.smoother` is built from them."""

    params: Any


def tune_jointly(
    build: Callable[[Any], Smoother],
    params: Any,
    criterion: Criterion = gcv,
    *,
    optimizer: Any = None,
    init: Any = None,
    max_steps: int = 200,
    history: bool = False,
    progress: bool = False,
    **keywords: Any,
) -> TunedJointly:
    """Minimise a criterion over `params` and log λ together.

    Args:
        build: makes a smoother from `params`. It is traced, so pass the same function to compile once.
        params: a pytree of starting values, all unconstrained; tune the log of a length scale.
        optimizer: an optax `GradientTransformation`. The default is L-BFGS.
        init: the log λ to start from. The default is the best one at the starting `params`.
        criterion, max_steps, history, progress: as for `tune`.
    """
    if not callable(build):
        raise TypeError(f"build must be a function from params to a smoother, but is {build!r}.")
    params = jax.tree.map(lambda leaf: read_numbers("params", leaf) * 1.0, params)
    smoother = build(params)
    check_penalised(smoother, "tune_jointly")
    smoother = smoother.prepared()
    objective = read_objective(smoother, criterion, keywords)
    init = None if init is None else read_log_lam(smoother, init, "init")
    if np.ndim(init) == 2:
        raise ValueError("init must be one log_lam for all targets; tune_jointly minimises their mean score.")
    with step_counter(check_flag("progress", progress)) as bar:
        settings = read_settings(smoother, objective, optimizer or _LBFGS, max_steps, history, bar)
        results = answer(smoother.dtype, lambda: _tune_jointly(smoother, params, objective, init, settings, build))
    return TunedJointly(**results, criterion_name=criterion_name(criterion))


@jit("build")
def _tune_jointly(
    smoother: Smoother,
    params: Any,
    objective: Objective,
    init: Array | None,
    settings: Settings,
    build: Callable[[Any], Smoother],
) -> dict[str, Any]:
    smoother, objective = narrowed((smoother, objective))
    (low, high), k = search_range(smoother), smoother.penalty_count
    if init is None:
        quietly = settings.replace(optimizer=NEWTON, history=False, bar=None)
        init = optimum(smoother, objective, None, (low, high), smoother.log_lam_core(), quietly).best.x
        # On a plateau λ would stay put while the parameters change.
        init = jnp.clip(init, low + 0.2 * (high - low), high - 0.2 * (high - low))
    flat, unravel = ravel_pytree(cast(params, smoother.dtype))
    box = (
        jnp.pad(low - _ROOM, (0, len(flat)), constant_values=-jnp.inf),
        jnp.pad(high + _ROOM, (0, len(flat)), constant_values=jnp.inf),
    )

    def score(x: Array) -> Array:
        return jnp.mean(objective(narrowed(build(unravel(x[k:]))), x[:k]))

    start = jnp.clip(jnp.concatenate([init.astype(flat.dtype), flat]), *box)
    found = descend(score, None, start, box, not_started(start, settings), settings, flat=1e-5)
    params = unravel(found.best.x[k:])
    smoother = narrowed(build(params).prepared())
    track = found.history and History(found.history.log_lam[:, :k], found.history.score)
    found = found._replace(best=found.best._replace(x=found.best.x[:k]), history=track, plateau=found.plateau[:k])
    return {
        **report(smoother, objective, found, search_range(smoother), implicit=False),
        "smoother": smoother,
        "params": params,
    }
