"""Time each public function through each way of calling it.

    python -m benchmarks.interfaces {small,large} [JOB ...]

A cell holds the best warm call in ms, then the first call in seconds; `vmap` gives the time for each member.
Constructors are timed with one LOO score. Other functions are given a ridge smoother that is already built.
"""

import argparse
import time

import jax
import numpy as np

import jaxloo as jl
import jaxloo.sklearn
from benchmarks.data import grid, linear

# Rows, columns, the batch under vmap, and the rows for smoothers whose cost grows faster than n.
SIZES = {"small": (443, 11, 64, 443), "large": (20_011, 203, 4, 1501)}
# The data's type and the x64 flag.
WAYS = {
    "eager": ("float64", False),
    "eager float32": ("float32", False),
    "jit": ("float64", True),
    "jit float32": ("float32", False),
    "vmap": ("float64", True),
}


def jobs(n, p, few):
    """Functions of (X, y), and functions of a smoother."""
    key, groups, folds = jax.random.key(0), np.arange(p) % 4, np.arange(n) % 10
    differences = np.diff(np.eye(p), axis=0)
    constructors = {
        "ridge": jl.ridge,
        "ridge, 4 groups": lambda X, y: jl.ridge(X, y, groups=groups),
        "penalized": lambda X, y: jl.penalized(X, y, differences.T @ differences),
        "additive": lambda X, y: jl.additive(X[:, :5], y, [jl.spline(j) for j in range(5)]),
        "kernel_ridge, rbf": lambda X, y: jl.kernel_ridge(jl.rbf(X[:few, :5]), y[:few]),
        "smoothing_spline": lambda X, y: jl.smoothing_spline(X[:, 0], y),
        "whittaker": lambda X, y: jl.whittaker(y),
        "local_polynomial": lambda X, y: jl.local_polynomial(X[:few, 0], y[:few]),
        "matrix_free": lambda X, y: jl.matrix_free(X, y, key=key),
    }
    of_data = {name: lambda X, y, build=build: jl.loo(build(X, y), 1.0) for name, build in constructors.items()}
    of_data["ols"] = lambda X, y: jl.loo(jl.ols(X, y))
    of_data["matern"] = lambda X, y: jl.matern(X[:few, :5])
    at_one_penalty = (jl.gcv, jl.reml, jl.df, jl.loo, jl.loo_error, jl.loo_residuals, jl.hat_diag, jl.fit, jl.influence)
    return of_data, {
        **{function.__name__: lambda s, function=function: function(s, 1.0) for function in at_one_penalty},
        "log_lam_range": jl.log_lam_range,
        "fold_cv": lambda s: jl.fold_cv(s, 1.0, folds),
        "hutchinson, probe_error": lambda s: jl.probe_error(jl.hutchinson(s, key=key), 1.0),
        "path": lambda s: jl.path(s, grid(50), jl.loo).scores,
        "one_standard_error": lambda s: jl.one_standard_error(s, grid(50)),
        "tune": lambda s: jl.tune(s, jl.loo).log_lam,
    }


def estimators(X, y, few):
    return {
        "RidgeCV": lambda: jaxloo.sklearn.RidgeCV().fit(X, y),
        "RidgeCV, 50 alphas": lambda: jaxloo.sklearn.RidgeCV(np.exp(grid(50))).fit(X, y),
        "RidgeClassifierCV": lambda: jaxloo.sklearn.RidgeClassifierCV().fit(X, y > 0),
        "KernelRidgeCV": lambda: jaxloo.sklearn.KernelRidgeCV().fit(X[:few, :5], y[:few]),
        "AdditiveRegressor": lambda: jaxloo.sklearn.AdditiveRegressor().fit(X[:, :5], y),
    }


def cell(call, *arguments, members=1):
    times = []
    while len(times) < 2 or (len(times) < 100 and sum(times[1:]) < 0.3):
        start = time.perf_counter()
        jax.block_until_ready(call(*arguments))
        times.append(time.perf_counter() - start)
    return f"{float(f'{1000 * min(times[1:]) / members:.2g}'):g} ({times[0]:.1f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("size", choices=SIZES)
    parser.add_argument("jobs", nargs="*", metavar="JOB")
    options = parser.parse_args()
    n, p, batch, few = SIZES[options.size]
    Xs, ys = linear(n, p, batch=(batch,), correlation=0.5)(np.random.default_rng(0))
    of_data, of_smoother = jobs(n, p, few)

    def wanted(table):
        return {name: job for name, job in table.items() if not options.jobs or name in options.jobs}

    columns = []
    for way, (dtype, x64) in WAYS.items():
        jax.clear_caches()
        jax.config.update("jax_enable_x64", x64)
        data = (Xs, ys) if way == "vmap" else (Xs[0].astype(dtype), ys[0].astype(dtype))
        data = data if "eager" in way else jax.device_put(data)
        wrap = {"eager": lambda f: f, "jit": jax.jit, "vmap": lambda f: jax.jit(jax.vmap(f))}[way.split()[0]]
        members = batch if way == "vmap" else 1
        columns.append([cell(wrap(job), *data, members=members) for job in wanted(of_data).values()])
        smoother = wrap(jl.ridge)(*data)
        columns[-1] += [cell(wrap(job), smoother, members=members) for job in wanted(of_smoother).values()]

    print("| Function |", " | ".join(WAYS), "|\n" + "|---" * (len(WAYS) + 1) + "|")
    for name, *cells in zip(wanted(of_data | of_smoother), *columns, strict=True):
        print(f"| {name} |", " | ".join(cells), "|", flush=True)
    jax.config.update("jax_enable_x64", False)
    for name, call in wanted(estimators(Xs[0], ys[0], few)).items():
        print(f"| sklearn.{name} | {cell(call)} |" + " |" * (len(WAYS) - 1), flush=True)


if __name__ == "__main__":
    main()
