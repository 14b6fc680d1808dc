"""What λ does inside the penalised span."""

from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from jaxloo._core.rows import map_rows
from jaxloo._core.tree import Tree


class Shrinkage(Tree):
    """In the penalised basis, the fit keeps Hz of the coordinates z, and removes Nz = z − Hz."""

    diagonal: ClassVar[bool] = False

    def removed(self, z: Array) -> Array:
        """Nz, accurate even where it is tiny."""
        raise NotImplementedError

    def removed_trace(self) -> Array:
        raise NotImplementedError

    def removed_diagonal(self, rows: Array) -> Array:
        """diag(rows·N·rowsᵀ)."""
        raise NotImplementedError

    def kept(self, z: Array) -> Array:
        raise NotImplementedError

    def kept_trace(self) -> Array:
        raise NotImplementedError

    def kept_diagonal(self, rows: Array) -> Array:
        raise NotImplementedError

    def gamma(self, z: Array) -> Array:
        """The penalised coefficients."""
        raise NotImplementedError

    def solve(self, v: Array) -> Array:
        """(RᵀR + the penalties)⁻¹v, for v shaped like γ."""
        raise NotImplementedError

    def log_determinant(self) -> Array:
        """log det N."""
        raise NotImplementedError

    def resolution(self) -> Array | float:
        """A 1 − h up to this stands for zero."""
        return 0.0


class Engine(Tree):
    """A factorisation of the penalised problem. The methods mirror those of `Smoother`."""

    low: Array  # (k,): the logs of the smallest and largest squared singular values that each λ competes with
    high: Array

    def at(self, log_lam: Array) -> Shrinkage:
        raise NotImplementedError

    def largest(self) -> Array:
        """`high`, or a closer bound."""
        return self.high

    def along_axes(self, log_lam: Array) -> "Engine":
        return self

    def taylor_model(self, log_lam: Array) -> "Engine":
        return self

    def footprint(self, rows: int) -> int:
        return rows


def weighted_squares(rows: Array, factors: Array) -> Array:
    """diag(rows·diag(factors)·rowsᵀ). Under vmap, a grid of factors makes this one matrix product."""
    return map_rows(lambda block: combine(jnp.square(block), factors[:, None]), rows)[:, 0]


def combine(rows: Array, z: Array) -> Array:
    """rows·z. A grid of single columns makes a narrow product, which XLA runs faster this way round."""
    return jnp.tensordot(z, rows, (0, 1)).T if z.shape[1] == 1 else rows @ z
