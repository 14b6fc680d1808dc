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
from jaxloo._core.compiled import jit
from jaxloo._core.precision import answer, cast, is_untransformed, narrowed
from jaxloo._core.tree import namespace, static
from jaxloo._core.types import ArrayLike, Numbers, PyTree
from jaxloo._inputs.arrays import read_numbers
from jaxloo._scores.built_in import Criterion
from jaxloo._scores.criteria import default_criterion
from jaxloo._scores.dispatch import read_log_lam
from jaxloo._scores.objective import Objective, criterion_name, read_objective
from jaxloo._scores.ranges import check_penalised, ranges_of
from jaxloo._tuning.descent import Settings, descend, not_started
from jaxloo._tuning.newton import Newton
from jaxloo._tuning.optimizers import LEVEL_SLOPE, read_optimizer
from jaxloo._tuning.result import Fields, Tuned, report
from jaxloo._tuning.search import off_plateaus, search_for
from jaxloo._tuning.surface import Surface, mean_score
from jaxloo._tuning.tune import minimise_as_constant, reading_settings

Build = Callable[[PyTree], Smoother]

_LBFGS = optax.lbfgs()
_ROOM = 10.0  # beyond the first smoother's range of log λ, since that moves with the parameters


class TunedJointly(Tuned):
    """A `Tuned` with the best `params` too. `.smoother` is built from them."""

    params: PyTree


class _Joint(Surface):
    """x is log λ, then the parameters, flattened."""

    objective: Objective
    like: PyTree  # parameters of the right structure
    build: Build = static()
    penalty_count: int = static()

    def params(self, x: Array) -> PyTree:
        return ravel_pytree(self.like)[1](x[self.penalty_count :])

    def score(self, x: Array) -> Array:
        smoother, log_lam = narrowed(self.build(self.params(x))), x[: self.penalty_count]
        return jnp.mean(self.objective(self.objective.prepared(smoother, log_lam), log_lam))


def tune_jointly(
    build: Build,
    params: PyTree,
    criterion: Criterion | None = None,
    *,
    optimizer: optax.GradientTransformation | None = None,
    init: ArrayLike = None,
    max_steps: int = 200,
    history: bool = False,
    progress: bool = False,
    **keywords: Any,
) -> TunedJointly:
    """Minimise criterion(build(params), log λ) over both, by a local descent.

    Args:
        build: makes a smoother from `params`. It is traced, so pass the same function to compile once.
        params: a pytree of starting values, all unconstrained; tune the log of a length scale.
        optimizer: an optax `GradientTransformation`. The default is L-BFGS.
        init: the log λ to start from. The default is the best one at the starting `params`.
        criterion, max_steps, history, progress: as for `tune`.

    Returns:
        A `TunedJointly`, which has no derivatives.

    >>> import jaxloo as jl, jax.numpy as jnp
    >>> x = jnp.linspace(0, 1, 20)
    >>> def build(power):
    ...     return jl.ridge((x[:, None] + 1) ** power, (x + 1) ** 3 + 0.001 * jnp.cos(50 * x))
    >>> round(float(jl.tune_jointly(build, 2.0).params), 1)
    3.0
    """
    if not callable(build):
        raise TypeError(f"build must be a function from params to a smoother, but is {build!r}.")
    params = jax.tree.map(_read_parameter, params)
    smoother = build(params)
    check_penalised(smoother, "tune_jointly")
    smoother, criterion = smoother.prepared(), criterion or default_criterion(smoother)
    objective = read_objective(smoother, criterion, keywords)
    init = None if init is None else read_log_lam(smoother, init, "init")
    if np.ndim(init) == 2:
        raise ValueError("init must be one log_lam for all targets; tune_jointly minimises their mean score.")
    method = read_optimizer(optimizer or _LBFGS, flat=LEVEL_SLOPE)
    drive = np.errstate(all="ignore")(_descend) if is_untransformed() else _traced_descent
    with reading_settings(method, max_steps, history, progress) as settings:
        fields = answer(smoother.dtype, lambda: drive(smoother, params, objective, init, settings, build=build))
    return TunedJointly(**fields, criterion_name=criterion_name(criterion))


def _read_parameter(leaf: ArrayLike) -> Numbers:
    numbers = read_numbers("params", leaf)
    return numbers if jnp.issubdtype(numbers.dtype, jnp.floating) else numbers.astype(float)


def _descend(
    smoother: Smoother, params: PyTree, objective: Objective, init: Array | None, settings: Settings, build: Build
) -> Fields:
    smoother, objective = narrowed((smoother, objective))
    ranges, k, params = ranges_of(smoother), smoother.penalty_count, cast(params, smoother.dtype)
    xp, (low, high) = namespace(ranges), ranges.box
    if init is None:
        search = search_for(smoother, objective, ranges, settings.replace(method=Newton(), history=False, bar=None))
        descent = minimise_as_constant(search, None)
        init = off_plateaus(descent.best.x, ranges.box)  # on one, λ would stay put while the parameters change

    flat = xp.concatenate([low[:0], *(xp.ravel(leaf) for leaf in jax.tree.leaves(params))])
    unbounded = xp.full_like(flat, np.inf)
    box = xp.concatenate([low - _ROOM, -unbounded]), xp.concatenate([high + _ROOM, unbounded])
    start = xp.clip(xp.concatenate([init.astype(low.dtype), flat]), *box)
    guarded = objective if smoother.family is None else objective.guarded()
    joint = _Joint(objective=guarded, like=jax.device_put(params), build=build, penalty_count=k)
    descent = descend(joint, start, box, settings, not_started(start, settings))

    params = _params(joint, descent.best.x)
    smoother = narrowed(build(params).prepared())
    descent = descent._replace(
        best=descent.best._replace(x=descent.best.x[:k]),
        history=descent.history and descent.history._replace(log_lam=descent.history.log_lam[:, :k]),
        plateau=descent.plateau[:k],
    )
    fields = report(mean_score(smoother, guarded), objective, descent, ranges_of(smoother), implicit=False)
    return {**fields, "smoother": smoother, "params": params}


_params = jit()(_Joint.params)
_traced_descent = jit("build")(_descend)
