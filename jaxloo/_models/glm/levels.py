"""A random effect with many levels, which gets no columns.

Its block of the Hessian is a diagonal, D = d + λ, so its coordinates u are eliminated first. With C its block beside
the basis and E = D⁻¹C, that leaves G − CᵀE, which is as small as the rest of the model.
"""

import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array

from jaxloo._core.compiled import numpy_or_jit
from jaxloo._core.control import stop_gradient
from jaxloo._core.precision import eps
from jaxloo._core.small import padded_to
from jaxloo._core.tree import Tree, is_numpy, namespace, static
from jaxloo._linalg.products import quadratic_forms
from jaxloo._models.glm.problem import Mode, Problem, applied
from jaxloo._models.glm.span import Span, joined


class Levels(Tree):
    """The matrix Z, which has one entry in each row."""

    codes: Array  # (n,)
    values: Array  # (n,): ones, or x for random slopes
    log_sizes: Array  # the logs of the least and the greatest entry of ZᵀWZ that is not zero
    count: int = static()
    position: int = static()  # of its λ among the model's

    def times(self, u: Array) -> Array:
        """Zu, for u with a leading axis of levels."""
        return self.values.reshape(-1, *[1] * (u.ndim - 1)) * u[self.codes]

    def sums(self, factors: Array, rows: Array) -> Array:
        """Zᵀ·diag(factors)·rows."""
        entries = factors * self.values
        if not is_numpy((entries, rows)):
            return jax.ops.segment_sum(entries[:, None] * rows, self.codes, self.count)
        return scipy.sparse.csc_array((entries, self.codes, np.arange(len(rows) + 1)), (self.count, len(rows))) @ rows

    def sizes(self, w: Array) -> Array:
        """The diagonal of ZᵀWZ."""
        return self.sums(w, self.values[:, None])[:, 0]

    def others(self, log_lam: Array) -> Array:
        return namespace(log_lam).concatenate([log_lam[: self.position], log_lam[self.position + 1 :]])

    def among(self, others: Array, own: Array) -> Array:
        return namespace((others, own)).concatenate([others[: self.position], own[None], others[self.position :]])

    def padded(self, rows: int) -> Self:
        return self.replace(codes=padded_to(self.codes, rows), values=padded_to(self.values, rows))


@numpy_or_jit("count", "position")
def levels_for(codes: Array, values: Array, w: Array, count: int, position: int) -> Levels:
    levels = Levels(codes=codes, values=values, log_sizes=w[:2], count=count, position=position)
    xp, sizes = namespace(levels), stop_gradient(levels.sizes(w))
    logs = xp.log(xp.where(sizes > 0, sizes, xp.where(sizes.max() > 0, sizes.max(), 1)))
    return levels.replace(log_sizes=xp.stack([logs.min(), logs.max()]))


class Arrow(NamedTuple):
    """G, with the levels."""

    dense: Array
    cross: Array  # C, (levels, r)
    diagonal: Array  # d


class LevelProblem(Problem):
    """Coordinates are (1, levels + r), with u first."""

    levels: Levels
    lam: Array = None  # type: ignore[assignment]  # over the typical curvature; it comes from `with_penalty`

    def with_penalty(self, log_lam: Array) -> Self:
        """λ = 0 and ∞ become values at which the elimination keeps half its digits, and does not overflow."""
        digits, log_size = -math.log(eps(log_lam)), self.levels.log_sizes[1]
        return self.replace(lam=namespace(log_lam).exp(log_lam.clip(log_size - digits / 2, log_size + digits)))

    def split(self, v: Array) -> tuple[Array, Array]:
        """u, (levels,), and the rest, (1, r)."""
        return v[0, : self.levels.count], v[:, self.levels.count :]

    @staticmethod
    def _joined(u: Array, v: Array) -> Array:
        return joined((u[None], v))

    def means(self, gram: Arrow) -> Array:
        """E: each level's shrunken mean of the basis."""
        return gram.cross / (gram.diagonal + self.lam)[:, None]

    def origin(self) -> Mode:
        dense, sizes = super().origin(), self.levels.sizes(self.w)
        zero = self._joined(0 * sizes, dense.v)
        return Mode(zero, zero, Arrow(dense.gram, sizes[:, None] * dense.v, sizes), dense.inverse)

    def z_of(self, v: Array) -> Array:
        u, v = self.split(v)
        return self._joined(u, self.keep(v))

    def pull(self, v: Array) -> Array:
        u, v = self.split(v)
        return self._joined(self.lam * u, super().pull(v))

    def times(self, z: Array) -> Array:
        u, z = self.split(z)
        return self.levels.times(u[:, None]) + super().times(z)

    def coordinates(self, g: Array) -> Array:
        return self._joined(self.levels.sums(g[:, 0], namespace(g).ones_like(g))[:, 0], super().coordinates(g))

    def gram(self, c: Array) -> Arrow:
        cross = joined(tuple(self.levels.sums(c[:, 0, 0], part) for part in self.span.parts))
        return Arrow(super().gram(c), cross, self.levels.sizes(c[:, 0, 0]))

    def reduced(self, gram: Arrow) -> Array:
        root = gram.cross * ((gram.diagonal + self.lam) ** -0.5)[:, None]
        return gram.dense - root.T @ root

    def twice_as_wide(self, gram: Arrow) -> Arrow:
        cross = jnp.pad(gram.cross, ((0, 0), (0, self.span.width)))
        return Arrow(super().twice_as_wide(gram.dense), cross, gram.diagonal)

    def multiply(self, gram: Arrow, z: Array) -> Array:
        u, z = self.split(z)
        return self._joined(gram.diagonal * u + gram.cross @ z[0], applied(gram.dense, z) + (u @ gram.cross)[None])

    def solve(self, gram: Arrow, inverse: Array, right: Array) -> Array:
        (own, rest), pivots = self.split(right), gram.diagonal + self.lam
        v = applied(inverse, rest - (own / pivots @ gram.cross)[None])
        return self._joined((own - gram.cross @ self.keep(v)[0]) / pivots, v)

    def variances(self, gram: Arrow, covariance: Array) -> Array:
        within = joined(self.span.parts) - self.levels.times(self.means(gram))
        own = self.levels.values * self.levels.times(1 / (gram.diagonal + self.lam))
        return Span(parts=(within,)).variances(covariance) + own[:, None, None]

    def level_variances(self, gram: Arrow, inverse: Array) -> Array:
        return 1 / (gram.diagonal + self.lam) + quadratic_forms(self.means(gram), self.keep(inverse))

    def level_df(self, gram: Arrow, inverse: Array) -> Array:
        """1 − λ·var(u), in a form that keeps its digits at a large λ."""
        return gram.diagonal / (gram.diagonal + self.lam) - self.lam * quadratic_forms(
            self.means(gram), self.keep(inverse)
        )

    def df(self, gram: Arrow, inverse: Array) -> Array:
        return super().df(gram, inverse) + self.level_df(gram, inverse).sum()

    def log_det(self, gram: Arrow, jacobian: Array) -> Array:
        return super().log_det(gram, jacobian) + namespace(gram).log1p(gram.diagonal / self.lam).sum()
