"""Where to descend from, so that the lowest minimum is found and not just the nearest."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..dispatch import map_grid
from ..objective import Objective
from ..precision import eps
from ..smoother import Smoother
from ..tree import select
from .descent import Box, Descent, Point, Settings, derivatives, descend, differences, not_started
from .scan import COLLAPSE_SLOPE, coarse_grid, minima, parabola_vertices, rational_vertices

_MOST_RESTARTS = 24


class Search(NamedTuple):
    """A scalar criterion on a smoother, and the rules for minimising it."""

    smoother: Smoother
    objective: Objective
    box: Box
    core: Box
    settings: Settings

    def score(self, smoother: Smoother, x: Array) -> Array:
        return jnp.mean(self.objective(smoother, x))

    def descend(self, start: Array, earlier: Descent, wanted: Array | bool = True) -> Descent:
        exact = functools.partial(self.score, self.smoother)

        def second_order(x: Array) -> tuple[Array, Array, Array]:
            # Three values share their passes over large data, which forward derivatives do not.
            if len(x) == 1 and (self.smoother.by_differences or (self.settings.thrifty and x.dtype == np.float64)):
                return differences(exact, x, self.smoother.footprint)
            return derivatives(functools.partial(self.score, self.smoother.quadratic(x)), x)

        return descend(exact, second_order, start, self.box, earlier, self.settings, wanted)

    def scan(self, smoother: Smoother, points: Array) -> Array:
        """Scores at points (..., k), with +inf where they are undefined."""
        scores = map_grid(
            functools.partial(self.score, smoother),
            smoother,
            points.reshape(-1, points.shape[-1]),
            self.objective.footprint,
        )
        return jnp.where(jnp.isnan(scores), jnp.inf, scores).reshape(points.shape[:-1])

    def blank(self) -> Descent:
        return not_started(self.box[0], self.settings)


def from_start(search: Search, start: Array) -> Descent:
    return search.descend(jnp.clip(start, *search.box), search.blank())


def one_penalty(search: Search) -> Descent:
    """Scan the whole range, then descend from each local minimum that could be the lowest."""
    low, high = search.box
    most, survey = search.smoother.scan_points, search.smoother.survey((low + high) / 2)
    if search.settings.thrifty:
        grid, count = coarse_grid(search.box, search.core, most)
        blank = jnp.full(most, jnp.inf, low.dtype)
        scores = lax.fori_loop(0, count, lambda i, s: s.at[i].set(search.scan(survey, grid[i, None, None])[0]), blank)
        starts, dips = rational_vertices(grid, scores, count)
    else:
        grid = jnp.linspace(low[0], high[0], most, dtype=low.dtype)
        scores = search.scan(survey, grid[:, None])
        starts, dips = parabola_vertices(grid, scores)
    hopes = jnp.where(minima(grid, scores), scores - dips, jnp.inf)
    # A plateau's rounding makes many minima, none of them worth a second descent.
    margin = 1e3 * eps(scores) * jnp.abs(jnp.min(scores))

    def step(carry: tuple[Descent, Array]) -> tuple[Descent, Array]:
        found, hopes = carry
        i = jnp.argmin(hopes)
        new = search.descend(starts[i, None], found)
        return _merge(found, new, new.best.score < found.best.score), hopes.at[i].set(jnp.inf)

    def hopeful(carry: tuple[Descent, Array]) -> Array:
        found, hopes = carry
        return (jnp.min(hopes) < found.best.score - margin) & (found.steps < search.settings.max_steps)

    return lax.while_loop(hopeful, step, (search.blank(), hopes))[0]


def _merge(old: Descent, new: Descent, better: Array) -> Descent:
    return select(better, new, old)._replace(steps=new.steps, history=new.history)


def _collapsed(point: Point) -> Array:
    return (point.score >= 0) & (jnp.sum(jnp.maximum(point.gradient, 0)) > COLLAPSE_SLOPE * point.score)


def _beats(new: Point, old: Point) -> Array:
    lower = new.score < old.score - jnp.where(jnp.isfinite(old.score), 1e-8 * jnp.abs(old.score), 0)
    comparable = (_collapsed(new) == _collapsed(old)) | ~jnp.isfinite(old.score) | ~jnp.isfinite(new.score)
    return jnp.where(comparable, lower, _collapsed(old))


class _Progress(NamedTuple):
    found: Descent
    tried: Array  # (k,): axes whose other basin led to nothing better
    spent: Array  # attempts that were not sure to gain
    improved: Array  # by the last attempt
    going: Array


def many_penalties(search: Search) -> Descent:
    """Start from the best common level. Then alternate: scan each penalty alone, and descend from what that finds.

    Where the scans promise nothing, a small problem goes on to try higher basins and scattered starts.
    """
    (low, high), k = search.box, len(search.box[0])
    affordable = int(min(2e8 / search.smoother.step_cost, _MOST_RESTARTS))
    levels = np.linspace(0, 1, min(8 * affordable, 24)) if affordable else np.linspace(0.4, 0.7, 3)
    diagonal = low + levels[:, None].astype(low.dtype) * (high - low)
    scores = search.scan(search.smoother, diagonal)
    chosen = jnp.argmin(jnp.where(minima(jnp.mean(diagonal, axis=1), scores), scores, jnp.inf))
    # The ends are plateaus, where a descent learns little about any one penalty.
    inner = low + 0.2 * (high - low), high - 0.2 * (high - low)
    common = jnp.clip(diagonal[chosen], *inner)

    grid = jnp.linspace(low, high, min(search.smoother.scan_points, 48 if k <= 100 else 16), dtype=low.dtype).T
    spacing, axes = grid[:, 1] - grid[:, 0], jnp.arange(k)

    def basins(point: Point, anywhere: Array) -> tuple[Array, Array]:
        """For each penalty, the lowest minimum along its axis, other than the point's own, and the score there."""
        moved = jnp.where(axes[:, None, None] == axes, grid[:, :, None], point.x)
        scores = search.scan(search.smoother.survey(point.x), moved)
        elsewhere = jnp.abs(grid - point.x[:, None]) > spacing[:, None]
        distinct = jnp.abs(scores - point.score) > max(1e-7, 64 * eps(low)) * jnp.abs(point.score)
        places, _ = parabola_vertices(grid, scores)
        scores = jnp.where(jax.vmap(minima)(grid, scores) & (anywhere | (elsewhere & distinct)), scores, jnp.inf)
        return places[axes, jnp.argmin(scores, axis=1)], jnp.min(scores, axis=1)

    def attempt(progress: _Progress) -> _Progress:
        found, tried, spent, improved, _ = progress
        best, first = found.best, found.steps == 0
        places, scores = basins(best, first)
        scores = jnp.where(tried, jnp.inf, scores)
        j = jnp.argmin(scores)
        sure = scores[j] < best.score
        # Gains on several axes mostly add up. If they did not, they are taken one at a time.
        jump = (axes == j) | ((scores < best.score) & improved)
        hopping = sure | (jnp.isfinite(scores[j]) & (spent % 2 == 0))
        start = jnp.where(hopping, jnp.where(jump, places, best.x), _shaken(best.x, common, search.box, spent))
        start = jnp.where(first, jnp.where(jnp.isfinite(scores), jnp.clip(start, *inner), common), start)

        going = first | (spent < affordable) | (sure & (spent < affordable + 2))
        new = search.descend(start, found, going)
        improved = going & _beats(new.best, best)
        found = _merge(found, new, improved)
        tried = (tried | (jump & hopping & (jnp.sum(jump) == 1))) & ~improved
        going &= jnp.isfinite(found.best.score) & (found.steps < search.settings.max_steps)
        return _Progress(found, tried, spent + ~(sure & improved), improved, going)

    blank = search.blank()
    blank = blank._replace(best=blank.best._replace(x=common))
    begun = _Progress(blank, jnp.zeros(k, bool), jnp.int32(0), jnp.array(True), jnp.array(True))
    return lax.while_loop(lambda progress: progress.going, attempt, begun).found


def _shaken(best: Array, centre: Array, box: Box, attempt: Array) -> Array:
    """A new start: some penalties as they are, the others scattered about the common level."""
    random, shape = np.random.default_rng(0), (_MOST_RESTARTS + 1, len(best))
    keep, noise = jnp.asarray(random.random(shape) < 0.4), jnp.asarray(4 * random.normal(size=shape), best.dtype)
    return jnp.clip(jnp.where(keep[attempt], best, centre + noise[attempt]), *box)
