"""The boundary between derivatives in log λ and derivatives in the data.

Factorisations have no usable derivative (it is NaN at repeated singular values, and the careful routes
run in loops), so smoothers compute them from data held constant. A result is then

    f(constant smoother, log λ) + a term that is zero, but has f's derivative in the data.

The second term costs nothing unless the data is differentiated.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxloo._contract.model import Model
from jaxloo._core.closures import without_closures
from jaxloo._core.precision import full_precision
from jaxloo._core.tree import moving
from jaxloo._core.types import PyTree

Shapes = tuple[tuple[tuple[int, ...], np.dtype], ...]
OfLogLam = Callable[[Model, Array, PyTree], PyTree]


def differentiable(function: OfLogLam, smoother: Model, log_lam: Array, options: PyTree) -> PyTree:
    """`function(smoother, log_lam, options)`, differentiable in all three."""
    if not smoother.holds_data_constant:
        return function(smoother, log_lam, options)
    options = without_closures(options, smoother.response.y)
    value = function(lax.stop_gradient(smoother), log_lam, options)
    leaves, structure = jax.tree.flatten(value)

    def flat(*arguments: PyTree) -> list[Array]:
        return jax.tree.leaves(function(*arguments))

    terms = _data_term(flat, tuple((a.shape, a.dtype) for a in leaves), smoother, log_lam, options)
    return jax.tree.unflatten(structure, [a + b for a, b in zip(leaves, terms, strict=True)])


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _data_term(function: OfLogLam, shapes: Shapes, smoother: Model, log_lam: Array, options: PyTree) -> list[Array]:
    # Under `vmap` the zeros must be batched wherever their derivative is, so they are sums of none of the inputs.
    inputs = jax.tree.leaves((smoother.valid, smoother.response.y, log_lam, options))
    zero = sum(jnp.sum(jnp.expand_dims(a == a, 0)[:0], dtype=np.int32) for a in inputs)
    return [jnp.full(shape, zero, dtype) for shape, dtype in shapes]


@full_precision
def _data_term_jvp(
    function: OfLogLam, shapes: Shapes, primals: PyTree, tangents: PyTree
) -> tuple[list[Array], list[Array]]:
    smoother, log_lam, options = primals
    zeros = _data_term(function, shapes, *primals)
    terms = [[jnp.zeros(shape, dtype) for shape, dtype in shapes]]

    directions, place = moving(tangents[0])
    if directions:

        def of_change(*change: Array) -> PyTree:
            return function(smoother.first_order(place(change)), log_lam, options)

        moved = jax.jvp(of_change, [jnp.zeros_like(d) for d in directions], directions)[1]
        terms.append([a * _not_differentiable(smoother) for a in moved])

    # The derivative in log λ is zero too, but has a derivative in the data: the mixed one.
    for leaf, direction in enumerate(jax.tree.leaves(tangents[1:])):
        if not isinstance(direction, SymbolicZero):
            wider = tuple((shape + direction.shape, dtype) for shape, dtype in shapes)
            slopes = _data_term(functools.partial(_jacobian, function, leaf), wider, *primals)
            terms.append([jnp.tensordot(s, direction.astype(s.dtype), direction.ndim) for s in slopes])
    return zeros, [functools.reduce(jnp.add, parts) for parts in zip(*terms, strict=True)]


_data_term.defjvp(_data_term_jvp, symbolic_zeros=True)


def _jacobian(function: OfLogLam, leaf: int, smoother: Model, *arguments: PyTree) -> PyTree:
    leaves, structure = jax.tree.flatten(arguments)

    def of_leaf(value: Array) -> PyTree:
        return function(smoother, *jax.tree.unflatten(structure, [*leaves[:leaf], value, *leaves[leaf + 1 :]]))

    outputs = sum(a.size for a in jax.eval_shape(of_leaf, leaves[leaf]))
    return (jax.jacrev if outputs < leaves[leaf].size else jax.jacfwd)(of_leaf)(leaves[leaf])


@jax.custom_jvp
def _not_differentiable(smoother: Model) -> Array:
    return jnp.ones((), smoother.dtype)


@_not_differentiable.defjvp
def _(primals: PyTree, tangents: PyTree) -> PyTree:
    raise TypeError("jaxloo gives first derivatives in the data, and mixed ones with log_lam, but not second ones.")
