"""What `tune` and `fit` need of a model: a solution at each log λ, a range to search, and a predictor."""

from abc import abstractmethod
from types import ModuleType
from typing import ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxloo._contract.costs import Costs
from jaxloo._contract.data import Data, Response
from jaxloo._contract.family import Family
from jaxloo._contract.predictor import Predictor
from jaxloo._core.tree import Tree, namespace, shifted, static
from jaxloo._core.types import Numbers, PyTree
from jaxloo._inputs.weights import Weights

RANGE_MARGIN = 11.5  # log(1e5): this far beyond the spectrum, a penalty is effectively zero or infinite
_STEP_PER_VALUE = 1000.0  # operations in a step for each value of y, if the model does not say


class Solution(Tree):
    """A model at one λ. Its methods compute on demand.

    Only `fitted` need be meaningful in rows of weight zero, but all results must be finite there.
    """

    weights: Weights
    response: Response

    has_rows: ClassVar[bool] = True  # whether it can give residuals

    @property
    def xp(self) -> ModuleType:
        """`jax.numpy`, or NumPy in an eager call on a model that `solves_in_numpy`."""
        return namespace(self.response.y)

    @abstractmethod
    def residuals(self) -> Array:
        """y − ŷ, (n, targets), accurate even where it is tiny."""

    @abstractmethod
    def df(self) -> Array:
        """The effective degrees of freedom."""

    @abstractmethod
    def parameters(self) -> PyTree:
        """What the predictor needs: a tree whose leaves end in a targets axis."""

    def fitted(self) -> Array:
        return self.response.y - self.residuals()

    def penalty_df(self, count: int) -> Array:
        """The df of the part of the model that each of the penalties acts on; NaN if there is no such part."""
        return self.df()[None] if count == 1 else self.xp.full(count, np.nan, self.response.y.dtype)

    def scale(self) -> Array:
        """σ² = Σwe²/(n − df), (targets,)."""
        errors = self.xp.where(self.weights.counted[:, None], self.residuals(), 0)
        return self.weights.values @ errors**2 / (self.weights.count - self.df())

    def with_uncounted_rows(self, errors: Array) -> Array:
        """Put the prediction error in rows of weight zero."""
        if self.response.missing is None:
            return errors
        unseen = self.xp.where(self.response.missing, np.nan, self.response.y - self.fitted())
        return self.xp.where(self.weights.counted[:, None], errors, unseen)

    # A family overrides these.

    def link(self) -> Array:
        """η, which includes any offset."""
        return self.fitted() if self.response.offset is None else self.fitted() + self.response.offset

    def mean(self, link: Array) -> Array:
        return link

    def distrust(self) -> Array | float:
        """By what share of itself a search should raise an approximate score here."""
        return 0.0

    # For a fit's reports. Variances are in units of `scale`.

    def prediction_variances(self, new: PyTree) -> Array:
        """Of η at the result of `Predictor.read`, (rows,) or (rows, classes)."""
        raise TypeError("Standard errors need an exact smoother, and this one keeps no factorisation.")

    def coefficient_covariance(self) -> Array:
        """Of the fit at the centre of X, then the coefficients."""
        raise AttributeError("This smoother has no covariance of coefficients; use .standard_error.")

    def curvatures(self) -> Array:
        """wc, (n,)."""
        return self.weights.values

    def goodness(self) -> tuple[Array, Array]:
        """The deviance, and that of a constant beside any offset, each (targets,)."""
        xp, w, y = self.xp, self.weights.values, self.response.y
        errors = xp.where(self.weights.counted[:, None], self.residuals(), 0)
        return w @ errors**2, w @ (y - (w @ y / self.weights.total)[None]) ** 2

    def column_df(self) -> Array:
        """Each coefficient's share of `df`."""
        raise AttributeError("This smoother has no coefficients.")


class Model(Data):
    """A family of fits, indexed by log λ. Inside the library log λ always has shape (k,)."""

    penalty_shape: tuple[int, ...] | None = static()  # of the user's log_lam: (), (k,), or None for none
    penalty_names: tuple[str, ...] | None = static(default=None)

    uses_namespace: ClassVar[bool] = False  # whether its range, core and floor can be found in NumPy too

    @abstractmethod
    def at(self, log_lam: Array) -> Solution:
        """The solution at `log_lam`."""

    @abstractmethod
    def log_lam_range(self) -> tuple[Array, Array]:
        """Finite (low, high), each (k,), beyond which each penalty is effectively zero or infinite."""

    @abstractmethod
    def predictor(self) -> Predictor:
        """What turns `Solution.parameters` into predictions at new rows."""

    @property
    def solves_in_numpy(self) -> bool:
        """Whether `at` and its solution's methods, but for those on folds, can run in NumPy too."""
        return False

    @property
    def costs(self) -> Costs:
        return Costs(step=_STEP_PER_VALUE * self.response.y.size, footprint=len(self.response.y))

    @property
    def lam_symbol(self) -> str:
        """What tables and plots call λ."""
        return "λ"

    def log_lam_floor(self) -> Array | float:
        """Below this, the float type's rounding would show in the fit."""
        return -jnp.inf

    def log_lam_core(self) -> tuple[Array, Array]:
        """The part of the range beyond which a score is nearly a quadratic in λ, or in 1/λ."""
        return self.log_lam_range()

    def prepared(self, log_lams: Numbers | None = None, direct: bool = False) -> "Model":
        """The form in which to evaluate these log λ, or any. Every public function calls this first.

        `direct` says that there is one λ, and that only residuals, leverages and coefficients are asked for.
        """
        return self

    def padded(self, rows: int) -> Self:
        """The same model with rows of weight zero appended, so that its shapes depend on `rows` and not on n.

        It is asked of a `prepared` model whose leaves are in NumPy, before an eager call. The default declines.
        """
        return self

    def unpadded(self, parameters: PyTree) -> PyTree:
        """This model's `Solution.parameters`, from those of its padded form, which are in NumPy."""
        return parameters

    def along_axes(self, log_lam: Array) -> "Model":
        """A cheaper surrogate for scans, which is right wherever at most one entry of `log_lam` has moved."""
        return self

    def taylor_model(self, log_lam: Array) -> "Model":
        """A cheaper surrogate for Newton's method, whose value, gradient and Hessian at `log_lam` are right."""
        return self

    def rough_model(self, log_lam: Array) -> "Model | None":
        """A surrogate that is much cheaper than `taylor_model`. Its Hessian is close, and its REML gradient right."""
        return None

    def log_lam_guess(self) -> Array | None:
        """A start that is good enough to do without a scan, if scores are expensive."""
        return None

    def near(self, log_lam: Array) -> Self:
        """The same model, holding its solution at `log_lam` as a start for others."""
        return self

    @property
    def family(self) -> Family | None:
        """None for the Gaussian. With a family each target has its own leverages, so `at` sees one at a time."""
        return None

    @property
    def separates_targets(self) -> bool:
        """Whether each target has a fit of its own even if they share λ."""
        return self.family is not None

    def with_target(self, response: Response) -> "Model":
        """The model of one target, given its column of the response."""
        return self.replace(response=response, one_target=True)

    @property
    def row_counts(self) -> Array:
        """The rows of positive weight: one number, or one for each target if they have weights of their own."""
        return self.weights.count

    def with_free_parameters(self) -> "Model":
        """For a search, a model whose log λ goes on with the parameters that its family leaves unknown."""
        return self

    def fixed_at(self, x: Array) -> "Model":
        """The reverse: the model at that search's result."""
        return self

    @property
    def holds_data_constant(self) -> bool:
        """Whether derivatives in the data come from `first_order`, and not from differentiating `at`."""
        return False

    def first_order(self, change: Self) -> "Model":
        """A surrogate that is right to first order in `change`, whose leaves are zero or, if fixed, None."""
        return shifted(self, change)

    @property
    def penalty_count(self) -> int:
        return 0 if self.penalty_shape is None else (self.penalty_shape or (1,))[0]

    def user_shape(self, array: Array) -> Array:
        """Drop the last, penalties axis if the user's log λ has none. With no penalty, that is None."""
        if self.penalty_shape is None:
            return None  # type: ignore[return-value]
        return array[..., 0] if self.penalty_shape == () else array

    def __repr__(self) -> str:
        y, k = getattr(self.response.y, "shape", ()), self.penalty_count
        return f"<jaxloo smoother: y of shape {y[:-1] if self.one_target else y}, penalties: {k}>"


def check_model(smoother: object) -> None:
    if not isinstance(smoother, Model):
        raise TypeError(
            f"smoother must come from a constructor such as jaxloo.ridge(X, y), but is a {type(smoother).__name__}."
        )
    if smoother.response.y.ndim != 2:
        raise ValueError("smoother is a batch made by vmap; call this function under vmap too.")
