"""Products with tall matrices: by XLA in blocks, by the host's BLAS where that is faster, or by NumPy on its arrays."""

import itertools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxloo._core.rows import map_rows, sum_rows
from jaxloo._core.tree import Tree, namespace
from jaxloo._core.types import PyTree
from jaxloo._linalg import host

_PANEL_WIDTH = 100  # narrower products run less efficiently
_MOST_PANELS = 8  # each is compiled, and this many already skip 7/8 of the needless triangle


def _spans(width: int) -> list[tuple[int, int]]:
    """XLA would compute both triangles of a symmetric product. Panels over these spans skip most of one."""
    count = min(max(width // _PANEL_WIDTH, 1), _MOST_PANELS)
    return list(itertools.pairwise(width * i // count for i in range(count + 1)))


def _symmetric(panels: list[Array]) -> Array:
    if len(panels) == 1:
        return panels[0]
    width = panels[0].shape[1]
    whole = jnp.zeros((width, width), panels[0].dtype)
    for panel in panels:
        corner = (width - panel.shape[1],) * 2
        whole = lax.dynamic_update_slice(lax.dynamic_update_slice(whole, panel.T, corner), panel, corner)
    return whole


def _on_host(rows: Array, transform: Callable[[Array], Array], *others: PyTree) -> bool:
    """Only a transform that is a tree can have its arrays moved to NumPy."""
    return isinstance(transform, Tree) and host.holds(rows, transform, *others)


def gram(
    weights: Array, rows: PyTree, transform: Callable[[PyTree], Array] = lambda block: block, signed: bool = False
) -> Array:
    """AᵀWA for A = transform(rows). Weights that may be negative, or have derivatives, are `signed`."""
    if _on_host(rows, transform, weights):
        return host.gram(weights, rows, transform)

    def panels(w: Array, block: Array) -> list[Array]:
        block = transform(block)
        xp = namespace((w, block))
        a = (block if signed else xp.sqrt(w)[:, None] * block).T
        b = a * w[None] if signed else a
        # NumPy sees for itself that a product is symmetric.
        return [b[start:stop] @ a[start:].T for start, stop in _spans(len(a))] if xp is jnp else [b @ a.T]

    return _symmetric(sum_rows(panels, weights, rows))


def quadratic_forms(rows: Array, matrix: Array) -> Array:
    """diag(rows·matrix·rowsᵀ), from one triangle of a symmetric matrix."""
    total = 0 * rows[:, 0]
    for start, stop in _spans(len(matrix)):
        twice = namespace(matrix).concatenate([2 * matrix[:start, start:stop], matrix[start:stop, start:stop]])
        total += ((rows[:, :stop] @ twice) * rows[:, start:stop]).sum(axis=1)
    return total


def times(rows: Array, transform: Callable[[Array], Array], *matrices: Array) -> tuple[Array, ...]:
    """transform(rows)·M for each of the matrices."""
    if _on_host(rows, transform, matrices):
        return host.times(rows, transform, matrices)
    return map_rows(lambda block: tuple(transform(block) @ matrix for matrix in matrices), rows)


def outer(rows: Array, transform: Callable[[Array], Array]) -> tuple[Array, Array]:
    """A = transform(rows), and AAᵀ."""
    if _on_host(rows, transform):
        return host.outer(rows, transform)
    whole = transform(rows)
    return whole, gram(namespace(whole).ones(rows.shape[1], rows.dtype), whole.T)


def outer_of_product(rows: Array, left: Array) -> tuple[Array, Array]:
    """A = left·rows, and AAᵀ."""
    return host.outer_of_product(rows, left) if host.holds(rows, left) else outer(rows, lambda whole: left @ whole)
