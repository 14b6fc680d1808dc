"""Order statistics, without sorting."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxloo._core.tree import is_numpy


def smallest(values: Array, rank: Array) -> Array:
    """The value that is `rank`-th from the least along the last axis, counting from 1. It may reorder `values`."""
    if is_numpy((values, rank)):
        values.partition(int(rank) - 1)  # type: ignore[attr-defined]
        return values[..., int(rank) - 1].copy()
    # XLA would sort. Floats are in the order of these integers, whose bits one count each settles, from the top.
    bits = 8 * values.dtype.itemsize
    unsigned = np.dtype(f"uint{bits}")
    top, raw = unsigned.type(1 << bits - 1), lax.bitcast_convert_type(lax.stop_gradient(values), unsigned)
    keys = jnp.where(raw >= top, ~raw, raw | top)

    def settle(known: Array, bit: Array) -> tuple[Array, None]:
        below = jnp.sum(keys < (known | bit), axis=-1, keepdims=True, dtype=np.int32)
        return jnp.where(below < rank, known | bit, known), None

    key = lax.scan(settle, jnp.zeros_like(keys[..., :1]), top >> np.arange(bits, dtype=unsigned))[0]
    return jnp.take_along_axis(values, jnp.argmax(keys == key, axis=-1, keepdims=True), axis=-1)[..., 0]
