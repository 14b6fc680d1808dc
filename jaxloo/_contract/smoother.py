"""What a linear smoother ŷ = Hy adds to a model: its hat matrix, from which the built-in scores come."""

from abc import abstractmethod
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Self

import numpy as np
from jax import Array

from jaxloo._contract.data import Response
from jaxloo._contract.model import Model, Solution, check_model
from jaxloo._contract.predictor import Predictor
from jaxloo._core.control import map_members, segment_reduce
from jaxloo._core.rows import weighted_total
from jaxloo._core.tree import shifted
from jaxloo._core.types import Numbers, PyTree
from jaxloo._inputs.folds import Folds
from jaxloo._linalg.arithmetic import squares

Loss = Callable[[Array], Array]


class Deletion(NamedTuple):
    """What leaving out each row does, as in `Influence`."""

    studentized: Array
    cooks_distance: Array
    dffits: Array
    coefficient_changes: Array | None


class Refits(NamedTuple):
    """What the refits without each fold predict."""

    predict: Callable[[PyTree], Array]  # at new rows, without each row's fold, (new, targets, n); inf if undetermined
    width: int  # how many arrays of that size it holds


class Hat(Solution):
    """The hat matrix H at one λ, and what it does to a response.

    A subclass gives `residuals`, `complements` and `parameters`. The other methods pass over the rows, and it
    overrides those that it can do in less, or to more digits.
    """

    @abstractmethod
    def complements(self) -> Array:
        """1 − Hᵢᵢ, (n,), accurate even where it is tiny, and exactly zero where only rounding is left."""

    def leverages(self) -> Array:
        """Hᵢᵢ, (n,)."""
        return 1 - self.complements()

    def df(self) -> Array:
        return self.xp.sum(self.xp.where(self.weights.counted, self.leverages(), 0))

    def residual_df(self) -> Array:
        """n − df, accurate even where it is tiny."""
        return self.xp.sum(self.xp.where(self.weights.counted, self.complements(), 0))

    def rss(self) -> Array:
        """Σwe², (targets,)."""
        return self.weights.values @ self.residuals() ** 2

    def penalised_rss(self) -> Array:
        """yᵀW(I − H)y, the minimum of the penalised objective, (targets,)."""
        return self.weights.values @ (self.response.y * self.residuals())

    def gcv_terms(self) -> tuple[Array, Array, Array | float]:
        """rss/s², (n − df)/s and s, for some s that keeps the first two from underflowing."""
        return self.rss(), self.residual_df(), 1.0

    def reml(self) -> Array:
        """Minus the restricted log likelihood, (targets,)."""
        xp, w, (log_determinant, contrasts) = self.xp, self.weights, self.log_determinant()
        variance = self.penalised_rss() / contrasts
        log_weights = xp.sum(xp.log(xp.where(w.counted, w.values, 1)))
        score = (contrasts * (1 + xp.log(2 * np.pi * variance)) - log_determinant - log_weights) / 2
        return xp.where((log_determinant == -np.inf) | (contrasts <= 0), np.inf, score)

    # Leaving out one row.

    def loo_residuals(self) -> tuple[Array, Array]:
        """eᵢ/(1 − hᵢ), (n, targets), and the rows (n,) where that is undefined, in which it is finite."""
        divisors, undefined = self.loo_divisors()
        return self.residuals() / divisors, undefined

    def loo_divisors(self) -> tuple[Array, Array]:
        complements = self.complements()
        defined = ~(complements <= 0)
        return self.xp.where(defined, complements, 1)[:, None], ~defined & self.weights.counted

    def loo_losses(self, loss: Loss | None) -> tuple[Array, Array]:
        """The LOO residuals' losses, by default their squares, and the rows where they are undefined."""
        r, undefined = self.loo_residuals()
        return (loss or self.xp.square)(r), undefined

    def loo_total(self, loss: Loss | None) -> Array:
        """The same, summed over the rows with their weights, (targets,). It is +inf if any is undefined."""
        losses, undefined = self.loo_losses(loss)
        return weighted_total(self.weights.values, self.xp.where(undefined[:, None], np.inf, losses))

    def loo_link(self) -> tuple[Array, Array]:
        """η without each row, and the rows where that is undefined."""
        r, undefined = self.loo_residuals()
        return self.link() - self.xp.where(self.weights.counted[:, None], r - self.residuals(), 0), undefined

    def deletion(self) -> Deletion:
        xp, counted, rss = self.xp, self.weights.counted, self.rss()[None]
        w, h, complement = (
            xp.where(counted, a, 1)[:, None] for a in (self.weights.values, self.leverages(), self.complements())
        )
        r, undefined = self.loo_residuals()
        r = xp.where(undefined[:, None], np.nan, xp.where(counted[:, None], xp.sqrt(w) * r, 0))
        sigma_without = xp.sqrt((rss - complement * r**2) / (self.residual_df() - 1))
        Z, changes = self.coefficient_weights(), None
        if Z is not None:
            Z = xp.where(counted[:, None], xp.sqrt(w) * Z, 0)
            changes = (Z / xp.sqrt(squares(Z, 0))[None])[:, :, None] * (r / sigma_without)[:, None]
        return Deletion(
            studentized=r * xp.sqrt(complement) / sigma_without,
            cooks_distance=r**2 * h * self.residual_df() / (self.df() * rss),
            dffits=r * xp.sqrt(h) / sigma_without,
            coefficient_changes=changes,
        )

    # For `hutchinson`.

    def on(self, response: Response) -> Self:
        """The same H, with nothing factorised again, on another response."""
        return self.replace(response=response)

    def residuals_twice(self, smoother: "Smoother") -> Array:
        """(I − H)²y."""
        return self.on(smoother.respond(self.residuals())).residuals()

    def fitted_products(self) -> tuple[Array, Array]:
        """YᵀWHY and (HY)ᵀWHY, each (targets, targets)."""
        fitted = self.response.y - self.residuals()
        weighted = self.weights.values[:, None] * fitted
        return self.response.y.T @ weighted, fitted.T @ weighted

    # Each of these opens one more function to the smoother: `fold_cv`, `reml` and `influence(...).dfbetas`.

    def fold_residuals(self, folds: Folds) -> tuple[Array, Array]:
        """Like `loo_residuals`, but refitting without each of the folds."""
        raise TypeError("fold_cv needs an exact smoother that can leave out several rows at once; use loo.")

    def fold_losses(self, folds: Folds, loss: Loss | None) -> tuple[Array, Array]:
        errors, undefined = self.fold_residuals(folds)
        return (loss or self.xp.square)(errors), undefined

    def log_determinant(self) -> tuple[Array, Array]:
        """The log of the product of I − H's non-zero eigenvalues, up to a constant, and how many there are."""
        raise TypeError("reml needs an exact smoother that minimises a penalised sum of squares; use gcv or loo.")

    def refits(self, predictor: Predictor, errors: Array, labels: Array | None) -> Refits:
        """For `jackknife_plus`. `errors` are those of the folds that `labels` number, or with None of single rows.

        Under a quadratic penalty, leaving out rows is putting the refit's predictions in place of their y.
        """
        weights_at, width = self.prediction_weights(predictor)
        parameters, n = self.parameters(), len(errors)

        def over_folds(terms: Array) -> Array:
            assert labels is not None
            return segment_reduce("add", terms, labels, n)[labels]

        def predict(new: PyTree) -> Array:
            changes = weights_at(new)[:, None] * errors.T[None]
            if labels is not None and changes.size:
                changes = map_members(over_folds, changes.reshape(-1, n)).reshape(changes.shape)
            return predictor.predict(parameters, new)[:, :, None] - changes

        return Refits(predict, width)

    def prediction_weights(self, predictor: Predictor) -> tuple[Callable[[PyTree], Array], int]:
        """A function from new rows to the a, (new, n), such that they are predicted by ay; and `Refits.width`."""
        raise TypeError("jackknife_plus needs an exact smoother that keeps its factorisation, and this one does not.")

    def coefficient_weights(self) -> Array | None:
        """Z, (n, coefficients), such that the coefficients are ZᵀWy, any intercept first. None if it has none."""
        return None


class Smoother(Model):
    """A linear smoother ŷ = Hy, ready to be evaluated at any log λ. Constructors such as `ridge` make one."""

    symmetric: ClassVar[bool] = True  # whether WH is symmetric with eigenvalues of H in [0, 1]

    @abstractmethod
    def at(self, log_lam: Array) -> Hat:
        """H at `log_lam`."""

    def respond(self, y: Array) -> Response:
        """Prepare another response, (n, targets), for `Hat.on`."""
        return Response(y=y)

    @property
    def probe_shares(self) -> Array | None:
        """If leverages are estimated, the field `shares`: each probe's weight, which is 1."""
        return None

    # A smoother's other forms and surrogates are smoothers.

    def prepared(self, log_lams: Numbers | None = None, direct: bool = False) -> "Smoother":
        return self

    def along_axes(self, log_lam: Array) -> "Smoother":
        return self

    def taylor_model(self, log_lam: Array) -> "Smoother":
        return self

    def first_order(self, change: Self) -> "Smoother":
        return shifted(self, change)


def check_smoother(smoother: object) -> None:
    check_model(smoother)
    if not isinstance(smoother, Smoother):
        raise TypeError(f"This needs a linear smoother, and a {type(smoother).__name__} is a model with no hat matrix.")
