"""Local polynomial regression with a Gaussian kernel.

Each row is fitted without itself, which gives its LOO prediction and a variance v, and then
h = wv/(1 + wv). At a small bandwidth the weights of the few points that settle a fit differ by more than
floats can hold. So the polynomial basis is first eliminated on those points (the method of Peters and
Wilkinson), and each normal equation is taken relative to its own point's weight.
"""

import functools
import itertools
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxloo import _inputs as inputs
from jaxloo._contract.costs import Costs
from jaxloo._contract.data import observe
from jaxloo._contract.predictor import Predictor
from jaxloo._contract.smoother import Hat, Smoother
from jaxloo._core.compiled import jit, prepare
from jaxloo._core.precision import eps
from jaxloo._core.rows import map_rows
from jaxloo._core.tree import static
from jaxloo._inputs.axis import Axis, axis_for
from jaxloo._inputs.float32 import check_not_flattened, not_flattened
from jaxloo._inputs.folds import Folds
from jaxloo._inputs.weights import Weights
from jaxloo._linalg.arithmetic import divide
from jaxloo._linalg.factorisations import eliminate


class Estimate(NamedTuple):
    value: Array  # (targets,)
    log_variance: Array
    undefined: Array


def _estimate(offsets: Array, log_w: Array, y: Array, degree: int) -> Estimate:
    """The value at offset zero of the polynomial fitted to y, with weights exp(log_w). `offsets` is (inputs, n)."""
    powers = [c for d in range(degree + 1) for c in itertools.combinations_with_replacement(offsets, d)]
    columns = [jnp.prod(jnp.stack(c), axis=0) if c else jnp.ones_like(log_w) for c in powers]
    sizes = [jnp.abs(column) for column in columns]
    at_zero = [jnp.array(float(not c), y.dtype) for c in powers]
    zero_sizes = list(at_zero)
    equations, pivot_log_w, solid, undefined = [], [], [], jnp.array(False)
    for j in range(len(columns)):
        # What is left of a column on earlier pivots, and on points in line with them, is rounding.
        real = jnp.abs(columns[j]) > 64 * eps(y) * sizes[j]
        column = columns[j] - lax.stop_gradient(jnp.where(real, 0, columns[j]))
        strength = lax.stop_gradient(jnp.where(real, log_w + 2 * jnp.log(jnp.abs(column)), -jnp.inf))
        pivot = jnp.argmax(strength)
        found = strength[pivot] > -jnp.inf
        needed = jnp.abs(at_zero[j]) > 64 * eps(y) * zero_sizes[j]
        undefined |= needed & ~found
        at_zero[j] -= lax.stop_gradient(jnp.where(needed, 0, at_zero[j]))
        columns[j], at_zero[j] = (divide(a, column[pivot], found) for a in (column, at_zero[j]))
        for k in range(j + 1, len(columns)):
            multiple = columns[k][pivot]
            columns[k], at_zero[k] = columns[k] - multiple * columns[j], at_zero[k] - multiple * at_zero[j]
            sizes[k] += sizes[k][pivot] * jnp.abs(columns[j])
            zero_sizes[k] += sizes[k][pivot] * jnp.abs(at_zero[j])
        level = lax.stop_gradient(jnp.where(found, log_w[pivot], 0))
        relative = jnp.where(real | (log_w - level < 15), log_w - level, -jnp.inf)
        equations.append(jnp.exp(relative) * columns[j])
        pivot_log_w.append(jnp.where(needed & found, level, jnp.inf))
        solid.append(found)

    left, target, levels = jnp.stack(equations), jnp.stack(at_zero), jnp.stack(pivot_log_w)
    normal = jnp.stack([jnp.sum(left * column, axis=1) for column in columns], axis=1) + jnp.diag(~jnp.stack(solid))
    combination = eliminate(normal.T, target[:, None])[:, 0]
    lightest = jnp.where(undefined, 0, jnp.min(levels))
    variance = jnp.where(undefined, 1, jnp.sum(combination * target * jnp.exp(lightest - levels)))
    return Estimate(jnp.sum(combination[:, None] * left, axis=0) @ y, jnp.log(variance) - lightest, undefined)


class Points(Predictor):
    x: Array  # (n, inputs), along the axis
    log_w: Array
    axis: Axis
    degree: int = static()
    names: inputs.Names = static()

    def estimates(self, log_bandwidth: Array, y: Array, at: Array, labels: Array, keeps: Any) -> Estimate:
        """A fit at each row of `at`, on the rows where `keeps(label)` is true."""

        def one(point: Array, label: Array) -> Estimate:
            offsets = self.x.T - point[:, None]
            log_w = self.log_w - jnp.sum((offsets * jnp.exp(-log_bandwidth)[:, None]) ** 2, axis=0) / 2
            return _estimate(offsets / self.span[:, None], jnp.where(keeps(label), log_w, -jnp.inf), y, self.degree)

        return map_rows(jax.vmap(one), at, labels, width=4 * self.x.size * (self.degree + 1))

    @property
    def span(self) -> Array:
        counted = self.log_w[:, None] > -jnp.inf
        span = jnp.max(jnp.where(counted, self.x, -jnp.inf), 0) - jnp.min(jnp.where(counted, self.x, jnp.inf), 0)
        return lax.stop_gradient(jnp.where(span > 0, span, 1))

    def bounded(self, log_bandwidth: Array) -> Array:
        """Zero becomes a bandwidth so small that only the nearest points count."""
        least = jnp.log(self.span * eps(self.x))
        return jnp.where(log_bandwidth < least, least, log_bandwidth)

    def read(self, new: Any) -> Any:
        points = inputs.read_points("new", new, self.x.shape[-1], self.names)
        inputs.check_finite("new", points, self.names)
        return self.axis.distance(points)

    def predict(self, parameters: Any, new: Array) -> Array:
        def target(log_bandwidth: Array, y: Array) -> Array:
            found = self.estimates(log_bandwidth, y[:, None], new.astype(y.dtype), new[:, 0], lambda _: True)
            return jnp.where(found.undefined, jnp.nan, found.value[:, 0])

        return (
            lax.map(lambda pair: target(*pair), (parameters["log_bandwidth"].T, parameters["y"].T)).T
            + parameters["level"]
        )


class LocalHat(Hat):
    points: Points
    log_bandwidth: Array

    @property
    def level(self) -> Array:
        """Each target's value nearest zero. Subtracting it removes an offset, and costs no row its digits."""
        y = lax.stop_gradient(self.response.y)
        rows = jnp.argmin(jnp.where(self.weights.counted[:, None], jnp.abs(y), jnp.inf), axis=0, keepdims=True)
        return jnp.take_along_axis(y, rows, axis=0)[0]

    def _without(self, labels: Array, keeps: Any) -> tuple[Array, Estimate]:
        y = self.response.y - self.level
        found = self.points.estimates(self.log_bandwidth, y, self.points.x, labels, keeps)
        return jnp.where(found.undefined[:, None], 0, y - found.value), found

    @functools.cached_property
    def _left_out(self) -> tuple[Array, Array]:
        """The LOO residuals, and log(h/(1 − h))."""
        rows = jnp.arange(len(self.points.x))
        r, found = self._without(rows, lambda row: rows != row)
        log_odds = jnp.where(found.undefined, jnp.inf, found.log_variance + self.points.log_w)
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

        errors, found = self._without(folds.labels, keeps)
        return errors, found.undefined

    def parameters(self) -> dict[str, Array]:
        y = self.response.y
        log_bandwidth = jnp.broadcast_to(self.log_bandwidth[:, None], (len(self.log_bandwidth), y.shape[1]))
        return {"y": y - self.level, "level": self.level, "log_bandwidth": log_bandwidth}


class Local(Smoother):
    points: Points

    symmetric: ClassVar[bool] = False

    def at(self, log_lam: Array) -> LocalHat:
        return LocalHat(
            weights=self.weights, response=self.response, points=self.points, log_bandwidth=self.points.bounded(log_lam)
        )

    def log_lam_range(self) -> tuple[Array, Array]:
        x, span = jnp.where(self.weights.counted[:, None], self.points.x, jnp.nan), self.points.span
        gaps = jnp.diff(jnp.sort(x, axis=0), axis=0)
        typical = jnp.nanmedian(jnp.where(gaps > 0, gaps, jnp.nan), axis=0)
        return jnp.log(jnp.fmin(typical, span) / 20), jnp.log(200 * span)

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
            step=1000.0 * pairs,
            footprint=min(4 * pairs, 2**22),
            scan_points=64 if n <= 1000 else 24,
            by_differences=True,
        )


def local_polynomial(x: Any, y: Any, *, degree: int = 1, weights: Any = None) -> Smoother:
    """Local polynomial regression, with weights exp(−((x − x₀)/b)²/2). Its `log_lam` is log b.

    Time grows as n² and memory as n.

    Args:
        x: (n,), or (n, inputs) with a bandwidth for each.
        y, weights: as for `ols`.
        degree: 0 (Nadaraya–Watson), 1 or 2.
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


@jit()
def _checked(x: Array, weights: Weights, valid: Array) -> tuple[Array, Array]:
    """The weights' logs, and whether x is valid too."""
    if x.dtype == jnp.float32:
        valid &= not_flattened((x,), weights)
    log_w = jnp.where(weights.counted, jnp.log(jnp.where(weights.counted, weights.values, 1)), -jnp.inf)
    return log_w, valid & jnp.all(jnp.isfinite(x))
