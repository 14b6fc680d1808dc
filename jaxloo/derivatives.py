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

from .precision import full_precision
from .smoother import Smoother

Function = Callable[[Smoother, Array, Any], Any]


def differentiable(function: Function, smoother: Smoother, log_lam: Array, options: Any) -> Any:
    """`function(smoother, log_lam, options)`, differentiable in all three."""
    if smoother.first_order() is None:
        return function(smoother, log_lam, options)
    value = function(lax.stop_gradient(smoother), log_lam, options)
    leaves, structure = jax.tree.flatten(value)

    def flat(*arguments: Any) -> list[Array]:
        return jax.tree.leaves(function(*arguments))

    terms = _data_term(flat, tuple((a.shape, a.dtype) for a in leaves), smoother, log_lam, options)
    return jax.tree.unflatten(structure, [a + b for a, b in zip(leaves, terms, strict=True)])


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _data_term(function: Function, shapes: Any, smoother: Smoother, log_lam: Array, options: Any) -> list[Array]:
    return [jnp.zeros(shape, dtype) for shape, dtype in shapes]


@full_precision
def _data_term_jvp(function: Function, shapes: Any, primals: Any, tangents: Any) -> tuple[Any, Any]:
    smoother, log_lam, options = primals
    zeros = _data_term(function, shapes, *primals)
    terms = [[jnp.zeros(shape, dtype) for shape, dtype in shapes]]

    moving, rebuild, directions = _moving(smoother, tangents[0])
    if moving:

        def of_data(*leaves: Array) -> Any:
            return function(rebuild(leaves).first_order(), log_lam, options)

        terms.append(jax.jvp(of_data, [_only_once(leaf) for leaf in moving], directions)[1])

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

    return jax.jacfwd(of_leaf)(leaves[leaf])


def _moving(tree: Any, tangent: Any) -> tuple[list[Array], Callable[[Any], Any], list[Array]]:
    """The leaves that have a tangent, a function that puts them back in the tree, and their tangents."""
    leaves, structure = jax.tree.flatten(tree)
    tangents = jax.tree.leaves(tangent)
    places = [i for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero) and t.dtype != jax.dtypes.float0]

    def rebuild(values: Any) -> Any:
        changed = dict(zip(places, values, strict=True))
        return jax.tree.unflatten(structure, [changed.get(i, leaf) for i, leaf in enumerate(leaves)])

    return [leaves[i] for i in places], rebuild, [tangents[i] for i in places]


@jax.custom_jvp
def _only_once(data: Array) -> Array:
    return data


@_only_once.defjvp
def _(primals: Any, tangents: Any) -> Any:
    raise TypeError("jaxloo gives first derivatives in the data, and mixed ones with log_lam, but not second ones.")
