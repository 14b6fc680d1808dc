"""Cheap surrogates for many penalties, near one factorised λ.

Moving log λ by δ scales the bottom of the stack. With C = W₁W₂ᵀ, G = W₂W₂ᵀ and D = diag(exp(±δ) − 1),

    N(δ) = N ± C(D⁻¹ + G)⁻¹Cᵀ,       + for the primal form and − for the dual.

While one penalty moves, only its own block of G matters, and that can be diagonalised. While all move a
little, the inverse is D − DGD. Neither needs another factorisation.
"""

import functools
from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloo._core.compiled import numpy_or_jit
from jaxloo._core.control import map_members, take
from jaxloo._core.precision import eps, full_precision
from jaxloo._core.rows import map_rows
from jaxloo._core.tree import namespace
from jaxloo._linalg import lapack
from jaxloo._linalg.arithmetic import squares
from jaxloo._linalg.products import gram
from jaxloo._models.dense.engine import Engine, Shrinkage, weighted_squares
from jaxloo._models.dense.penalties import Owners
from jaxloo._models.dense.stacked import Factorised, Stacked, squared_lengths

_MOST_OVERLAP = 3  # rows of W₂ for each column, up to which G is not much larger than the stack itself


class Surrogate(Engine):
    """N(δ) = N ± C·diag(φ)·Cᵀ, where φ = d/(1 + d·g) for each column's entry d of D. Exact along each axis."""

    anchor: Factorised
    C: Array
    g: Array
    labels: Array  # the penalty of each column of C

    uses_namespace: ClassVar[bool] = False

    def at(self, log_lam: Array) -> "Updated":
        delta = (log_lam - self.anchor.log_lam) * self.anchor.engine.sign
        return Updated(model=self, log_lam=log_lam, delta=delta)

    def widened(self, extra: int) -> Engine:
        return self.anchor.engine.widened(extra)

    def footprint(self, rows: int) -> int:
        return rows + len(self.g)


class TaylorModel(Surrogate):
    """Right to second order in δ. Here g = 0, and the term in G is added separately."""

    def at(self, log_lam: Array) -> "SecondOrder":
        return SecondOrder(**vars(super().at(log_lam)))


@numpy_or_jit()
def along_axes(engine: Stacked, log_lam: Array) -> Surrogate:
    xp, anchor = namespace(log_lam), engine.at(log_lam)
    W1, W2 = anchor.factors.W1, anchor.factors.W2
    parts = []
    for members in engine.owners.members:
        blocks = take(W2, members)
        if blocks.shape[1] <= blocks.shape[2]:
            g, vectors = map_members(lapack.eigh, blocks @ blocks.mT)
            directions = vectors.mT @ blocks
        else:
            g, vectors = map_members(lapack.eigh, blocks.mT @ blocks)
            directions = vectors.mT * xp.sqrt(xp.maximum(g, 0))[..., None]
        labels = xp.repeat(engine.owners.labels[members[:, 0]], g.shape[1])
        parts.append((directions.reshape(-1, W2.shape[1]), g.ravel(), labels))
    directions, g, labels = (xp.concatenate(part) for part in zip(*parts, strict=True))
    g = xp.clip(g, 0, 1 - eps(g))
    return Surrogate(low=engine.low, high=engine.high, anchor=anchor, C=W1 @ directions.T, g=g, labels=labels)


@numpy_or_jit()
def taylor_model(engine: Stacked, log_lam: Array) -> TaylorModel:
    anchor = engine.at(log_lam)
    C = anchor.factors.W1 @ anchor.factors.W2.T
    g = namespace(C).zeros(C.shape[1], C.dtype)
    return TaylorModel(low=engine.low, high=engine.high, anchor=anchor, C=C, g=g, labels=engine.owners.labels)


class Updated(Shrinkage):
    """The anchor's shrinkage, plus the surrogate's change."""

    model: Surrogate
    delta: Array  # (k,): ±δ

    @property
    def phi(self) -> Array:
        d, g = jnp.expm1(self.delta)[self.model.labels], self.model.g
        return d / (1 - g + jnp.exp(self.delta)[self.model.labels] * g)

    def change(self, z: Array) -> Array:
        return self.model.C @ (self.phi[:, None] * (self.model.C.T @ z))

    def change_trace(self) -> Array:
        return squares(self.model.C, 0) @ self.phi

    def change_diagonal(self, rows: Array, plus: float = 0.0) -> Array:
        """The diagonal of rows·(the change + plus·CCᵀ)·rowsᵀ."""
        return weighted_squares(rows @ self.model.C, plus + self.phi)

    @property
    def sign(self) -> int:
        return self.model.anchor.engine.sign

    def removed(self, z: Array) -> Array:
        return self.model.anchor.removed(z) + self.sign * self.change(z)

    def removed_trace(self) -> Array:
        return self.model.anchor.removed_trace() + self.sign * self.change_trace()

    def removed_diagonal(self, rows: Array) -> Array:
        return self._projector_diagonal(rows) if self.model.anchor.engine.dual else self._other_diagonal(rows)

    def kept(self, z: Array) -> Array:
        return self.model.anchor.kept(z) - self.sign * self.change(z)

    def kept_trace(self) -> Array:
        return self.model.anchor.kept_trace() - self.sign * self.change_trace()

    def kept_diagonal(self, rows: Array) -> Array:
        return self._other_diagonal(rows) if self.model.anchor.engine.dual else self._projector_diagonal(rows)

    def _projector_diagonal(self, rows: Array) -> Array:
        return squared_lengths(rows, (self.model.anchor.factors.W1,)) - self.change_diagonal(rows)

    def _other_diagonal(self, rows: Array) -> Array:
        """The anchor's is that of O² + CCᵀ, and the change needs the product with C too."""
        return squared_lengths(rows, self.model.anchor.other_roots()[:1]) + self.change_diagonal(rows, plus=1.0)

    def gamma(self, z: Array) -> Array:
        return self.model.anchor.engine.at(self.log_lam).gamma(z)

    def solve(self, v: Array) -> Array:
        return self.model.anchor.engine.at(self.log_lam).solve(v)

    def stack_growth(self) -> Array:
        """log det(I + DG)."""
        return jnp.sum(jnp.log1p(jnp.expm1(self.delta)[self.model.labels] * self.model.g))

    def log_determinant(self) -> Array:
        anchor = self.model.anchor
        return 2 * anchor.factors.log_det_T - self.stack_growth() + anchor.engine.penalty_log_determinant(self.log_lam)


class SecondOrder(Updated):
    """Adds −C·DGD·Cᵀ, for use at δ = 0 only."""

    def change(self, z: Array) -> Array:
        C, W2, d = self.model.C, self.model.anchor.factors.W2, self.phi[:, None]
        moved = d * (C.T @ z)
        return C @ (moved - d * (W2 @ (W2.T @ moved)))

    def stack_growth(self) -> Array:
        owners, W2 = self.model.anchor.engine.owners, self.model.anchor.factors.W2
        pairs = _pair_sums(owners, W2, W2.T)
        return squares(W2, 1) @ self.phi - self.delta @ pairs @ self.delta / 2

    def change_trace(self) -> Array:
        anchor, C = self.model.anchor, self.model.C
        pairs = _pair_sums(anchor.engine.owners, anchor.factors.W2, C)
        return super().change_trace() - self.delta @ pairs @ self.delta

    def change_diagonal(self, rows: Array, plus: float = 0.0) -> Array:
        anchor, C = self.model.anchor, self.model.C
        owned = jax.nn.one_hot(self.model.labels, len(self.delta), dtype=C.dtype)
        by_penalty = map_rows(lambda block: jnp.square(block @ C) @ owned, rows)
        coupling = _coupling(self.delta, anchor.engine.owners, anchor.factors.W2, C, rows)
        return by_penalty @ (plus + jnp.expm1(self.delta)) - coupling


def _pair_sums(owners: Owners, W2: Array, P: Array, M: Callable[[Array], Array] = lambda v: v) -> Array:
    """The (k, k) matrix of the quadratic form δ ↦ tr(M·P·DGD·Pᵀ), for a symmetric map M."""
    by_label = functools.partial(jax.ops.segment_sum, segment_ids=owners.labels, num_segments=owners.count)
    if len(W2) <= _MOST_OVERLAP * W2.shape[1] or len(W2) ** 2 <= owners.count * len(P) * W2.shape[1]:
        return by_label(by_label((P.T @ M(P)) * (W2 @ W2.T)).T)
    # For wide data G is the largest matrix in sight, so go through PₖW₂ₖ instead.
    products, labels = [], []
    for members in owners.members:
        left, right = (take(m, members) for m in (P.T, W2))
        products.append(left.mT @ right)
        labels.append(owners.labels[members[:, 0]])
    each = (
        jnp.zeros((owners.count, len(P), W2.shape[1]), P.dtype)
        .at[jnp.concatenate(labels)]
        .set(jnp.concatenate(products))
    )
    return jnp.einsum("jid,kid->jk", each, M(each))


@jax.custom_vjp
def _coupling(delta: Array, owners: Owners, W2: Array, C: Array, rows: Array) -> Array:
    """diag(rows·C·DGD·Cᵀ·rowsᵀ) at δ = 0. It and its gradient vanish there, so a Hessian needs it once, not k times."""
    return jnp.zeros(len(rows), rows.dtype)


@full_precision
def _coupling_backward(saved: tuple[Array, Owners, Array, Array, Array], cotangent: Array) -> tuple[Array | None, ...]:
    delta, owners, W2, C, rows = saved
    a = lax.stop_gradient(cotangent)
    if len(rows) < 2 * len(C):  # the Gram matrix would be about as large as the rows
        pairs = _pair_sums(owners, W2, rows @ C, lambda v: jnp.einsum("i,...id->...id", a, v))
    else:  # rows·C would be another copy of the data
        pairs = _pair_sums(owners, W2, C, functools.partial(jnp.matmul, gram(a, rows, signed=True)))
    return 2 * pairs @ delta, None, None, None, None


_coupling.defvjp(lambda *saved: (jnp.zeros(len(saved[4]), saved[4].dtype), saved), _coupling_backward)
