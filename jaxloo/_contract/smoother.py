"""What every smoother answers. Criteria and tuning are written against this file alone."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxloo._contract.predictor import Predictor
from jaxloo._core.precision import jit, prepare
from jaxloo._core.rows import weighted_total
from jaxloo._core.tree import Tree, static
from jaxloo._inputs.weights import Weights

RANGE_MARGIN = 11.5  # log(1e5): this far beyond the spectrum, a penalty is effectively zero or infinite


class Response(Tree):
    """Everything that depends on y. Each leaf ends in a targets axis, so targets can be split apart."""

    y: Array  # (n, targets), zero where missing
    missing: Array | None = None  # (n, targets): where a row of weight zero lacks y or a covariate
    summary: Any = None  # whatever the smoother computes from y once


class Hat(Tree):
    """The hat matrix H at one λ, and what it does to a response.

    Methods compute on demand. Only `fitted` need be meaningful in rows of weight zero, but all must be
    finite there. The defaults pass over the rows; a smoother overrides those it can do in less.
    """

    weights: Weights
    response: Response

    has_rows: ClassVar[bool] = True

    def on(self, response: Response) -> Self:
        """The same H, with nothing factorised again, on another response."""
        return self.replace(response=response)

    def residuals(self) -> Array:
        """y − Hy, (n, targets), accurate even where it is tiny."""
        raise NotImplementedError

    def leverages(self) -> Array:
        """Hᵢᵢ, (n,)."""
        raise NotImplementedError

    def complements(self) -> Array:
        """1 − Hᵢᵢ, (n,), accurate even where it is tiny, and exactly zero where only rounding is left."""
        raise NotImplementedError

    def parameters(self) -> Any:
        """What the predictor needs: a tree whose leaves end in a targets axis."""
        raise NotImplementedError

    def fitted(self) -> Array:
        return self.response.y - self.residuals()

    def df(self) -> Array:
        return jnp.sum(jnp.where(self.weights.counted, self.leverages(), 0))

    def residual_df(self) -> Array:
        """n − df, accurate even where it is tiny."""
        return jnp.sum(jnp.where(self.weights.counted, self.complements(), 0))

    def rss(self) -> Array:
        """Σwe², (targets,)."""
        return self.weights.values @ self.residuals() ** 2

    def penalised_rss(self) -> Array:
        """yᵀW(I − H)y, the minimum of the penalised objective, (targets,)."""
        return self.weights.values @ (self.response.y * self.residuals())

    def fitted_products(self) -> tuple[Array, Array]:
        """YᵀWHY and (HY)ᵀWHY, each (targets, targets)."""
        fitted = self.response.y - self.residuals()
        weighted = self.weights.values[:, None] * fitted
        return self.response.y.T @ weighted, fitted.T @ weighted

    def loo_residuals(self) -> tuple[Array, Array]:
        """eᵢ/(1 − hᵢ), (n, targets), and the rows (n,) where that is undefined, in which it is finite."""
        divisors, undefined = self.loo_divisors()
        return self.residuals() / divisors, undefined

    def loo_divisors(self) -> tuple[Array, Array]:
        complements = self.complements()
        defined = ~(complements <= 0)
        return jnp.where(defined, complements, 1)[:, None], ~defined & self.weights.counted

    def loo_losses(self, loss: Callable[[Array], Array]) -> tuple[Array, Array]:
        """loss(r) for the LOO residuals, (n, targets), and the rows where it is undefined."""
        r, undefined = self.loo_residuals()
        return loss(r / self.loo_inflation() ** 0.5), undefined

    def loo_total(self, loss: Callable[[Array], Array]) -> tuple[Array, Array]:
        """The same, summed over the rows with their weights, and whether that is undefined."""
        losses, undefined = self.loo_losses(loss)
        total = weighted_total(self.weights.values, jnp.where(undefined[:, None], jnp.inf, losses))
        return total, total == jnp.inf

    def residuals_twice(self, smoother: "Smoother") -> Array:
        """(I − H)²y."""
        return self.on(smoother.respond(self.residuals())).residuals()

    def penalty_df(self, count: int) -> Array:
        """The df of the part of the model that each of the penalties acts on; NaN if there is no such part."""
        return self.df()[None] if count == 1 else jnp.full(count, jnp.nan, self.response.y.dtype)

    def gcv_terms(self) -> tuple[Array, Array, Array | float]:
        """rss/s², (n − df)/s and s, for some s that keeps the first two from underflowing."""
        return self.rss(), self.residual_df(), 1.0

    def fold_residuals(self, folds: Any) -> tuple[Array, Array]:
        """Like `loo_residuals`, but refitting without each of the `Folds`."""
        raise TypeError("fold_cv needs an exact smoother, and this one estimates its leverages.")

    def log_determinant(self) -> tuple[Array, Array]:
        """The log of the product of I − H's non-zero eigenvalues, up to a constant, and how many there are."""
        raise TypeError("reml needs an exact smoother that minimises a penalised sum of squares; use gcv or loo.")

    def coefficient_weights(self) -> Array | None:
        """Z, (n, coefficients), such that the coefficients are ZᵀWy, any intercept first. None if it has none."""
        return None

    def shared(self) -> Any:
        """What a fit reports that does not depend on y."""
        return None

    def loo_inflation(self) -> Array | float:
        """The factor (n, 1) by which noise in the leverages inflates a squared LOO residual."""
        return 1.0


class Smoother(Tree):
    """A linear smoother ŷ = Hy, ready to be evaluated at any log λ. Constructors such as `ridge` make one."""

    weights: Weights
    response: Response
    valid: Array  # false where traced inputs held bad values; every result is then NaN
    one_target: bool = static()  # whether the user's y was (n,)
    penalty_shape: tuple[int, ...] | None = static()  # of the user's log_lam: (), (k,), or None for none
    penalty_names: tuple[str, ...] | None = static(default=None)
    incomplete: Array | None = None  # (n,): rows of weight zero whose covariates are fillers
    index_digest: Any = None  # of the data's pandas index, which later arguments must share

    by_differences: ClassVar[bool] = False  # whether three values are cheaper than two derivatives in one log λ
    by_products: ClassVar[bool] = False  # whether a score is a few products, which are fastest in a CPU's cache
    lam_symbol: ClassVar[str] = "λ"
    has_cheap_leverages: ClassVar[bool] = True
    deflates: ClassVar[bool] = True  # whether `Hat.fitted_products` is symmetric, and cheap beside H itself
    symmetric: ClassVar[bool] = True  # whether WH is symmetric with eigenvalues of H in [0, 1]

    def at(self, log_lam: Array) -> Hat:
        """H at `log_lam`, which has shape (k,) here, whatever the user's shape."""
        raise NotImplementedError

    def prepared(self, log_lams: Any = None, direct: bool = False) -> "Smoother":
        """The form in which to evaluate these log λ, or any. Every public function calls this first.

        `direct` says that there is one λ, and that only residuals, leverages and coefficients are asked for.
        """
        return self

    def log_lam_floor(self) -> Array | float:
        """Below this, the float type's rounding would show in the fit."""
        return -jnp.inf

    def log_lam_range(self) -> tuple[Array, Array]:
        """Finite (low, high), each (k,)."""
        raise NotImplementedError

    def log_lam_core(self) -> tuple[Array, Array]:
        """The part of the range beyond which a score is nearly a quadratic in λ, or in 1/λ."""
        return self.log_lam_range()

    def predictor(self) -> Predictor:
        raise NotImplementedError

    def respond(self, y: Array) -> Response:
        """Prepare another response, (n, targets), for `Hat.on`."""
        return Response(y=y)

    def loo_along(self, log_lams: Any) -> Any:
        """The mean squared LOO residuals, (points, targets), if there is a faster way to them than `vmap`."""
        return None

    def survey(self, log_lam: Array) -> "Smoother":
        """A stand-in for scanning: cheaper, and right wherever at most one entry of `log_lam` has moved."""
        return self

    def quadratic(self, log_lam: Array) -> "Smoother":
        """A stand-in for Newton's method: its value, gradient and Hessian at `log_lam` are right."""
        return self

    @property
    def holds_data_constant(self) -> bool:
        """Whether derivatives in the data come from `first_order`, and not from differentiating `at`."""
        return False

    def first_order(self, change: Self) -> "Smoother":
        """A stand-in that is right to first order in `change`, whose leaves are zero or, if fixed, None."""
        raise NotImplementedError

    def positions(self) -> Any:
        """If leaving out rows is cheaper when they are adjacent: each row's place in that order, else None."""
        return None

    @property
    def refits_folds(self) -> bool:
        """Whether it heeds `Folds.refits`."""
        return False

    @property
    def scan_points(self) -> int:
        """How many values of a single log λ a search can afford to try."""
        return 96

    @property
    def step_cost(self) -> float:
        """Roughly the arithmetic in one step of a search, which decides how many starts it can afford."""
        return 1000.0 * self.response.y.size

    @property
    def fold_cost(self) -> float:
        """Roughly how many times as much a step costs if it leaves out folds."""
        return 1.0

    @property
    def footprint(self) -> int:
        """Roughly how many numbers `at` holds for one λ, apart from the residuals."""
        return len(self.response.y)

    @property
    def dtype(self) -> Any:
        return self.response.y.dtype

    @property
    def penalty_count(self) -> int:
        return 0 if self.penalty_shape is None else (self.penalty_shape or (1,))[0]

    def with_rows(self, incomplete: Any, index_digest: Any) -> Self:
        """A constructor's last step: note what `inputs` found out about the rows."""
        if incomplete is None:
            return self.replace(index_digest=index_digest)
        missing, valid = prepare(_without_covariates, incomplete, self.response.missing, self.weights, self.valid)
        response = self.response.replace(missing=missing)
        return self.replace(response=response, valid=valid, incomplete=incomplete, index_digest=index_digest)

    def shaped(self, tree: Any) -> Any:
        """Drop the targets axis if the user's y had none."""
        return jax.tree.map(lambda a: a[..., 0], tree) if self.one_target else tree

    def __repr__(self) -> str:
        y, k = getattr(self.response.y, "shape", ()), self.penalty_count
        return f"<jaxloo smoother: y of shape {y[:-1] if self.one_target else y}, penalties: {k}>"


@jit()
def _without_covariates(incomplete: Array, missing: Array, weights: Weights, valid: Array) -> tuple[Array, Array]:
    return missing | incomplete[:, None], valid & ~jnp.any(incomplete & weights.counted)


def observe(y: Array, weights: Weights) -> tuple[Response, Array]:
    """The response, as yet without a summary, and whether it and the weights are valid."""
    y, missing = y.reshape(len(y), -1), None
    if weights.given:
        missing = ~jnp.isfinite(y) & ~weights.counted[:, None]
        y = jnp.where(missing, 0, y)
    valid = jnp.all(jnp.isfinite(y)) & weights.valid
    return Response(y=y, missing=missing), valid
