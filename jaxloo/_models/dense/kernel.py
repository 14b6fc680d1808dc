"""Kernel ridge regression, with one kernel or several."""

import math
import sys
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxloo import _inputs as inputs
from jaxloo._contract.costs import Costs
from jaxloo._contract.data import Data
from jaxloo._contract.smoother import Smoother
from jaxloo._core.compiled import numpy_or_jit, prepare
from jaxloo._core.control import cond, map_members, repair_if, stop_gradient
from jaxloo._core.precision import cast, eps
from jaxloo._core.small import handed_over, in_numpy_if_on_host, padded_to
from jaxloo._core.tree import Tree, is_concrete, namespace
from jaxloo._core.types import Numbers
from jaxloo._inputs.weights import Weights
from jaxloo._linalg.arithmetic import diagonal, divide, masked, norms, squares
from jaxloo._linalg.svd import finished, svd_by_eigh
from jaxloo._linalg.tolerances import negligible
from jaxloo._models.dense.basis import Basis, Projection, spanned_by
from jaxloo._models.dense.dual import decompose, graded_eigh
from jaxloo._models.dense.engine import Engine
from jaxloo._models.dense.floor import Floor
from jaxloo._models.dense.hat import Parameters, Parametrisation, ProjectedHat
from jaxloo._models.dense.penalties import Owners, owners_of
from jaxloo._models.dense.predictors import Cross, KernelPredictor
from jaxloo._models.dense.projected import Projected
from jaxloo._models.dense.reduced import Reduced, reduced
from jaxloo._models.dense.spectral import spectral

_SCAN_POINTS = 64  # fewer than the default, since each takes a product with an n×n basis
_EVEN_WEIGHTS = 1e4  # beyond this ratio, the weighted kernel's small eigenvalues need the careful route
# How many times a kernel's rounding λ must be:
_FLOAT64_MARGIN = 1e4  # for a search to see four digits of the score
_NARROW_MARGIN = 30  # the same for float32 entries, which round far more finely than the largest eigenvalue
_FLOAT32_MARGIN = 700  # for a score computed in float32 to be within 1e-3, as measured
_EIGENVALUE_ULPS = 4  # of the largest eigenvalue: `eigh` is backward stable, so each is off by a few of these
# A kernel computed through a square root or a difference of squares may keep only half its digits. An asymmetry or
# a negative eigenvalue within that is rounding: 2e-9 in float64, 2e-4 in float32.
_KEPT_DIGITS = 0.55


class Kernels(Parametrisation):
    K: Array  # (n, n) or (k, n, n)

    def predictor(self) -> KernelPredictor:
        return KernelPredictor(shape=self.K.shape[:-1])

    def padded(self, rows: int) -> Self:
        extra = (0, rows - self.K.shape[-1])
        return self.replace(K=np.pad(self.K, [(0, 0), extra, extra][-self.K.ndim :]))

    def unpadded(self, parameters: Parameters) -> Parameters:
        return {**parameters, "coef": parameters["coef"][tuple(map(slice, self.K.shape[:-1]))]}

    def predict_own_rows(self, parameters: Parameters) -> Array:
        return self.predictor().predict(parameters, self.K)

    def parameters(self, hat: ProjectedHat) -> Parameters:
        """Kernel k has the dual coefficients We/λₖ. At λ = 0 that is 0/0, whose limit interpolates."""
        log_lam, e = hat.shrinkage.log_lam.reshape(-1, 1, 1), hat.residuals()
        quotient = e[None] * hat.xp.exp(-hat.xp.where(log_lam > -np.inf, log_lam, np.inf))
        limit = hat.basis.penalised @ hat.shrinkage.limit_at_zero(hat.projection.z)
        coef = hat.weights.values[None, :, None] * (quotient + limit[None])
        parameters = {"coef": coef.reshape(*self.K.shape[:-1], -1), "intercept": hat.xp.zeros_like(e[0])}
        if hat.intercept:
            rest = hat.response.y - e - self.predict_own_rows(parameters)
            parameters["intercept"] = hat.weights.values @ rest / hat.weights.total
        return parameters

    def penalty_df(self, hat: ProjectedHat, count: int, passed: Array | None = None) -> Array:
        xp, q = hat.xp, hat.basis.free.shape[1]
        if count == 1:
            return (hat.df() if passed is None else xp.trace(hat.kept(passed)))[None]
        weighted = hat.weights.values[:, None] * hat.basis.penalised
        removed = hat.shrinkage.removed(weighted.T if passed is None else passed[q:, q:] @ weighted.T)
        return xp.exp(-hat.log_lam) * xp.tensordot(self.K, weighted @ removed)

    def predict(self, parameters: Parameters, new: Cross) -> Array:
        return super().predict(parameters, new.kernel)

    def prediction_variances(self, hat: ProjectedHat, new: Cross) -> Array:
        """The noise that the weights a pass on, Σa²/w, and what they miss of the prior, k** − 2aᵀk* + aᵀGa."""
        xp, w, n = hat.xp, hat.weights.values, len(hat.weights.values)
        K, a = self.K.reshape(-1, n, n), self.predict(self.unit_parameters(hat), new)
        cross, shares = new.kernel.astype(K.dtype).reshape(len(K), len(a), n), xp.exp(-hat.log_lam)
        if new.diagonal is None:
            own = xp.stack([_own_variances(*pair, hat.weights.counted) for pair in zip(K, cross, strict=True)])
        else:
            own = xp.broadcast_to(new.diagonal.astype(K.dtype), new.kernel.shape[:-1]).reshape(cross.shape[:-1])
        missed = shares @ own + (a * (a @ xp.tensordot(shares, K, 1) - 2 * xp.tensordot(shares, cross, 1))).sum(axis=1)
        return (a * a) @ divide(1.0, w) + xp.maximum(missed, 0)

    def response_to(self, change: Self, hat: ProjectedHat) -> tuple[None, Array | None]:
        if change.K is None:
            return None, None
        n, q = len(hat.weights.values), hat.basis.free.shape[1]
        dG = jnp.tensordot(jnp.exp(-hat.log_lam), change.K.reshape(-1, n, n), 1)
        removed = hat.shrinkage.removed((hat.weights.values[:, None] * hat.basis.penalised).T)
        S = removed @ dG @ removed.T
        return None, jnp.pad((S + S.T) / 2, (q, 0))


def _own_variances(K: Array, cross: Array, counted: Array) -> Array:
    """k** at new rows: K's diagonal if that is constant, and otherwise k*ᵀK⁺k*, the least that it can be."""
    xp, own = namespace((K, cross)), diagonal(K)
    mean = masked(own, counted).sum() / counted.sum().astype(K.dtype)

    def least() -> Array:
        values, vectors = xp.linalg.eigh(stop_gradient(masked(K, counted[:, None] & counted[None])))
        vectors = masked(vectors, counted[:, None])
        solved = divide(stop_gradient(cross) @ vectors, _visible(values, values[-1])[None]) @ vectors.T
        return (solved * (2 * cross - solved @ K)).sum(axis=1)  # stationary in `solved`, which so needs no derivative

    is_constant = (masked(abs(own - mean), counted) <= eps(K) ** _KEPT_DIGITS * mean).all()
    return cond(is_constant, lambda: xp.broadcast_to(mean, cross.shape[:1]), least)


class KernelSmoother(Projected):
    @property
    def costs(self) -> Costs:
        return super().costs._replace(scan_points=_SCAN_POINTS)


class KernelRoots(Reduced):
    """The engine for several kernels. Each λ acts on the n columns of its kernel's root, so those are padded too."""

    def widened(self, extra: int) -> Self:
        k, n, bottom = self.owners.count, len(self.active), self.stack.bottom
        assert bottom is not None
        roots = np.pad(bottom.reshape(k, n, n), [(0, 0), (0, extra), (0, extra)])
        return self.replace(
            stack=self.stack.replace(bottom=roots.reshape(-1, n + extra)),
            owners=_owners(k, n + extra),
            active=padded_to(self.active, n + extra),
            log_unit=padded_to(self.log_unit.reshape(k, n), n + extra, -np.inf, axis=1).ravel(),
        )


def _owners(count: int, rows: int) -> Owners:
    return owners_of(np.repeat(np.arange(count), rows), count)


class Decomposition(Tree):
    basis: Basis
    engine: Engine
    largest: Array  # (k,): each kernel's largest weighted eigenvalue, roughly
    ratio: Array  # (k,): its smallest eigenvalue over its largest


class _Checked(NamedTuple):
    projection: Projection
    floor: Floor
    asymmetric: Array
    indefinite: Array
    valid: Array


def kernel_smoother(kernels: Numbers, data: Data, intercept: bool) -> Smoother:
    """From checked inputs."""
    n, shape, dtype = kernels.shape[-1], kernels.shape[:-2], data.dtype
    given_eps = eps(kernels) if jnp.issubdtype(kernels.dtype, jnp.floating) else sys.float_info.epsilon
    kernels = inputs.own(kernels, dtype)

    K, weights = in_numpy_if_on_host((kernels, data.weights))
    parts = prepare(_decompose, K, weights, _owners(math.prod(shape), n), intercept=intercept)
    checked = prepare(_project_and_check, K, data, parts, intercept=intercept, given_eps=given_eps)
    if is_concrete(checked.asymmetric) and checked.asymmetric:
        raise ValueError("K is not symmetric; pass the kernel between the training rows and themselves.")
    if is_concrete(checked.indefinite) and checked.indefinite:
        raise ValueError("K is not positive semi-definite, so it is not a kernel; check its formula.")
    if dtype != parts.ratio.dtype == np.float64:
        parts, checked = (prepare(cast, tree, dtype=dtype) for tree in (parts, checked))
    return KernelSmoother(
        **vars(data.with_summary(checked.projection, checked.valid)),
        penalty_shape=shape,
        basis=handed_over(parts.basis),
        engine=handed_over(parts.engine),
        model=Kernels(K=kernels),
        intercept=intercept,
        floor=checked.floor,
    )


def _decompose(K: Array, weights: Weights, owners: Owners, intercept: bool) -> Decomposition:
    # A kernel's spectrum usually falls below float32's resolution, so float64 is used where it can be.
    K, weights = cast((K, weights), np.float64) if is_concrete((K, weights)) else stop_gradient((K, weights))
    if owners.count > 1:
        return _from_roots(K, weights, owners, intercept=intercept)
    parts, uneven = _one_kernel(K, weights, intercept=intercept)
    if not weights.given:
        return parts
    return repair_if(uneven, lambda: _from_roots(K, weights, owners, intercept=intercept), parts)


def _visible(values: Array, size: Array) -> Array:
    """Eigenvalues, with those that are rounding set to zero."""
    xp, rounding = namespace(values), _EIGENVALUE_ULPS * eps(values) * size
    if values.dtype == np.float32:
        # `graded_eigh` does better. Rounding raises eigenvalues as far as it lowers them, so the lowest shows how far.
        rounding = xp.minimum(rounding, -values.min(axis=-1, keepdims=True, initial=0))
    return xp.where(values > rounding, values, 0)


def _basis(penalised: Array, active: Array, weights: Weights, intercept: bool) -> Basis:
    return spanned_by(penalised[:, :0], penalised, active, 0, weights, intercept)[0]


@numpy_or_jit("intercept")
def _one_kernel(K: Array, weights: Weights, intercept: bool) -> tuple[Decomposition, Array]:
    """Also whether the weights are too uneven for this route."""
    xp, K, w = namespace((K, weights)), K.reshape(K.shape[-2:]), weights.values
    s2, penalised, active = decompose(K, weights, intercept=intercept, graded=True)
    # Removing the intercept leaves rounding the size of the whole kernel.
    size = xp.maximum(s2[-1:], w @ K @ w / weights.total)
    ratio = divide(xp.where(active, s2, size).min(), size) - (diagonal(K).min() < 0).astype(K.dtype)
    engine = spectral(xp.log(_visible(masked(s2, active), size)), active, penalised[:, :0])
    parts = Decomposition(basis=_basis(penalised, active, weights, intercept), engine=engine, largest=size, ratio=ratio)
    return parts, w.max() > _EVEN_WEIGHTS * xp.where(weights.counted, w, np.inf).min()


def _reflection(v: Array) -> Array:
    """Householder's orthogonal matrix whose first column is along v, which has no negative entry."""
    xp = namespace(v)
    identity = xp.eye(len(v), dtype=v.dtype)
    normal = v / norms(v, 0) + identity[0]
    return identity - xp.outer(normal, normal / normal[0])


@numpy_or_jit("intercept")
def _from_roots(K: Array, weights: Weights, owners: Owners, intercept: bool) -> Decomposition:
    """Ridge regression on the kernels' square roots, in a basis for all the counted rows."""
    xp, n = namespace((K, weights)), len(weights.values)
    root_w, (values, vectors) = xp.sqrt(weights.values), map_members(graded_eigh, K.reshape(-1, n, n))
    ratio = divide(values[:, 0], abs(values).max(axis=1))
    visible = _visible(values, values[:, -1:])
    # One kernel's SVD needs full rank. What this adds is far below rounding, and is taken out again.
    squared = xp.maximum(visible, negligible(K) * values[:, -1:]) if owners.count == 1 else visible
    roots = xp.concatenate(list(vectors * xp.sqrt(squared)[:, None]), axis=1)

    order, active = xp.argsort(-root_w, stable=True), xp.arange(n, dtype=K.dtype) < weights.count - int(intercept)
    Q = xp.roll(_reflection(root_w[order]), -1, axis=1) if intercept else xp.eye(n, dtype=K.dtype)
    Q = masked(Q[xp.argsort(order)], active[None])
    R, penalised = Q.T @ (root_w[:, None] * roots), divide(Q, root_w[:, None])
    engine: Engine
    if owners.count == 1:
        u, s, vt = finished(svd_by_eigh(R, active)[0], active)
        is_real = squares(masked(vt, visible > 0), 1) > 1 / 2  # mostly the kernel's, and not what was added
        penalised = masked(penalised @ u, active[None])
        engine = spectral(xp.log(xp.where(is_real, s**2, 0)), active, penalised[:, :0])
    else:
        sizes, condition = norms(R, 0), xp.ones((), K.dtype)
        engine = KernelRoots(**vars(reduced(R, active, owners, None, sizes, divide(1.0, sizes), condition, dual=True)))
    largest = values[:, -1] * xp.nanmedian(xp.where(weights.counted, weights.values, np.nan))
    return Decomposition(
        basis=_basis(penalised, active, weights, intercept), engine=engine, largest=largest, ratio=ratio
    )


def _floor(K: Array, weights: Weights, parts: Decomposition, noise: float) -> Floor:
    """`noise` is the relative rounding of K's entries or of its decomposition, whichever is the coarser."""
    xp, strict, w = namespace((K, weights, parts)), parts.ratio.dtype == np.float32, weights.values
    if strict:
        norm = norms(K.reshape(len(parts.ratio), -1) * xp.sqrt(xp.outer(w, w)).reshape(1, -1), 1)
        least = _FLOAT32_MARGIN * eps(parts.ratio) * norm / xp.sqrt(weights.count)  # of a typical row
    else:
        least = (_FLOAT64_MARGIN if noise <= eps(parts.ratio) else _NARROW_MARGIN) * noise * parts.largest
    clear = parts.ratio * parts.largest > least
    return Floor(log_lam=xp.where(clear, -np.inf, xp.log(least)), serves_zero=clear.all(), strict=strict)


@numpy_or_jit("intercept", "given_eps")
def _project_and_check(K: Array, data: Data, parts: Decomposition, intercept: bool, given_eps: float) -> _Checked:
    K, y, weights = stop_gradient((K, data.response.y, data.weights))
    projection = parts.basis.project(*cast((y, weights), parts.ratio.dtype), intercept).summary
    noise = max(given_eps, eps(parts.ratio))
    largest = namespace(K).maximum(K.max((-2, -1)), -K.min((-2, -1)))
    asymmetric = ((K - K.mT).max((-2, -1)) > noise**_KEPT_DIGITS * largest).any()
    indefinite = (parts.ratio < -(noise**_KEPT_DIGITS)).any()
    valid = data.valid & namespace(K).isfinite(largest).all() & ~asymmetric & ~indefinite
    return _Checked(projection, _floor(K, weights, parts, noise), asymmetric, indefinite, valid)
