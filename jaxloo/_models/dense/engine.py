"""What λ does inside the penalised span."""

from abc import abstractmethod
from types import ModuleType
from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from jaxloo._core.rows import map_rows
from jaxloo._core.tree import Tree, is_numpy, namespace


class Shrinkage(Tree):
    """In the penalised basis, the fit keeps Hz of the coordinates z, and removes Nz = z − Hz."""

    log_lam: Array  # (k,), or () if it is diagonal; an engine may have bounded it

    diagonal: ClassVar[bool] = False

    @property
    def xp(self) -> ModuleType:
        return namespace(self.log_lam)

    @abstractmethod
    def removed(self, z: Array) -> Array:
        """Nz, accurate even where it is tiny."""

    @abstractmethod
    def removed_trace(self) -> Array:
        """tr N."""

    @abstractmethod
    def removed_diagonal(self, rows: Array) -> Array:
        """diag(rows·N·rowsᵀ)."""

    @abstractmethod
    def kept(self, z: Array) -> Array:
        """Hz."""

    @abstractmethod
    def kept_trace(self) -> Array:
        """tr H."""

    @abstractmethod
    def kept_diagonal(self, rows: Array) -> Array:
        """diag(rows·H·rowsᵀ)."""

    @abstractmethod
    def gamma(self, z: Array) -> Array:
        """The penalised coefficients."""

    @abstractmethod
    def solve(self, v: Array) -> Array:
        """(RᵀR + the penalties)⁻¹v, for v shaped like γ."""

    @abstractmethod
    def log_determinant(self) -> Array:
        """log det N."""

    def kept_beside(self, free: int, z: Array) -> Array:
        """Hz for coordinates in the whole basis, of which the first `free` are never shrunk."""
        return self.xp.concatenate([z[:free], self.kept(z[free:])])

    def limit_at_zero(self, z: Array) -> Array:
        """The limit of Nz/λ if λ is exactly zero, and otherwise zero."""
        return self.xp.zeros_like(z)

    def resolution(self) -> Array | float:
        """A 1 − h up to this stands for zero."""
        return 0.0


class Engine(Tree):
    """A factorisation of the penalised problem. The methods mirror those of `Smoother`."""

    low: Array  # (k,): the logs of the smallest and largest squared singular values that each λ competes with
    high: Array

    uses_namespace: ClassVar[bool] = True  # whether `at` and its result can run in NumPy too

    @abstractmethod
    def at(self, log_lam: Array) -> Shrinkage:
        """What `log_lam` does to the coordinates."""

    @abstractmethod
    def widened(self, extra: int) -> "Engine":
        """In NumPy, for a square basis that has gained `extra` rows of weight zero and as many inactive columns."""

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
    return map_rows(lambda block: combine(block * block, factors[:, None]), rows)[:, 0]


def combine(rows: Array, z: Array) -> Array:
    """rows·z. A grid of single columns makes a narrow product, which XLA runs faster this way round."""
    return rows @ z if z.shape[1] > 1 or is_numpy((rows, z)) else jnp.tensordot(z, rows, (0, 1)).T
