"""Tests that a block of coefficients is zero, in NumPy.

Each takes `dof`, the residual degrees of freedom behind an estimated scale, or inf for a known one.
"""

import numpy as np
import scipy.integrate
import scipy.optimize
import scipy.spatial
import scipy.stats

_RESOLVED = 1e-12  # of the largest eigenvalue
_LEAST_Z = 3.3  # standard errors; a right model's neighbouring residuals agree so well once in 2,000 times
_MOST_NEIGHBOURS = 20_000  # rows to look at, which is enough for a pattern that matters


def tail(statistic: float, weights: np.ndarray, dof: float) -> float:
    """P(Σ weightⱼ·χ²₁ > statistic·χ²_dof/dof), to several digits however small it is.

    It inverts the moment generating function along a parabola through its saddle point.
    """
    weights = weights[weights > _RESOLVED * weights.max(initial=0)]
    if not len(weights) or not 0 < statistic < np.inf:
        return 1.0 if not len(weights) or statistic <= 0 else 0.0 if statistic == np.inf else np.nan
    statistic, weights = statistic / weights.max(), weights / weights.max()

    def log_integrand(s: complex) -> complex:
        other = s * statistic if dof == np.inf else dof / 2 * np.log(1 + 2 * s * statistic / dof)
        return -np.log(1 - 2 * s * weights).sum() / 2 - other - np.log(s)

    saddle = scipy.optimize.minimize_scalar(log_integrand, bounds=(0, 1 / 2), options={"xatol": 1e-12}).x
    curvature = 2 * np.sum((weights / (1 - 2 * saddle * weights)) ** 2) + 1 / saddle**2
    peak, width, bend = log_integrand(saddle), curvature**-0.5, 1 / (4 * (1 / 2 - saddle) * weights.sum())

    def integrand(t: float) -> float:
        return (
            np.exp(log_integrand(saddle + bend * (width * t) ** 2 + 1j * width * t) - peak)
            * (1 - 2j * bend * width * t)
        ).real

    return min(
        1.0, float(np.exp(peak) * width / np.pi * scipy.integrate.quad(integrand, 0, np.inf, full_output=True)[0])
    )


def coefficient_p_values(ratios: np.ndarray, dof: float) -> np.ndarray:
    """From estimates over their standard errors."""
    return 2 * scipy.stats.t.sf(abs(ratios), dof)


def _whitened(coef: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """Along the covariance's eigenvectors, largest variance first, as far as they are resolved."""
    values, vectors = np.linalg.eigh(covariance)
    resolved = values > _RESOLVED * values.max()
    return (coef @ vectors[:, resolved] / np.sqrt(values[resolved]))[::-1]


def unpenalised_p_value(coef: np.ndarray, covariance: np.ndarray, dof: float) -> float:
    """Wald's test."""
    errors = np.sqrt(np.diag(covariance))
    errors = np.where(errors > 0, errors, 1)
    z = _whitened(coef / errors, covariance / np.outer(errors, errors))
    return tail(z @ z, np.ones(len(z)), dof)


def smooth_p_value(coef: np.ndarray, covariance: np.ndarray, gram: np.ndarray, rank: float, dof: float) -> float:
    """Wood's test: Wald's on the term's fitted values, with a pseudo-inverse whose rank need not be whole.

    `gram` is XᵀWCX of its centred columns, and `rank` is its share of tr(2F − F²).
    """
    values, vectors = np.linalg.eigh(gram)
    root = vectors * np.sqrt(np.maximum(values, 0))
    z = _whitened(coef @ root, root.T @ covariance @ root)
    whole, part = int(rank), rank % 1
    if whole == 0 or whole >= len(z):
        z = z[: max(whole, 1)]
        return tail(z @ z, np.ones(len(z)), dof)
    # The last two directions share 1 + part, so that the statistic's mean is the rank and its variance twice that.
    coupling = np.sqrt(part * (1 - part) / 2)
    weights = np.r_[np.ones(whole - 1), np.linalg.eigvalsh([[1, coupling], [coupling, part]])]
    plain, cross = z[:whole] @ z[:whole] + part * z[whole] ** 2, 2 * coupling * z[whole - 1] * z[whole]
    return (
        tail(plain + cross, weights, dof) + tail(plain - cross, weights, dof)
    ) / 2  # an eigenvector's sign is chance


def random_p_value(coef: np.ndarray, covariance: np.ndarray, influence: np.ndarray, dof: float) -> float:
    """Wood's test that a variance component is zero. `influence` is the term's block of F, or both are diagonals."""
    if covariance.ndim == 1:
        return tail(np.sum(coef**2 * influence / covariance), influence**2, dof)
    # FV⁻¹ is what the data alone says of the term, once the others have had their share.
    statistic = coef @ np.linalg.solve(covariance, influence @ coef)
    return tail(statistic, np.linalg.eigvals(influence).real ** 2, dof)


def has_pattern(points: np.ndarray, residuals: np.ndarray) -> bool:
    """Whether the residuals of nearest neighbours among these points agree more than chance allows."""
    chosen = np.random.default_rng(0).permutation(len(points))[:_MOST_NEIGHBOURS]
    points, e = points[chosen], scipy.stats.rankdata(residuals[chosen]) - (len(chosen) + 1) / 2
    spread = np.where(points.std(axis=0) > 0, points.std(axis=0), 1)
    # A little jitter makes tied rows one another's neighbours at random.
    points = points / spread + 1e-9 * np.random.default_rng(1).normal(size=points.shape)
    nearest = scipy.spatial.KDTree(points).query(points, [2])[1][:, 0]
    pairs = np.unique(np.sort(np.column_stack([np.arange(len(e)), nearest]), axis=1), axis=0)
    return bool(e[pairs].prod(axis=1).sum() > _LEAST_Z * np.sqrt(len(pairs)) * e.var())
