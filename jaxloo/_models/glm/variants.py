"""Other forms of a `FamilyHat`: with a large factor, with estimated leverages, and as a surrogate."""

import functools
from collections.abc import Callable

from jax import Array

from jaxloo._contract.predictor import Predictor
from jaxloo._contract.smoother import Loss
from jaxloo._core.control import take
from jaxloo._core.types import PyTree
from jaxloo._inputs.folds import Folds
from jaxloo._linalg.arithmetic import divide, masked
from jaxloo._linalg.factorisations import inverted
from jaxloo._models.glm.levels import LevelProblem
from jaxloo._models.glm.solution import Anchor, FamilyHat
from jaxloo._models.glm.span import joined


class LevelHat(FamilyHat):
    """With a large factor, whose effects u are parameters of their own."""

    problem: LevelProblem

    @property
    def _effects(self) -> Array:
        return self.problem.split(self.v)[0][:, None]

    def parameters(self) -> PyTree:
        return {**super().parameters(), "levels": self._effects}

    def predict_own_rows(self) -> Array:
        return super().predict_own_rows() + self.problem.levels.times(self._effects)

    def level_df(self) -> Array:
        return self.problem.level_df(self.gram, self.newton)

    def penalty_df(self, count: int) -> Array:
        return self.problem.levels.among(super().penalty_df(max(count - 1, 1))[: count - 1], self.level_df().sum())

    def level_variances(self) -> Array:
        return self.xp.exp(-self.log_unit) * self.problem.level_variances(self.gram, self.newton)

    def level_covariances(self) -> tuple[Array, Array]:
        """Of u with what `coefficient_covariance` covers, and with itself."""
        self._check_unperturbed()
        xp, parameters, E = self.xp, self._of_basis, self.problem.means(self.gram)
        t = xp.concatenate([parameters["level"][None], parameters["coef"]])
        own = xp.diag(1 / (self.gram.diagonal + self.problem.lam)) + E @ self.covariance @ E.T
        return -xp.exp(-self.log_unit) * (t @ self.newton @ E.T), xp.exp(-self.log_unit) * own

    def prediction_variances(self, new: PyTree) -> Array:
        self._check_unperturbed()
        predictor, E = self.gaussian.model.predictor(), self.problem.means(self.gram)
        (codes, values), t = predictor.level_entries(new), predictor.predict(self._of_basis, new)  # type: ignore[attr-defined]
        between = (t @ self.newton * take(E, codes)).sum(axis=1) * self.xp.exp(-self.log_unit)
        return super().prediction_variances(new) + values * (values * take(self.level_variances(), codes) - 2 * between)

    def fold_residuals(self, folds: Folds) -> tuple[Array, Array]:
        return self.fold_losses(folds, lambda errors: errors)

    def prediction_weights(self, predictor: Predictor) -> tuple[Callable[[PyTree], Array], int]:
        """For the Gaussian family: a level's own share of each row, and the basis's beside the level's mean."""
        problem, levels, E, of_basis = self.problem, self.problem.levels, self.problem.means(self.gram), self._of_basis
        if problem.span.width != self.gaussian.basis.width:  # a change in the columns has widened it
            raise TypeError("With a factor of many levels, jackknife_plus has no derivative in the columns.")
        within, inverses = joined(problem.span.parts) - levels.times(E), 1 / (self.gram.diagonal + problem.lam)

        def weights(new: PyTree) -> Array:
            codes, values = predictor.level_entries(new)  # type: ignore[attr-defined]
            t = predictor.predict(of_basis, new) - values[:, None] * problem.keep(take(E, codes).T).T
            own = masked(
                (values * take(inverses, codes))[:, None] * levels.values[None], codes[:, None] == levels.codes[None]
            )
            return problem.w[None] * (own + t @ self.newton @ within.T)

        return weights, 1


class ProbedFamilyHat(FamilyHat):
    """q is estimated, without dividing by the curvature. With Q = BΣBᵀ it has two parts: the diagonal of QCQ, which
    is a mean of squares, and that of Q − QCQ, which is small unless the penalty is strong.
    """

    signs: Array  # (n, probes)
    shares: Array

    @functools.cached_property
    def _estimates(self) -> tuple[Array, Array]:
        """Of q and of 1 − h."""
        xp, span, c, w = self.xp, self.problem.span, self.slopes[1][:, 0], self.weights.values[:, None]
        root_c, root_w = (xp.sqrt(xp.where(a > 0, a, 1)) * (a > 0).astype(a.dtype) for a in (c, w))
        from_noise = span.times(span.coordinates(root_c * self.signs) @ self.covariance)
        smoothed = span.coordinates(root_w * self.signs) @ self.covariance
        from_prior = span.times(smoothed - smoothed @ self.gram @ self.covariance)
        rest = divide(from_prior * self.signs, root_w) @ self.shares
        least = (self.signs - root_c * from_noise) ** 2 @ self.shares  # ((I − H)²)ᵢᵢ
        return from_noise**2 @ self.shares + rest, xp.maximum(least + c[:, 0] * rest, least / 2)

    @property
    def variances(self) -> Array:  # type: ignore[override]
        return self._estimates[0][:, None, None]

    @property
    def _undefined(self) -> Array:  # type: ignore[override]
        return self.gaussian.basis.pinned & self.weights.counted

    def complements(self) -> Array:
        return self.xp.where(self._undefined, 0, self.xp.where(self.weights.counted, self._estimates[1], 1))

    def fold_losses(self, folds: Folds, loss: Loss | None) -> tuple[Array, Array]:
        raise TypeError("fold_cv and exact=True need an exact smoother, and this one estimates its leverages.")


class WorkingHat(FamilyHat):
    """A cheap likeness at another λ. It keeps the anchor's curvatures, which makes the deviance a quadratic, and it
    moves every row's odds h/(1 − h) in step with their mean's. At the anchor, REML's gradient is right.
    """

    old: Anchor

    @property
    def gram(self) -> PyTree:  # type: ignore[override]
        return self.mode.gram

    @functools.cached_property
    def newton(self) -> Array:
        return inverted(self.jacobian)

    @functools.cached_property
    def v(self) -> Array:
        return self.problem.solve(
            self.gram, self.newton, self.problem.multiply(self.gram, self.mode.z) - self.old.gradient
        )

    @functools.cached_property
    def slopes(self) -> tuple[Array, Array]:
        anchor = self.old
        return anchor.g + (anchor.c * (self.eta - anchor.eta)[:, None]).sum(axis=2), anchor.c

    def rss(self) -> Array:
        change = self.z - self.mode.z
        growth = (change * (2 * self.old.gradient + self.problem.multiply(self.gram, change))).sum()
        return (self.xp.exp(self.log_unit) * (self.old.deviance + growth))[None]

    def log_det_jacobian(self) -> Array:
        return self.problem.log_det(self.gram, self.jacobian) + (self.old.log_det_slope * (self.z - self.mode.z)).sum()

    def distrust(self) -> Array:
        return self.old.distrust

    @property
    def _undefined(self) -> Array:  # type: ignore[override]
        return self.gaussian.basis.pinned & self.weights.counted

    def loo_shifts(self) -> Array:
        room = len(self.v) * self.weights.count
        odds = self.df() / (room - self.df()) * (room - self.old.df) / self.old.df
        return odds * (self.old.gains * self.slopes[0][:, None]).sum(axis=2)
