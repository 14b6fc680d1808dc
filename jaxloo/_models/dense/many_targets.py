"""LOO along a grid of one penalty for many targets, on concrete data on a CPU.

The residuals are e = outside + U·diag(f)·z with f = λ/(s² + λ), which is one large product for each λ. But
the rows f of a grid form a scaled Cauchy matrix, whose rank grows only with the log of the spectrum's range.
With F = AB, each row of B takes one product, and A mixes the results.
"""

import itertools

import numpy as np

from jaxloo._linalg.tolerances import tolerance

_COLUMNS = 1024  # of one large product
_ROWS = 4096
_CACHED_NUMBERS = 2**16


def low_rank(F: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A and B such that every entry of AB has F's own relative accuracy. F lies in [0, 1]."""
    rest, limit, terms = np.nan_to_num(F).astype(float), tolerance(F) / 10, []
    size = np.maximum(rest, np.finfo(F.dtype).tiny)
    # These weights make it complete pivoting on the symmetric form √(λs²)/(s² + λ), so that no term outgrows F.
    weights = np.sqrt(size * np.maximum(1 - size, limit))
    while (error := np.abs(rest) / size).max() > limit:
        i, j = np.unravel_index(np.argmax(np.where(error > limit, error * weights, 0)), F.shape)
        terms.append((rest[:, j] / rest[i, j], rest[i]))
        rest = rest - np.outer(*terms[-1])
    if 0 < len(terms) < len(F):
        A, B = (np.array(factor, F.dtype) for factor in zip(*terms, strict=True))
        if np.all(np.abs(A.T) @ np.abs(B) <= 16 * size):
            return A.T, B
    return np.eye(len(F), dtype=F.dtype), np.nan_to_num(F)


def _spans(length: int, most: int) -> list[slice]:
    count = -(-length // max(most, 1))
    return [slice(*ends) for ends in itertools.pairwise(length * i // count for i in range(count + 1))]


@np.errstate(all="ignore")
def squared_totals(U: np.ndarray, z: np.ndarray, outside: np.ndarray, F: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Σᵢ scalesᵢ·eᵢ², (points, targets). F is (points, r), and `scales` is (points, n)."""
    A, B = low_rank(F)
    mix, totals = np.column_stack([A, np.ones_like(A[:, 0])]), np.zeros((z.shape[1], len(F)), z.dtype)
    for targets in _spans(z.shape[1], _COLUMNS // len(B)):
        filtered = (B[:, None] * np.ascontiguousarray(z[:, targets].T)).reshape(-1, len(z))
        width, share = targets.stop - targets.start, totals[targets]
        for rows in _spans(len(U), _ROWS):
            height = rows.stop - rows.start
            terms = np.empty((len(B) + 1, width, height), z.dtype)
            np.matmul(filtered, U[rows].T, out=terms[:-1].reshape(-1, height))
            terms[-1] = outside[rows, targets].T
            for few in _spans(width, _CACHED_NUMBERS // (len(F) * height)):
                e = mix @ terms[:, few].swapaxes(0, 1)
                share[few] += np.vecdot(np.square(e, out=e), scales[:, rows])
    return totals.T
