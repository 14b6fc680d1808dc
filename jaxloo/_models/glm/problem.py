"""The penalised fit at one λ, posed in the basis of the Gaussian smoother.

That smoother keeps H of each coordinate and removes N = I − H, so its penalty is H⁻¹N. Writing the coordinates as
z = Hv spares that inverse, and serves every λ from 0 to ∞, for tall or wide data and for kernels:

    η = offset + Bz,     objective = Σw·d(y, η) + zᵀNv,
    BᵀWg + Nv = 0,       with the Jacobian J = GH + N,     G = BᵀWCB.

At a curvature of 1, J is the identity. So however collinear or badly scaled the data is, J is only as
ill-conditioned as the curvatures are uneven.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from jaxloo._contract.family import Family
from jaxloo._core.control import stop_gradient
from jaxloo._core.precision import eps
from jaxloo._core.tree import Tree, namespace
from jaxloo._core.types import PyTree
from jaxloo._linalg.factorisations import inverted, log_abs_det
from jaxloo._models.dense.first_order import FirstOrderHat
from jaxloo._models.dense.hat import ProjectedHat
from jaxloo._models.glm.span import Span


class Mode(NamedTuple):
    """The fit, and what Newton's method knew there."""

    v: Array  # (m, r)
    z: Array
    gram: PyTree  # G
    inverse: Array  # J⁻¹, or NaN if the method did not converge


def applied(matrix: Array, v: Array) -> Array:
    return (matrix @ v.ravel()).reshape(v.shape)


class Problem(Tree):
    family: Family
    y: Array  # (n, 1)
    w: Array  # (n,), over the typical curvature
    offset: Array  # (n, m)
    spread: Array  # a typical change of η
    span: Span = None  # type: ignore[assignment]  # these three come from `shrunk_by`
    kept: Array = None  # type: ignore[assignment]  # H, or its diagonal
    removed: Array = None  # type: ignore[assignment]  # N

    def shrunk_by(self, hat: ProjectedHat, active_free: Array) -> Self:
        """With the Gaussian smoother's B, H and N. A column that is zero gets an N of 1, so that J is regular."""
        xp, basis, shrinkage, q = hat.xp, hat.basis, hat.shrinkage, len(active_free)
        active = xp.concatenate([active_free, basis.active.astype(active_free.dtype)])
        columns = active[:, None] if shrinkage.diagonal else xp.diag(active)
        kept, removed = hat.kept(columns), xp.concatenate([0 * columns[:q], shrinkage.removed(columns[q:])])
        kept, removed = (kept[:, 0], xp.diag(removed[:, 0])) if shrinkage.diagonal else (kept, removed)
        return self.replace(
            span=Span(parts=(basis.free, basis.penalised)), kept=kept, removed=removed + xp.diag(1 - active)
        )

    # The rows.

    def counted(self, eta: Array) -> Array:
        """A row of weight zero may be so far out that its mean overflows."""
        return namespace(eta).where(self.w[:, None] > 0, eta, 0)

    def link(self, z: Array) -> Array:
        return self.offset + self.times(z)

    def deviance(self, eta: Array) -> Array:
        return self.w @ self.family.deviance(self.y, self.counted(eta))[:, 0]

    def slopes(self, eta: Array) -> tuple[Array, Array]:
        """wg, (n, m), and wc, (n, m, m)."""
        g, c = self.family.slopes(self.y, self.counted(eta))
        return self.w[:, None] * g, self.w[:, None, None] * c.reshape(*g.shape, -1)

    # The coordinates.

    def keep(self, columns: Array) -> Array:
        """(I ⊗ H)·columns."""
        blocks = columns.reshape(self.offset.shape[1], len(self.kept), -1)
        kept = self.kept[None, :, None] * blocks if self.kept.ndim == 1 else self.kept[None] @ blocks
        return kept.reshape(columns.shape)

    def penalty(self, v: Array, z: Array) -> Array:
        return (z * self.pull(v)).sum()

    def residual(self, g: Array, v: Array) -> Array:
        return self.coordinates(g) + self.pull(v)

    def jacobian(self, gram: PyTree, damping: Array | float = 0.0) -> Array:
        xp, m, reduced = namespace(gram), self.offset.shape[1], self.reduced(gram)
        removed = self.removed if m == 1 else xp.kron(xp.eye(m, dtype=reduced.dtype), self.removed)
        return self.keep(reduced + xp.diag(xp.full(len(reduced), damping, reduced.dtype))).T + removed

    def rounding(self, gram: PyTree, inverse: Array) -> Array:
        """A bound on the relative error that G's rounding puts in J⁻¹."""
        return eps(inverse) * abs(inverse).max(initial=0) * abs(self.reduced(gram)).max(initial=0)

    def perturbed(self, mode: Mode, hat: FirstOrderHat) -> tuple[Self, Mode]:
        """The same, after a change in the data has added YBᵀ + BYᵀ to BHBᵀ.

        Y's part inside the span changes H. Its part outside becomes more columns, which are zero but have derivatives.
        """
        span, r = self.span, self.span.width
        inside = span.coordinates(hat.weights.values[:, None] * hat.Y)
        identity, zero, change = jnp.eye(r, dtype=inside.dtype), jnp.zeros_like(inside), inside + inside.T
        kept = self.kept if self.kept.ndim == 2 else jnp.diag(self.kept)
        wider = self.replace(
            span=Span(parts=(*span.parts, hat.Y - span.times(inside))),
            kept=jnp.block([[kept + change, identity], [identity, zero]]),
            removed=jnp.block([[self.removed - change, -identity], [zero, identity]]),
        )
        v, z, gram = *(jnp.pad(a, ((0, 0), (0, r))) for a in mode[:2]), self.twice_as_wide(mode.gram)
        return wider, Mode(v, z, gram, inverted(stop_gradient(wider.jacobian(gram))) + 0 * mode.inverse.sum())

    # A large factor adds coordinates before these, and overrides the rest.

    def origin(self) -> Mode:
        """Zero, where the curvature is about 1, which makes J about the identity."""
        xp, m, r = namespace(self), self.offset.shape[1], self.span.width
        zero, identity = xp.zeros((m, r), self.y.dtype), xp.eye(m * r, dtype=self.y.dtype)
        return Mode(zero, zero, identity, identity)

    def z_of(self, v: Array) -> Array:
        return self.keep(v)

    def pull(self, v: Array) -> Array:
        """Nv."""
        return v @ self.removed.T

    def times(self, z: Array) -> Array:
        return self.span.times(z)

    def coordinates(self, g: Array) -> Array:
        return self.span.coordinates(g)

    def gram(self, c: Array) -> PyTree:
        return self.span.gram(c)

    def reduced(self, gram: PyTree) -> Array:
        """G, once any other coordinates are eliminated."""
        return gram

    def twice_as_wide(self, gram: PyTree) -> PyTree:
        m, r = self.offset.shape[1], self.span.width
        return jnp.pad(gram.reshape(m, r, m, r), 2 * ((0, 0), (0, r))).reshape(2 * m * r, -1)

    def multiply(self, gram: PyTree, z: Array) -> Array:
        return applied(gram, z)

    def solve(self, gram: PyTree, inverse: Array, right: Array) -> Array:
        """J⁻¹·right."""
        return applied(inverse, right)

    def variances(self, gram: PyTree, covariance: Array) -> Array:
        """q, (n, m, m)."""
        return self.span.variances(covariance)

    def df(self, gram: PyTree, inverse: Array) -> Array:
        """tr ΣG, which is tr(I − J⁻¹N)."""
        m, r = self.offset.shape[1], self.span.width
        return m * r - namespace(inverse).einsum("aiaj,ji->", inverse.reshape(m, r, m, r), self.removed)

    def log_det(self, gram: PyTree, jacobian: Array) -> Array:
        return log_abs_det(jacobian)
