"""Series with weights for each target, against a smoother for each."""

import jax
import numpy as np
import pandas as pd
import pytest
from cases import X1, N, Y
from oracles import close

import jaxloo as jl

random = np.random.default_rng(3)
WEIGHTS = random.uniform(0.5, 2, (N, 2)) * (random.uniform(size=(N, 2)) > [0.2, 0.4]) * [1, 7]
GAPPED = np.where(WEIGHTS > 0, Y, np.nan)
NEW = np.array([-1, 0.5, 2.25, 26])
BUILD = {
    "whittaker": lambda y, w: jl.whittaker(y, weights=w),
    "spline": lambda y, w: jl.smoothing_spline(X1, y, weights=w),
}


def apart(function, build, log_lams):
    results = [function(build(GAPPED[:, j], WEIGHTS[:, j]), log_lam) for j, log_lam in enumerate(log_lams)]
    return jax.tree.map(lambda *each: np.stack(each, axis=-1), *results)


def assert_same(got, want, rtol=1e-9):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol, 1e-12, strict=True), got, want)


def report(smoother, log_lam):
    fit = jl.fit(smoother, log_lam)
    return fit.fitted, fit.residuals, fit.df, fit.predict(NEW, derivative=1), fit.interval(NEW, kind="prediction")


def scores(smoother, log_lam):
    functions = [jl.loo, jl.gcv, jl.reml, jl.hat_diag, jl.loo_residuals, jl.influence]
    return [f(smoother, log_lam) for f in functions], jl.jackknife_plus(smoother, log_lam, NEW, 0.8)


@pytest.mark.parametrize("name", ["whittaker", pytest.param("spline", marks=pytest.mark.slow)])
def test_fits(name):
    build = BUILD[name]
    assert_same(report(build(GAPPED, WEIGHTS), -1.0), apart(report, build, [-1.0, -1.0]))
    assert_same(report(build(GAPPED, WEIGHTS), [-1.0, 2.0]), apart(report, build, [-1.0, 2.0]))


@pytest.mark.slow
def test_scores_and_tracing():
    build = BUILD["whittaker"]
    assert_same(scores(build(GAPPED, WEIGHTS), -1.0), apart(scores, build, [-1.0, -1.0]))
    slopes = jax.jit(jax.grad(lambda w: jl.gcv(build(GAPPED, w), -1.0).sum()))(WEIGHTS)
    up, down = (np.sum(jl.gcv(build(GAPPED, WEIGHTS * (1 + h * Y)), -1.0)) for h in (1e-6, -1e-6))
    close(np.sum(np.asarray(slopes) * WEIGHTS * Y), (up - down) / 2e-6, 1e-6)


@pytest.mark.slow
def test_tuning():
    build, grid = BUILD["spline"], np.linspace(-8, 4, 30)
    smoother = build(GAPPED, WEIGHTS)
    each, shared = jl.tune(smoother, per_target=True), jl.tune(smoother)
    assert_same((each.score, each.df), apart(lambda s, _: ((t := jl.tune(s)).score, t.df), build, [0, 0]), 1e-4)
    close(shared.score, apart(jl.gcv, build, [shared.log_lam] * 2))
    assert np.mean(shared.score) <= np.min(np.mean(jl.path(smoother, grid).scores, axis=1))
    assert "converged" in repr(each) and "converged" in repr(shared)
    close(jl.one_standard_error(smoother, grid), apart(jl.one_standard_error, build, [grid, grid]))


def test_frames_go_by_name():
    y, w = pd.DataFrame(GAPPED, columns=["a", "b"]), pd.DataFrame(WEIGHTS, columns=["a", "b"])
    close(jl.fit(jl.whittaker(y, weights=w[["b", "a"]]), -1.0).fitted, report(BUILD["whittaker"](y, w), -1.0)[0])


@pytest.mark.parametrize("build", BUILD.values())
def test_bad_weights(build):
    for y, w, message in [
        (GAPPED, WEIGHTS * [1, 0], "target 1: weights are all zero"),
        (GAPPED, WEIGHTS * [-1, 1], "target 0: weights is negative"),
        (GAPPED, WEIGHTS[:, ::-1], "target 0: y"),
        (Y[:, 0], WEIGHTS, "weights must have shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            build(y, w)
    with pytest.raises(TypeError, match="share no hat matrix"):
        jl.hutchinson(build(GAPPED, WEIGHTS), key=jax.random.key(0))
