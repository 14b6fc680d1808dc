"""The built-in criteria along a ray, for many targets at once.

All that depends on λ alone is computed once for each level. What is left for the targets is products. Here the rows
are scaled by √w, and targets run along the first axis, so that picking some of them is quick.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jax import Array

from jaxloo._contract.model import Model
from jaxloo._core.chunks import CHUNK_NUMBERS
from jaxloo._core.compiled import numpy_or_jit
from jaxloo._core.control import take
from jaxloo._core.small import in_numpy_if_on_host, padded_to
from jaxloo._core.tree import is_numpy, namespace
from jaxloo._core.types import Numbers
from jaxloo._inputs.folds import Folds
from jaxloo._models.dense.projected import Projected
from jaxloo._models.dense.rays import Ray, has_rays, ray_of, target_chunks
from jaxloo._scores.built_in import declaration_of
from jaxloo._scores.criteria import gcv, loo, reml
from jaxloo._scores.folds import fold_cv
from jaxloo._scores.objective import BuiltIn, Objective

# The scores at one level, for these positions among a ray's targets. They are NaN where rounding would show.
Scores = Callable[[float, np.ndarray], np.ndarray]

_MOST_ROUNDING = {"float64": 1e-8, "float32": 1e-3}  # a bound on it, relative to the left-out errors
_MOST_OVERLAP = 4  # how many times over buffered folds may hold the basis


class Profile(ABC):
    """A criterion on one smoother."""

    factorises = False  # whether each level has a factorisation of its own
    unit: float | None = None  # the change in a score that counts as 100%, if that is not the score itself

    def __init__(self, smoother: Projected) -> None:
        self.smoother, self.xp = smoother, namespace(smoother)
        self.count, self.total = float(smoother.weights.count), float(smoother.weights.total)
        self.outside_df = float(smoother.basis.outside_df)
        self.free_df, self.shape = float(smoother.basis.free_df), smoother.basis.penalised.shape
        self.log_scales = np.asarray(smoother.engine.high, np.float64)  # of the data under each penalty

    def ray(self, direction: np.ndarray, careful: bool) -> Ray:
        return ray_of(self.smoother.engine, direction, careful)

    def df(self, ray: Ray, levels: np.ndarray) -> np.ndarray:
        distinct, places = np.unique(levels, return_inverse=True)
        parts = target_chunks(len(distinct), len(ray.log_s2), distinct)
        return self.free_df + np.concatenate([[], *(ray.keeping(distinct[part]).sum(axis=1) for part in parts)])[places]

    @abstractmethod
    def along(self, ray: Ray, targets: np.ndarray) -> Scores: ...

    def coordinates(self, ray: Ray, targets: np.ndarray) -> Array:
        z = self.smoother.response.summary.z
        return self.xp.concatenate([ray.rotated(z.T[targets[part]]) for part in target_chunks(len(targets), len(z), z)])

    def in_chunks(self, function: Callable[[Numbers], Array], positions: np.ndarray, width: int) -> np.ndarray:
        def one(chunk: np.ndarray) -> np.ndarray:
            size = len(chunk) if self.xp is np else 2 ** (len(chunk) - 1).bit_length()  # few shapes to compile
            return np.asarray(function(padded_to(chunk, size)), np.float64)[: len(chunk)]

        parts = target_chunks(len(positions), width, self.smoother.response.y)
        return np.concatenate([one(positions[part]) for part in parts])

    def narrow(self, array: np.ndarray) -> Array:
        return self.xp.asarray(array, self.smoother.dtype)


class _FromSums(Profile):
    """A criterion that needs no rows, but only Σ factor·z² over the basis."""

    @abstractmethod
    def score(self, removing: np.ndarray, sums: Callable[[np.ndarray], np.ndarray]) -> np.ndarray: ...

    def along(self, ray: Ray, targets: np.ndarray) -> Scores:
        z2 = self.coordinates(ray, targets).astype(np.float64) ** 2
        outside = np.asarray(self.smoother.response.summary.outside_rss, np.float64)[targets]

        def scores(level: float, positions: np.ndarray) -> np.ndarray:
            def sums(factors: np.ndarray) -> np.ndarray:
                return outside[positions] + self.in_chunks(lambda some: z2[some] @ factors, positions, len(factors))

            return self.score(ray.removing(np.array([level]))[0], sums)

        return scores


class _Gcv(_FromSums):
    def __init__(self, smoother: Projected, gamma: float) -> None:
        super().__init__(smoother)
        self.gamma = gamma

    def score(self, removing: np.ndarray, sums: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        room = self.gamma * (self.outside_df + removing.sum()) / self.count + (1 - self.gamma)
        return np.where(room > 0, sums(removing**2) / self.total / room**2, np.inf)


class _Reml(_FromSums):
    def __init__(self, smoother: Projected) -> None:
        super().__init__(smoother)
        w, self.contrasts = np.asarray(smoother.weights.values, np.float64), self.count - self.free_df
        self.log_weights, self.unit = np.log(w[w > 0]).sum(), self.contrasts / 2

    def score(self, removing: np.ndarray, sums: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        variance, log_determinant = sums(removing) / self.contrasts, np.log(removing[removing > 0]).sum()
        return (self.contrasts * (1 + np.log(2 * np.pi * variance)) - log_determinant - self.log_weights) / 2


class _FromRows(Profile):
    def weighted(self, array: Array) -> Array:
        return self.xp.sqrt(self.smoother.weights.values)[:, None] * array

    def outside_of(self, rows: np.ndarray) -> Array | None:
        """The targets' parts outside the basis, (targets, rows), unless the basis spans everything."""
        if not self.outside_df:
            return None
        y = self.smoother.response.summary.outside
        parts = target_chunks(y.shape[1], len(rows), y)
        columns = (take(self.weighted(y[:, part]), rows).T for part in parts)
        return self.xp.concatenate([np.ascontiguousarray(part) if is_numpy(part) else part for part in columns])

    def is_resolved(self, amplification: float) -> bool:
        dtype = self.smoother.dtype
        return bool(0 <= amplification * np.finfo(dtype).eps < _MOST_ROUNDING[dtype.name])


class _Loo(_FromRows):
    def __init__(self, smoother: Projected) -> None:
        super().__init__(smoother)
        self.outside = self.outside_of(np.arange(len(smoother.response.y)))

    def along(self, ray: Ray, targets: np.ndarray) -> Scores:
        basis, counted, z = self.smoother.basis, self.smoother.weights.counted, self.coordinates(ray, targets)
        P = ray.rotated(self.weighted(basis.penalised))
        P2 = P * P

        def scores(level: float, positions: np.ndarray) -> np.ndarray:
            removing = self.narrow(ray.removing(np.array([level]))[0])
            complements = self.xp.where(counted, basis.outside + P2 @ removing, np.inf)
            size = complements.min()  # which keeps the squares from overflowing
            if not self.is_resolved(float(removing.max() / size)):
                return np.full(len(positions), np.nan)
            factors = (size / complements) ** 2 / self.total

            def some(chunk: Numbers) -> Array:
                return _loo_scores(P, removing, z[chunk], _rows_of(self.outside, targets[chunk]), factors)

            return self.in_chunks(some, positions, len(P)) / float(size) ** 2

        return scores


def _rows_of(array: Array | None, rows: np.ndarray) -> Array | None:
    return None if array is None else array[rows]


def _residuals(P: Array, removing: Array, z: Array, outside: Array | None) -> Array:
    e = (z * removing[None]) @ P.T
    if outside is not None:
        e += outside
    return e


@numpy_or_jit()
def _loo_scores(P: Array, removing: Array, z: Array, outside: Array | None, factors: Array) -> Array:
    e = _residuals(P, removing, z, outside)
    e *= e
    return e @ factors


class _Stack(NamedTuple):
    """Folds of one size, each with the rows D."""

    rows: np.ndarray  # (folds, size)
    scored: Array  # (folds, size, 1): 1/Σw, or 0 in a buffer
    outside: Array | None  # (targets, folds·size)
    beyond: Array | None  # the part of (I − H)_DD that no λ changes; None for folds that are longer than the basis


class _FoldCv(_FromRows):
    factorises = True

    def __init__(self, smoother: Projected, folds: Folds) -> None:
        super().__init__(smoother)
        self.stacks, labels = [], np.pad(folds.labels, (0, 1), constant_values=-1)
        for rows, owners in zip(map(np.asarray, folds.dropped), map(np.asarray, folds.owners), strict=True):
            scored = self.narrow((labels[rows] == owners[:, None])[..., None] / self.total)
            beyond = None if rows.shape[1] > smoother.basis.width else self._beyond(rows)
            self.stacks.append(_Stack(rows, scored, self.outside_of(rows.ravel()), beyond))

    def _beyond(self, rows: np.ndarray) -> Array:
        """As in `solve_block`."""
        xp, basis = self.xp, self.smoother.basis
        Q, counted = take(self.weighted(basis.whole), rows), take(self.smoother.weights.values, rows) > 0
        outside = xp.where(counted, take(basis.outside, rows), 1)
        both_outside = (outside[:, :, None] > 0) & (outside[:, None] > 0)
        return xp.where(xp.eye(rows.shape[1], dtype=bool)[None], outside[:, None], xp.where(both_outside, -Q @ Q.mT, 0))

    def along(self, ray: Ray, targets: np.ndarray) -> Scores:
        z, P = self.coordinates(ray, targets), ray.rotated(self.weighted(self.smoother.basis.penalised))
        parts = [self._of_stack(stack, ray, take(P, stack.rows), z, targets) for stack in self.stacks]
        return lambda level, positions: sum(part(level, positions) for part in parts)  # type: ignore[return-value]

    def _of_stack(self, stack: _Stack, ray: Ray, P: Array, z: Array, targets: np.ndarray) -> Scores:
        xp, free, Q = self.xp, self.smoother.basis.free, None
        if stack.beyond is None:
            # Woodbury's identity trades the block for a system the size of the basis.
            Q = xp.concatenate([take(self.weighted(free), stack.rows), P], axis=2)
            gram = Q.mT @ Q
        else:
            counted = take(self.smoother.weights.values, stack.rows) > 0

        def scores(level: float, positions: np.ndarray) -> np.ndarray:
            removing = self.narrow(ray.removing(np.array([level]))[0])
            if stack.beyond is None:
                root = self.narrow(np.sqrt(np.append(np.ones(free.shape[1]), ray.keeping(np.array([level])))))
                both = xp.outer(root, root)[None]
                inverse = _inverse(xp.eye(len(root), dtype=root.dtype)[None] - both * gram)
                amplification, inverse = abs(inverse).max(), both * inverse
            else:
                root = P * xp.sqrt(removing)[None, None]
                inverse = _inverse(stack.beyond + root @ root.mT)
                size = 1 if self.outside_df else removing.max()  # of what is rounded in the block
                amplification = size * xp.where(counted[..., None], abs(inverse), 0).max()
            if not self.is_resolved(float(amplification)):
                return np.full(len(positions), np.nan)

            def some(chunk: Numbers) -> Array:
                outside = _rows_of(stack.outside, targets[chunk])
                return _fold_scores(P, removing, z[chunk], outside, Q, inverse, stack.scored)

            return self.in_chunks(some, positions, stack.rows.size)

        return scores


def _inverse(blocks: Array) -> Array:
    try:
        return namespace(blocks).linalg.inv(blocks)
    except np.linalg.LinAlgError:
        return blocks * np.nan


@numpy_or_jit()
def _fold_scores(
    P: Array, removing: Array, z: Array, outside: Array | None, Q: Array | None, inverse: Array, scored: Array
) -> Array:
    e = _residuals(P.reshape(-1, len(removing)), removing, z, outside).reshape(len(z), *P.shape[:2]).swapaxes(0, 1)
    errors = e @ inverse if Q is None else e + e @ Q @ inverse @ Q.mT
    errors *= errors
    return (errors @ scored).sum(axis=(0, 2))


def profile_of(smoother: Model, objective: Objective) -> Profile | None:
    """None for a model without rays, a user's criterion or loss, and a score that is undefined or needs refits."""
    if not (has_rays(smoother) and isinstance(objective, BuiltIn) and objective.has_natural_zero):
        return None
    smoother = in_numpy_if_on_host(smoother)
    is_criterion = functools.partial(_computes, objective)
    if is_criterion(gcv):
        return _Gcv(smoother, float(objective.options))
    if is_criterion(reml):
        return _Reml(smoother)
    if smoother.refits_rows or (smoother.basis.pinned & smoother.weights.counted).any():
        return None
    if is_criterion(loo):
        return _Loo(smoother)
    if is_criterion(fold_cv):
        (folds,), basis = objective.folds, smoother.basis
        held = sum(rows.size for rows in folds.dropped) * basis.width
        return _FoldCv(smoother, folds) if held <= _MOST_OVERLAP * max(basis.penalised.size, CHUNK_NUMBERS) else None
    return None


def _computes(objective: BuiltIn, criterion: Callable[..., Array]) -> bool:
    return (declaration := declaration_of(criterion)) is not None and objective.of_solution is declaration.of_solution
