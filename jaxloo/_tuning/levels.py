"""Each target's best level along a ray. Targets are scored only at points of one lattice, so they share each level."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxloo._scores.profiles import Scores
from jaxloo._tuning.scan import minima, rational_minimum

# In log λ. Every level is a short binary fraction, so that ratios survive being added to it, in float32 too.
SCAN_SPACING = 1.5
_FINEST = 32  # points of the lattice in a step of the scan, where the minimum is interpolated
_STENCIL = np.arange(-2, 3)
_TO_POWERS = np.linalg.inv(np.vander(_STENCIL, increasing=True))
_NEWTON_STEPS = 4  # on that quartic, from within one point of its minimum
_MOST_MOVES = 12  # of a target after the scan; each at least halves the bracket, or follows a parabola
_RIVAL_DIPS = 2  # how many times its parabola's dip a second minimum may turn out to have


class Levels(NamedTuple):
    level: np.ndarray
    score: np.ndarray  # +inf if there is none
    blocked: np.ndarray  # whether the score could not be resolved just beside it
    at_lowest: np.ndarray
    steps: np.ndarray


class _Bracket(NamedTuple):
    """For each target, three rising points of the lattice with the lowest score in the middle."""

    points: np.ndarray  # (targets, 3)
    scores: np.ndarray

    def vertex(self) -> tuple[np.ndarray, np.ndarray]:
        """The parabola's lowest point, or the middle if there is none, and how far it dips below the middle."""
        (a, c), (fa, fc) = ((values[:, ::2] - values[:, 1:2]).T for values in self)
        bend = (fc / c - fa / a) / (c - a)
        shift = np.nan_to_num((c - fc / c / bend) / 2, posinf=0, neginf=0)
        return self.points[:, 1] + shift, np.nan_to_num(bend * shift**2)


def best_levels(
    scores: Scores,
    count: int,
    ends: tuple[float, float],
    core: tuple[float, float],
    to_beat: np.ndarray | None,
    divisions: int | None,
    advance: Callable[[], None],
) -> Levels:
    """Scan the core, go beyond it for the targets whose scores lead there, and close in on the lowest minima.

    Args:
        scores, count: the profile, and how many targets it has.
        ends, core: the range of levels, and the part of it that every target scans.
        to_beat: scores that the targets have already. Those with no hope of better are not refined.
        divisions: the lattice's points in a step of the scan. None interpolates between them.
        advance: is called after each level.
    """
    fine, steps = divisions or _FINEST, np.zeros(count, np.int32)
    spacing = SCAN_SPACING / fine
    lowest = int(np.ceil(ends[0] / spacing))
    highest = max(int(np.ceil(ends[1] / spacing)), lowest + 1)

    def scored(points: np.ndarray, targets: np.ndarray) -> np.ndarray:
        result, order = np.empty(len(points)), np.argsort(points, kind="stable")
        for group in np.split(order, np.flatnonzero(np.diff(points[order])) + 1) if len(points) else ():
            result[group] = scores(points[group[0]] * spacing, targets[group])
            advance()
        np.add.at(steps, targets, 1)
        return np.where(np.isnan(result), np.inf, result)

    grid = np.unique(np.append(np.arange(-(-lowest // fine) * fine, highest, fine), [lowest, highest]))
    table, spans = _scan(scored, count, grid, np.searchsorted(grid * spacing, core), to_beat)
    owners, bracket = _candidates(grid, table, spacing)
    blocked = np.isposinf(bracket.scores[:, 0]) | np.isposinf(bracket.scores[:, 2])
    hopeful = np.isfinite(bracket.scores[:, 1]) & (np.diff(bracket.points) > 0).all(axis=1)
    if to_beat is not None:
        hopeful &= bracket.scores[:, 1] - _RIVAL_DIPS * bracket.vertex()[1] < to_beat[owners]
    guesses = _rational_guesses(grid, table[owners], spans[owners], bracket, spacing)
    _close_in(scored, owners, bracket, guesses, hopeful & ~blocked, divisions is None)
    place, score = bracket.points[:, 1].astype(float), bracket.scores[:, 1].copy()
    if divisions is None:
        inner = np.flatnonzero(hopeful & ~blocked)
        place[inner], score[inner] = _interpolated(scored, owners[inner], _Bracket(*(a[inner] for a in bracket)))
    order = np.lexsort((score, owners))
    best = order[np.searchsorted(owners[order], np.arange(count))]
    return Levels(place[best] * spacing, score[best], blocked[best], place[best] <= lowest, steps)


_Scored = Callable[[np.ndarray, np.ndarray], np.ndarray]


def _scan(
    scored: _Scored, count: int, grid: np.ndarray, core: np.ndarray, to_beat: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Scores (targets, grid). Outwards from where a target's score rises or loses hope, a little more stands in.

    Also the first and last columns in which each target has a true score.
    """
    first = int(np.clip(core[0] - 1, 0, len(grid) - 2))
    last, everyone = int(np.clip(core[1] - 1, first + 1, len(grid) - 1)), np.arange(count)
    table, spans = np.empty((count, len(grid))), np.tile([first, last], (count, 1))
    for i in range(first, last + 1):
        table[:, i] = scored(np.full(count, grid[i]), everyone)
    for outwards, columns in ((-1, range(first - 1, -1, -1)), (1, range(last + 1, len(grid)))):
        for i in columns:
            edge, inner = table[:, i - outwards], table[:, i - 2 * outwards]
            table[:, i] = np.nextafter(edge, np.inf)
            hopeful = (edge < inner) & (to_beat is None or edge - _RIVAL_DIPS * (inner - edge) < to_beat)
            falling = np.flatnonzero(hopeful | (np.isposinf(inner) & (outwards > 0)))
            table[falling, i] = scored(np.full(len(falling), grid[i]), falling)
            spans[falling, int(outwards > 0)] = i
    return table, spans


def _rational_guesses(
    grid: np.ndarray, table: np.ndarray, spans: np.ndarray, bracket: _Bracket, spacing: float
) -> np.ndarray:
    """As in `rational_vertices`, the minimum within each bracket, or NaN."""
    low, middle, high = bracket.points.T
    start = np.clip(np.asarray(np.searchsorted(grid, middle)) - 2, spans[:, 0], spans[:, 1] - 4)
    near = np.maximum(start[:, None] + np.array([2, 1, 3, 0, 4]), 0)
    rises = np.take_along_axis(table, np.minimum(near, len(grid) - 1), 1) - bracket.scores[:, 1:2]
    ratios = np.exp(spacing * (grid.take(near.T, mode="clip") - middle))
    place = np.rint(middle + np.log(rational_minimum(ratios, list(rises.T))[0]) / spacing)
    return np.where((start >= spans[:, 0]) & (low < place) & (place < high), place, np.nan)


def _candidates(grid: np.ndarray, table: np.ndarray, spacing: float) -> tuple[np.ndarray, _Bracket]:
    """Each target's lowest minimum on the grid, and its others that could turn out lower. Also whose they are."""
    is_minimum = minima(np.broadcast_to(grid * spacing, table.shape), table)  # type: ignore[arg-type]
    best = np.where(is_minimum, table, np.inf).argmin(axis=1)
    is_minimum[np.arange(len(table)), best] = True
    owners, places = np.nonzero(is_minimum)
    around = np.clip(places[:, None] + np.arange(-1, 2), 0, len(grid) - 1)
    bracket = _Bracket(grid[around], table[owners[:, None], around])
    rival = bracket.scores[:, 1] - _RIVAL_DIPS * bracket.vertex()[1] < table[owners, best[owners]]
    keep = rival | (places == best[owners])
    return owners[keep], _Bracket(*(a[keep] for a in bracket))


def _close_in(
    scored: _Scored, owners: np.ndarray, bracket: _Bracket, guesses: np.ndarray, going: np.ndarray, roughly: bool
) -> None:
    """The guesses and then successive parabolas, in place, until the vertex is the middle or `roughly` so."""
    near, guessed = _STENCIL[-1] if roughly else 1, np.isfinite(guesses)
    for move in range(_MOST_MOVES):
        trial = np.rint(np.where(guessed & (move == 0), guesses, bracket.vertex()[0])).astype(int)
        going = going & (abs(trial - bracket.points[:, 1]) >= near) & ~(guessed & (move > 0) & roughly)
        if not len(rows := np.flatnonzero(going)):
            return
        points = np.column_stack([bracket.points[rows], trial[rows]])
        values = np.column_stack([bracket.scores[rows], scored(trial[rows], owners[rows])])
        order = points.argsort(axis=1)
        points, values = (np.take_along_axis(a, order, 1) for a in (points, values))
        around = values[:, 1:3].argmin(axis=1)[:, None] + np.arange(3)
        bracket.points[rows], bracket.scores[rows] = (np.take_along_axis(a, around, 1) for a in (points, values))


def _interpolated(scored: _Scored, owners: np.ndarray, bracket: _Bracket) -> tuple[np.ndarray, np.ndarray]:
    """The minimum of the quartic through five adjacent points, which move along until their lowest is inside."""
    centre, rows = bracket.points[:, 1].copy(), np.arange(len(owners))
    values = np.full((len(owners), len(_STENCIL)), np.nan)
    for points, scores in zip(bracket.points.T, bracket.scores.T, strict=True):
        known = np.flatnonzero(abs(points - centre) <= _STENCIL[-1])
        values[known, (points - centre - _STENCIL[0])[known]] = scores[known]
    while len(rows):
        i, j = np.nonzero(np.isnan(values))
        values[i, j] = scored(centre[i] + _STENCIL[j], owners[i])
        move = _STENCIL[values.argmin(axis=1)]
        inside = (bracket.points[:, 0] < centre + move) & (centre + move < bracket.points[:, 2])
        rows = np.flatnonzero((abs(move) == _STENCIL[-1]) & inside & (values.min(axis=1) < values[:, 2]))
        padded = np.pad(values[rows], [(0, 0), (2, 2)], constant_values=np.nan)
        values[rows] = np.take_along_axis(padded, move[rows, None] + 2 + np.arange(len(_STENCIL)), 1)
        centre[rows] += move[rows]
    quartic, start = _TO_POWERS @ (values - values[:, 2:3]).T, _STENCIL[values.argmin(axis=1)]
    x, poly = start.astype(float), np.polynomial.polynomial
    for _ in range(_NEWTON_STEPS):
        slope, bend = (poly.polyval(x, poly.polyder(quartic, order), tensor=False) for order in (1, 2))
        x = np.clip(x - np.where(bend > 0, slope / bend, 0), _STENCIL[0], _STENCIL[-1])
    score = values[:, 2] + poly.polyval(x, quartic, tensor=False)
    better = score <= values.min(axis=1)
    return centre + np.where(better, x, start), np.where(better, score, values.min(axis=1))
