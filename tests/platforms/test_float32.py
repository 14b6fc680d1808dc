"""Float32, as in a training loop: within 1e-3 of float64 on the same values, or NaN, but never in between."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from oracles import assert_no_tf32, by_qr, close
from sklearn.datasets import load_diabetes

import jaxloo as jl

pytestmark = pytest.mark.usefixtures("x64_off")

GRID = np.linspace(-24, 6, 16).astype(np.float32)
SHAPES = {"tall": (150, 40), "wide": (40, 90)}
LAYERS = {
    "tanh": np.tanh,
    "relu": lambda a: np.maximum(a, 0),
    "softmax": lambda a: np.exp(a) / np.exp(a).sum(axis=1, keepdims=True),
    "layer norm": lambda a: (a - a.mean(axis=1, keepdims=True)) / a.std(axis=1, keepdims=True),
    "saturated": lambda a: np.tanh(a + 7.5 * (np.arange(a.shape[1]) == 2)),
    "scaled": lambda a: np.sin(3 * a) * np.logspace(-3, 1, a.shape[1]),
}


def layer(kind, shape, seed=0):
    random = np.random.default_rng(seed)
    inputs = random.normal(size=(shape[0], 3))
    H = LAYERS[kind](inputs @ random.normal(0, 0.4, (3, shape[1])) + random.normal(0, 0.5, shape[1]))
    return np.float32(H), np.float32(np.sin(inputs[:, 0]) + 0.1 * random.normal(size=len(H)))


def exact_loo(X, y, log_lams):
    """From the SVD beside the intercept, in float64, with 1 − h as a sum of positive terms."""
    contrasts = np.linalg.qr(np.ones((len(y), 1)), mode="complete")[0][:, 1:]
    U, s, _ = np.linalg.svd(contrasts.T @ X.astype(float))
    U, removed = contrasts @ U, 1 / (1 + np.pad(s, (0, len(U) - len(s))) ** 2 / np.exp(np.float64(log_lams))[:, None])
    return np.mean(((removed * (y @ U)) @ U.T / (removed @ U.T**2)) ** 2, axis=1)


def right_or_nan(got, want, computed):
    assert not np.any(np.abs(np.asarray(got) / want - 1) > 1e-3)
    assert np.isfinite(got)[computed].all()


@jax.jit
def one_at_a_time(X, y):
    return jax.lax.map(lambda log_lam: jl.loo(jl.ridge(X, y), log_lam), GRID)


@jax.jit
def along_a_path(X, y):
    return jl.path(jl.ridge(X, y), GRID, jl.loo).scores


@jax.jit
def in_groups(X, y):
    return jl.path(jl.ridge(X, y, groups=np.arange(X.shape[1]) % 2), GRID, jl.loo).scores


@pytest.mark.parametrize(
    "scores", [one_at_a_time, along_a_path, pytest.param(in_groups, marks=pytest.mark.slow)], ids=lambda f: f.__name__
)
@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_features_of_a_network(scores, shape):
    for kind in LAYERS:
        for seed in range(3):
            X, y = layer(kind, shape, seed)
            right_or_nan(scores(X, y), exact_loo(X, y, GRID), GRID >= -4)


@pytest.mark.parametrize("scores", [one_at_a_time, along_a_path], ids=lambda f: f.__name__)
@pytest.mark.parametrize("alone", [False, True], ids=["among others", "alone in its column"])
def test_one_large_cell(scores, alone):
    for size in (30, 999, 1e5, 1e7, 1e20):
        X, y = layer("tanh", SHAPES["tall"])
        X[:, 1] = 0 if alone else 3 * np.sin(np.arange(len(X)))
        X[3, 1] = size
        if size < 1e20:
            right_or_nan(scores(X, y), exact_loo(X, y, GRID), (GRID >= 0) & (size <= (30 if alone else 999)))
        else:
            assert not np.isfinite(scores(X, y)).any()


@pytest.mark.slow
def test_concrete_features_are_served_too():
    for kind in ("softmax", "saturated"):
        X, y = layer(kind, SHAPES["tall"])
        for smoother in (jl.ridge(X, y), jl.ridge(X, y, groups=np.arange(40) % 2)):
            right_or_nan(jl.path(smoother, GRID, jl.loo).scores, exact_loo(X, y, GRID), GRID >= -8)


def test_a_flattened_column_is_refused_where_it_would_show():
    X, y = layer("saturated", SHAPES["tall"])
    with pytest.raises(ValueError, match="log λ below.*x64"):
        jl.loo(jl.ridge(X, y), -30.0)
    with pytest.raises(ValueError, match="Column 2 of X.*x64"):
        jl.ols(X, y)
    X[:, 2] = 1.7e9 + 50 * np.arange(len(X))
    assert np.isnan(one_at_a_time(X, y)).all() and np.isnan(along_a_path(X, y)).all()


@pytest.mark.parametrize(
    ("shape", "groups", "intercept"),
    [
        ((30, 8), [0, 1] * 4, True),
        pytest.param((12, 20), [0, 1] * 10, True, marks=pytest.mark.slow),
        pytest.param((30, 8), None, False, marks=pytest.mark.slow),
        pytest.param((12, 20), None, False, marks=pytest.mark.slow),
    ],
)
def test_one_step_with_weights_and_its_derivatives(shape, groups, intercept):
    """Against the float64 engine, which the conformance suite holds to literal refits and finite differences."""
    random = np.random.default_rng(1)
    X, y = 3 + random.normal(size=shape), random.normal(size=(shape[0], 2))
    w = random.uniform(0.5, 2, shape[0]) * (np.arange(shape[0]) != 4)
    arguments = jax.tree.map(np.float32, (X, y, w, np.array(0.5 if groups is None else [0.5, -1])))

    def answers(X, y, w, log_lam):
        smoother = jl.ridge(X, y, weights=w, groups=groups, intercept=intercept)
        fit = jl.fit(smoother, log_lam)
        results = [f(smoother, log_lam) for f in (jl.loo, jl.gcv, jl.df, jl.hat_diag, jl.loo_residuals)]
        results += [fit.fitted, fit.coef, fit.intercept, fit.predict(X + 1)]
        return sum(jnp.sum(jnp.sin(a)) for a in results), results

    with_gradient = jax.jit(jax.grad(answers, (0, 1, 2, 3), has_aux=True))
    assert_no_tf32(with_gradient.lower(*arguments))
    got = jax.tree.leaves(with_gradient(*arguments))
    with jax.enable_x64(True):
        want = jax.tree.leaves(with_gradient(*jax.tree.map(np.float64, arguments)))
    for a, b in zip(got, want, strict=True):
        assert a.dtype == np.float32
        close(a, b, 2e-4)


def test_second_derivatives_of_one_step():
    X, y = layer("tanh", (30, 8))
    below, middle, above = (by_qr(np.float64(X), np.float64(y), np.exp(x))[0] for x in (-1.01, -1, -0.99))
    bend = jax.jit(jax.hessian(lambda log_lam, X: jl.loo(jl.ridge(X, y), log_lam)))(-1.0, X)
    close(bend, (below - 2 * middle + above) / 1e-4, 1e-3)


def test_one_step_needs_no_decomposition():
    step = jax.jit(jax.grad(lambda X, y: jl.loo(jl.ridge(X, y), 0.0)))
    assert "syevd" not in step.lower(*layer("tanh", SHAPES["tall"])).as_text()


@pytest.mark.parametrize("activation", [jnp.tanh, jax.nn.relu], ids=["tanh", "relu"])
def test_a_network_trains(activation):
    random = np.random.default_rng(2)
    inputs = np.float32(random.normal(size=(200, 64, 2)))
    optimizer = optax.adam(0.02)

    def loss(params, rows):
        H = activation(activation(rows @ params[0] + params[1][None]) @ params[2])
        return jl.loo(jl.ridge(H, jnp.sin(3 * rows[:, 0]) * rows[:, 1]), -2.0)

    def step(carry, rows):
        value, gradient = jax.value_and_grad(loss)(carry[0], rows)
        with jax.numpy_dtype_promotion("standard"):  # as optax needs
            updates, state = optimizer.update(gradient, carry[1])
        return (optax.apply_updates(carry[0], updates), state), value

    params = [np.float32(random.normal(0, 0.3, shape)) for shape in [(2, 32), 32, (32, 32)]]
    losses = jax.lax.scan(step, (params, optimizer.init(params)), inputs)[1]
    assert np.isfinite(losses).all() and losses[-20:].mean() < losses[:5].mean() / 3


@pytest.mark.slow
def test_an_additive_model_with_empty_cells():
    X, y = (np.float32(a) for a in load_diabetes(return_X_y=True, scaled=False))
    terms = [jl.spline(0, by=1), jl.tensor(2, 3), jl.linear(8)]
    want = jl.tune(jl.additive(np.float64(X), np.float64(y), terms), jl.reml)
    best = jl.tune(jl.additive(X, y, terms), jl.reml)
    close(best.predict(X), want.predict(np.float64(X)), 1e-2)
    close(jl.loo(best.smoother, want.log_lam), jl.loo(want.smoother, want.log_lam), 1e-3)


@pytest.mark.parametrize("count", [1, 2])
def test_a_traced_kernel(count):
    random = np.random.default_rng(3)
    x, grid = random.uniform(size=(150, 2)), np.linspace(-14, 0, 15)
    y = np.float32(np.sin(6 * x[:, 0]) + 0.05 * random.normal(size=150))
    scores = jax.jit(lambda K, y: jl.path(jl.kernel_ridge(K, y), grid, jl.loo).scores)
    for scale in (0.1, 1.0, 5.0):
        K = np.float32([jl.rbf(x[:, j:], length_scale=scale) for j in range(count)])
        inverses = np.linalg.inv(np.float64(K).sum(axis=0) + np.exp(grid)[:, None, None] * np.eye(150))
        right_or_nan(scores(K, y), np.mean((inverses @ y / np.linalg.diagonal(inverses)) ** 2, axis=1), grid >= -6)


def test_a_search_that_stops_at_the_floor_says_so():
    x = np.float32(np.linspace(0, 1, 60))
    best = jax.jit(lambda K: jl.tune(jl.kernel_ridge(K, np.sin(5 * x)), jl.loo))(jl.rbf(x, length_scale=0.3))
    assert best.at_floor and best.at_bound == -1 and not best.converged
    assert "float32" in repr(best) and "effectively zero" not in repr(best)
