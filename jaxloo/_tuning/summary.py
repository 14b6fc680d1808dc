"""The table that a tuned result prints as."""

from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
from jax import Array

from jaxloo._contract.model import Model, Solution
from jaxloo._contract.smoother import Smoother
from jaxloo._core.tree import is_concrete
from jaxloo._scores.criteria import hat_diag
from jaxloo._scores.dispatch import evaluate

_MOST_LINES = 20
_MOST_COLUMNS = 6  # of λ, for each target
_HIGH_LEVERAGE = 0.99
_BOUNDS = {-1: "effectively zero", 0: "", 1: "effectively infinite"}


def _penalty_df(model: Model, solution: Solution, _: None) -> Array:
    return solution.penalty_df(model.penalty_count)


def penalty_names(smoother: Smoother) -> list[str]:
    return _printable(smoother.penalty_names or range(smoother.penalty_count))


def _printable(names: Iterable[Hashable]) -> list[str]:
    """Names that are safe on one line of a terminal."""
    return [name if name.isprintable() else repr(name) for name in map(str, names)]


def summarise(tuned: Any) -> str:
    smoother = tuned.smoother
    if not is_concrete(tuned) or np.ndim(smoother.response.y) != 2:
        return f"<jaxloo tuned result, traced or batched: score of shape {np.shape(tuned.score)}>"
    labels = {
        **_BOUNDS,
        -2: "as low as can be trusted" if smoother.family else f"at the floor of {smoother.dtype}",
    }
    ends = np.zeros(0) if smoother.penalty_shape is None else np.asarray(tuned.at_bound) - np.asarray(tuned.at_floor)
    converged, lam = np.asarray(tuned.converged), np.asarray(tuned.lam)
    score = f"{tuned.criterion_name} {np.mean(np.asarray(tuned.score)):.6g}" + (
        "" if smoother.one_target else " (mean over targets)"
    )
    if converged.ndim:
        search = "one shared search" if tuned.search == "shared" else "separate searches"
        lines = [f"{score}; converged for {converged.sum()} of {len(converged)} targets, by {search}"]
        names = _printable(smoother.target_names or (f"target {j}" for j in range(len(lam))))
        groups = [f"{smoother.lam_symbol}[{name}]" for name in penalty_names(smoother)]
        heading = ["", *(groups if smoother.penalty_shape else [smoother.lam_symbol])]
        bounds = [", ".join(labels[b] for b in sorted(set(np.ravel(row).tolist())) if b) for row in ends[:_MOST_LINES]]
        dfs = np.asarray(tuned.df)
    else:
        state = "converged in" if converged else "NOT CONVERGED after"
        lines = [f"{score}, df {np.mean(np.asarray(tuned.df)):.2f}; {state} {int(tuned.steps)} steps"]
        if smoother.penalty_shape is None or np.isnan(lam).any():
            return lines[0]
        names, heading = penalty_names(smoother), ["penalty", smoother.lam_symbol]
        bounds = [labels[b] for b in np.ravel(ends).tolist()]
        dfs = np.asarray(evaluate(_penalty_df, smoother, tuned.log_lam)).reshape(len(names), -1).mean(axis=1)

    more = ["…"] * (len(heading) > 1 + _MOST_COLUMNS)
    table = [[*heading[: 1 + _MOST_COLUMNS], *more, "df", ""]] + [
        [name, *(f"{a:.4g}" for a in values[:_MOST_COLUMNS]), *more, "" if np.isnan(df) else f"{df:.2f}", bound]
        for name, values, df, bound in zip(names[:_MOST_LINES], lam.reshape(len(names), -1), dfs, bounds, strict=False)
    ]
    first, *widths, _ = (max(map(len, column)) for column in zip(*table, strict=True))
    lines += ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths), row[-1]]).rstrip() for row in table]
    if len(names) > _MOST_LINES:
        lines.append(f"… and {len(names) - _MOST_LINES} more; {np.count_nonzero(tuned.at_bound)} in all are at a bound")
    if isinstance(smoother, Smoother) and smoother.costs.cheap_leverages and not converged.ndim:
        rows = np.flatnonzero(
            (
                np.asarray(hat_diag(smoother, tuned.log_lam)).reshape(len(smoother.response.y), -1)
                > _HIGH_LEVERAGE * (smoother.family.dimension if smoother.family else 1)
            ).any(axis=1)
        )
        if len(rows):
            listed = ", ".join(map(str, rows[:10])) + f" and {len(rows) - 10} more" * (len(rows) > 10)
            lines.append(f"rows with leverage above {_HIGH_LEVERAGE}: {listed}")
    return "\n".join(lines)
