"""Splines and Whittaker's smoother from their banded normal equations, in hundreds of digits."""

import decimal
import math
from collections import defaultdict
from decimal import Decimal
from types import SimpleNamespace

import numpy as np

DIGITS = decimal.Context(prec=250)


def decimals(values):
    return [Decimal(float(v)) for v in values]


def solve_banded(A, b, band):
    """A⁻¹b, the diagonal of A⁻¹ (by Takahashi's recurrence) and log det A, from A's upper band."""
    n, L, Z = len(b), {}, {}
    later = [range(i + 1, min(i + band + 1, n)) for i in range(n)]
    for i in range(n):
        for j in later[i]:
            L[i, j] = A[i, j] / A[i, i]
            b[j] -= L[i, j] * b[i]
            for k in range(j, later[i].stop):
                A[j, k] -= L[i, j] * A[i, k]
    for i in reversed(range(n)):
        b[i] = b[i] / A[i, i] - sum(L[i, j] * b[j] for j in later[i])
        for j in later[i]:
            Z[i, j] = Z[j, i] = -sum(L[i, k] * Z[k, j] for k in later[i])
        Z[i, i] = 1 / A[i, i] - sum(L[i, j] * Z[i, j] for j in later[i])
    return b, [Z[i, i] for i in range(n)], float(math.prod(A[i, i] for i in range(n)).ln(decimal.Context(prec=20)))


def fit(A, size, band, unknowns, y, w, log_lam, order):
    """A holds λS, and row i observes `unknowns[i]`. REML is right up to a constant."""
    y, w, b, count = decimals(y), decimals(w), [Decimal(0)] * size, int(np.count_nonzero(w))
    for j, yi, wi in zip(unknowns, y, w, strict=True):
        A[j, j] += wi
        b[j] += wi * yi
    solution, diagonal, log_determinant = solve_banded(A, b, band)
    w, y, f, variance = map(np.array, (w, y, [solution[j] for j in unknowns], [diagonal[j] for j in unknowns]))
    e, h = y - f, w * variance
    r, misfit = e / (1 - h), float((w @ (y * e) / (count - order)).ln(decimal.Context(prec=20)))
    return SimpleNamespace(
        solution=solution,
        fitted=f.astype(float),
        loo_residuals=r.astype(float),
        df=float(h.sum()),
        loo=float(w @ r**2 / w.sum()),
        gcv=float(w @ e**2 / w.sum() / (1 - h.sum() / count) ** 2),
        reml=((count - order) * misfit + log_determinant - (size - order) * log_lam) / 2,
    )


def whittaker(y, w, log_lam, order):
    with decimal.localcontext(DIGITS):
        A, lam = defaultdict(Decimal), Decimal(float(log_lam)).exp()
        stencil = [(-1) ** j * math.comb(order, j) for j in range(order + 1)]
        for i in range(len(y) - order):
            for j in range(order + 1):
                for k in range(j, order + 1):
                    A[i + j, i + k] += lam * (stencil[j] * stencil[k])
        return fit(A, len(y), order, range(len(y)), y, w, float(log_lam), order)


def spline(x, y, w, log_lam):
    """By cubic Hermite elements, with f and f′ at each distinct x. To predict, add rows of weight zero."""
    with decimal.localcontext(DIGITS):
        knots, places = np.unique(x, return_inverse=True)
        A, lam = defaultdict(Decimal), Decimal(float(log_lam)).exp()
        for i, g in enumerate(np.diff(decimals(knots))):
            beam = [[12, 6 * g, -12, 6 * g], [4 * g * g, -6 * g, 2 * g * g], [12, -6 * g], [4 * g * g]]
            for j, row in enumerate(beam):
                for k, entry in enumerate(row):
                    A[2 * i + j, 2 * i + j + k] += lam * entry / g**3
        return fit(A, 2 * len(knots), 3, (2 * places).tolist(), y, w, float(log_lam), 2)
