"""One row for each kind of smoother. The conformance suite holds every row to the same laws.

To add a smoother, add a `Case` to `CASES`. It needs the inputs, a call that builds the smoother from them, the model's
definition in plain NumPy, and a log λ. `pytest tests/models/test_conformance.py -k NAME` then runs its tests.
"""

import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import oracles
from scipy.linalg import block_diag

import jaxloo as jl

N = 24  # an eager call pads this, and a call under jit does not
random = np.random.default_rng(0)
Y = random.normal(size=(N, 2))
W = np.where(np.arange(N) == 5, 0, random.uniform(0.5, 2, N))
TALL, WIDE = random.normal(size=(N, 6)), random.normal(size=(N, 31))
X1 = np.linspace(0, 3, N)[random.permutation(N)] + random.uniform(-0.03, 0.03, N)
Y = Y + np.sin(2 * X1)[:, None] + TALL[:, :2]
D = oracles.second_differences(6)
FACTOR = np.arange(N) % 3


class Case(NamedTuple):
    inputs: dict  # float arrays, a row for each observation unless they are a `root`
    build: Callable  # (y, weights, **inputs) -> smoother
    refit: Callable  # (y, w, lam, **inputs) -> predictions in every row, given rows of weight w
    log_lam: object  # where to test it; None if it has no penalty
    rows: Callable = lambda **inputs: next(iter(inputs.values()))  # the same rows, as `predict` takes them
    differentiated: tuple = ()  # besides LOO; compiling is slow, so each engine is differentiated in only some row
    ordered: bool = False  # whether rows are tied to their positions
    folds: bool = True  # whether it serves `fold_cv`; if not, it must say so
    intervals: bool = True  # the same for standard errors and `jackknife_plus`

    def smoother(self, y=Y, w=W, **changed):
        return self.build(y, w, **{**self.inputs, **changed})

    def predictions(self, y=Y, w=W):
        return self.refit(y, w, None if self.log_lam is None else np.exp(self.log_lam), **self.inputs)

    def jackknife_plus(self, folds, level):
        refits = np.array([self.predictions(w=W * (folds != label)) for label in folds])
        return oracles.jackknife_plus(refits[W > 0], (Y - np.einsum("iit->it", refits))[W > 0], level)


def ridge(X, log_lam, groups=None, intercept=True, **more):
    def refit(y, w, lam, X):
        each = np.full(X.shape[1], lam) if groups is None else lam[np.unique(groups, return_inverse=True)[1]]
        return oracles.regression(X, y, w, [np.diag(np.sqrt(each))], X, intercept)

    def build(y, w, X):
        return jl.ridge(X, y, groups=groups, weights=w, intercept=intercept)

    return Case({"X": X}, build, refit, log_lam, **more)


def penalized(penalties, roots, log_lam, **more):
    def refit(y, w, lam, X, root):
        return oracles.regression(X, y, w, [np.sqrt(a) * r for a, r in zip(np.ravel(lam), roots(root), strict=True)], X)

    return Case(
        {"X": TALL, "root": D},
        lambda y, w, X, root: jl.penalized(X, y, penalties(root), weights=w),
        refit,
        log_lam,
        **more,
    )


def kernels(make, log_lam, intercept, **more):
    def refit(y, w, lam, X):
        G = np.tensordot(1 / np.atleast_1d(lam), np.reshape(make(X), (-1, len(X), len(X))), 1)
        return oracles.kernel(G, y, w, G, intercept)

    return Case(
        {"X": TALL[:, :2]},
        lambda y, w, X: jl.kernel_ridge(make(X), y, weights=w, intercept=intercept),
        refit,
        log_lam,
        make,
        **more,
    )


def local(x, degree, log_lam, **more):
    return Case(
        {"x": x},
        lambda y, w, x: jl.local_polynomial(x, y, weights=w, degree=degree),
        lambda y, w, lam, x: oracles.local(x, y, w, lam, degree, x),
        log_lam,
        **more,
    )


def additive_design(lam, X):
    """The columns of two splines and a linear term, and the penalty's root."""
    splines = [oracles.b_splines(X[:, j], 6, X[W > 0, j]) for j in (0, 1)]
    return np.column_stack([*splines, X[:, 2]]), [block_diag(np.sqrt(lam[0]) * D, np.sqrt(lam[1]) * D, 0)]


def additive_refit(y, w, lam, X):
    design, roots = additive_design(lam, X)
    return oracles.regression(design, y, w, roots, design)


def gram(root):
    """Without a matrix product, whose precision would be the caller's affair."""
    return (root[:, :, None] * root[:, None]).sum(axis=0)


def two_kernels(X):
    K = jl.rbf(X)
    return K.__array_namespace__().stack([K, gram(X.T)])


def the_manuals_smoother():
    page, names = (Path(__file__).parents[2] / "docs" / "extending.md").read_text("utf-8"), {}
    exec(example := re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    assert len(example.splitlines()) < 60

    def refit(y, w, b, x):
        shares = w / (1 + ((x[:, None] - x) / b) ** 2)
        return shares @ y / shares.sum(axis=1, keepdims=True)

    return Case({"x": X1}, lambda y, w, x: names["running_mean"](x, y, w), refit, -1.0)


INSIDE = np.where((W == 0)[:, None], 0.0, TALL[:, :3])
ORTHOGONAL = np.linalg.qr(np.sqrt(W)[:, None] * TALL)[0] / np.sqrt(np.where(W > 0, W, 1))[:, None]

CASES = {
    "ols": Case(
        {"X": TALL},
        lambda y, w, X: jl.ols(X, y, weights=w),
        lambda y, w, lam, X: oracles.regression(X, y, w, [], X),
        None,
        differentiated=("gcv", "reml"),
    ),
    "ridge-orthogonal": ridge(ORTHOGONAL, -1.0, intercept=False, differentiated=("gcv",)),
    "ridge-duplicated": ridge(TALL[:, [0, 1, 2, 3, 0, 1]], 0.5, differentiated=("fit",)),
    "ridge-wide": ridge(WIDE, 1.5, differentiated=("fold_cv",)),
    "groups": ridge(TALL, np.array([0.5, 2.0, -1.0]), list("bacabb")),
    "groups-wide": ridge(WIDE, np.array([1.0, 2.5]), np.arange(31) % 5 > 0, differentiated=("fit",)),
    "penalized": penalized(lambda root: gram(root), lambda root: [root], 1.0, differentiated=("fold_cv",)),
    "overlapping": penalized(
        lambda root: [gram(root), jl.Penalty(np.eye(2), columns=[4, 1])],
        lambda root: [root, np.eye(6)[[4, 1]]],
        np.array([1.0, 0.0]),
        differentiated=("reml", "fit"),
    ),
    "kernel": kernels(lambda X: jl.matern(X, nu=1.5), -1.0, intercept=True, differentiated=("fit", "reml")),
    "kernels": kernels(two_kernels, np.array([-1.0, 1.0]), intercept=False),
    "spline": Case(
        {"x": X1},
        lambda y, w, x: jl.smoothing_spline(x, y, weights=w),
        lambda y, w, lam, x: oracles.spline(x, y, w, lam, x),
        -3.0,
        differentiated=("fit", "reml"),
    ),
    "whittaker": Case(
        {},
        lambda y, w: jl.whittaker(y, weights=w, order=1),
        lambda y, w, lam: oracles.whittaker(y, w, lam, 1),
        1.0,
        lambda: np.arange(N),
        ordered=True,
    ),
    "local": local(X1, 2, -0.5, differentiated=("gcv",)),
    "local-2d": local(TALL[:, :2], 1, np.array([0.0, 0.5])),
    "extended": the_manuals_smoother()._replace(intervals=False),
    "additive": Case(
        {"X": INSIDE},
        lambda y, w, X: jl.additive(X, y, [jl.spline(0, k=6), jl.spline(1, k=6), jl.linear(2)], weights=w),
        additive_refit,
        np.array([0.0, -1.0]),
    ),
}
