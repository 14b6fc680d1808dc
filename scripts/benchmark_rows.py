"""The work that scripts/benchmark.py times. Each side takes the data and returns the call to time."""

import functools
import os
import shutil
import subprocess
import tempfile
import time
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


def scaled(rows):
    return round(rows * float(os.environ.get("JAXLOO_BENCHMARK_SCALE", 1)))


def same(ours, theirs, allowed=1e-6):
    gap = np.max(np.abs(ours / theirs - 1))
    return gap < allowed, f"differ by {gap:.0e}"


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
    peer_on_cpu: bool = False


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
    n, batch = (n, (scaled(batch[0]),)) if batch else (scaled(n), batch)

    def data(random):
        X = random.normal(size=(*batch, n, p))
        for j in range(1, p if correlation else 0):
            X[..., j] = correlation * X[..., j - 1] + np.sqrt(1 - correlation**2) * X[..., j]
        y = X @ random.normal(size=(p, *targets)) / np.sqrt(p) + random.normal(size=(*batch, n, *targets))
        X *= 10 ** random.uniform(-decades / 2, decades / 2, p)
        return X, y

    return data


def decaying(n, p):
    """Singular values that fall like 1/k, as those of real features often do."""

    def data(random):
        rank = min(scaled(n), p)
        X = (random.normal(size=(scaled(n), rank)) / np.arange(1, rank + 1)) @ random.normal(size=(rank, p))
        return X, X @ random.normal(size=p) / np.sqrt(p) + random.normal(size=len(X))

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
    return jax.vmap(lambda X, y: jl.path(jl.ridge(X, y), grid(50), jl.loo).scores.min())(Xs, ys)


def looped_ridge_cv(Xs, ys):
    calls = [ridge_cv(50)(X, y) for X, y in zip(Xs, ys, strict=True)]
    return lambda: [call() for call in calls]


def smooth_effects(random, n, terms):
    n = scaled(n)
    x = random.uniform(size=(n, terms))
    effects = np.sin(2 * np.pi * x * random.uniform(0.3, 2.5, terms)) * random.uniform(0, 1, terms)
    effects[:, 3::4] = 0
    return x, effects.sum(axis=1) + random.normal(size=n)


def p_splines(n, terms, k):
    """A model matrix of P-splines with k columns each, constrained to sum to zero."""

    def data(random):
        x, y = smooth_effects(random, n, terms)
        knots, differences = (np.arange(k + 5) - 3) / (k - 2), np.diff(np.eye(k + 1), 2, axis=0)
        X, blocks = np.empty((len(y), terms * k)), []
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


def additive_rows(n, terms):
    return lambda random: smooth_effects(random, n, terms)


def tune_additive(k, criterion):
    def ours(x, y):
        terms = [jl.spline(j, k=k) for j in range(x.shape[1])]
        return lambda: jl.tune(jl.additive(x, y, terms), criterion).score

    return ours


def mgcv_additive(k, function, method, score):
    def peer(x, y):
        terms = "+".join(f"s(X{j + 1}, bs='ps', k={k})" for j in range(x.shape[1]))
        timed = f"fit <- {function}(y ~ {terms}, data = frame, method = '{method}')"
        return in_r("frame <- data.frame(x, y)", timed, score, x=x, y=y)

    return peer


def rbf_rows(random):
    X = random.normal(size=(3000, 5))
    return X, np.sin(X[:, 0]) * X[:, 1] + 0.5 * random.normal(size=3000)


def tune_kernel(X, y):
    return lambda: jl.tune(jl.kernel_ridge(jl.rbf(X, length_scale=2.0), y), jl.loo).score


def tune_uneven_kernel(X, y):
    return lambda: jl.tune(jl.kernel_ridge(jl.rbf(X[:1500]), y[:1500], weights=np.logspace(-3, 3, 1500)), jl.loo).score


def kernel_ridge_cv(X, y):
    from himalaya.kernel_ridge import KernelRidgeCV

    smoother = jl.kernel_ridge(jl.rbf(X, length_scale=2.0), y)
    model = KernelRidgeCV(np.geomspace(1e-4, 1e2, 20), kernel="rbf", kernel_params={"gamma": 1 / 8})

    def call():
        start = time.perf_counter()
        alpha = model.fit(X, y).best_alphas_[0]
        seconds = time.perf_counter() - start
        return Timed(jl.loo(smoother, np.log(alpha)), seconds)

    return call


def noisy_sine(n, regular=False):
    n = scaled(n)

    def data(random):
        x = np.linspace(0, 1, n) if regular else random.uniform(size=n)
        return x, np.sin(12 * x) + random.normal(size=n)

    return data


def smooth_spline(x, y):
    score = "mean((y - predict(fit, x)$y)^2) / (1 - fit$df / length(y))^2"
    return in_r("", "fit <- smooth.spline(x, y, all.knots = TRUE)", score, x=x, y=y)


def smooth_optimal(x, y):
    from whittaker_eilers import WhittakerSmoother

    def call():
        found = WhittakerSmoother(1.0, 2, len(y)).smooth_optimal(y, break_serial_correlation=False)
        return found.get_optimal().get_cross_validation_error() ** 2

    return call


def x64(ours):
    """For rows that use JAX's transformations, which need the flag for float64."""

    def with_flag(*data):
        jax.config.update("jax_enable_x64", True)
        return ours(*data)

    return with_flag


def jitted(function):
    return x64(lambda *data: functools.partial(jax.jit(function), *data))


def loo_of_data(X, y):
    return jl.loo(jl.ridge(X, y), 3.0)


def tuned_log_lam(X, y):
    return jl.tune(jl.ridge(X, y), jl.loo).log_lam


def tune_length_scales(X, y):
    def build(log_scales):
        return jl.kernel_ridge(jl.rbf(X[:500], length_scale=jax.numpy.exp(log_scales)), y[:500])

    return lambda: jl.tune_jointly(build, np.zeros(X.shape[1]), jl.loo).score


def of_ridge(function):
    return lambda X, y: lambda: function(jl.ridge(X, y))


def hidden_layer(n, p):
    def data(random):
        inputs = random.normal(size=(n, 16))
        H = np.tanh(inputs @ random.normal(size=(16, p)) / 4)
        return jax.device_put((np.float32(H), np.float32(np.sin(inputs[:, 0]) + 0.1 * random.normal(size=n))))

    return data


def textbook_loo(X, y):
    X, y = X - X.mean(axis=0), y - y.mean()
    root = jax.numpy.linalg.cholesky(X.T @ X + jax.numpy.eye(X.shape[1]))
    Z = jax.scipy.linalg.solve_triangular(root, X.T, lower=True)
    return (((y - Z.T @ (Z @ y)) / (1 - 1 / len(X) - (Z * Z).sum(axis=0))) ** 2).mean()


def training_step(score):
    step = jax.jit(jax.value_and_grad(score))
    return lambda X, y: lambda: jax.block_until_ready(step(X, y))[0]


def step_row(n, p, first_call=False):
    return Row(
        f"LOO and its gradient in X, built under jit, {n:,}×{p}, float32" + ", compilation included" * first_call,
        hidden_layer(n, p),
        training_step(lambda X, y: jl.loo(jl.ridge(X, y), 0.0)),
        training_step(textbook_loo),
        functools.partial(same, allowed=1e-3),
        first_call,
    )


MEDIUM = linear(20_000, 200)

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
    "penalties": Row(
        "GCV optimum, 50,000 rows, 20 P-splines of 20", p_splines(50_000, 20, 20), tune_blocks, magic, no_worse
    ),
    "many-penalties": Row("the same, 20,000 rows, 60 of 12", p_splines(20_000, 60, 12), tune_blocks, magic, no_worse),
    "groups": Row("LOO optimum, 3,000×600 in 12 groups", grouped, tune_groups, group_ridge_cv, no_worse),
    "additive": Row(
        "GCV optimum from raw columns, 50,000 rows, 20 P-splines of 20",
        additive_rows(50_000, 20),
        tune_additive(20, jl.gcv),
        mgcv_additive(20, "bam", "GCV.Cp", "fit$gcv.ubre"),
        no_worse,
    ),
    "additive-loo": Row(
        "LOO optimum, 5,000 rows, 10 P-splines of 10",
        additive_rows(5000, 10),
        tune_additive(10, jl.loo),
        mgcv_additive(10, "gam", "NCV", "mean((residuals(fit) / (1 - influence(fit)))^2)"),
        no_worse,
    ),
    "kernel": Row("best λ, RBF kernel, 3,000 rows", rbf_rows, tune_kernel, kernel_ridge_cv, no_worse),
    "spline": Row(
        "GCV optimum, 1,000,000 points",
        noisy_sine(10**6),
        lambda x, y: lambda: jl.tune(jl.smoothing_spline(x, y)).score,
        smooth_spline,
        no_worse,
    ),
    "whittaker": Row(
        "LOO optimum, 100,000 points",
        noisy_sine(10**5, regular=True),
        lambda x, y: lambda: jl.tune(jl.whittaker(y), jl.loo).score,
        smooth_optimal,
        no_worse,
    ),
    "step": step_row(256, 128),
    "step-large": step_row(4096, 256),
    "local": Row(
        "LOO optimum, local linear, 3,000 points",
        noisy_sine(3000),
        lambda x, y: lambda: jl.tune(jl.local_polynomial(x, y), jl.loo).score,
    ),
    "value": Row("one LOO score under jit, 20,000×200", MEDIUM, jitted(loo_of_data)),
    "gradient": Row(
        "its gradient in X and y", MEDIUM, jitted(lambda X, y: optax.tree.norm(jax.grad(loo_of_data, (0, 1))(X, y)))
    ),
    "implicit": Row(
        "the gradient of the tuned log λ in X",
        MEDIUM,
        jitted(lambda X, y: optax.tree.norm(jax.grad(tuned_log_lam)(X, y))),
    ),
    "folds": Row("10-fold optimum, 20,000×200", MEDIUM, tuned(jl.fold_cv, folds=np.arange(20_000) % 10)),
    "buffer": Row("LOO optimum with a buffer of 2", MEDIUM, tuned(jl.fold_cv, folds=np.arange(20_000), buffer=2)),
    "reml": Row("REML optimum", MEDIUM, tuned(jl.reml)),
    "huber": Row("LOO optimum for Huber's loss", MEDIUM, tuned(jl.loo, loss=optax.huber_loss)),
    "one-se": Row(
        "the one-standard-error choice of 100 λ", MEDIUM, of_ridge(lambda s: jl.one_standard_error(s, grid(100)))
    ),
    "influence": Row("all deletion diagnostics", MEDIUM, of_ridge(lambda s: jl.influence(s, 3.0).cooks_distance.max())),
    "hutchinson": Row(
        "LOO optimum from 64 probes",
        MEDIUM,
        of_ridge(lambda s: jl.tune(jl.hutchinson(s, key=jax.random.key(0)), jl.loo).score),
    ),
    "thousand": Row(
        "GCV optimum, 5,000×1,000, a λ for each column",
        linear(5000, 1000),
        lambda X, y: lambda: jl.tune(jl.ridge(X, y, groups=range(1000))).score,
    ),
    "kernel-uneven": Row("best λ, RBF kernel, 1,500 rows, weights over 6 decades", rbf_rows, tune_uneven_kernel),
    "jointly": Row("5 length scales and λ, 500 rows", rbf_rows, tune_length_scales),
    "many-targets": Row(
        "each target's GCV optimum, 1,000×100, 100,000 targets",
        linear(1000, 100, targets=(100_000,)),
        tuned(per_target=True),
    ),
    "first-step": step_row(256, 128, first_call=True),
    "first-step-large": step_row(4096, 256, first_call=True),
    "first-call": Row(
        "tune on 442×10, compilation included", linear(442, 10), tuned(), lbfgs_loop, lambda *_: (True, ""), True
    ),
}
