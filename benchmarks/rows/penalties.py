"""Several penalties: blocks of a model matrix, groups, and additive models."""

import numpy as np

import jaxloo as jl
from benchmarks.data import additive_rows, grid, grouped, linear, p_splines
from benchmarks.row import Row, in_r, no_worse


def tune_blocks(X, y, blocks):
    k = blocks.shape[1]
    penalties = [jl.Penalty(block, columns=range(j * k, (j + 1) * k)) for j, block in enumerate(blocks)]
    return lambda: jl.tune(jl.penalized(X, y, penalties)).score


def magic(X, y, blocks):
    setup = "X <- cbind(1, X); m <- dim(S)[1]; k <- dim(S)[2]; S <- lapply(1:m, function(j) S[j, , ])"
    timed = "fit <- magic(y, X, rep(-1, m), S, 2 + k * (0:(m - 1)), rank = rep(k - 1, m))"
    return in_r(setup, timed, "fit$score", X=X, y=y, S=blocks)


def tune_groups(X, y, groups, X_new, y_new):
    return lambda: np.mean((jl.tune(jl.ridge(X, y, groups=groups), jl.loo).predict(X_new) - y_new) ** 2)


def group_ridge_cv(X, y, groups, X_new, y_new):
    from himalaya.ridge import GroupRidgeCV

    options = {"alphas": np.exp(grid(10)), "progress_bar": False}
    model = GroupRidgeCV(groups=groups, fit_intercept=True, solver_params=options, random_state=0)
    return lambda: np.mean((model.fit(X, y).predict(X_new) - y_new) ** 2)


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


ROWS = {
    "penalties": Row(
        "GCV optimum, 50,000 rows, 20 P-splines of 20", p_splines(50_000, 20, 20), tune_blocks, magic, no_worse
    ),
    "many-penalties": Row("the same, 20,000 rows, 60 of 12", p_splines(20_000, 60, 12), tune_blocks, magic, no_worse),
    "groups": Row("LOO optimum, 3,000×600 in 12 groups", grouped, tune_groups, group_ridge_cv, no_worse),
    "additive-gcv": Row(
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
    "thousand": Row(
        "GCV optimum, 5,000×1,000, a λ for each column",
        linear(5000, 1000),
        lambda X, y: lambda: jl.tune(jl.ridge(X, y, groups=range(1000))).score,
    ),
}
