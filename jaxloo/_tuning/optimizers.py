"""An optax optimiser as a method. It sees the log of the score, so one learning rate suits any units."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxloo._core.compiled import jit
from jaxloo._core.precision import eps
from jaxloo._core.tree import fetched
from jaxloo._scores.ranges import Box
from jaxloo._tuning.descent import Descent, Point, Step, blocked, is_better
from jaxloo._tuning.surface import Surface

_MISMATCHES = (TypeError, ValueError, AttributeError, IndexError, AssertionError)
_LOG_UNIT = 1e-4  # of the first score: below this the log gives way to a straight line through zero
_ROUNDING_ULPS = 100  # in a slope
LEVEL_SLOPE = 1e-5  # of the score's log: a first-order method may use up its steps on the digits beyond


class State(NamedTuple):
    inner: optax.OptState
    slow: Array | None  # the slow parameters, if it is a `lookahead`
    unit: Array  # NaN until the first score is known


@dataclasses.dataclass(frozen=True)
class Optax:
    optimizer: optax.GradientTransformation
    flat: float = 1e-8  # the slope of the score's log at which to stop

    takes_differences: ClassVar[bool] = False

    def start(self, surface: Surface, x: Array, box: Box) -> State:
        return _start(self, surface, x, box)

    def step(self, surface: Surface, x: Array, box: Box, state: State, best: Point) -> Step:
        step = _step(self, surface, x, box, state)
        point, change, stationary = fetched((step.point, step.change, step.converged))
        return Step(point, change, step.state, stationary & is_better(point, best, stationary))

    def conclude(self, descent: Descent, x: Array, box: Box, state: State) -> Descent:
        x, score, gradient = descent.best
        level = (abs(gradient) <= max(self.least_slope(x), LEVEL_SLOPE) * abs(score)) | blocked(x, gradient, box)
        return descent._replace(converged=descent.converged | (level.all() & (abs(score) < np.inf)))

    def least_slope(self, x: Array) -> float:
        return max(self.flat, _ROUNDING_ULPS * eps(x))


def read_optimizer(optimizer: object, **options: float) -> Optax:
    if not isinstance(optimizer, optax.GradientTransformation):
        raise TypeError(f"optimizer must be an optax optimiser such as optax.adam(0.1), but is {optimizer!r}.")
    return Optax(optimizer, **options)


@contextlib.contextmanager
def _inside_optax() -> Iterator[None]:
    """Its code needs NumPy's rules of promotion, and its errors need explaining."""
    try:
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            yield
    except _MISMATCHES as error:
        raise TypeError(
            "optimizer cannot step a vector of log λ from the score and its derivatives alone; "
            f"use another, such as optax.adam(0.1) or optax.lbfgs(). It raised {error!r}."
        ) from error


def _is_lookahead(optimizer: optax.GradientTransformation, x: Array) -> bool:
    with contextlib.suppress(*_MISMATCHES):  # a user's own may take nothing but an array
        return isinstance(jax.eval_shape(optimizer.init, optax.LookaheadParams.init_synced(x)), optax.LookaheadState)
    return False


@jit("method")
def _start(method: Optax, surface: Surface, x: Array, box: Box) -> State:
    lookahead = _is_lookahead(method.optimizer, x)
    with _inside_optax():
        inner = method.optimizer.init(optax.LookaheadParams.init_synced(x) if lookahead else x)
    state = State(inner, x if lookahead else None, jnp.array(np.nan, x.dtype))
    # Some optimisers change their state's types in the first step.
    later = jax.eval_shape(functools.partial(_step, method), surface, x, box, state).state
    return jax.tree.map(lambda a, b: jnp.asarray(a, b.dtype), state, later)


@jit("method")
def _step(method: Optax, surface: Surface, x: Array, box: Box, state: State) -> Step:
    value, gradient = jax.value_and_grad(surface.score)(x)
    unit = jnp.where(jnp.isnan(state.unit), _LOG_UNIT * jnp.abs(value) + jnp.finfo(x.dtype).tiny, state.unit)

    def log_score(x: Array, obj_fn: object = None) -> Array:  # a line search passes obj_fn on
        """Up to a constant, and smooth through zero."""
        inside = jnp.where(x < box[0], box[0], jnp.where(x > box[1], box[1], x))
        return jnp.arcsinh(surface.score(inside) / unit)

    slope = jnp.where(blocked(x, gradient, box), 0, gradient / jnp.hypot(value, unit))
    extras = {"value": jnp.arcsinh(value / unit), "grad": slope, "obj_fn": log_score, "value_fn": log_score}
    params = x if state.slow is None else optax.LookaheadParams(fast=x, slow=state.slow)
    with _inside_optax():
        updates, inner = optax.with_extra_args_support(method.optimizer).update(slope, state.inner, params, **extras)
        change, slow = (updates, None) if state.slow is None else (updates.fast, state.slow + updates.slow)
        if change.shape != x.shape:
            raise ValueError(f"a step of shape {change.shape} for parameters of shape {x.shape}")
    change, steepest = change.astype(x.dtype), jnp.max(jnp.abs(slope))
    # A line search stalls once rounding hides the gains, which is at about the root of the precision.
    stalled = jnp.all(x + change == x) & (steepest <= _ROUNDING_ULPS * math.sqrt(eps(x)))
    stationary = (steepest <= method.least_slope(x)) | stalled
    return Step(Point(x, value, gradient), change, State(inner, slow, unit), stationary)
