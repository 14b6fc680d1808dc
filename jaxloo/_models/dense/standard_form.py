"""Removing the unpenalised directions, which leaves ‖z − Rγ‖² + penalties on γ alone."""

from collections.abc import Callable

from jax import Array

from jaxloo._core.precision import eps
from jaxloo._core.tree import Tree, namespace
from jaxloo._linalg import lapack
from jaxloo._linalg.arithmetic import divide, mask_matrix, masked, norms, squares
from jaxloo._linalg.factorisations import graded_basis
from jaxloo._linalg.tolerances import RANK_ULPS, TOLERANCE_DIGITS
from jaxloo._models.dense.orthonormal import Orthonormal, is_rounding
from jaxloo._models.dense.penalties import Penalties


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
    R: Array  # rows that are active first, the rest zero
    active: Array
    coefficients: Coefficients


def standard_form(qr: Orthonormal, penalties: Penalties) -> StandardForm:
    xp = namespace(qr.R)
    R = qr.R if penalties.penalised is None else qr.R @ penalties.penalised
    if penalties.free is None or penalties.uncertainty is None or not penalties.free.size:
        return StandardForm(
            to_free=qr.to_basis[:, :0],
            to_penalised=qr.to_basis,
            free_df=xp.zeros((), int),
            R=R,
            active=qr.active,
            coefficients=Coefficients(penalised=penalties.penalised),
        )

    rounding = penalties.data_eps or eps(R)
    size = norms(norms(qr.R, 0)[:, None] * penalties.free, 0)
    # A free direction counts only if X moves along it by more than the error in the direction itself.
    # Otherwise the constant in a B-spline basis would pass for a second intercept.
    noise = RANK_ULPS * xp.maximum(eps(R) * penalties.uncertainty, rounding)
    ceiling = RANK_ULPS * rounding**TOLERANCE_DIGITS
    unit = xp.maximum(noise, ceiling)
    directions = divide(penalties.free, (unit * size)[None])
    M = qr.R @ directions

    # With [M; I]·T orthonormal, its top has M's left singular vectors, and the singular values s/√(1 + s²).
    # Squaring those loses nothing near s = 1, where the rank is decided.
    stack, T, _ = graded_basis(xp.concatenate([M, xp.eye(M.shape[1], dtype=M.dtype)]))
    top = stack[: len(M)]
    vectors = masked(lapack.eigh(mask_matrix(~qr.active, top) - top @ top.T)[1], qr.active[:, None])
    u = vectors[:, : M.shape[1]]
    images = M.T @ u
    s = norms(images, 0)
    above_noise = s**2 > norms((noise / unit)[:, None] * images, 0)
    counts = above_noise & ~is_rounding(xp.where(above_noise, ceiling * s, 0), qr.evenness * ceiling, rounding)
    seen = xp.cumsum(~counts) == 0
    u, free_df = masked(u, seen[None]), xp.sum(seen)

    active = xp.arange(len(R)) < xp.sum(qr.active) - free_df
    rest = masked(xp.roll(vectors, -free_df, axis=1), active[None])
    coefficients = Coefficients(
        penalised=penalties.penalised, free=directions @ _least_norm(M, u, top.T @ u, T), coupling=u.T @ R
    )
    return StandardForm(
        to_free=qr.to_basis @ u,
        to_penalised=qr.to_basis @ rest,
        free_df=free_df,
        R=rest.T @ R,
        active=active,
        coefficients=coefficients,
    )


def _least_norm(M: Array, u: Array, right: Array, T: Array) -> Array:
    """M⁺u, for left singular vectors u, from the T that orthonormalises [M; I] and `right` = (MT)ᵀu."""
    guess = T @ right
    # T is largest on M's null space, so its rounding must be filtered out there, and refined away elsewhere.
    guess = divide(guess - T @ (T.T @ guess), squares(right, 0)[None] ** 2)
    return 2 * guess - guess @ (u.T @ (M @ guess))
