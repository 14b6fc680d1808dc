"""Residuals that suit the family: near to standard normal, if the model is right."""

from typing import NamedTuple

import numpy as np
import scipy.stats
from scipy.special import gammainc, gammaincc, ndtri

from jaxloo._contract.family import Family
from jaxloo._models.glm.families import (
    Binomial,
    Custom,
    Gamma,
    LogLink,
    Multinomial,
    NegativeBinomial,
    Poisson,
    Tweedie,
)
from jaxloo._plots.sample import Sample

_TERMS, _DEVIATIONS = 100, 8  # of Tweedie's series: how many, and how far either side of the mean count
_WHOLE = 1e-6  # how far, for its size, float32 may leave a count from a whole number


class Residuals(NamedTuple):
    values: np.ndarray  # in the rows that count
    name: str


def deviances(family: Family, y: np.ndarray, link: np.ndarray) -> np.ndarray:
    """From η as users see it."""
    with np.errstate(all="ignore"):
        eta = link @ family.contrasts.T if family.has_classes else link
        return np.maximum(family.deviance(y, eta), 0)  # type: ignore[arg-type]


def standardised(sample: Sample, seed: int) -> Residuals:
    family, w, y = sample.family, sample.w, sample.y
    if (tails := _tails(sample)) is not None:
        # A step of the distribution function is crossed at random. Each tail keeps its own digits.
        # The stream is spawned, since simulated data may well have come from this very seed.
        share = np.random.default_rng(seed).spawn(1)[0].uniform(size=len(y))
        below, above = (
            np.maximum((1 - share) * before + share * after, np.finfo(float).tiny) for before, after in tails
        )
        return Residuals(np.where(below < above, ndtri(below), -ndtri(above)), "quantile residual")
    errors, link, name = sample.own(sample.fit.residuals)[:, 0], sample.own(sample.fit.link), "standardised residual"
    if isinstance(family, Custom):
        errors, name = -np.asarray(family.slopes(y[:, None], link)[0])[:, 0], "score residual"  # type: ignore[arg-type]
    elif isinstance(family, Binomial | LogLink):
        errors, name = np.sign(errors) * np.sqrt(deviances(family, y[:, None], link)[:, 0]), "deviance residual"
    errors = np.sqrt(w) * errors
    is_scaled = family is None or family.has_scale or isinstance(family, Custom)
    return Residuals(errors / (np.sqrt(np.mean(errors**2)) or 1) if is_scaled else errors, name)


def _tails(sample: Sample) -> np.ndarray | None:
    """[[P(Y < y), P(Y ≤ y)], [P(Y ≥ y), P(Y > y)]], if the family says what they are.

    A row of weight w is the mean of w draws, as in the deviance.
    """
    family, w, y = sample.family, sample.w, sample.y
    if isinstance(family, Multinomial):
        shares, order = np.asarray(sample.fit.fitted, float)[sample.counted], np.arange(family.dimension + 1)
        before, own, after = ((shares * f(order, y[:, None])).sum(axis=1) for f in (np.less, np.equal, np.greater))
        return np.array([[before, before + own], [after + own, after]])
    mean, total, step = sample.own(sample.fit.fitted)[:, 0], np.round(w * y), 1
    dispersion = np.ravel(sample.fit.scale)[sample.columns[0]] / w
    if isinstance(family, Tweedie):
        return _tweedie_tails(y, mean, dispersion, float(family.power))
    if isinstance(family, Gamma):
        law, total, step = scipy.stats.gamma(1 / dispersion, scale=mean * dispersion), y, 0
    elif not _is_whole(w * y):
        return None
    elif isinstance(family, Binomial) and _is_whole(w):
        law = scipy.stats.binom(np.round(w), mean)
    elif isinstance(family, Poisson):
        law = scipy.stats.poisson(w * mean)
    elif isinstance(family, NegativeBinomial):
        theta = np.asarray(family.theta, float)
        law = scipy.stats.nbinom(w * theta, theta / (theta + mean))
    else:
        return None
    return np.array([[tail(total - step), tail(total)] for tail in (law.cdf, law.sf)])


def _tweedie_tails(y: np.ndarray, mean: np.ndarray, dispersion: np.ndarray, power: float) -> np.ndarray:
    """y is the sum of a Poisson number of gamma draws. If that number has a wide range, even steps stand for it."""
    rate, shape = mean ** (2 - power) / (dispersion * (2 - power)), (2 - power) / (power - 1)
    scaled, reach = y * rate * shape / mean, _DEVIATIONS * np.sqrt(rate)
    first, step = np.maximum(np.floor(rate - reach), 1), np.ceil(2 * reach / _TERMS)
    below, above = np.exp(-rate), np.zeros_like(rate)
    for term in range(_TERMS):
        share = step * scipy.stats.poisson.pmf(count := first + step * term, rate)
        below, above = below + share * gammainc(count * shape, scaled), above + share * gammaincc(count * shape, scaled)
    return np.array([[np.where(y > 0, below, 0), below], [np.where(y > 0, above, 1), above]])


def _is_whole(values: np.ndarray) -> bool:
    return np.allclose(values, np.round(values), rtol=_WHOLE, atol=0)
