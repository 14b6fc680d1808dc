"""`tune`, and what it returns."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxloo._contract.predictor import Fit
from jaxloo._contract.smoother import Smoother
from jaxloo._core.closures import hoisted
from jaxloo._core.precision import answer, jit, narrowed
from jaxloo._core.progress import step_counter
from jaxloo._core.tree import Tree, static
from jaxloo._inputs import check_count, check_flag
from jaxloo._scores.criteria import check_penalised, df, gcv, search_range
from jaxloo._scores.dispatch import map_targets, read_log_lam
from jaxloo._scores.fitting import fit
from jaxloo._scores.objective import Criterion, Objective, criterion_name, read_objective
from jaxloo._tuning.descent import Box, Descent, History, Settings
from jaxloo._tuning.implicit import at_optimum
from jaxloo._tuning.newton import NEWTON
from jaxloo._tuning.search import Search, minimise
from jaxloo._tuning.summary import summarise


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
        """The model at `log_lam`, computed when it is asked for."""
        return fit(self.smoother, self.log_lam)

    def predict(self, new: Any, **options: Any) -> Array:
        return self.fit.predict(new, **options)

    def __repr__(self) -> str:
        return summarise(self)


def tune(
    smoother: Smoother,
    criterion: Criterion = gcv,
    *,
    optimizer: Any = None,
    init: Any = None,
    max_steps: int = 1000,
    per_target: bool = False,
    history: bool = False,
    progress: bool = False,
    **keywords: Any,
) -> Tuned:
    """Minimise a criterion over log λ, in one compiled loop.

    Args:
        smoother: what to tune.
        criterion: any function `(smoother, log_lam) -> score`. Further keywords are passed on to it.
        optimizer: an optax `GradientTransformation`. It sees the log of the score, so one learning rate
            suits any units. The default is Newton's method.
        init: descend from this log λ, and search nowhere else.
        max_steps: the most steps to take, over all descents.
        per_target: give each target its own λ. By default they share one, for their mean score.
        history: record every step.
        progress: show a tqdm bar.
    """
    check_penalised(smoother, "tune")
    smoother = smoother.prepared()
    objective = read_objective(smoother, criterion, keywords)
    per_target = check_flag("per_target", per_target) and not smoother.one_target
    if init is not None:
        init = read_log_lam(smoother, init, "init")
        if init.ndim == 2 and not per_target:
            raise ValueError("init gives each target its own start, which needs per_target=True.")
    with step_counter(check_flag("progress", progress)) as bar:
        settings = read_settings(smoother, objective, optimizer or NEWTON, max_steps, history, bar)
        results = answer(smoother.dtype, lambda: _tune(smoother, objective, init, settings, per_target))
    return Tuned(**results, smoother=smoother, criterion_name=criterion_name(criterion))


def read_settings(
    smoother: Smoother, objective: Objective, optimizer: Any, max_steps: Any, history: Any, bar: Any
) -> Settings:
    if not isinstance(optimizer, optax.GradientTransformation):
        raise TypeError(f"optimizer must be an optax optimiser such as optax.adam(0.1), but is {optimizer!r}.")
    max_steps, history = check_count("max_steps", max_steps, 1), check_flag("history", history)
    cost = smoother.costs.step * (smoother.costs.fold_factor if "folds" in objective.keywords else 1)
    return Settings(optimizer=optimizer, max_steps=max_steps, history=history, bar=bar, thrifty=cost > 1e9)


@jit("per_target")
def _tune(
    smoother: Smoother, objective: Objective, init: Array | None, settings: Settings, per_target: bool
) -> dict[str, Any]:
    smoother, objective = narrowed((smoother, objective))
    init = None if init is None else lax.stop_gradient(init.astype(smoother.dtype))
    box, core = search_range(smoother), smoother.log_lam_core()

    def one(smoother: Smoother, init: Array | None) -> dict[str, Any]:
        return report(smoother, objective, optimum(smoother, objective, init, box, core, settings), box)

    if not per_target:
        return one(smoother, init)
    starts = None if init is None else jnp.broadcast_to(init, (smoother.response.y.shape[1], smoother.penalty_count))
    results = map_targets(one, smoother, starts, footprint=8 * smoother.costs.footprint)
    if settings.history:
        results["history"] = jax.tree.map(lambda a: jnp.moveaxis(a, 0, 1), results["history"])
    return results


def optimum(
    smoother: Smoother, objective: Objective, init: Array | None, box: Box, core: Box, settings: Settings
) -> Descent:
    smoother, objective, core = lax.stop_gradient((smoother, objective, core))
    search, closed_over = hoisted(lambda: minimise(Search(smoother, objective, box, core, settings), init))
    return lax.stop_gradient(search(lax.stop_gradient(closed_over)))


def report(smoother: Smoother, objective: Objective, found: Descent, box: Box, implicit: bool = True) -> dict[str, Any]:
    """The fields of a `Tuned`."""
    log_lam = jnp.where(smoother.valid, found.best.x, jnp.nan)
    at_bound = jnp.where(log_lam >= box[1] - 1, 1, jnp.where(log_lam <= box[0] + 1, -1, found.plateau))
    at_floor = (at_bound == -1) & (box[0] <= smoother.log_lam_floor())
    cut_short = jnp.any(at_floor) & (smoother.dtype == jnp.float32)
    if implicit:
        log_lam = at_optimum(smoother, objective, log_lam, at_bound == 0)
    shaped = smoother.user_shape
    return {
        "log_lam": shaped(log_lam),
        "lam": shaped(jnp.exp(log_lam)),
        "score": objective(smoother, log_lam),
        "df": df(smoother, shaped(log_lam)),
        "converged": found.converged & smoother.valid & ~cut_short,
        "steps": found.steps,
        "at_bound": shaped(at_bound),
        "at_floor": shaped(at_floor),
        "history": found.history and found.history._replace(log_lam=shaped(found.history.log_lam)),
    }
