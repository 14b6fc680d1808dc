"""An eager call on a small dense smoother is padded, and one under `jit` is not. Nobody can tell them apart."""

import jax
import numpy as np
import oracles
import pytest
from oracles import close

import jaxloo as jl

random = np.random.default_rng(0)
X, Y, W = random.normal(size=(30, 40)), random.normal(size=(30, 2)), random.uniform(0.5, 2, 30)
W[3] = 0
GAPPY = np.where(W[:, None] > 0, X, np.nan)
D = oracles.second_differences(6)


def kernels(n):
    return np.stack([jl.rbf(X[:n, :3]), jl.matern(X[:n, 3:5])])


# Each makes a smoother on n rows.
CASES = {
    "ols": lambda n: jl.ols(X[:n, :12], Y[:n, 0]),
    "ridge": lambda n: jl.ridge(GAPPY[:n, :6], Y[:n], weights=W[:n]),
    "wide": lambda n: jl.ridge(X[:n], Y[:n]),
    "groups-wide": lambda n: jl.ridge(X[:n], Y[:n, 0], groups=np.arange(40) % 2),
    "overlapping": lambda n: jl.penalized(X[:n, :6], Y[:n, 0], [D.T @ D, np.eye(6)]),
    "kernel": lambda n: jl.kernel_ridge(jl.rbf(X[:n, :3]), Y[:n], intercept=True),
    "kernels": lambda n: jl.kernel_ridge(kernels(n), Y[:n, 0], weights=W[:n]),
}


def at(smoother, value):
    return None if smoother.penalty_shape is None else np.full(smoother.penalty_shape, value)


def agree(got, want):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        close(*(np.where(np.isnan(array), np.inf, array) for array in (a, b)))


@pytest.mark.parametrize(
    "name", [name if name == "kernel" else pytest.param(name, marks=pytest.mark.slow) for name in CASES]
)
def test_padding_changes_no_result(name):
    smoother, folds = CASES[name](17), np.arange(17) % 4

    def results(smoother, log_lam):
        functions = (jl.loo, jl.gcv, jl.reml, jl.fit, jl.influence)
        return [function(smoother, log_lam) for function in functions], jl.fold_cv(smoother, log_lam, folds)

    unpadded = jax.jit(results)
    agree(results(smoother, at(smoother, 0.5)), unpadded(smoother, at(smoother, 0.5)))
    if name in ("ridge", "wide", "kernel"):
        zero = at(smoother, -np.inf)
        agree(jl.fit(smoother, zero), unpadded(smoother, zero)[0][3])
        agree(jl.loo(smoother, zero), unpadded(smoother, zero)[0][0])


def test_a_kernel_with_a_penalty_for_each_target():
    smoother, log_lams = CASES["kernel"](17), np.array([0.5, -1.0])
    K = np.asarray(jl.rbf(X[:17, :3]))
    want = [
        oracles.kernel(K / np.exp(a), Y[:17], np.ones(17), K / np.exp(a), True)[:, j] for j, a in enumerate(log_lams)
    ]
    close(jl.fit(smoother, log_lams).predict(K), np.transpose(want))


@pytest.mark.parametrize("name", CASES)
def test_padded_shapes_do_not_depend_on_the_rows(name):
    first, second = (jax.tree.map(jax.typeof, CASES[name](n).padded(32)) for n in (17, 30))
    assert jax.tree.flatten(first) == jax.tree.flatten(second)


@pytest.mark.parametrize("name", CASES)
def test_setting_up_compiles_nothing(name, compilations):
    smoother = CASES[name](19)
    ends = smoother.log_lam_range(), smoother.log_lam_core()
    assert np.isfinite(ends).all() and not compilations


@pytest.mark.parametrize(
    ("name", "new"), [("ridge", lambda n: X[:n, :6]), ("kernel", lambda n: jl.rbf(X[:, :3], X[:n, :3]))]
)
def test_another_length_compiles_nothing(name, new, compilations):
    for n in (17, 23):
        compilations.clear()
        assert np.isfinite(jl.fit(CASES[name](n), 0.5).predict(new(n))).all()
    assert not compilations


@pytest.mark.parametrize("kernel", [jl.rbf, jl.matern])
def test_a_small_kernel_is_the_compiled_one(kernel):
    rows, scale = X[:5, :3] + [0, 1.7e9, 0], np.array([0.5, 3.0, np.inf])
    got = kernel(rows, length_scale=scale)
    assert isinstance(got, jax.Array) and kernel(rows.astype(np.float32)).dtype == np.float32
    close(got, jax.jit(lambda rows: kernel(rows, length_scale=scale))(rows), 1e-13)
