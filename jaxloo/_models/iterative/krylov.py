"""Conjugate gradients and Lanczos, on a block of independent right-hand sides."""

import itertools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxloo._core.precision import eps, full_precision
from jaxloo._core.tree import Tree
from jaxloo._linalg.arithmetic import divide, squares

Linear = Callable[[Array], Array]


def tolerance(array: Array) -> float:
    """The relative residual at which a solve stops: 1e-7 in float64, 1e-5 in float32."""
    return max(1e-7, 100 * eps(array))


def solve(matrix: Linear, right: Array, precondition: Linear, max_iterations: int) -> Array:
    """matrix⁻¹·right, differentiated implicitly. A column that did not converge is NaN, in derivatives too."""

    @full_precision
    def conjugate_gradients(matrix: Linear, right: Array) -> Array:
        def step(state: Any) -> Any:
            count, x, r, direction, previous = state
            z = precondition(r)
            size = jnp.sum(r * z, axis=0)
            going = ~(size <= goal)
            direction = z + divide(size, previous) * direction
            image = matrix(direction)
            curvature = jnp.sum(direction * image, axis=0)
            length = jnp.where(going, size / jnp.where(curvature > 0, curvature, jnp.nan), 0)
            return count + 1, x + length * direction, r - length * image, direction, size

        goal, zero = tolerance(right) ** 2 * jnp.sum(right * precondition(right), axis=0), jnp.zeros_like(right)
        start = (0, zero, right, zero, jnp.full_like(goal, jnp.inf))
        _, x, r, _, size = lax.while_loop(lambda s: (s[0] <= max_iterations) & jnp.any(s[4] > goal), step, start)
        return jnp.where((size <= goal) & jnp.isfinite(goal), x, jnp.nan)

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
        below = jnp.roll(self.beside, 1, axis=0)
        return lax.linalg.tridiagonal_solve(below.T, (self.diagonal + lam).T, self.beside.T, right.T[..., None])[
            ..., 0
        ].T

    def residual(self, solution: Array) -> Array:
        return jnp.abs(jnp.sum(self.leak * solution, axis=0))

    def expand(self, solution: Array) -> Array:
        """The vector with these coordinates. Blocks of steps that were never taken are skipped."""
        assert self.vectors is not None
        total = jnp.zeros_like(self.vectors[0])
        edges = sorted({0, len(solution), *(e for e in (32, 64, 128, 256) if e < len(solution))})
        for start, stop in itertools.pairwise(edges):

            def add(total: Array, span: slice = slice(start, stop), vectors: Array = self.vectors) -> Array:  # noqa: B008
                return total + jnp.sum(vectors[span] * solution[span, None], axis=0)

            total = lax.cond((start == 0) | jnp.any(self.diagonal[start] != 0), add, lambda total: total, total)
        return total


def lanczos(matrix: Linear, b: Array, least_lam: Array, steps: int, keep_vectors: bool) -> Lanczos:
    """Run until the system with the least λ, and so with any, is solved, or for `steps` steps."""
    norm, blank = jnp.sqrt(squares(b, 0)), jnp.zeros((steps, b.shape[1]), b.dtype)
    goal = 1e-2 * tolerance(b) if b.dtype == jnp.float64 else tolerance(b) / 10

    def step(state: Any) -> Any:
        j, previous, v, link, pivot, residual, found = state
        going = residual > goal
        u = matrix(v) - link * previous
        alpha = jnp.sum(u * v, axis=0)
        u = u - alpha * v
        pivot, onward = alpha + least_lam - link**2 / pivot, jnp.sqrt(squares(u, 0))
        residual = jnp.where(going, residual * onward / jnp.abs(pivot), residual)
        last = going & ((residual <= goal) | (j == steps - 1))
        link = jnp.where(going & ~last, onward, 0)
        found = found.replace(
            diagonal=found.diagonal.at[j].set(alpha),
            beside=found.beside.at[j].set(link),
            leak=found.leak.at[j].set(onward * last),
            vectors=found.vectors.at[j].set(v) if keep_vectors else None,
        )
        return j + 1, v, divide(u, link), link, pivot, residual, found

    vectors = jnp.zeros((steps, *b.shape), b.dtype) if keep_vectors else None
    found = Lanczos(diagonal=blank, beside=blank, leak=blank, norm=norm, vectors=vectors)
    start = (0, jnp.zeros_like(b), divide(b, norm), blank[0], blank[0] + 1, (norm > 0).astype(b.dtype), found)
    return lax.while_loop(lambda s: (s[0] < steps) & jnp.any(s[5] > goal), step, start)[-1]
