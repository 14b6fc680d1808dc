"""The search for one penalty: scan the whole range, then descend from each local minimum that could be the lowest."""

import numpy as np
from jax import Array

from jaxloo._core.control import updated, while_loop
from jaxloo._core.precision import eps
from jaxloo._core.tree import namespace
from jaxloo._tuning.descent import Descent
from jaxloo._tuning.scan import PLATEAU_ULPS, coarse_grid, minima, parabola_vertices, rational_vertices
from jaxloo._tuning.search import Search, across, keep_better


def search_one_penalty(search: Search) -> Descent:
    xp, surface = namespace(search.box), search.surface
    if (guess := search.guess()) is not None:
        return search.descend(guess, search.blank())
    if surface.expensive:
        grid, count = coarse_grid(search.box, search.ranges.core, surface.costs.scan_points)
        scores = surface.scan(grid[:, None], count)
        vertices, dips = rational_vertices(grid, scores, count)
    else:
        grid = across(search.box, np.linspace(0, 1, surface.costs.scan_points))[:, 0]
        scores = surface.scan(grid[:, None])
        vertices, dips = parabola_vertices(grid, scores)
    # A score with steps or kinks may be lower on the grid than anywhere that its vertex leads to, so both are starts.
    starts = xp.concatenate([vertices, grid])
    lower_bounds = xp.where(minima(grid, scores)[None], xp.stack([scores - dips, scores]), np.inf).ravel()
    rounding = PLATEAU_ULPS * eps(scores) * abs(scores.min())

    def promising(state: tuple[Descent, Array]) -> Array:
        descent, lower_bounds = state
        return (lower_bounds.min() < descent.best.score - rounding) & search.has_steps_left(descent)

    def try_lowest(state: tuple[Descent, Array]) -> tuple[Descent, Array]:
        descent, lower_bounds = state
        i = lower_bounds.argmin()
        new = search.descend(starts[i, None], descent)
        return keep_better(descent, new, new.best.score < descent.best.score), updated(lower_bounds, i, np.inf)

    return while_loop(promising, try_lowest, (search.blank(), lower_bounds))[0]
