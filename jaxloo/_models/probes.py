"""Leverages and df estimated from fixed random vectors. docs/estimated-leverages.md has the reasoning."""

import functools
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxloo._contract.costs import Costs
from jaxloo._contract.data import Response
from jaxloo._contract.predictor import Predictor
from jaxloo._contract.smoother import Hat, Loss, Smoother, check_smoother
from jaxloo._core.compiled import jit, prepare
from jaxloo._core.precision import eps
from jaxloo._core.small import NUMPY_NUMBERS, rounded_up
from jaxloo._core.tree import is_concrete, is_numpy, namespace, shifted
from jaxloo._core.types import PyTree
from jaxloo._inputs import check_count, check_memory
from jaxloo._inputs.folds import Folds
from jaxloo._inputs.weights import Weights
from jaxloo._linalg.arithmetic import divide
from jaxloo._linalg.factorisations import solve
from jaxloo._linalg.tolerances import negligible
from jaxloo._models.glm.model import Generalised

_FLOOR_SHARPNESS = 12  # of the smooth floor on 1 − h, which then moves an estimate at twice the floor by under 1e-6
_DEFLATION_FADE = 4  # the power with which deflation's share fades, so that it stays near 1 while df is small
_NEGLIGIBLE_POWER = (
    1.3  # of `negligible`, which leaves about eps^1.6: a little above the square of a residual's rounding
)
_SHIFT_POWER = 1 / 3  # of eps: the Nyström shift's inverse enters squared, and leaves a third of the digits
# A probe's cost in the solver's steps. With several penalties a step is mostly a factorisation, which probes share.
_STEPS_PER_PROBE, _SHARED_STEPS_PER_PROBE = 2, 1 / 8
_ARRAYS_PER_PROBE = 4  # v, (I − H)v, (I − H)²v and the samples


class Probed(Smoother):
    """Asks `solver` only to apply H, never for its diagonal."""

    solver: Smoother  # without its weights and response, which this holds
    probes: Response  # random signs over √w
    shares: Array  # (probes,): ones; a score's derivative in them gives its standard error

    @property
    def whole_solver(self) -> Smoother:
        return self.solver.replace(weights=self.weights, response=self.response)

    def at(self, log_lam: Array) -> "ProbedHat":
        solver = self.whole_solver
        return ProbedHat(
            weights=self.weights,
            response=self.response,
            hat=solver.at(log_lam),
            solver=solver,
            probes=self.probes,
            shares=self.shares / jnp.sum(self.shares),
        )

    @property
    def uses_namespace(self) -> bool:  # type: ignore[override]
        return self.solver.uses_namespace

    def log_lam_range(self) -> tuple[Array, Array]:
        return self.whole_solver.log_lam_range()

    def log_lam_floor(self) -> Array | float:
        return self.solver.log_lam_floor()

    def log_lam_core(self) -> tuple[Array, Array]:
        return self.whole_solver.log_lam_core()

    def predictor(self) -> Predictor:
        return self.whole_solver.predictor()

    def padded(self, rows: int) -> Self:
        solver = self.whole_solver
        if (padded := solver.padded(rows)) is solver:
            return self
        probes = solver.replace(response=self.probes).padded(rows).response
        return self.replace(**vars(padded.data), solver=_bare(padded), probes=probes)

    def unpadded(self, parameters: PyTree) -> PyTree:
        return self.whole_solver.unpadded(parameters)

    @property
    def probe_shares(self) -> Array:
        return self.shares

    def along_axes(self, log_lam: Array) -> Smoother:
        return self.replace(solver=_bare(self.whole_solver.along_axes(log_lam)))

    def taylor_model(self, log_lam: Array) -> Smoother:
        return self.replace(solver=_bare(self.whole_solver.taylor_model(log_lam)))

    @property
    def holds_data_constant(self) -> bool:
        return self.solver.holds_data_constant

    def first_order(self, change: Self) -> Smoother:
        if not jax.tree.leaves(change.replace(shares=None)):
            return shifted(self, change)
        solver = self.whole_solver.first_order(change.whole_solver)
        probes = solver.respond(shifted(self.probes.y, change.probes.y))
        shares = shifted(self.shares, change.shares)
        return self.replace(
            solver=_bare(solver), weights=solver.weights, response=solver.response, probes=probes, shares=shares
        )

    @property
    def lam_symbol(self) -> str:
        return self.solver.lam_symbol

    @property
    def costs(self) -> Costs:
        exact = self.whole_solver.costs
        steps = _STEPS_PER_PROBE if self.penalty_count == 1 else _SHARED_STEPS_PER_PROBE
        return Costs(
            step=exact.step * len(self.shares) * steps,
            footprint=exact.footprint + _ARRAYS_PER_PROBE * self.probes.y.size,
            scan_points=exact.scan_points,
            by_differences=exact.by_differences,
            cheap_leverages=False,
        )


def _deflates(solver: Smoother) -> bool:
    return solver.symmetric and solver.costs.cheap_products


def _bare(solver: Smoother) -> Smoother:
    return solver.replace(weights=None, response=None, index_digest=None)


class ProbedHat(Hat):
    hat: Hat
    solver: Smoother
    probes: Response
    shares: Array

    def residuals(self) -> Array:
        return self.hat.residuals()

    def rss(self) -> Array:
        return self.hat.rss()

    def scale(self) -> Array:
        return self.hat.scale() if self.solver.costs.cheap_products else super().scale()

    def fitted(self) -> Array:
        return self.hat.fitted()

    def parameters(self) -> PyTree:
        return self.hat.parameters()

    def prediction_variances(self, new: PyTree) -> Array:
        return self.hat.prediction_variances(new)

    def coefficient_covariance(self) -> Array:
        return self.hat.coefficient_covariance()

    def column_df(self) -> Array:
        return self.hat.column_df()

    def coefficient_weights(self) -> Array | None:
        return self.hat.coefficient_weights()

    def penalty_df(self, count: int) -> Array:
        return super().penalty_df(count) if count == 1 else self.hat.penalty_df(count)

    def df(self) -> Array:
        return self.weights.count - self.residual_df()

    def residual_df(self) -> Array:
        on_probes = self.hat.on(self.probes)
        plain = on_probes.penalised_rss()
        if not _deflates(self.solver):
            return plain @ self.shares
        n, m = self.weights.count, len(plain)
        deflated = n - _deflated_traces(*on_probes.fitted_products(), n)
        # Deflation helps while a few directions carry H, and hurts once its spectrum is flat.
        mean_leverage = jnp.clip(1 - plain @ self.shares / n, 0, 1)
        blend = (1 - mean_leverage**_DEFLATION_FADE) / (1 + (mean_leverage * n / m) ** _DEFLATION_FADE)
        return (plain + blend * (deflated - plain)) @ self.shares

    @functools.cached_property
    def _complements(self) -> tuple[Array, Array]:
        """The estimate of 1 − hᵢ, and its variance."""
        w, v, m = self.weights.values[:, None], self.probes.y, len(self.shares)
        on_probes = self.hat.on(self.probes)
        u = on_probes.residuals()
        samples, squared = w * v * u, w * u * u
        least = squared @ self.shares
        if self.solver.symmetric:
            # Both terms estimate ((I − H)²)ᵢᵢ. Their difference cancels the noise in rows of high leverage.
            control = squared - w * v * on_probes.residuals_twice(self.solver)
            others = (m * least[:, None] - squared) / (m - 1)  # leaving each probe out keeps this unbiased
            samples += jnp.maximum(1 - others, 0) ** 2 * control
        mean = samples @ self.shares
        variance = (samples - mean[:, None]) ** 2 @ self.shares / (m - 1)
        # 1 − hᵢ is at least ((I − H)²)ᵢᵢ, so a smooth floor at half of that binds only on gross errors.
        floor = jnp.where(least > 0, least / 2, 1)
        excess = jax.nn.softplus(_FLOOR_SHARPNESS * (mean / floor - 1)) / _FLOOR_SHARPNESS
        bounded = floor * (1 + excess) if self.solver.symmetric else mean
        return jnp.where((least <= negligible(mean) ** _NEGLIGIBLE_POWER) | (bounded <= 0), 0, bounded), variance

    def complements(self) -> Array:
        return self._complements[0]

    def loo_losses(self, loss: Loss | None) -> tuple[Array, Array]:
        # Noise in the estimate ĉ of 1 − h inflates a squared residual: to second order, E[1/ĉ²] = (1 + 3·var/c²)/c².
        (r, undefined), (mean, variance) = self.loo_residuals(), self._complements
        inflation = 1 + 3 * divide(variance, mean**2)[:, None]
        return (loss or jnp.square)(r / inflation**0.5), undefined

    def fold_residuals(self, folds: Folds) -> tuple[Array, Array]:
        raise TypeError("fold_cv needs an exact smoother, and this one estimates its leverages.")


def _deflated_traces(VHV: Array, VHHV: Array, n: Array) -> Array:
    """For each probe, the trace of the Nyström approximation from the others, plus its estimate of the rest."""
    shift = eps(VHV) ** _SHIFT_POWER * n
    identity = jnp.eye(len(VHV), dtype=VHV.dtype)
    P = solve(VHV + shift * identity, identity)
    PB = P @ VHHV
    return jnp.trace(PB) + (1 - jnp.sum(PB * P, axis=1)) / jnp.diagonal(P) - shift


def read_probes(key: object, probes: object) -> int:
    is_key = isinstance(key, jax.Array | np.ndarray) and (
        (jnp.issubdtype(key.dtype, jax.dtypes.prng_key) and key.shape == ())
        or (key.dtype == np.uint32 and key.ndim == 1)
    )
    if not is_key:
        raise TypeError(f"key must be one JAX random key, such as jax.random.key(0), but is {key!r}.")
    return check_count("probes", probes, 2)


def check_probe_memory(solver: Smoother, count: int, width: int = 0) -> None:
    """A score holds a few arrays of rows (or `width` coefficients) by probes; deflation, of probes by probes."""
    needed = _ARRAYS_PER_PROBE * count * (len(solver.response.y) + width + count * _deflates(solver))
    check_memory(f"probes={count}", needed, solver.dtype, "Use fewer; 64 are usually enough.", solver.response.y)


def draw_signs(key: Array, weights: Weights, count: int) -> Array:
    """(n, count). Rows are drawn by a rounded-up count, so a new n seldom compiles a new draw."""
    n = len(weights.values)
    bits = namespace(weights).asarray(jax.random.bits(key, (rounded_up(n), count), jnp.uint8))[:n] & 1
    return 2 * bits.astype(weights.values.dtype) - 1


def draw_probes(key: Array, weights: Weights, count: int) -> Array:
    """Random signs over √w."""
    xp = namespace(weights)
    return draw_signs(key, weights, count) / xp.sqrt(xp.where(weights.counted, weights.values, np.inf))[:, None]


def probed(solver: Smoother, probes: Response) -> Probed:
    return Probed(
        **vars(solver.data),
        penalty_shape=solver.penalty_shape,
        penalty_names=solver.penalty_names,
        solver=_bare(solver),
        probes=probes,
        shares=np.ones(probes.y.shape[1], probes.y.dtype),  # type: ignore[arg-type]
    )


def hutchinson(smoother: Smoother, *, key: Array, probes: int = 64) -> Smoother:
    """The same smoother, with leverages and df estimated from that many random vectors.

    The vectors stay fixed, so scores are smooth in λ. `loo` is corrected for their noise, and
    `probe_error` gives what is left of it. This saves the pass for the leverages, not the factorisation.
    For random signs v, the mean of vᵀHv estimates df, and that of vᵢ(Hv)ᵢ estimates hᵢ.

    Args:
        smoother: an exact one.
        key: a JAX random key.
        probes: the number of vectors, at least 2.

    Returns:
        A smoother with the same fit. `fold_cv` and `reml` refuse it.

    >>> import jax
    >>> import jaxloo as jl
    >>> exact = jl.whittaker([0, 3, 1, 4], order=1)
    >>> estimated = jl.hutchinson(exact, key=jax.random.key(0))
    >>> round(float(jl.df(exact, 0.0)), 1), round(float(jl.df(estimated, 0.0)), 1)
    (2.2, 2.2)

    References:
        Hutchinson (1990), A stochastic estimator of the trace of the influence matrix for Laplacian smoothing
        splines, Communications in Statistics - Simulation and Computation 19, 433–450.
    """
    check_smoother(smoother)
    if smoother.probe_shares is not None:
        raise TypeError("smoother already estimates its leverages; pass the exact one.")
    smoother, count = smoother.prepared(), read_probes(key, probes)
    check_probe_memory(smoother, count)
    if isinstance(smoother, Generalised):
        return smoother.probed(prepare(draw_signs, key, smoother.weights, count=count))
    small = is_numpy(smoother) and is_concrete(key) and count * len(smoother.response.y) < NUMPY_NUMBERS
    stage = _respond_to_probes if small else _compiled_response
    return probed(smoother, prepare(stage, smoother, key, count=count))


@np.errstate(all="ignore")
def _respond_to_probes(smoother: Smoother, key: Array, count: int) -> Response:
    return smoother.respond(draw_probes(key, smoother.weights, count))


_compiled_response = jit("count")(_respond_to_probes)
