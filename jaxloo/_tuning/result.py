"""What `tune` returns."""

import functools
from typing import Any

import numpy as np
from jax import Array

from jaxloo._contract.predictor import Fit
from jaxloo._contract.smoother import Smoother
from jaxloo._core.precision import is_untransformed
from jaxloo._core.tree import Tree, fetched, namespace, static
from jaxloo._core.types import ArrayLike, PyTree
from jaxloo._scores.criteria import df_at
from jaxloo._scores.fitting import fit
from jaxloo._scores.ranges import Ranges
from jaxloo._tuning.descent import Descent, History
from jaxloo._tuning.implicit import at_optimum
from jaxloo._tuning.summary import summarise
from jaxloo._tuning.surface import MeanScore

Fields = dict[str, PyTree]

_NEAR_BOUND = 1.0  # in log λ; the range's margin is so wide that the fit has long stopped changing here


class Tuned(Tree):
    """The result of `tune`. It prints as a table.

    Attributes:
        log_lam, lam: the best penalties found.
        score, df: the criterion and the degrees of freedom there.
        converged: whether the descent that found them came to rest.
        steps: the steps taken, over all descents.
        at_bound: per penalty, −1 if it is effectively zero, +1 if effectively infinite, else 0.
        at_floor: per penalty, whether its −1 is instead where rounding would begin to show in the fit. In float32
            the best λ may well lie below, so the search has not converged.
        history: every step's `log_lam` and `score`, if they were asked for.
    """

    log_lam: Array
    lam: Array
    score: Array
    df: Array
    converged: Array
    steps: Array
    at_bound: Array
    at_floor: Array
    history: History | None
    smoother: Smoother
    criterion_name: str = static()

    @property
    def fit(self) -> Fit:
        """The model at `log_lam`. It is fitted when it is first asked for, and kept."""
        # Inside a transformation the fit may be traced, and must not outlive that.
        return self._fit if is_untransformed() else fit(self.smoother, self.log_lam)

    @functools.cached_property
    def _fit(self) -> Fit:
        return fit(self.smoother, self.log_lam)

    def predict(self, new: ArrayLike, **options: Any) -> Array:
        """As `.fit.predict`."""
        return self.fit.predict(new, **options)

    def __repr__(self) -> str:
        return summarise(self)


def report(surface: MeanScore, descent: Descent, ranges: Ranges, implicit: bool) -> Fields:
    """The fields of a `Tuned`. With `implicit`, they have the derivatives of the optimum."""
    xp, smoother, (low, high) = namespace(ranges), surface.smoother, ranges.box
    valid = ~xp.isnan(low).any()
    x = xp.where(valid, descent.best.x, np.nan)
    at_bound = xp.where(x >= high - _NEAR_BOUND, 1, xp.where(x <= low + _NEAR_BOUND, -1, descent.plateau))
    at_floor = (at_bound == -1) & (low <= ranges.floor)
    cut_short = at_floor.any() & (x.dtype == np.float32)
    if implicit:
        x = at_optimum(smoother, surface.objective, x, at_bound == 0)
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
