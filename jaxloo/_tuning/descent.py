"""The one loop that steps a method downhill, keeps the best point and decides when to stop."""

from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
from jax import Array

from jaxloo._core.control import updated, while_loop
from jaxloo._core.precision import eps
from jaxloo._core.progress import count_step
from jaxloo._core.tree import Tree, namespace, select, static
from jaxloo._core.types import PyTree
from jaxloo._scores.ranges import Box
from jaxloo._tuning.surface import Surface

_TIE_ULPS = 64  # scores this close differ only by rounding


class History(NamedTuple):
    """`log_lam` and `score` at each step, along a leading axis. Entries past `.steps` are NaN."""

    log_lam: Array
    score: Array


class Point(NamedTuple):
    x: Array
    score: Array
    gradient: Array


class Descent(NamedTuple):
    best: Point
    converged: Array
    steps: Array  # counting those of earlier descents
    history: History | None
    plateau: Array  # per coordinate, ∓1 if it came to rest on the plateau at that end, else 0


class Step(NamedTuple):
    point: Point  # where the method stood
    change: Array  # to the next x
    state: PyTree
    converged: Array


class Method(Protocol):
    """A way of going downhill. It is hashable, and is written against `namespace`."""

    takes_differences: ClassVar[bool]  # whether it can do without autodiff, where the surface can

    def start(self, surface: Any, x: Array, box: Box) -> PyTree:
        """Its state."""

    def step(self, surface: Any, x: Array, box: Box, state: PyTree, best: Point) -> Step: ...

    def conclude(self, descent: Descent, x: Array, box: Box, state: PyTree) -> Descent:
        """The last word on where the descent ended and whether it converged. `x` is where it would have gone next."""


class Settings(Tree):
    bar: Array | None  # as from `step_counter`
    method: Method = static()
    max_steps: int = static()
    history: bool = static()


class _Loop(NamedTuple):
    x: Array
    state: PyTree
    descent: Descent
    going: Array


def not_started(x: Array, settings: Settings) -> Descent:
    xp, history = namespace(x), None
    if settings.history:
        history = History(*(xp.full((settings.max_steps, *shape), np.nan, x.dtype) for shape in (x.shape, ())))
    best = Point(x, xp.asarray(np.inf, x.dtype), xp.zeros_like(x))
    return Descent(best, xp.asarray(False), xp.asarray(0, np.int32), history, xp.zeros(x.shape, np.int32))


def blocked(x: Array, gradient: Array, box: Box) -> Array:
    """The coordinates that stand at an edge of the box, with the score falling beyond it."""
    return ((x <= box[0]) & (gradient > 0)) | ((x >= box[1]) & (gradient < 0))


def is_better(point: Point, best: Point, stationary: Array) -> Array:
    """A stationary point that is no worse, up to rounding, is the better answer."""
    slack = namespace(point).where(stationary, _TIE_ULPS * eps(point.x) * abs(point.score), 0)
    return point.score < best.score + slack


def descend(
    surface: Surface, start: Array, box: Box, settings: Settings, earlier: Descent, wanted: Array | bool = True
) -> Descent:
    """Descend from `start`, carrying on the count of steps and the history. Unless it is `wanted`, take no step."""
    xp, method = namespace(start), settings.method

    def advance(loop: _Loop) -> _Loop:
        best, _, steps, history, plateau = loop.descent
        point, change, state, converged = method.step(surface, loop.x, box, loop.state, best)
        shown = point.score + surface.offset
        count_step(settings.bar, shown)
        history = history and History(updated(history.log_lam, steps, point.x), updated(history.score, steps, shown))
        best = select(is_better(point, best, converged), point, best)
        moved = xp.clip(loop.x + change, *box)
        stuck = ~xp.isfinite(best.score) | ~xp.isfinite(moved).all()
        return _Loop(moved, state, Descent(best, converged & ~stuck, steps + 1, history, plateau), ~converged & ~stuck)

    fresh = not_started(start, settings)._replace(steps=earlier.steps, history=earlier.history)
    loop = _Loop(start, method.start(surface, start, box), fresh, xp.asarray(wanted))
    loop = while_loop(lambda loop: loop.going & (loop.descent.steps < settings.max_steps), advance, loop)
    return method.conclude(loop.descent, loop.x, box, loop.state)
