"""Every smoother, against literally refitting without each row, and against the laws they all obey."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import CASES, N, W, Y
from jax.test_util import check_grads
from oracles import assert_no_tf32, close

import jaxloo as jl

COUNT = np.count_nonzero(W)


@pytest.fixture(params=CASES, scope="module")
def case(request):
    yield CASES[request.param]
    jax.clear_caches()


def refit_errors(case, dropped):
    """Each row's error when the rows `dropped(row)` are left out."""
    return np.array([(Y - case.predictions(w=W * ~dropped(i)))[i] for i in range(N)])


def eagerly(smoother, log_lam):
    names = ["hat_diag", "loo_residuals", "df", "loo", "gcv", "fit"]
    return {name: getattr(jl, name)(smoother, log_lam) for name in names}


@pytest.fixture(params=[eagerly, jax.jit(eagerly)], ids=["eager", "jit"])
def answers(request):
    """An eager call pads the rows, and a call under jit does not. A case's tests all share these programs."""
    return request.param


def test_literal_refits(case, answers):
    got = answers(case.smoother(), case.log_lam)
    fitted, leverages = case.predictions(), np.diag(case.predictions(y=np.eye(N)))
    errors = refit_errors(case, lambda i: np.arange(N) == i)
    close(got["fit"].fitted, fitted)
    close(got["fit"].residuals, Y - fitted)
    close(got["fit"].predict(case.rows(**case.inputs)), fitted)
    close(got["hat_diag"], leverages)
    close(got["df"], leverages.sum())
    close(got["loo_residuals"], errors)
    close(got["loo"], np.average(errors**2, 0, W))
    close(got["gcv"], np.average((Y - fitted) ** 2, 0, W) / (1 - leverages.sum() / COUNT) ** 2)


def test_folds_with_a_buffer(case):
    folds = np.where(np.arange(N) < 9, "big", np.char.add("f", (np.arange(N) // 2 % 5).astype(str)))
    if not case.folds:
        with pytest.raises(TypeError, match="fold_cv needs"):
            jl.fold_cv(case.smoother(), case.log_lam, folds, buffer=1)
        return
    near = np.abs(np.arange(N)[:, None] - np.arange(N)) <= 1
    errors = refit_errors(case, lambda i: near[folds == folds[i]].any(axis=0))
    close(jl.fold_cv(case.smoother(), case.log_lam, folds, buffer=1), np.average(errors**2, 0, W), 1e-8)


def test_standard_errors(case):
    """In the rows, the posterior variance of a fit is h/w, and its sampling variance is Σh²/w."""
    if not case.intervals:
        with pytest.raises(TypeError, match="Standard errors need"):
            jl.fit(case.smoother(), case.log_lam).standard_error(case.rows(**case.inputs))
        return
    hat, used = case.predictions(y=np.eye(N)), W > 0
    scale = W @ (Y - hat @ Y) ** 2 / (COUNT - np.trace(hat))
    smoother = case.smoother()
    variances = np.diag(hat)[used] / W[used] if smoother.symmetric else hat[np.ix_(used, used)] ** 2 @ (1 / W[used])
    fit = jl.fit(smoother, case.log_lam)
    close(fit.scale, scale)
    close(np.asarray(fit.standard_error(case.rows(**case.inputs)))[used], np.sqrt(np.outer(variances, scale)))


def test_jackknife(case):
    if not case.intervals:
        with pytest.raises(TypeError, match="jackknife_plus needs"):
            jl.jackknife_plus(case.smoother(), case.log_lam, case.rows(**case.inputs))
        return
    got = jl.jackknife_plus(case.smoother(), case.log_lam, case.rows(**case.inputs), 0.8)
    close(got, case.jackknife_plus(np.arange(N), 0.8), 1e-8)


@pytest.mark.parametrize("seed", range(3))
def test_scale_shift_order_and_deletion(case, answers, seed):
    random, base = np.random.default_rng(seed), answers(case.smoother(), case.log_lam)
    scale = 10 ** random.uniform(-30, 30)
    close(answers(case.smoother(y=Y * scale), case.log_lam)["loo"], np.asarray(base["loo"]) * scale**2)
    if np.allclose(case.predictions(y=np.ones((N, 1))), 1):
        close(answers(case.smoother(y=Y + random.uniform(1e5, 1e6)), case.log_lam)["loo"], base["loo"], 1e-8)

    unseen = answers(case.smoother(y=np.where(W[:, None] > 0, Y, np.nan)), case.log_lam)
    close(unseen["gcv"], base["gcv"])
    close(unseen["fit"].fitted, base["fit"].fitted)
    assert np.array_equal(np.isnan(unseen["loo_residuals"][:, 0]), W == 0)

    if not case.ordered:
        order = random.permutation(N)
        inputs = {name: a if name == "root" else a[order] for name, a in case.inputs.items()}
        close(
            answers(case.smoother(Y[order], W[order], **inputs), case.log_lam)["loo_residuals"],
            base["loo_residuals"][order],
        )


def test_derivatives(case):
    """In log λ and all the data at once, with the smoother built under the trace."""
    mix = np.random.default_rng(1).normal(size=(N, 2))

    def everything(log_lam, y, w, inputs):
        smoother = case.smoother(y, w * np.sign(W), **inputs)
        total = jl.loo(smoother, log_lam).sum()
        for name in case.differentiated:
            if name == "fit":
                total += jnp.mean(mix * jl.fit(smoother, log_lam).predict(case.rows(**case.inputs)))
            else:
                total += getattr(jl, name)(smoother, log_lam, *[np.arange(N) // 8] * (name == "fold_cv")).sum()
        return total

    # A Python float would be weakly typed, and its perturbed value would not be, which compiles everything twice.
    arguments = jax.tree.map(np.asarray, (case.log_lam, Y, W, case.inputs))
    gradient = jax.jit(jax.value_and_grad(everything, argnums=(0, 1, 2, 3)))
    assert_no_tf32(gradient.lower(*arguments))

    # check_grads would compile the function three times over; this gives it the one compiled gradient.
    @jax.custom_jvp
    def compiled(*arguments):
        return gradient(*arguments)[0]

    @compiled.defjvp
    def _(primals, tangents):
        value, slopes = gradient(*primals)
        return value, sum(jax.tree.leaves(jax.tree.map(jnp.vdot, slopes, tangents)))

    check_grads(compiled, arguments, order=1, eps=1e-6, rtol=1e-6, atol=1e-6)


def test_tuning(case):
    """The search's result is a minimum of the exact score, and no point of a grid is lower."""
    if case.log_lam is None:
        with pytest.raises(ValueError, match="penalty"):
            jl.tune(case.smoother())
        return
    smoother = case.smoother()
    best, (low, high) = jl.tune(smoother, jl.loo), np.asarray(jl.log_lam_range(smoother))
    random, shape = np.random.default_rng(2), (200, *np.shape(low))
    points = np.concatenate(
        [random.uniform(low, high, shape), np.clip(random.normal(best.log_lam, 0.01, shape), low, high)]
    )
    assert best.converged
    close(best.score, jl.loo(smoother, best.log_lam))
    scores = np.asarray(jl.path(smoother, points, jl.loo).scores)
    assert np.asarray(best.score).mean() <= scores.mean(axis=1).min() * (1 + 1e-8)


def test_probes(case):
    """The estimates are unbiased, and no noisier than the plain mean of vᵢ(Hv)ᵢ over random signs v."""
    smoother, probes, keys = case.smoother(), 400, [jax.random.key(seed) for seed in range(25)]
    estimate = jax.jit(lambda estimated: [f(estimated, case.log_lam) for f in (jl.hat_diag, jl.df, jl.gcv)])
    draws = [estimate(jl.hutchinson(smoother, key=key, probes=probes)) for key in keys]
    leverages, dfs, scores = map(np.array, zip(*draws, strict=True))

    root = np.sqrt(W[W > 0])
    hat = root[:, None] * case.predictions(y=np.eye(N))[np.ix_(W > 0, W > 0)] / root
    off_diagonal = hat - np.diag(np.diag(hat))
    for errors, variance in [
        (leverages[:, W > 0] - np.diag(hat), np.sum(off_diagonal**2, axis=1)),
        (dfs - np.trace(hat), np.sum((off_diagonal + off_diagonal.T) ** 2) / 2),
    ]:
        z = errors / np.sqrt(variance / probes)
        assert np.all(np.abs(z.mean(axis=0)) < 4 / np.sqrt(len(keys)))
        assert np.mean(z**2) < 1 + 4 * np.sqrt(2 / len(keys))
    assert not leverages[:, W == 0].any()
    close(scores, np.average((Y - case.predictions()) ** 2, 0, W) / (1 - dfs[:, None] / COUNT) ** 2)
