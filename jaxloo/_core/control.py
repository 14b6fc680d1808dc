"""Control flow and updates that serve NumPy and JAX alike, for code that is written against `namespace`."""

from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxloo._core.precision import is_untransformed
from jaxloo._core.tree import is_concrete, is_numpy, namespace, stacked, unstacked
from jaxloo._core.types import Numbers, PyTree, T


def while_loop(going: Callable[[T], Array], step: Callable[[T], T], state: T) -> T:
    """`lax.while_loop`, or Python's for a state in NumPy or outside any transformation."""
    if not (is_untransformed() or is_numpy(state)):
        return lax.while_loop(going, step, state)
    while going(state):
        state = step(state)
    return state


def cond(condition: Array, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
    """`lax.cond`, or Python's `if` for a condition in NumPy."""
    if is_numpy(condition):
        return if_true() if condition else if_false()
    return lax.cond(condition, if_true, if_false)


def stop_gradient(tree: T) -> T:
    """`lax.stop_gradient`, which would move NumPy arrays to a device."""
    return tree if is_numpy(tree) else lax.stop_gradient(tree)


def with_rule(function: jax.custom_jvp[T], *arguments: PyTree) -> T:
    """Call a function that has a derivative rule, which NumPy arrays need not be moved to a device for."""
    return (function.fun if is_numpy(arguments) else function)(*arguments)


def take(array: Numbers, rows: Numbers) -> Array:
    """`array[rows]`, with zeros for rows beyond its end."""
    if not is_numpy((array, rows)):
        return jnp.asarray(array).at[rows].get(mode="fill", fill_value=0)
    return np.concatenate([array, np.zeros_like(array, shape=(1, *array.shape[1:]))]).take(rows, 0, mode="clip")  # type: ignore[return-value]


def map_members(function: Callable[..., T], *stacks: PyTree, axis: int = 0) -> T:
    """`vmap`, or a loop over stacks in NumPy. The results are stacked along `axis`."""
    if not is_numpy(stacks):
        return jax.vmap(function, out_axes=axis)(*stacks)
    return stacked([function(*member) for member in unstacked(stacks, len(jax.tree.leaves(stacks)[0]))], axis)


def updated(array: Array, index: Any, values: Array | float) -> Array:
    """`array.at[index].set(values)`."""
    if not is_numpy((array, index, values)):
        return jnp.asarray(array).at[index].set(values)
    result = array.copy()
    result[index] = values
    return result


def running_max(array: Array) -> Array:
    """Along the last axis."""
    return np.maximum.accumulate(array, axis=-1) if is_numpy(array) else lax.cummax(array, array.ndim - 1)  # type: ignore[return-value]


def segment_reduce(operation: Literal["add", "max", "min"], values: Array, labels: Numbers, count: int) -> Array:
    """Reduce the floats (m,) under each of `count` labels. A label with none gets 0, −inf or inf."""
    start, ufunc = {"add": (0, np.add), "max": (-np.inf, np.maximum), "min": (np.inf, np.minimum)}[operation]
    result = namespace((values, labels)).full(count, start, values.dtype)
    if not is_numpy(result):
        return getattr(result.at[labels], operation)(values)
    ufunc.at(result, labels, values)
    return result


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
