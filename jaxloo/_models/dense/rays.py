"""One ratio between the penalties, decomposed once for every overall level.

Along the ray log λ = direction + level, the penalised basis has N = (I + G/exp(level))⁻¹ for one matrix G. Its
eigenvectors turn any number of penalties into one. These are eager calls, with float64 available.
"""

import math
from collections.abc import Iterator
from typing import TypeGuard

import numpy as np
from jax import Array

from jaxloo._core.chunks import chunk_length
from jaxloo._core.control import updated
from jaxloo._core.precision import cast, eps
from jaxloo._core.sharding import on_a_mesh
from jaxloo._core.tree import Tree, is_numpy, namespace
from jaxloo._core.types import Numbers
from jaxloo._linalg import lapack
from jaxloo._models.dense.engine import Engine
from jaxloo._models.dense.projected import Projected
from jaxloo._models.dense.spectral import Spectral
from jaxloo._models.dense.stacked import Stacked

FEW_TARGETS = 16  # so few gain too little from sharing to give up a factorisation of their own
_MOST_BLUR = 1e-7  # the rounding of G's decomposition over λ + s²; errors in scores are well below this bound
_CACHED_NUMBERS = 2**20  # in a chunk of targets on a CPU, whose passes then stay in cache
_LEAST_CHUNK = 256  # targets; with fewer, a product is too thin to run at full speed


class Ray(Tree):
    """G = rotation·diag(s²)·rotationᵀ, in float64."""

    log_s2: np.ndarray
    active: np.ndarray
    rotation: Array | None = None  # None for the identity
    least: float = -np.inf  # the lowest level that the decomposition resolves

    def removing(self, levels: np.ndarray) -> np.ndarray:
        """λ/(s² + λ), (levels, r)."""
        return self.active / (1 + np.exp(self.log_s2 - levels[:, None]))

    def keeping(self, levels: np.ndarray) -> np.ndarray:
        """s²/(s² + λ), (levels, r)."""
        return 1 / (1 + np.exp(levels[:, None] - self.log_s2))

    def rotated(self, rows: Array) -> Array:
        """Rows of coordinates in the basis, in those of the eigenvectors."""
        return rows if self.rotation is None else rows @ self.rotation.astype(rows.dtype)


def has_rays(smoother: object) -> TypeGuard[Projected]:
    """Whether this concrete smoother has many targets, and an engine that can share its work among them."""
    if not isinstance(smoother, Projected) or smoother.response.y.shape[1] <= FEW_TARGETS:
        return False
    engine, width = smoother.engine, smoother.basis.penalised.shape[1]
    suits = isinstance(engine, Stacked) or (isinstance(engine, Spectral) and smoother.penalty_count == 1)
    return suits and width > 0 and bool(smoother.valid) and not on_a_mesh(smoother.response.y, smoother.basis.penalised)


def ray_of(engine: Engine, direction: np.ndarray, careful: bool = False) -> Ray:
    """With one penalty the direction is zero. `careful` does not square G's root, and resolves twice the range."""
    if isinstance(engine, Spectral):
        return Ray(log_s2=np.asarray(engine.log_s2, np.float64), active=np.asarray(engine.active))
    assert isinstance(engine, Stacked)
    xp, rows = namespace(engine), np.flatnonzero(engine.active)
    root = widest(engine).root(xp.asarray(direction))[rows]
    if careful:
        vectors, s, _ = xp.linalg.svd(root, full_matrices=False)
        s2, resolved = np.asarray(s) ** 2, (eps(root) / _MOST_BLUR) ** 2
    else:
        values, vectors = lapack.eigh(root @ root.T)
        s2, resolved = np.maximum(np.asarray(values), 0), eps(root) / _MOST_BLUR
    resolved *= s2.max(initial=0)
    return Ray(
        log_s2=np.log(s2),
        active=np.ones(len(s2), bool),
        rotation=updated(xp.zeros((len(engine.active), len(s2))), rows, vectors),
        least=-np.inf if s2.min(initial=np.inf) >= resolved else math.log(resolved),
    )


def widest(engine: Stacked) -> Stacked:
    return engine if engine.high.dtype == np.float64 else cast(engine, np.float64)


def target_chunks(count: int, footprint: int, beside: Numbers) -> Iterator[slice]:
    """Even chunks of targets that each hold `footprint` numbers, on the platform of `beside`."""
    most = max(_LEAST_CHUNK, chunk_length(footprint, is_numpy(beside), _CACHED_NUMBERS))
    size = -(-count // -(-count // most)) if count else 1
    return (slice(start, start + size) for start in range(0, count, size))
