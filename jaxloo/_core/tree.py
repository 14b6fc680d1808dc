"""Immutable records that JAX can transform."""

import abc
import dataclasses
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any, Self, dataclass_transform

import jax
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxloo._core.types import PyTree, T
from jaxloo._core.version import __version__

_JAX_ARRAYS = (jax.Array, jax.core.Tracer)


def static(**options: Any) -> Any:
    """Declare a field that is part of the tree's structure, not one of its leaves."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(static,))
class Tree(abc.ABC):  # noqa: B024
    """Subclasses are frozen, keyword-only dataclasses, registered as pytrees."""

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)(cls)
        if "tree_flatten" in vars(cls):
            jax.tree_util.register_pytree_node_class(cls)
        else:
            jax.tree_util.register_dataclass(cls)

    def __getstate__(self) -> dict[str, Any]:
        # With x64 off, JAX would narrow its own float64 arrays when they are unpickled.
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}  # type: ignore[arg-type]
        fields = jax.tree.map(lambda a: np.asarray(a) if isinstance(a, jax.Array) else a, fields)
        return {**fields, "__version__": __version__}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state.get("__version__") != __version__:
            raise ValueError(f"This pickle is from another version of jaxloo than {__version__}; fit the model again.")
        vars(self).update({name: value for name, value in state.items() if name != "__version__"})

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]


def is_concrete(tree: PyTree) -> bool:
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_numpy(tree: PyTree) -> bool:
    if isinstance(tree, np.ndarray):
        return True
    return not any(isinstance(leaf, _JAX_ARRAYS) for leaf in jax.tree.leaves(tree))


def namespace(tree: PyTree) -> ModuleType:
    """NumPy if no leaf is a JAX array, else `jax.numpy`."""
    return np if is_numpy(tree) else jax.numpy


def fetched(tree: T) -> T:
    """The results of a compiled function in NumPy, unless they are traced."""
    return jax.tree.map(np.asarray, tree) if is_concrete(tree) else tree


def select(condition: jax.Array, chosen: PyTree, otherwise: PyTree) -> PyTree:
    """`where`, over two trees."""
    if isinstance(condition, np.ndarray | np.bool_) and condition.ndim == 0:
        return chosen if condition else otherwise
    xp = namespace((condition, chosen, otherwise))
    return jax.tree.map(lambda a, b: xp.where(condition, a, b), chosen, otherwise)


def stacked(trees: Iterable[T], axis: int = 0) -> T:
    return jax.tree.map(lambda *leaves: namespace(leaves).stack(leaves, axis), *trees)


def unstacked(stack: T, count: int) -> list[T]:
    leaves, structure = jax.tree.flatten(stack)
    leaves = [leaf if is_numpy(leaf) else jax.numpy.unstack(leaf) for leaf in leaves]
    return [jax.tree.unflatten(structure, [leaf[position] for leaf in leaves]) for position in range(count)]


def shifted(tree: PyTree, change: PyTree) -> PyTree:
    """`tree + change`, where `change` has None for each leaf that stays."""
    return jax.tree.map(lambda a, d: a if d is None else a + d, tree, change)


def moving(tangent: PyTree) -> tuple[list[Array], Callable[[PyTree], PyTree]]:
    """The tangents that are not zero, and a function that puts such a list in a tree that is otherwise None."""
    leaves, structure = jax.tree.flatten(tangent)
    places = [i for i, t in enumerate(leaves) if not isinstance(t, SymbolicZero) and t.dtype != jax.dtypes.float0]

    def place(values: PyTree) -> PyTree:
        changed = dict(zip(places, values, strict=True))
        return jax.tree.unflatten(structure, [changed.get(i) for i in range(len(leaves))])

    return [leaves[i] for i in places], place
