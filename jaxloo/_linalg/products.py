"""Products with tall matrices: in blocks of rows, by XLA or by NumPy."""

import itertools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxloo._core.rows import map_rows, sum_rows
from jaxloo._core.small import aligned
from jaxloo._core.tree import is_numpy, namespace
from jaxloo._core.types import Numbers, PyTree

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


def gram(
    weights: Array, rows: PyTree, transform: Callable[[PyTree], Array] = lambda block: block, signed: bool = False
) -> Array:
    """AᵀWA for A = transform(rows). Weights that may be negative, or have derivatives, are `signed`."""

    def panels(w: Array, block: PyTree) -> list[Array]:
        A: PyTree = transform(block)
        if is_numpy((w, A)) and not signed:
            # NumPy sees for itself that this product is symmetric.
            A = A if (w == 1).all() else np.multiply(A, np.sqrt(w)[:, None], out=None if A is block else A)
            return [A.T @ A]
        a = (A if signed else jnp.sqrt(w)[:, None] * A).T
        b = a * w[None] if signed else a
        return [b[start:stop] @ a[start:].T for start, stop in _spans(len(a))]

    return _symmetric(sum_rows(panels, weights, rows))


def quadratic_forms(rows: Array, matrix: Array) -> Array:
    """diag(rows·matrix·rowsᵀ), from one triangle of a symmetric matrix."""
    total = 0 * rows[:, 0]
    for start, stop in _spans(len(matrix)):
        twice = namespace(matrix).concatenate([2 * matrix[:start, start:stop], matrix[start:stop, start:stop]])
        total += namespace(rows).vecdot(rows[:, :stop] @ twice, rows[:, start:stop])
    return total


def times(rows: Array, transform: Callable[[Array], Array], *matrices: Array) -> tuple[Array, ...]:
    """transform(rows)·M for each of the matrices."""
    if not is_numpy((rows, matrices)):
        return map_rows(lambda block: tuple(transform(block) @ matrix for matrix in matrices), rows)

    def fill(block: Array, *parts: np.ndarray) -> tuple[()]:
        block = transform(block)
        for matrix, part in zip(matrices, parts, strict=True):
            np.matmul(block, matrix, out=part)
        return ()

    products = tuple(aligned((len(rows), matrix.shape[1]), rows.dtype) for matrix in matrices)
    map_rows(fill, rows, *products)
    return products  # type: ignore[return-value]


def outer(rows: Array, transform: Callable[..., Array], *per_row: Array) -> tuple[Array, Array]:
    """A = transform(rows, *per_row), and AAᵀ. `transform` may be given a block of the rows."""
    if not is_numpy(rows):
        return _with_square(transform(rows, *per_row))
    whole = aligned(rows.shape, rows.dtype)
    map_rows(lambda part, *block: np.copyto(part, transform(*block)), whole, rows, *per_row, width=rows.shape[1])
    return _with_square(whole)


def outer_of_product(rows: Array, left: Array) -> tuple[Array, Array]:
    """A = left·rows, and AAᵀ."""
    if not is_numpy((rows, left)):
        return _with_square(left @ rows)
    return _with_square(np.matmul(left, rows, out=aligned((len(left), rows.shape[1]), rows.dtype)))


def _with_square(whole: Numbers) -> tuple[Array, Array]:
    return whole, whole @ whole.T if is_numpy(whole) else gram(jnp.ones(whole.shape[1], whole.dtype), whole.T)  # type: ignore[return-value]
