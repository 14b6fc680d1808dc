"""Kernel ridge regression, with one kernel or several."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .. import inputs, lapack
from ..float32 import check_not_flattened
from ..host import stage
from ..linalg import divide, norms, repair_if
from ..precision import cast, eps, jit, prepare
from ..smoother import Response, Smoother, Weights, WithCoefficients, observe, weigh
from ..svd import graded_svd
from ..tree import Tree, is_concrete, static
from .basis import Basis, spanned_by
from .dual import decompose
from .engine import Engine
from .first_order import FirstOrderHat
from .penalties import Owners, owners_of
from .projected import Model, Projected, ProjectedHat
from .reduced import reduced
from .spectral import Filter, spectral

_EVEN_WEIGHTS = 1e4  # beyond this ratio, the weighted kernel's small eigenvalues need the careful route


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


class Kernels(Model):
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
    floor: Array  # (k,): below this log λ, rounding in the kernel shows in the fit
    strict: bool = static()  # whether the kernel was decomposed in float32, so that it shows too much

    def at(self, log_lam: Array) -> ProjectedHat:
        return super().at(jnp.where(jnp.any(log_lam < self.floor - 1e-3), jnp.nan, log_lam) if self.strict else log_lam)

    def log_lam_range(self) -> tuple[Array, Array]:
        low, high = super().log_lam_range()
        return jnp.maximum(low, self.floor), high

    @property
    def scan_points(self) -> int:
        return 64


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
    intercept, index = inputs.check_flag("intercept", intercept), inputs.index_digest(y, weights)
    kernels, y, weights, incomplete = inputs.read_kernels(K, y, weights)
    n, shape = kernels.shape[-1], kernels.shape[:-2]
    dtype = inputs.float_type(kernels, y, weights=weights)
    given_eps = eps(kernels) if jnp.issubdtype(kernels.dtype, jnp.floating) else 2.0**-52
    kernels, y, weights = (inputs.own(array, dtype) for array in (kernels, y, weights))
    row_weights = prepare(weigh, weights, rows=n, dtype=dtype)
    check_not_flattened({"y": y}, row_weights)

    count = (shape or (1,))[0]
    owners = owners_of(np.repeat(np.arange(count), n), count)
    found = prepare(_decompose, kernels, row_weights, owners, intercept=intercept)
    response, floor, faults = prepare(
        _respond, kernels, y, row_weights, found, intercept=intercept, given_eps=given_eps
    )
    if is_concrete(faults) and faults["asymmetric"]:
        raise ValueError("K is not symmetric; pass the kernel between the training rows and themselves.")
    if is_concrete(faults) and faults["indefinite"]:
        raise ValueError("K is not positive semi-definite, so it is not a kernel; check its formula.")
    strict = found.ratio.dtype == np.float32
    if dtype == np.float32 and not strict:
        found, response, floor = (prepare(cast, part, dtype=dtype) for part in (found, response, floor))
    return KernelSmoother(
        weights=row_weights,
        response=response,
        valid=faults["none"],
        one_target=y.ndim == 1,
        penalty_shape=shape,
        basis=found.basis,
        engine=found.engine,
        model=Kernels(K=kernels),
        intercept=intercept,
        floor=floor,
        strict=strict,
    ).with_rows(incomplete, index)


def _decompose(K: Array, weights: Weights, owners: Owners, intercept: bool) -> Decomposition:
    # A kernel's spectrum usually falls below float32's resolution, so float64 is used where it can be.
    K, weights = cast((K, weights), np.float64) if is_concrete((K, weights)) else lax.stop_gradient((K, weights))
    if owners.count > 1:
        return _from_roots(K, weights, owners, intercept)
    found, uneven = _one_kernel(K, weights, intercept)
    return repair_if(uneven, lambda: _from_roots(K, weights, owners, intercept), found) if weights.given else found


def _visible(values: Array) -> Array:
    return jnp.where(values > 4 * eps(values) * values[..., -1:], values, 0)


def _one_penalty(
    s2: Array, penalised: Array, alive: Array, weights: Weights, intercept: bool, ratio: Array
) -> Decomposition:
    basis, _ = spanned_by(penalised[:, :0], penalised, alive, jnp.zeros((), int), weights, intercept)
    engine = spectral(jnp.log(s2), alive, penalised[:, :0])
    return Decomposition(basis=basis, engine=engine, largest=jnp.max(s2, keepdims=True), ratio=ratio)


@stage("intercept")
def _one_kernel(K: Array, weights: Weights, intercept: bool) -> tuple[Decomposition, Array]:
    K = K.reshape(K.shape[-2:])
    return _from_spectrum(K, decompose(K, weights, intercept), weights, intercept)


@jit("intercept")
def _from_spectrum(
    K: Array, spectrum: tuple[Array, Array, Array], weights: Weights, intercept: bool
) -> tuple[Decomposition, Array]:
    (s2, penalised, alive), w = spectrum, weights.values
    # Removing the intercept leaves rounding the size of the whole kernel.
    size = jnp.maximum(s2[-1:], w @ K @ w / weights.total)
    ratio = divide(jnp.min(jnp.where(alive, s2, size)), size, otherwise=0.0) - (jnp.min(jnp.diagonal(K)) < 0)
    found = _one_penalty(jnp.where(s2 > 4 * eps(K) * size, s2, 0), penalised, alive, weights, intercept, ratio)
    return found.replace(largest=size), jnp.max(w) > _EVEN_WEIGHTS * jnp.min(jnp.where(weights.counted, w, jnp.inf))


@jit("intercept")
def _from_roots(K: Array, weights: Weights, owners: Owners, intercept: bool) -> Decomposition:
    """Ridge regression on the kernels' square roots, in a basis for all the counted rows."""
    n, root_w = len(weights.values), jnp.sqrt(weights.values)
    values, vectors = jax.vmap(lapack.eigh)(K.reshape(-1, n, n))
    ratio = divide(values[:, 0], jnp.max(jnp.abs(values), axis=1))
    roots = jnp.concatenate(list(vectors * jnp.sqrt(_visible(values))[:, None]), axis=1)

    order, alive = jnp.argsort(-root_w), jnp.arange(n) < weights.count - intercept
    Q = jnp.eye(n, dtype=K.dtype)
    if intercept:
        Q = jnp.roll(lapack.qr(root_w[order, None], mode="complete")[0], -1, axis=1)
    Q = Q[jnp.argsort(order)] * alive
    R, penalised = Q.T @ (root_w[:, None] * roots), divide(Q, root_w[:, None])
    largest = values[:, -1] * jnp.nanmedian(jnp.where(weights.counted, weights.values, jnp.nan))
    if owners.count == 1:
        _, s, ut = graded_svd(R.T)
        return _one_penalty(s**2, penalised @ ut.T * alive, alive, weights, intercept, ratio).replace(largest=largest)
    basis, _ = spanned_by(penalised[:, :0], penalised, alive, jnp.zeros((), int), weights, intercept)
    reach = norms(R, 0)
    engine = reduced(R, alive, owners, None, reach, divide(1.0, reach), jnp.ones((), K.dtype), dual=True)
    return Decomposition(basis=basis, engine=engine, largest=largest, ratio=ratio)


@jit("intercept", "given_eps")
def _respond(
    K: Array, y: Array, weights: Weights, found: Decomposition, intercept: bool, given_eps: float
) -> tuple[Response, Array, dict[str, Array]]:
    response, observed = observe(y, weights)
    summary = found.basis.project(*cast(lax.stop_gradient((response.y, weights)), found.ratio.dtype), intercept).summary
    noise = max(given_eps, eps(found.ratio))
    margin = 30 if noise > 1e-10 else 1e4
    floor = jnp.where(found.ratio > margin * noise, -jnp.inf, jnp.log(margin * noise * found.largest))
    K = jax.lax.stop_gradient(K)
    asymmetric = jnp.any(jnp.max(jnp.abs(K - K.mT), (-2, -1)) > noise**0.55 * jnp.max(jnp.abs(K), (-2, -1)))
    indefinite = jnp.any(found.ratio < -(noise**0.55))
    none = observed & jnp.all(jnp.isfinite(K)) & ~asymmetric & ~indefinite
    return response.replace(summary=summary), floor, {"asymmetric": asymmetric, "indefinite": indefinite, "none": none}
