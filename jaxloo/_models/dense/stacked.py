"""Many penalties: each λ takes one factorisation, whose size does not depend on the number of rows.

Both forms orthonormalise a stack of two blocks, [top; scaled bottom], into W = [W₁; W₂]:

    primal   [R; √λ·E]     H = W₁W₁ᵀ     any penalties
    dual     [I; Rᵀ/√λ]    N = W₁W₁ᵀ     wide data with separate penalties, and kernels
"""

import math
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxloo._core.control import repair_if, with_rule
from jaxloo._core.precision import eps, full_precision
from jaxloo._core.rows import map_rows
from jaxloo._core.small import padded_to
from jaxloo._core.tree import Tree, namespace, static
from jaxloo._linalg.arithmetic import masked, norms, squares
from jaxloo._linalg.factorisations import cholesky, graded_basis
from jaxloo._linalg.products import gram
from jaxloo._linalg.tolerances import FLOAT32_CONDITION_LIMIT
from jaxloo._models.dense.engine import Engine, Shrinkage
from jaxloo._models.dense.penalties import Owners

# λ = 0 is taken as eps to this power times the smallest s². Above 1, what λ removes is below rounding; below 2, √λ
# still outweighs the rounding of the stack.
_ZERO_DIGITS = 1.5


class Stack(Tree):
    """None stands for an identity block."""

    top: Array | None
    top_gram: Array | None
    bottom: Array | None


class Factors(Tree):
    """W = stack·T."""

    W1: Array
    W2: Array
    T: Array
    log_det_T: Array


@jax.custom_jvp
@full_precision
def orthonormalised(stack: Stack, log_scale: Array) -> Factors:
    """Orthonormalise the stack, after scaling each row of its bottom by exp(log_scale/2)."""
    xp = namespace(log_scale)
    scale = xp.exp(log_scale / 2)
    normal = xp.diag(scale**2) if stack.bottom is None else gram(scale**2, stack.bottom)
    identity = xp.eye(len(normal), dtype=scale.dtype)
    upper, T, accurate = cholesky(normal + (identity if stack.top_gram is None else stack.top_gram))
    fast = Factors(
        W1=T if stack.top is None else stack.top @ T,
        W2=scale[:, None] * (T if stack.bottom is None else stack.bottom @ T),
        T=T,
        log_det_T=-xp.sum(xp.log(xp.diagonal(upper))),
    )

    def careful() -> Factors:
        top, bottom = (identity if block is None else block for block in (stack.top, stack.bottom))
        W, T, log_det_T = graded_basis(xp.concatenate([top, scale[:, None] * bottom]))
        return Factors(W1=W[: len(top)], W2=W[len(top) :], T=T, log_det_T=log_det_T)

    return repair_if(~accurate & ~xp.any(xp.isnan(scale)), careful, fast)


@orthonormalised.defjvp
@full_precision
def _(primals: tuple[Stack, Array], tangents: tuple[Stack, Array]) -> tuple[Factors, Factors]:
    # Results depend on the span of W, not on W, so W may move in whichever way keeps it orthonormal.
    f, half = orthonormalised(*primals), tangents[1][:, None] / 2
    rotation = f.W2.T @ (half * f.W2)
    moved = Factors(
        W1=-f.W1 @ rotation, W2=half * f.W2 - f.W2 @ rotation, T=-f.T @ rotation, log_det_T=-jnp.sum(half * f.W2**2)
    )
    return f, moved


class Stacked(Engine):
    stack: Stack
    owners: Owners
    active: Array
    log_unit: Array  # (m,): the log of the squared norm that each bottom row was divided by
    unit: Array | None  # the primal form works on γ·unit, whose columns have unit length
    smallest: Array  # (k,): the log of the smallest squared column norm under each penalty
    condition: Array
    dual: bool = static()

    @property
    def sign(self) -> int:
        return -1 if self.dual else 1

    def bounded(self, log_lam: Array) -> Array:
        """λ = 0 and ∞ become values where rounding in the stack is still far below the data."""
        xp, log_eps = namespace(log_lam), math.log(eps(log_lam))
        floor = (self.smallest if self.dual else xp.minimum(self.low, self.smallest)) + _ZERO_DIGITS * log_eps
        ceiling = self.high - log_eps
        return xp.where(log_lam < floor, floor, xp.where(log_lam > ceiling, ceiling, log_lam))

    def at(self, log_lam: Array) -> "Factorised":
        xp, bounded = namespace(log_lam), self.bounded(log_lam)
        log_scale = self.sign * bounded[self.owners.labels] + self.log_unit
        factors = with_rule(orthonormalised, self.stack, log_scale)
        if self.dual:
            factors = factors.replace(W1=masked(factors.W1, self.active[:, None]))
        if log_lam.dtype == np.float32:
            trusted = xp.minimum(self.condition, self._amplification(factors, log_scale)) <= FLOAT32_CONDITION_LIMIT
            factors = factors.replace(W1=factors.W1 * xp.where(trusted, 1, np.nan).astype(np.float32))
        return Factorised(engine=self, factors=factors, log_lam=bounded, floored=xp.any(bounded > log_lam))

    def root(self, log_lam: Array) -> Array:
        """R·S^(−1/2) for the sum S of the penalties, so that N = (I + root·rootᵀ)⁻¹."""
        top, bottom = self.stack.top, self.stack.bottom
        if top is not None:
            return self._whitened(top, log_lam)
        assert bottom is not None
        return bottom.T * namespace(log_lam).exp((self.log_unit - log_lam[self.owners.labels]) / 2)[None]

    def gamma_from(self, log_lam: Array, removed: Array) -> Array:
        """γ = S⁻¹RᵀNz, from Nz."""
        xp, whitened = namespace(log_lam), self.root(log_lam).T @ removed
        if self.unit is None:
            return xp.exp(-log_lam / 2)[self.owners.labels, None] * whitened
        return self._whitened(xp.diag(1 / self.unit), log_lam) @ whitened

    def _whitened(self, rows: Array, log_lam: Array) -> Array:
        log_scale = log_lam[self.owners.labels] + self.log_unit
        if self.stack.bottom is None:
            return rows * namespace(log_lam).exp(-log_scale / 2)[None]
        return rows @ self._penalties_alone(log_scale).T

    def _penalties_alone(self, log_scale: Array) -> Factors:
        assert self.stack.bottom is not None
        nothing = namespace(log_scale).zeros((0, self.stack.bottom.shape[1]), log_scale.dtype)
        return with_rule(orthonormalised, self.stack.replace(top=nothing, top_gram=nothing.T @ nothing), log_scale)

    def _amplification(self, factors: Factors, log_scale: Array) -> Array:
        """The root of the largest variance inflation factor of the penalised problem."""
        xp = namespace(log_scale)
        if not self.dual:
            return xp.max(norms(factors.T, 1))
        return xp.sqrt(xp.max(xp.exp(log_scale) * xp.maximum(1 - squares(factors.W2, 1), eps(log_scale))))

    def penalty_log_determinant(self, log_lam: Array) -> Array | float:
        if self.dual:
            return 0.0
        xp, log_scale = namespace(log_lam), log_lam[self.owners.labels] + self.log_unit
        if self.stack.bottom is None:
            return xp.sum(log_scale)
        return -2 * self._penalties_alone(log_scale).log_det_T

    def widened(self, extra: int) -> Self:
        width, stack = len(self.active) + extra, self.stack
        if stack.top is not None:
            stack = stack.replace(top=padded_to(stack.top, width))
        elif stack.bottom is not None:
            stack = stack.replace(bottom=padded_to(stack.bottom, width, axis=1))
        return self.replace(stack=stack, active=padded_to(self.active, width))

    def footprint(self, rows: int) -> int:
        return (rows + 6 * len(self.active)) * (len(self.active) + len(self.log_unit))


class Factorised(Shrinkage):
    """One of H and N is P = W₁W₁ᵀ. The other, O = I − P, is O² + CCᵀ with C = W₁W₂ᵀ, and so is
    accurate where it is small, although the O inside that is not."""

    engine: Stacked
    factors: Factors
    floored: Array  # whether some λ stands for zero

    def _other(self, z: Array) -> Array:
        return _beside(self.factors.W1, self.factors.W2, masked(z, self.engine.active[:, None]))

    def other_roots(self) -> tuple[Array, Array]:
        """O and C."""
        W1, W2 = self.factors.W1, self.factors.W2
        return self.xp.diag(self.engine.active.astype(W1.dtype)) - W1 @ W1.T, W1 @ W2.T

    def removed(self, z: Array) -> Array:
        return self.factors.W1 @ (self.factors.W1.T @ z) if self.engine.dual else self._other(z)

    def kept(self, z: Array) -> Array:
        return self._other(z) if self.engine.dual else self.factors.W1 @ (self.factors.W1.T @ z)

    def removed_trace(self) -> Array:
        if self.engine.dual:
            return squares(self.factors.W1)
        other, C = self.other_roots()
        return squares(other) + squares(C)

    def kept_trace(self) -> Array:
        return squares(self.factors.W2 if self.engine.dual else self.factors.W1)

    def removed_diagonal(self, rows: Array) -> Array:
        return squared_lengths(rows, (self.factors.W1,) if self.engine.dual else self.other_roots())

    def kept_diagonal(self, rows: Array) -> Array:
        return squared_lengths(rows, self.other_roots() if self.engine.dual else (self.factors.W1,))

    def gamma(self, z: Array) -> Array:
        engine, W1, W2 = self.engine, self.factors.W1, self.factors.W2
        if engine.unit is not None:
            return self.factors.T @ (W1.T @ z) / engine.unit[:, None]
        root = self.xp.exp(-self.log_lam / 2)[engine.owners.labels, None]
        gamma = root * (W2 @ (W1.T @ z))
        # A step of refinement on Rγ = Hz gives a large column's tiny coefficient its digits.
        assert engine.stack.bottom is not None
        defect = self.kept(z) - engine.stack.bottom.T @ (self.xp.exp(engine.log_unit / 2)[:, None] * gamma)
        return gamma + root * (W2 @ (W1.T @ defect))

    def solve(self, v: Array) -> Array:
        W1, W2, T, unit = self.factors.W1, self.factors.W2, self.factors.T, self.engine.unit
        if unit is not None:
            return T @ (T.T @ (v / unit[:, None])) / unit[:, None]
        root = self.xp.exp(-self.log_lam / 2)[self.engine.owners.labels, None]
        return root * _beside(W2, W1, root * v)

    def log_determinant(self) -> Array:
        value = 2 * self.factors.log_det_T + self.engine.penalty_log_determinant(self.log_lam)
        return self.xp.where(self.floored, -np.inf, value)

    def resolution(self) -> Array:
        return masked(self.xp.asarray(eps(self.log_lam), self.log_lam.dtype), self.floored)


def _beside(A: Array, B: Array, v: Array) -> Array:
    """(I − AAᵀ)v, where [A; B] is orthonormal. Projecting twice keeps the digits of what is small beside v."""
    inner = A.T @ v
    once = v - A @ inner
    return once - A @ (A.T @ once - B.T @ (B @ inner))


def squared_lengths(rows: Array, roots: tuple[Array, ...]) -> Array:
    root = namespace(roots).concatenate(roots, axis=1)
    return map_rows(lambda block: squares(block @ root, 1), rows)
