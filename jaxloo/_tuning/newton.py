"""The default optimiser: a damped Newton method in a box, as an optax transformation."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from jaxloo._core.precision import eps
from jaxloo._core.tree import select
from jaxloo._linalg import lapack
from jaxloo._linalg.arithmetic import divide

_LONGEST_STEP = 4.0


class NewtonState(NamedTuple):
    params: Array  # the last point that lowered the objective
    value: Array
    gradient: Array
    direction: Array  # Newton's step from there
    stretch: Array  # per coordinate, for crossing plateaus
    fraction: Array  # of the step, after backtracking
    cornered: Array  # whether a step has met an undefined score since the last full one
    finished: Array


def _init(params: Array) -> NewtonState:
    zero, one = jnp.zeros_like(params), jnp.ones((), params.dtype)
    return NewtonState(params, jnp.inf * one, zero, zero, zero + 1, one, jnp.array(False), jnp.array(False))


def blocked(x: Array, gradient: Array, box: tuple[Array, Array]) -> Array:
    return ((x <= box[0]) & (gradient > 0)) | ((x >= box[1]) & (gradient < 0))


def _direction(gradient: Array, hessian: Array, free: Array) -> Array:
    """Newton's step on the free coordinates, with negative curvature made positive."""
    gradient = jnp.where(free, gradient, 0)
    # Damping by |gradient| bounds each step by the same length whatever the coordinate's scale,
    # and vanishes at the optimum, so convergence stays quadratic.
    damping = jnp.abs(gradient) / (2 * _LONGEST_STEP)
    curvature = jnp.abs(jnp.diagonal(hessian)) + damping
    if len(gradient) == 1:
        return -divide(gradient, curvature)
    scale = divide(1.0, jnp.sqrt(curvature), free & (curvature > 0))
    values, vectors = lapack.eigh(scale[:, None] * hessian * scale)
    positive = (vectors * jnp.maximum(jnp.abs(values), eps(values) ** 0.5)) @ vectors.T
    _, root = lapack.cholesky(positive + jnp.diag(damping * scale**2))
    return -scale * (root @ ((scale * gradient) @ root))


def _update(
    gradient: Array,
    state: NewtonState,
    params: Array,
    *,
    value: Array,
    hessian: Array,
    box: tuple[Array, Array],
    thrifty: bool,
    **_: Any,
) -> tuple[Array, NewtonState]:
    low, high = box
    noise = 16 * eps(value) * jnp.abs(value)
    accepted = (value <= state.value + noise) & jnp.isfinite(value) & jnp.all(jnp.isfinite(hessian))

    free = ~blocked(params, gradient, box)
    direction = _direction(gradient, hessian, free)
    inwards = direction * (low + high - 2 * params) > 0
    # On a plateau the objective is an exponential, where every Newton step has length 1.
    creeping = (direction * state.direction > 0.5) & (jnp.abs(jnp.abs(direction) - 1) < 0.3) & ~inwards
    stretch = jnp.where(creeping & (direction * gradient < 0), jnp.minimum(3 * state.stretch, 9), 1)
    onwards = NewtonState(
        params, value, gradient, direction, stretch, jnp.minimum(2 * state.fraction, 1), state.cornered, state.finished
    )
    stretched = jnp.any(state.stretch > 1)
    back = state._replace(stretch=jnp.ones_like(params), fraction=jnp.where(stretched, 1, 0.25) * state.fraction)
    cornered = jnp.where(accepted & (state.fraction == 1), False, state.cornered | ~jnp.isfinite(value))
    state = select(accepted, onwards, back)._replace(cornered=cornered)

    limited = jnp.clip(state.direction, -_LONGEST_STEP, _LONGEST_STEP)
    scaled = state.direction * jnp.minimum(1, _LONGEST_STEP / jnp.max(jnp.abs(state.direction)))
    step = state.fraction * state.stretch * jnp.where(state.fraction == 1, limited, scaled)
    target = jnp.clip(state.params + step, low, high)

    # One penalty is located by its step alone. Several have valleys too flat for that to be worth it.
    worthwhile = max(1e-10, 2 * eps(value)) if len(params) > 1 else 1e-4 * eps(value)
    gain = jnp.sum(jnp.abs(state.gradient * (target - state.params)))
    leaving_plateau = accepted & jnp.any(inwards & (jnp.abs(step) > 0.3))
    settled = (gain <= worthwhile * jnp.abs(state.value)) & ~(leaving_plateau & (gain > noise / 16))
    # A full step of length d leaves an error of about d².
    short = jnp.where(thrifty & (state.fraction == 1), 0.008, eps(value) ** (1 / 3))
    finished = settled | (jnp.max(jnp.abs(target - state.params)) <= short)
    return target - params, state._replace(finished=finished)


NEWTON = optax.GradientTransformationExtraArgs(_init, _update)
