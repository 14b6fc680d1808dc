"""Where to descend from, so that the lowest minimum is found and not just the nearest."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..dispatch import map_chunks
from ..precision import eps
from ..smoother import Smoother
from ..tree import select
from .descent import Box, Descent, Point, derivatives, descend, differences, not_started

Score = Callable[[Smoother, Array], Array]

_MOST_RESTARTS = 24
_COLLAPSE_SLOPE = 0.5  # a score that falls faster than √λ as λ → 0 is on its way to zero


class Search(NamedTuple):
    """A scalar criterion on a smoother, and the rules for minimising it."""

    smoother: Smoother
    score: Score
    box: Box
    optimizer: Any
    max_steps: int
    history: bool

    def descend(self, start: Array, earlier: Descent) -> Descent:
        exact = functools.partial(self.score, self.smoother)

        def second_order(x: Array) -> tuple[Array, Array, Array]:
            if self.smoother.by_differences and len(x) == 1:
                return differences(exact, x, self.smoother.footprint)
            return derivatives(functools.partial(self.score, self.smoother.quadratic(x)), x)

        return descend(exact, second_order, self.optimizer, start, self.box, earlier, self.max_steps)

    def scan(self, smoother: Smoother, points: Array) -> Array:
        """Scores at points (..., k), with +inf where they are undefined."""
        footprint = smoother.footprint + smoother.response.y.size
        scores = map_chunks(
            lambda x: self.score(smoother, x), points.reshape(-1, points.shape[-1]), footprint=footprint
        )
        return jnp.where(jnp.isnan(scores), jnp.inf, scores).reshape(points.shape[:-1])

    def blank(self) -> Descent:
        return not_started(self.box[0], self.max_steps, self.history)


def from_start(search: Search, start: Array) -> Descent:
    return search.descend(jnp.clip(start, *search.box), search.blank())


def _neighbours(scores: Array) -> tuple[Array, Array]:
    padded = jnp.pad(scores, [(0, 0)] * (scores.ndim - 1) + [(1, 1)], constant_values=jnp.inf)
    return padded[..., :-2], padded[..., 2:]


def _minima(scores: Array, spacing: Array) -> Array:
    """Which points of a scan from low to high λ are local minima, leaving out a collapse to zero."""
    before, after = _neighbours(scores)
    minima = (scores < before) & (scores <= after)
    first = jnp.argmax(jnp.isfinite(scores))
    collapsing = (scores[first] >= 0) & (after[first] > scores[first] * jnp.exp(_COLLAPSE_SLOPE * spacing))
    # Beside a collapse, a minimum must be more than rounding on a plateau.
    rise = scores + 1e3 * eps(scores) * jnp.abs(scores)
    peaks = jnp.where(jnp.isfinite(scores), scores, -jnp.inf)
    real = minima & (lax.cummax(peaks) > rise)
    return jnp.where(collapsing & jnp.any(real), real, minima)


def one_penalty(search: Search) -> Descent:
    """Scan the whole range, then descend from each local minimum that could be the lowest."""
    low, high = search.box
    grid = jnp.linspace(low, high, search.smoother.scan_points, dtype=low.dtype)
    spacing = grid[1, 0] - grid[0, 0]
    scores = search.scan(search.smoother.survey((low + high) / 2), grid)
    before, after = _neighbours(scores)
    bend = before - 2 * scores + after
    curved = jnp.isfinite(bend) & (bend > 0)
    starts = grid + jnp.where(curved, spacing * (before - after) / (2 * bend), 0)[:, None]
    hopes = jnp.where(_minima(scores, spacing), scores - jnp.where(curved, bend / 4, 0), jnp.inf)
    # A plateau's rounding makes many minima, none of them worth a second descent.
    margin = 1e3 * eps(scores) * jnp.abs(jnp.min(scores))

    def step(carry: tuple[Descent, Array]) -> tuple[Descent, Array]:
        found, hopes = carry
        i = jnp.argmin(hopes)
        new = search.descend(starts[i], found)
        return _merge(found, new, new.best.score < found.best.score), hopes.at[i].set(jnp.inf)

    def hopeful(carry: tuple[Descent, Array]) -> Array:
        found, hopes = carry
        return (jnp.min(hopes) < found.best.score - margin) & (found.steps < search.max_steps)

    return lax.while_loop(hopeful, step, (search.blank(), hopes))[0]


def _merge(old: Descent, new: Descent, better: Array) -> Descent:
    best, converged = select(better, (new.best, new.converged), (old.best, old.converged))
    return new._replace(best=best, converged=converged)


def _collapsed(point: Point) -> Array:
    return (point.score >= 0) & (jnp.sum(jnp.maximum(point.gradient, 0)) > _COLLAPSE_SLOPE * point.score)


def _beats(new: Point, old: Point) -> Array:
    lower = new.score < old.score - jnp.where(jnp.isfinite(old.score), 1e-8 * jnp.abs(old.score), 0)
    comparable = (_collapsed(new) == _collapsed(old)) | ~jnp.isfinite(old.score) | ~jnp.isfinite(new.score)
    return jnp.where(comparable, lower, _collapsed(old))


def many_penalties(search: Search) -> Descent:
    """Descend from the best common level. Then scan each penalty alone for other basins, and try those."""
    (low, high), k = search.box, len(search.box[0])
    affordable = int(min(max(3e9 / (15 * search.smoother.step_cost), 0), _MOST_RESTARTS))
    levels = jnp.linspace(0.0, 1.0, 24 if affordable else 8, dtype=low.dtype)[:, None]
    levels = levels if affordable else 0.25 + 0.5 * levels
    diagonal = low + levels * (high - low)
    scores = search.scan(search.smoother, diagonal)
    chosen = jnp.argmin(jnp.where(_minima(scores, jnp.mean(diagonal[1] - diagonal[0])), scores, jnp.inf))
    # The ends are plateaus, where a descent learns little about any one penalty.
    first = jnp.clip(diagonal[chosen], low + 0.25 * (high - low), high - 0.25 * (high - low))

    points = 32 if k <= 100 else 12
    grid = jnp.linspace(low, high, points, dtype=low.dtype).T
    on_axis = jnp.eye(k, dtype=bool)[:, None, :]

    def other_basins(best: Point) -> tuple[Array, Array]:
        """For each penalty, the lowest other minimum along its axis, and the score there."""
        scores = search.scan(search.smoother.survey(best.x), jnp.where(on_axis, grid[:, :, None], best.x))
        spacing = grid[:, 1] - grid[:, 0]
        elsewhere = jnp.abs(grid - best.x[:, None]) > spacing[:, None]
        distinct = jnp.abs(scores - best.score) > max(1e-7, 64 * eps(low)) * jnp.abs(best.score)
        scores = jnp.where(jax.vmap(_minima)(scores, spacing) & elsewhere & distinct, scores, jnp.inf)
        return grid[jnp.arange(k), jnp.argmin(scores, axis=1)], jnp.min(scores, axis=1)

    def attempt(carry: tuple[Descent, Array, Array, Array, Array]) -> Any:
        found, start, tried, spent, _ = carry
        new = search.descend(start, found)
        improved = _beats(new.best, found.best)
        found = _merge(found, new, improved)
        tried, best = tried & ~improved, found.best
        places, scores = other_basins(best)
        scores = jnp.where(tried, jnp.inf, scores)
        j = jnp.argmin(scores)
        sure = scores[j] < best.score
        # Gains on several axes mostly add up; if they did not, they are taken one at a time.
        jump = (jnp.arange(k) == j) | ((scores < best.score) & improved)
        alone = jnp.sum(jump) == 1
        hop = jnp.where(jump, places, best.x)
        start = jnp.where(
            jnp.isfinite(scores[j]) & (sure | (spent % 2 == 0)), hop, _shaken(best.x, first, search.box, spent)
        )
        tried = tried | (jump & alone & (sure | (spent % 2 == 0)))
        spent = spent + ~(sure & improved)
        go = jnp.isfinite(best.score) & ((spent <= affordable) | (sure & (spent <= affordable + 2)))
        return found, start, tried, spent, go & (found.steps < search.max_steps)

    carry = (search.blank(), first, jnp.zeros(k, bool), jnp.int32(0), jnp.array(True))
    return lax.while_loop(lambda carry: carry[4], attempt, carry)[0]


def _shaken(best: Array, centre: Array, box: Box, attempt: Array) -> Array:
    """A new start: some penalties as they are, the others scattered about the common level."""
    random, shape = np.random.default_rng(0), (_MOST_RESTARTS + 1, len(best))
    keep, noise = jnp.asarray(random.random(shape) < 0.4), jnp.asarray(4 * random.normal(size=shape), best.dtype)
    return jnp.clip(jnp.where(keep[attempt], best, centre + noise[attempt]), *box)
