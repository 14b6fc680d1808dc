"""The boundary between derivatives in log λ and derivatives in the data.

Factorisations have no usable derivative (it is NaN at repeated singular values, and the careful routes
run in loops), so smoothers compute them from data held constant. A result is then

    f(constant smoother, log λ) + a term that is zero, but has f's derivative in the data.

The second term costs nothing unless the data is differentiated.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxloo._contract.smoother import Smoother
from jaxloo._core.closures import without_closures
from jaxloo._core.precision import full_precision
from jaxloo._core.tree import moving

Function = Callable[[Smoother, Array, Any], Any]


def differentiable(function: Function, smoother: Smoother, log_lam: Array, options: Any) -> Any:
    """`function(smoother, log_lam, options)`, differentiable in all three."""
    if not smoother.holds_data_constant:
        return function(smoother, log_lam, options)
    options = without_closures(options, smoother.response.y)
    value = function(lax.stop_gradient(smoother), log_lam, options)
    leaves, structure = jax.tree.flatten(value)

    def flat(*arguments: Any) -> list[Array]:
        return jax.tree.leaves(function(*arguments))

    terms = _data_term(flat, tuple((a.shape, a.dtype) for a in leaves), smoother, log_lam, options)
    return jax.tree.unflatten(structure, [a + b for a, b in zip(leaves, terms, strict=True)])


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _data_term(function: Function, shapes: Any, smoother: Smoother, log_lam: Array, options: Any) -> list[Array]:
    # Under `vmap` the zeros must be batched wherever their derivative is, so they are sums of none of the inputs.
    inputs = jax.tree.leaves((smoother.valid, smoother.response.y, log_lam, options))
    zero = sum(jnp.sum(jnp.expand_dims(a == a, 0)[:0]) for a in inputs)
    return [jnp.full(shape, zero, dtype) for shape, dtype in shapes]


@full_precision
def _data_term_jvp(function: Function, shapes: Any, primals: Any, tangents: Any) -> tuple[Any, Any]:
    smoother, log_lam, options = primals
    zeros = _data_term(function, shapes, *primals)
    terms = [[jnp.zeros(shape, dtype) for shape, dtype in shapes]]

    directions, place = moving(tangents[0])
    if directions:

        def of_change(*change: Array) -> Any:
            return function(smoother.first_order(place(change)), log_lam, options)

        moved = jax.jvp(of_change, [jnp.zeros_like(d) for d in directions], directions)[1]
        terms.append([a * _not_differentiable(smoother) for a in moved])

    # The derivative in log λ is zero too, but has a derivative in the data: the mixed one.
    for leaf, direction in enumerate(jax.tree.leaves(tangents[1:])):
        if not isinstance(direction, SymbolicZero):
            wider = tuple((shape + direction.shape, dtype) for shape, dtype in shapes)
            slopes = _data_term(functools.partial(_jacobian, function, leaf), wider, *primals)
            terms.append([jnp.tensordot(s, direction.astype(s.dtype), direction.ndim) for s in slopes])
    return zeros, [sum(parts) for parts in zip(*terms, strict=True)]


_data_term.defjvp(_data_term_jvp, symbolic_zeros=True)


def _jacobian(function: Function, leaf: int, smoother: Smoother, *arguments: Any) -> Any:
    leaves, structure = jax.tree.flatten(arguments)

    def of_leaf(value: Array) -> Any:
        return function(smoother, *jax.tree.unflatten(structure, [*leaves[:leaf], value, *leaves[leaf + 1 :]]))

    outputs = sum(a.size for a in jax.eval_shape(of_leaf, leaves[leaf]))
    return (jax.jacrev if outputs < leaves[leaf].size else jax.jacfwd)(of_leaf)(leaves[leaf])


@jax.custom_jvp
def _not_differentiable(smoother: Smoother) -> Array:
    return jnp.ones((), smoother.dtype)


@_not_differentiable.defjvp
def _(primals: Any, tangents: Any) -> Any:
    raise TypeError("jaxloo gives first derivatives in the data, and mixed ones with log_lam, but not second ones.")
