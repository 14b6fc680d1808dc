"""Criteria, losses and optimisers that users bring to `tune`."""

from functools import partial, wraps

import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracles
import pandas as pd
import pytest
import scipy.optimize
from oracles import close

import jaxloo as jl
from jaxloo._scores.objective import read_objective

random = np.random.default_rng(5)
N, GROUPS = 50, np.repeat([0, 1], 4)
X = random.normal(size=(N, 8)) + random.normal(size=(N, 1))
y = X @ (random.normal(size=8) * np.repeat([0.8, 0.25], 4)) + random.normal(size=N)
MASK, FOLDS = np.arange(N) % 5 != 2, np.arange(N) // 10


def literal(log_lam, y=y):
    """The residuals and leverages."""
    root = np.diag(np.exp(np.broadcast_to(log_lam, 2)[GROUPS] / 2))
    hat = oracles.regression(X, np.eye(N), np.ones(N), [root], X)
    return y - hat @ y, np.diag(hat)


def lowest(score, k):
    found = (
        scipy.optimize.minimize(score, np.full(k, start), method="BFGS", jac="3-point", tol=1e-10) for start in (0, 4)
    )
    return min(found, key=lambda result: result.fun).x


def elsewhere(smoother, log_lam):
    """Mallows' Cp at log λ + 1, plus LOO at log λ."""
    full, fit = jl.fit(smoother, -8.0), jl.fit(smoother, log_lam + 1)
    cp = jnp.mean(fit.residuals**2) + 2 * fit.df * jnp.sum(full.residuals**2) / (N - full.df) / N
    return cp + jl.loo(smoother, log_lam)


def literal_elsewhere(log_lam, y=y):
    (full, full_h), (next_e, next_h), (e, h) = (literal(x, y) for x in (-8.0, log_lam + 1, log_lam))
    cp = np.mean(next_e**2) + 2 * next_h.sum() * np.sum(full**2) / (N - full_h.sum()) / N
    return cp + np.mean((e / (1 - h)) ** 2)


def test_a_criterion_may_evaluate_the_smoother_anywhere():
    best = jl.tune(jl.ridge(X, y, groups=GROUPS), elsewhere)
    assert best.converged
    close(best.log_lam, lowest(literal_elsewhere, 2), 1e-5)


@pytest.mark.slow
def test_the_implicit_gradient_of_such_a_criterion():
    direction = np.cos(np.arange(N))
    slope = jax.jvp(lambda y: jl.tune(jl.ridge(X, y, groups=GROUPS), elsewhere).log_lam, [y], [direction])[1]
    below, above = (lowest(partial(literal_elsewhere, y=y + step * direction), 2) for step in (-0.01, 0.01))
    close(slope, (above - below) / 0.02, 2e-3)


def test_only_a_call_at_the_given_lam_gets_the_surrogate():
    exact, other = jl.ridge(X, y, groups=GROUPS), jl.ridge(X, 2 * y, groups=GROUPS)
    x, want = jnp.ones(2), np.mean((literal(1.0)[0] / (1 - literal(1.0)[1])) ** 2)
    for criterion, factor in [
        (jl.loo, 4),
        (partial(jl.loo, loss=None), 4),
        (lambda s, t: jl.loo(s, log_lam=t), 4),
        (wraps(jl.loo)(lambda s, t: jl.loo(s, t + 0)), 1),
    ]:
        close(read_objective(exact, criterion, {})(exact, x, other), factor * want)
    close(jl.loo(exact, x), want)


@pytest.mark.slow
def test_the_hessian_of_a_users_criterion_is_not_held_once_for_each_penalty():
    def job(X, y):
        smoother = jl.ridge(X, y, groups=np.arange(400))
        return jl.tune(smoother, lambda s, t: jl.loo(s, t + 1)).score

    data = np.zeros((2000, 400)), np.zeros(2000)
    assert jax.jit(job).lower(*data).compile().memory_analysis().temp_size_in_bytes < 100 * data[0].nbytes


def mixture(smoother, log_lam, gcv, offset, target):
    return gcv * jl.gcv(smoother, log_lam) + offset + target * (jl.df(smoother, log_lam) - 4.5) ** 2


@pytest.mark.parametrize("groups", [None, pytest.param(GROUPS, marks=pytest.mark.slow)], ids=["one", "several"])
def test_scores_that_are_offset_negative_or_zero_at_the_optimum(groups):
    def literal_gcv(log_lam):
        e, h = literal(log_lam)
        return np.mean(e**2) / (1 - h.mean()) ** 2

    smoother, want = jl.ridge(X, y, groups=groups), lowest(literal_gcv, 1 if groups is None else 2)
    for offset in (1e9, -1e9, -10.0, -literal_gcv(want)):
        best = jl.tune(smoother, mixture, gcv=1.0, offset=offset, target=0.0, history=True)
        assert best.converged
        close(np.ravel(best.log_lam), want, 1e-3)
        close(np.nanmin(best.history.score) - offset, literal_gcv(want), 1e-6)
    best = jl.tune(smoother, mixture, gcv=0.0, offset=0.0, target=1.0, history=True)
    assert best.converged
    close(best.df, 4.5, 1e-7)


def masked(smoother, log_lam, mask, options):
    kept = mask & (jax.random.uniform(options["key"], (N,)) < 2)
    return jnp.sum(jnp.where(kept, jl.loo_residuals(smoother, log_lam), 0)[options["rows"]] ** options["power"])


def literal_masked(mask, y):
    return lowest(lambda x: np.sum((literal(x, y)[0] / (1 - literal(x, y)[1]))[mask] ** 2), 1)[0]


@pytest.mark.parametrize("closure", [True, pytest.param(False, marks=pytest.mark.slow)], ids=["closure", "keywords"])
def test_gradient_with_traced_masks_integers_and_keys(closure):
    def tuned(y, mask, key, rows):
        keywords = {"mask": mask, "options": {"key": key, "rows": rows, "power": 2}}
        criterion, keywords = (partial(masked, **keywords), {}) if closure else (masked, keywords)
        return jl.tune(jl.ridge(X, y), criterion, **keywords).log_lam

    masks, direction = np.stack([MASK, np.roll(MASK, 1)]), np.cos(np.arange(N))
    gradients = jax.jit(jax.vmap(jax.grad(tuned), (None, 0, 0, None)))
    slopes = gradients(y, masks, jax.random.split(jax.random.key(0)), np.arange(N)) @ direction
    want = [(literal_masked(m, y + 0.01 * direction) - literal_masked(m, y - 0.01 * direction)) / 0.02 for m in masks]
    close(slopes, want, 2e-3)


@pytest.mark.slow
def test_jointly_with_a_traced_mask():
    def tuned(mask):
        def build(log_scale):
            return jl.ridge(X * jnp.exp(log_scale * GROUPS.astype(float))[None], y)

        return jl.tune_jointly(build, 0.0, lambda s, t: jnp.sum(jnp.where(mask, jl.loo_residuals(s, t), 0) ** 2)).score

    def score(x):
        return np.sum((literal(x)[0] / (1 - literal(x)[1]))[MASK] ** 2)

    close(jax.jit(jax.vmap(tuned))(MASK[None])[0], score(lowest(score, 2)), 1e-6)


def literal_folds(log_lam, folds, buffer):
    errors = np.zeros(N)
    for label in set(folds):
        near = np.convolve(np.asarray(folds) == label, np.ones(2 * buffer + 1), "same") > 0
        errors += (np.asarray(folds) == label) * (
            y - oracles.regression(X, y, 1.0 * ~near, [np.exp(log_lam / 2) * np.eye(8)], X)
        )
    return np.mean(np.abs(errors) ** 3)


def cubed(r):
    return jnp.abs(r) ** 3


@pytest.mark.slow
def test_folds_and_a_buffer_reach_fold_cv_by_any_route():
    def passing_on(smoother, log_lam, folds, **options):
        assert set(folds) == set("abcde")
        return jl.fold_cv(smoother, log_lam, folds, loss=cubed, **options)

    smoother, labels = jl.ridge(X, y), np.array(list("abcde"))[FOLDS]
    want = [literal_folds(1.0, FOLDS, 2)]
    close(jl.path(smoother, [1.0], partial(jl.fold_cv, loss=cubed), folds=labels, buffer=2).scores, want)
    close(jl.path(smoother, [1.0], partial(jl.fold_cv, folds=labels, buffer=5), loss=cubed, buffer=2).scores, want)
    for _ in range(2):
        close(jl.path(smoother, [1.0], passing_on, folds=pd.Series(labels), buffer=2).scores, want)
    for change in "ab":
        labels[25] = change
        close(jl.path(smoother, [1.0], passing_on, folds=labels).scores, [literal_folds(1.0, labels, 0)])


def test_a_partial_of_a_built_in_compiles_as_the_built_in():
    smoother, options = jl.ridge(X, y), {"folds": FOLDS, "buffer": 2}
    bound = read_objective(smoother, partial(jl.fold_cv, loss=cubed), options)
    assert jax.tree.structure(bound) == jax.tree.structure(
        read_objective(smoother, jl.fold_cv, options | {"loss": cubed})
    )


@pytest.mark.parametrize(
    "optimizer",
    [optax.lookahead(optax.adam(0.1), 3, 0.5), pytest.param(optax.contrib.sophia(0.05), marks=pytest.mark.slow)],
    ids=["lookahead", "sophia"],
)
def test_optimisers_with_their_own_conventions(optimizer):
    best = jl.tune(jl.ridge(X, y), jl.loo, optimizer=optimizer, init=4.0)
    assert abs(best.log_lam - literal_masked(np.ones(N, bool), y)) < 1e-2


@pytest.mark.parametrize(
    "optimizer",
    [optax.contrib.dpsgd(0.1, 1, 0.1, 0), optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.1))],
    ids=["dpsgd", "sam"],
)
def test_optimisers_that_need_more_than_a_score_are_refused(optimizer):
    with pytest.raises(TypeError, match="optimizer cannot step"):
        jl.tune(jl.ridge(X, y), optimizer=optimizer, init=0.0)


def test_gradient_with_a_loss_that_closes_over_a_traced_mask():
    def score(y, mask):
        return jl.loo(jl.ridge(X, y), 1.0, loss=lambda r: jnp.where(mask[:, None], r**2, 0))

    def literal_score(y):
        e, h = literal(1.0, y)
        return np.mean(MASK * (e / (1 - h)) ** 2)

    direction = np.cos(np.arange(N))
    want = (literal_score(y + direction) - literal_score(y - direction)) / 2
    close(jax.jit(jax.grad(score))(y, MASK) @ direction, want)


@pytest.mark.slow
def test_a_criterion_may_call_path():
    def literal_mean(log_lam):
        return np.mean([np.mean((e / (1 - h)) ** 2) for e, h in (literal(log_lam + 1), literal(log_lam / 2))])

    best = jl.tune(
        jl.ridge(X, y, groups=GROUPS), lambda s, t: jl.path(s, jnp.stack([t + 1, t / 2]), jl.loo).scores.mean()
    )
    close(best.score, literal_mean(lowest(literal_mean, 2)), 1e-8)
