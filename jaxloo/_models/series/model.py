"""A smoother that runs on the filters, and its hat matrix."""

import functools
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxloo._contract.costs import Costs
from jaxloo._contract.data import Response
from jaxloo._contract.predictor import Predictor
from jaxloo._contract.smoother import Hat, Loss, Smoother
from jaxloo._core.precision import eps
from jaxloo._core.tree import static
from jaxloo._inputs.folds import Folds
from jaxloo._models.series.curves import Grid, Spline
from jaxloo._models.series.filters import LeftOut, Smoothed, left_out, smooth
from jaxloo._models.series.information import Information
from jaxloo._models.series.process import Process, Series
from jaxloo._models.series.refits import refitter, undetermined
from jaxloo._models.series.rounding import trust
from jaxloo._models.series.scales import Scales, check_order


class StateSpace(Smoother):
    """Internally the rows are in order, a typical gap and the mean weight are 1, and y is less a typical value."""

    gaps: Array
    w: Array
    essential: Array  # the rows without which the others determine no curve
    sorting: Array | None  # the rows in order of x
    ranks: Array | None
    log_gap: Array  # the typical one, in the user's units
    scales: Scales
    curve: Spline | Grid
    order: int = static()

    @property
    def mean_weight(self) -> Array:
        return lax.stop_gradient(self.weights.total / self.weights.count)

    @property
    def log_unit(self) -> Array:
        """Of λ."""
        return jnp.log(self.mean_weight) + (2 * self.order - 1) * self.log_gap

    def at(self, log_lam: Array) -> "SeriesHat":
        check_order(self.order, self.dtype)
        scales, power, continuous = self.scales, 2 * self.order - 1, isinstance(self.curve, Spline)
        log_lam, floored = scales.computable(log_lam[0] - self.log_unit, power, may_tie=continuous)
        fixed = lax.stop_gradient(log_lam)
        # A power of two scales the gaps without rounding.
        octaves = jnp.round(jnp.clip(fixed / (power + 1), 0, scales.span) / math.log(2))
        scale, log_bandwidth = jnp.ldexp(jnp.ones_like(fixed), -octaves.astype(jnp.int32)), octaves * math.log(2)
        process = Process(
            scale=scale,
            variance=jnp.exp(power * log_bandwidth - log_lam),
            rigid=jnp.exp(jnp.minimum(log_bandwidth - 2 * math.log(eps(fixed)), scales.log_most_rigid(fixed, power))),
            order=self.order,
            continuous=continuous,
        )
        return SeriesHat(weights=self.weights, response=self.response, smoother=self, process=process, floored=floored)

    def respond(self, y: Array) -> Response:
        level = lax.stop_gradient(y[jnp.argmax(self.weights.values)])
        return Response(y=y, summary=(self.in_order(y) - level, level))

    def in_order(self, array: Array) -> Array:
        return array if self.sorting is None else array[self.sorting]

    def as_given(self, array: Array) -> Array:
        return array if self.ranks is None else array[self.ranks]

    def log_lam_range(self) -> tuple[Array, Array]:
        low, high = self.scales.search_range(self.order, self.weights.count)
        return (self.log_unit + low)[None], (self.log_unit + high)[None]

    def predictor(self) -> Predictor:
        return self.curve

    @property
    def costs(self) -> Costs:
        n = len(self.w)
        return Costs(
            step=20_000.0 * self.response.y.size,
            footprint=max(12, 2 * self.order) * self.order * n,
            # The bandwidth goes as λ^(1/2m), so on a long series the score's features are broad.
            scan_points=64 if n <= 10_000 else 20,
            by_differences=True,
            positions=range(n) if self.ranks is None else self.ranks,
        )


class Filtered(NamedTuple):
    """In order of x."""

    r: Array
    leverages: Array
    complements: Array


class SeriesHat(Hat):
    smoother: StateSpace
    process: Process
    floored: Array

    @property
    def series(self) -> Series:
        return Series(self.smoother.gaps[:, None], self.smoother.w[:, None], self.response.summary[0])

    @functools.cached_property
    def _smoothed(self) -> Smoothed[LeftOut]:
        return smooth(self.process, self.series, left_out)

    @functools.cached_property
    def _filtered(self) -> Filtered:
        (r, variance, _), w = self._smoothed.rows, self.series.w
        essential = self.smoother.essential[:, None]
        known = variance < jnp.inf
        odds = w * jnp.where(known & ~essential, variance, 0)  # h/(1 − h)
        pinned = essential | (self.floored & (odds > 1e-4 / eps(odds)))
        odds = jnp.where(pinned, 0, jnp.where(known | (w == 0), odds, jnp.nan))
        r = jnp.where(known | essential, r, jnp.nan)
        return Filtered(r, jnp.where(pinned, 1, odds / (1 + odds)), jnp.where(pinned, 0, 1 / (1 + odds)))

    def residuals(self) -> Array:
        return self.smoother.as_given(self._filtered.r * self._filtered.complements)

    def leverages(self) -> Array:
        return self.smoother.as_given(self._filtered.leverages[:, 0])

    def complements(self) -> Array:
        return self.smoother.as_given(self._filtered.complements[:, 0])

    @property
    def _counted_r(self) -> Array:
        """A far row of weight zero may have an error whose square overflows."""
        return jnp.where(self.series.w > 0, self._filtered.r, 0)

    def loo_residuals(self) -> tuple[Array, Array]:
        return self.smoother.as_given(self._counted_r), self.complements() == 0

    def _trust(self, factors: Array | float, errors: Array | None = None, reach: Array | None = None) -> Array | float:
        """NaN for a target whose Σw(factors·errors)² float32 cannot hold, else 1. By default they are LOO's errors."""
        if self.smoother.dtype != jnp.float32:
            return 1.0
        if errors is None or reach is None:
            errors, reach = self._counted_r, self._smoothed.rows.reach
        factors = jnp.sqrt(self.series.w) * factors
        return trust(self.process, self.series, factors * errors, jnp.where(factors > 0, factors * reach, 0))

    def loo_losses(self, loss: Loss | None) -> tuple[Array, Array]:
        losses, undefined = super().loo_losses(loss)
        return losses * self._trust(1.0), undefined

    def df(self) -> Array:
        return jnp.sum(self._filtered.leverages)

    def residual_df(self) -> Array:
        return jnp.sum(jnp.where(self.series.w > 0, self._filtered.complements, 0))

    def _rss(self, scale: Array | float) -> Array:
        factors = self._filtered.complements / scale
        total = jnp.sum(self.series.w * (factors * self._counted_r) ** 2, axis=0)
        return total * self.smoother.mean_weight * self._trust(factors)

    def rss(self) -> Array:
        return self._rss(1.0)

    def gcv_terms(self) -> tuple[Array, Array, Array]:
        residual_df = self.residual_df()
        scale = lax.stop_gradient(jnp.where(residual_df > 0, residual_df / self.weights.count, 1))
        return self._rss(scale), residual_df / scale, scale

    def penalised_rss(self) -> Array:
        return self._smoothed.misfit * self.smoother.mean_weight * self._trust(jnp.sqrt(self._filtered.complements))

    def log_determinant(self) -> tuple[Array, Array]:
        smoother, m = self.smoother, self.process.order
        # This takes out the units that the filter's was computed in.
        units = m * jnp.log(smoother.mean_weight) + m * (m - 1) * (smoother.log_gap - jnp.log(self.process.scale))
        return jnp.where(self.floored, -jnp.inf, -self._smoothed.log_determinant - units), self.weights.count - m

    def parameters(self) -> Any:
        process = self.process

        def pull(side: Information, x: Any) -> Array:
            """The rows on one side pull on the slope with a force λf″. This needs no division by a gap."""
            (d0, (u, b0)), (d1, (b1,)) = side.rows  # type: ignore[union-attr]
            return process.variance * (d0 * u * (b0 - x[0] - u * x[1]) + d1 * (b1 - x[1])) * process.scale**2

        def state(before: Information, after: Information, row: Series) -> list[Array]:
            x = before.join(after).observe(row.w, row.y)[0].mean()  # type: ignore[arg-type]
            derivatives = [x[j] * process.scale**j for j in range(process.order)]
            return [*derivatives, -pull(before, x), pull(after, x)] if process.continuous else derivatives

        f, *rest = smooth(process, self.series, state).rows
        f = f + self.response.summary[1]
        return (f, *rest) if process.continuous else (f, [a[jnp.array([0, -1])] for a in rest])

    def fold_residuals(self, folds: Folds) -> tuple[Array, Array]:
        smoother, series, n = self.smoother, self.series, len(folds.labels)
        folds, refit = refitter(self.process, series, folds)
        knots = smoother.curve.knots if isinstance(smoother.curve, Spline) else None
        is_undetermined = undetermined(smoother.w > 0, knots, smoother.order)

        def errors(rows: Array, span: int) -> tuple[Array, Array]:
            places = rows if smoother.ranks is None else smoother.ranks.at[rows].get(mode="fill", fill_value=n)
            (error, variance, reach), undefined = refit(places, span), is_undetermined(places)
            error = jnp.where((variance < jnp.inf) | undefined[:, None], error, jnp.nan)
            return jnp.concatenate([error, reach], axis=1), undefined

        both, undefined = folds.each(errors, 3 * smoother.order * (smoother.order + series.y.shape[1]), spans=True)
        both = jnp.where(self.weights.counted[:, None], both, 0)
        return both[:, :-1] * self._trust(
            1.0, *jnp.split(smoother.in_order(both), [series.y.shape[1]], axis=1)
        ), undefined
