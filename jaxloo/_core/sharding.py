"""Rows spread over devices.

JAX's explicit sharding wants every contraction over a sharded axis spelled out. Handing the function to
the compiler's partitioner instead turns each sum over rows into a reduction of its small result, and
leaves row-wise work where it is.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.sharding import PartitionSpec

from jaxloo._core.types import PyTree


def on_a_mesh(*arrays: Array) -> bool:
    """Whether the partitioner may have spread these arrays, so that slicing their rows would move data."""
    return any(jax.typeof(a).sharding.mesh.auto_axes for a in arrays)


def partitioned(function: Callable[..., Any], arguments: PyTree) -> PyTree:
    """`function(arguments)`, inside `jit`. Results with a row for each of the arguments' are sharded like them."""
    types = [jax.typeof(leaf) for leaf in jax.tree.leaves(arguments)]
    meshes = [t.sharding.mesh for t in types if t.sharding.mesh.explicit_axes]
    if not meshes:
        return function(arguments)
    rows = {t.shape[0]: t.sharding.spec[0] for t in types if t.ndim and t.sharding.spec[0] is not None}
    with jax.sharding.use_abstract_mesh(meshes[0]):
        shapes = jax.eval_shape(jax.sharding.auto_axes(function, out_sharding=PartitionSpec()), arguments)
        specs = jax.tree.map(lambda s: PartitionSpec(*[rows.get(size) for size in s.shape[:1]]), shapes)
        return jax.sharding.auto_axes(function, out_sharding=specs)(arguments)
