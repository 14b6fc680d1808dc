"""What the searches for one penalty and for several have in common."""

from typing import NamedTuple

import numpy as np
from jax import Array

from jaxloo._contract.costs import Costs
from jaxloo._contract.model import Model
from jaxloo._core.tree import fetched, is_numpy, namespace, select
from jaxloo._scores.objective import Objective
from jaxloo._scores.ranges import Box, Ranges
from jaxloo._tuning.continuation import Continued, Memory
from jaxloo._tuning.descent import Descent, Settings, descend, not_started
from jaxloo._tuning.surface import MeanScore, mean_score

_MOST_SPREADS = 100  # a score further than this from zero, in units of its own spread, has an offset
_LEAST_GAIN = 1e-3  # in log likelihood; the next round would gain about a thousandth of this
_MOST_HALVINGS = 6  # of a round's move, if the working score has led too far
_PLATEAU_SHARE = 0.2  # of the range at each end, where a descent learns little about any one penalty


class Search(NamedTuple):
    """A score, where to look, and the rules for descending."""

    surface: MeanScore
    ranges: Ranges
    settings: Settings

    @property
    def box(self) -> Box:
        return self.ranges.box

    def descend(self, start: Array, earlier: Descent, wanted: Array | bool = True) -> Descent:
        working = self.surface.working(start) if is_numpy(wanted) and wanted else None
        if working is None:
            return descend(self.surface, start, self.box, self.settings, earlier, wanted)
        # Each round descends on the working score, and makes that again where the descent ends.
        while True:
            descent = descend(working, start, self.box, self.settings, earlier)
            before = working.scan(start[None])[0]
            if not (before - descent.best.score > _LEAST_GAIN and descent.converged):
                return descent
            for x in (start + (descent.best.x - start) / 2**halvings for halvings in range(_MOST_HALVINGS)):
                if (working := self.surface.working(x)) and working.scan(x[None])[0] < before:
                    break
            else:
                return descent._replace(best=descent.best._replace(x=start, score=before))
            start, earlier = x, descent

    def guess(self) -> Array | None:
        """The model's own start, if scores are too expensive to scan."""
        guess = self.surface.smoother.log_lam_guess() if self.surface.expensive else None
        return None if guess is None else namespace(self.box).clip(fetched(guess), *self.box)

    def blank(self) -> Descent:
        return not_started(self.box[0], self.settings)

    def has_steps_left(self, descent: Descent) -> Array:
        return descent.steps < self.settings.max_steps

    def without_offset(self) -> "Search":
        """Shift a score that is far from zero, so that tolerances relative to its size are tight beside its changes."""
        xp = namespace(self.box)
        scores = self.surface.scan(across(self.box, np.linspace(0, 1, 5)))
        lowest = scores.min()
        spread = xp.sort(scores)[-2] - lowest  # an end may be many orders of magnitude above the rest
        offset = xp.where(abs(lowest) > _MOST_SPREADS * spread, lowest - spread, 0)
        return self._replace(surface=self.surface.replace(offset=offset))


def across(box: Box, shares: np.ndarray) -> Array:
    """Points (m, k) at these shares of the way from the box's low corner to its high one."""
    shares = shares[:, None].astype(box[0].dtype)
    return (1 - shares) * box[0][None] + shares * box[1][None]


def off_plateaus(x: Array, box: Box) -> Array:
    return namespace(x).clip(x, *across(box, np.array([_PLATEAU_SHARE, 1 - _PLATEAU_SHARE])))


def keep_better(old: Descent, new: Descent, improved: Array) -> Descent:
    """`new` if it `improved`, else `old`; with the steps and the history of both."""
    return select(improved, new, old)._replace(steps=new.steps, history=new.history)


def search_for(
    smoother: Model, objective: Objective, ranges: Ranges, settings: Settings, costs: Costs | None = None
) -> Search:
    """`costs` are as for `mean_score`."""
    surface = mean_score(smoother, objective if smoother.family is None else objective.guarded(), costs)
    if surface.costs.iterative and is_numpy(ranges):
        surface = Continued(**vars(surface), memory=Memory(smoother))
    return Search(surface, ranges, settings)
