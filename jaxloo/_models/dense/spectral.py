"""One penalty: a single decomposition serves every λ."""

from collections.abc import Callable
from typing import ClassVar

import jax
import numpy as np
from jax import Array

from jaxloo._core.control import with_rule
from jaxloo._core.small import padded_to
from jaxloo._core.tree import namespace
from jaxloo._linalg.arithmetic import divide, masked
from jaxloo._linalg.tolerances import negligible
from jaxloo._models.dense.engine import Engine, Shrinkage, weighted_squares


class Spectral(Engine):
    """In the basis of left singular vectors, H = diag(s²/(s² + λ))."""

    log_s2: Array  # (r,)
    active: Array
    right: Array  # γ = rightᵀ·mix·Hz
    mix: Array | None = None  # lets wide data use X itself as `right`
    defect: Array | None = None  # I − UᵀR·rightᵀ, which is rounding

    def largest(self) -> Array:
        return namespace(self.log_s2).maximum(self.low, self.log_s2.max(initial=-np.inf))

    def widened(self, extra: int) -> "Spectral":
        width = len(self.active) + extra
        return self.replace(
            log_s2=padded_to(self.log_s2, width, -np.inf),
            active=padded_to(self.active, width),
            right=padded_to(self.right, width),
            mix=None if self.mix is None else np.pad(self.mix, (0, extra)),
            defect=None if self.defect is None else np.pad(self.defect, (0, extra)),
        )

    def combination(self, keep: Callable[[Array], Array], z: Array) -> Array:
        """What `right`'s rows are combined by to make γ, where `keep` is H."""
        kept = keep(z)
        # A step of refinement gives each coefficient its own relative accuracy. It is shrunk like the fit,
        # or it would put rounding over a tiny singular value into the coefficients.
        kept = kept if self.defect is None else kept + keep(self.defect @ kept)
        return kept if self.mix is None else self.mix @ kept

    def at(self, log_lam: Array) -> "Filter":
        xp, log_lam, visible = namespace(log_lam), log_lam[0], self.log_s2 > -np.inf
        ratio = xp.where(visible, log_lam - xp.where(visible, self.log_s2, 0), np.inf)
        removing = xp.where(self.active, with_rule(_logistic, ratio), 0)
        return Filter(engine=self, log_lam=log_lam, log_ratio=ratio, removing=removing)


class Filter(Shrinkage):
    engine: Spectral
    log_ratio: Array  # log(λ/s²)
    removing: Array  # λ/(s² + λ)

    diagonal: ClassVar[bool] = True

    @property
    def keeping(self) -> Array:
        return with_rule(_logistic, -self.log_ratio)

    def removed(self, z: Array) -> Array:
        return self.removing[:, None] * z

    def removed_trace(self) -> Array:
        return self.xp.sum(self.removing)

    def removed_diagonal(self, rows: Array) -> Array:
        return weighted_squares(rows, self.removing)

    def kept(self, z: Array) -> Array:
        return self.keeping[:, None] * z

    def kept_trace(self) -> Array:
        return self.xp.sum(self.keeping)

    def kept_diagonal(self, rows: Array) -> Array:
        return weighted_squares(rows, self.keeping)

    def gamma(self, z: Array) -> Array:
        return (self.engine.combination(self.kept, z).T @ self.engine.right).T

    def _from_basis(self, z: Array) -> Array:
        return ((z if self.engine.mix is None else self.engine.mix @ z).T @ self.engine.right).T

    def _to_basis(self, v: Array) -> Array:
        return self.engine.right @ v if self.engine.mix is None else self.engine.mix.T @ (self.engine.right @ v)

    def solve(self, v: Array) -> Array:
        engine, z, s2 = self.engine, self._to_basis(v), self.xp.exp(self.engine.log_s2)[:, None]
        # The first projection leaves rounding the size of v, which would hide a large column's tiny entry.
        unseen = v - self._from_basis(s2 * z)
        unseen -= self._from_basis(s2 * self._to_basis(unseen))
        has_null_space = (self.xp.sum(engine.active) < len(v)) & (self.log_lam > -np.inf)
        z = z if engine.defect is None else z + engine.defect.T @ self.kept(z)
        return self.gamma(z) + unseen * self.xp.exp(-self.xp.where(has_null_space, self.log_lam, np.inf))

    def log_determinant(self) -> Array:
        return -self.xp.sum(self.xp.logaddexp(-self.log_ratio, 0))

    def limit_at_zero(self, z: Array) -> Array:
        return masked(divide(z, self.xp.exp(self.engine.log_s2)[:, None]), self.log_lam == -np.inf)

    def resolution(self) -> Array:
        return self.xp.where(self.log_lam == -np.inf, negligible(self.log_lam), 0)


@jax.custom_jvp
def _logistic(x: Array) -> Array:
    return 1 / (1 + namespace(x).exp(-x))


@_logistic.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # JAX's own rule has 1 − σ(x), which loses the slope on the plateau at large λ.
    (x,), (dx,) = primals, tangents
    value = _logistic(x)
    return value, value * _logistic(-x) * dx


def spectral(log_s2: Array, active: Array, right: Array, mix: Array | None = None) -> Spectral:
    xp = namespace((log_s2, active))
    log_s2 = xp.where(active, log_s2, -np.inf)
    visible, largest = log_s2 > -np.inf, xp.max(log_s2, initial=-np.inf)
    low = xp.min(xp.where(visible, log_s2, np.inf), initial=np.inf)
    log_trace = largest + xp.log(xp.sum(xp.exp(log_s2 - largest)))
    ends = xp.where(xp.any(visible), xp.stack([low, log_trace]), 0)
    return Spectral(low=ends[:1], high=ends[1:], log_s2=log_s2, active=active, right=right, mix=mix)


def spectral_from_svd(R: Array, active: Array, svd: tuple[Array, Array, Array]) -> tuple[Spectral, Array]:
    """The engine, and the rotation into its basis."""
    u, s, vt = svd
    active = active[: len(s)] & (s > 0)
    u, right = masked(u, active[None]), divide(vt, s[:, None], active[:, None])
    return spectral(2 * namespace(s).log(s), active, right).replace(defect=u.T @ (u - R @ right.T)), u
