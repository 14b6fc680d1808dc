"""A model with a family: a dense smoother, whose basis and penalties serve another likelihood."""

import dataclasses
from typing import ClassVar, NamedTuple, Self, TypeVar

import jax
import numpy as np
from jax import Array

from jaxloo._contract.costs import Costs
from jaxloo._contract.family import Family
from jaxloo._contract.model import RANGE_MARGIN
from jaxloo._contract.predictor import Predictor
from jaxloo._contract.smoother import Smoother
from jaxloo._core.compiled import numpy_or_jit
from jaxloo._core.control import map_members, stop_gradient
from jaxloo._core.precision import is_untransformed
from jaxloo._core.small import as_numpy, padded_to
from jaxloo._core.tree import fetched, is_numpy, namespace, shifted, static
from jaxloo._core.types import PyTree
from jaxloo._models.dense.first_order import first_order_hat
from jaxloo._models.dense.hat import ProjectedHat
from jaxloo._models.dense.projected import Projected
from jaxloo._models.glm.levels import LevelProblem, Levels
from jaxloo._models.glm.newton import solve, solve_from
from jaxloo._models.glm.problem import Mode, Problem
from jaxloo._models.glm.solution import Anchor, FamilyHat
from jaxloo._models.glm.span import Span
from jaxloo._models.glm.variants import LevelHat, ProbedFamilyHat, WorkingHat

_PASSES_PER_STEP = 25  # products like G in a step of a search, with the time that their calls take
_COLUMNS_PER_ROW = 60  # a family's own work on a row costs about as much as so many more columns
_SCAN_POINTS = 32
_GUESS_POINTS = 16
_LEAST_UNEXPLAINED = 0.1  # a closer Gaussian fit says little more about the curvature


M = TypeVar("M", bound=Smoother)


class Outcome(NamedTuple):
    """A response's summary. As in any, each leaf ends in a targets axis."""

    family: Family
    level: Array  # (m, targets): the null model's η, or zero without an intercept
    log_unit: Array  # the log of the null model's mean curvature
    log_spread: Array  # (2, targets): how far the least and the greatest curvature may be from that
    spread: Array  # a typical working residual


class Start(NamedTuple):
    log_lam: Array
    mode: Mode


class Generalised(Smoother):
    """λ over the null model's curvature is the base's, so that every family looks alike to it."""

    base: Projected  # its weights are constant, and its response is the null model's working one
    active_free: Array  # 1 for each unpenalised column of the basis that is not zero
    levels: Levels | None = None  # a large factor, whose λ the base lacks
    start: Start | None = None  # a fit from which to begin the others
    signs: Array | None = None  # (n, probes), if the leverages are estimated
    shares: Array | None = None  # as in `Probed`
    change: PyTree = None  # of the base's parametrisation, to first order
    settled: bool = static(default=False)  # whether it is asked for no λ but its start's

    uses_namespace: ClassVar[bool] = True

    @property
    def outcome(self) -> Outcome:
        """Of the first target. All but the range see one at a time."""
        return jax.tree.map(lambda a: a[..., 0], self.response.summary)

    @property
    def likelihood(self) -> Family:
        return self.response.summary.family

    @property
    def family(self) -> Family | None:
        return None if self.likelihood.is_gaussian else self.likelihood

    @property
    def solves_in_numpy(self) -> bool:
        return self.base.engine.uses_namespace

    @property
    def probe_shares(self) -> Array | None:
        return self.shares

    def probed(self, signs: Array) -> Self:
        if self.likelihood.has_classes:
            raise TypeError("hutchinson needs one η a row, and the multinomial family has several.")
        return self.replace(signs=signs, shares=np.ones(signs.shape[1], signs.dtype))

    def _rows(self) -> Problem:
        """All of the problem that does not depend on λ."""
        xp, outcome, (y, offset) = namespace(self.response), self.outcome, (self.response.y, self.response.offset)
        level = xp.broadcast_to(outcome.level[None], (len(y), len(outcome.level)))
        if offset is not None:
            level = level + offset.reshape(len(y), -1) @ outcome.family.contrasts.T.astype(y.dtype)
        return Problem(
            family=outcome.family,
            y=xp.where(self.weights.counted[:, None], y, y[self.weights.values.argmax()][None]),
            w=self.weights.values * xp.exp(-outcome.log_unit),
            offset=level,
            spread=outcome.spread,
        )

    def _problem(self, log_lam: Array) -> tuple[ProjectedHat, Problem]:
        hat = self.base.at(self._of_base(log_lam))
        problem = self._rows().shrunk_by(hat, self.active_free)
        if self.levels is not None:
            problem = LevelProblem(**vars(problem), levels=self.levels).with_penalty(self._of_levels(log_lam))
        return hat, problem

    def _relative(self, log_lam: Array) -> Array:
        log_unit = self.response.summary.log_unit
        return log_lam - (fetched(log_unit) if is_numpy(log_lam) else log_unit)

    def _of_base(self, log_lam: Array) -> Array:
        return self._relative(log_lam if self.levels is None else self.levels.others(log_lam))

    def _of_levels(self, log_lam: Array) -> Array:
        assert self.levels is not None
        return self._relative(log_lam)[self.levels.position]

    def unpenalised_problem(self) -> Problem:
        """The fit at λ = ∞."""
        basis, active = self.base.basis, self.active_free
        parts = (basis.free,) if self.base.penalty_count else (basis.free, basis.penalised)
        xp, model = namespace(basis), self.with_free_parameters().fixed_at(0 * active[:1])
        active = active if self.base.penalty_count else xp.concatenate([active, basis.active.astype(active.dtype)])
        return model._rows().replace(span=Span(parts=parts), kept=active, removed=xp.diag(1 - active))  # type: ignore[attr-defined]

    def _mode(self, problem: Problem, log_lam: Array) -> Mode:
        if self.start is None:
            return solve(problem)
        known = self.settled or (is_numpy((log_lam, self.start)) and np.array_equal(log_lam, self.start.log_lam))
        return self.start.mode if known else solve_from(problem, self.start.mode)

    def _hat(self, gaussian: ProjectedHat, problem: Problem, mode: Mode) -> FamilyHat:
        weights, response, log_unit = self.weights, self.response, self.outcome.log_unit
        return FamilyHat(
            weights=weights, response=response, gaussian=gaussian, problem=problem, mode=mode, log_unit=log_unit
        )

    def at(self, log_lam: Array) -> FamilyHat:
        hat, problem = self._problem(log_lam)
        mode = self._mode(problem, log_lam)
        if self.change is not None:
            hat = first_order_hat(hat, self.change, hat.weights, None)
            problem, mode = problem.perturbed(mode, hat)
        exact = self._hat(hat, problem, mode)
        if isinstance(problem, LevelProblem):
            return LevelHat(**vars(exact))  # whose leverages cost too little to estimate
        if self.signs is None or self.shares is None:
            return exact
        return ProbedFamilyHat(**vars(exact), signs=self.signs, shares=self.shares / self.shares.sum())

    def _with_levels(self, ends: tuple[Array, Array], margin: float) -> tuple[Array, Array]:
        if self.levels is None:
            return ends
        k, (least, most) = self.base.penalty_count, self.levels.log_sizes
        return self.levels.among(ends[0][:k], least - margin), self.levels.among(ends[1][:k], most + margin)

    def log_lam_range(self) -> tuple[Array, Array]:
        (low, high), summary = self._with_levels(self.base.log_lam_range(), RANGE_MARGIN), self.response.summary
        least, most = summary.log_unit[None] + summary.log_spread
        return namespace(low).maximum(low + least.min(), self.log_lam_floor()), high + most.max()

    def log_lam_core(self) -> tuple[Array, Array]:
        (low, high), log_unit = self._with_levels(self.base.log_lam_core(), 0), self.response.summary.log_unit
        return low + log_unit.min(), high + log_unit.max()

    def log_lam_floor(self) -> Array | float:
        floor = self.base.log_lam_floor() + self.response.summary.log_unit.max()
        if self.levels is None or not floor.ndim:
            return floor
        return self.levels.among(floor[: self.base.penalty_count], floor[0] - np.inf)

    def log_lam_guess(self) -> Array:
        guess = fetched(_guess(_where_it_solves(self.base)))
        if self.levels is not None:
            guess = self.levels.among(guess[: self.base.penalty_count], fetched(self.levels.log_sizes).mean() / 2)
        return guess + fetched(self.response.summary.log_unit).mean()

    def predictor(self) -> Predictor:
        return self.base.predictor()

    @property
    def costs(self) -> Costs:
        n, size = len(self.response.y), self.likelihood.dimension * self.base.basis.width
        return Costs(
            step=_PASSES_PER_STEP * self.response.y.size * size * (size + _COLUMNS_PER_ROW),
            footprint=self.base.costs.footprint + (n + 6 * size) * size,
            scan_points=_SCAN_POINTS,
            fold_factor=2.0,
            iterative=True,
        )

    def padded(self, rows: int) -> Self:
        signs = None if self.signs is None else padded_to(self.signs, rows)
        levels = self.levels and self.levels.padded(rows)
        return self.with_rows(rows).replace(base=self.base.padded(rows), levels=levels, signs=signs, start=None)

    def unpadded(self, parameters: PyTree) -> PyTree:
        return self.base.unpadded(parameters)

    def near(self, log_lam: Array) -> Self:
        if not self.has_one_column or log_lam.ndim > 1:
            return self
        return self.replace(start=_start(_where_it_solves(self), log_lam))

    @property
    def has_one_column(self) -> bool:
        return self.response.y.shape[1] == 1

    def taylor_model(self, log_lam: Array) -> Smoother:
        if not self.has_one_column:
            return self
        start, base = _start(_where_it_solves(self), log_lam), self.base.taylor_model(self._of_base(log_lam))
        return self.replace(start=start, settled=True, base=base)

    def along_axes(self, log_lam: Array) -> Smoother:
        if not self.has_one_column:
            return self
        start, anchor = _anchor(_where_it_solves(self), log_lam)
        return Working(**{**vars(self), "start": start}, anchor=anchor)

    def rough_model(self, log_lam: Array) -> Smoother | None:
        return self.along_axes(log_lam) if self.has_one_column else None

    def with_free_parameters(self) -> Smoother:
        if self.likelihood.free_range is None:
            return self
        return WithShape(**{**vars(self), "penalty_shape": (self.penalty_count + 1,)}, own_shape=self.penalty_shape)

    @property
    def holds_data_constant(self) -> bool:
        return True

    def first_order(self, change: Self) -> Smoother:
        moved = shifted(*(model.replace(base=None, start=None) for model in (self, change)))
        model = change.base.model if jax.tree.leaves(change.base.model) else None
        return moved.replace(base=self.base, start=self.start, change=model)


class Working(Generalised):
    """The likeness that `WorkingHat` describes."""

    anchor: Anchor

    def at(self, log_lam: Array) -> WorkingHat:
        assert self.start is not None
        hat = self.base.at(self._of_base(log_lam))
        problem = self.anchor.problem.shrunk_by(hat, self.active_free)
        if isinstance(problem, LevelProblem):
            problem = problem.with_penalty(self._of_levels(log_lam))
        return WorkingHat(**vars(self._hat(hat, problem, self.start.mode)), old=self.anchor)

    def taylor_model(self, log_lam: Array) -> Smoother:
        return self.replace(base=self.base.taylor_model(self._of_base(log_lam)))

    def along_axes(self, log_lam: Array) -> Smoother:
        return self

    def rough_model(self, log_lam: Array) -> None:
        return None


class WithShape(Generalised):
    """For a search, in which the log of the family's unknown parameter follows log λ."""

    own_shape: tuple[int, ...] | None = static()  # of log λ

    def fixed_at(self, x: Array) -> Generalised:
        summary, shape = self.response.summary, self.own_shape
        family = summary.family.at(namespace(x).broadcast_to(x[..., -1], summary.log_unit.shape))
        response = self.response.replace(summary=summary._replace(family=family))
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(Generalised)}  # type: ignore[arg-type]
        return Generalised(**{**fields, "penalty_shape": shape, "response": response})

    def _problem(self, x: Array) -> tuple[ProjectedHat, Problem]:
        return self.fixed_at(x)._problem(x[:-1])

    def _of_base(self, x: Array) -> Array:
        return super()._of_base(x[:-1])

    def _extended(self, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        xp, k = namespace(ends), self.penalty_count - 1
        pairs = zip(ends, self.likelihood.free_range or (), strict=True)
        low, high = (xp.concatenate([end[:k], xp.full(1, more, end.dtype)]) for end, more in pairs)
        return low, high

    def log_lam_range(self) -> tuple[Array, Array]:
        return self._extended(super().log_lam_range())

    def log_lam_core(self) -> tuple[Array, Array]:
        return self._extended(super().log_lam_core())

    def log_lam_floor(self) -> Array | float:
        return namespace(floor := super().log_lam_floor()).min(floor)

    def log_lam_guess(self) -> Array:
        guess = super().log_lam_guess()[: self.penalty_count - 1]
        return namespace(guess).pad(guess, (0, 1))

    def along_axes(self, log_lam: Array) -> Smoother:
        return self

    def rough_model(self, log_lam: Array) -> None:
        return None


def _where_it_solves(model: M) -> M:
    """In NumPy, for an eager call on data in the host's memory."""
    return (as_numpy(model) if is_untransformed() and model.solves_in_numpy else None) or model


@numpy_or_jit()
def _start(model: Generalised, log_lam: Array) -> Start:
    model, log_lam = stop_gradient((model, log_lam))
    return Start(log_lam, model._mode(model._problem(log_lam)[1], log_lam))


@numpy_or_jit()
def _anchor(model: Generalised, log_lam: Array) -> tuple[Start, Anchor]:
    hat = stop_gradient(model).at(stop_gradient(log_lam))
    return Start(log_lam, hat.mode), hat.anchor()


@numpy_or_jit()
def _guess(base: Projected) -> Array:
    """Where the null model's working response has its least GCV, along the diagonal of the core."""
    xp, (low, high) = namespace(base), base.log_lam_core()
    shares = np.linspace(0, 1, _GUESS_POINTS, dtype=low.dtype)[:, None]
    points = (1 - shares) * low[None] + shares * high[None]

    def gcv(log_lam: Array) -> Array:
        hat = base.at(log_lam)
        return hat.rss().sum() / hat.residual_df() ** 2

    scores = map_members(gcv, points)
    # What the fit explains, it takes from the curvature.
    return points[xp.nanargmin(scores)] + xp.log(xp.maximum(xp.nanmin(scores) / scores[-1], _LEAST_UNEXPLAINED))
