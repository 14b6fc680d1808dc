"""`tune`, and who drives its search: Python for an eager call, and XLA under a transformation."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jaxloo._contract.model import Model
from jaxloo._contract.smoother import Smoother
from jaxloo._core.chunks import chunk_length
from jaxloo._core.closures import hoisted
from jaxloo._core.compiled import jit
from jaxloo._core.platforms import on_cpus
from jaxloo._core.precision import answer, is_untransformed, narrowed
from jaxloo._core.progress import step_counter
from jaxloo._core.tree import fetched, namespace
from jaxloo._core.types import ArrayLike, Numbers
from jaxloo._inputs.options import check_count, check_flag
from jaxloo._scores.built_in import Criterion
from jaxloo._scores.criteria import gcv
from jaxloo._scores.dispatch import map_targets, only_target, read_log_lam
from jaxloo._scores.objective import Objective, criterion_name, padded_pair, read_objective
from jaxloo._scores.ranges import Ranges, check_penalised, ranges_of
from jaxloo._tuning.descent import Descent, Method, Settings
from jaxloo._tuning.many_penalties import search_many_penalties
from jaxloo._tuning.newton import Newton
from jaxloo._tuning.one_penalty import search_one_penalty
from jaxloo._tuning.optimizers import read_optimizer
from jaxloo._tuning.result import Fields, Tuned, report
from jaxloo._tuning.search import Search
from jaxloo._tuning.surface import mean_score

_FEW_TARGETS = 16  # so few are searched one by one in less time than a batched search takes to compile
_TARGET_FOOTPRINTS = 8  # what a target's search holds, in solutions
_MOST_SLOW_SEARCHES = 32  # with several penalties, in one call on a CPU, which Ctrl-C cannot interrupt


def tune(
    smoother: Smoother,
    criterion: Criterion = gcv,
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
        criterion: any function `(smoother, log_lam) -> score`. Further keywords are passed on to it.
        optimizer: an optax `GradientTransformation`. It sees the log of the score, so one learning rate
            suits any units. The default is Newton's method.
        init: descend from this log λ, and search nowhere else.
        max_steps: the most steps to take, over all descents.
        per_target: give each target its own λ. By default they share one, for their mean score.
        history: record every step.
        progress: show a tqdm bar.

    Returns:
        A `Tuned`. `grad` passes through it by implicit differentiation.

    >>> import jaxloo as jl
    >>> best = jl.tune(jl.ridge([[-1], [0], [1]], [0, 1, 3]))
    >>> round(float(best.lam), 3), bool(best.converged)
    (0.077, True)
    """
    check_penalised(smoother, "tune")
    smoother = smoother.prepared()
    objective = read_objective(smoother, criterion, keywords)
    per_target = check_flag("per_target", per_target) and not smoother.one_target
    if init is not None:
        init = read_log_lam(smoother, init, "init")
        if init.ndim == 2 and not per_target:
            raise ValueError("init gives each target its own start, which needs per_target=True.")
        if per_target:
            init = namespace(init).broadcast_to(init, (smoother.response.y.shape[1], smoother.penalty_count))
    method = Newton() if optimizer is None else read_optimizer(optimizer)
    drive = _eagerly if is_untransformed() else _traced
    with reading_settings(method, max_steps, history, progress) as settings:
        fields = answer(smoother.dtype, lambda: drive(smoother, objective, init, settings, per_target))
    return Tuned(**fields, smoother=smoother, criterion_name=criterion_name(criterion))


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


def minimise_as_constant(search: Search, start: Array | None) -> Descent:
    """Under a trace. No derivative may reach its loops, not even through what a criterion closes over."""
    search, start = lax.stop_gradient((search, start))
    run, closed_over = hoisted(lambda: minimise(search, start))
    return lax.stop_gradient(run(lax.stop_gradient(closed_over)))


@jit("per_target")
def _traced(smoother: Model, objective: Objective, init: Array | None, settings: Settings, per_target: bool) -> Fields:
    smoother, objective = narrowed((smoother, objective))
    init, ranges = None if init is None else init.astype(smoother.dtype), ranges_of(smoother)
    if per_target:
        targets = jnp.arange(smoother.response.y.shape[1])
        return _steps_first(_targets(smoother, objective, targets, init, ranges, settings, implicit=True))
    surface = mean_score(smoother, objective)
    return report(surface, minimise_as_constant(Search(surface, ranges, settings), init), ranges, implicit=True)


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
        surface = mean_score(target, objective, smoother.costs)
        return report(surface, minimise_as_constant(Search(surface, ranges, settings), start), ranges, implicit)

    return map_targets(one, smoother, targets, starts, footprint=_TARGET_FOOTPRINTS * smoother.costs.footprint)


@np.errstate(all="ignore")
def _eagerly(smoother: Model, objective: Objective, init: Array | None, settings: Settings, per_target: bool) -> Fields:
    smoother, objective = padded_pair(smoother, objective)
    ranges = ranges_of(smoother)
    smoother, objective = jax.device_put((smoother, objective))

    def one(target: Model, start: Array | None) -> Fields:
        surface = mean_score(target, objective, smoother.costs)
        return report(surface, minimise(Search(surface, ranges, settings), start), ranges, implicit=False)

    if not per_target:
        return one(smoother, init)

    count, size = smoother.response.y.shape[1], _targets_at_once(smoother)

    def some(targets: np.ndarray) -> Fields:
        starts = None if init is None else init[targets]
        if size > 1:
            return fetched(_targets(smoother, objective, targets, starts, ranges, settings, implicit=False))
        fields = one(only_target(smoother, targets[0]), None if starts is None else starts[0])
        return jax.tree.map(lambda a: a[None], fields)

    chunks = np.minimum(np.arange(count + -count % size, dtype=np.int32), count - 1).reshape(-1, size)
    return _steps_first(jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *map(some, chunks)))


def _targets_at_once(smoother: Model) -> int:
    """For an eager call: as many as memory allows, in even chunks."""
    count, cpu = smoother.response.y.shape[1], on_cpus(smoother.response.y)
    most = chunk_length(_TARGET_FOOTPRINTS * smoother.costs.footprint, cpu)
    most = min(most, _MOST_SLOW_SEARCHES) if cpu and smoother.penalty_count > 1 else most
    return 1 if count <= _FEW_TARGETS else -(-count // -(-count // most))


def _steps_first(fields: Fields) -> Fields:
    """The histories of many targets keep their leading axis for the steps."""
    return {**fields, "history": jax.tree.map(lambda a: a.swapaxes(0, 1), fields["history"])}
