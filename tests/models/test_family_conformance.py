"""Every family and every constructor, against literal refits and the definitions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.stats
from family_cases import CASES, N, W
from oracles import assert_no_tf32, close

import jaxloo as jl

COUNT = np.count_nonzero(W)


def cases(*quick):
    """All the rows. Compiling is slow, so if some are named the others are left to the slow tests."""
    marks = {name: [pytest.mark.slow] * bool(quick and name not in quick) for name in CASES}
    return pytest.mark.parametrize("case", [pytest.param(CASES[name], id=name, marks=marks[name]) for name in CASES])


def results(model, log_lam):
    return {
        name: getattr(jl, name)(model, log_lam) for name in ("fit", "hat_diag", "df", "loo", "gcv", "loo_predictions")
    }


def check_against_the_definition(case, got):
    fit, mean = case.fit(), case.likelihood.mean
    q = fit.design @ np.linalg.pinv(fit.hessian, 1e-11) @ fit.design.mT
    leverages, stepped = np.einsum("iab,iba->i", fit.c, q), case.left_out(lambda i: np.arange(N) == i, steps=1)
    close(got["fit"].link, np.squeeze(fit.eta))
    close(got["fit"].fitted, np.squeeze(mean(fit.eta)))
    close(got["hat_diag"], leverages)
    close(got["df"], leverages.sum())
    close(got["loo_predictions"], np.squeeze(mean(stepped)))
    close(got["loo"], case.deviance(stepped))
    close(got["gcv"], case.deviance(fit.eta) / (1 - leverages.sum() / COUNT) ** 2)
    new = case.rows(**case.inputs)
    close(got["fit"].predict(new, case.offset), np.squeeze(mean(fit.eta)))
    close(got["fit"].predict(new, case.offset, scale="link"), np.squeeze(fit.eta))


@cases()
def test_eager_calls(case):
    check_against_the_definition(case, results(case.model(), case.log_lam))


@cases("poisson-kernel", "multinomial")
def test_under_jit(case):
    check_against_the_definition(case, jax.jit(results)(case.model(), case.log_lam))


@cases("binomial-wide", "huber")
def test_exact_loo_is_refitting(case):
    close(jl.loo(case.model(), case.log_lam, exact=True), case.deviance(case.left_out(lambda i: np.arange(N) == i, 60)))


@cases("multinomial")
@pytest.mark.parametrize("exact", [False, True])
def test_folds_with_a_buffer(case, exact):
    folds = np.where(np.arange(N) < 7, 9, np.arange(N) // 2)
    near = np.abs(np.arange(N)[:, None] - np.arange(N)) <= 1
    want = case.left_out(lambda i: near[folds == folds[i]].any(axis=0), 60 if exact else 1)
    close(jl.fold_cv(case.model(), case.log_lam, folds, buffer=1, exact=exact), case.deviance(want), 1e-8)


@cases()
def test_reml_is_laplaces_approximation(case):
    def want(log_lam):
        (deviance, log_ratio, free), y, w = case.laplace(log_lam), case.likelihood.y[W > 0], W[W > 0]

        def gamma(log_scale):
            shape = w / np.exp(log_scale)
            saturated = scipy.stats.gamma.logpdf(y, shape, scale=y / shape).sum()
            return deviance / np.exp(log_scale) / 2 - saturated - free * log_scale / 2

        name = getattr(case.likelihood.family, "name", case.likelihood.family)
        if name == "gamma":
            return scipy.optimize.minimize_scalar(gamma, tol=1e-12).fun + log_ratio / 2
        has_scale = name in ("Tweedie", "Huber", "custom")
        return ((COUNT - free) * np.log(deviance) if has_scale else deviance) / 2 + log_ratio / 2

    model, other = case.model(), case.log_lam + np.linspace(1, 2, np.size(case.log_lam)).reshape(np.shape(case.log_lam))
    close(jl.reml(model, other) - jl.reml(model, case.log_lam), want(other) - want(case.log_lam), 1e-8)


@cases()
def test_standard_errors(case):
    fit, want = jl.fit(case.model(), case.log_lam), case.fit()
    q = np.einsum("iaa->ia", want.design @ np.linalg.pinv(want.hessian, 1e-11) @ want.design.mT)
    if q.shape[1] > 1:  # only differences between the classes are determined
        centred = want.design - want.design.mean(axis=1, keepdims=True)
        q = np.einsum("iaa->ia", centred @ np.linalg.pinv(want.hessian, 1e-11) @ centred.mT)
    close(fit.standard_error(case.rows(**case.inputs))[W > 0], np.sqrt(float(fit.scale) * np.squeeze(q))[W > 0], 1e-7)


@cases("binomial-wide")
def test_derivatives(case):
    """In log λ and all the data at once, with the model built under the trace."""
    y = case.likelihood.y
    movable = 1.0 * ((y > 0) & (y != 1) & (y.dtype.kind == "f"))

    def everything(log_lam, dy, w, offset, inputs):
        model = case.model(y + dy * movable if movable.any() else y, w * np.sign(W), offset, **inputs)
        predictions = jl.fit(model, log_lam).predict(case.rows(**case.inputs), case.offset)
        return jl.loo(model, log_lam) + jl.reml(model, log_lam) + jnp.mean(jnp.sin(3 * predictions))

    arguments = jax.tree.map(np.asarray, (case.log_lam, np.zeros(N), W, case.offset, case.inputs))
    gradient = jax.jit(jax.grad(everything, argnums=range(5)))
    assert_no_tf32(gradient.lower(*arguments))
    random, slopes, h = np.random.default_rng(0), jax.tree.leaves(gradient(*arguments)), 1e-5
    leaves, structure = jax.tree.flatten(arguments)
    for i, slope in enumerate(slopes):
        direction = random.normal(size=slope.shape)
        moved = ([*leaves[:i], leaves[i] + step * direction, *leaves[i + 1 :]] for step in (h, -h))
        above, below = (everything(*jax.tree.unflatten(structure, each)) for each in moved)
        np.testing.assert_allclose(np.vdot(slope, direction), (above - below) / (2 * h), rtol=1e-5, atol=1e-7)


@cases("binomial", "binomial-wide", "poisson-kernel", "gamma-groups", "multinomial", "custom")
@pytest.mark.parametrize("criterion", [jl.loo, jl.reml])
def test_tuning(case, criterion):
    """The search's result is a minimum of the exact score, and no point of a grid is lower."""
    model = case.model()
    best, (low, high) = jl.tune(model, criterion), np.asarray(jl.log_lam_range(model))
    random, shape = np.random.default_rng(2), (40, *np.shape(low))
    near = np.clip(random.normal(best.log_lam, 0.02, shape), low, high)
    points = np.concatenate([random.uniform((3 * low + high) / 4, high, shape), near])
    assert best.converged
    close(best.score, criterion(model, best.log_lam))
    assert best.score <= min(criterion(model, point) for point in points) + 1e-8 * abs(best.score)


@cases()
def test_probes(case):
    model = case.model()
    if case.likelihood.y.dtype.kind == "i":
        with pytest.raises(TypeError, match="multinomial"):
            jl.hutchinson(model, key=jax.random.key(0))
        return
    draws = [jl.hutchinson(model, key=jax.random.key(seed), probes=200) for seed in range(25)]
    leverages = np.array([jl.hat_diag(estimated, case.log_lam) for estimated in draws])
    errors = leverages.mean(axis=0) - np.asarray(jl.hat_diag(model, case.log_lam))
    assert (
        np.all(np.abs(errors) <= 5 * leverages.std(axis=0) / np.sqrt(len(draws))) and leverages.std(axis=0).max() < 0.1
    )
    scores = np.array([jl.loo(estimated, case.log_lam) for estimated in draws])
    assert abs(scores.mean() - jl.loo(model, case.log_lam)) < scores.std()  # any bias is lost in one draw's noise


def test_the_error_of_probes():
    case = CASES["binomial"]
    draws = [jl.hutchinson(case.model(), key=jax.random.key(seed)) for seed in range(40)]
    spread = np.std([jl.loo(estimated, case.log_lam) for estimated in draws])
    assert 0.6 < np.mean([jl.probe_error(estimated, case.log_lam) for estimated in draws]) / spread < 1.6
