"""Local polynomial regression with a Gaussian kernel.

Each row is fitted without itself, which gives its LOO prediction and a variance v, and then
h = wv/(1 + wv). At a small bandwidth the weights of the few points that settle a fit differ by more than
floats can hold. So the polynomial basis is first eliminated on those points (the method of Peters and
Wilkinson), and each normal equation is taken relative to its own point's weight.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxloo import _inputs as inputs
from jaxloo._contract.costs import Costs
from jaxloo._contract.data import observe
from jaxloo._contract.predictor import Predictor, padded_variances
from jaxloo._contract.smoother import Hat, Refits, Smoother
from jaxloo._core.compiled import numpy_or_jit, prepare
from jaxloo._core.control import stop_gradient
from jaxloo._core.precision import eps, is_untransformed
from jaxloo._core.rows import map_rows
from jaxloo._core.small import as_small, padded_to, rounded_up
from jaxloo._core.tree import is_concrete, namespace, static
from jaxloo._core.types import ArrayLike, Numbers, PyTree
from jaxloo._inputs.axis import Axis, axis_for
from jaxloo._inputs.float32 import check_not_flattened, not_flattened
from jaxloo._inputs.folds import Folds
from jaxloo._inputs.weights import Weights
from jaxloo._linalg.arithmetic import divide
from jaxloo._linalg.factorisations import eliminate

Parameters = dict[str, Array]
Keeps = Callable[[Array], Array | bool]  # from a label to the rows that its fit uses

_ELIMINATION_ROUNDING = 64  # eps of the terms that an entry was summed from; an entry below that is zero
# A zero entry still carries a derivative, which its weight magnifies. It counts up to this log weight over a pivot's.
_MOST_LOG_WEIGHT = 15
_BANDWIDTHS_PER_GAP = 20  # at the range's low end, so a neighbour's weight is e⁻²⁰⁰
_SPANS_PER_BANDWIDTH = 200  # at its high end, so all weights are within about 1e-5 of equal
_MOST_PADDED_PAIRS = 2**22  # of points. With more, a search would spend longer on the padding than on compiling
_STEP_PER_PAIR = 1000.0  # each takes logarithms and exponentials, which count as many operations of a product
_MOST_FINELY_SCANNED = 1024  # a size that rows are padded to, so padding does not change the scan
_FINE_SCAN, _COARSE_SCAN = 64, 24
_BLOCK_FOOTPRINT = 2**22  # `map_rows` holds about this many numbers at most


class Estimate(NamedTuple):
    value: Array  # (targets,)
    log_variance: Array
    undefined: Array


class Equations(NamedTuple):
    """A polynomial's coefficients β solve normal·β = left·y, and its value at the point is target·β."""

    left: Array  # (terms, n)
    columns: list[Array]  # each term's values in the rows
    normal: Array
    target: Array
    levels: Array  # the log weight that each equation is relative to
    undefined: Array

    @property
    def combination(self) -> Array:
        return eliminate(self.normal.T, self.target[:, None])[:, 0]

    @property
    def weights(self) -> Array:
        """Of each row's y in the value."""
        return jnp.sum(self.combination[:, None] * self.left, axis=0)

    def estimate(self, y: Array) -> Estimate:
        lightest = jnp.where(self.undefined, 0, jnp.min(self.levels))
        variance = jnp.sum(self.combination * self.target * jnp.exp(lightest - self.levels))
        return Estimate(self.weights @ y, jnp.log(jnp.where(self.undefined, 1, variance)) - lightest, self.undefined)

    def without_folds(self, y: Array, labels: Array) -> tuple[Array, Array]:
        """The value without each fold, (n, targets), and the fold's leverage, which must be below 1 for that."""
        terms, right = len(self.columns), jnp.column_stack([*self.columns, y])
        parts = jax.ops.segment_sum(self.left.T[:, :, None] * right[:, None], labels, len(labels))
        leverages = jnp.sum(parts[:, :, :terms] * eliminate(self.normal, jnp.eye(terms, dtype=y.dtype)).T[None], (1, 2))
        safe = (leverages < 1 - 1 / (2 * terms + 2))[:, None, None]
        rest = jnp.concatenate([self.normal, self.left @ y], axis=1)[None] - jnp.where(safe, parts, 0)
        return jax.vmap(lambda a: self.target @ eliminate(a[:, :terms], a[:, terms:]))(rest), leverages


def _equations(offsets: Array, log_w: Array, degree: int) -> Equations:
    """Of the polynomial that is fitted with weights exp(log_w), at offset zero. `offsets` is (inputs, n)."""
    powers = [c for d in range(degree + 1) for c in itertools.combinations_with_replacement(offsets, d)]
    columns = [jnp.prod(jnp.stack(c), axis=0) if c else jnp.ones_like(log_w) for c in powers]
    sizes = [jnp.abs(column) for column in columns]
    at_zero = [jnp.array(float(not c), log_w.dtype) for c in powers]
    zero_sizes = list(at_zero)
    equations, pivot_log_w, pivoted, undefined = [], [], [], jnp.array(False)
    rounding = _ELIMINATION_ROUNDING * eps(log_w)
    for j in range(len(columns)):
        # What is left of a column on earlier pivots, and on points in line with them, is rounding.
        nonzero = jnp.abs(columns[j]) > rounding * sizes[j]
        column = columns[j] - lax.stop_gradient(jnp.where(nonzero, 0, columns[j]))
        strength = lax.stop_gradient(jnp.where(nonzero, log_w + 2 * jnp.log(jnp.abs(column)), -jnp.inf))
        pivot = jnp.argmax(strength)
        has_pivot = strength[pivot] > -jnp.inf
        needed = jnp.abs(at_zero[j]) > rounding * zero_sizes[j]
        undefined |= needed & ~has_pivot
        at_zero[j] -= lax.stop_gradient(jnp.where(needed, 0, at_zero[j]))
        columns[j], at_zero[j] = (divide(a, column[pivot], has_pivot) for a in (column, at_zero[j]))
        for k in range(j + 1, len(columns)):
            multiple = columns[k][pivot]
            columns[k], at_zero[k] = columns[k] - multiple * columns[j], at_zero[k] - multiple * at_zero[j]
            sizes[k] += sizes[k][pivot] * jnp.abs(columns[j])
            zero_sizes[k] += sizes[k][pivot] * jnp.abs(at_zero[j])
        level = lax.stop_gradient(jnp.where(has_pivot, log_w[pivot], 0))
        relative = jnp.where(nonzero | (log_w - level < _MOST_LOG_WEIGHT), log_w - level, -jnp.inf)
        equations.append(jnp.exp(relative) * columns[j])
        pivot_log_w.append(jnp.where(needed & has_pivot, level, jnp.inf))
        pivoted.append(has_pivot)

    left, target, levels = jnp.stack(equations), jnp.stack(at_zero), jnp.stack(pivot_log_w)
    normal = jnp.stack([jnp.sum(left * column[None], axis=1) for column in columns], axis=1)
    normal += jnp.diag(~jnp.stack(pivoted)).astype(log_w.dtype)
    return Equations(left, columns, normal, target, levels, undefined)


class Points(Predictor):
    x: Array  # (n, inputs), along the axis
    log_w: Array
    axis: Axis
    degree: int = static()
    names: inputs.Names = static()

    @property
    def width(self) -> int:
        """How many numbers a fit at one point holds."""
        return 4 * self.x.size * (self.degree + 1)

    def equations(self, log_bandwidth: Array, point: Array, kept: Array | bool = True) -> Equations:
        offsets = self.x.T - point[:, None].astype(self.x.dtype)
        log_w = self.log_w - jnp.sum((offsets * jnp.exp(-log_bandwidth)[:, None]) ** 2, axis=0) / 2
        return _equations(offsets / self.span[:, None], jnp.where(kept, log_w, -jnp.inf), self.degree)

    def estimates(self, log_bandwidth: Array, y: Array, at: Array, labels: Numbers, keeps: Keeps) -> Estimate:
        """A fit at each row of `at`, on the rows where `keeps(label)` is true."""

        def one(point: Array, label: Array) -> Estimate:
            return self.equations(log_bandwidth, point, keeps(label)).estimate(y)

        return map_rows(jax.vmap(one), at, labels, width=self.width)

    @property
    def span(self) -> Array:
        xp, counted = namespace(self), self.log_w[:, None] > -np.inf
        span = xp.max(xp.where(counted, self.x, -np.inf), 0) - xp.min(xp.where(counted, self.x, np.inf), 0)
        return stop_gradient(xp.where(span > 0, span, 1))

    def bounded(self, log_bandwidth: Array) -> Array:
        """Zero becomes a bandwidth so small that only the nearest points count."""
        least = jnp.log(self.span * eps(self.x))
        return jnp.where(log_bandwidth < least, least, log_bandwidth)

    def padded(self, rows: int) -> Self:
        """The added points lie at the origin, with weight zero."""
        return self.replace(x=padded_to(self.x, rows), log_w=padded_to(self.log_w, rows, -np.inf))

    def read(self, new: ArrayLike) -> Numbers:
        points = inputs.read_points("new", new, self.x.shape[-1], self.names)
        inputs.check_finite("new", points, self.names)
        return self.axis.distance(points)

    def predict(self, parameters: Parameters, new: Array) -> Array:
        def target(log_bandwidth: Array, y: Array) -> Array:
            estimate = self.estimates(log_bandwidth, y[:, None], new.astype(y.dtype), new[:, 0], lambda _: True)
            return jnp.where(estimate.undefined, jnp.nan, estimate.value[:, 0])

        by_target = lax.map(lambda pair: target(*pair), (parameters["log_bandwidth"].T, parameters["y"].T))
        return by_target.T + parameters["level"][None]

    def variances(self, evaluate: Callable[..., PyTree], new: ArrayLike) -> Array:  # type: ignore[override]
        return padded_variances(evaluate, self.read(new), lambda points: points)

    def run(self, parameters: Parameters, new: Array, one_target: bool) -> Array:
        """A fit at each new row is too much work for NumPy, so small data is padded, and compiled."""
        rows, new_rows = rounded_up(len(self.x)), rounded_up(len(new))
        suits = is_untransformed() and rows * new_rows <= _MOST_PADDED_PAIRS
        if not suits or (small := as_small((self, parameters, new))) is None:
            return super().run(parameters, new, one_target)
        points, parameters, new = small
        parameters = {**parameters, "y": padded_to(parameters["y"], rows)}
        predictions = Predictor.run(points.padded(rows), parameters, padded_to(new, new_rows), one_target)
        return np.asarray(predictions)[: len(new)]  # type: ignore[return-value]


class LocalHat(Hat):
    points: Points
    log_bandwidth: Array

    @property
    def level(self) -> Array:
        """Each target's value nearest zero. Subtracting it removes an offset, and costs no row its digits."""
        y = lax.stop_gradient(self.response.y)
        rows = jnp.argmin(jnp.where(self.weights.counted[:, None], jnp.abs(y), jnp.inf), axis=0, keepdims=True)
        return jnp.take_along_axis(y, rows, axis=0)[0]

    def _without(self, labels: Numbers, keeps: Keeps) -> tuple[Array, Estimate]:
        y = self.response.y - self.level[None]
        estimate = self.points.estimates(self.log_bandwidth, y, self.points.x, labels, keeps)
        return jnp.where(estimate.undefined[:, None], 0, y - estimate.value), estimate

    @functools.cached_property
    def _left_out(self) -> tuple[Array, Array]:
        """The LOO residuals, and log(h/(1 − h))."""
        rows = jnp.arange(len(self.points.x))
        r, estimate = self._without(rows, lambda row: rows != row)
        log_odds = jnp.where(estimate.undefined, jnp.inf, estimate.log_variance + self.points.log_w)
        return r, jnp.where(self.weights.counted, log_odds, -jnp.inf)

    def loo_residuals(self) -> tuple[Array, Array]:
        r, log_odds = self._left_out
        return r, log_odds == jnp.inf

    def leverages(self) -> Array:
        return jax.nn.sigmoid(self._left_out[1])

    def complements(self) -> Array:
        return jax.nn.sigmoid(-self._left_out[1])

    def residuals(self) -> Array:
        r, log_odds = self._left_out
        return r * jax.nn.sigmoid(-log_odds)[:, None]

    def gcv_terms(self) -> tuple[Array, Array, Array]:
        r, log_odds = self._left_out
        log_complements = jnp.where(self.weights.counted, -jax.nn.softplus(log_odds), -jnp.inf)
        largest = lax.stop_gradient(jnp.maximum(jnp.max(log_complements), jnp.finfo(r.dtype).min))
        relative = jnp.exp(log_complements - largest)
        # The score divides by this scale's square, and its derivative by the fourth power.
        scale = jnp.maximum(jnp.exp(largest), jnp.finfo(r.dtype).tiny ** 0.25)
        return self.weights.values @ (relative[:, None] * r) ** 2, jnp.sum(relative), scale

    def fold_residuals(self, folds: Folds) -> tuple[Array, Array]:
        n = len(folds.labels)
        start, stop = np.maximum(np.arange(n) - folds.buffer, 0), np.minimum(np.arange(n) + folds.buffer + 1, n)

        def keeps(label: Array) -> Array:
            if not folds.buffer:
                return folds.labels != label
            seen = jnp.cumulative_sum(folds.labels == label, dtype=jnp.int32, include_initial=True)
            return seen[start] == seen[stop]

        errors, estimate = self._without(folds.labels, keeps)
        return errors, estimate.undefined

    def prediction_variances(self, new: Array) -> Array:
        def at(point: Array) -> Array:
            equations = self.points.equations(self.log_bandwidth, point)
            return jnp.where(equations.undefined, jnp.nan, equations.weights**2 @ divide(1.0, self.weights.values))

        return map_rows(jax.vmap(at), new, width=self.points.width)

    def refits(self, predictor: Predictor, errors: Array, labels: Array | None) -> Refits:
        y, (n, dimensions) = self.response.y - self.level[None], self.points.x.shape
        folds = jnp.arange(n, dtype=np.int32) if labels is None else labels
        terms = math.comb(dimensions + self.points.degree, dimensions)

        def at(point: Array) -> Array:
            def refit(fold: Array) -> Array:
                estimate = self.points.equations(self.log_bandwidth, point, folds != fold).estimate(y)
                return jnp.where(estimate.undefined, jnp.inf, estimate.value)

            whole = self.points.equations(self.log_bandwidth, point)
            values, leverages = whole.without_folds(y, folds)
            # The leverages add up to `terms`, so only so many folds can be too near 1 for subtraction.
            heaviest = lax.top_k(lax.stop_gradient(leverages).astype(np.float32), min(terms, n))[1]
            values = values.at[heaviest].set(lax.map(refit, heaviest))
            return jnp.where(whole.undefined, jnp.inf, values[folds].T + self.level[:, None])

        return Refits(jax.vmap(at), terms * (terms + 1))

    def parameters(self) -> Parameters:
        y = self.response.y
        log_bandwidth = jnp.broadcast_to(self.log_bandwidth[:, None], (len(self.log_bandwidth), y.shape[1]))
        return {"y": y - self.level[None], "level": self.level, "log_bandwidth": log_bandwidth}


class Local(Smoother):
    points: Points

    symmetric: ClassVar[bool] = False
    uses_namespace: ClassVar[bool] = True

    def at(self, log_lam: Array) -> LocalHat:
        return LocalHat(
            weights=self.weights, response=self.response, points=self.points, log_bandwidth=self.points.bounded(log_lam)
        )

    def log_lam_range(self) -> tuple[Array, Array]:
        xp, span = namespace(self.points), self.points.span
        x = xp.sort(xp.where(self.weights.counted[:, None], self.points.x, np.nan), axis=0)
        gaps = xp.diff(x, axis=0, prepend=x[:1])
        gaps, count = xp.sort(xp.where(gaps > 0, gaps, np.inf), axis=0), xp.sum(gaps > 0, axis=0)
        median = xp.take_along_axis(gaps, xp.stack([(count - 1) // 2, count // 2]), axis=0).mean(axis=0)
        return xp.log(xp.minimum(median, span) / _BANDWIDTHS_PER_GAP), xp.log(_SPANS_PER_BANDWIDTH * span)

    def padded(self, rows: int) -> Self:
        return self if rows**2 > _MOST_PADDED_PAIRS else self.with_rows(rows).replace(points=self.points.padded(rows))

    def unpadded(self, parameters: Parameters) -> Parameters:
        return {**parameters, "y": parameters["y"][: len(self.points.x)]}

    def predictor(self) -> Points:
        return self.points

    @property
    def lam_symbol(self) -> str:
        return "bandwidth"

    @property
    def costs(self) -> Costs:
        n = len(self.points.x)
        pairs = n * self.points.x.size * (self.points.degree + 1)
        return Costs(
            step=_STEP_PER_PAIR * pairs,
            footprint=min(4 * pairs, _BLOCK_FOOTPRINT),
            scan_points=_FINE_SCAN if n <= _MOST_FINELY_SCANNED else _COARSE_SCAN,
            by_differences=True,
        )


def local_polynomial(x: ArrayLike, y: ArrayLike, *, degree: int = 1, weights: ArrayLike = None) -> Smoother:
    """Local polynomial regression, with weights exp(−((x − x₀)/b)²/2). Its `log_lam` is log b.

    Time grows as n² and memory as n.

    Args:
        x: (n,), or (n, inputs) with a bandwidth for each.
        y, weights: as for `ols`.
        degree: 0 (Nadaraya–Watson), 1 or 2.

    Returns:
        A smoother whose fit at x₀ is the value there of the polynomial that minimises the weighted squares.

    >>> import jaxloo as jl
    >>> line = jl.local_polynomial([0, 1, 2], [1, 3, 5])
    >>> round(float(jl.fit(line, 0.0).predict([3])[0]), 6)
    7.0

    References:
        Li and Racine (2004), Cross-validated local linear nonparametric regression, Statistica Sinica 14, 485–512.
    """
    if inputs.check_count("degree", degree, 0) > 2:
        raise ValueError(f"degree must be 0, 1 or 2, but is {degree}.")
    points, names = inputs.read_points("x", x), inputs.column_names(x)
    given = inputs.read_response(y, weights, len(points), beside=x)
    points, incomplete = inputs.fill_incomplete("x", points, given.weights, names)
    data, axis = observe(given, points, incomplete=incomplete), axis_for(points, weights=given.weights)
    check_not_flattened({"x": points}, data.weights, names)
    shifted = inputs.own(axis.distance(points), data.dtype)
    log_w, valid = prepare(_checked, shifted, data.weights, data.valid)
    return Local(
        **vars(data.replace(valid=valid)),
        penalty_shape=points.shape[1:] if np.ndim(x) == 2 else (),
        points=Points(x=shifted, log_w=log_w, axis=axis, degree=degree, names=names),
    )


@numpy_or_jit()
def _checked(x: Array, weights: Weights, valid: Array) -> tuple[Array, Array]:
    """The weights' logs, and whether x is valid too."""
    xp = namespace((x, weights))
    if x.dtype == np.float32 and not is_concrete(x):
        valid &= not_flattened((x,), weights)
    log_w = xp.where(weights.counted, xp.log(xp.where(weights.counted, weights.values, 1)), -np.inf)
    return log_w, valid & xp.all(xp.isfinite(x))
