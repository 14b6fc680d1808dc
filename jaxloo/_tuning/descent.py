"""The one loop that steps an optax optimiser, keeps the best point and decides when to stop."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloo._core.chunks import map_chunks
from jaxloo._core.precision import eps
from jaxloo._core.progress import count_step
from jaxloo._core.tree import Tree, select, static
from jaxloo._tuning.newton import NEWTON, NewtonState, blocked
from jaxloo._tuning.optimizers import start_optimizer, step_optimizer

Scalar = Callable[[Array], Array]
Box = tuple[Array, Array]


class History(NamedTuple):
    """`log_lam` and `score` at each step, along a leading axis. Entries past `.steps` are NaN."""

    log_lam: Array
    score: Array


class Settings(Tree):
    bar: Array | None
    offset: Array | None = None  # taken from the score for the search, and put back in what is shown
    optimizer: Any = static()
    max_steps: int = static()
    history: bool = static()
    thrifty: bool = static()  # whether each score is so dear that scans are coarser and descents stop sooner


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


def not_started(x: Array, settings: Settings) -> Descent:
    blank = jnp.full((settings.max_steps, len(x) + 1), jnp.nan, x.dtype)
    best = Point(x, jnp.array(jnp.inf, x.dtype), jnp.zeros_like(x))
    return Descent(
        best,
        jnp.array(False),
        jnp.int32(0),
        History(blank[:, 1:], blank[:, 0]) if settings.history else None,
        jnp.zeros(x.shape, jnp.int32),
    )


def derivatives(function: Scalar, x: Array, footprint: int | None) -> tuple[Array, Array, Array]:
    """Value, gradient and Hessian. If each row of that holds `footprint` numbers, they go through in chunks."""
    if len(x) == 1:
        # Forward mode stores nothing, which matters for smoothers that scan over the rows.
        one = jnp.ones_like(x)
        (value, slope), (_, curvature) = jax.jvp(lambda x: jax.jvp(function, (x,), (one,)), (x,), (one,))
        return value, slope[None], curvature[None, None]

    if footprint is not None:
        (value, gradient), product = jax.linearize(jax.value_and_grad(function), x)
        rows = jnp.eye(len(x), dtype=x.dtype)
        return value, gradient, map_chunks(lambda row: product(row)[1], rows, footprint=footprint)

    def with_gradient(x: Array) -> tuple[Array, tuple[Array, Array]]:
        value, gradient = jax.value_and_grad(function)(x)
        return gradient, (value, gradient)

    hessian, (value, gradient) = jax.jacfwd(with_gradient, has_aux=True)(x)
    return value, gradient, hessian


def differences(function: Scalar, x: Array, footprint: int) -> tuple[Array, Array, Array]:
    """Value, gradient and Hessian in one variable, from three values."""
    h = 0.005 if x.dtype == jnp.float64 else 0.25
    below, value, above = map_chunks(function, x + jnp.array([[-h], [0], [h]], x.dtype), footprint=footprint)
    return value, ((above - below) / (2 * h))[None], (((above - value) + (below - value)) / h**2)[None, None]


def descend(
    score: Scalar,
    second_order: Any,
    start: Array,
    box: Box,
    earlier: Descent,
    settings: Settings,
    wanted: Array | bool = True,
    flat: float = 1e-8,
) -> Descent:
    """Descend from `start`, until the slope of the score's log is below `flat`, or Newton's method converges.

    That method takes the score's value, gradient and Hessian from `second_order(x)`. Unless the descent is
    `wanted`, it takes no step.
    """
    optimizer, flat = settings.optimizer, max(flat, 100 * eps(start))

    def newton_step(x: Array, state: Any, unit: Array) -> tuple[Point, Array, Any, Array, Array]:
        value, gradient, hessian = second_order(x)
        updates, state = NEWTON.update(
            gradient, state, x, value=value, hessian=hessian, box=box, thrifty=settings.thrifty
        )
        return Point(x, value, gradient), updates, state, unit, state.finished

    def optax_step(x: Array, state: Any, unit: Array) -> tuple[Point, Array, Any, Array, Array]:
        value, gradient = jax.value_and_grad(score)(x)
        unit = jnp.where(jnp.isnan(unit), 1e-4 * jnp.abs(value) + jnp.finfo(x.dtype).tiny, unit)

        def normalised(x: Array) -> Array:
            """The log of the score, up to a constant, but smooth through zero."""
            inside = jnp.where(x < box[0], box[0], jnp.where(x > box[1], box[1], x))
            return jnp.arcsinh(score(inside) / unit)

        slope = jnp.where(blocked(x, gradient, box), 0, gradient / jnp.hypot(value, unit))
        updates, state = step_optimizer(optimizer, state, x, jnp.arcsinh(value / unit), slope, normalised)
        # A line search stalls once rounding hides the gains, which is at about the root of the precision.
        stalled = jnp.all(x + updates == x) & (jnp.max(jnp.abs(slope)) <= 100 * eps(x) ** 0.5)
        return Point(x, value, gradient), updates, state, unit, (jnp.max(jnp.abs(slope)) <= flat) | stalled

    def step(carry: Any) -> Any:
        x, state, unit, found, _ = carry
        point, updates, state, unit, converged = (newton_step if optimizer is NEWTON else optax_step)(x, state, unit)
        shown = point.score if settings.offset is None else point.score + settings.offset
        count_step(settings.bar, shown)
        history = found.history and History(
            *(a.at[found.steps].set(b) for a, b in zip(found.history, (point.x, shown), strict=True))
        )
        # A stationary point that is no worse, up to rounding, is the better answer.
        slack = jnp.where(converged, 64 * eps(x) * jnp.abs(point.score), 0)
        better = point.score < found.best.score + slack
        best = select(better, point, found.best)
        moved = jnp.clip(x + updates, *box)
        stuck = ~jnp.isfinite(best.score) | ~jnp.all(jnp.isfinite(moved))
        converged = converged & ~stuck & (better | (optimizer is NEWTON))
        return moved, state, unit, Descent(best, converged, found.steps + 1, history, found.plateau), converged | stuck

    fresh = not_started(start, settings)._replace(steps=earlier.steps, history=earlier.history)
    state = NEWTON.init(start) if optimizer is NEWTON else start_optimizer(optimizer, start)
    carry = (start, state, jnp.array(jnp.nan, start.dtype), fresh, jnp.logical_not(wanted))
    carry = jax.tree.map(
        lambda a, b: jnp.asarray(a, b.dtype), carry, carry if optimizer is NEWTON else jax.eval_shape(step, carry)
    )
    last, state, _, found, _ = lax.while_loop(lambda c: ~c[4] & (c[3].steps < settings.max_steps), step, carry)
    if not isinstance(state, NewtonState):
        # A first-order method may use up its steps on the last few digits.
        x, score, gradient = found.best
        level = jnp.all((jnp.abs(gradient) <= max(flat, 1e-5) * jnp.abs(score)) | blocked(x, gradient, box))
        found = found._replace(converged=found.converged | (level & jnp.isfinite(score)))
    else:
        found = found._replace(converged=found.converged & ~state.cornered)
        # At rest, a long step towards an end means that the score is an exponential with nothing left to gain.
        outwards = state.direction * (2 * state.params - box[0] - box[1]) > 0
        tail = found.converged & outwards & (jnp.abs(jnp.abs(state.direction) - 0.9) < 0.15) & (state.fraction == 1)
        found = found._replace(plateau=jnp.where(tail, jnp.sign(state.direction), 0).astype(jnp.int32))
        # The step that showed convergence is too small to need checking, and doubles the digits.
        tiny = found.converged & (jnp.abs(last - state.params) < 0.1)
        found = found._replace(best=Point(jnp.where(tiny, last, state.params), state.value, state.gradient))
    return found
