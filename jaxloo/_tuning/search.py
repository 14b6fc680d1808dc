"""Where to descend from, so that the lowest minimum is found and not just the nearest."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxloo._contract.smoother import Smoother
from jaxloo._core.precision import eps
from jaxloo._core.tree import select
from jaxloo._scores.dispatch import map_grid
from jaxloo._scores.objective import Objective
from jaxloo._tuning.descent import Box, Descent, Point, Settings, derivatives, descend, differences, not_started
from jaxloo._tuning.scan import COLLAPSE_SLOPE, coarse_grid, minima, parabola_vertices, rational_vertices

_MOST_RESTARTS = 24
_MOST_SPREADS = 100  # a score further than this from zero, in units of its own spread, has an offset


class Search(NamedTuple):
    """A scalar criterion on a smoother, and the rules for minimising it."""

    smoother: Smoother
    objective: Objective
    box: Box
    core: Box
    settings: Settings

    def score(self, x: Array, stand_in: Smoother | None = None) -> Array:
        score = jnp.mean(self.objective(self.smoother, x, stand_in))
        return score if self.settings.offset is None else score - self.settings.offset

    def descend(self, start: Array, earlier: Descent, wanted: Array | bool = True) -> Descent:
        footprint = None if self.objective.built_in else self.smoother.costs.footprint

        def second_order(x: Array) -> tuple[Array, Array, Array]:
            # Three values share their passes over large data, which forward derivatives do not.
            if len(x) == 1 and (
                self.smoother.costs.by_differences or (self.settings.thrifty and x.dtype == np.float64)
            ):
                return differences(self.score, x, self.smoother.costs.footprint)
            return derivatives(functools.partial(self.score, stand_in=self.smoother.taylor_model(x)), x, footprint)

        return descend(self.score, second_order, start, self.box, earlier, self.settings, wanted)

    def scan(self, stand_in: Smoother, points: Array) -> Array:
        """Scores at points (..., k), with +inf where they are undefined."""
        scores = map_grid(
            functools.partial(self.score, stand_in=stand_in),
            stand_in if self.objective.built_in else self.smoother,
            points.reshape(-1, points.shape[-1]),
            self.objective.footprint,
        )
        return jnp.where(jnp.isnan(scores), jnp.inf, scores).reshape(points.shape[:-1])

    def blank(self) -> Descent:
        return not_started(self.box[0], self.settings)


def minimise(search: Search, start: Array | None) -> Descent:
    """Descend from `start`, or search the whole box if there is none."""
    if not search.objective.built_in or search.objective.keywords.get("loss") is not None:
        search = search._replace(settings=search.settings.replace(offset=_offset(search)))
    if start is not None:
        return search.descend(jnp.clip(start, *search.box), search.blank())
    return (one_penalty if search.smoother.penalty_count == 1 else many_penalties)(search)


def _offset(search: Search) -> Array:
    """What to take from a user's score, so that tolerances relative to its size are tight beside its changes."""
    low, high = search.box
    scores = search.scan(search.smoother, jnp.linspace(low, high, 5, dtype=low.dtype))
    lowest = jnp.min(scores)
    # An end may be many orders of magnitude above the rest.
    spread = jnp.sort(scores)[-2] - lowest
    return jnp.where(jnp.abs(lowest) > _MOST_SPREADS * spread, lowest - spread, 0)


def one_penalty(search: Search) -> Descent:
    """Scan the whole range, then descend from each local minimum that could be the lowest."""
    low, high = search.box
    most, survey = search.smoother.costs.scan_points, search.smoother.along_axes((low + high) / 2)
    if search.settings.thrifty:
        grid, count = coarse_grid(search.box, search.core, most)
        blank = jnp.full(most, jnp.inf, low.dtype)
        scores = lax.fori_loop(0, count, lambda i, s: s.at[i].set(search.scan(survey, grid[i, None, None])[0]), blank)
        starts, dips = rational_vertices(grid, scores, count)
    else:
        grid = jnp.linspace(low[0], high[0], most, dtype=low.dtype)
        scores = search.scan(survey, grid[:, None])
        starts, dips = parabola_vertices(grid, scores)
    # A score with steps or kinks may be lower on the grid than anywhere that its vertex leads to.
    starts = jnp.concatenate([starts, grid])
    hopes = jnp.where(minima(grid, scores), jnp.stack([scores - dips, scores]), jnp.inf).ravel()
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


def _collapsed(found: Descent, low: Array) -> Array:
    """Whether the score is on its way to zero with λ. Where it rests at zero inside the box, it has a minimum."""
    x, score, gradient = found.best
    falling = jnp.where(found.converged & (x > low + 1), 0, jnp.maximum(gradient, 0))
    return (score >= 0) & (jnp.sum(falling) > COLLAPSE_SLOPE * score)


def _beats(new: Descent, old: Descent, low: Array) -> Array:
    new_score, old_score = new.best.score, old.best.score
    lower = new_score < old_score - jnp.where(jnp.isfinite(old_score), 1e-8 * jnp.abs(old_score), 0)
    comparable = (_collapsed(new, low) == _collapsed(old, low)) | ~jnp.isfinite(old_score) | ~jnp.isfinite(new_score)
    return jnp.where(comparable, lower, _collapsed(old, low))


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
    affordable = int(min(2e8 / search.smoother.costs.step, _MOST_RESTARTS))
    levels = np.linspace(0, 1, min(8 * affordable, 24)) if affordable else np.linspace(0.4, 0.7, 3)
    diagonal = low + levels[:, None].astype(low.dtype) * (high - low)
    scores = search.scan(search.smoother, diagonal)
    chosen = jnp.argmin(jnp.where(minima(jnp.mean(diagonal, axis=1), scores), scores, jnp.inf))
    # The ends are plateaus, where a descent learns little about any one penalty.
    inner = low + 0.2 * (high - low), high - 0.2 * (high - low)
    common = jnp.clip(diagonal[chosen], *inner)

    grid = jnp.linspace(low, high, min(search.smoother.costs.scan_points, 48 if k <= 100 else 16), dtype=low.dtype).T
    spacing, axes = grid[:, 1] - grid[:, 0], jnp.arange(k)

    def basins(point: Point, anywhere: Array) -> tuple[Array, Array]:
        """For each penalty, the lowest minimum along its axis, other than the point's own, and the score there."""
        moved = jnp.where(axes[:, None, None] == axes, grid[:, :, None], point.x)
        scores = search.scan(search.smoother.along_axes(point.x), moved)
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
        improved = going & _beats(new, found, low)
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
