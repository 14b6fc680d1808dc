"""A smoother that runs on the filters, and its hat matrix."""

import functools
import math
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloo._contract.costs import Costs
from jaxloo._contract.data import Response
from jaxloo._contract.predictor import Predictor
from jaxloo._contract.smoother import Hat, Loss, Smoother
from jaxloo._core.control import stop_gradient
from jaxloo._core.precision import eps
from jaxloo._core.small import padded_to
from jaxloo._core.tree import namespace, static
from jaxloo._core.types import PyTree
from jaxloo._inputs.folds import Folds
from jaxloo._models.series.curves import Curve
from jaxloo._models.series.filters import LeftOut, Smoothed, fits_one_scan, left_out, smooth
from jaxloo._models.series.information import Information
from jaxloo._models.series.layout import Layout
from jaxloo._models.series.process import Process, Series
from jaxloo._models.series.refits import refitter, undetermined
from jaxloo._models.series.rounding import trust
from jaxloo._models.series.scales import check_order

_MOST_PADDED = 2**16  # a longer series runs for long enough that a quarter more rows would be felt on every call
_STEP_PER_VALUE = 20_000.0  # the filters' steps are sequential, so each counts as many operations of a product
# The bandwidth goes as λ^(1/2m), so on a long series the score's features are broad, and a coarse scan finds them.
_MOST_FINELY_SCANNED = 10_240  # a size that rows are padded to, so padding does not change the scan
_FINE_SCAN, _COARSE_SCAN = 64, 20
_PINNED_ODDS = 1e-4  # over eps: at λ's floor an interpolated row has greater odds h/(1 − h), and a tied one far less


class StateSpace(Smoother):
    """A penalty on a derivative or difference, solved as a state-space model."""

    layout: Layout
    curve: Curve
    one_scan: bool = static(default=False)  # as for `Process`

    uses_namespace: ClassVar[bool] = True

    @property
    def mean_weight(self) -> Array:
        return stop_gradient(self.weights.total / self.weights.count)

    @property
    def log_unit(self) -> Array:
        """Of λ."""
        return namespace(self.weights).log(self.mean_weight) + (2 * self.curve.order - 1) * self.layout.log_gap

    def at(self, log_lam: Array) -> "SeriesHat":
        scales, order, continuous = self.layout.scales, self.curve.order, self.curve.knots is not None
        check_order(order, self.dtype)
        power = 2 * order - 1
        log_lam, floored = scales.computable(log_lam[0] - self.log_unit, power, may_tie=continuous)
        fixed = lax.stop_gradient(log_lam)
        # A power of two scales the gaps without rounding.
        octaves = jnp.round(jnp.clip(fixed / (power + 1), 0, scales.span) / math.log(2))
        log_bandwidth = octaves * math.log(2)
        process = Process(
            scale=2.0**-octaves,
            variance=jnp.exp(power * log_bandwidth - log_lam),
            rigid=jnp.exp(jnp.minimum(log_bandwidth - 2 * math.log(eps(fixed)), scales.log_most_rigid(fixed, power))),
            order=order,
            continuous=continuous,
            one_scan=self.one_scan,
        )
        return SeriesHat(weights=self.weights, response=self.response, smoother=self, process=process, floored=floored)

    def respond(self, y: Array) -> Response:
        return Response(y=y, summary=self.layout.levelled(y, self.weights))

    def log_lam_range(self) -> tuple[Array, Array]:
        low, high = self.layout.scales.search_range(self.curve.order, self.weights.count)
        return (self.log_unit + low)[None], (self.log_unit + high)[None]

    def predictor(self) -> Predictor:
        return self.curve

    @property
    def is_long(self) -> bool:
        return len(self.layout.w) > _MOST_PADDED

    def padded(self, rows: int) -> Self:
        if self.is_long:
            return self
        padded = self.with_rows(rows).with_summary(self.padded_summary(rows), self.valid)
        layout, curve = self.layout.padded(rows), self.curve.padded(rows)
        return padded.replace(layout=layout, curve=curve, one_scan=fits_one_scan(rows, self.dtype))

    def padded_summary(self, rows: int) -> PyTree:
        return self.response.summary._replace(y=padded_to(self.response.summary.y, rows))

    def unpadded(self, parameters: PyTree) -> PyTree:
        by_row, at_ends = parameters  # with no gaps, the padding ends in the same state as the series
        return [a[: len(self.layout.w)] for a in by_row], at_ends

    @property
    def costs(self) -> Costs:
        n, order, ranks = len(self.layout.w), self.curve.order, self.layout.ranks
        return Costs(
            step=_STEP_PER_VALUE * self.response.y.size,
            footprint=max(12, 2 * order) * order * n,
            scan_points=_FINE_SCAN if n <= _MOST_FINELY_SCANNED else _COARSE_SCAN,
            by_differences=True,
            positions=range(n) if ranks is None else ranks,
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
    def layout(self) -> Layout:
        return self.smoother.layout

    @property
    def series(self) -> Series:
        return Series(self.layout.gaps[:, None], self.layout.w[:, None], self.response.summary.y)

    @functools.cached_property
    def _smoothed(self) -> Smoothed[LeftOut]:
        return smooth(self.process, self.series, left_out)

    @functools.cached_property
    def _filtered(self) -> Filtered:
        (r, variance, _), w = self._smoothed.rows, self.series.w
        essential = self.layout.essential[:, None]
        known = variance < jnp.inf
        odds = w * jnp.where(known & ~essential, variance, 0)  # h/(1 − h)
        pinned = essential | (self.floored & (odds > _PINNED_ODDS / eps(odds)))
        odds = jnp.where(pinned, 0, jnp.where(known | (w == 0), odds, jnp.nan))
        r = jnp.where(known | essential, r, jnp.nan)
        return Filtered(r, jnp.where(pinned, 1, odds / (1 + odds)), jnp.where(pinned, 0, 1 / (1 + odds)))

    def residuals(self) -> Array:
        return self.layout.as_given(self._filtered.r * self._filtered.complements)

    def leverages(self) -> Array:
        return self.layout.as_given(self._filtered.leverages[:, 0])

    def complements(self) -> Array:
        return self.layout.as_given(self._filtered.complements[:, 0])

    @property
    def _counted_r(self) -> Array:
        """A far row of weight zero may have an error whose square overflows."""
        return jnp.where(self.series.w > 0, self._filtered.r, 0)

    def loo_residuals(self) -> tuple[Array, Array]:
        return self.layout.as_given(self._counted_r), self.complements() == 0

    def _trusted(self, result: Array, factors: Array | float, errors: tuple[Array, Array] | None = None) -> Array:
        """`result`, with NaN for each target whose Σw(factors·r)² float32 cannot hold.

        `errors` is r and its `LeftOut.amplification`, by default those of LOO.
        """
        if self.smoother.dtype != jnp.float32:
            return result
        r, amplification = errors or (self._counted_r, self._smoothed.rows.amplification)
        factors = jnp.sqrt(self.series.w) * factors
        ones = trust(self.process, self.series, factors * r, jnp.where(factors > 0, factors * amplification, 0))
        return result * jnp.broadcast_to(ones, result.shape)

    def loo_losses(self, loss: Loss | None) -> tuple[Array, Array]:
        losses, undefined = super().loo_losses(loss)
        return self._trusted(losses, 1.0), undefined

    def df(self) -> Array:
        return jnp.sum(self._filtered.leverages)

    def residual_df(self) -> Array:
        return jnp.sum(jnp.where(self.series.w > 0, self._filtered.complements, 0))

    def _rss(self, scale: Array | float) -> Array:
        factors = self._filtered.complements / scale
        total = jnp.sum(self.series.w * (factors * self._counted_r) ** 2, axis=0)
        return self._trusted(total * self.smoother.mean_weight, factors)

    def rss(self) -> Array:
        return self._rss(1.0)

    def gcv_terms(self) -> tuple[Array, Array, Array]:
        residual_df = self.residual_df()
        scale = lax.stop_gradient(jnp.where(residual_df > 0, residual_df / self.weights.count, 1))
        return self._rss(scale), residual_df / scale, scale

    def penalised_rss(self) -> Array:
        return self._trusted(self._smoothed.misfit * self.smoother.mean_weight, jnp.sqrt(self._filtered.complements))

    def log_determinant(self) -> tuple[Array, Array]:
        smoother, m = self.smoother, self.process.order
        # This takes out the units that the filter's was computed in.
        units = m * jnp.log(smoother.mean_weight) + m * (m - 1) * (self.layout.log_gap - jnp.log(self.process.scale))
        return jnp.where(self.floored, -jnp.inf, -self._smoothed.log_determinant - units), self.weights.count - m

    def parameters(self) -> PyTree:
        process = self.process

        def pull(side: Information, x: Array | list[Array]) -> Array:
            """The rows on one side pull on the slope with a force λf″. This needs no division by a gap."""
            (d0, (u, b0)), (d1, (b1,)) = side.rows  # type: ignore[union-attr]
            return process.variance * (d0 * u * (b0 - x[0] - u * x[1]) + d1 * (b1 - x[1])) * process.scale**2

        def state(before: Information, after: Information, row: Series) -> list[Array]:
            x = before.join(after).observe(row.w, row.y)[0].mean()  # type: ignore[arg-type]
            derivatives = [x[j] * process.scale**j for j in range(process.order)]
            return [*derivatives, -pull(before, x), pull(after, x)] if process.continuous else derivatives

        f, *rest = smooth(process, self.series, state).rows
        return self.smoother.curve.parameters(f + self.response.summary.level[None], rest)

    def prediction_variances(self, new: tuple[Array, Array]) -> Array:
        return self.smoother.curve.posterior_variances(self.process, self.series, new) / self.smoother.mean_weight

    def prediction_weights(self, predictor: Predictor) -> tuple[Callable[[PyTree], Array], int]:
        """Predictions are linear in y, so their weights are their gradients."""
        blank = jnp.zeros_like(self.response.y[:, :1])
        parameters, to_y = jax.vjp(lambda y: self.on(self.smoother.respond(y)).parameters(), blank)

        def weights(new: PyTree) -> Array:
            values, to_parameters = jax.vjp(lambda parameters: predictor.predict(parameters, new), parameters)
            each = jnp.eye(len(values), dtype=values.dtype)[:, :, None]
            return jax.vmap(lambda unit: to_y(*to_parameters(unit))[0][:, 0])(each)

        return weights, 4 * self.process.order

    def fold_residuals(self, folds: Folds) -> tuple[Array, Array]:
        layout, series, order, n = self.layout, self.series, self.process.order, len(folds.labels)
        folds, refit = refitter(self.process, series, folds)
        is_undetermined = undetermined(layout.w > 0, self.smoother.curve.knots, order)

        def errors(rows: Array, span: int) -> tuple[Array, Array]:
            places = rows if layout.ranks is None else layout.ranks.at[rows].get(mode="fill", fill_value=n)
            (error, variance, amplification), undefined = refit(places, span), is_undetermined(places)
            error = jnp.where((variance < jnp.inf) | undefined[:, None], error, jnp.nan)
            return jnp.concatenate([error, amplification], axis=1), undefined

        width = 3 * order * (order + series.y.shape[1])  # the information before a row, after it, and joined
        both, undefined = folds.each(errors, width, spans=True)
        both = jnp.where(self.weights.counted[:, None], both, 0)
        ordered = layout.in_order(both)
        return self._trusted(both[:, :-1], 1.0, (ordered[:, :-1], ordered[:, -1:])), undefined
