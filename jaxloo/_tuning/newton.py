"""The default method: Newton's, damped, with backtracking, in a box.

Towards either end of the range a score is a constant plus a multiple of λ or of 1/λ. On such a plateau every
Newton step in log λ has length 1, which is how the method knows one, and crosses it in longer strides.
"""

import dataclasses
import math
from typing import ClassVar, NamedTuple

import numpy as np
from jax import Array

from jaxloo._core.precision import eps
from jaxloo._core.tree import namespace, select
from jaxloo._linalg import lapack
from jaxloo._linalg.arithmetic import diagonal, divide
from jaxloo._scores.ranges import Box
from jaxloo._tuning.descent import Descent, Point, Step, blocked
from jaxloo._tuning.surface import MeanScore

_LONGEST_STEP = 4.0  # in log λ
_BACKTRACKING = 4  # a step that fails is cut by this
_STRIDE_GROWTH, _LONGEST_STRIDE = 3, 9  # in Newton steps, across a plateau
_UNIT_STEP_SLACK = 0.3  # how far from 1 a step on a plateau may be, since other terms still show
_TAIL_STEP, _TAIL_SLACK = 0.9, 0.15  # at rest on a plateau, damping shortens the step of 1 to 8/9
_NOISE_ULPS = 16  # a score's rounding
_LEAST_GAIN = 1e-10  # relative; several penalties have valleys too flat for less to be worth a step
_LEAST_GAIN_IN_ULPS = 1e-4  # one penalty is located by its step, and goes on while the slope is more than rounding
_SHORT_STEP = 0.008  # where steps are expensive: a full step of length d leaves an error of about d²
_UNCHECKED_STEP = 0.1  # a last step that is shorter than this is taken without looking at the score


class State(NamedTuple):
    base: Point  # the last point that lowered the score
    direction: Array  # Newton's step from there
    stride: Array  # per coordinate, a multiple of that step
    fraction: Array  # of the step, after backtracking
    cornered: Array  # whether a step has met an undefined score since the last full one


@dataclasses.dataclass(frozen=True)
class Newton:
    takes_differences: ClassVar[bool] = True

    def start(self, surface: MeanScore, x: Array, box: Box) -> State:
        xp = namespace(x)
        zero, one = xp.zeros_like(x), xp.ones((), x.dtype)
        return State(Point(x, np.inf * one, zero), zero, zero + 1, one, xp.asarray(False))

    def step(self, surface: MeanScore, x: Array, box: Box, state: State, best: Point) -> Step:
        xp, (value, gradient, hessian) = namespace(x), surface.derivatives(x)
        point, noise = Point(x, value, gradient), _NOISE_ULPS * eps(x) * abs(value)
        accepted = (value <= state.base.score + noise) & xp.isfinite(value) & xp.isfinite(hessian).all()

        direction = _direction(gradient, hessian, ~blocked(x, gradient, box))
        inwards = direction * (box[0] + box[1] - 2 * x) > 0
        cornered = (state.cornered | ~xp.isfinite(value)) & ~(accepted & (state.fraction == 1))
        state = select(accepted, _onwards(state, point, direction, inwards), _back(state))._replace(cornered=cornered)

        step = _step(state)
        target = xp.clip(state.base.x + step, *box)
        move = target - state.base.x
        gain = abs(state.base.gradient * move).sum()
        worthwhile = max(_LEAST_GAIN, 2 * eps(x)) if len(x) > 1 else _LEAST_GAIN_IN_ULPS * eps(x)
        # Gains are tiny on a plateau, but grow with each step away from its end.
        leaving_plateau = accepted & (inwards & (abs(step) > _UNIT_STEP_SLACK)).any() & (gain > noise / _NOISE_ULPS)
        settled = (gain <= worthwhile * abs(state.base.score)) & ~leaving_plateau
        length = abs(move).max()
        short = (length <= eps(x) ** (1 / 3)) | ((length <= _SHORT_STEP) & (state.fraction == 1) & surface.expensive)
        return Step(point, target - x, state, settled | short)

    def conclude(self, descent: Descent, x: Array, box: Box, state: State) -> Descent:
        xp, base, converged = namespace(x), state.base, descent.converged & ~state.cornered
        # At rest, a long step towards an end means that the score is an exponential with nothing left to gain.
        outwards = state.direction * (2 * base.x - box[0] - box[1]) > 0
        tail = converged & outwards & (abs(abs(state.direction) - _TAIL_STEP) < _TAIL_SLACK) & (state.fraction == 1)
        # The step that showed convergence doubles the digits.
        best = base._replace(x=xp.where(converged & (abs(x - base.x) < _UNCHECKED_STEP), x, base.x))
        plateau = xp.where(tail, xp.sign(state.direction), 0).astype(np.int32)
        return descent._replace(best=best, converged=converged, plateau=plateau)


def _direction(gradient: Array, hessian: Array, free: Array) -> Array:
    """Newton's step on the free coordinates, with negative curvature made positive."""
    xp = namespace(gradient)
    gradient = xp.where(free, gradient, 0)
    # Damping by |gradient| bounds each step by the same length whatever the coordinate's scale,
    # and vanishes at the optimum, so convergence stays quadratic.
    damping = abs(gradient) / (2 * _LONGEST_STEP)
    curvature = abs(diagonal(hessian)) + damping
    if len(gradient) == 1:
        return -divide(gradient, curvature)
    scale = divide(1.0, xp.sqrt(curvature), free & (curvature > 0))
    values, vectors = lapack.eigh(scale[:, None] * hessian * scale[None])
    positive = (vectors * xp.maximum(abs(values), math.sqrt(eps(values)))[None]) @ vectors.T
    _, root = lapack.cholesky(positive + xp.diag(damping * scale**2))
    return -scale * (root @ ((scale * gradient) @ root))


def _onwards(state: State, point: Point, direction: Array, inwards: Array) -> State:
    """After a step that was accepted. A second step of length 1 towards the same end shows a plateau."""
    xp = namespace(direction)
    on_plateau = (direction * state.direction > 0.5) & (abs(abs(direction) - 1) < _UNIT_STEP_SLACK) & ~inwards
    longer = xp.minimum(_STRIDE_GROWTH * state.stride, _LONGEST_STRIDE)
    stride = xp.where(on_plateau & (direction * point.gradient < 0), longer, 1)
    return State(point, direction, stride, xp.minimum(2 * state.fraction, 1), state.cornered)


def _back(state: State) -> State:
    """After one that was not: try it without its strides, or else shorter."""
    xp = namespace(state)
    fraction = xp.where((state.stride > 1).any(), state.fraction, state.fraction / _BACKTRACKING)
    return state._replace(stride=xp.ones_like(state.stride), fraction=fraction)


def _step(state: State) -> Array:
    """A full step is limited in each coordinate. A shortened one keeps its direction, which is downhill."""
    xp = namespace(state)
    limited = xp.clip(state.direction, -_LONGEST_STEP, _LONGEST_STEP)
    scaled = state.direction * xp.minimum(1, _LONGEST_STEP / abs(state.direction).max())
    return state.fraction * state.stride * xp.where(state.fraction == 1, limited, scaled)
