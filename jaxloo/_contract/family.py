"""What a likelihood answers."""

import math
from abc import abstractmethod
from typing import ClassVar, Self

import numpy as np
from jax import Array

from jaxloo._core.tree import Tree, namespace
from jaxloo._core.types import ArrayLike, Numbers
from jaxloo._inputs.weights import Weights


class Family(Tree):
    """A unit deviance d(y, η), convex in η, and the mean that goes with η.

    Its methods are written against `namespace`. They take y as (n, 1) and η as (n, `dimension`).
    """

    name: ClassVar[str]
    domain: ClassVar[str] = "finite"  # of y, as an error puts it
    has_scale: ClassVar[bool] = True  # whether its likelihood has an unknown one
    is_gaussian: ClassVar[bool] = False
    has_unit_scale: ClassVar[bool] = False  # whether standard errors take it to be 1, and not Pearson's
    has_units: ClassVar[bool] = False  # whether η may be in y's units; if not, a change of 1 in it is large

    @abstractmethod
    def deviance(self, y: Array, eta: Array) -> Array:
        """(n, 1)."""

    @abstractmethod
    def slopes(self, y: Array, eta: Array) -> tuple[Array, Array]:
        """g = ½∂d/∂η, and the curvature c = ½∂²d/∂η², which is (n, 1) or (n, dimension, dimension)."""

    @abstractmethod
    def curvature_slope(self, y: Array, eta: Array, q: Array) -> Array:
        """∂tr(cq)/∂η, for a constant q, (n, dimension, dimension)."""

    @abstractmethod
    def mean(self, link: Array) -> Array:
        """From η as users see it."""

    @abstractmethod
    def level(self, y: Array, shares: Array, offset: Array) -> Array:
        """Roughly the best constant, (dimension,), for rows whose `shares` of the weight add up to 1."""

    def admits(self, y: Array) -> Array:
        return y == y

    def pearson(self, y: Array, eta: Array, shares: Array) -> Array:
        """Each row's squared Pearson residual. This one gives the sandwich estimate."""
        g, c = self.slopes(y, eta)
        return g * g / (shares @ c)[None]

    def saturated_curvature(self, y: Array) -> Array | None:
        """c where each row is fitted exactly, if that depends on y."""
        return None

    def minus_log_likelihood(self, y: Array, weights: Weights, deviance: Array, contrasts: Array) -> Array:
        """Up to a constant, at the best scale. The default is the extended quasi-likelihood.

        `deviance` includes the penalty, and `contrasts` is n less the unpenalised dimension.
        """
        if not self.has_scale:
            return deviance / 2
        xp = namespace(deviance)
        log_weights = xp.log(xp.where(weights.counted, weights.values, 1)).sum()
        return (contrasts * (1 + xp.log(2 * math.pi * deviance / contrasts)) - log_weights) / 2

    def aic(self, y: Array, w: Array, deviance: float) -> Array | float:
        """−2·log likelihood, plus 2 for an estimated scale, from the counted rows. NaN if there is no closed form."""
        return np.nan

    # For a family with classes, whose η has one coordinate fewer than users see.

    @property
    def dimension(self) -> int:
        return 1

    @property
    def has_classes(self) -> bool:
        return False

    @property
    def contrasts(self) -> np.ndarray:
        """Orthonormal rows, which map η to the link that users see."""
        return np.ones((1, 1))

    def coded(self, y: ArrayLike, weights: Numbers | None) -> tuple[Self, ArrayLike]:
        """The family once it has seen y, and y as numbers."""
        return self, y

    def observed(self, y: Array) -> Array:
        """y on the scale of the mean."""
        return y

    # For a family with a shape parameter that `tune` estimates.

    @property
    def free_range(self) -> tuple[float, float] | None:
        """Of that parameter's log, while it is unknown."""
        return None

    def at(self, log_parameter: Array) -> Self:
        return self
