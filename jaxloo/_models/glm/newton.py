"""Newton's method for a `Problem`, and the derivatives of its solution."""

import functools
import math
from typing import NamedTuple

import jax
import numpy as np
from jax import Array, lax

from jaxloo._core.chunks import any_in_batch
from jaxloo._core.closures import as_constant
from jaxloo._core.control import cond, stop_gradient, while_loop
from jaxloo._core.precision import eps, full_precision
from jaxloo._core.tree import is_numpy, namespace, select
from jaxloo._linalg.factorisations import inverted
from jaxloo._linalg.tolerances import tolerance
from jaxloo._models.glm.problem import Mode, Problem

_MOST_STEPS = 200  # on an exponential tail η moves by 1 in each, so this reaches any mean that a float can hold
_SUFFICIENT_DECREASE = 1e-4  # Armijo's share of what the slope promises
_NOISE_ULPS = 16  # in the objective
_SHORTEST_FRACTION = 2.0**-60  # of a step: from a mean of 1, a count of 1e18 needs this
_LEAST_DAMPING, _DAMPING_FACTOR = 1e-6, 100  # Levenberg's, for a Jacobian that is singular, as Huber's may be
_COLUMNS_PER_PASS = 64  # a new G costs a pass over B for each so many of its columns
_LARGE, _LARGE_GOAL = 10**6, 1e-8  # beyond so many numbers in B, this is how closely G must belong to the fit
_MOST_ROUNDING = 1e-2  # in J⁻¹; with more, a small step is chance and not convergence


class _State(NamedTuple):
    mode: Mode
    eta: Array
    size: Array  # of the last step, relative to η
    stale: Array  # whether the next step needs a new G
    damping: Array
    steps: Array
    converged: Array


def solve(problem: Problem, v: Array | None = None) -> Mode:
    """The fit, from zero or from `v`. It has no derivative."""
    return as_constant(_iterate, problem, v, None)


def solve_from(problem: Problem, near: Mode) -> Mode:
    """The same, from the fit at another λ."""
    return as_constant(_continue, problem, near)


def _continue(problem: Problem, near: Mode) -> Mode:
    """The old G gives the first step, and serves for as long as it converges fast."""
    first = inverted(problem.jacobian(near.gram))
    target = problem.multiply(near.gram, near.z) - problem.coordinates(problem.slopes(problem.link(near.z))[0])
    return _iterate(problem, problem.solve(near.gram, first, target), near._replace(inverse=first))


def _iterate(problem: Problem, v: Array | None, near: Mode | None) -> Mode:
    xp, origin = namespace(problem), problem.origin()
    one, unknowns = xp.ones((), problem.y.dtype), len(origin.inverse)
    floor, passes = math.sqrt(tolerance(one)), unknowns // _COLUMNS_PER_PASS
    goal = max(tolerance(one), _LARGE_GOAL if len(problem.y) * unknowns > _LARGE else 0)

    def relative(change: Array, eta: Array) -> Array:
        return abs(problem.counted(change)).max() / (abs(problem.counted(eta - problem.offset)).max() + problem.spread)

    def step(state: _State) -> _State:
        (v, z, *factors), eta, (g, c) = state.mode, state.eta, problem.slopes(state.eta)

        def factorised() -> list[Array]:
            gram = problem.gram(c)
            return [gram, inverted(problem.jacobian(gram, state.damping))]

        fresh = xp.asarray(True) if not passes else state.stale if xp is np else any_in_batch(state.stale)
        gram, newton = cond(fresh, factorised, lambda: factors) if passes else factorised()
        residual = problem.residual(g, v)
        dv = -problem.solve(gram, newton, residual)
        dz = problem.z_of(dv)
        change = problem.times(dz)
        size, points = relative(change, eta), ((v, z, eta), (dv, dz, change))
        fraction = cond(size <= floor, lambda: one, lambda: _line_search(problem, *points, g, residual))

        # Rounding may stop the steps from shrinking before they reach the goal.
        settled = (size <= goal) | ((size <= floor) & (size > state.size / 2))
        rate = xp.where(fresh, size, size / xp.minimum(state.size, 1))
        remaining = xp.log(goal / size) / xp.log(rate)
        moved = select(fraction > 0, (v + fraction * dv, z + fraction * dz, eta + fraction * change), (v, z, eta))
        eased = xp.where((state.damping > _LEAST_DAMPING**2) & ~settled, state.damping / _DAMPING_FACTOR, 0)
        failed = fresh & (fraction == 0)
        return _State(
            mode=Mode(moved[0], moved[1], gram, newton),
            eta=moved[2],
            size=size,
            stale=settled | (fraction < 1) | ~((rate < 1) & (remaining > 1) & (remaining < passes + 1)),
            damping=xp.where(failed, xp.maximum(_DAMPING_FACTOR * state.damping, _LEAST_DAMPING), eased),
            steps=state.steps + 1,
            converged=fresh & settled & (state.damping == 0),
        )

    no, eta = xp.asarray(False), problem.offset
    state = _State(origin, eta, np.inf * one, no, 0 * one, xp.asarray(0, np.int32), no)
    if v is not None:
        z = problem.z_of(v)
        warm = state._replace(mode=(near or origin)._replace(v=v, z=z), eta=problem.link(z))
        warm = warm._replace(stale=~no) if near is None else warm._replace(size=one)
        state = select(problem.deviance(warm.eta) + problem.penalty(v, z) <= problem.deviance(eta), warm, state)

    def going(state: _State) -> Array:
        return ~state.converged & (state.steps < _MOST_STEPS) & (state.damping < 1 / eps(one))

    end = while_loop(going, step, state)
    resolved = problem.rounding(end.mode.gram, end.mode.inverse) < _MOST_ROUNDING
    return end.mode._replace(inverse=xp.where(end.converged & resolved, end.mode.inverse, np.nan))


Point = tuple[Array, Array, Array]  # v, z and η


def _line_search(problem: Problem, point: Point, step: Point, g: Array, residual: Array) -> Array:
    """The longest of 1, ½, ¼, … of the step that lowers the objective enough, or 0."""
    xp = namespace(point)

    def objective(fraction: Array | float) -> Array:
        v, z, eta = (a + fraction * change for a, change in zip(point, step, strict=True))
        return problem.deviance(eta) + problem.penalty(v, z)

    start, slope = problem.deviance(point[2]) + problem.penalty(*point[:2]), 2 * (residual * step[1]).sum()
    noise = _NOISE_ULPS * eps(start) * (abs(start) + (abs(g) * (abs(problem.counted(point[2])) + problem.spread)).sum())

    def too_long(fraction: Array) -> Array:
        enough = objective(fraction) <= start + _SUFFICIENT_DECREASE * fraction * xp.minimum(slope, 0) + noise
        return ~enough & (fraction > 0)

    def halved(fraction: Array) -> Array:
        return xp.where(fraction > _SHORTEST_FRACTION, fraction / 2, 0)

    return while_loop(too_long, halved, xp.isfinite(slope).astype(start.dtype))


def with_derivatives(problem: Problem, mode: Mode) -> Array:
    """v, or NaN if it did not converge. Its derivatives of every order come from the equation that it solves."""
    v = mode.v + 0 * mode.inverse.sum()
    if is_numpy(v):
        return v
    constant, (v, _, gram, inverse) = stop_gradient((problem, mode._replace(v=v)))

    @full_precision
    def equation(v: Array) -> Array:
        return problem.residual(problem.slopes(problem.link(problem.z_of(v)))[0], v)

    @full_precision
    def forwards(_: object, right: Array) -> Array:
        return constant.solve(gram, inverse, right)

    def backwards(_: object, right: Array) -> Array:
        return jax.linear_transpose(functools.partial(forwards, None), right)(right)[0]

    return lax.custom_root(equation, v, lambda _, v: v, lambda J, b: lax.custom_linear_solve(J, b, forwards, backwards))
