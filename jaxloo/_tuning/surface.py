"""The score that a search sees, and the few compiled programs through which it sees it.

A search is written against `namespace`. Under a transformation it is traced whole, and these programs become part
of it. Called eagerly, it runs in Python and NumPy, and they are all that is compiled.
"""

import functools
import math
from abc import abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxloo._contract.costs import Costs
from jaxloo._contract.model import Model
from jaxloo._core.chunks import map_chunks
from jaxloo._core.compiled import jit
from jaxloo._core.small import padded_to
from jaxloo._core.tree import Tree, fetched, is_numpy, namespace, stacked, static
from jaxloo._scores.dispatch import map_grid, points_at_once
from jaxloo._scores.objective import Objective

_EXPENSIVE_STEP = 1e9  # operations; beyond this, scans are coarser and descents stop sooner
_SPARE_WORK = 2e8  # operations that an eager call may waste, which is far less than compiling another program costs
_DIFFERENCE_STEP = {"float64": 0.005, "float32": 0.25}  # in log λ: near the fourth root of eps, for the curvature
_WIDE_STEP, _RICHARDSON = 0.05, np.array([1.5, -0.6, 0.1])  # three differences, whose errors in h² and h⁴ cancel
_FLAT, _WIDEST_STEP = 1e-9, 0.35  # at so small a relative curvature, rounding would outweigh those errors
# That step needs seven differences, whose errors cancel up to h¹². Three would misplace log λ by 1e-3.
_WIDEST_RICHARDSON = np.array([2 * (-1) ** (j + 1) * math.comb(7, j) / math.comb(7 + j, j) for j in range(1, 8)])
_PAIR_STEP = 0.01  # the same for several penalties, which it locates to about 2e-5
_MOST_DIFFERENCED, _MOST_DIFFERENCED_ONCE = 3, 12  # penalties, in a search of hundreds of steps, and in one of a few
_NUMPY_STEP = 2**19  # operations; so few take NumPy no longer than the calls around them, so a whole scan is quick


class Derivatives(NamedTuple):
    value: Array
    gradient: Array
    hessian: Array


class Surface(Tree):
    """A score as a function of a vector x."""

    offset: Array | float = 0.0  # taken from the score for the search, and put back in what is shown

    @abstractmethod
    def score(self, x: Array) -> Array:
        """Less the offset. It is only called under a trace."""


class MeanScore(Surface):
    """A criterion's mean over the targets, as a function of log λ."""

    smoother: Model
    objective: Objective
    costs: Costs = static()
    expensive: bool = static()
    in_numpy: bool = static()  # whether scores are taken one by one, with nothing compiled

    @property
    def by_differences(self) -> bool:
        k, is_wide = self.smoother.penalty_count, self.smoother.dtype == np.float64
        if k == 1:  # three values share their passes over large data, which forward derivatives do not
            return self.costs.by_differences or ((self.expensive or self.in_numpy) and is_wide)
        # A Hessian through Newton's method takes seconds to compile.
        most = _MOST_DIFFERENCED if not self.expensive else _MOST_DIFFERENCED_ONCE if self.is_reml else 0
        return self.in_numpy and self.costs.iterative and is_wide and k <= most

    @property
    def is_reml(self) -> bool:
        return self.objective.built_in and self.objective.is_likelihood

    def working(self, x: Array) -> "MeanScore | None":
        """A far cheaper score with this one's value and gradient at x, if a whole descent should be made on that."""
        return None

    def near(self, x: Array) -> "MeanScore":
        return self

    def score(self, x: Array) -> Array:
        return jnp.mean(self.objective(self.smoother, x)) - self.offset

    def exact(self, points: Array) -> tuple[Array, Array | None]:
        """The criterion at points (m, k), for each target, and df if that comes with it."""
        if not is_numpy(points):
            return _exact(self.smoother, self.objective, points)
        if self.in_numpy and (score := self.objective.in_numpy(self.smoother)):
            return stacked(map(score, points))
        size = self._batch_size(len(points))
        batches = padded_to(points, len(points) + -len(points) % size, points[-1]).reshape(-1, size, points.shape[1])
        results = [fetched(_exact(self.smoother, self.objective, batch)) for batch in batches]
        return jax.tree.map(lambda *parts: np.concatenate(parts)[: len(points)], *results)

    def _batch_size(self, wanted: int) -> int:
        """Where it wastes little, one size serves the scan, the differences and the result."""
        spare, scan = int(_SPARE_WORK / max(self.costs.step, 1)), self.costs.scan_points
        if self.by_differences:
            return min(max(spare, 3), scan, points_at_once(self.smoother, self.objective.footprint))
        if self.smoother.penalty_count > 1 or self.expensive:
            return 1
        return scan if spare >= scan else wanted

    def scan(self, points: Array, count: Array | None = None) -> Array:
        """Scores at points (m, k), or at the first `count`. They are +inf elsewhere, and where undefined."""
        if count is None:
            return self._defined(self.mean(points))
        if is_numpy(points):
            return padded_to(self.scan(points[:count]), len(points), np.inf)
        blank = jnp.full(len(points), np.inf, points.dtype)
        return lax.fori_loop(
            jnp.zeros_like(count), count, lambda i, s: s.at[i].set(self.scan(points[i, None])[0]), blank
        )

    def scan_axes(self, x: Array, grids: Array) -> Array:
        """The same with each entry of x in turn moved along its own row of `grids`."""
        xp, surrogate = namespace(grids), self.smoother.along_axes(x)
        points = xp.where(np.eye(len(x), dtype=bool)[:, None], grids[:, :, None], x[None, None]).reshape(-1, len(x))
        if self.in_numpy and surrogate.solves_in_numpy:
            return self.replace(smoother=surrogate).scan(points).reshape(grids.shape)
        scores = fetched(_by_surrogate(self.smoother, surrogate, self.objective, points))
        return self._defined(scores.reshape(grids.shape) - self.offset)

    def derivatives(self, x: Array) -> Derivatives:
        if not self.by_differences:
            rough = self.smoother.rough_model(x) if self.is_reml or self.expensive else None
            rough = rough and rough.taylor_model(x)
            surrogates = (rough, None) if rough and self.is_reml else (self.smoother.taylor_model(x), rough)
            exact = fetched(_derivatives(self.smoother, *surrogates, self.objective, x))
            return exact._replace(value=exact.value - self.offset)
        if len(x) > 1:
            return self._differences_in_pairs(x)
        if not (self.in_numpy and x.dtype == np.float64):
            return self._differences(x, _DIFFERENCE_STEP[x.dtype.name], np.ones(1, x.dtype))
        found = self._differences(x, _WIDE_STEP, _RICHARDSON)
        is_flat = abs(found.hessian[0, 0]) < _FLAT * abs(found.value + self.offset)
        return self._differences(x, _WIDEST_STEP, _WIDEST_RICHARDSON) if is_flat else found

    def _differences(self, x: Array, h: float, weights: np.ndarray) -> Derivatives:
        """A weighted mean of the central differences with steps h, 2h and so on."""
        steps = h * np.arange(1, len(weights) + 1, dtype=x.dtype)
        scores = self.mean(x[None] + np.concatenate([-steps[::-1], [0], steps], dtype=x.dtype)[:, None])
        below, value, above = scores[: len(steps)][::-1], scores[len(steps)], scores[len(steps) + 1 :]
        slope = weights @ ((above - below) / (2 * steps))
        curvature = weights @ (((above - value) + (below - value)) / steps**2)
        return Derivatives(value, slope[None], curvature[None, None])

    def _differences_in_pairs(self, x: Array) -> Derivatives:
        h, (first, second) = _PAIR_STEP, np.triu_indices(len(x), 1)
        steps = h * np.eye(len(x))
        scores = self.mean(x[None] + np.concatenate([0 * steps[:1], steps, -steps, steps[first] + steps[second]]))
        above, below, both = np.split(scores[1:] - scores[0], [len(x), 2 * len(x)])
        hessian = np.diag(above + below)
        hessian[first, second] = hessian[second, first] = both - above[first] - above[second]
        return Derivatives(scores[0], (above - below) / (2 * h), hessian / h**2)  # type: ignore[arg-type]

    def mean(self, points: Array) -> Array:
        return self.exact(points)[0].reshape(len(points), -1).mean(axis=1) - self.offset

    @staticmethod
    def _defined(scores: Array) -> Array:
        xp = namespace(scores)
        return xp.where(xp.isnan(scores), np.inf, scores)


def mean_score(smoother: Model, objective: Objective, costs: Costs | None = None) -> MeanScore:
    """`costs` are those of the whole problem, if this smoother is one of its targets."""
    own, whole = smoother.costs, costs or smoother.costs
    expensive = whole.step * (1 if objective.folds is None else whole.fold_factor) > _EXPENSIVE_STEP
    # With several penalties each score has a factorisation of its own, so a batch of them would share nothing.
    quick = smoother.penalty_count > 1 or own.iterative or (own.step <= _NUMPY_STEP and smoother.dtype == np.float64)
    return MeanScore(
        smoother=smoother,
        objective=objective,
        costs=own._replace(positions=None),
        expensive=expensive,
        in_numpy=quick and objective.in_numpy(smoother) is not None,
    )


@jit()
def _exact(smoother: Model, objective: Objective, points: Array) -> tuple[Array, Array | None]:
    if len(points) == 1:
        return jax.tree.map(lambda a: a[None], objective.with_df(smoother, points[0]))
    return map_grid(functools.partial(objective.with_df, smoother), smoother, points, objective.footprint)


@jit()
def _by_surrogate(smoother: Model, surrogate: Model, objective: Objective, points: Array) -> Array:
    return map_grid(
        lambda point: jnp.mean(objective(smoother, point, surrogate)),
        surrogate if objective.built_in else smoother,
        points,
        objective.footprint,
    )


@jit()
def _derivatives(smoother: Model, taylor: Model, rough: Model | None, objective: Objective, x: Array) -> Derivatives:
    def score(surrogate: Model, x: Array) -> Array:
        return jnp.mean(objective(smoother, x, surrogate))

    found = derivatives(
        functools.partial(score, rough or taylor), x, None if objective.built_in else smoother.costs.footprint
    )
    return found if rough is None else Derivatives(*jax.value_and_grad(score, 1)(taylor, x), found.hessian)


def derivatives(function: Callable[[Array], Array], x: Array, footprint: int | None) -> Derivatives:
    """By autodiff. If each row of the Hessian holds `footprint` numbers, they go through in chunks."""
    if len(x) == 1:
        # Forward mode stores nothing, which matters for smoothers that scan over the rows.
        one = jnp.ones_like(x)
        (value, slope), (_, curvature) = jax.jvp(lambda x: jax.jvp(function, (x,), (one,)), (x,), (one,))
        return Derivatives(value, slope[None], curvature[None, None])

    if footprint is not None:
        (value, gradient), product = jax.linearize(jax.value_and_grad(function), x)
        rows = jnp.eye(len(x), dtype=x.dtype)
        return Derivatives(value, gradient, map_chunks(lambda row: product(row)[1], rows, footprint=footprint))

    def with_gradient(x: Array) -> tuple[Array, tuple[Array, Array]]:
        value, gradient = jax.value_and_grad(function)(x)
        return gradient, (value, gradient)

    hessian, (value, gradient) = jax.jacfwd(with_gradient, has_aux=True)(x)
    return Derivatives(value, gradient, hessian)
