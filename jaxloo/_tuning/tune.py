"""`tune`, and who drives its search: Python for an eager call, and XLA under a transformation."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxloo._contract.model import Model, check_model
from jaxloo._contract.smoother import Smoother
from jaxloo._core.chunks import chunk_length
from jaxloo._core.closures import as_constant
from jaxloo._core.compiled import jit
from jaxloo._core.control import updated
from jaxloo._core.platforms import on_cpus
from jaxloo._core.precision import answer, is_untransformed, narrowed, scope_for
from jaxloo._core.progress import step_counter
from jaxloo._core.tree import fetched, is_numpy, namespace
from jaxloo._core.types import ArrayLike, Numbers
from jaxloo._inputs.options import check_count, check_flag
from jaxloo._scores.built_in import Criterion
from jaxloo._scores.criteria import default_criterion
from jaxloo._scores.dispatch import map_targets, only_target, read_log_lam
from jaxloo._scores.objective import Objective, criterion_name, padded_pair, read_objective
from jaxloo._scores.ranges import Ranges, check_penalised, ranges_of
from jaxloo._tuning.descent import Descent, Method, Settings
from jaxloo._tuning.many_penalties import search_many_penalties
from jaxloo._tuning.newton import Newton
from jaxloo._tuning.one_penalty import search_one_penalty
from jaxloo._tuning.optimizers import read_optimizer
from jaxloo._tuning.result import Fields, Tuned, report, without_parameters
from jaxloo._tuning.search import Search, search_for
from jaxloo._tuning.shared import search_together
from jaxloo._tuning.surface import mean_score

_FEW_TARGETS = 16  # so few are searched one by one in less time than a batched search takes to compile
_TARGET_FOOTPRINTS = 8  # what a target's search holds, in solutions
_MOST_SLOW_SEARCHES = 32  # with several penalties, in one call on a CPU, which Ctrl-C cannot interrupt


def tune(
    smoother: Smoother,
    criterion: Criterion | None = None,
    *,
    optimizer: optax.GradientTransformation | None = None,
    init: ArrayLike = None,
    max_steps: int = 1000,
    per_target: bool = False,
    history: bool = False,
    progress: bool = False,
    **keywords: Any,
) -> Tuned:
    """Find the log λ that minimises a criterion, with no grid to choose.

    Args:
        smoother: what to tune.
        criterion: any function `(smoother, log_lam) -> score`. Further keywords are passed on to it. The default is
            `gcv`; under a family it is `loo`, or `reml` if the family has a parameter to estimate.
        optimizer: an optax `GradientTransformation`. It sees the log of the score, so one learning rate
            suits any units. The default is Newton's method.
        init: descend from this log λ, and search nowhere else.
        max_steps: the most steps to take, over all descents.
        per_target: give each target its own λ. By default they share one, for their mean score. Many targets of
            a dense model share their decompositions, and `max_steps` then limits the ratios between the penalties.
        history: record every step.
        progress: show a tqdm bar.

    Returns:
        A `Tuned`. `grad` passes through it by implicit differentiation.

    >>> import jaxloo as jl
    >>> best = jl.tune(jl.ridge([[-1], [0], [1]], [0, 1, 3]))
    >>> round(float(best.lam), 3), bool(best.converged)
    (0.077, True)
    """
    check_model(smoother)
    smoother, criterion = smoother.prepared(), criterion or default_criterion(smoother)
    searched = smoother.with_free_parameters()
    check_penalised(searched, "tune")
    objective_of = functools.partial(read_objective, smoother, criterion, keywords)
    if searched is not smoother and not objective_of(trial=False).is_likelihood:
        raise ValueError("Only reml can estimate the family's parameter, since deviances at two values do not compare.")
    per_target = check_flag("per_target", per_target) and not smoother.one_target
    if init is not None:
        init = read_log_lam(smoother, init, "init")
        if init.ndim == 2 and not per_target:
            raise ValueError("init gives each target its own start, which needs per_target=True.")
        xp, k = namespace(init), searched.penalty_count
        init = xp.pad(init, [(0, 0), (0, k - init.shape[-1])][-init.ndim :])
        init = xp.broadcast_to(init, (smoother.response.y.shape[1], k)) if per_target else init
    method = Newton() if optimizer is None else read_optimizer(optimizer)
    drive = _eagerly if is_untransformed() else _traced
    may_share = per_target and is_untransformed() and optimizer is None and init is None and not history
    with reading_settings(method, max_steps, history, progress) as settings, scope_for(smoother.dtype):
        shared = _together(searched, objective_of(trial=False), settings) if may_share else None
        fields, warm = (shared, None) if shared else drive(searched, objective_of(), init, settings, per_target)
        if searched is not smoother:
            fields, warm = without_parameters(fields, smoother), searched.fixed_at(fetched(fields["log_lam"]))
    fields = answer(smoother.dtype, lambda: fields)
    search = "shared" if shared else "separate" if per_target else "single"
    return Tuned(**fields, smoother=warm or smoother, criterion_name=criterion_name(criterion), search=search)  # type: ignore[arg-type]


@contextlib.contextmanager
def reading_settings(method: Method, max_steps: int, history: bool, progress: bool) -> Iterator[Settings]:
    max_steps, history = check_count("max_steps", max_steps, 1), check_flag("history", history)
    with step_counter(check_flag("progress", progress)) as bar:
        yield Settings(method=method, max_steps=max_steps, history=history, bar=bar)


def minimise(search: Search, start: Array | None) -> Descent:
    """Descend from `start`, or search the whole box if there is none."""
    if not search.surface.objective.has_natural_zero:
        search = search.without_offset()
    if start is not None:
        return search.descend(namespace(search.box).clip(start, *search.box), search.blank())
    return (search_one_penalty if len(search.box[0]) == 1 else search_many_penalties)(search)


def _searched(search: Search, objective: Objective, start: Array | None, implicit: bool) -> Fields:
    return report(search.surface, objective, minimise_as_constant(search, start), search.ranges, implicit)


def minimise_as_constant(search: Search, start: Array | None) -> Descent:
    return minimise(search, start) if is_numpy(search.ranges) else as_constant(minimise, search, start)


@jit("per_target")
def _traced(
    smoother: Model, objective: Objective, init: Array | None, settings: Settings, per_target: bool
) -> tuple[Fields, Model | None]:
    smoother, objective = narrowed((smoother, objective))
    init, ranges = None if init is None else init.astype(smoother.dtype), ranges_of(smoother)
    if per_target:
        targets = jnp.arange(smoother.response.y.shape[1])
        return _steps_first(_targets(smoother, objective, targets, init, ranges, settings, implicit=True)), None
    return _searched(search_for(smoother, objective, ranges, settings), objective, init, implicit=True), None


@jit("implicit")
def _targets(
    smoother: Model,
    objective: Objective,
    targets: Numbers,
    starts: Array | None,
    ranges: Ranges,
    settings: Settings,
    implicit: bool,
) -> Fields:
    """These targets' searches, which advance together."""

    def one(target: Model, start: Array | None) -> Fields:
        return _searched(search_for(target, objective, ranges, settings, smoother.costs), objective, start, implicit)

    return map_targets(one, smoother, targets, starts, footprint=_TARGET_FOOTPRINTS * smoother.costs.footprint)


def _together(smoother: Model, objective: Objective, settings: Settings) -> Fields | None:
    """The shared search, and separate ones for any targets whose best λ it cannot resolve."""
    if (found := search_together(smoother, objective, settings)) is None:
        return None
    fields, left = found
    if len(left):
        response = jax.tree.map(lambda a: a[..., left], fetched(smoother.response))
        apart, _ = _eagerly(smoother.replace(response=response), objective, None, settings, per_target=True)
        fields = jax.tree.map(lambda a, b: updated(a, left, b), fields, fetched(apart))
    return fields


@np.errstate(all="ignore")
def _eagerly(
    smoother: Model, objective: Objective, init: Array | None, settings: Settings, per_target: bool
) -> tuple[Fields, Model | None]:
    """Also the smoother with its fit as a start, if that is of use."""
    surface, is_padded = mean_score(smoother, objective), False
    if per_target or not (surface.in_numpy and surface.by_differences and settings.method.takes_differences):
        padded, objective = padded_pair(smoother, objective)
        is_padded = padded is not smoother
        # `device_put` refuses an array that is spread over several processes.
        smoother, objective = jax.tree.map(
            lambda leaf: leaf if isinstance(leaf, Array) else jax.device_put(leaf), (padded, objective)
        )
    ranges = ranges_of(smoother)

    if not per_target:
        search = search_for(smoother, objective, ranges, settings)
        fields = _searched(search, objective, init, implicit=False)
        warm = search.surface.near(np.ravel(fields["log_lam"])).smoother  # type: ignore[arg-type]
        return fields, None if is_padded or warm is smoother else warm

    count, size = smoother.response.y.shape[1], _targets_at_once(smoother)

    def some(targets: np.ndarray) -> Fields:
        starts = None if init is None else init[targets]
        if size > 1:
            return fetched(_targets(smoother, objective, targets, starts, ranges, settings, implicit=False))
        search = search_for(only_target(smoother, targets[0]), objective, ranges, settings, smoother.costs)
        fields = _searched(search, objective, None if starts is None else starts[0], implicit=False)
        return jax.tree.map(lambda a: a[None], fields)

    chunks = np.minimum(np.arange(count + -count % size, dtype=np.int32), count - 1).reshape(-1, size)
    return _steps_first(jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *map(some, chunks))), None


def _targets_at_once(smoother: Model) -> int:
    """For an eager call: as many as memory allows, in even chunks."""
    count, cpu = smoother.response.y.shape[1], on_cpus(smoother.response.y)
    most = chunk_length(_TARGET_FOOTPRINTS * smoother.costs.footprint, cpu)
    most = min(most, _MOST_SLOW_SEARCHES) if cpu and smoother.penalty_count > 1 else most
    return 1 if count <= _FEW_TARGETS else -(-count // -(-count // most))


def _steps_first(fields: Fields) -> Fields:
    """The histories of many targets keep their leading axis for the steps."""
    return {**fields, "history": jax.tree.map(lambda a: a.swapaxes(0, 1), fields["history"])}
