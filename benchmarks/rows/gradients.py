"""Scores under jit, and their derivatives in the data."""

import functools

import jax
import optax

import jaxloo as jl
from benchmarks.data import MEDIUM, hidden_layer
from benchmarks.row import Row, jitted, same


def loo_of_data(X, y):
    return jl.loo(jl.ridge(X, y), 3.0)


def tuned_log_lam(X, y):
    return jl.tune(jl.ridge(X, y), jl.loo).log_lam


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


ROWS = {
    "step": step_row(256, 128),
    "step-large": step_row(4096, 256),
    "value": Row("one LOO score under jit, 20,000×200", MEDIUM, jitted(loo_of_data)),
    "gradient": Row(
        "its gradient in X and y", MEDIUM, jitted(lambda X, y: optax.tree.norm(jax.grad(loo_of_data, (0, 1))(X, y)))
    ),
    "implicit": Row(
        "the gradient of the tuned log λ in X",
        MEDIUM,
        jitted(lambda X, y: optax.tree.norm(jax.grad(tuned_log_lam)(X, y))),
    ),
}
