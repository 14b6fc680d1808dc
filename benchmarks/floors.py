"""The least time that each row's arithmetic allows on this machine, and the memory that dense rows may use."""

import functools
import timeit
from typing import NamedTuple

import numpy as np
import scipy.linalg

from benchmarks.row import scaled


def _best(call):
    return min(timeit.repeat(call, number=1, repeat=3))


@functools.cache
def rates():
    """Float64 operations a second in a matrix product, and numbers a second read from memory."""
    square, tall = np.ones((2000, 2000)), np.ones((20_000, 2000))
    return 2 * 2000**3 / _best(lambda: square @ square.copy()), tall.size / _best(lambda: tall @ square[0])


@functools.cache
def _eigh_seconds(size):
    root = np.random.default_rng(0).normal(size=(size, size))
    return _best(functools.partial(scipy.linalg.eigh, root + root.T, driver="evd"))


class Floor(NamedTuple):
    operations: float
    traffic: float  # numbers that go to or from memory
    eigh: int = 0  # the size of an eigendecomposition
    memory: float | None = None  # numbers: three copies of the data, and six squares of its shorter side
    copies: int = 1

    def seconds(self):
        compute, bandwidth = rates()
        factorising = _eigh_seconds(self.eigh) if self.eigh else 0
        return self.copies * (self.operations / compute + self.traffic / bandwidth + factorising)


def _dense(n, p, operations, eigh=0, targets=1):
    """The data is copied once and read twice."""
    data = n * (p + targets)
    return Floor(operations, 4 * data, eigh, 3 * data + 6 * min(n, p) ** 2)


def _loo_path(n, p, points, targets=1):
    """The Gram matrix, the basis if X is tall, y's projection, and each λ's residuals and leverages."""
    r = min(n, p)
    setup = n * p * r * (3 if n > p else 1) + 4 * n * r * targets
    return _dense(n, p, setup + 2 * n * r * points * (targets + 1), r, targets)


def _gcv_search(n, p):
    """The Gram matrix, and ten Newton steps of about 4p³."""
    return _dense(n, p, n * p**2 + 40 * p**3)


def _loo_search(n, p):
    """The Gram matrix and the basis, and five Newton steps of about 4np²."""
    return _dense(n, p, 23 * n * p**2)


def _series_search(n):
    """Twenty scores, each of which moves about sixteen numbers a point."""
    return Floor(0, 20 * 16 * n)


def floors():
    return {
        "tall": _loo_path(scaled(50_000), 500, 100),
        "tall-uneven": _loo_path(scaled(41_113), 437, 100),
        "tall-collinear": _loo_path(scaled(41_113), 437, 100),
        "tall-decaying": _loo_path(scaled(4000), 1500, 100),
        "wide": _loo_path(scaled(2000), 10_000, 100),
        "wide-decaying": _loo_path(scaled(2000), 10_000, 100),
        "targets": _loo_path(scaled(3000), 500, 13, 5000),  # the rank of its 20 filters
        "targets-tuned": _loo_path(scaled(3000), 500, 15, 5000),  # products: 7 to scan, 6 for a step, 2 to score
        "small": _loo_path(scaled(442), 10, 100)._replace(memory=None),
        "batch": _loo_path(200, 20, 50)._replace(copies=scaled(2000)),
        "penalties": _gcv_search(scaled(50_000), 400),
        "many-penalties": _gcv_search(scaled(20_000), 720),
        "groups": _loo_search(3000, 600),
        "additive": _gcv_search(scaled(50_000), 180),
        "additive-gcv": _gcv_search(scaled(50_000), 380),
        "additive-loo": _loo_search(scaled(5000), 90),
        "kernel": _dense(3000, 3000, 0, 3000),
        "spline": _series_search(scaled(10**6)),
        "whittaker": _series_search(scaled(10**5)),
        # Twenty Krylov steps, each a product with X and one with Xᵀ, on 65 vectors.
        "sparse": Floor(40 * 40 * 65 * scaled(10**6), 40 * (30 + 65) * scaled(10**6)),
    }
