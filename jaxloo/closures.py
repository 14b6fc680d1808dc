"""The traced values that a user's criterion or loss closes over."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from .tree import is_concrete


def hoisted(function: Callable[..., Any], *arguments: Any) -> tuple[Callable[..., Any], list[Array]]:
    """`function`, taking the tracers that it closes over as a first argument, and those tracers.

    `jax.closure_convert` leaves masks, integers and keys behind, where a derivative rule cannot reach them.
    """
    jaxpr, shape = jax.make_jaxpr(function, return_shape=True)(*arguments)
    concrete = [value if is_concrete(value) else None for value in jaxpr.consts]
    equations, structure = jaxpr.jaxpr, jax.tree.structure(shape)

    def explicit(tracers: list[Array], *arguments: Any) -> Any:
        remaining = iter(tracers)
        constants = [next(remaining) if value is None else value for value in concrete]
        return jax.tree.unflatten(structure, jax.core.eval_jaxpr(equations, constants, *jax.tree.leaves(arguments)))

    return explicit, [value for value in jaxpr.consts if not is_concrete(value)]
