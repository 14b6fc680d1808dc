"""Control flow that costs nothing where it is not taken."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloo._core.tree import is_concrete
from jaxloo._core.types import T


def repair_if(needed: Array, repair: Callable[[], T], value: T) -> T:
    """`repair() if needed else value`, compiled and run only if needed. It has no derivative."""
    if is_concrete(needed) and is_concrete(value):
        return repair() if needed else value
    # Under vmap `cond` runs both branches, but a loop runs only if some member of the batch needs it.
    # The barrier keeps XLA from hoisting the repair out of the loop.
    jaxpr, shape = jax.make_jaxpr(repair, return_shape=True)()

    def body(state: tuple[Array, T]) -> tuple[Array, T]:
        _, operands = lax.optimization_barrier((state[0], jaxpr.consts))
        repaired = jax.core.eval_jaxpr(jaxpr.jaxpr, operands)
        return jnp.zeros_like(state[0]), jax.tree.unflatten(jax.tree.structure(shape), repaired)

    return lax.while_loop(lambda state: state[0], body, (needed, value))[1]
