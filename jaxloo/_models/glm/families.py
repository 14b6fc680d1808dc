"""The likelihoods."""

import math
from collections.abc import Callable, Hashable
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import gammaln, xlogy

from jaxloo._contract.family import Family
from jaxloo._core.compiled import jit
from jaxloo._core.control import stop_gradient, while_loop
from jaxloo._core.precision import eps
from jaxloo._core.small import padded_to, rounded_up
from jaxloo._core.tree import is_concrete, is_numpy, namespace, static
from jaxloo._core.types import ArrayLike, Numbers, T
from jaxloo._inputs import read_labels, read_numbers
from jaxloo._inputs.weights import Weights
from jaxloo._linalg.arithmetic import masked
from jaxloo._models.glm.special import log_or_zero, logistic_pair, softplus, stirling_remainder

_THETA_RANGE = (math.log(1e-4), math.log(1e10))  # from nearly all zeros, to Poisson's variance at counts of 1e9
_SCALE_STEPS = 5  # of Newton's method for the gamma's scale, which starts within a factor of 2


class Gaussian(Family):
    """Only a model with a large factor is fitted this way. Others are linear smoothers, and have no family."""

    name: ClassVar[str] = "Gaussian"
    is_gaussian: ClassVar[bool] = True
    has_units: ClassVar[bool] = True

    def deviance(self, y: Array, eta: Array) -> Array:
        return (y - eta) ** 2

    def slopes(self, y: Array, eta: Array) -> tuple[Array, Array]:
        return eta - y, namespace(eta).ones_like(eta)

    def curvature_slope(self, y: Array, eta: Array, q: Array) -> Array:
        return 0 * eta

    def mean(self, link: Array) -> Array:
        return link

    def level(self, y: Array, shares: Array, offset: Array) -> Array:
        return shares @ (y - offset)

    def aic(self, y: Array, w: Array, deviance: float) -> Array | float:
        return len(y) * (1 + np.log(2 * np.pi * deviance / len(y))) - np.log(w).sum() + 2


class Binomial(Family):
    name: ClassVar[str] = "binomial"
    domain: ClassVar[str] = "0 or 1, or a proportion with the trials as weights"
    has_scale: ClassVar[bool] = False
    has_unit_scale: ClassVar[bool] = True

    def admits(self, y: Array) -> Array:
        return (y >= 0) & (y <= 1)

    def deviance(self, y: Array, eta: Array) -> Array:
        return 2 * (y * (softplus(-eta) + log_or_zero(y)) + (1 - y) * (softplus(eta) + log_or_zero(1 - y)))

    def slopes(self, y: Array, eta: Array) -> tuple[Array, Array]:
        p, q = logistic_pair(eta)
        return (1 - y) * p - y * q, p * q

    def curvature_slope(self, y: Array, eta: Array, q: Array) -> Array:
        p, rest = logistic_pair(eta)
        return p * rest * (rest - p) * q[:, 0]

    def mean(self, link: Array) -> Array:
        return logistic_pair(link)[0]

    def level(self, y: Array, shares: Array, offset: Array) -> Array:
        return namespace(y).log((shares @ y) / (shares @ (1 - y))) - shares @ offset

    def aic(self, y: Array, w: Array, deviance: float) -> Array | float:
        choices = gammaln(w + 1) - gammaln(w * y + 1) - gammaln(w - w * y + 1)
        return deviance - 2 * np.sum(choices + w * (xlogy(y, y) + xlogy(1 - y, 1 - y)))


class Multinomial(Family):
    """y is a class's position. Under equal penalties the classes' coefficients add up to zero, so η is contrasts."""

    classes: tuple[Hashable, ...] | None = static()

    name: ClassVar[str] = "multinomial"
    domain: ClassVar[str] = "one of the classes"
    has_scale: ClassVar[bool] = False
    has_unit_scale: ClassVar[bool] = True

    @property
    def dimension(self) -> int:
        return len(self.classes or ()) - 1

    @property
    def has_classes(self) -> bool:
        return True

    @property
    def contrasts(self) -> np.ndarray:
        helmert = np.tri(self.dimension, self.dimension + 1) - np.diag(np.arange(1.0, self.dimension + 1), 1)[:-1]
        return helmert / np.linalg.norm(helmert, axis=1, keepdims=True)

    def coded(self, y: ArrayLike, weights: Numbers | None) -> tuple[Self, ArrayLike]:
        if not is_concrete(y):
            if self.classes is None:
                raise TypeError("y is traced, so its classes are unknown; pass jaxloo.families.multinomial(classes).")
            matches = y[..., None] == jnp.asarray(self.classes, y.dtype).reshape((1,) * y.ndim + (-1,))
            return self, jnp.where(matches.any(axis=-1), matches.argmax(axis=-1), -1).astype(np.int32)
        if np.ndim(y) != 1:
            raise ValueError(f"The multinomial family takes one label a row, but y has shape {np.shape(y)}.")
        seen, codes = read_labels("y", y, len(y), weights)
        counted = codes if weights is None or not is_concrete(weights) else codes[np.asarray(weights) > 0]
        classes = self.classes or tuple(seen[np.unique(counted[counted >= 0])].tolist())
        if len(classes) < 2:
            raise ValueError(f"y has only the class {classes[0]!r}; a classifier needs at least two.")
        places = {label: i for i, label in enumerate(classes)}
        return self.replace(classes=classes), np.array([*(places.get(a, -1) for a in seen.tolist()), -1])[codes]

    def admits(self, y: Array) -> Array:
        return y >= 0

    def observed(self, y: Array) -> Array:
        return (y == np.arange(self.dimension + 1, dtype=y.dtype)[None]).astype(y.dtype)

    def deviance(self, y: Array, eta: Array) -> Array:
        xp, link, own = namespace(eta), eta @ self.contrasts.astype(eta.dtype), self.observed(y)
        margins = link - (own * link).sum(axis=1, keepdims=True)
        top = stop_gradient(margins.max(axis=1, keepdims=True))
        others = ((1 - own) * xp.exp(margins - top)).sum(axis=1, keepdims=True)
        return 2 * (top + xp.log1p(others + xp.expm1(-top)))

    def slopes(self, y: Array, eta: Array) -> tuple[Array, Array]:
        contrasts, own = self.contrasts.astype(eta.dtype), self.observed(y)
        p = self.mean(eta @ contrasts)
        # g and c are the mean and the covariance of the classes' vertices. From a row's own, no digit cancels.
        vertices = contrasts.T[None] - (own @ contrasts.T)[:, None]
        weighted = p[:, :, None] * vertices
        g = weighted.sum(axis=1)
        return g, weighted.mT @ vertices - g[:, :, None] * g[:, None]

    def curvature_slope(self, y: Array, eta: Array, q: Array) -> Array:
        contrasts = self.contrasts.astype(eta.dtype)
        p = self.mean(eta @ contrasts)
        centred = contrasts.T[None] - (p @ contrasts.T)[:, None]
        return ((p * (centred @ q * centred).sum(axis=2))[:, :, None] * centred).sum(axis=1)

    def mean(self, link: Array) -> Array:
        odds = namespace(link).exp(link - stop_gradient(link.max(axis=1, keepdims=True)))
        return odds / odds.sum(axis=1, keepdims=True)

    def level(self, y: Array, shares: Array, offset: Array) -> Array:
        return self.contrasts.astype(y.dtype) @ namespace(y).log(shares @ self.observed(y)) - shares @ offset

    def aic(self, y: Array, w: Array, deviance: float) -> Array | float:
        return deviance


class LogLink(Family):
    domain: ClassVar[str] = "zero or more"

    def admits(self, y: Array) -> Array:
        return y >= 0

    def mean(self, link: Array) -> Array:
        return namespace(link).exp(link)

    def level(self, y: Array, shares: Array, offset: Array) -> Array:
        xp, top = namespace((y, offset)), offset.max(axis=0)
        return xp.log(shares @ y) - xp.log(shares @ xp.exp(offset - top[None])) - top

    def saturated_curvature(self, y: Array) -> Array:
        return masked(self.slopes(y, log_or_zero(y))[1], y > 0)


def _poisson_deviance(y: Array, eta: Array) -> Array:
    xp, t = namespace((y, eta)), eta - log_or_zero(y)
    return 2 * xp.where(y > 0, y * (xp.expm1(t) - t), xp.exp(eta))


class Poisson(LogLink):
    name: ClassVar[str] = "poisson"
    has_scale: ClassVar[bool] = False
    has_unit_scale: ClassVar[bool] = True

    def deviance(self, y: Array, eta: Array) -> Array:
        return _poisson_deviance(y, eta)

    def slopes(self, y: Array, eta: Array) -> tuple[Array, Array]:
        mean = self.mean(eta)
        return mean - y, mean

    def curvature_slope(self, y: Array, eta: Array, q: Array) -> Array:
        return self.mean(eta) * q[:, 0]

    def aic(self, y: Array, w: Array, deviance: float) -> Array | float:
        return deviance - 2 * w @ (xlogy(y, y) - y - gammaln(y + 1))


class Gamma(LogLink):
    name: ClassVar[str] = "gamma"
    domain: ClassVar[str] = "positive"

    def admits(self, y: Array) -> Array:
        return y > 0

    def deviance(self, y: Array, eta: Array) -> Array:
        xp = namespace((y, eta))
        t = xp.log(y) - eta
        return 2 * (xp.expm1(t) - t)

    def slopes(self, y: Array, eta: Array) -> tuple[Array, Array]:
        xp = namespace((y, eta))
        t = xp.log(y) - eta
        return -xp.expm1(t), xp.exp(t)

    def curvature_slope(self, y: Array, eta: Array, q: Array) -> Array:
        return -self.slopes(y, eta)[1] * q[:, 0]

    def pearson(self, y: Array, eta: Array, shares: Array) -> Array:
        return self.slopes(y, eta)[0] ** 2

    def minus_log_likelihood(self, y: Array, weights: Weights, deviance: Array, contrasts: Array) -> Array:
        """The extended quasi-likelihood at scale φ, plus Stirling's remainder at each row's shape w/φ."""
        xp, w, h = namespace(deviance), namespace(weights).where(weights.counted, weights.values, 1), eps(y) ** 0.25

        def excess(shift: Array, w: Array) -> Array:
            """Over that likelihood's minimum, where log φ is `shift` above its minimiser; all the scale's part."""
            remainders = masked(stirling_remainder(w * xp.exp(-shift)), weights.counted).sum()
            return contrasts * (xp.expm1(-shift) + shift) / 2 + remainders

        def differences(shift: Array, w: Array) -> tuple[Array, Array]:
            below, value, above = (excess(shift + step, w) for step in (-h, 0, h))
            return (above - below) / (2 * h), (above - 2 * value + below) / h**2

        def newton(state: tuple[Array, Array]) -> tuple[Array, Array]:
            slope, curvature = differences(state[0], stop_gradient(shapes))
            return state[0] - slope / curvature, state[1] + 1

        shapes = w * contrasts / deviance
        start = xp.zeros_like(stop_gradient(deviance)), xp.asarray(0, np.int32)
        shift = stop_gradient(while_loop(lambda state: state[1] < _SCALE_STEPS, newton, start)[0])
        slope, curvature = differences(shift, shapes)  # a last step, which carries the derivatives
        shift = shift - slope / stop_gradient(curvature)
        return super().minus_log_likelihood(y, weights, deviance, contrasts) + excess(shift, shapes)

    def aic(self, y: Array, w: Array, deviance: float) -> Array | float:
        shape = w.sum() / deviance  # as in R
        return shape * deviance + w @ (2 * np.log(y) + np.log(2 * np.pi / shape) + 2 * stirling_remainder(shape)) + 2


class NegativeBinomial(LogLink):
    """The variance is μ + μ²/θ."""

    theta: Array | None

    name: ClassVar[str] = "negative binomial"
    has_scale: ClassVar[bool] = False

    @property
    def free_range(self) -> tuple[float, float] | None:
        return _THETA_RANGE if self.theta is None else None

    def at(self, log_parameter: Array) -> Self:
        return self.replace(theta=namespace(log_parameter).exp(log_parameter))

    @property
    def _theta(self) -> Array:
        if self.theta is None:
            raise ValueError("θ is unknown. Give it to negative_binomial, or estimate it by tune(model, jaxloo.reml).")
        return self.theta

    def deviance(self, y: Array, eta: Array) -> Array:
        xp, theta, t = namespace((y, eta)), self._theta, eta - log_or_zero(y)
        # With s = log((μ + θ)/(y + θ)), d/2 is θs + y(s − t), and each factor keeps its digits as θ → 0 or ∞.
        share = y / (y + theta)
        s, gap = _log_mixture(share, theta / (y + theta), t), _log_mixture(theta / (y + theta), share, -t)
        return 2 * xp.where(y > 0, theta * s + y * gap, theta * softplus(eta - xp.log(theta)))

    def slopes(self, y: Array, eta: Array) -> tuple[Array, Array]:
        p, q = logistic_pair(eta - namespace(eta).log(self._theta))
        return self._theta * p - y * q, (y + self._theta) * p * q

    def curvature_slope(self, y: Array, eta: Array, q: Array) -> Array:
        return (y + self._theta) * Binomial().curvature_slope(y, eta - namespace(eta).log(self._theta), q)

    def pearson(self, y: Array, eta: Array, shares: Array) -> Array:
        mean = self.mean(eta)
        return (y - mean) ** 2 / (mean + mean**2 / self._theta)

    def minus_log_likelihood(self, y: Array, weights: Weights, deviance: Array, contrasts: Array) -> Array:
        return deviance / 2 - weights.values @ self._over_poisson(y[:, 0])

    def _over_poisson(self, y: Array) -> Array:
        """Each row's saturated log likelihood, less that of Poisson's."""
        theta = self._theta
        return stirling_remainder(y + theta) - stirling_remainder(theta) - namespace(y).log1p(y / theta) / 2

    def aic(self, y: Array, w: Array, deviance: float) -> Array | float:
        return Poisson().aic(y, w, deviance) - 2 * w @ self._over_poisson(y)


def _log_mixture(p: Array, q: Array, t: Array) -> Array:
    """log(p·eᵗ + q), where p + q = 1."""
    xp = namespace((p, t))
    change = p * xp.expm1(t)
    return xp.where(change > -0.5, xp.log1p(xp.maximum(change, -0.5)), xp.log(p * xp.exp(t) + q))


class Tweedie(LogLink):
    """The variance is proportional to μ to the `power`."""

    power: Array

    name: ClassVar[str] = "Tweedie"

    def deviance(self, y: Array, eta: Array) -> Array:
        xp, a, b, log_y = namespace((y, eta)), 1 - self.power, 2 - self.power, log_or_zero(y)
        t = eta - log_y
        relative = xp.where(y > 0, xp.expm1(b * t) / b - xp.expm1(a * masked(t, y > 0)) / a, xp.exp(b * t) / b)
        return 2 * xp.exp(b * log_y) * relative

    def slopes(self, y: Array, eta: Array) -> tuple[Array, Array]:
        xp, a, b = namespace((y, eta)), 1 - self.power, 2 - self.power
        rising, falling = xp.exp(b * eta), y * xp.exp(a * eta)
        return rising - falling, b * rising - a * falling

    def curvature_slope(self, y: Array, eta: Array, q: Array) -> Array:
        a, b = 1 - self.power, 2 - self.power
        return (b * b * self.mean(b * eta) - a * a * y * self.mean(a * eta)) * q[:, 0]

    def pearson(self, y: Array, eta: Array, shares: Array) -> Array:
        return (y - self.mean(eta)) ** 2 * self.mean(-self.power * eta)


class Huber(Family):
    delta: Array

    name: ClassVar[str] = "Huber"
    has_units: ClassVar[bool] = True

    def deviance(self, y: Array, eta: Array) -> Array:
        g = self.slopes(y, eta)[0]
        return g * (2 * (eta - y) - g)

    def slopes(self, y: Array, eta: Array) -> tuple[Array, Array]:
        xp, inside = namespace((y, eta)), abs(eta - y) <= self.delta
        return xp.where(inside, eta - y, self.delta * xp.sign(eta - y)), inside.astype(eta.dtype)

    def curvature_slope(self, y: Array, eta: Array, q: Array) -> Array:
        return 0 * eta

    def mean(self, link: Array) -> Array:
        return link

    def saturated_curvature(self, y: Array) -> Array:
        return 1 + 0 * y

    def level(self, y: Array, shares: Array, offset: Array) -> Array:
        xp = namespace((y, shares, offset))
        return xp.nanmedian(xp.where(shares[:, None] > 0, y - offset, np.nan), axis=0)


class Custom(Family):
    unit_deviance: Callable[[Array, Array], Array] = static()
    inverse_link: Callable[[Array], Array] | None = static()

    name: ClassVar[str] = "custom"
    domain: ClassVar[str] = "a value whose deviance is finite"
    has_units: ClassVar[bool] = True

    def admits(self, y: Array) -> Array:
        return namespace(y).isfinite(self.deviance(y, 0 * y))

    def deviance(self, y: Array, eta: Array) -> Array:
        return _in_jax(_with_slopes, self.unit_deviance, y, eta)[0]

    def slopes(self, y: Array, eta: Array) -> tuple[Array, Array]:
        return _in_jax(_with_slopes, self.unit_deviance, y, eta)[1:]

    def curvature_slope(self, y: Array, eta: Array, q: Array) -> Array:
        return _in_jax(_third_derivative, self.unit_deviance, y, eta) * q[:, 0] / 2

    def mean(self, link: Array) -> Array:
        return link if self.inverse_link is None else _in_jax(_elementwise, self.inverse_link, link)

    def level(self, y: Array, shares: Array, offset: Array) -> Array:
        """By bisection on the slope, in asinh η, since nothing is known of the link."""
        xp, y = namespace((y, shares, offset)), stop_gradient(y)

        def halve(state: tuple[Array, Array]) -> tuple[Array, Array]:
            middle, width = state
            slope = shares @ self.slopes(y, offset + xp.sinh(middle)[None])[0]
            return middle - xp.sign(xp.where(xp.isnan(slope), middle, slope)) * width, width / 2

        start = xp.zeros(1, y.dtype), xp.asarray(math.log(np.finfo(y.dtype).max) / 4, y.dtype)
        return xp.sinh(while_loop(lambda state: state[1] > eps(y), halve, start)[0])


def _in_jax(program: Callable[..., T], function: Callable[..., Array], *arrays: Array) -> T:
    """A user's function of each cell. NumPy's arrays are padded for it, and its results go back to NumPy."""
    if not is_numpy(arrays):
        return program(function, arrays)
    n = len(arrays[0])
    results = program(function, [padded_to(a, rounded_up(n), a[:1]) for a in arrays])
    return jax.tree.map(lambda a: np.asarray(a)[:n], results)


@jit("function")
def _elementwise(function: Callable[..., Array], arrays: list[Array]) -> Array:
    return jax.vmap(function)(*(a.ravel() for a in arrays)).reshape(arrays[0].shape).astype(arrays[0].dtype)


@jit("function")
def _with_slopes(function: Callable[[Array, Array], Array], arrays: list[Array]) -> tuple[Array, Array, Array]:
    (y, eta), one = arrays, jnp.ones_like(arrays[1])

    def of_eta(eta: Array) -> Array:
        return _elementwise(function, [y, eta])

    (d, slope), (_, curvature) = jax.jvp(lambda eta: jax.jvp(of_eta, (eta,), (one,)), (eta,), (one,))
    return d, slope / 2, curvature / 2


@jit("function")
def _third_derivative(function: Callable[[Array, Array], Array], arrays: list[Array]) -> Array:
    y, eta = arrays
    return jax.jvp(lambda eta: 2 * _with_slopes(function, [y, eta])[2], (eta,), (jnp.ones_like(eta),))[1]


def _parameter(name: str, value: ArrayLike, low: float, high: float, wanted: str) -> Array:
    number = read_numbers(name, value)
    if number.ndim > 1 or (
        is_concrete(number) and not np.all((low < np.asarray(number)) & (np.asarray(number) < high))
    ):
        raise ValueError(f"{name} must be {wanted}, or one such number for each target, but is {value!r}.")
    if is_concrete(number):
        return np.array(number, np.float64)  # type: ignore[return-value]
    return jnp.where((low < (number := number.astype(float))) & (number < high), number, np.nan)


def multinomial(classes: ArrayLike = None) -> Family:
    """The softmax, with penalised coefficients for every class: d = −2·log p(y).

    Args:
        classes: all the labels, which a traced y needs. By default they are those in the data.

    Returns:
        A family. `family="multinomial"` is short for the default one.

    >>> import jaxloo as jl
    >>> model = jl.ridge([[0], [1], [2]], list("bac"), family=jl.families.multinomial())
    >>> jl.fit(model, 0.0).family.classes
    ('a', 'b', 'c')
    """
    if classes is None:
        return Multinomial(classes=None)
    if np.ndim(classes) != 1 or len(listed := read_labels("classes", classes, len(classes))[0]) < 2:
        raise ValueError(f"classes must list at least two labels, but is {classes!r}.")
    return Multinomial(classes=tuple(listed.tolist()))


def negative_binomial(theta: ArrayLike = None) -> Family:
    """Counts with mean μ = exp η and variance μ + μ²/θ: d = 2y·log(y/μ) − 2(y + θ)·log((y + θ)/(μ + θ)).

    Args:
        theta: positive. Without it, `tune(model, reml)` estimates it, as `.fit.family.theta`.

    Returns:
        A family.

    >>> import jaxloo as jl
    >>> model = jl.ridge([[0], [0], [1], [1]], [0, 4, 1, 9], family=jl.families.negative_binomial(2))
    >>> print(jl.fit(model, -30.0).predict([[0], [1]]).round(6))
    [2. 5.]
    """
    return NegativeBinomial(theta=None if theta is None else _parameter("theta", theta, 0, np.inf, "positive"))


def tweedie(power: ArrayLike) -> Family:
    """Amounts that may be exactly zero, with mean μ = exp η and variance φ·μᵖ.

    Args:
        power: p, between 1 (Poisson) and 2 (gamma).

    Returns:
        A family.

    >>> import jaxloo as jl
    >>> model = jl.ridge([[0], [0], [1], [1]], [0, 4, 1.5, 8.5], family=jl.families.tweedie(1.5))
    >>> print(jl.fit(model, -30.0).predict([[0], [1]]).round(6))
    [2. 5.]
    """
    return Tweedie(power=_parameter("power", power, 1, 2, "between 1 and 2"))


def huber(delta: ArrayLike) -> Family:
    """Robust regression: with e = y − η, d = e² up to |e| = δ, and δ·(2|e| − δ) beyond.

    Args:
        delta: δ, in y's units. 1.345 times the noise's standard deviation is usual.

    Returns:
        A family.

    >>> import jaxloo as jl
    >>> model = jl.ridge([[0], [0], [0], [0]], [1, 1, 1, 1000], family=jl.families.huber(3))
    >>> round(float(jl.fit(model, 0.0).intercept), 6)
    2.0
    """
    return Huber(delta=_parameter("delta", delta, 0, np.inf, "positive"))


def custom(deviance: Callable[[Array, Array], Array], mean: Callable[[Array], Array] | None = None) -> Family:
    """A family from its unit deviance. Autodiff supplies the rest.

    Args:
        deviance: a JAX function of one y and one η, convex in η. For `gcv` and `reml`, its least value should be 0.
        mean: a JAX function of η. The default is η itself.

    Returns:
        A family. Make it once, since each new function is compiled again.

    >>> import jaxloo as jl
    >>> squared = jl.families.custom(lambda y, eta: (y - eta) ** 2)
    >>> round(float(jl.loo(jl.ridge([[-1], [0], [1]], [0, 1, 3], family=squared), 0.0)), 2)
    1.75
    """
    if not callable(deviance) or not (mean is None or callable(mean)):
        raise TypeError(f"deviance and mean must be JAX functions, but are {deviance!r} and {mean!r}.")
    return Custom(unit_deviance=deviance, inverse_link=mean)


def read_family(family: Family | str) -> Family | None:
    """None stands for the Gaussian."""
    named = {"gaussian": None, "binomial": Binomial(), "multinomial": multinomial()}
    named |= {"poisson": Poisson(), "gamma": Gamma()}
    if isinstance(family, Family):
        return family
    if not isinstance(family, str) or family not in named:
        raise ValueError(f"family must be one of {list(named)}, or come from jaxloo.families, but is {family!r}.")
    return named[family]
