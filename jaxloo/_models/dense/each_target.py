"""A fit at a λ for each target, in which targets with one ratio between their penalties share a decomposition."""

from collections.abc import Iterator
from typing import NamedTuple, TypeGuard

import jax
import numpy as np
from jax import Array

from jaxloo._contract.model import Solution
from jaxloo._contract.predictor import Predictor
from jaxloo._core.control import updated
from jaxloo._core.precision import cast, eps
from jaxloo._core.tree import namespace
from jaxloo._core.types import Numbers
from jaxloo._linalg.arithmetic import divide, squares
from jaxloo._models.dense.hat import Parameters
from jaxloo._models.dense.kernel import Kernels
from jaxloo._models.dense.linear import Linear
from jaxloo._models.dense.predictors import (
    DualKernelPredictor,
    DualLinearPredictor,
    LinearPredictor,
)
from jaxloo._models.dense.projected import Projected
from jaxloo._models.dense.rays import Ray, has_rays, ray_of, target_chunks, widest
from jaxloo._models.dense.spectral import Spectral
from jaxloo._models.dense.stacked import Stacked

_SAME_RATIO = 2.0**-40  # in log λ: no more than the rounding of exp and log
_LEAST_SHARING = 3  # targets; a decomposition costs about as many factorisations
_MOST_LOG_LAM = {"float64": 300, "float32": 40}  # beyond, 1/λ times the data could leave the type's range
_MOST_DUAL_ROUNDING = {"float64": 1e-7, "float32": 1e-2}  # of y's size; a loose bound, for a dual prediction


class _Shrunk(NamedTuple):
    """What λ does to some targets."""

    removed: Array  # Nz
    kept_trace: Array
    removed_trace: Array
    gamma: Array | None  # for a regression; or with one penalty, the combination of the engine's rows that makes it


class EachTarget(Solution):
    """Its `df` has a targets axis too."""

    errors: Array
    values: Array
    kept_df: Array
    variance: Array
    learnt: Parameters
    predictor: Predictor

    def residuals(self) -> Array:
        return self.errors

    def fitted(self) -> Array:
        return self.values

    def df(self) -> Array:
        return self.kept_df

    def scale(self) -> Array:
        return self.variance

    def parameters(self) -> Parameters:
        return self.learnt


def can_share(smoother: object, log_lams: Numbers) -> TypeGuard[Projected]:
    """For a concrete smoother. λ = 0 and ∞ are limits, which a single solution knows how to take."""
    if not (
        log_lams.ndim == 2 and has_rays(smoother) and (np.abs(log_lams) < _MOST_LOG_LAM[log_lams.dtype.name]).all()
    ):
        return False
    floor = smoother.floor
    return floor is None or not floor.strict or bool(jax.tree.map(np.asarray, floor).admits(log_lams))


def each_target(smoother: Projected, log_lams: np.ndarray) -> EachTarget:
    """The solution at `log_lams`, (targets, k)."""
    xp, basis, model, weights = namespace(smoother), smoother.basis, smoother.model, smoother.weights
    z, is_dual = smoother.response.summary, _is_wide_ridge(smoother)
    by_residuals = is_dual and isinstance(smoother.engine, Stacked)
    shrunk = _shrunk(smoother, log_lams, isinstance(model, Linear) and not by_residuals)
    e = basis.penalised @ shrunk.removed
    e += z.outside

    predictor: Predictor
    if isinstance(model, Kernels):
        predictor, own, gains = DualKernelPredictor(**vars(model.predictor())), model.K, xp.asarray(np.exp(-log_lams.T))
        dual = weights.values[:, None] * e
        learnt = {"dual": dual, "gains": gains, "intercept": xp.zeros_like(e[0])}
        if smoother.intercept:
            mean_row = (weights.values @ own / weights.total)[..., None, :]
            learnt["intercept"] = z.level - predictor.predict(learnt, mean_row)[0]
    else:
        assert isinstance(model, Linear)
        predictor, learnt = _regression(smoother, model, shrunk, log_lams, is_dual)

    fitted = smoother.response.y - e
    if len(rows := np.flatnonzero(~weights.counted)):  # which may lie outside the span of the others
        if isinstance(model, Kernels):
            fitted = updated(fitted, rows, predictor.predict(learnt, model.K[..., rows, :]))
        else:
            linear = predictor if is_dual else Linear.predictor(model)  # an additive model's own reads a table
            fitted = updated(fitted, rows, linear.predict(learnt, model.X[rows]))
    return EachTarget(
        weights=weights,
        response=smoother.response,
        errors=e,
        values=fitted,
        kept_df=basis.free_df + shrunk.kept_trace,
        variance=(z.outside_rss + squares(shrunk.removed, 0)) / (basis.outside_df + shrunk.removed_trace),
        learnt=learnt,
        predictor=predictor,
    )


def _is_wide_ridge(smoother: Projected) -> bool:
    """Whether it has more coefficients than coordinates, which would do in their place."""
    engine, model = smoother.engine, smoother.model
    if not (isinstance(smoother.predictor(), LinearPredictor) and isinstance(model, Linear)):
        return False
    is_wide = model.coefficients.penalised is None and model.X.shape[1] > len(model.X)
    return is_wide and (not isinstance(engine, Stacked) or engine.dual)


def _dual_cancels(smoother: Projected, log_lams: np.ndarray, removed: Array) -> np.ndarray:
    """For which targets. The fit is G·Nz, whose terms may be as large as tr G·‖Nz‖."""
    trace = np.exp(np.asarray(smoother.engine.high, np.float64) - log_lams).sum(axis=1)
    share = np.sqrt(np.asarray(divide(squares(removed, 0), squares(smoother.response.summary.z, 0))))
    return np.flatnonzero(eps(removed) * trace * share > _MOST_DUAL_ROUNDING[removed.dtype.name])


def _regression(
    smoother: Projected, model: Linear, shrunk: _Shrunk, log_lams: np.ndarray, is_dual: bool
) -> tuple[Predictor, Parameters]:
    xp, engine, z, predictor = namespace(smoother), smoother.engine, smoother.response.summary, smoother.predictor()
    spread = xp.sqrt((squares(z.z_free, 0) + squares(z.z, 0) + z.outside_rss) / smoother.weights.total)
    if not is_dual:
        assert shrunk.gamma is not None
        gamma = engine.right.T @ shrunk.gamma if isinstance(engine, Spectral) else shrunk.gamma
        return predictor, model.parameters_from(model.coefficients(z.z_free, gamma), z.level, spread)
    gains, apart, apart_coef = xp.asarray(np.exp(-log_lams.T)), np.zeros(0, int), None
    if isinstance(engine, Stacked):
        rows, dual = engine.root(xp.zeros_like(engine.high)), shrunk.removed
        if len(apart := _dual_cancels(smoother, log_lams, dual)):
            theirs = smoother.replace(response=jax.tree.map(lambda a: a[..., apart], smoother.response))
            apart_coef = _shrunk(theirs, log_lams[apart], wants_gamma=True).gamma
    else:
        assert isinstance(engine, Spectral) and shrunk.gamma is not None
        rows, dual, gains = engine.right, shrunk.gamma, xp.ones_like(gains)
    ranges = xp.ptp(model.X, axis=0)
    lazy = DualLinearPredictor(
        **vars(predictor), rows=rows, spreads=xp.where(ranges > 0, ranges, np.inf), apart=apart, apart_coef=apart_coef
    )
    learnt = {"dual": dual, "gains": gains, "level": z.level}
    return lazy, {**learnt, "intercept": lazy.predict(learnt, xp.zeros_like(rows[:1]))[0]}


def _shrunk(smoother: Projected, log_lams: np.ndarray, wants_gamma: bool) -> _Shrunk:
    order, parts = zip(*_by_ratio(smoother, log_lams.astype(np.float64), wants_gamma), strict=True)
    back = np.argsort(np.concatenate(order))
    return jax.tree.map(lambda *each: namespace(each).concatenate(each, axis=-1).take(back, axis=-1), *parts)


def _by_ratio(smoother: Projected, log_lams: np.ndarray, wants_gamma: bool) -> Iterator[tuple[np.ndarray, _Shrunk]]:
    """Some targets at a time, with their positions."""
    xp, engine, z = namespace(smoother), smoother.engine, smoother.response.summary.z
    levels = log_lams[:, 0]
    directions = log_lams - levels[:, None]
    labels = np.unique(np.rint(directions / _SAME_RATIO) + 0.0, axis=0, return_inverse=True)[1].ravel()
    for targets in np.split(np.argsort(labels, kind="stable"), np.cumsum(np.bincount(labels))[:-1]):
        if len(targets) >= _LEAST_SHARING:
            ray = ray_of(engine, direction := directions[targets[0]])
            shared, targets = targets[levels[targets] >= ray.least], targets[levels[targets] < ray.least]
            for part in target_chunks(len(shared), len(z), z):
                some = shared[part]
                yield some, _along(smoother, ray, direction, levels[some], z[:, some], wants_gamma)
        for j in targets:
            shrinkage, column = engine.at(xp.asarray(log_lams[j], z.dtype)), z[:, j, None]
            traces = shrinkage.kept_trace()[None], shrinkage.removed_trace()[None]
            yield j[None], _Shrunk(shrinkage.removed(column), *traces, shrinkage.gamma(column) if wants_gamma else None)


def _along(
    smoother: Projected, ray: Ray, direction: np.ndarray, levels: np.ndarray, z: Array, wants_gamma: bool
) -> _Shrunk:
    xp, engine, dtype = namespace(z), smoother.engine, z.dtype
    keeping, removing = xp.asarray(ray.keeping(levels).T), xp.asarray(ray.removing(levels).T)
    gamma, removed = None, removing * ray.rotated(z.T.astype(np.float64)).T
    if ray.rotation is not None:
        removed = ray.rotation @ removed
    if wants_gamma and isinstance(engine, Spectral):
        gamma = engine.combination(lambda z: keeping.astype(dtype) * z, z)
    elif wants_gamma and isinstance(engine, Stacked):
        gamma = widest(engine).gamma_from(xp.asarray(direction), removed * xp.exp(-levels)[None])
    return cast(_Shrunk(removed, keeping.sum(axis=0), removing.sum(axis=0), gamma), dtype)
