"""Concrete data in the host's memory, on which compiling would cost more than computing.

Code that is written against `namespace` runs on it in NumPy, which shares JAX's buffers. What must be compiled sees
the rows of small data rounded up to one of a few sizes, so that a new shape usually finds its program ready.
"""

import math

import jax
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxloo._core.platforms import on_one_cpu
from jaxloo._core.precision import immediately
from jaxloo._core.tree import is_concrete
from jaxloo._core.types import Numbers, T

NUMPY_NUMBERS = 2**20  # below this, NumPy's passes over an array take less time than compiling any of them
_ALIGNMENT = 64  # bytes
_LEAST_SIZE = 32
_SIZES_PER_OCTAVE = 4  # so padding adds at most a quarter


def as_numpy(tree: T) -> T | None:
    """The tree in NumPy, with no copy, if each leaf is concrete in the host's memory, and not put there on purpose."""
    leaves, structure = jax.tree.flatten(tree)
    arrays = [leaf for leaf in leaves if isinstance(leaf, Array)]
    if not (is_concrete(arrays) and all(on_one_cpu(array) and not array.committed for array in arrays)):
        return None
    return jax.tree.unflatten(structure, [np.asarray(leaf) if isinstance(leaf, Array) else leaf for leaf in leaves])


def as_small(tree: T) -> T | None:
    """`as_numpy`, if each leaf is small."""
    return as_numpy(tree) if all(getattr(leaf, "size", 1) < NUMPY_NUMBERS for leaf in jax.tree.leaves(tree)) else None


def in_numpy_if_small(tree: T) -> T:
    small = as_small(tree)
    return tree if small is None else small


def in_numpy_if_on_host(tree: T) -> T:
    in_numpy = as_numpy(tree)
    return tree if in_numpy is None else in_numpy


def aligned(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Empty memory on a boundary where JAX on a CPU adopts it. Its copy of any other is five times slower."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


def handed_over(tree: T) -> T:
    """With its large NumPy leaves on the device, so that no compiled call copies them. Nothing may write to them."""

    def leaf(array: Numbers) -> Numbers:
        if not isinstance(array, np.ndarray) or array.size < NUMPY_NUMBERS:
            return array
        if array.ctypes.data % _ALIGNMENT or not array.flags.c_contiguous:
            array, original = aligned(array.shape, array.dtype), array
            array[...] = original
        return jax.device_put(array)

    with immediately():
        return jax.tree.map(leaf, tree)


def rounded_up(size: int) -> int:
    """The size to pad to."""
    step = max(_LEAST_SIZE, 2 ** (max(size - 1, 1).bit_length() - 1) // _SIZES_PER_OCTAVE)
    return size + -size % step


def padded_to(array: Numbers, size: int, fill: Numbers | float = 0, axis: int = 0) -> Array:
    """A NumPy array, extended along one axis."""
    shape = list(array.shape)
    shape[axis] = size
    padded = np.full(shape, fill, array.dtype)
    padded[tuple(map(slice, array.shape))] = array
    return padded  # type: ignore[return-value]
