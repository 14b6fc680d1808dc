"""A fitted model, and what it can say of itself."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
import scipy.special
from jax import Array

from jaxloo._contract.family import Family
from jaxloo._contract.model import Model, Solution
from jaxloo._contract.predictor import Predictor
from jaxloo._contract.smoother import Smoother
from jaxloo._core.compiled import numpy_or_jit
from jaxloo._core.control import updated
from jaxloo._core.precision import answer, is_untransformed, narrowed
from jaxloo._core.small import as_numpy
from jaxloo._core.tree import Tree, is_concrete, namespace, static
from jaxloo._core.types import ArrayLike, Numbers, PyTree, T
from jaxloo._inputs import check_finite, read_numbers
from jaxloo._inputs.arrays import on_host
from jaxloo._inputs.options import check_flag, check_share
from jaxloo._linalg.student import two_sided_quantile
from jaxloo._models.glm.families import Gaussian
from jaxloo._scores.criteria import loo, read_scale
from jaxloo._scores.dispatch import Function, evaluate, only_target
from jaxloo._scores.significance import coefficient_p_values
from jaxloo._scores.summary import Summary, Table

_MOST_COEFFICIENTS = 4000  # whose covariance a summary forms


class Interval(NamedTuple):
    """The ends of an interval at each new row."""

    lower: Array
    upper: Array


@dataclasses.dataclass(frozen=True)
class _Held:
    model: Model  # which compares by identity


class Source(Tree):
    """The model and the λ that a fit came from, for what is computed only on demand."""

    log_lam: Array | None
    leaves: Model | None
    held: _Held | None = static()

    @property
    def model(self) -> Model:
        if self.held is None and self.leaves is None:
            raise TypeError("This needs an exact smoother, and the fit's own keeps no factorisation.")
        return self.leaves if self.held is None else self.held.model  # type: ignore[return-value]

    def evaluate(self, function: Function, options: PyTree = None, pad: bool = False) -> PyTree:
        return evaluate(function, self.model, self.log_lam, options, pad=pad)


def source_of(model: Model | None, log_lam: Array | None) -> Source:
    if model is not None and is_concrete(model) and not is_concrete(log_lam):
        return Source(log_lam=log_lam, leaves=None, held=_Held(model))  # or a `vmap` over λ would copy it for each
    return Source(log_lam=log_lam, leaves=model, held=None)


def kept(method: Callable[[Any], T]) -> T:
    """A property that is computed once. Inside a transformation it may be traced, and must not outlive that."""

    @functools.wraps(method)
    def get(self: Tree) -> T:
        if not is_untransformed():
            return method(self)
        if (name := f"_kept_{method.__name__}") not in vars(self):
            vars(self)[name] = method(self)
        return vars(self)[name]

    return property(get)  # type: ignore[return-value]


class Fit(Tree):
    """A fitted model. Under the multinomial family, results gain a last axis of `.family.classes`.

    Attributes:
        fitted: the mean in every row, those of weight zero included; NaN where a covariate is missing.
        residuals: y − `fitted`.
        df: tr H.
        scale: σ² = Σwe²/(n − df). It is 1 for the binomial, multinomial and Poisson families, and Pearson's otherwise.
        family: with its parameters, or None for the Gaussian.
    """

    fitted: Array
    residuals: Array
    df: Array
    scale: Array
    family: Family | None
    family_link: Array | None
    parameters: PyTree
    predictor: Predictor
    source: Source
    one_target: bool = static()  # whether results have no last axis, of targets or of classes
    has_offset: bool = static()

    @property
    def link(self) -> Array:
        """η in every row, which includes any offset."""
        return self.fitted if self.family_link is None else self.family_link

    @property
    def coef(self) -> Array:
        """The coefficients, for the columns as they were given."""
        return self.predictor.coef(self.parameters)

    @property
    def named_coef(self) -> dict[Hashable, Array]:
        """The coefficients of a regression under its frame's column names, or else their positions.

        Those of an additive model are named after their terms and levels.
        """
        return dict(zip(self.predictor.coef_names() or range(len(self.coef)), self.coef, strict=True))

    @property
    def intercept(self) -> Array:
        """The intercept; zero for a regression without one."""
        return self.predictor.intercept(self.parameters)

    @property
    def covariance(self) -> Array:
        """Of the coefficients, any intercept first: scale·(XᵀWCX + ΣλS)⁻¹. Targets or classes add a last axis."""
        return self.answer(uncentred, self.predictor.uncentring(), self.centred_covariance, self.scale)

    @kept
    def centred_covariance(self) -> Array:
        return self.source.evaluate(centred_covariance)

    def answer(self, function: Callable[..., T], *arrays: PyTree, **options: Hashable) -> T:
        """Call a function that is `numpy_or_jit`, by the rules of precision."""
        return answer(self.df.dtype, lambda: function(*on_host_or_device(arrays), **options))

    def predict(
        self, new: ArrayLike, offset: ArrayLike = None, scale: str = "mean", split: bool = False, **options: Any
    ) -> Array:
        """Predictions at new rows, given in the form that the smoother's constructor took.

        Args:
            new: the rows.
            offset: for each of them, if the model had one.
            scale: "mean", or "link" for η.
            split: give each group's or kernel's part of η, along a leading axis. With `.intercept` and any offset,
                which is not passed, they add up to η.
        """
        arrays, family = self.predictor.read(new, **options), None if read_scale(None, scale) else self.family
        if check_flag("split", split):
            if offset is not None:
                raise TypeError("split=True gives parts that leave out the offset, so it takes none.")
            return answer(
                self.df.dtype, lambda: self.predictor.in_parts().run(self.parameters, arrays, self.one_target)
            )
        offset = read_offset(self.has_offset, offset)
        link = answer(self.df.dtype, lambda: self.predictor.run(self.parameters, arrays, self.one_target))
        return with_offset(self.df.dtype, family, link, offset)

    def standard_error(self, new: ArrayLike, **options: Any) -> Array:
        """Of η at new rows: √(scale·xᵀ(XᵀWCX + ΣλS)⁻¹x), which is Bayesian, as mgcv's `se.fit` is.

        It takes λ as known. For a local polynomial it is the sampling error.
        """
        variances = self.predictor.variances(self.source.evaluate, new, **options)
        return self.answer(_standard_error, variances, self.scale)

    def interval(
        self, new: ArrayLike, level: float = 0.95, kind: str = "mean", offset: ArrayLike = None, **options: Any
    ) -> Interval:
        """η ± t·`standard_error`, on the scale of the mean. With an estimated scale, t is Student's on n − df.

        Args:
            new, offset: as for `predict`.
            level: the coverage, between 0 and 1.
            kind: "mean", or "prediction" to add the noise of a row of weight 1, for the Gaussian family.
        """
        if kind not in ("mean", "prediction"):
            raise ValueError(f"kind must be 'mean' or 'prediction', but is {kind!r}.")
        if self.family is not None and (kind == "prediction" or self.family.has_classes):
            raise TypeError(f"The {self.family.name} family has no interval of kind {kind!r}; see standard_error.")
        level, error = check_share("level", level), self.standard_error(new, **options)
        link = self.predict(new, offset, "link", **self.predictor.for_predicting(options))
        known = self.family is not None and self.family.has_unit_scale
        rows = None if known else self.source.model.row_counts
        noise = self.scale if kind == "prediction" else None
        return self.answer(_interval, self.family, link, error, noise, rows, self.df, level=level)

    def summary(self, target: int | None = None) -> Summary:
        """Tables of the fit's statistics and coefficients, and for an additive model its terms and variance components.

        Standard errors and p-values take λ as known. AIC counts `df` parameters.

        Args:
            target: which column of y, if it has several.
        """
        if not is_concrete(self):
            raise TypeError("summary needs a concrete fit; call it outside jit, vmap and grad.")
        model = self.source.model
        if not model.one_target:
            if target is None or not 0 <= target < model.response.y.shape[1]:
                raise ValueError(f"target must say which of y's {model.response.y.shape[1]} columns to summarise.")
            return self._only(target).summary()
        fit = jax.tree.map(on_host, self)
        return Summary(getattr(self.family, "name", "Gaussian"), fit._statistics(), *fit._tables())

    def _only(self, target: int) -> Self:
        model, log_lam = self.source.model, self.source.log_lam
        own = {
            name: getattr(self, name)
            for name in ("fitted", "residuals", "scale", "family", "family_link", "parameters")
        }
        log_lam = log_lam[target] if np.ndim(log_lam) > len(model.penalty_shape or ()) else log_lam  # type: ignore[arg-type, index]
        return self.replace(
            **jax.tree.map(lambda a: on_host(a)[..., target], own),
            df=on_host(self.df)[target] if self.df.ndim else self.df,
            source=source_of(only_target(model, target), log_lam),
            predictor=self.predictor.of_target(target),
            one_target=True,
        )

    def _statistics(self) -> dict[str, float]:
        model, df = self.source.model, float(self.df)
        statistics = {"rows": float(model.weights.count), "df": df}
        if self.fitted is not None:
            deviance, null = (float(a[0]) for a in self.source.evaluate(_goodness))
            counted, w = model.weights.counted, model.weights.values
            with np.errstate(divide="ignore"):
                aic = (self.family or Gaussian()).aic(model.response.y[counted, 0], w[counted], deviance) + 2 * df
            statistics |= {"deviance explained": 1 - deviance / null if null else np.nan, "AIC": aic}  # type: ignore[dict-item]
            statistics |= {"LOO": float(loo(model, self.source.log_lam))} if isinstance(model, Smoother) else {}
        parameters = {
            name: float(value)  # type: ignore[arg-type]
            for name, value in vars(self.family or Gaussian()).items()
            if np.isscalar(value) or isinstance(value, np.ndarray)
        }
        return {**statistics, "scale": float(self.scale), **parameters}

    @property
    def _residual_dof(self) -> float:
        known = self.family is not None and self.family.has_unit_scale
        return np.inf if known else float(self.source.model.weights.count - self.df)

    def _coefficient_table(self, names: Sequence[Hashable], coef: np.ndarray, variances: np.ndarray) -> Table:
        if self.family is not None and self.family.has_classes:
            names = [f"{name} [{label}]" for name in names for label in self.family.classes]  # type: ignore[attr-defined]
        coef, errors = coef.ravel(), np.sqrt(np.maximum(variances, 0)).ravel()
        with np.errstate(all="ignore"):
            rows = np.column_stack([coef, errors, coefficient_p_values(coef / errors, self._residual_dof)])
        return Table("coefficient", ("estimate", "standard error", "p-value"), dict(zip(names, rows, strict=True)))

    def _tables(self) -> tuple[Table, Table, Table, tuple[str, ...]]:
        """Of the coefficients, the terms and the variance components; and the hints."""
        empty = Table("", (), {})
        if self.predictor.uncentring() is None:
            return empty, empty, empty, ()
        names, coef = ["(intercept)", *self.named_coef], np.concatenate([self.intercept[None], self.coef])
        if len(self.coef) > _MOST_COEFFICIENTS:
            hint = f"With over {_MOST_COEFFICIENTS:,} coefficients, standard errors are left out; see .covariance."
            return self._coefficient_table(names, coef, np.nan * coef), empty, empty, (hint,)
        variances = np.asarray(self.covariance).diagonal().T
        return self._coefficient_table(names[-len(variances) :], coef[-len(variances) :], variances), empty, empty, ()

    def __repr__(self) -> str:
        return f"<jaxloo fit: df {self.df}>"


def read_offset(needed: bool, offset: ArrayLike) -> Numbers | None:
    if needed and offset is None:
        raise TypeError("This model has an offset, so predictions need one too: pass offset=, or offset=0 for none.")
    if offset is not None:
        check_finite("offset", offset := read_numbers("offset", offset))
    return offset


def with_offset(dtype: np.dtype, family: Family | None, link: Array, offset: Numbers | None) -> Array:
    """The family's mean of `link` + `offset`."""
    if offset is None and family is None:
        return link
    if offset is not None and offset.shape not in [(), link.shape[:1], link.shape]:
        raise ValueError(f"offset must have shape {link.shape[:1]}, one a new row, but has shape {offset.shape}.")
    return answer(dtype, lambda: _mean(*on_host_or_device((family, link, offset))))


def on_host_or_device(arrays: T) -> T:
    """In NumPy for an eager call on data in the host's memory."""
    in_numpy = as_numpy(arrays) if is_untransformed() else None
    return jax.device_put(arrays) if in_numpy is None else in_numpy


def by_target(values: Array, like: Array) -> Array:
    """One number, or one for each target, to go with the last axis of `like`."""
    return values.reshape((1,) * (like.ndim - values.ndim) + values.shape)


def times_scale(unscaled: Array, scale: Array, rank: int) -> Array:
    """`unscaled` has `rank` axes, and may have a last one of targets or classes."""
    unscaled = unscaled[..., None] if scale.ndim and unscaled.ndim == rank else unscaled
    return unscaled * by_target(scale, unscaled)


def _goodness(model: Model, solution: Solution, _: None) -> tuple[Array, Array]:
    return solution.goodness()


def centred_covariance(model: Model, solution: Solution, _: None) -> Array:
    return solution.coefficient_covariance()


@numpy_or_jit()
def uncentred(centre: Array | None, centred: Array, scale: Array) -> Array:
    centre, V, scale = narrowed((centre, centred, scale))
    if centre is not None and len(V) > len(centre):  # the intercept is the level less centre·β
        for _ in range(2):
            V = updated(V, 0, V[0] - namespace(V).tensordot(centre, V[1:], 1)).swapaxes(0, 1)
    return times_scale(V, scale, 2)


@numpy_or_jit()
def _mean(family: Family | None, link: Array, offset: Numbers | None) -> Array:
    family, link, offset = narrowed((family, link, offset))
    if offset is not None:
        link = link + offset.astype(link.dtype).reshape(offset.shape + (1,) * (link.ndim - offset.ndim))
    return link if family is None else family.mean(link)


@numpy_or_jit()
def _standard_error(variances: Array, scale: Array) -> Array:
    xp = namespace((variances, scale))
    return xp.sqrt(xp.maximum(times_scale(*narrowed((variances, scale)), 1), 0))


@numpy_or_jit("level")
def _interval(
    family: Family | None, link: Array, error: Array, noise: Array | None, rows: Array | None, df: Array, level: float
) -> Interval:
    family, link, error, noise, rows, df = narrowed((family, link, error, noise, rows, df))
    xp = namespace((link, error))
    error = error if noise is None else xp.sqrt(error**2 + by_target(noise, error))
    if rows is None:
        reach = error * float(-scipy.special.ndtri((1 - level) / 2))
    else:
        reach = error * by_target(two_sided_quantile(level, xp.asarray(rows - df)), error)
    ends = [end if family is None else family.mean(end) for end in (link - reach, link + reach)]
    return Interval(xp.minimum(*ends), xp.maximum(*ends))
