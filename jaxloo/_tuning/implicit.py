"""The derivative of the best log λ, from the condition that the score's gradient stays zero there."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloo._contract.model import Model
from jaxloo._core.closures import hoisted
from jaxloo._core.precision import eps, full_precision
from jaxloo._core.tree import moving, shifted
from jaxloo._core.types import PyTree
from jaxloo._linalg import lapack
from jaxloo._linalg.arithmetic import divide, masked
from jaxloo._scores.objective import Objective
from jaxloo._tuning.surface import derivatives

Score = Callable[..., Array]
Inputs = tuple[Model, Objective]

_FLAT_DIGITS = 0.6  # a curvature below eps to this power, beside the others, is rounding in a flat valley
_STATIONARY = 1e-3  # the most that a squared Newton step may be at an optimum


def _score(inputs: Inputs, x: Array, near: Array | None = None) -> Array:
    """The mean score. With `near`, only its value, gradient and Hessian at that point are right."""
    smoother, objective = inputs
    return jnp.mean(objective(smoother, x, None if near is None else smoother.taylor_model(near)))


def at_optimum(smoother: Model, objective: Objective, x: Array, free: Array) -> Array:
    """`x`, made differentiable as the minimiser of the mean score in its `free` coordinates."""
    inputs, x = (smoother, objective), lax.stop_gradient(x)
    exact, closed_over = hoisted(_score, inputs, x)
    # The surrogate is traced only for a derivative, unless its closure must be hoisted now.
    nearby, closed_over_nearby = hoisted(_score, inputs, x, x) if closed_over else (lambda _, *a: _score(*a), [])
    return _at_optimum(exact, nearby, (closed_over, inputs), lax.stop_gradient(closed_over_nearby), x, free)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _at_optimum(exact: Score, nearby: Score, data: PyTree, closed_over_nearby: PyTree, x: Array, free: Array) -> Array:
    return x


@full_precision
def _at_optimum_jvp(exact: Score, nearby: Score, primals: PyTree, tangents: PyTree) -> tuple[Array, Array]:
    data, closed_over_nearby, x, free = primals
    _, (smoother, objective) = data
    _, gradient, hessian = derivatives(
        lambda moved: nearby(closed_over_nearby, (smoother, objective), moved, x),
        x,
        None if objective.built_in else smoother.costs.footprint,
    )
    scale = divide(1.0, jnp.sqrt(jnp.abs(jnp.diagonal(hessian))), free & (jnp.diagonal(hessian) != 0))
    values, vectors = lapack.eigh(lax.stop_gradient(scale[:, None] * hessian * scale[None]))
    vectors = scale[:, None] * vectors
    inverse = divide(vectors, values[None], jnp.abs(values)[None] > eps(x) ** _FLAT_DIGITS) @ vectors.T
    # Away from a stationary point the formula means nothing.
    curvature = jnp.max(masked(jnp.abs(hessian), free[None]))
    inverse *= jnp.where(gradient @ inverse @ gradient <= _STATIONARY * curvature, 1, jnp.nan)

    directions, place = moving(tangents[0])

    def gradient_after(*change: Array) -> Array:
        return jax.grad(exact, argnums=2)(*shifted(data, place(change)), x)

    moved = jax.jvp(gradient_after, [jnp.zeros_like(d) for d in directions], directions)[1]
    return _at_optimum(exact, nearby, *primals), -inverse @ moved


_at_optimum.defjvp(_at_optimum_jvp, symbolic_zeros=True)
