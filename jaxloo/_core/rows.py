"""Passes over the rows of tall arrays, in blocks that stay in cache and bound the memory used."""

import functools
import operator
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxloo._core.platforms import by_platform
from jaxloo._core.sharding import on_a_mesh
from jaxloo._core.tree import is_numpy, namespace
from jaxloo._core.types import PyTree, T

BLOCK_NUMBERS = 2**19  # 4 MB, which a CPU's cache holds beside the results
_LEAST_BLOCKS = 6  # fewer gain less from the cache than their loop costs
_LEAST_BLOCK_ROWS = 384  # with fewer, a block's products are too thin to run at full speed
_LEAST_NUMPY_ROWS = 2048  # BLAS wants more, since each of its calls packs the other factor again
_ACCELERATOR_BLOCKS = 256  # of those in one block on an accelerator, which wants few, large products


def _in_blocks(run: Callable[[int], T], trees: PyTree, width: int | None = None, axis: int = 0) -> T:
    """`run(count)`, for the number of blocks that suits the platform."""
    arrays = jax.tree.leaves(trees)
    n, least = arrays[0].shape[axis], 1 if width else _LEAST_NUMPY_ROWS if is_numpy(arrays) else _LEAST_BLOCK_ROWS
    width = width or max(a.size // max(n, 1) for a in arrays)
    count = max(1, n // max(least, BLOCK_NUMBERS // max(width, 1)))
    count = 1 if n * width < _LEAST_BLOCKS * BLOCK_NUMBERS else count
    if is_numpy(arrays):
        return run(count)
    count = 1 if on_a_mesh(*arrays) else count
    return by_platform(run, cpu=count, accelerator=-(-count // _ACCELERATOR_BLOCKS))


def map_rows(function: Callable[..., T], *arrays: PyTree, width: int | None = None, axis: int = 0) -> T:
    """Apply a function that treats each row alone, and holds `width` numbers for it, if not about a row.

    With `axis=-1`, it is the last axis of the arrays and results that is split.
    """
    return _in_blocks(lambda count: map_blocks(function, arrays, count, axis), arrays, width, axis)


def map_blocks(function: Callable[..., T], arrays: PyTree, count: int, axis: int = 0) -> T:
    """`function` on `count` slices of the arrays, joined. The last two overlap, so that all have one shape."""
    if count == 1:
        return function(*arrays)
    length = jax.tree.leaves(arrays)[0].shape[axis]
    size = -(-length // count)
    if is_numpy(arrays):
        parts = [function(*block) for block in _split(arrays, count, axis)]
        return jax.tree.map(lambda *blocks: namespace(blocks).concatenate(blocks, axis), *parts)

    @jax.checkpoint
    def block(start: Array) -> T:
        return function(*jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, start, size, axis), arrays))

    def step(results: T, start: Array) -> tuple[T, None]:
        place = functools.partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=axis)
        return jax.tree.map(place, results, block(start)), None

    def empty(part: jax.ShapeDtypeStruct) -> Array:
        shape = list(part.shape)
        shape[axis] = length
        return jnp.zeros(shape, part.dtype)

    starts = jnp.minimum(size * jnp.arange(count), length - size)
    return lax.scan(step, jax.tree.map(empty, jax.eval_shape(block, starts[0])), starts)[0]


def _split(arrays: PyTree, count: int, axis: int = 0) -> Iterator[PyTree]:
    leaves, structure = jax.tree.flatten(arrays)
    return (
        jax.tree.unflatten(structure, block)
        for block in zip(*(np.array_split(leaf, count, axis) for leaf in leaves), strict=True)
    )


def sum_rows(function: Callable[..., T], weights: Array, *arrays: PyTree, width: int | None = None) -> T:
    """Add up `function(weights, *arrays)` over blocks. Rows of weight zero must add nothing."""
    return _in_blocks(lambda count: _sum_blocks(function, weights, arrays, count), (weights, *arrays), width)


def _sum_blocks(function: Callable[..., T], weights: Array, arrays: PyTree, count: int) -> T:
    if count == 1:
        return function(weights, *arrays)
    if is_numpy((weights, arrays)):
        parts = (function(*block) for block in _split((weights, *arrays), count))
        return functools.reduce(functools.partial(jax.tree.map, operator.add), parts)
    size = -(-len(weights) // count)

    @jax.checkpoint
    def step(total: T, first_new: Array) -> tuple[T, None]:
        start = jnp.minimum(first_new, len(weights) - size)
        w, *blocks = jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, start, size), (weights, *arrays))
        w = jnp.where(start + jnp.arange(size) >= first_new, w, 0)
        return jax.tree.map(jnp.add, total, function(w, *blocks)), None

    zero = jax.tree.map(lambda s: jnp.zeros(s.shape, s.dtype), jax.eval_shape(function, weights, *arrays))
    return lax.scan(step, zero, size * jnp.arange(count))[0]


def weighted_total(weights: Array, rows: Array) -> Array:
    # Under vmap, a single column has the batch in front of it, and this way round needs no transpose.
    return rows.T @ weights if rows.shape[1] == 1 else weights @ rows


def pick(array: Array, rows: Array) -> Array:
    """`array[rows]`, without gathering a sharded array on one device."""
    if is_numpy(array) or not on_a_mesh(array):
        return array[rows]
    return jnp.tensordot(jax.nn.one_hot(rows, len(array), dtype=array.dtype), array, 1)
