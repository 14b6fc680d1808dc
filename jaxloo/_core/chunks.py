"""Batches in bounded memory: jaxloo's own, and those that a caller makes with `vmap`."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxloo._core.platforms import by_platform
from jaxloo._core.rows import map_blocks
from jaxloo._core.tree import moving, shifted
from jaxloo._core.types import PyTree, T

CHUNK_NUMBERS = 2**23  # 64 MB: enough to keep a CPU's products wide
_CACHED_NUMBERS = 2**20  # 8 MB: about what a CPU's last cache gives one program
_SHARING_NUMBERS = 8 * CHUNK_NUMBERS  # for members that share an array, whose products gain from every extra column
_ACCELERATOR_NUMBERS = 2**27  # 1 GB: a step costs microseconds there whatever its size, so steps must be few


def chunk_length(footprint: int, cpu: bool, budget: int = CHUNK_NUMBERS) -> int:
    """How many calls that each hold `footprint` numbers go in a chunk."""
    return max(1, (budget if cpu else max(budget, _ACCELERATOR_NUMBERS)) // max(footprint, 1))


def map_chunks(function: Callable[..., T], *stacks: PyTree, footprint: int, budget: int = CHUNK_NUMBERS) -> T:
    """`vmap` in bounded memory, where one call holds `footprint` numbers. A chunk on a CPU holds `budget`."""
    length = len(jax.tree.leaves(stacks)[0])

    def chunks(cpu: bool) -> int:
        return max(1, -(-length // chunk_length(footprint, cpu, budget)))

    def run(count: int) -> T:
        if count == length > 1:
            return lax.map(lambda items: jax.checkpoint(function)(*items), stacks)
        return map_blocks(jax.vmap(function), stacks, count)

    return by_platform(run, cpu=chunks(True), accelerator=chunks(False))


@custom_vmap
def any_in_batch(flags: Array) -> Array:
    """`jnp.any`, over a caller's batches too. A `cond` on it stays a branch under `vmap`."""
    return jnp.any(flags)


@any_in_batch.def_vmap
def _(length: int, batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return any_in_batch(flags), False


def in_chunks_under_vmap(compute: Callable[[], T], footprint: int) -> T:
    """`compute()`, which holds `footprint` numbers. A caller's `vmap` runs it on part of the batch at a time."""
    jaxpr, shape = jax.make_jaxpr(compute, return_shape=True)()

    def plain(operands: list[Array]) -> list[Array]:
        return jax.core.eval_jaxpr(jaxpr.jaxpr, operands)

    chunked = custom_vmap(plain)

    @chunked.def_vmap
    def _(length: int, batched: list[list[bool]], operands: list[Array]) -> tuple[list[Array], list[bool]]:
        varying = [a if is_batched else None for a, is_batched in zip(operands, batched[0], strict=True)]

        def one(member: list[Array | None]) -> list[Array]:
            return plain([shared if a is None else a for a, shared in zip(member, operands, strict=True)])

        # Members that share their largest array make wide products with it. Others do best in a CPU's cache.
        sizes = [math.prod(a.shape[int(is_batched) :]) for a, is_batched in zip(operands, batched[0], strict=True)]
        apart = batched[0][np.argmax(sizes)]
        results = map_chunks(one, varying, footprint=footprint, budget=_CACHED_NUMBERS if apart else _SHARING_NUMBERS)
        return results, [True] * len(results)

    # `custom_vmap` has no reverse derivative.
    differentiable = jax.custom_jvp(chunked)

    @functools.partial(differentiable.defjvp, symbolic_zeros=True)
    def _(primals: PyTree, tangents: PyTree) -> PyTree:
        directions, place = moving(tangents[0])
        zeros = [jnp.zeros_like(d) for d in directions]
        return jax.jvp(lambda *change: plain(shifted(primals[0], place(change))), zeros, directions)

    # Slicing a batch that is spread over devices would move it, and a collective needs all of it.
    whole = jaxpr.effects or any(not jax.typeof(a).sharding.mesh.empty for a in jaxpr.consts)
    return jax.tree.unflatten(jax.tree.structure(shape), (plain if whole else differentiable)(list(jaxpr.consts)))
