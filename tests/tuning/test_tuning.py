import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
from jax.test_util import check_grads
from oracles import close

import jaxloo as jl

random = np.random.default_rng(0)
X = random.normal(size=(80, 6))
y = X @ [1, -1, 0.3, 0.2, 0, 0] + random.normal(size=80)
GROUPS = [0, 0, 1, 1, 2, 2]


def lowest(X, y):
    """The log λ of the lowest GCV, from NumPy's SVD and a fine grid."""
    u, s, _ = np.linalg.svd(X - X.mean(axis=0), full_matrices=False)
    z = u.T @ (y - y.mean())
    outside = np.sum((y - y.mean() - u @ z) ** 2)

    def gcv(log_lam):
        removed = 1 / (1 + s**2 * np.exp(-log_lam))
        return np.log(outside + np.sum((removed * z) ** 2)) - 2 * np.log(len(y) - 1 - len(s) + removed.sum())

    start = min(np.linspace(-60, 60, 2401), key=gcv)

    def slope(log_lam):
        """By a complex step, which stays accurate where the minimum is too flat for the values to place it."""
        return gcv(log_lam + 1e-20j).imag

    bracket = start - 0.5, start + 0.5
    return scipy.optimize.brentq(slope, *bracket) if slope(bracket[0]) < 0 < slope(bracket[1]) else start


@pytest.mark.parametrize("seed", range(25))
def test_one_penalty_finds_the_lowest_minimum(seed):
    """Uneven scales give several local minima."""
    random = np.random.default_rng(seed)
    scaled, target = X * 10 ** random.uniform(-4, 4, 6), X @ random.normal(0, 0.3, 6) + random.normal(size=80)
    smoother = jl.ridge(scaled, target)
    best, want = jl.tune(smoother), lowest(scaled, target)
    assert best.converged
    assert best.score <= jl.gcv(smoother, want) * (1 + 1e-5 * abs(int(best.at_bound)) + 1e-12)
    assert best.at_bound or abs(best.log_lam - want) < 1e-4


def test_units_do_not_matter():
    base, w = jl.tune(jl.ridge(X, y, groups=GROUPS, weights=np.ones(80))), np.full(80, 1e-9)
    units = np.repeat([1e7, 1e-6, 3], 2)
    rescaled = jl.tune(jl.ridge(X * units, 1e12 * y, groups=GROUPS, weights=w))
    close(rescaled.predict(X * units) / 1e12, base.predict(X), 1e-5)
    assert np.array_equal(rescaled.at_bound, base.at_bound)


def test_a_useless_group_is_switched_off():
    useless = X[:, 4:] - X[:, :4] @ np.linalg.lstsq(X[:, :4], X[:, 4:])[0]
    useless -= np.outer(y, y @ useless) / (y @ y)
    best = jl.tune(jl.ridge(np.column_stack([X[:, :4], useless]), y, groups=GROUPS, weights=np.ones(80)))
    assert best.at_bound.tolist() == [0, 0, 1]


@pytest.mark.parametrize("optimizer", [optax.adam(0.1), optax.lbfgs()], ids=["adam", "lbfgs"])
def test_optax_optimisers(optimizer):
    smoother = jl.ridge(X, 1e-8 * y)
    best = jl.tune(smoother, optimizer=optimizer, init=6.0, history=True)
    assert best.converged
    assert abs(best.log_lam - lowest(X, y)) < 1e-3
    assert best.history.log_lam[0] == 6 and np.isnan(best.history.score[best.steps :]).all()
    close(best.history.score[: best.steps], jl.path(smoother, best.history.log_lam[: best.steps]).scores)


def test_init_descends_from_there_and_the_step_limit_is_reported():
    def two_wells(smoother, log_lam, tilt):
        return 2 + jnp.cos(log_lam) + tilt * (log_lam - 3) ** 2

    smoother = jl.ridge(X, y)
    assert abs(jl.tune(smoother, two_wells, tilt=0.01).log_lam - np.pi) < 0.01
    assert abs(jl.tune(smoother, two_wells, init=9.0, tilt=0.01).log_lam - 3 * np.pi) < 0.2
    assert not jl.tune(smoother, init=8.0, max_steps=1).converged


def test_a_minimum_against_undefined_scores_is_not_converged():
    def cut_off(smoother, log_lam):
        return jnp.where(log_lam < 5, jnp.nan, jl.gcv(smoother, log_lam))

    assert not jl.tune(jl.ridge(X, y), cut_off).converged


def test_collapse_to_zero_is_an_artefact():
    wide = random.normal(size=(40, 60))
    target = wide[:, :5].sum(axis=1) + 4 * random.normal(size=40)
    centred = jl.ridge(wide - wide.mean(axis=0), target - target.mean(), intercept=False)
    best = jl.tune(centred)
    assert best.at_bound == 0 and jl.gcv(centred, -12.0) < 1e-6 * best.score
    assert jl.tune(jl.ridge(X, X[:, 0])).at_bound == -1


@pytest.mark.parametrize("seed", range(5))
def test_little_noise(seed):
    quiet = X @ np.ones(6) + 1e-4 * np.random.default_rng(seed).normal(size=80)
    best = jl.tune(jl.ridge(X, quiet))
    assert best.at_bound == 0 and abs(best.log_lam - lowest(X, quiet)) < 1e-4


@pytest.mark.slow
def test_batches():
    Xs, ys = np.stack([X, X[:, [0, 0, 1, 2, 3, 4]], X]), np.stack([y, y, np.where(np.arange(80) == 3, np.nan, y)])
    batch = jax.vmap(lambda X, y: jl.tune(jl.ridge(X, y)))(Xs, ys)
    assert batch.converged.tolist() == [True, True, False] and np.isnan(batch.score[2])
    predictions = jax.vmap(lambda best, X: best.predict(X))(batch, Xs)
    for i in range(2):
        close(predictions[i], jl.tune(jl.ridge(Xs[i], y)).predict(Xs[i]), 1e-7)


@pytest.mark.parametrize("groups", [None, GROUPS], ids=["one", "several"])
def test_a_penalty_for_each_target(groups):
    Y = np.column_stack([y, X[:, 2] + random.normal(size=80), y + 3 * random.normal(size=80)])
    best = jl.tune(jl.ridge(X, Y, groups=groups, weights=np.ones(80)), per_target=True)
    alone = [jl.tune(jl.ridge(X, target, groups=groups, weights=np.ones(80))) for target in Y.T]
    close(best.score, [one.score for one in alone])
    close(best.df, [one.df for one in alone], 1e-4)
    close(best.predict(X), np.column_stack([one.predict(X) for one in alone]), 1e-4)
    assert jl.hat_diag(best.smoother, best.log_lam).shape == (80, 3)


@pytest.mark.slow
def test_a_penalty_for_each_column():
    wide = random.normal(size=(300, 120))
    smoother = jl.ridge(wide, wide[:, :4].sum(axis=1) + random.normal(size=300), groups=np.arange(120))
    best = jl.tune(smoother)
    assert best.converged and (best.at_bound[:4] < 1).all() and (best.at_bound == 1).sum() > 60
    assert np.abs(jax.grad(jl.gcv, argnums=1)(smoother, best.log_lam)).max() < 1e-6


@pytest.mark.parametrize("groups", [None, GROUPS], ids=["one", "several"])
def test_second_derivatives(groups):
    smoother, start = jl.ridge(X, y, groups=groups), jnp.ones(() if groups is None else 3)
    check_grads(lambda log_lam: jl.loo(smoother, log_lam), (start,), order=2, eps=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("columns", [6, 400], ids=["primal", "dual"])
def test_nearby_models_match_the_exact_one(columns):
    smoother = jl.ridge(np.random.default_rng(1).normal(size=(80, columns)), y, groups=np.arange(columns) % 3)
    x, moved = jnp.array([4.0, 5, 3]), jnp.array([4.0, 9, 3])

    def score(smoother, x):
        return jl.loo(smoother, x) + jl.gcv(smoother, x) + jl.reml(smoother, x) / 80

    close(jax.jit(lambda s: score(s.along_axes(x), moved))(smoother), score(smoother, moved))
    hessian = jax.hessian(score, argnums=1)
    close(jax.jit(lambda s: hessian(s.taylor_model(x), x))(smoother), jax.jit(hessian)(smoother, x))


@pytest.mark.slow
def test_mixed_derivatives_in_either_order():
    def score(X, log_lam):
        return jl.loo(jl.ridge(X, y), log_lam)

    in_data = jax.jit(jax.grad(score))
    want = (in_data(X, 1.0001) - in_data(X, 0.9999)) / 0.0002
    close(jax.jit(jax.grad(jax.grad(score, 1)))(X, 1.0), want, 1e-6)
    close(jax.jit(jax.jacfwd(jax.grad(score), 1))(X, 1.0), want, 1e-6)
    with pytest.raises(TypeError, match="not second"):
        jax.eval_shape(jax.hessian(score), X, 1.0)


@pytest.mark.parametrize("groups", [None, GROUPS], ids=["one", "several"])
def test_implicit_gradient(groups):
    def tuned(y):
        best = jl.tune(jl.ridge(X, y, groups=groups, weights=np.ones(80)))
        return best.log_lam, best.at_bound

    direction = random.normal(size=80)
    jacobian, at_bound = jax.jit(jax.jacrev(tuned, has_aux=True))(y)
    want = (tuned(y + 1e-3 * direction)[0] - tuned(y - 1e-3 * direction)[0]) / 2e-3
    close(jacobian @ direction, np.where(at_bound == 0, want, 0), 1e-3)


def test_implicit_gradient_in_what_a_criterion_closes_over():
    smoother = jl.ridge(X, y)

    def tuned(centre):
        return jl.tune(smoother, lambda s, log_lam: 1 + (log_lam - 2 * centre) ** 2).log_lam

    close(jax.grad(tuned)(1.0), 2.0)


@pytest.mark.slow
def test_jointly_switches_off_an_irrelevant_input():
    target = np.sin(2 * X[:, 0]) + 0.1 * random.normal(size=80)

    def build(log_scales):
        return jl.kernel_ridge(jl.rbf(X[:, :2], length_scale=jnp.exp(log_scales)), target)

    best = jl.tune_jointly(build, np.zeros(2), jl.loo)
    assert best.converged and best.params[1] - best.params[0] > 2.5
    close(best.score, jl.loo(build(best.params), best.log_lam), 1e-7)


def test_jointly_trains_features():
    target = np.abs(X[:, 0] - X[:, 1]) + 0.1 * random.normal(size=80)

    def build(layer):
        return jl.ridge(jnp.tanh(X @ layer["weights"] + layer["bias"][None]), target)

    layer = {"weights": 0.3 * random.normal(size=(6, 4)), "bias": random.normal(size=4)}
    best = jl.tune_jointly(build, layer, jl.loo, optimizer=optax.adam(0.03), init=-3.0, max_steps=400)
    assert best.score < 0.05 * target.var()
