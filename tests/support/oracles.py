"""Each model's definition, solved directly in NumPy. They share no code with jaxloo."""

import itertools
import math
import re
from fractions import Fraction

import numpy as np
from scipy.interpolate import BSpline, make_smoothing_spline
from scipy.linalg import null_space


def close(got, want, rtol=1e-9):
    """Assert agreement relative to the largest finite entry. An infinity must match exactly, and NaN always fails."""
    got, want = np.asarray(got), np.asarray(want)
    assert got.shape == want.shape
    largest = np.max(np.abs(want), initial=0, where=np.isfinite(want))
    np.testing.assert_allclose(got, want, rtol=0, atol=rtol * largest, equal_nan=False)


def assert_no_tf32(lowered):
    products = re.findall(r"stablehlo\.dot_general.*", lowered.as_text())
    assert not [line for line in products if "[HIGHEST, HIGHEST]" not in line]


def coefficients(X, y, w, roots, intercept=True):
    """The intercept and β that minimise Σw(y − b − Xβ)² + ‖roots·β‖², of least ‖β‖."""
    x_mean, y_mean = (intercept * np.average(a, 0, w) for a in (X, y))
    stack = np.vstack([np.sqrt(w)[:, None] * (X - x_mean), *roots])
    right = np.zeros((len(stack), *y.shape[1:]))
    right[: len(y)] = (np.sqrt(w) * (y - y_mean).T).T
    beta = np.linalg.lstsq(stack, right, rcond=1e-11)[0]
    return y_mean - x_mean @ beta, beta


def regression(X, y, w, roots, new, intercept=True):
    b, beta = coefficients(X, y, w, roots, intercept)
    return b + new @ beta


def by_qr(X, y, lam, w=None, root=None):
    """LOO and the coefficients, from Householder QR of the stacked problem."""
    w, root = np.ones(len(X)) if w is None else w, np.eye(X.shape[1]) if root is None else root
    X = np.column_stack([np.ones(len(X)), X - X[0]]) * np.sqrt(w)[:, None]
    Q, R = np.linalg.qr(np.vstack([X, np.sqrt(lam) * np.pad(root, ((0, 0), (1, 0)))]))
    Q, y = Q[: len(X)], (y.T * np.sqrt(w)).T
    r = (y - Q @ (Q.T @ y)).T / (1 - np.sum(Q**2, axis=1))
    return np.sum(r**2, axis=-1) / w.sum(), np.linalg.solve(R, Q.T @ y)[1:]


def kernel(G, y, w, cross, intercept):
    used = np.flatnonzero(w)
    system = G[np.ix_(used, used)] + np.diag(1 / w[used])
    ones = np.linalg.solve(system, np.ones(len(used)))
    b = intercept * (ones @ y[used]) / ones.sum()
    return b + cross[:, used] @ np.linalg.solve(system, y[used] - b)


def reml(y, w, G, fixed):
    """Minus the log likelihood of the contrasts, up to a constant, where y ~ N(fixed·b, σ²(G + W⁻¹)) at the best σ²."""
    used = np.flatnonzero(w)
    contrasts = null_space(fixed[used].T, rcond=1e-10)
    covariance = contrasts.T @ (G[np.ix_(used, used)] + np.diag(1 / w[used])) @ contrasts
    z = contrasts.T @ y[used]
    return (len(z) * np.log(np.sum(z * np.linalg.solve(covariance, z), axis=0)) + np.linalg.slogdet(covariance)[1]) / 2


def mixed_model(X, roots):
    """`reml`'s G and fixed columns, for a regression with an intercept: what is penalised is random."""
    root = np.vstack(roots)
    random = X @ np.linalg.pinv(root, rcond=1e-10)
    return random @ random.T, np.column_stack([np.ones(len(X)), X @ null_space(root, rcond=1e-10)])


def spline(x, y, w, lam, new):
    knots, group = np.unique(x[w > 0], return_inverse=True)
    shares = (group == np.arange(len(knots))[:, None]) * w[w > 0]
    curve = make_smoothing_spline(knots, shares @ y[w > 0] / shares.sum(1)[:, None], shares.sum(1), lam)
    inside = np.clip(new, knots[0], knots[-1])
    return curve(inside) + (new - inside)[:, None] * curve(inside, 1)


def whittaker(y, w, lam, order):
    identity = np.eye(len(y))
    return regression(identity, y, w, [np.sqrt(lam) * np.diff(identity, order, axis=0)], identity, intercept=False)


def local(x, y, w, bandwidth, degree, new):
    def at(point):
        offsets = (x - point).reshape(len(x), -1)
        root = np.sqrt(w * np.exp(-np.sum((offsets / bandwidth) ** 2, axis=1) / 2))[:, None]
        products = (c for d in range(degree + 1) for c in itertools.combinations_with_replacement(offsets.T, d))
        basis = np.column_stack([np.prod([np.ones(len(x)), *c], axis=0) for c in products])
        return np.linalg.lstsq(root * basis, root * y, rcond=None)[0][0]

    return np.array([at(point) for point in new])


def jackknife_plus(predictions, errors, level):
    """From each refit's predictions, (n, new, …), and its error in the row that it left out, (n, …)."""
    rank, margins = math.ceil(Fraction(str(level)) * (len(errors) + 1)), np.abs(errors)[:, None]
    return np.sort(predictions - margins, axis=0)[-rank], np.sort(predictions + margins, axis=0)[rank - 1]


def b_splines(x, k, data):
    """k cubic B-splines on even knots that reach 0.1% beyond the data."""
    margin = 0.001 * np.ptp(data)
    knots = data.min() - margin + (np.ptp(data) + 2 * margin) / (k - 3) * np.arange(-3, k + 1)
    return BSpline.design_matrix(x, knots, 3, extrapolate=True).toarray()


def second_differences(k):
    return np.diff(np.eye(k), 2, axis=0)
