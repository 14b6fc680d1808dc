"""The search for many targets, which share each decomposition.

Each ratio between the penalties is a ray, along which every target finds its own level. The ratios lie on a lattice
that is made finer in stages. A target votes for the untried neighbours of its best ratio, and the one with the most
votes is decomposed next. A stage ends when the votes that are left promise little, at the rate of recent gains.
"""

import collections
import functools

import numpy as np

from jaxloo._contract.model import Model
from jaxloo._core.precision import full_precision, immediately
from jaxloo._core.progress import count_step
from jaxloo._scores.objective import Objective
from jaxloo._scores.profiles import Profile, profile_of
from jaxloo._scores.ranges import Ranges, ranges_of
from jaxloo._tuning.descent import Settings
from jaxloo._tuning.levels import best_levels
from jaxloo._tuning.result import Fields, bounds_reached

_Ratio = tuple[float, ...]  # log λ relative to each penalty's own scale, less the least of those

_STRIDES = (4.0, 2.0, 1.0, 0.5)  # in log λ, of each stage's lattice
# Shares of the mean score:
_LEFT_IN_STAGE = 7e-3  # what the remaining votes may promise when a stage ends; they overlap, and gain half or less
_LAST_STAGE = 6e-3  # a stage that gains less is the last, since halving the stride leaves a quarter as much to gain
_LEAST_GAIN = 5e-5  # of a target's own score; for less it stays where it is, so that targets stay gathered
_AFTER_FAILURE = 0.2  # what is left of a target's vote for a move that has failed it
_BEYOND_CORE = 1.0  # in log λ; a target this far outside a penalty's core does not vote to go further
# The rate of gains is believed once this share of the remaining votes has been spent, or so many targets' votes.
_LEAST_SAMPLE, _ENOUGH_VOTERS = 0.25, 200
# The least number of ratios to judge that rate by. Small problems have rough scores, and can afford more.
_PATIENT_WORK, _LEAST_PATIENCE, _MOST_PATIENCE = 2e9, 4, 48
_AUDIENCE = 4  # a ratio is tried on the nearest one in so many targets, or on as many as its decomposition is worth
_LEAST_AUDIENCE = 256  # fewer targets cost no less
_DIVISIONS_WITH_RATIOS, _DIVISIONS_WITH_FOLDS = 4, 8  # as for `best_levels`
_CROWD = (0.01, 0.99)  # quantiles of the targets' df, between which a later ratio's scan starts
_DF_POINTS = 64  # levels between which those are interpolated


class _Search:
    """Every target's best point so far."""

    def __init__(self, profile: Profile, ranges: Ranges, settings: Settings) -> None:
        self.profile, self.ranges, self.settings, smoother = profile, ranges, settings, profile.smoother
        count, k = smoother.response.y.shape[1], smoother.penalty_count
        self.origin = np.round(4 * (profile.log_scales - profile.log_scales[0])) / 4  # a short binary fraction
        self.tried: dict[_Ratio, int] = {}
        self.home, self.steps = np.zeros(count, int), np.zeros(count, np.int32)  # `home` is a position in `tried`
        self.log_lam, self.score, self.df = np.zeros((count, k)), np.full(count, np.inf), np.zeros(count)
        self.blocked = np.ones(count, bool)
        n, r = profile.shape
        self.patience = int(np.clip(_PATIENT_WORK / (n * r * (r + count)), _LEAST_PATIENCE, _MOST_PATIENCE))
        self.tolerance = _LEFT_IN_STAGE * _LEAST_PATIENCE / self.patience

    def visit(self, ratio: _Ratio, targets: np.ndarray, careful: bool = False) -> None:
        direction, is_first = self.origin + ratio, not self.tried
        home = self.tried.setdefault(ratio, len(self.tried))
        ray, free_df = self.profile.ray(direction, careful), self.profile.free_df
        low, high = (float(np.max(end - direction)) for end in self.ranges.box)
        if len(ratio) == 1:
            core = (float(self.ranges.core[0][0]), float(self.ranges.core[1][0]))
            divisions = _DIVISIONS_WITH_FOLDS if self.profile.factorises else None
        else:
            divisions, levels = _DIVISIONS_WITH_RATIOS, np.linspace(max(low, ray.least), high, _DF_POINTS)
            dfs = self.profile.df(ray, levels)
            known = (free_df + 1 / 2, dfs[0] - 1 / 2) if is_first else self.df[targets]
            crowd = np.maximum(np.quantile(known, _CROWD), free_df + 1 / 2)
            core = tuple(np.interp(-crowd[::-1], -dfs, levels))
        old = self.score[targets]
        to_beat = np.where(np.isposinf(old), np.inf, old - _LEAST_GAIN * self.units(old))
        found = best_levels(
            self.profile.along(ray, targets),
            len(targets),
            (max(low, ray.least), high),
            core,
            None if is_first else to_beat,
            divisions,
            lambda: count_step(self.settings.bar, self.score.mean()),
        )
        better, cut_short = found.score < to_beat, found.at_lowest & (ray.least > low)
        again = better & cut_short & (not careful)
        chosen = better & ~again
        winners = targets[chosen]
        self.steps[targets] += found.steps
        self.home[winners], self.score[winners] = home, found.score[chosen]
        self.log_lam[winners] = direction + found.level[chosen, None]
        self.blocked[winners] = (found.blocked | cut_short)[chosen]
        self.df[winners] = self.profile.df(ray, found.level[chosen])
        if again.any():
            self.visit(ratio, targets[again], careful=True)

    def units(self, scores: np.ndarray) -> np.ndarray:
        """What gains are measured against."""
        return abs(scores) if self.profile.unit is None else np.full(len(scores), self.profile.unit)

    def worth(self) -> np.ndarray:
        """What a unit of each target's score counts for: half by its own size, and half by the mean's."""
        units = np.where(np.isfinite(self.score), self.units(self.score), 0)
        return np.where(units > 0, 1 / (len(units) * units) + 1 / units.sum(), 0) / 2

    def stage(self, stride: float) -> float:
        """Visit the neighbours at this stride, and return the share of the mean score that was gained."""
        k, worth, total = len(self.origin), self.worth(), 0.0
        hope = np.repeat(np.where(worth > 0, worth * self.units(self.score), 0)[:, None], 2 * k, axis=1)
        moves = stride * np.concatenate([np.eye(k), -np.eye(k)])
        neighbours = functools.cache(lambda ratio: [tuple(near - near.min()) for near in ratio + moves])
        record: list[tuple[float, float]] = []  # what each ratio gained for its voters, and their votes
        while not self.is_cut_short:
            ratios, votes = list(self.tried), collections.defaultdict[_Ratio, float](float)
            crowds = np.stack([np.bincount(self.home, each) for each in (hope * self.matters()).T], axis=1)
            for home, move in np.argwhere(crowds).tolist():
                if (ratio := neighbours(ratios[home])[move]) not in self.tried:
                    votes[ratio] += crowds[home, move]
            if not votes or self.promise(record, sum(votes.values())) < self.tolerance:
                break
            ratio, before = max(votes, key=votes.__getitem__), self.score.copy()
            voted = np.array([[near == ratio for near in neighbours(other)] for other in ratios])[self.home]
            self.visit(ratio, self.audience(ratio, voters := np.asarray(voted.any(axis=1))))
            gains = np.where(worth > 0, worth * (before - self.score), 0)
            # A move that failed, or the reverse of one that gained, will likely fail from another ratio too.
            hope[np.where(gains[:, None] > 0, np.roll(voted, k, axis=1), voted)] *= _AFTER_FAILURE
            record.append((gains[voters].sum(), votes[ratio]))
            total += gains.sum()
        return total

    def matters(self) -> np.ndarray:
        """For each target, whether raising each λ could change its fit, and then whether lowering it could."""
        low, high = self.ranges.core
        return np.hstack([self.log_lam < high + _BEYOND_CORE, self.log_lam > low - _BEYOND_CORE])

    def promise(self, record: list[tuple[float, float]], votes: float) -> float:
        """What these votes would gain at the rate of the record's later half, once that is long enough to tell."""
        recent = max(len(record) // 2, self.patience)
        enough = min(_LEAST_SAMPLE * votes, _ENOUGH_VOTERS / len(self.score))
        if len(record) < recent or sum(spent for _, spent in record) < enough:
            return np.inf
        gained, spent = np.sum(record[-recent:], axis=0)
        return votes * gained / spent

    def audience(self, ratio: _Ratio, voters: np.ndarray) -> np.ndarray:
        """The voters, and then the targets whose penalties have the most similar shares."""
        shares = np.exp(-np.array([*self.tried, ratio]))
        roots = np.sqrt(shares / shares.sum(axis=1, keepdims=True))
        likeness = np.where(voters, np.inf, (roots @ roots[-1])[self.home])
        count = max(voters.sum(), len(voters) // _AUDIENCE, self.profile.shape[1], _LEAST_AUDIENCE)
        return np.sort(np.argsort(-likeness, kind="stable")[:count])

    @property
    def is_cut_short(self) -> bool:
        return len(self.origin) > 1 and len(self.tried) >= self.settings.max_steps


@np.errstate(all="ignore")
@full_precision
def search_together(smoother: Model, objective: Objective, settings: Settings) -> tuple[Fields, np.ndarray] | None:
    """The fields of a `Tuned`, and the targets that still need a search of their own. None if nothing is shared."""
    with immediately():
        if (profile := profile_of(smoother, objective)) is None:
            return None
        ranges, k = ranges_of(smoother), smoother.penalty_count
        if not np.isfinite(ranges.box).all():  # type: ignore[arg-type]
            return None
        search = _Search(profile, ranges, settings)
        search.visit((0.0,) * k, np.arange(len(search.score)))
        for stride in _STRIDES if k > 1 else ():
            if search.stage(stride) < _LAST_STAGE and stride < _STRIDES[0]:
                break
    x, score, df = (array.astype(smoother.dtype) for array in (search.log_lam, search.score, search.df))
    at_bound, at_floor = bounds_reached(x, ranges, 0)  # type: ignore[arg-type]
    by_penalty: Fields = {"log_lam": x, "lam": np.exp(x), "at_bound": at_bound.astype(np.int32), "at_floor": at_floor}
    fields = {
        **{name: smoother.user_shape(array) for name, array in by_penalty.items()},
        "score": score,
        "df": df,
        "converged": ~(at_floor.any(axis=1) & (x.dtype == np.float32)) & (not search.is_cut_short),
        "steps": search.steps,
        "history": None,
    }
    return fields, np.flatnonzero(search.blocked)
