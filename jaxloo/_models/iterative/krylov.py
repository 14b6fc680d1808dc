"""Conjugate gradients and Lanczos, on a block of independent right-hand sides."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxloo._core.precision import eps, full_precision
from jaxloo._core.tree import Tree
from jaxloo._linalg.arithmetic import divide, masked, squares

Linear = Callable[[Array], Array]

_LEAST_TOLERANCE = 1e-7  # far below the probes' noise, and its square, which a score sees, is near float64's eps
_TOLERANCE_EPS = 100  # rounding in the products stalls a residual at some tens of eps
_LANCZOS_MARGIN = {"float64": 100, "float32": 10}  # how far below `tolerance` Lanczos goes, since it cannot resume
_EXPANSION_EDGES = (32, 64, 128, 256)  # blocks of steps double, so expanding reads at most twice the vectors made


def tolerance(array: Array) -> float:
    """The relative residual at which a solve stops: 1e-7 in float64, 1e-5 in float32."""
    return max(_LEAST_TOLERANCE, _TOLERANCE_EPS * eps(array))


class _Iterate(NamedTuple):
    steps: Array | int
    x: Array
    r: Array
    direction: Array
    size: Array  # (1, columns): rᵀM⁻¹r, for the residual before this one


def solve(matrix: Linear, right: Array, precondition: Linear, max_iterations: int) -> Array:
    """matrix⁻¹·right, differentiated implicitly. A column that did not converge is NaN, in derivatives too."""

    def inner(a: Array, b: Array) -> Array:
        return jnp.sum(a * b, axis=0, keepdims=True)

    @full_precision
    def conjugate_gradients(matrix: Linear, right: Array) -> Array:
        def step(state: _Iterate) -> _Iterate:
            z = precondition(state.r)
            size = inner(state.r, z)
            direction = z + divide(size, state.size) * state.direction
            image = matrix(direction)
            curvature = inner(direction, image)
            length = jnp.where(size <= goal, 0, size / jnp.where(curvature > 0, curvature, jnp.nan))
            return _Iterate(state.steps + 1, state.x + length * direction, state.r - length * image, direction, size)

        goal, zero = tolerance(right) ** 2 * inner(right, precondition(right)), jnp.zeros_like(right)
        start = _Iterate(0, zero, right, zero, jnp.full_like(goal, jnp.inf))
        end = lax.while_loop(lambda state: (state.steps <= max_iterations) & jnp.any(state.size > goal), step, start)
        return jnp.where((end.size <= goal) & jnp.isfinite(goal), end.x, jnp.nan)

    return lax.custom_linear_solve(full_precision(matrix), right, conjugate_gradients, symmetric=True)


class Lanczos(Tree):
    """A's projection T on the Krylov space of each column b. It serves A + λI for every λ."""

    diagonal: Array  # (steps, columns), zero after the last step
    beside: Array  # (steps, columns): entry j joins j and j + 1
    leak: Array  # (steps, columns): the last step's link to the rest of the space, and zero elsewhere
    norm: Array  # ‖b‖
    vectors: Array | None  # (steps, p, columns), if there is room for them

    def solve(self, lam: Array, right: Array | None = None) -> Array:
        """(T + λI)⁻¹·right, by default for b itself."""
        right = jnp.zeros_like(self.diagonal).at[0].set(self.norm) if right is None else right
        bands = jnp.roll(self.beside, 1, axis=0).T, (self.diagonal + lam).T, self.beside.T
        return lax.linalg.tridiagonal_solve(*bands, right.T[..., None])[..., 0].T

    def residual(self, solution: Array) -> Array:
        return jnp.abs(jnp.sum(self.leak * solution, axis=0))

    def expand(self, solution: Array) -> Array:
        """The vector with these coordinates. Blocks of steps that were never taken are skipped."""
        assert self.vectors is not None
        total = jnp.zeros_like(self.vectors[0])
        edges = sorted({0, len(solution), *(e for e in _EXPANSION_EDGES if e < len(solution))})
        for start, stop in itertools.pairwise(edges):

            def add(total: Array, span: slice = slice(start, stop), vectors: Array = self.vectors) -> Array:  # noqa: B008
                return total + jnp.sum(vectors[span] * solution[span, None], axis=0)

            total = lax.cond((start == 0) | jnp.any(self.diagonal[start] != 0), add, lambda total: total, total)
        return total


class _Recurrence(NamedTuple):
    step: Array | int
    previous: Array
    v: Array
    link: Array  # between those two vectors
    pivot: Array  # the last of T + λI, for the least λ
    residual: Array  # relative, for that λ
    projection: Lanczos


def lanczos(matrix: Linear, b: Array, least_lam: Array, steps: int, keep_vectors: bool) -> Lanczos:
    """Run until the system with the least λ, and so with any, is solved, or for `steps` steps."""
    norm, blank = jnp.sqrt(squares(b, 0)), jnp.zeros((steps, b.shape[1]), b.dtype)
    goal = tolerance(b) / _LANCZOS_MARGIN[b.dtype.name]

    def step(state: _Recurrence) -> _Recurrence:
        j, previous, v, link, pivot, residual, projection = state
        going = residual > goal
        u = matrix(v) - link[None] * previous
        alpha = jnp.sum(u * v, axis=0)
        u = u - alpha[None] * v
        pivot, onward = alpha + least_lam - link**2 / pivot, jnp.sqrt(squares(u, 0))
        residual = jnp.where(going, residual * onward / jnp.abs(pivot), residual)
        last = going & ((residual <= goal) | (j == steps - 1))
        link = jnp.where(going & ~last, onward, 0)
        projection = projection.replace(
            diagonal=projection.diagonal.at[j].set(alpha),
            beside=projection.beside.at[j].set(link),
            leak=projection.leak.at[j].set(masked(onward, last)),
            vectors=None if projection.vectors is None else projection.vectors.at[j].set(v),
        )
        return _Recurrence(j + 1, v, divide(u, link[None]), link, pivot, residual, projection)

    vectors = jnp.zeros((steps, *b.shape), b.dtype) if keep_vectors else None
    empty = Lanczos(diagonal=blank, beside=blank, leak=blank, norm=norm, vectors=vectors)
    first, residual = divide(b, norm[None]), (norm > 0).astype(b.dtype)
    start = _Recurrence(0, jnp.zeros_like(b), first, blank[0], blank[0] + 1, residual, empty)
    return lax.while_loop(lambda state: (state.step < steps) & jnp.any(state.residual > goal), step, start).projection
