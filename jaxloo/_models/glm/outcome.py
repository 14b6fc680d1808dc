"""From a constructor's `family` and `offset` to its model."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from jaxloo._contract.data import Data, Response
from jaxloo._contract.family import Family
from jaxloo._contract.smoother import Smoother
from jaxloo._core.compiled import numpy_or_jit, prepare
from jaxloo._core.control import map_members, stop_gradient
from jaxloo._core.precision import immediately, narrowed
from jaxloo._core.small import in_numpy_if_on_host
from jaxloo._core.tree import is_concrete, namespace
from jaxloo._core.types import ArrayLike, Numbers
from jaxloo._inputs import check_aligned, check_finite, own, read_numbers
from jaxloo._inputs.arrays import on_host
from jaxloo._inputs.missing import GIVE_WEIGHT_ZERO
from jaxloo._linalg.arithmetic import divide, masked
from jaxloo._linalg.tolerances import tolerance
from jaxloo._models.dense.projected import Projected
from jaxloo._models.glm.families import Gaussian, read_family
from jaxloo._models.glm.levels import Levels
from jaxloo._models.glm.model import Generalised, Outcome
from jaxloo._models.glm.newton import solve

_ROWS_PER_COLUMN = 200  # that a first look for separation takes


class Likelihood(NamedTuple):
    """A constructor's arguments, with y as numbers."""

    y: ArrayLike
    family: Family | None
    offset: Numbers | None

    @property
    def has_classes(self) -> bool:
        return self.family is not None and self.family.has_classes

    def model(self, data: Data, intercept: bool, build: Callable[[Data], Smoother]) -> Smoother:
        """`build` makes the Gaussian smoother of some data."""
        if self.offset is not None:
            data = _with_offset(data, self.offset, self.family)
        return build(data) if self.family is None else _generalised(data, self.family, intercept, build)

    def mixed_model(self, data: Data, build: Callable[[Data], Smoother], levels: Levels, name: str) -> Smoother:
        """With a large factor of this name, beside an intercept."""
        model = self._replace(family=self.family or Gaussian()).model(data, True, build)
        names = list(model.penalty_names or ())
        names.insert(levels.position, name)
        return model.replace(levels=levels, penalty_shape=(len(names),), penalty_names=tuple(names))


def read_likelihood(
    y: ArrayLike, weights: ArrayLike, family: Family | str, offset: ArrayLike, beside: ArrayLike = None
) -> Likelihood:
    """`beside` is as for `read_response`."""
    likelihood = read_family(family)
    if likelihood is not None or offset is not None:
        check_aligned({"the predictors": beside, "y": y, "weights": weights, "offset": offset})
    if likelihood is not None:
        likelihood, y = likelihood.coded(y, None if weights is None else read_numbers("weights", weights))
    return Likelihood(y, likelihood, None if offset is None else read_numbers("offset", offset))


def _with_offset(data: Data, offset: Numbers, family: Family | None) -> Data:
    (n, targets), has_classes = data.response.y.shape, family is not None and family.has_classes
    shapes = [(n, family.dimension + 1)] if has_classes else [(n,), *([] if data.one_target else [(n, targets)])]  # type: ignore[union-attr]
    if offset.shape not in shapes:
        raise ValueError(f"offset must have shape {' or '.join(map(str, shapes))}, but has shape {offset.shape}.")
    if is_concrete(data.weights):
        check_finite("offset", offset, None, data.weights.counted, GIVE_WEIGHT_ZERO)
    response, valid = prepare(
        _offset_stage, data, own(offset, data.dtype), has_classes=has_classes, gaussian=not family
    )
    return data.replace(response=response, valid=valid)


@numpy_or_jit("has_classes", "gaussian")
def _offset_stage(data: Data, offset: Array, has_classes: bool, gaussian: bool) -> tuple[Response, Array]:
    xp, y, offset = namespace((data, offset)), data.response.y, offset.reshape(len(offset), -1)
    offset = xp.where(xp.isfinite(offset) | data.weights.counted[:, None], offset, 0)
    offset = offset[..., None] if has_classes else xp.broadcast_to(offset, y.shape)
    return data.response.replace(y=y - offset if gaussian else y, offset=offset), data.valid & xp.isfinite(offset).all()


def _generalised(data: Data, family: Family, intercept: bool, build: Callable[[Data], Smoother]) -> Smoother:
    targets = data.response.y.shape[1]
    if any(np.shape(leaf) not in [(), (targets,)] for leaf in jax.tree.leaves(family)):
        raise ValueError(f"The family's parameter must be one number, or one for each of the {targets} targets.")
    null = prepare(_null_model, *in_numpy_if_on_host((data, family)), intercept=intercept)
    _check_response(data, family, null)
    weights = data.weights if is_concrete(data.weights) else stop_gradient(data.weights)
    working = data.replace(
        weights=weights, response=Response(y=own(null.working, null.working.dtype)), one_target=False
    )
    base = build(working).prepared()
    assert isinstance(base, Projected)
    data = data if null.working.dtype == data.dtype else narrowed(data)
    model = Generalised(
        **vars(
            data.with_summary(null.outcome, prepare(_all, in_numpy_if_on_host((data.valid, base.valid, null.admitted))))
        ),
        penalty_shape=base.penalty_shape,
        penalty_names=base.penalty_names,
        base=base,
        active_free=prepare(_not_zero, *in_numpy_if_on_host((base.basis.free, base.weights.values))),
    )
    unpenalised = base.basis.free.shape[1] if base.penalty_count else base.basis.width
    if is_concrete(model) and unpenalised > intercept and not family.is_gaussian:
        _check_not_separated(in_numpy_if_on_host(model), unpenalised)
    return model


@numpy_or_jit()
def _not_zero(orthonormal: Array, w: Array) -> Array:
    return namespace(orthonormal).round(w @ orthonormal**2)


@numpy_or_jit()
def _all(flags: tuple[Array, ...]) -> Array:
    return namespace(flags).stack([flag.all() for flag in flags]).all()


class _Null(NamedTuple):
    outcome: Outcome
    working: Array  # (n, m·targets): the response of the first Newton step
    admitted: Array  # (n, targets)


@numpy_or_jit("intercept")
def _null_model(data: Data, family: Family, intercept: bool) -> _Null:
    xp, response, counted = namespace((data, family)), data.response, data.weights.counted[:, None]
    family = jax.tree.map(lambda a: xp.broadcast_to(a.astype(data.dtype), response.y.shape[1:]), family)
    shares = stop_gradient(data.weights.values / data.weights.total)

    def one(target: tuple[Family, Array, Array | None]) -> _Null:
        family, y, offset = stop_gradient(target)
        family = family if family.free_range is None else family.at(xp.zeros((), y.dtype))
        y = xp.where(counted, y[:, None], y[shares.argmax()])
        contrasts = family.contrasts.astype(y.dtype)
        offset = (
            xp.zeros((len(y), len(contrasts)), y.dtype)
            if offset is None
            else masked(offset.reshape(len(y), -1), counted) @ contrasts.T
        )
        level = family.level(y, shares, offset)
        eta = offset + level[None]
        g, unit = _slope_and_unit(family, y, eta, shares)
        # Rounding in η must not pass for a step.
        spread = xp.sqrt(shares @ (g * g).mean(axis=1)) / unit + math.sqrt(tolerance(y)) * abs(eta).max()
        spread = xp.where(spread > 0 if family.has_units else spread > 1, spread, 1)
        saturated = family.saturated_curvature(y)
        ratios = xp.ones_like(y) if saturated is None else xp.where(saturated > 0, saturated / unit, 1)
        log_spread = xp.log(xp.stack([ratios.min(initial=1), ratios.max(initial=1)]))
        outcome = Outcome(None, level * int(intercept), xp.log(unit), log_spread, spread)  # type: ignore[arg-type]
        return _Null(outcome, -g / unit, family.admits(y)[:, 0] & xp.isfinite(level).all())

    by_target = jax.tree.map(lambda a: xp.moveaxis(a, -1, 0), (family, response.y, response.offset))
    outcome, working, admitted = map_members(one, by_target, axis=-1)
    return _Null(outcome._replace(family=family), working.reshape(len(working), -1), admitted)


def _slope_and_unit(family: Family, y: Array, eta: Array, shares: Array) -> tuple[Array, Array]:
    """g, and the mean curvature. Huber's may be zero, and the secant's slope then serves."""
    xp, (g, c) = namespace(eta), family.slopes(y, eta)
    curvature = shares @ xp.einsum("iaa->i", c.reshape(*g.shape, -1)) / g.shape[1]
    secant = divide(shares @ g[:, 0] ** 2, shares @ family.deviance(y, eta)[:, 0], otherwise=1)
    return g, xp.where(curvature > 0, curvature, secant)


def _check_response(data: Data, family: Family, null: _Null) -> None:
    if not is_concrete(null.admitted) or null.admitted.all():
        return
    y, counted = on_host(data.response.y), on_host(data.weights.values)[:, None] > 0
    with np.errstate(all="ignore"), immediately():
        wrong = np.argwhere(~family.admits(y) & counted)  # type: ignore[arg-type]
    where = "" if data.one_target else " of target {}"
    if len(wrong):
        row, target = wrong[0]
        shown = "" if family.has_classes else f"{y[row, target]:g} "
        raise ValueError(
            f"y is {shown or 'unknown '}at row {row}{where.format(target)}, but for the {family.name} family it must "
            f"be {family.domain}."
        )
    target = on_host(null.admitted).all(axis=0).argmin()
    cause = "some class has no row" if family.has_classes else f"y is {y[counted.argmax(), target]:g} in every row"
    raise ValueError(f"The {family.name} family has no finite fit, since {cause}{where.format(target)}.")


def _check_not_separated(model: Generalised, unpenalised: int) -> None:
    """No penalty can hold back an unpenalised column."""
    # What some of the rows determine, all do.
    for stride in sorted({max(1, len(model.response.y) // (_ROWS_PER_COLUMN * unpenalised)), 1})[::-1]:
        coef, diverged = map(on_host, prepare(_fit_unpenalised, model, stride=stride))
        if not diverged.any():
            return
    target, column = diverged.argmax(), model.base.model.name_of(coef[diverged.argmax()])
    raise ValueError(
        f"{column} is unpenalised and separates y{'' if model.one_target else f' of target {target}'}: some rows are "
        "fitted ever better as its coefficient grows, so there is no finite fit. Penalise it, or merge or drop those "
        "rows."
    )


@numpy_or_jit("stride")
def _fit_unpenalised(model: Generalised, stride: int) -> tuple[Array, Array]:
    """For each target, the coefficients where Newton's method ended, and whether that was on its way to infinity."""
    xp = namespace(model)
    hat = model.base.at(xp.full(model.base.penalty_count, np.inf, model.dtype))

    def one(response: Response) -> tuple[Array, Array]:
        target = model.replace(response=jax.tree.map(lambda a: a[..., None], response))
        problem = target.unpenalised_problem()
        some = jax.tree.map(
            lambda a: a[::stride], {name: getattr(problem, name) for name in ("span", "y", "w", "offset")}
        )
        mode = solve(problem.replace(**some))
        return hat.parameters_for(problem.times(mode.z))["coef"], xp.isnan(mode.inverse).any()

    return map_members(one, jax.tree.map(lambda a: xp.moveaxis(a, -1, 0), model.response))
