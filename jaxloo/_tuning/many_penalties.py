"""The search for several penalties.

Newton's method alone would stay on a plateau, or in the nearest of many minima. So the search starts from the best
common level of all the penalties, and then repeats an attempt of three parts:

1. Scan each penalty alone, with the others at the best point so far, for the lowest other minimum on its axis.
2. Choose a start. If one of those minima is below the best score, go there: that is a sure gain. Otherwise gamble,
   by turns on the lowest minimum that is untried and on a scattered start.
3. Descend from it in all the penalties, and keep the result if it is better.

It ends when no gain is sure and its gambles are used up. A large problem gets none, and a small one two dozen.
"""

from typing import NamedTuple

import numpy as np
from jax import Array

from jaxloo._core.control import cond, while_loop
from jaxloo._core.precision import eps
from jaxloo._core.tree import namespace
from jaxloo._scores.ranges import Box
from jaxloo._tuning.descent import Descent, Point, not_started
from jaxloo._tuning.scan import COLLAPSE_SLOPE, minima, parabola_vertices
from jaxloo._tuning.search import Search, across, keep_better, off_plateaus

_GAMBLING_WORK = 2e8  # divided by a step's operations, the number of gambles
_MOST_GAMBLES = 24
_SPARE_ATTEMPTS = 2  # sure gains that may fail after the gambles are used up
_LEVELS_PER_GAMBLE, _MOST_LEVELS = 8, 24  # common levels to try
_CENTRAL_LEVELS = np.linspace(0.4, 0.7, 3)  # of the range: those that a problem too large for gambles tries
_AXIS_POINTS, _FEW_AXIS_POINTS, _MANY_AXES = 48, 16, 100  # beyond so many penalties, the scans would outweigh the rest
_ITERATIVE_AXIS_POINTS = 9  # where each point has a factorisation of its own, and steps are expensive
_LEAST_DIFFERENCE, _LEAST_ULPS = 1e-7, 64  # relative: a minimum any closer to the best score is on the same plateau
_LEAST_IMPROVEMENT = 1e-8  # relative: less is the same minimum, reached again
_KEPT_SHARE, _SCATTER = 0.4, 4.0  # a scattered start keeps so many penalties, and has this spread in the others


class _Minima(NamedTuple):
    places: Array  # (k,)
    scores: Array


class _Progress(NamedTuple):
    descent: Descent  # the best so far
    others: _Minima  # along the axes through it, unless it has just improved
    tried: Array  # (k,): axes whose other minimum led to nothing better
    gambles: Array  # attempts that were not sure to gain, or did not
    improved: Array  # by the last attempt
    going: Array


class _Start(NamedTuple):
    x: Array
    sure: Array  # whether its score is known to be below the best
    lone_axis: Array  # (k,): the axis that it moved along, if it moved along just one


def search_many_penalties(search: Search) -> Descent:
    xp, k = namespace(search.box), len(search.box[0])
    most_gambles = int(min(_GAMBLING_WORK / max(search.surface.costs.step, 1), _MOST_GAMBLES))
    common = _best_common_level(search, most_gambles)

    def attempt(progress: _Progress) -> _Progress:
        old, gambles = progress.descent, progress.gambles
        others = cond(
            progress.improved, lambda: _other_minima(search, old.best, old.steps == 0), lambda: progress.others
        )
        start = _choose_start(search, progress._replace(others=others), common)
        wanted = (old.steps == 0) | (gambles < most_gambles) | (start.sure & (gambles < most_gambles + _SPARE_ATTEMPTS))
        new = search.descend(start.x, old, wanted)
        improved = wanted & _beats(new, old, search.box[0])
        descent = keep_better(old, new, improved)
        return _Progress(
            descent=descent,
            others=others,
            tried=(progress.tried | start.lone_axis) & ~improved,
            gambles=xp.where(start.sure & improved, gambles, gambles + 1),
            improved=improved,
            going=wanted & xp.isfinite(descent.best.score) & search.has_steps_left(descent),
        )

    blank, yes = not_started(common, search.settings), xp.asarray(True)
    progress = _Progress(blank, _Minima(common, common), xp.zeros(k, bool), xp.asarray(0, np.int32), yes, yes)
    return while_loop(lambda progress: progress.going, attempt, progress).descent


def _best_common_level(search: Search, most_gambles: int) -> Array:
    """The best point on the box's diagonal."""
    if (guess := search.guess()) is not None:
        return guess
    count = min(_LEVELS_PER_GAMBLE * most_gambles, _MOST_LEVELS)
    points = across(search.box, np.linspace(0, 1, count) if count else _CENTRAL_LEVELS)
    scores = search.surface.scan(points)
    chosen = namespace(scores).where(minima(points.mean(axis=1), scores), scores, np.inf).argmin()
    return off_plateaus(points[chosen], search.box)


def _other_minima(search: Search, best: Point, own_too: Array) -> _Minima:
    """For each penalty, the lowest minimum along its axis but for the point's own, and the score there or +inf."""
    xp, k = namespace(best), len(best.x)
    count = min(search.surface.costs.scan_points, _AXIS_POINTS if k <= _MANY_AXES else _FEW_AXIS_POINTS)
    count = _ITERATIVE_AXIS_POINTS if search.surface.expensive and search.surface.costs.iterative else count
    grids = across(search.box, np.linspace(0, 1, count)).T
    scores = search.surface.scan_axes(best.x, grids)
    elsewhere = abs(grids - best.x[:, None]) > grids[:, 1:2] - grids[:, :1]
    distinct = abs(scores - best.score) > max(_LEAST_DIFFERENCE, _LEAST_ULPS * eps(scores)) * abs(best.score)
    vertices, _ = parabola_vertices(grids, scores)
    scores = xp.where(minima(grids, scores) & (own_too | (elsewhere & distinct)), scores, np.inf)
    return _Minima(vertices[xp.arange(k), scores.argmin(axis=1)], scores.min(axis=1))


def _choose_start(search: Search, progress: _Progress, common: Array) -> _Start:
    xp, best, first = namespace(common), progress.descent.best, progress.descent.steps == 0
    places, scores = progress.others
    scores = xp.where(progress.tried, np.inf, scores)
    sure = scores.min() < best.score
    # Gains on several axes mostly add up. If they did not last time, they are taken one at a time.
    moved = (xp.arange(len(scores)) == scores.argmin()) | ((scores < best.score) & progress.improved)
    along_axes = sure | (xp.isfinite(scores.min()) & (progress.gambles % 2 == 0))
    x = xp.where(along_axes, xp.where(moved, places, best.x), _scattered(best.x, common, search.box, progress.gambles))
    # Before the first descent, every penalty goes to the lowest point of its own axis.
    x = xp.where(first, xp.where(xp.isfinite(scores), off_plateaus(x, search.box), common), x)
    return _Start(x, sure, moved & along_axes & (moved.sum() == 1))


def _scattered(best: Array, common: Array, box: Box, gamble: Array) -> Array:
    """Some penalties as they are, and the others scattered about the common level. The draws are fixed."""
    xp, random, shape = namespace(best), np.random.default_rng(0), (_MOST_GAMBLES + 1, len(best))
    draws = random.random(shape) < _KEPT_SHARE, (_SCATTER * random.normal(size=shape)).astype(best.dtype)
    kept, noise = (xp.asarray(draw)[xp.minimum(gamble, _MOST_GAMBLES)] for draw in draws)
    return xp.clip(xp.where(kept, best, common + noise), *box)


def _beats(new: Descent, old: Descent, low: Array) -> Array:
    """The lower score wins, except that a real minimum beats a collapse to zero."""
    xp, new_score, old_score = namespace(low), new.best.score, old.best.score
    lower = new_score < old_score - xp.where(xp.isfinite(old_score), _LEAST_IMPROVEMENT * abs(old_score), 0)
    comparable = (_collapsed(new, low) == _collapsed(old, low)) | ~xp.isfinite(old_score) | ~xp.isfinite(new_score)
    return xp.where(comparable, lower, _collapsed(old, low))


def _collapsed(descent: Descent, low: Array) -> Array:
    """Whether the score is on its way to zero with λ. Where it rests at zero inside the box, it has a minimum."""
    xp, (x, score, gradient) = namespace(low), descent.best
    falling = xp.where(descent.converged & (x > low + 1), 0, xp.maximum(gradient, 0))
    return (score >= 0) & (falling.sum() > COLLAPSE_SLOPE * score)
