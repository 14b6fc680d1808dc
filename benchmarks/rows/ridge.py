"""Ridge with one penalty: paths, many targets and batches."""

import jax
import numpy as np

import jaxloo as jl
from benchmarks.data import decaying, grid, linear
from benchmarks.row import Row, jitted, no_worse


def loo_path(points):
    return lambda X, y: lambda: jl.path(jl.ridge(X, y), grid(points), jl.loo).scores.min(axis=0)


def ridge_cv(points, **options):
    from_grid = np.exp(grid(points))

    def peer(X, y):
        from sklearn.linear_model import RidgeCV

        return lambda: -RidgeCV(from_grid, **options).fit(X, y).best_score_

    return peer


def batched_paths(Xs, ys):
    return jax.vmap(lambda X, y: jl.path(jl.ridge(X, y), grid(50), jl.loo).scores.min())(Xs, ys)


def looped_ridge_cv(Xs, ys):
    calls = [ridge_cv(50)(X, y) for X, y in zip(Xs, ys, strict=True)]
    return lambda: [call() for call in calls]


def tuned(*arguments, **options):
    return lambda X, y: lambda: jl.tune(jl.ridge(X, y), *arguments, **options).score


ROWS = {
    "tall": Row("LOO path, 50,000×500, 100 λ", linear(50_000, 500), loo_path(100), ridge_cv(100, gcv_mode="svd")),
    "tall-uneven": Row(
        "the same, 41,113×437, columns correlated 0.95 and scaled over 6 decades",
        linear(41_113, 437, correlation=0.95, decades=6),
        loo_path(100),
        ridge_cv(100, gcv_mode="svd"),
    ),
    "tall-collinear": Row(
        "the same, columns correlated 0.999999",
        linear(41_113, 437, correlation=0.999999),
        loo_path(100),
        ridge_cv(100, gcv_mode="svd"),
    ),
    "tall-decaying": Row(
        "the same, 4,000×1,500, singular values like 1/k",
        decaying(4000, 1500),
        loo_path(100),
        ridge_cv(100, gcv_mode="svd"),
    ),
    "wide": Row("LOO path, 2,000×10,000, 100 λ", linear(2000, 10_000), loo_path(100), ridge_cv(100)),
    "wide-decaying": Row("the same, singular values like 1/k", decaying(2000, 10_000), loo_path(100), ridge_cv(100)),
    "targets": Row(
        "LOO path, 3,000×500, 5,000 targets, 20 λ",
        linear(3000, 500, targets=(5000,)),
        loo_path(20),
        ridge_cv(20, alpha_per_target=True),
    ),
    "targets-tuned": Row(
        "the same data, each target's LOO optimum",
        linear(3000, 500, targets=(5000,)),
        tuned(jl.loo, per_target=True),
        ridge_cv(20, alpha_per_target=True),
        no_worse,
    ),
    "targets-correlated": Row(
        "as targets, with columns correlated 0.95",
        linear(3000, 500, targets=(5000,), correlation=0.95),
        loo_path(20),
        ridge_cv(20, alpha_per_target=True),
    ),
    "targets-correlated-tuned": Row(
        "the same data, each target's LOO optimum",
        linear(3000, 500, targets=(5000,), correlation=0.95),
        tuned(jl.loo, per_target=True),
        ridge_cv(20, alpha_per_target=True),
        no_worse,
    ),
    "small": Row("LOO path, 442×10, 100 λ", linear(442, 10), loo_path(100), ridge_cv(100)),
    "batch": Row(
        "2,000 LOO paths of 200×20, 50 λ", linear(200, 20, batch=(2000,)), jitted(batched_paths), looped_ridge_cv
    ),
    "many-targets": Row(
        "each target's GCV optimum, 1,000×100, 100,000 targets",
        linear(1000, 100, targets=(100_000,)),
        tuned(per_target=True),
    ),
}
