"""What `tune` returns."""

from typing import Any

import numpy as np
from jax import Array

from jaxloo._contract.model import Model, Solution
from jaxloo._core.tree import fetched, is_numpy, namespace, static
from jaxloo._core.types import ArrayLike, PyTree
from jaxloo._scores.built_in import AtLambda
from jaxloo._scores.criteria import df_at
from jaxloo._scores.fit import Fit, Interval, kept
from jaxloo._scores.fitting import fit
from jaxloo._scores.objective import BuiltIn, Objective
from jaxloo._scores.ranges import Ranges
from jaxloo._scores.summary import Summary
from jaxloo._tuning.descent import Descent, History
from jaxloo._tuning.implicit import at_optimum
from jaxloo._tuning.summary import summarise
from jaxloo._tuning.surface import MeanScore, mean_score

Fields = dict[str, PyTree]

_NEAR_BOUND = 1.0  # in log λ; the range's margin is so wide that the fit has long stopped changing here


def _distrust(model: Model, solution: Solution, _: None) -> Array:
    return solution.distrust()  # type: ignore[return-value]


_DISTRUST = BuiltIn(options=None, of_solution=_distrust, direct=False, is_likelihood=False)


class Tuned(AtLambda):
    """The result of `tune`. It prints as a table.

    Attributes:
        log_lam, lam: the best penalties found.
        score, df: the criterion and the degrees of freedom there.
        converged: whether the descent that found them came to rest.
        steps: the steps taken, over all descents.
        at_bound: per penalty, −1 if it is effectively zero, +1 if effectively infinite, else 0.
        at_floor: per penalty, whether its −1 is instead where rounding would begin to show in the fit. In float32
            the best λ may well lie below, so the search has not converged. Under a family it is also where the classes
            separate, beyond which one Newton step says little of a refit.
        history: every step's `log_lam` and `score`, if they were asked for.
        search: "shared" if the targets' searches shared their decompositions, "separate" if each target had its own,
            and "single" if there was one search.
    """

    lam: Array
    score: Array
    df: Array
    converged: Array
    steps: Array
    at_bound: Array
    at_floor: Array
    history: History | None
    criterion_name: str = static()
    search: str = static(default="single")

    @kept
    def fit(self) -> Fit:
        """The model at `log_lam`. It is fitted when it is first asked for, and kept."""
        return fit(self.smoother, self.log_lam)

    def predict(self, new: ArrayLike, *args: Any, **options: Any) -> Array:
        """As `.fit.predict`."""
        return self.fit.predict(new, *args, **options)

    def standard_error(self, new: ArrayLike, **options: Any) -> Array:
        """As `.fit.standard_error`."""
        return self.fit.standard_error(new, **options)

    def interval(self, new: ArrayLike, *args: Any, **options: Any) -> Interval:
        """As `.fit.interval`."""
        return self.fit.interval(new, *args, **options)

    def summary(self, target: int | None = None) -> Summary:
        """As `.fit.summary`."""
        return self.fit.summary(target)

    @property
    def scale(self) -> Array:
        """As `.fit.scale`."""
        return self.fit.scale

    @property
    def covariance(self) -> Array:
        """As `.fit.covariance`."""
        return self.fit.covariance

    def __repr__(self) -> str:
        return summarise(self)


def bounds_reached(x: Array, ranges: Ranges, plateau: Array | int) -> tuple[Array, Array]:
    """`at_bound` and `at_floor`. Away from the ends of the range, the first is `plateau`."""
    xp, (low, high) = namespace(ranges), ranges.box
    at_bound = xp.where(x >= high - _NEAR_BOUND, 1, xp.where(x <= low + _NEAR_BOUND, -1, plateau))
    return at_bound, (at_bound == -1) & (low <= ranges.floor)


def report(surface: MeanScore, objective: Objective, descent: Descent, ranges: Ranges, implicit: bool) -> Fields:
    """The fields of a `Tuned`. With `implicit`, they have the derivatives of the optimum.

    `objective` is the user's, which the surface may have guarded.
    """
    xp, smoother = namespace(ranges), surface.smoother
    valid = ~xp.isnan(ranges.box[0]).any()
    x = xp.where(valid, descent.best.x, np.nan)
    at_bound, at_floor = bounds_reached(x, ranges, descent.plateau)
    cut_short = at_floor.any() & (x.dtype == np.float32)
    separated = False
    if objective is not surface.objective:
        separated = (mean_score(surface.near(x).smoother, _DISTRUST).exact(x[None])[0] > 0).any()  # type: ignore[assignment]
        at_floor |= separated & (at_bound < 1)
        at_bound = xp.where(at_floor, -1, at_bound)
    if implicit:
        x = at_optimum(smoother, objective, x, at_bound == 0)
    if implicit or not is_numpy(separated) or separated:
        surface = mean_score(surface.near(x).smoother, objective)
    scores, dfs = surface.exact(x[None])
    shaped = smoother.user_shape
    return {
        "log_lam": shaped(x),
        "lam": shaped(xp.exp(x)),
        "score": scores[0],
        "df": fetched(df_at(smoother, x)) if dfs is None else dfs[0],
        "converged": descent.converged & valid & ~cut_short,
        "steps": descent.steps,
        "at_bound": shaped(at_bound),
        "at_floor": shaped(at_floor),
        "history": descent.history and descent.history._replace(log_lam=shaped(descent.history.log_lam)),
    }


def without_parameters(fields: Fields, smoother: Model) -> Fields:
    """From a search over `smoother.with_free_parameters()`."""
    fields, k = fetched(fields), smoother.penalty_count

    def own(array: Array) -> Array:
        return smoother.user_shape(array[..., :k])

    history = fields["history"] and fields["history"]._replace(log_lam=own(fields["history"].log_lam))
    return {
        **fields,
        **{name: own(fields[name]) for name in ("log_lam", "lam", "at_bound", "at_floor")},
        "history": history,
    }
