"""A smoother that applies H by solving (XᵀWX + ΣλₖSₖ)β = XᵀWy, with X centred implicitly."""

import functools
import math
from typing import ClassVar, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from jaxloo._contract.costs import Costs
from jaxloo._contract.data import Response
from jaxloo._contract.predictor import Predictor, WithCoefficients
from jaxloo._contract.smoother import Hat, Smoother
from jaxloo._core.chunks import CHUNK_NUMBERS
from jaxloo._core.precision import eps
from jaxloo._core.tree import Tree, shifted, static
from jaxloo._core.types import ArrayLike
from jaxloo._inputs import Names, by_name
from jaxloo._inputs.weights import Weights
from jaxloo._linalg.arithmetic import squares
from jaxloo._models.iterative import krylov
from jaxloo._models.iterative.operators import Function, Operator, read_operator

_KEPT_NUMBERS = 2**27  # Lanczos vectors are kept while they take no more than this
_SCORE_ERROR = 1e-5  # relative: what an unfinished Lanczos run may put on a sum of squares
_SOLVED_MARGIN = 10  # a residual this far below `krylov.tolerance` counts as solved at any λ
_LEAST_RSS = 1e3  # eps of the total, from which it is found by subtraction: that leaves it three digits
_LANCZOS_SCAN, _SOLVING_SCAN = 48, 8  # a point of a scan costs a tridiagonal solve, or else a whole iteration


def fitted_intercept(block: Array, weights: Weights, intercept: bool) -> Array:
    """Each column's weighted mean, or zero."""
    return weights.values @ block / weights.total if intercept else jnp.zeros_like(block[0])


def centred(block: Array, weights: Weights, intercept: bool) -> Array:
    return block - fitted_intercept(block, weights, intercept)[None]


class Prepared(Tree):
    level: Array  # y's weighted mean, or zero
    total: Array  # Σw(y − level)²
    right: Array  # XᵀW(y − level)
    lanczos: krylov.Lanczos | None


class OperatorPredictor(WithCoefficients):
    coef_shape: tuple[int, ...] = static()
    dtype: np.dtype = static()
    column_names: Names = static()

    has_errors: ClassVar[bool] = False

    def read(self, new: ArrayLike) -> Operator:
        new = by_name(new, self.column_names)
        operator, width = read_operator("new", new, self.coef_shape, self.dtype), int(np.prod(self.coef_shape))
        if operator.shape[1] != width:
            raise ValueError(f"new must have shape (rows, {width}), but has shape {operator.shape}.")
        return operator

    def predict(self, parameters: dict[str, Array], new: Operator) -> Array:
        coef = parameters["coef"]
        return new.apply(coef.reshape(-1, coef.shape[-1])) + parameters["intercept"][None]


class Iterative(Smoother):
    X: Operator
    penalties: tuple[Operator, ...] | None  # None is ridge
    preconditioner: Partial | None
    diagonals: Array  # (1 + k, p): of XᵀWX and the penalties, or their estimated means
    ends: Array  # (2, k)
    coef_shape: tuple[int, ...] = static()
    intercept: bool = static()
    max_iterations: int = static()
    shares_krylov: bool = static()  # whether one Lanczos run serves every λ
    names: Names = static()

    def centre(self, block: Array) -> Array:
        return centred(block, self.weights, self.intercept)

    def normal(self, block: Array) -> Array:
        return self.X.transpose(self.weights.values[:, None] * self.centre(self.X.apply(block)))

    def respond(self, y: Array) -> Response:
        w, deviations = self.weights.values[:, None], self.centre(self.centre(y))  # twice, for a mean far from zero
        right, run = self.X.transpose(w * deviations), None
        if self.shares_krylov:
            keep = self.max_iterations * right.size <= _KEPT_NUMBERS
            constant = lax.stop_gradient(self)
            run = krylov.lanczos(
                constant.normal, lax.stop_gradient(right), jnp.exp(constant.ends[0, 0]), self.max_iterations, keep
            )
        level, total = fitted_intercept(y, self.weights, self.intercept), jnp.sum(w * deviations**2, axis=0)
        return Response(y=y, summary=Prepared(level=level, total=total, right=right, lanczos=run))

    def at(self, log_lam: Array) -> "IterativeHat":
        # A factor of √eps beyond its range, a penalty is as good as zero or infinite, and the solves stay finite.
        margin = -math.log(eps(log_lam)) / 2
        low, high = self.ends[0] - margin, self.ends[1] + margin
        bounded = jnp.where(log_lam < low, low, jnp.where(log_lam > high, high, log_lam))
        return IterativeHat(weights=self.weights, response=self.response, solver=self, lam=jnp.exp(bounded))

    def log_lam_range(self) -> tuple[Array, Array]:
        return self.ends[0], self.ends[1]

    def predictor(self) -> Predictor:
        return OperatorPredictor(coef_shape=self.coef_shape, dtype=np.dtype(self.dtype), column_names=self.names)

    @property
    def holds_data_constant(self) -> bool:
        return self.shares_krylov

    def first_order(self, change: Self) -> Smoother:
        moved = shifted(self, change).replace(shares_krylov=False)
        return moved.replace(response=moved.respond(moved.response.y).replace(missing=self.response.missing))

    @property
    def costs(self) -> Costs:
        scan_points = _LANCZOS_SCAN if self.shares_krylov else _SOLVING_SCAN
        return Costs(step=np.inf, footprint=CHUNK_NUMBERS, scan_points=scan_points, cheap_products=False)


class Projected(NamedTuple):
    """The solution in the Lanczos basis. It is NaN if that basis is too small."""

    coef: Array
    penalised_rss: Array
    rss: Array


class IterativeHat(Hat):
    solver: Iterative
    lam: Array

    def _penalty(self, block: Array) -> Array:
        if self.solver.penalties is None:
            return self.lam[0] * block
        return sum(lam * S.apply(block) for lam, S in zip(self.lam, self.solver.penalties, strict=True))  # type: ignore[return-value]

    def _solve(self, right: Array) -> Array:
        solver, lam = self.solver, lax.stop_gradient(self.lam)

        def precondition(block: Array) -> Array:
            if solver.preconditioner is None:
                diagonal = lax.stop_gradient(solver.diagonals[0] + lam @ solver.diagonals[1:])
                return block / jnp.where(diagonal > 0, diagonal, 1)[:, None]
            given = Partial(solver.preconditioner, solver.user_shape(lam))
            return Function(shape=(len(block),) * 2, function=given, coef_shape=solver.coef_shape).apply(block)

        return krylov.solve(lambda v: solver.normal(v) + self._penalty(v), right, precondition, solver.max_iterations)

    @functools.cached_property
    def _projected(self) -> Projected:
        prepared, lam = self.response.summary, self.lam[0]
        x = prepared.lanczos.solve(lam)
        penalised = prepared.total - prepared.lanczos.norm * x[0]
        rss = penalised - lam * squares(x, 0)
        # With residual r, the sums of squares are off by at most about r²/λ; and they are differences.
        r = prepared.lanczos.residual(x)
        solved = (r**2 / lam <= _SCORE_ERROR * rss) | (
            r <= krylov.tolerance(x) / _SOLVED_MARGIN * prepared.lanczos.norm
        )
        trusted = jnp.where(solved & (rss >= _LEAST_RSS * eps(x) * prepared.total), 1, jnp.nan)
        return Projected(x * trusted[None], penalised * trusted, rss * trusted)

    @property
    def _has_vectors(self) -> bool:
        return self.response.summary.lanczos is not None and self.response.summary.lanczos.vectors is not None

    @functools.cached_property
    def _coef(self) -> Array:
        prepared = self.response.summary
        return prepared.lanczos.expand(self._projected.coef) if self._has_vectors else self._solve(prepared.right)

    def residuals(self) -> Array:
        deviations = self.response.y - self.response.summary.level[None]
        return self.solver.centre(deviations - self.solver.X.apply(self._coef))

    def complements(self) -> Array:
        raise TypeError("An iterative solver has no exact leverages; `matrix_free` estimates them from probes.")

    def residuals_twice(self, smoother: Smoother) -> Array:
        # XᵀWe = λSβ, so the residuals' own coefficients solve the same system with that on the right.
        if self._has_vectors:
            run = self.response.summary.lanczos
            again = run.expand(run.solve(self.lam[0], self.lam[0] * self._projected.coef))
        else:
            again = self._solve(self._penalty(self._coef))
        return self.residuals() - self.solver.centre(self.solver.X.apply(again))

    def rss(self) -> Array:
        return super().rss() if self.response.summary.lanczos is None else self._projected.rss

    def penalised_rss(self) -> Array:
        prepared = self.response.summary
        if prepared.lanczos is not None:
            return self._projected.penalised_rss
        return prepared.total - jnp.sum(prepared.right * self._coef, axis=0)

    def parameters(self) -> dict[str, Array]:
        solver, coef = self.solver, self._coef
        intercept = self.response.summary.level - fitted_intercept(solver.X.apply(coef), self.weights, solver.intercept)
        return {"coef": coef.reshape(*solver.coef_shape, -1), "intercept": intercept}
