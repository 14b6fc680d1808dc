"""Kernel ridge regression, with one kernel or several."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxloo import _inputs as inputs
from jaxloo._contract.costs import Costs
from jaxloo._contract.data import Data, observe
from jaxloo._contract.predictor import WithCoefficients
from jaxloo._contract.smoother import Smoother
from jaxloo._core.compiled import jit, prepare
from jaxloo._core.control import repair_if
from jaxloo._core.precision import cast, eps
from jaxloo._core.tree import Tree, is_concrete, static
from jaxloo._inputs.weights import Weights
from jaxloo._linalg.arithmetic import divide, norms, squares
from jaxloo._linalg.host import stage
from jaxloo._linalg.svd import finished, svd_by_eigh
from jaxloo._linalg.tolerances import negligible
from jaxloo._models.dense.basis import Basis, Projection, spanned_by
from jaxloo._models.dense.dual import decompose, graded_eigh
from jaxloo._models.dense.engine import Engine
from jaxloo._models.dense.first_order import FirstOrderHat
from jaxloo._models.dense.floor import Floor
from jaxloo._models.dense.penalties import Owners, owners_of
from jaxloo._models.dense.projected import Parametrisation, Projected, ProjectedHat
from jaxloo._models.dense.reduced import reduced
from jaxloo._models.dense.spectral import Filter, spectral

_EVEN_WEIGHTS = 1e4  # beyond this ratio, the weighted kernel's small eigenvalues need the careful route
# How many times a kernel's rounding λ must be:
_FLOAT64_MARGIN = 1e4  # for a search to see four digits of the score
_NARROW_MARGIN = 30  # the same for float32 entries, which round far more finely than the largest eigenvalue
_FLOAT32_MARGIN = 700  # for a score computed in float32 to be within 1e-3, as measured


class KernelPredictor(WithCoefficients):
    shape: tuple[int, ...] = static()  # of one row of the cross-kernel: (n,) or (k, n)

    def read(self, new: Any) -> Any:
        cross = inputs.read_numbers("new", new)
        if cross.ndim != len(self.shape) + 1 or (*cross.shape[:-2], cross.shape[-1]) != self.shape:
            wanted = ", ".join(map(str, (*self.shape[:-1], "rows", self.shape[-1])))
            raise ValueError(
                f"new must be the kernel between new and old rows, of shape ({wanted}), but has {cross.shape}."
            )
        inputs.check_finite("new", cross)
        return cross

    def predict(self, parameters: Any, new: Array) -> Array:
        terms = new.astype(parameters["coef"].dtype) @ parameters["coef"]
        return jnp.sum(terms.reshape(-1, *terms.shape[-2:]), axis=0) + parameters["intercept"]


class Kernels(Parametrisation):
    K: Array  # (n, n) or (k, n, n)

    def predictor(self) -> KernelPredictor:
        return KernelPredictor(shape=self.K.shape[:-1])

    def predict_own_rows(self, parameters: Any) -> Array:
        return self.predictor().predict(parameters, self.K)

    def parameters(self, hat: ProjectedHat) -> dict[str, Array]:
        """Kernel k has the dual coefficients We/λₖ."""
        exact, shrinkage = hat.exact if isinstance(hat, FirstOrderHat) else hat, hat.shrinkage
        log_lam, e = getattr(shrinkage, "log_lam", hat.log_lam).reshape(-1, 1, 1), hat.residuals()
        coef = hat.weights.values[:, None] * e * jnp.exp(-jnp.where(log_lam > -jnp.inf, log_lam, jnp.inf))
        if isinstance(shrinkage, Filter):  # at λ = 0 that is 0/0, whose limit interpolates
            interpolating = divide(exact.projection.z, jnp.exp(shrinkage.engine.log_s2)[:, None])
            coef += (log_lam == -jnp.inf) * hat.weights.values[:, None] * (hat.basis.penalised @ interpolating)
        parameters = {"coef": coef.reshape(*self.K.shape[:-1], -1), "intercept": jnp.zeros_like(e[0])}
        if hat.intercept:
            rest = hat.response.y - e - self.predict_own_rows(parameters)
            parameters["intercept"] = hat.weights.values @ rest / hat.weights.total
        return parameters

    def penalty_df(self, hat: ProjectedHat, count: int) -> Array:
        if count == 1:
            return hat.df()[None]
        weighted = hat.weights.values[:, None] * hat.basis.penalised
        return jnp.exp(-hat.log_lam) * jnp.sum(self.K * (weighted @ hat.shrinkage.removed(weighted.T)), axis=(1, 2))

    def response_to(self, change: Self, hat: ProjectedHat) -> tuple[None, Array | None]:
        if change.K is None:
            return None, None
        n, q = len(hat.weights.values), hat.basis.free.shape[1]
        dG = jnp.tensordot(jnp.exp(-hat.log_lam), change.K.reshape(-1, n, n), 1)
        removed = hat.shrinkage.removed((hat.weights.values[:, None] * hat.basis.penalised).T)
        S = removed @ dG @ removed.T
        return None, jnp.pad((S + S.T) / 2, (q, 0))


class KernelSmoother(Projected):
    @property
    def costs(self) -> Costs:
        return super().costs._replace(scan_points=64)


class Decomposition(Tree):
    basis: Basis
    engine: Engine
    largest: Array  # (k,): each kernel's largest weighted eigenvalue, roughly
    ratio: Array  # (k,): its smallest eigenvalue over its largest


def kernel_ridge(K: Any, y: Any, *, weights: Any = None, intercept: bool = False) -> Smoother:
    """Kernel ridge regression: H = G(G + W⁻¹)⁻¹ with G = ΣKₖ/λₖ. No jitter is added.

    The fit predicts from the kernel between new and old rows, (rows, n) or (k, rows, n). Its `.coef` are
    the dual coefficients, (n,) or (k, n).

    Args:
        K: a symmetric, positive semi-definite kernel (n, n), which may be singular, or k of them.
        y, weights, intercept: as for `ols`.
    """
    intercept = inputs.check_flag("intercept", intercept)
    kernels, given, incomplete = inputs.read_kernels(K, y, weights)
    data = observe(given, kernels, incomplete=incomplete)
    n, shape, dtype = kernels.shape[-1], kernels.shape[:-2], data.dtype
    given_eps = eps(kernels) if jnp.issubdtype(kernels.dtype, jnp.floating) else 2.0**-52
    kernels = inputs.own(kernels, dtype)

    count = (shape or (1,))[0]
    owners = owners_of(np.repeat(np.arange(count), n), count)
    found = prepare(_decompose, kernels, data.weights, owners, intercept=intercept)
    summary, floor, faults = prepare(_respond, kernels, data, found, intercept=intercept, given_eps=given_eps)
    if is_concrete(faults) and faults["asymmetric"]:
        raise ValueError("K is not symmetric; pass the kernel between the training rows and themselves.")
    if is_concrete(faults) and faults["indefinite"]:
        raise ValueError("K is not positive semi-definite, so it is not a kernel; check its formula.")
    if dtype != found.ratio.dtype == np.float64:
        found, summary, floor = (prepare(cast, part, dtype=dtype) for part in (found, summary, floor))
    return KernelSmoother(
        **vars(data.with_summary(summary, faults["none"])),
        penalty_shape=shape,
        basis=found.basis,
        engine=found.engine,
        model=Kernels(K=kernels),
        intercept=intercept,
        floor=floor,
    )


def _decompose(K: Array, weights: Weights, owners: Owners, intercept: bool) -> Decomposition:
    # A kernel's spectrum usually falls below float32's resolution, so float64 is used where it can be.
    K, weights = cast((K, weights), np.float64) if is_concrete((K, weights)) else lax.stop_gradient((K, weights))
    if owners.count > 1:
        return _from_roots(K, weights, owners, intercept)
    found, uneven = _one_kernel(K, weights, intercept)
    return repair_if(uneven, lambda: _from_roots(K, weights, owners, intercept), found) if weights.given else found


def _visible(values: Array, size: Array) -> Array:
    """Eigenvalues, with those that are rounding set to zero."""
    rounding = 4 * eps(values) * size
    if values.dtype == jnp.float32:
        # `graded_eigh` does better. Rounding raises eigenvalues as far as it lowers them, so the lowest shows how far.
        rounding = jnp.minimum(rounding, -jnp.min(values, axis=-1, keepdims=True, initial=0))
    return jnp.where(values > rounding, values, 0)


def _one_penalty(
    s2: Array, penalised: Array, active: Array, weights: Weights, intercept: bool, ratio: Array
) -> Decomposition:
    basis, _ = spanned_by(penalised[:, :0], penalised, active, jnp.zeros((), int), weights, intercept)
    engine = spectral(jnp.log(s2), active, penalised[:, :0])
    return Decomposition(basis=basis, engine=engine, largest=jnp.max(s2, keepdims=True), ratio=ratio)


@stage("intercept")
def _one_kernel(K: Array, weights: Weights, intercept: bool) -> tuple[Decomposition, Array]:
    K = K.reshape(K.shape[-2:])
    return _from_spectrum(K, decompose(K, weights, intercept, graded=True), weights, intercept)


@jit("intercept")
def _from_spectrum(
    K: Array, spectrum: tuple[Array, Array, Array], weights: Weights, intercept: bool
) -> tuple[Decomposition, Array]:
    (s2, penalised, active), w = spectrum, weights.values
    # Removing the intercept leaves rounding the size of the whole kernel.
    size = jnp.maximum(s2[-1:], w @ K @ w / weights.total)
    ratio = divide(jnp.min(jnp.where(active, s2, size)), size, otherwise=0.0) - (jnp.min(jnp.diagonal(K)) < 0)
    found = _one_penalty(_visible(s2 * active, size), penalised, active, weights, intercept, ratio)
    return found.replace(largest=size), jnp.max(w) > _EVEN_WEIGHTS * jnp.min(jnp.where(weights.counted, w, jnp.inf))


def _reflection(v: Array) -> Array:
    """Householder's orthogonal matrix whose first column is along v, which has no negative entry."""
    normal = (v / norms(v, 0)).at[0].add(1)
    return jnp.eye(len(v), dtype=v.dtype) - jnp.outer(normal, normal / normal[0])


@jit("intercept")
def _from_roots(K: Array, weights: Weights, owners: Owners, intercept: bool) -> Decomposition:
    """Ridge regression on the kernels' square roots, in a basis for all the counted rows."""
    n, root_w = len(weights.values), jnp.sqrt(weights.values)
    values, vectors = jax.vmap(graded_eigh)(K.reshape(-1, n, n))
    ratio = divide(values[:, 0], jnp.max(jnp.abs(values), axis=1))
    visible = _visible(values, values[:, -1:])
    # One kernel's SVD needs full rank. What this adds is far below rounding, and is taken out again.
    squared = jnp.maximum(visible, negligible(K) * values[:, -1:]) if owners.count == 1 else visible
    roots = jnp.concatenate(list(vectors * jnp.sqrt(squared)[:, None]), axis=1)

    order, active = jnp.argsort(-root_w), jnp.arange(n) < weights.count - intercept
    Q = jnp.eye(n, dtype=K.dtype)
    if intercept:
        Q = jnp.roll(_reflection(root_w[order]), -1, axis=1)
    Q = Q[jnp.argsort(order)] * active
    R, penalised = Q.T @ (root_w[:, None] * roots), divide(Q, root_w[:, None])
    largest = values[:, -1] * jnp.nanmedian(jnp.where(weights.counted, weights.values, jnp.nan))
    if owners.count == 1:
        u, s, vt = finished(svd_by_eigh(R, active)[0], active)
        s2 = jnp.where(squares(vt * (visible > 0), 1) > 0.5, s**2, 0)
        return _one_penalty(s2, penalised @ u * active, active, weights, intercept, ratio).replace(largest=largest)
    basis, _ = spanned_by(penalised[:, :0], penalised, active, jnp.zeros((), int), weights, intercept)
    reach = norms(R, 0)
    engine = reduced(R, active, owners, None, reach, divide(1.0, reach), jnp.ones((), K.dtype), dual=True)
    return Decomposition(basis=basis, engine=engine, largest=largest, ratio=ratio)


def _floor(K: Array, weights: Weights, found: Decomposition, noise: float) -> Floor:
    """`noise` is the relative rounding of K's entries or of its decomposition, whichever is the coarser."""
    strict = found.ratio.dtype == np.float32
    if strict:
        typical_row = norms((jnp.sqrt(jnp.outer(weights.values, weights.values)) * K).reshape(len(found.ratio), -1), 1)
        least = _FLOAT32_MARGIN * eps(found.ratio) * typical_row / jnp.sqrt(weights.count)
    else:
        least = (_FLOAT64_MARGIN if noise <= eps(found.ratio) else _NARROW_MARGIN) * noise * found.largest
    clear = found.ratio * found.largest > least
    return Floor(log_lam=jnp.where(clear, -jnp.inf, jnp.log(least)), serves_zero=jnp.all(clear), strict=strict)


@jit("intercept", "given_eps")
def _respond(
    K: Array, data: Data, found: Decomposition, intercept: bool, given_eps: float
) -> tuple[Projection, Floor, dict[str, Array]]:
    response, weights = data.response, data.weights
    summary = found.basis.project(*cast(lax.stop_gradient((response.y, weights)), found.ratio.dtype), intercept).summary
    noise = max(given_eps, eps(found.ratio))
    K = lax.stop_gradient(K)
    floor = _floor(K, lax.stop_gradient(weights), found, noise)
    asymmetric = jnp.any(jnp.max(jnp.abs(K - K.mT), (-2, -1)) > noise**0.55 * jnp.max(jnp.abs(K), (-2, -1)))
    indefinite = jnp.any(found.ratio < -(noise**0.55))
    none = data.valid & jnp.all(jnp.isfinite(K)) & ~asymmetric & ~indefinite
    return summary, floor, {"asymmetric": asymmetric, "indefinite": indefinite, "none": none}
