"""Shared searches and fits, against the textbook formulas in NumPy and a search for each target."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.optimize

import jaxloo as jl

N, TARGETS, K = 48, 18, 3
RUNS = np.minimum(np.arange(N) // 11, 3)
UNEVEN = np.where(np.arange(N) % 13 == 5, 0, np.linspace(0.5, 2, N))


class Problem:
    """Gᵢⱼ = xᵢᵀS⁻¹xⱼ makes every model a kernel model, whose refits are one solve each."""

    def __init__(self, kind, groups=K, weights=UNEVEN, dtype=np.float64, targets=TARGETS, seed=0):
        random, p = np.random.default_rng(seed), {"tall": 6, "penalized": 12, "overlap": 12}.get(kind, 75)
        labels = np.arange(p) % groups
        self.all = (random.normal(size=(N + 5, p)) + 1).astype(dtype)
        coef = random.normal(size=(p, targets)) * np.exp(random.normal(size=(groups, targets)))[labels] / np.sqrt(p)
        self.Y = (self.all[:N] @ coef + random.normal(size=(N, targets))).astype(dtype)
        self.w, X, self.new = np.ones(N) if weights is None else weights, self.all[:N], self.all[N:]
        self.S = np.array([np.diag(labels == k) for k in range(groups)], float)
        if kind in ("penalized", "overlap"):
            mixing = np.eye(p) + 0.2 * random.normal(size=(p, p)) * (labels == labels[:, None])
            self.S = mixing @ self.S @ mixing.T
            self.S[0] += self.S[1 % groups] * (kind == "overlap")
            self.smoother = jl.penalized(X, self.Y, self.S, weights=weights)
        elif kind == "kernels":
            kernels = (self.all @ self.S @ X.T).astype(dtype)[slice(None) if groups > 1 else 0]
            self.new = kernels[..., N:, :]
            self.smoother = jl.kernel_ridge(kernels[..., :N, :], self.Y, weights=weights, intercept=True)
        else:
            self.smoother = jl.ridge(X, self.Y, groups=labels if groups > 1 else None, weights=weights)

    def hat(self, log_lam, w):
        """From y to the fit at every row, the new ones last."""
        Z = np.column_stack([np.ones(N + 5), self.all])
        S = np.pad(np.tensordot(np.exp(np.atleast_1d(log_lam).astype(float)), self.S, 1), (1, 0))
        return Z @ np.linalg.solve(Z[:N].T * w @ Z[:N] + S, Z[:N].T * w)

    def score(self, criterion, log_lam, j, folds=RUNS, buffer=0):
        y, w = self.Y[:, j], self.w
        if criterion is jl.fold_cv:
            errors = np.zeros(N)
            for fold in np.unique(folds):
                near = np.convolve(folds == fold, np.ones(2 * buffer + 1), "same") > 0
                errors[folds == fold] = (y - self.hat(log_lam, w * ~near)[:N] @ y)[folds == fold]
            return w @ errors**2 / w.sum()
        H = self.hat(log_lam, w)[:N]
        room = 1 - (np.diag(H) if criterion is jl.loo else np.trace(H) / np.count_nonzero(w))
        return w @ ((y - H @ y) / room) ** 2 / w.sum()

    def tune(self, criterion, **options):
        options = {"folds": RUNS, **options} if criterion is jl.fold_cv else options
        return jl.tune(self.smoother, criterion, per_target=True, **options)


def close(actual, expected, tolerance):
    assert np.shape(actual) == np.shape(expected)
    assert np.abs(np.asarray(actual) - np.asarray(expected)).max() <= tolerance * np.abs(np.asarray(expected)).max()


KINDS = [(kind, k) for kind in ("tall", "wide", "kernels") for k in (1, K)] + [("penalized", K), ("overlap", K)]


@pytest.mark.parametrize("criterion", [jl.gcv, jl.loo, jl.fold_cv])
@pytest.mark.parametrize(("kind", "groups"), KINDS)
def test_scores_and_fits_are_those_of_refits(kind, groups, criterion):
    problem = Problem(kind, groups)
    best = problem.tune(criterion, max_steps=8)
    log_lams = np.asarray(best.log_lam)
    assert best.search == "shared" and (groups > 1 or np.all(best.converged))
    close(best.score, [problem.score(criterion, x, j) for j, x in enumerate(log_lams)], 1e-6)
    hats = [problem.hat(x, problem.w) for x in log_lams]
    expected = np.column_stack([H @ y for H, y in zip(hats, problem.Y.T, strict=True)])
    for df in (best.df, best.fit.df):
        close(df, [np.trace(H[:N]) for H in hats], 1e-7)
    close(best.fit.fitted, expected[:N], 1e-7)
    close(best.fit.residuals, problem.Y - expected[:N], 1e-6)
    close(best.predict(problem.new), expected[N:], 1e-7)


@pytest.mark.parametrize(("kind", "groups"), KINDS)
def test_a_shared_fit_is_each_targets_own(kind, groups):
    problem = Problem(kind, groups)
    log_lams = np.linspace(-2, 5, TARGETS)[:, None] + np.eye(3)[np.minimum(np.arange(TARGETS) // 8, 2), :groups]
    log_lams = log_lams if groups > 1 else log_lams[:, 0]
    together = pickle.loads(pickle.dumps(jl.fit(problem.smoother, log_lams)))
    for j in (0, 9, 17):
        alone = jl.fit(problem.smoother, log_lams[j])
        for name in ("coef", "intercept", "scale"):
            close(np.asarray(getattr(together, name))[..., j], np.asarray(getattr(alone, name))[..., j], 1e-9)


@pytest.mark.parametrize("kind", ["tall", "wide", "kernels"])
def test_reml(kind):
    problem = Problem(kind)
    best = problem.tune(jl.reml, max_steps=8)
    close(best.score, [np.asarray(jl.reml(problem.smoother, x))[j] for j, x in enumerate(best.log_lam)], 1e-9)


@pytest.mark.parametrize("kind", ["tall", "wide"])
def test_buffered_folds(kind):
    problem, options = Problem(kind, 1), {"folds": np.arange(N) // 3, "buffer": 2}
    best = problem.tune(jl.fold_cv, **options)
    close(best.score[:3], [problem.score(jl.fold_cv, best.log_lam[j], j, **options) for j in range(3)], 1e-8)


@pytest.mark.parametrize("criterion", [jl.gcv, jl.loo, jl.reml])
def test_one_penalty_is_as_accurate_as_separate_searches(criterion):
    problem = Problem("penalized", 1)
    best = problem.tune(criterion)
    for j in range(0, TARGETS, 3):
        alone = jl.tune(jl.penalized(problem.all[:N], problem.Y[:, j], problem.S, weights=problem.w), criterion)
        close(best.score[j], alone.score, 1e-8)
        assert best.at_bound[j] == alone.at_bound and (alone.at_bound or abs(best.log_lam[j] - alone.log_lam) < 1e-5)


@pytest.mark.parametrize(
    ("kind", "criterion"),
    [
        ("tall", jl.loo),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [("tall", jl.fold_cv), ("overlap", jl.gcv)]),
    ],
)
def test_an_optimiser_gains_under_one_percent(kind, criterion):
    problem = Problem(kind)
    best = problem.tune(criterion)

    def optimum(j):
        starts, bounds = (np.asarray(best.log_lam[j]).clip(-8, 14), np.ones(K)), [(-8, 14)] * K
        score = lambda x: problem.score(criterion, x, j)  # noqa: E731
        return min(scipy.optimize.minimize(score, x, bounds=bounds, tol=1e-6).fun for x in starts)

    assert np.all(best.converged)
    assert np.mean(best.score) < 1.01 * np.mean([optimum(j) for j in range(TARGETS)])


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "groups"), [("tall", 3), ("wide", 3)])
def test_within_one_percent_of_separate_searches(kind, groups):
    problem = Problem(kind, groups)
    X, labels = problem.all[:N], np.arange(problem.all.shape[1]) % groups
    alone = [jl.tune(jl.ridge(X, y, groups=labels, weights=problem.w), jl.loo) for y in problem.Y.T]
    assert problem.tune(jl.loo).score.mean() < 1.01 * np.mean([one.score for one in alone])


@pytest.mark.parametrize(("kind", "groups"), [("tall", K), ("wide", 1), ("wide", K), ("kernels", K)])
def test_float32(kind, groups):
    problem = Problem(kind, groups, None, np.float32)
    best = problem.tune(jl.fold_cv, max_steps=8)
    predictions, log_lams = best.predict(problem.new), np.asarray(best.log_lam)
    assert best.score.dtype == best.log_lam.dtype == predictions.dtype == np.float32
    close(best.score, [problem.score(jl.fold_cv, x, j) for j, x in enumerate(log_lams)], 1e-3)
    expected = [problem.hat(x, problem.w)[N:] @ y for x, y in zip(log_lams, problem.Y.T, strict=True)]
    close(predictions, np.transpose(expected), 1e-3)


def test_with_x64_off_results_are_numpys_and_the_search_compiles_nothing(x64_off, compilations):
    problem = Problem("wide")
    compilations.clear()
    best = problem.tune(jl.fold_cv, max_steps=8)
    results = best.score, best.fit.coef, best.predict(problem.new), best.predict(problem.new, split=True)
    assert all(isinstance(a, np.ndarray) and a.dtype == np.float64 for a in results) and not compilations


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "criterion"), [("tall", jl.loo), ("wide", jl.fold_cv)])
def test_data_on_a_device(kind, criterion):
    problem = Problem(kind, 2)
    expected = problem.tune(criterion, max_steps=3)
    problem.smoother = jax.device_put(problem.smoother, jax.devices()[0])
    best = problem.tune(criterion, max_steps=3)
    close(best.score, expected.score, 1e-8)
    close(best.predict(problem.new), expected.predict(problem.new), 1e-6)


def test_constant_exact_and_badly_scaled_targets():
    problem = Problem("tall")
    X, Y = problem.all[:N] * 10.0 ** np.arange(6), problem.Y.copy()
    Y[:, 0], Y[:, 1], Y[:, 2] = 7, problem.all[:N].sum(axis=1) + 1e-6 * Y[:, 1], 1e6 * Y[:, 2]
    groups = np.arange(6) % 2
    best = jl.tune(jl.ridge(X, Y, groups=groups), jl.loo, per_target=True)
    assert best.score[0] == 0
    for j in range(1, 6):
        alone = jl.ridge(X, Y[:, j], groups=groups)
        close(best.score[j], jl.loo(alone, best.log_lam[j]), 1e-6)
        close(np.asarray(best.predict(X))[:, j], jl.fit(alone, best.log_lam[j]).predict(X), 1e-7)
    assert best.score[1] < 1e-10


def test_an_additive_model():
    problem = Problem("tall")
    data = {"x": problem.all[:N, 0], "run": RUNS}
    model = jl.additive(data, problem.Y, [jl.spline("x", k=6), jl.factor("run", random=True)], weights=UNEVEN)
    best = jl.tune(model, per_target=True, max_steps=8)
    alone = jl.fit(model, best.log_lam[4])
    assert best.search == "shared"
    for ours, theirs in [(best.fit.intercept, alone.intercept), (best.fit.fitted, alone.predict(data))]:
        close(np.asarray(ours)[..., 4], np.asarray(theirs)[..., 4], 1e-8)


@pytest.mark.slow
def test_a_target_that_rounding_hides_gets_its_own_search():
    X = np.column_stack([Problem("tall").all[:N], RUNS == 0]).astype(np.float32)
    Y = Problem("tall").Y.astype(np.float32)
    Y[:, 3] = X[:, :6].sum(axis=1) + np.float32(1e-3) * Y[:, 3]
    best, alone = (jl.tune(jl.ridge(X, y), jl.fold_cv, folds=RUNS, per_target=True) for y in (Y, Y[:, 3]))
    assert best.search == "shared" and abs(best.log_lam[3] - alone.log_lam) < 0.1
    close(best.score[3], alone.score, 1e-2)


def test_an_offset_and_missing_rows():
    problem, offset = Problem("wide", 1), np.linspace(0, 9, N)
    X, Y = (np.where(UNEVEN[:, None] > 0, a, np.nan) for a in (problem.all[:N], problem.Y + offset[:, None]))
    best, clean = jl.tune(jl.ridge(X, Y, weights=UNEVEN, offset=offset), jl.loo, per_target=True), problem.tune(jl.loo)
    close(best.score, clean.score, 1e-8)
    fitted = np.asarray(best.fit.fitted)
    assert np.isnan(fitted[UNEVEN == 0]).all()
    close(fitted[UNEVEN > 0], (np.asarray(clean.fit.fitted) + offset[:, None])[UNEVEN > 0], 1e-6)


def test_a_wide_fit_holds_no_coefficients():
    problem = Problem("wide")
    fit = problem.tune(jl.gcv, max_steps=8).fit
    assert max(len(leaf) for leaf in jax.tree.leaves(fit.parameters)) <= N
    close(
        jax.jit(lambda fit, new: fit.predict(new))(fit, problem.new), fit.intercept[None] + problem.new @ fit.coef, 1e-9
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-7), (np.float32, 1e-3)])
def test_a_wide_fit_with_penalties_far_apart(dtype, tolerance):
    problem, log_lams = Problem("wide", weights=None, dtype=dtype), np.full((TARGETS, K), 4.0)
    log_lams[:2, 0] = -18 if dtype == np.float64 else -7
    fit = jl.fit(problem.smoother, log_lams)
    expected = np.transpose([problem.hat(x, problem.w)[N:] @ y for x, y in zip(log_lams, problem.Y.T, strict=True)])
    assert list(fit.predictor.apart) == [0, 1]
    close(fit.predict(problem.new), expected, tolerance)
    close(problem.new @ np.asarray(fit.coef) + np.asarray(fit.intercept), expected, tolerance)
    close(np.sum(fit.predict(problem.new, split=True), axis=0) + fit.intercept[None], expected, tolerance)


def test_the_summary_of_one_target_of_a_wide_fit():
    problem, log_lams = Problem("wide", weights=None), np.full((TARGETS, K), 4.0)
    log_lams[1, 0] = -18
    fit = jl.fit(problem.smoother, log_lams)
    for j in (1, 2):
        assert str(fit.summary(j)) == str(jl.fit(problem.smoother, log_lams[j]).summary(j))


def test_which_search_ran_and_the_table():
    problem = Problem("tall")
    Y = pd.DataFrame(problem.Y, columns=["left\nV1", *(f"voxel {j}" for j in range(1, TARGETS))])
    best = jl.tune(jl.ridge(problem.all[:N], Y, groups=["motion", "words"] * 3), per_target=True)
    first, heading, *rows = repr(best).splitlines()
    assert first.endswith("by one shared search") and heading.split() == ["λ[motion]", "λ[words]", "df"]
    assert rows[0].startswith(r"'left\nV1'") and rows[1].split()[:4] == [
        "voxel",
        "1",
        *(f"{a:.4g}" for a in best.lam[1]),
    ]
    few = jl.tune(jl.ridge(problem.all[:N], problem.Y[:, :2]), per_target=True)
    assert few.search == "separate" and "by separate searches" in repr(few) and "target 1" in repr(few)
    assert jl.tune(problem.smoother).search == "single"


def test_too_few_ratios_do_not_converge_and_the_bar_moves(capsys):
    assert not Problem("tall").tune(jl.gcv, max_steps=2, progress=True).converged.any()
    assert "tuning" in capsys.readouterr().err


@pytest.mark.parametrize("each", [False, True])
@pytest.mark.parametrize(("kind", "groups"), KINDS[:-1])
def test_parts_add_up(kind, groups, each):
    problem = Problem(kind, groups)
    log_lam = np.ones((TARGETS, groups) if groups > 1 else TARGETS) if each else 1.0
    fit = jl.fit(problem.smoother, log_lam)
    parts, coef = np.asarray(fit.predict(problem.new, split=True)), np.asarray(fit.coef)
    close(parts.sum(axis=0) + np.asarray(fit.intercept), fit.predict(problem.new), 1e-12)
    own = np.diagonal(problem.S, axis1=1, axis2=2)[:, None] > 0
    close(parts, (problem.new @ coef).reshape(parts.shape) if kind == "kernels" else (problem.new * own) @ coef, 1e-12)


def test_parts_far_from_zero_under_a_family_and_under_jit():
    problem, groups = Problem("tall"), list("aabbcc")
    X, y = problem.all[:N] + np.eye(6)[0] * 1e9, problem.Y[:, 0]
    fit = jl.fit(jl.ridge(X, y > np.median(y), groups=groups, family="binomial"), 0.0)
    parts = fit.predict(X, split=True)
    assert parts.shape == (3, N)
    error = parts.sum(axis=0) + fit.intercept - fit.predict(X, scale="link")
    assert abs(error).max() < 6 * np.spacing(abs(parts).max())  # a rounding in each product and sum
    close(jax.jit(lambda fit: fit.predict(X, split=True))(fit), parts, 1e-14)


def test_where_parts_make_no_sense():
    problem = Problem("overlap")
    with pytest.raises(ValueError, match="column 1 is under 2 penalties"):
        jl.fit(problem.smoother, 0.0).predict(problem.new, split=True)
    with pytest.raises(TypeError, match="partial"):
        jl.fit(jl.additive(problem.all[:N], problem.Y[:, 0], [jl.linear(0)])).predict(problem.new, split=True)
