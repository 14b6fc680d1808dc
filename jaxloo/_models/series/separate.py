"""Many series on the same x, each with weights of its own."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from jaxloo._contract.data import Response
from jaxloo._contract.smoother import Smoother
from jaxloo._core.precision import narrowed
from jaxloo._core.small import padded_to
from jaxloo._core.tree import fetched, is_concrete, stacked
from jaxloo._core.types import ArrayLike, Numbers
from jaxloo._inputs.arrays import float_type, read_numbers
from jaxloo._inputs.data import Given, read_response
from jaxloo._inputs.frames import by_name, check_aligned, column_names, index_digest
from jaxloo._inputs.weights import Weights
from jaxloo._models.series.layout import Levelled
from jaxloo._models.series.model import SeriesHat, StateSpace
from jaxloo._models.series.scales import Scales

_ONE_AT_A_TIME = "With weights for each target, the targets share no hat matrix; make a smoother for each of them."


class Own(NamedTuple):
    """What one series does not share with the others, beside its response."""

    weights: Weights
    w: Array  # these three are its layout's
    essential: Array
    scales: Scales
    valid: Array


class Each(NamedTuple):
    """The summary of their response. Every leaf ends in a targets axis."""

    levelled: Levelled
    own: Own


class SeparateSeries(StateSpace):
    """Its own weights only mark the rows that some series counts. `with_target` gives a series' smoother."""

    @property
    def separates_targets(self) -> bool:
        return True

    @property
    def row_counts(self) -> Array:
        return self.response.summary.own.weights.count

    def with_target(self, response: Response) -> StateSpace:
        own = jax.tree.map(lambda a: a[..., 0], response.summary.own)
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return StateSpace(**fields).replace(
            weights=own.weights,
            response=response.replace(summary=response.summary.levelled),
            layout=self.layout.replace(w=own.w, essential=own.essential, scales=own.scales),
            valid=own.valid,
            one_target=True,
        )

    def at(self, log_lam: Array) -> SeriesHat:
        raise TypeError(_ONE_AT_A_TIME)

    def respond(self, y: Array) -> Response:
        raise TypeError(_ONE_AT_A_TIME)

    def log_lam_range(self) -> tuple[Array, Array]:
        """Their own ranges, all together."""
        own = self.response.summary.own
        each = self.replace(weights=own.weights, layout=self.layout.replace(scales=own.scales))
        low, high = StateSpace.log_lam_range(each)
        return low.min(axis=1), high.max(axis=1)

    def padded_summary(self, rows: int) -> Each:
        levelled, own = self.response.summary
        y, values, w, essential = (padded_to(a, rows) for a in (levelled.y, own.weights.values, own.w, own.essential))
        return Each(
            levelled._replace(y=y), own._replace(weights=own.weights.replace(values=values), w=w, essential=essential)
        )


class Table(NamedTuple):
    """y and its weights, both (n, targets)."""

    y: Numbers
    weights: Numbers


def read_series(
    y: ArrayLike, weights: ArrayLike, rows: int | None = None, x: ArrayLike = None
) -> tuple[Given, Table | None]:
    """`read_response`. With weights for each target, the first result only marks the rows that some target counts."""
    if weights is None or (w := read_numbers("weights", weights)).ndim != 2:
        return read_response(y, weights, rows, beside=x), None
    check_aligned({"the predictors": x, "y": y, "weights": weights})
    values, names = read_numbers("y", y), (column_names(y), column_names(weights))
    if w.shape != values.shape or not w.shape[1]:
        raise ValueError(
            f"weights must have shape {values.shape[:1]}, or y's shape (rows, targets), but has shape {w.shape}."
        )
    if None not in names and names[0] != names[1] and set(names[0] or ()) == set(names[1] or ()):
        w = read_numbers("weights", by_name(weights, names[0]))
    table = Table(fetched(values), fetched(w))
    blank = np.zeros(len(w), float_type(values, weights=w))
    shared = read_response(blank, (table.weights != 0).any(axis=1).astype(blank.dtype), rows)
    return shared._replace(index_digest=index_digest(x, y, weights)), table


def series_smoother(build: Callable[[Given], StateSpace], given: Given, table: Table | None) -> Smoother:
    """`build(given)`, or the same for each target of the table."""
    whole = build(given)
    if table is None:
        return whole

    def of_target(given: Given) -> Response:
        one = build(given)
        own = Own(one.weights, one.layout.w, one.layout.essential, one.layout.scales, one.valid)
        response = jax.tree.map(lambda a: fetched(a)[..., 0], one.response)
        return response.replace(summary=Each(response.summary, fetched(own)))

    def checked(target: int) -> Response:
        try:
            return of_target(read_response(table.y[:, target], table.weights[:, target]))
        except ValueError as error:
            raise ValueError(f"In target {target}: {error}") from None

    if is_concrete((table, whole)):
        response = stacked(map(checked, range(table.y.shape[1])), -1)
    else:
        response = jax.vmap(lambda y, w: of_target(Given(y, w, None)), 1, -1)(*table)
        whole = narrowed(whole)
    valid = response.summary.own.valid.any()
    return SeparateSeries(**vars(whole.replace(response=response, valid=valid, one_target=False)))
