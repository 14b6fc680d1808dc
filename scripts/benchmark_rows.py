"""The work that scripts/benchmark.py times. Each side takes the data and returns the call to time."""

import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import optax
from scipy.interpolate import BSpline

import jaxloo as jl


class MissingPeer(Exception):
    pass


class Timed(NamedTuple):
    """From a peer that keeps its own clock."""

    answer: np.ndarray
    seconds: float


def same(ours, theirs):
    gap = np.max(np.abs(ours / theirs - 1))
    return gap < 1e-6, f"differ by {gap:.0e}"


def no_worse(ours, theirs, allowed=2e-4):
    excess = np.max(ours / theirs - 1)
    return excess <= allowed, f"score {excess:+.0e}"


class Row(NamedTuple):
    work: str
    data: Callable
    ours: Callable
    peer: Callable | None = None
    compare: Callable = same
    first_call: bool = False


def in_r(setup, timed, answer, **arrays):
    """A call that runs R code on the arrays, and times only the `timed` part."""
    if (
        not shutil.which("Rscript")
        or subprocess.run(["Rscript", "-e", "library(mgcv)"], capture_output=True).returncode
    ):
        raise MissingPeer("R with mgcv")

    def call():
        with tempfile.TemporaryDirectory() as folder:
            lines = ["suppressMessages(library(mgcv))"]
            for name, array in arrays.items():
                np.asarray(array, float).T.tofile(Path(folder, name))
                shape = ",".join(map(str, np.shape(array)))
                lines.append(f"{name} <- drop(array(readBin('{name}', 'double', {np.size(array)}), c({shape})))")
            lines += [
                setup,
                f"seconds <- system.time({{{timed}}})[[3]]",
                f"cat(format(c(seconds, {answer}), digits=15))",
            ]
            Path(folder, "peer.R").write_text("\n".join(lines))
            output = subprocess.run(["Rscript", "peer.R"], cwd=folder, stdout=subprocess.PIPE, text=True, check=True)
        seconds, *values = map(float, output.stdout.split())
        return Timed(np.array(values), seconds)

    return call


def linear(n, p, targets=(), batch=(), correlation=0.0, decades=0):
    def data(random):
        X = random.normal(size=(*batch, n, p))
        for j in range(1, p if correlation else 0):
            X[..., j] = correlation * X[..., j - 1] + np.sqrt(1 - correlation**2) * X[..., j]
        y = X @ random.normal(size=(p, *targets)) / np.sqrt(p) + random.normal(size=(*batch, n, *targets))
        X *= 10 ** random.uniform(-decades / 2, decades / 2, p)
        return X, y

    return data


def grid(points):
    return np.linspace(np.log(1e-1), np.log(1e5), points)


def loo_path(points):
    return lambda X, y: lambda: jl.path(jl.ridge(X, y), grid(points), jl.loo).scores.min(axis=0)


def ridge_cv(points, **options):
    from_grid = np.exp(grid(points))

    def peer(X, y):
        from sklearn.linear_model import RidgeCV

        return lambda: -RidgeCV(from_grid, **options).fit(X, y).best_score_

    return peer


def batched_paths(Xs, ys):
    jax.config.update("jax_enable_x64", True)
    paths = jax.jit(jax.vmap(lambda X, y: jl.path(jl.ridge(X, y), grid(50), jl.loo).scores.min()))
    return lambda: paths(Xs, ys)


def looped_ridge_cv(Xs, ys):
    calls = [ridge_cv(50)(X, y) for X, y in zip(Xs, ys, strict=True)]
    return lambda: [call() for call in calls]


def smooth_effects(random, n, terms):
    x = random.uniform(size=(n, terms))
    effects = np.sin(2 * np.pi * x * random.uniform(0.3, 2.5, terms)) * random.uniform(0, 1, terms)
    effects[:, 3::4] = 0
    return x, effects.sum(axis=1) + random.normal(size=n)


def p_splines(n, terms, k):
    """A model matrix of P-splines with k columns each, constrained to sum to zero."""

    def data(random):
        x, y = smooth_effects(random, n, terms)
        knots, differences = (np.arange(k + 5) - 3) / (k - 2), np.diff(np.eye(k + 1), 2, axis=0)
        X, blocks = np.empty((n, terms * k)), []
        for j, column in enumerate(x.T):
            basis = BSpline.design_matrix(column, knots, 3).toarray()
            constraint = np.linalg.qr(basis.mean(axis=0)[:, None], mode="complete")[0][:, 1:]
            X[:, j * k : (j + 1) * k] = basis @ constraint
            blocks.append((differences @ constraint).T @ (differences @ constraint))
        return X, y, np.array(blocks)

    return data


def tune_blocks(X, y, blocks):
    k = blocks.shape[1]
    penalties = [jl.Penalty(block, columns=range(j * k, (j + 1) * k)) for j, block in enumerate(blocks)]
    return lambda: jl.tune(jl.penalized(X, y, penalties)).score


def magic(X, y, blocks):
    setup = "X <- cbind(1, X); m <- dim(S)[1]; k <- dim(S)[2]; S <- lapply(1:m, function(j) S[j, , ])"
    timed = "fit <- magic(y, X, rep(-1, m), S, 2 + k * (0:(m - 1)), rank = rep(k - 1, m))"
    return in_r(setup, timed, "fit$score", X=X, y=y, S=blocks)


def grouped(random):
    X = random.normal(size=(9000, 600))
    coef = random.normal(size=600) * np.repeat(np.geomspace(0.2, 0.002, 12), 50)
    y = X @ coef + random.normal(size=9000)
    return X[:3000], y[:3000], np.repeat(np.arange(12), 50), X[3000:], y[3000:]


def tune_groups(X, y, groups, X_new, y_new):
    return lambda: np.mean((jl.tune(jl.ridge(X, y, groups=groups), jl.loo).predict(X_new) - y_new) ** 2)


def group_ridge_cv(X, y, groups, X_new, y_new):
    from himalaya.ridge import GroupRidgeCV

    options = {"alphas": np.exp(grid(10)), "progress_bar": False}
    model = GroupRidgeCV(groups=groups, fit_intercept=True, solver_params=options, random_state=0)
    return lambda: np.mean((model.fit(X, y).predict(X_new) - y_new) ** 2)


def lbfgs_loop(X, y):
    jax.config.update("jax_enable_x64", True)
    optimizer = optax.lbfgs()

    def quadratic(x):
        return ((X @ x - y) ** 2).mean()

    def step(_, carry):
        x, state = carry
        value, gradient = optax.value_and_grad_from_state(quadratic)(x, state=state)
        updates, state = optimizer.update(gradient, state, x, value=value, grad=gradient, value_fn=quadratic)
        return x + updates, state

    solve = jax.jit(lambda x: jax.lax.fori_loop(0, 10, step, (x, optimizer.init(x)))[0])
    return lambda: solve(np.zeros(X.shape[1]))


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
    "wide": Row("LOO path, 2,000×10,000, 100 λ", linear(2000, 10_000), loo_path(100), ridge_cv(100)),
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
    "small": Row("LOO path, 442×10, 100 λ", linear(442, 10), loo_path(100), ridge_cv(100)),
    "batch": Row("2,000 LOO paths of 200×20, 50 λ", linear(200, 20, batch=(2000,)), batched_paths, looped_ridge_cv),
    "penalties": Row(
        "GCV optimum, 50,000 rows, 20 P-splines of 20", p_splines(50_000, 20, 20), tune_blocks, magic, no_worse
    ),
    "many-penalties": Row("the same, 20,000 rows, 60 of 12", p_splines(20_000, 60, 12), tune_blocks, magic, no_worse),
    "groups": Row("LOO optimum, 3,000×600 in 12 groups", grouped, tune_groups, group_ridge_cv, no_worse),
    "first-call": Row(
        "tune on 442×10, compilation included", linear(442, 10), tuned(), lbfgs_loop, lambda *_: (True, ""), True
    ),
}
