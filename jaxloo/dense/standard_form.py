"""Removing the unpenalised directions, which leaves ‖z − Rγ‖² + penalties on γ alone."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from .. import lapack
from ..linalg import divide, norms
from ..precision import eps
from ..tree import Tree
from .orthonormal import Orthonormal
from .penalties import Penalties


class Coefficients(Tree):
    """β = penalised·γ + free·(z_free − coupling·γ). For a ridge penalty all are None, and β = γ."""

    penalised: Array | None = None
    free: Array | None = None
    coupling: Array | None = None

    def __call__(self, z_free: Array, gamma: Array) -> Array:
        beta = gamma if self.penalised is None else self.penalised @ gamma
        if self.free is None or self.coupling is None:
            return beta
        return beta + self.free @ (z_free[len(z_free) - len(self.coupling) :] - self.coupling @ gamma)

    def inverse(self, solve: Callable[[Array], Array], v: Array) -> Array:
        """(XᵀWX + the penalties)⁻¹v, given the same for γ."""
        on_gamma = v if self.penalised is None else self.penalised.T @ v
        if self.free is None or self.coupling is None:
            return self(v[:0], solve(on_gamma))
        z_free = self.free.T @ v
        return self(z_free, solve(on_gamma - self.coupling.T @ z_free))


class StandardForm(Tree):
    to_free: Array  # from the centred rows to the free basis
    to_penalised: Array
    free_df: Array
    R: Array  # rows that are alive first, the rest zero
    alive: Array
    coefficients: Coefficients


def standard_form(qr: Orthonormal, penalties: Penalties) -> StandardForm:
    R = qr.R if penalties.penalised is None else qr.R @ penalties.penalised
    if penalties.free is None or penalties.uncertainty is None or not penalties.free.size:
        return StandardForm(
            to_free=qr.to_basis[:, :0],
            to_penalised=qr.to_basis,
            free_df=jnp.zeros((), int),
            R=R,
            alive=qr.alive,
            coefficients=Coefficients(penalised=penalties.penalised),
        )

    # A free direction counts only if X moves along it by more than the error in the direction itself.
    # Otherwise the constant in a B-spline basis would pass for a second intercept.
    noise = 16 * eps(R) * penalties.uncertainty * norms(norms(qr.R, 0)[:, None] * penalties.free, 0)
    directions = divide(penalties.free, noise)
    u, s, vt = lapack.svd(qr.R @ directions)
    seen = (s > 1) & qr.alive[: len(s)]
    u, free_df = u * seen * qr.alive[:, None], jnp.sum(seen)

    alive = jnp.arange(len(R)) < jnp.sum(qr.alive) - free_df
    rest = jnp.roll(lapack.qr(u, mode="complete")[0], -free_df, axis=1) * alive
    coefficients = Coefficients(
        penalised=penalties.penalised, free=directions @ divide(vt.T, s, seen), coupling=u.T @ R
    )
    return StandardForm(
        to_free=qr.to_basis @ u,
        to_penalised=qr.to_basis @ rest,
        free_df=free_df,
        R=rest.T @ R,
        alive=alive,
        coefficients=coefficients,
    )
