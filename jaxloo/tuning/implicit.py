"""The derivative of the best log λ, from the condition that the score's gradient stays zero there."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .. import lapack
from ..derivatives import moving
from ..linalg import divide
from ..precision import eps, full_precision
from ..smoother import Smoother
from ..tree import shifted
from .descent import derivatives


def at_optimum(score: Callable[[Any, Array], Array], arguments: tuple[Smoother, Any], x: Array, free: Array) -> Array:
    """`x`, made differentiable as the minimiser of `score(arguments, x)` in its `free` coordinates."""
    converted, closed_over = jax.closure_convert(score, arguments, x)

    def with_closure(inputs: Any, x: Array) -> Array:
        return converted(inputs[0], x, *inputs[1]) if closed_over else score(inputs[0], x)

    return _at_optimum(with_closure, (arguments, closed_over), lax.stop_gradient(x), free)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _at_optimum(score: Callable[[Any, Array], Array], inputs: Any, x: Array, free: Array) -> Array:
    return x


@full_precision
def _at_optimum_jvp(score: Callable[[Any, Array], Array], primals: Any, tangents: Any) -> tuple[Array, Array]:
    inputs, x, free = primals
    (smoother, rest), closed_over = inputs
    nearby = inputs if closed_over else ((smoother.quadratic(x), rest), closed_over)
    _, gradient, hessian = derivatives(functools.partial(score, nearby), x)
    scale = divide(1.0, jnp.sqrt(jnp.abs(jnp.diagonal(hessian))), free & (jnp.diagonal(hessian) != 0))
    values, vectors = lapack.eigh(lax.stop_gradient(scale[:, None] * hessian * scale))
    vectors = scale[:, None] * vectors
    inverse = divide(vectors, values, jnp.abs(values) > eps(x) ** 0.6) @ vectors.T
    # Away from a stationary point the formula means nothing.
    inverse *= jnp.where(gradient @ inverse @ gradient <= 1e-3 * jnp.max(jnp.abs(hessian) * free), 1, jnp.nan)

    directions, place = moving(tangents[0])

    def gradient_after(*change: Array) -> Array:
        return jax.grad(score, argnums=1)(shifted(inputs, place(change)), x)

    moved = jax.jvp(gradient_after, [jnp.zeros_like(d) for d in directions], directions)[1]
    return _at_optimum(score, *primals), -inverse @ moved


_at_optimum.defjvp(_at_optimum_jvp, symbolic_zeros=True)
