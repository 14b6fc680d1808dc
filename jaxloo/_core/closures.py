"""The traced values that a user's criterion or loss closes over."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax
from jax.tree_util import Partial

from jaxloo._core.tree import is_concrete, is_numpy
from jaxloo._core.types import PyTree, T


def hoisted(function: Callable[..., Any], *arguments: PyTree) -> tuple[Callable[..., Any], list[Array]]:
    """`function`, taking the tracers that it closes over as a first argument, and those tracers.

    `jax.closure_convert` leaves masks, integers and keys behind, where a derivative rule cannot reach them.
    """
    jaxpr, shape = jax.make_jaxpr(function, return_shape=True)(*arguments)
    concrete = [value if is_concrete(value) else None for value in jaxpr.consts]
    equations, structure = jaxpr.jaxpr, jax.tree.structure(shape)

    def explicit(tracers: list[Array], *arguments: PyTree) -> PyTree:
        remaining = iter(tracers)
        constants = [next(remaining) if value is None else value for value in concrete]
        return jax.tree.unflatten(structure, jax.core.eval_jaxpr(equations, constants, *jax.tree.leaves(arguments)))

    return explicit, [value for value in jaxpr.consts if not is_concrete(value)]


def as_constant(function: Callable[..., T], *arguments: PyTree) -> T:
    """`function(*arguments)`. No derivative may reach its loops, even through what a user's function closes over."""
    if is_numpy(arguments):
        return function(*arguments)
    arguments = lax.stop_gradient(arguments)
    run, closed_over = hoisted(lambda: function(*arguments))
    return lax.stop_gradient(run(lax.stop_gradient(closed_over)))


def without_closures(options: PyTree, residuals: Array) -> PyTree:
    """`options`, in which each loss of residuals like these holds as leaves the tracers that it closed over."""

    def explicit(option: Any) -> PyTree:
        if not isinstance(option, Partial):
            return option
        loss, tracers = hoisted(lambda loss, r: loss(r), option, residuals)
        return Partial(loss, tracers, option) if tracers else option

    return jax.tree.map(explicit, options, is_leaf=lambda option: isinstance(option, Partial))
