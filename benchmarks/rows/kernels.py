"""Kernel ridge and local regression."""

import jax
import numpy as np

import jaxloo as jl
from benchmarks.data import noisy_sine, rbf_rows
from benchmarks.row import Row, no_worse, then


def tune_kernel(X, y):
    return lambda: jl.tune(jl.kernel_ridge(jl.rbf(X, length_scale=2.0), y), jl.loo).score


def tune_uneven_kernel(X, y):
    return lambda: jl.tune(jl.kernel_ridge(jl.rbf(X[:1500]), y[:1500], weights=np.logspace(-3, 3, 1500)), jl.loo).score


def kernel_ridge_cv(X, y):
    from himalaya.kernel_ridge import KernelRidgeCV

    smoother = jl.kernel_ridge(jl.rbf(X, length_scale=2.0), y)
    model = KernelRidgeCV(np.geomspace(1e-4, 1e2, 20), kernel="rbf", kernel_params={"gamma": 1 / 8})

    return then(lambda: model.fit(X, y).best_alphas_[0], lambda alpha: jl.loo(smoother, np.log(alpha)))


def tune_length_scales(X, y):
    def build(log_scales):
        return jl.kernel_ridge(jl.rbf(X[:500], length_scale=jax.numpy.exp(log_scales)), y[:500])

    return lambda: jl.tune_jointly(build, np.zeros(X.shape[1]), jl.loo).score


ROWS = {
    "kernel": Row("best λ, RBF kernel, 3,000 rows", rbf_rows, tune_kernel, kernel_ridge_cv, no_worse),
    "kernel-uneven": Row("best λ, RBF kernel, 1,500 rows, weights over 6 decades", rbf_rows, tune_uneven_kernel),
    "jointly": Row("5 length scales and λ, 500 rows", rbf_rows, tune_length_scales),
    "local": Row(
        "LOO optimum, local linear, 3,000 points",
        noisy_sine(3000),
        lambda x, y: lambda: jl.tune(jl.local_polynomial(x, y), jl.loo).score,
    ),
}
