"""A model with a family at one λ. Its last Newton step is a linear smoother, which gives the leverages."""

import functools
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import numpy as np
from jax import Array

from jaxloo._contract.data import Response
from jaxloo._contract.family import Family
from jaxloo._contract.smoother import Deletion, Hat, Loss
from jaxloo._core.precision import eps
from jaxloo._core.tree import is_numpy
from jaxloo._core.types import PyTree
from jaxloo._inputs.folds import Folds
from jaxloo._linalg.arithmetic import divide, masked, squares
from jaxloo._linalg.factorisations import inverted, solve
from jaxloo._linalg.tolerances import RANK_ULPS
from jaxloo._models.dense.hat import Parameters, ProjectedHat
from jaxloo._models.glm import newton
from jaxloo._models.glm.folds import fold_shifts
from jaxloo._models.glm.levels import LevelProblem
from jaxloo._models.glm.problem import Mode, Problem
from jaxloo._models.glm.span import Span

# One step sees only the rows that have curvature. It cannot tell how a refit would move the boundary among the others
# once the mean curvature is below the first share of the null model's, and under the second share of the rows hold it.
_SEPARATED, _FEW_ROWS = 0.01, 0.25
_VISIBLE_ROUNDING = 1e-4  # in J⁻¹; a search should stop here, well before the fit is refused


class FamilyHat(Hat):
    """It has one target. Here g and c include the weights, and Σ = HJ⁻¹ is the covariance of the coordinates."""

    gaussian: ProjectedHat  # at the same λ over the typical curvature
    problem: Problem
    mode: Mode
    log_unit: Array  # the log of that curvature

    @property
    def family(self) -> Family:
        return self.problem.family

    @functools.cached_property
    def v(self) -> Array:
        return newton.with_derivatives(self.problem, self.mode)

    @functools.cached_property
    def z(self) -> Array:
        return self.problem.z_of(self.v)

    @functools.cached_property
    def eta(self) -> Array:
        return self.problem.link(self.z)

    @functools.cached_property
    def slopes(self) -> tuple[Array, Array]:
        return self.problem.slopes(self.eta)

    @functools.cached_property
    def gram(self) -> PyTree:
        return self.mode.gram if is_numpy(self.v) else self.problem.gram(self.slopes[1])

    @functools.cached_property
    def jacobian(self) -> Array:
        return self.problem.jacobian(self.gram)

    @functools.cached_property
    def newton(self) -> Array:
        """J⁻¹."""
        return self.mode.inverse if is_numpy(self.v) else inverted(self.jacobian)

    @functools.cached_property
    def covariance(self) -> Array:
        return self.problem.keep(self.newton)

    @functools.cached_property
    def variances(self) -> Array:
        """q, (n, m, m)."""
        return self.problem.variances(self.gram, self.covariance)

    # The fit.

    def _shown(self, eta: Array) -> Array:
        """η as users see it, from one that includes the offset."""
        offset, contrasts = self.response.offset, self.family.contrasts.astype(eta.dtype)
        link = eta @ contrasts
        return link if offset is None or not self.family.has_classes else link + offset[..., 0].mean(1, keepdims=True)

    def _by_target(self, array: Array) -> Array:
        """A result for each class is one target's."""
        return array[..., None] if self.family.has_classes else array

    @functools.cached_property
    def _parameters(self) -> Parameters:
        """The Gaussian smoother's, for the response whose fit is η."""
        level, pull = self.response.summary.level[:, 0], divide(self.slopes[0], self.gaussian.weights.values[:, None])
        y = level[None] + self.problem.span.times(self.z[:, -self.problem.span.width :]) - pull
        return self.gaussian.parameters_for(y @ self.family.contrasts.astype(y.dtype))

    def parameters(self) -> PyTree:
        return jax.tree.map(self._by_target, self._parameters)

    def predict_own_rows(self) -> Array:
        return self.gaussian.model.predict_own_rows(self._parameters)

    def _in_every_row(self, eta: Array) -> Array:
        """As users see it. A row of weight zero may lie outside the span of the others."""
        if not self.weights.given:
            return self._shown(eta)
        predicted = self.predict_own_rows()
        offset = 0 if self.response.offset is None else self.response.offset.reshape(predicted.shape)
        return self.xp.where(self.weights.counted[:, None], self._shown(eta), predicted + offset)

    def link(self) -> Array:
        return self._by_target(self._in_every_row(self.eta))

    def mean(self, link: Array) -> Array:
        return self._by_target(self.family.mean(link.reshape(len(link), -1)))

    def fitted(self) -> Array:
        return self.mean(self.link())

    def _errors(self, link: Array) -> Array:
        return self._by_target(self.family.observed(self.response.y)) - self.mean(link)

    def residuals(self) -> Array:
        return self._errors(self.link())

    def with_uncounted_rows(self, errors: Array) -> Array:
        missing = self.response.missing
        return errors if missing is None else self.xp.where(self._by_target(missing), np.nan, errors)

    def rss(self) -> Array:
        """The deviance."""
        return (self.xp.exp(self.log_unit) * self.problem.deviance(self.eta))[None]

    def df(self) -> Array:
        return self.problem.df(self.gram, self.newton)

    def residual_df(self) -> Array:
        return self.weights.count - self.df()

    def scale(self) -> Array:
        w, problem = self.weights, self.problem
        if self.family.has_unit_scale:
            return 1 + 0 * self.v.sum()[None]
        return (
            w.values
            @ self.family.pearson(problem.y, problem.counted(self.eta), w.values / w.total)
            / self.residual_df()
        )

    @property
    def _passed(self) -> Array:
        """J⁻¹G, summed over η's coordinates."""
        self._check_unperturbed()
        m, r = len(self.v), self.problem.span.width
        return self.xp.einsum("aiaj->ij", (self.newton @ self.problem.reduced(self.gram)).reshape(m, r, m, r))

    def _check_unperturbed(self) -> None:
        if self.problem.span.width != self.gaussian.basis.width:
            raise TypeError("Under a family, standard errors and each term's df have no derivatives in the predictors.")

    def penalty_df(self, count: int) -> Array:
        return self.gaussian.model.penalty_df(self.gaussian, count, self._passed)

    def column_df(self) -> Array:
        return self.gaussian.model.column_df(self.gaussian, self._passed)

    def _posterior(self, gaussian: Array, quadratic_form: Callable[[Array], Array]) -> Array:
        """From the Gaussian smoother's, since Σ = H − HΘH with Θ = J⁻¹(G − I)."""
        self._check_unperturbed()
        xp, (m, r), contrasts = (
            self.xp,
            (len(self.v), self.problem.span.width),
            self.family.contrasts.astype(self.v.dtype),
        )
        theta = (self.newton @ (self.problem.reduced(self.gram) - xp.eye(m * r, dtype=self.v.dtype))).reshape(
            m, r, m, r
        )
        each = [
            (c @ c) * gaussian - quadratic_form(xp.einsum("a,aibj,b->ij", c, theta, c, optimize=True))
            for c in contrasts.T
        ]
        return xp.exp(-self.log_unit) * (xp.stack(each, axis=-1) if self.family.has_classes else each[0])

    @property
    def _of_basis(self) -> Parameters:
        """The Gaussian smoother's parameters for each column of B."""
        return self.gaussian.parameters_for(self.gaussian.basis.whole)

    def prediction_variances(self, new: PyTree) -> Array:
        t = self.gaussian.model.predict(self._of_basis, new)
        return self._posterior(self.gaussian.prediction_variances(new), lambda theta: ((t @ theta) * t).sum(axis=1))

    def coefficient_covariance(self) -> Array:
        gaussian, parameters = self.gaussian.coefficient_covariance(), self._of_basis
        t = self.xp.concatenate([parameters["level"][None], parameters["coef"]])[-len(gaussian) :]
        return self._posterior(gaussian, lambda theta: t @ (theta + theta.T) @ t.T / 2)

    def curvatures(self) -> Array:
        return self.xp.exp(self.log_unit) * self.slopes[1][:, 0, 0]

    def goodness(self) -> tuple[Array, Array]:
        xp, one = self.xp, self.xp.ones(1, self.v.dtype)
        rows = {name: getattr(self.problem, name) for name in ("family", "y", "w", "offset", "spread")}
        constant = Span(parts=(xp.full_like(self.problem.y, 1) / xp.sqrt(self.weights.total),))
        null = Problem(**rows, span=constant, kept=one, removed=0 * one[None])
        return self.rss(), (xp.exp(self.log_unit) * null.deviance(null.link(newton.solve(null).z)))[None]

    def distrust(self) -> Array:
        xp, w, each = self.xp, self.weights, self.xp.einsum("iaa->i", self.slopes[1]) / len(self.v)
        curvature = each.sum() / w.total
        holding = curvature * each.sum() / divide(each * each, w.values).sum()
        separated = xp.maximum(_SEPARATED / curvature - 1, 0) * xp.maximum(1 - holding / _FEW_ROWS, 0)
        return separated**2 + xp.maximum(self.problem.rounding(self.gram, self.newton) / _VISIBLE_ROUNDING - 1, 0) ** 2

    def log_det_jacobian(self) -> Array:
        # The basis's weights are constant, but the value is measured from log det XᵀWX of the unpenalised columns.
        hat = self.gaussian
        moved = (self.weights.values - hat.weights.values) @ squares(hat.basis.free, 1)
        return self.problem.log_det(self.gram, self.jacobian) - len(self.v) * moved

    def reml(self) -> Array:
        xp, hat, m = self.xp, self.gaussian, len(self.v)
        log_removed, contrasts = hat.log_determinant()
        free = self.weights.count - contrasts
        log_det = self.log_det_jacobian() + m * (free * self.log_unit - log_removed)
        deviance = self.rss()[0] + xp.exp(self.log_unit) * self.problem.penalty(self.v, self.z)
        score = self.family.minus_log_likelihood(self.problem.y, self.weights, deviance, contrasts) + log_det / 2
        return xp.where((log_removed == -np.inf) | (contrasts <= 0), np.inf, score)[None]

    # Leaving out rows.

    def leverages(self) -> Array:
        return (self.slopes[1] * self.variances).sum(axis=(1, 2))

    def complements(self) -> Array:
        return self.xp.where(self._undefined, 0, 1 - self.leverages())

    @functools.cached_property
    def _undefined(self) -> Array:
        saturated = len(self.v) - self.leverages() <= RANK_ULPS * eps(self.v)
        return (self.gaussian.basis.pinned | saturated) & self.weights.counted

    def _without_own_row(self, right: Array) -> Array:
        """(I − cq)⁻¹·right in each row, (n, m, columns)."""
        xp, m, defined = self.xp, len(self.v), ~self._undefined[:, None, None]
        if m == 1:
            return divide(right, self.complements()[:, None, None], defined)
        system = xp.eye(m, dtype=right.dtype)[None] - masked(self.slopes[1] @ self.variances, defined)
        return (np.linalg.solve if xp is np else jax.vmap(solve))(system, right)  # type: ignore[operator, return-value]

    def loo_shifts(self) -> Array:
        """η̃ − η: one Newton step towards the fit without each row."""
        return (self.variances * self._without_own_row(self.slopes[0][:, :, None]).mT).sum(axis=2)

    def loo_link(self) -> tuple[Array, Array]:
        return self._by_target(self._in_every_row(self.eta + self.loo_shifts())), self._undefined

    def loo_residuals(self) -> tuple[Array, Array]:
        link, undefined = self.loo_link()
        return self._errors(link), undefined

    def _losses(self, shifts: Array, loss: Loss | None) -> Array:
        """The deviances, or else the user's loss of y − μ, summed over any classes."""
        eta, y = self.problem.counted(self.eta + shifts), self.problem.y
        if loss is None:
            return self.family.deviance(y, eta)
        return loss(self.family.observed(y) - self.family.mean(self._shown(eta))).sum(axis=1, keepdims=True)

    def loo_losses(self, loss: Loss | None) -> tuple[Array, Array]:
        return self._losses(self.loo_shifts(), loss), self._undefined

    def fold_losses(self, folds: Folds, loss: Loss | None) -> tuple[Array, Array]:
        mode = Mode(self.v, self.z, self.gram, self.newton)
        shifts, undefined = fold_shifts(self.problem, mode, self.slopes, self.gaussian, folds)
        return self._losses(masked(shifts, ~undefined[:, None]), loss), undefined

    def deletion(self) -> Deletion:
        if self.family.is_gaussian:
            return super().deletion()
        if self.family.has_classes:
            raise TypeError("influence needs one η a row, and the multinomial family has several; use hat_diag.")
        xp, (g, c), q, unit = self.xp, self.slopes, self.variances[:, 0], self.xp.exp(self.log_unit)
        pull = (
            xp.where(self._undefined[:, None], np.nan, -self._without_own_row(g[:, :, None])[:, 0])
            * xp.sqrt(unit / self.scale())[None]
        )
        own = self.weights.values[:, None] * self._losses(0 * g, None) / self.scale()[None]
        studentized = xp.sign(pull) * xp.sqrt(own + pull**2 * q * self.complements()[:, None])
        Z, changes = None if isinstance(self.problem, LevelProblem) else self.gaussian.coefficient_weights(), None
        if Z is not None:
            # Row i of Z becomes the coefficients' covariance with ηᵢ.
            span, excess = self.problem.span, c[:, 0] - self.gaussian.weights.values[:, None]
            Z = Z - span.times(span.coordinates(excess * Z) @ self.covariance)
            changes = (Z / xp.sqrt(c[:, 0, 0] @ Z**2)[None])[:, :, None] * pull[:, None]
        return Deletion(studentized, pull**2 * q / self.df(), pull * xp.sqrt(q), changes)

    def anchor(self) -> "Anchor":
        xp, (g, c), m = self.xp, self.slopes, len(self.v)
        odds = self._without_own_row(xp.broadcast_to(xp.eye(m, dtype=g.dtype)[None], c.shape))
        gradient, deviance = self.problem.coordinates(g), self.problem.deviance(self.eta)
        problem, q = self.problem, self.variances
        slope = problem.coordinates(
            problem.w[:, None] * problem.family.curvature_slope(problem.y, problem.counted(self.eta), q)
        )
        rows = problem.replace(span=None, kept=None, removed=None)
        return Anchor(rows, g, c, self.eta, gradient, deviance, self.df(), self.distrust(), q @ odds, slope)

    def on(self, response: Response) -> Self:
        raise TypeError("A model with a family is not linear in y, so it cannot be applied to another response.")


class Anchor(NamedTuple):
    """What a fit at one λ knew of its rows."""

    problem: Problem
    g: Array
    c: Array
    eta: Array
    gradient: Array  # BᵀWg
    deviance: Array
    df: Array
    distrust: Array
    gains: Array  # q(I − cq)⁻¹
    log_det_slope: Array  # in z, through the curvatures
