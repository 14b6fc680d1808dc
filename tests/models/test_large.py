"""The routes that only large data takes: BLAS, blocks of rows, coarse scans and chunks of a caller's batch."""

import pickle

import jax
import numpy as np
import pytest
import scipy.optimize
import scipy.special
from oracles import by_qr, close

import jaxloo as jl
from jaxloo._models.dense import wide

random = np.random.default_rng(0)


@pytest.mark.parametrize("kind", ["plain", "collinear", "nearly singular", "repeated", "float32"])
def test_tall_data(kind):
    X, w = random.normal(size=(25_001, 130)), random.uniform(0, 2, 25_001) * (np.arange(25_001) % 7 > 0)
    gaps = {"plain": 1, "collinear": 1e-5, "nearly singular": np.geomspace(1e-1, 1e-12, 20), "float32": 1e-3}
    X[:, :20] = X[:, 20:40] + gaps.get(kind, 0) * X[:, :20]
    y = X[:, :50].sum(axis=1) + random.normal(size=len(X))
    X[:, -1] = 1.7e9 + X[:, -1] if kind != "float32" else X[:, -1]
    X, y, w = (a.astype(np.float32 if kind == "float32" else float) for a in (X, y, w))
    smoother, tolerance = jl.ridge(X, y, weights=w), 1e-4 if kind == "float32" else 1e-8
    score, coef = by_qr(*(a.astype(float) for a in (X, y)), 0.1, w.astype(float))
    close(jl.loo(smoother, np.log(0.1)), score, tolerance / 10)
    close(jl.fit(smoother, np.log(0.1)).coef, coef, tolerance)
    assert round(float(jl.df(smoother, -np.inf))) == (111 if kind == "repeated" else 131)


def test_tall_data_with_a_null_space_and_a_pinned_row():
    X, y = random.normal(size=(25_001, 130)), random.normal(size=25_001)
    X[:, 0], root = np.arange(len(X)) == len(X) - 1, np.diff(np.eye(130), axis=0)
    smoother = jl.penalized(X, y, root.T @ root)
    close(jl.loo(smoother, 2.0), by_qr(X, y, np.exp(2), root=root)[0], 1e-10)
    assert jl.loo(smoother, -np.inf) == np.inf
    slope = (jl.loo(smoother, 8.001) - jl.loo(smoother, 7.999)) / 0.002
    close(jax.grad(jl.loo, 1)(smoother, 8.0), slope, 1e-5)


@pytest.mark.parametrize(
    "kind", ["weights", *(pytest.param(k, marks=pytest.mark.slow) for k in ("wide spectrum", "exact fit", "float32"))]
)
def test_a_path_for_many_targets(kind):
    X, w = random.normal(size=(8201, 130)), None
    Y = X @ random.normal(size=(130, 9)) + random.normal(size=(8201, 9)) * (1e-5 if kind == "exact fit" else 3)
    Y *= np.logspace(-8, 8, 9)
    X *= np.logspace(3, -3, 130) if kind == "wide spectrum" else 1
    if kind == "weights":
        w = random.uniform(0, 2, len(X)) * (np.arange(len(X)) % 7 > 0)
    grid = random.permutation([-np.inf, 3, 3, *np.linspace(-20, 25, 67)])
    dtype, tolerance = (np.float32, 1e-5) if kind == "float32" else (float, 1e-9 if kind == "exact fit" else 1e-11)
    X, Y, grid = (a.astype(dtype).astype(float) for a in (X, Y, grid))
    smoother = jl.ridge(X.astype(dtype), (Y if w is None else np.where(w[:, None], Y, np.nan)).astype(dtype), weights=w)
    scores = jl.path(smoother, grid, jl.loo).scores
    assert scores.dtype == dtype
    for i in np.argsort(grid)[::14]:
        np.testing.assert_allclose(scores[i], by_qr(X, Y, np.exp(grid[i]), w)[0], tolerance)
    np.testing.assert_allclose(scores, [jl.loo(smoother, log_lam) for log_lam in grid], tolerance)


@pytest.mark.usefixtures("x64_off")
def test_a_path_for_many_targets_at_its_limits_and_under_jit():
    X, Y = random.normal(size=(8201, 130)), random.normal(size=(8201, 9))
    X[:, 0] = np.arange(len(X)) == 5
    smoother, grid = jl.ridge(X, Y), np.array([-np.inf, 0, np.inf])
    scores = jl.path(smoother, grid, jl.loo).scores
    assert np.all(scores[0] == np.inf)
    close(scores[1:], [by_qr(X, Y, 1)[0], Y.var(axis=0) * (8201 / 8200) ** 2], 1e-12)
    close(jax.jit(lambda: jl.path(smoother, grid, jl.loo).scores)()[1:], scores[1:], 1e-6)
    with pytest.raises(TypeError, match="stream_loo"):
        jl.path(jl.stream(X, Y), grid, jl.loo)


@pytest.mark.slow
def test_a_path_for_many_targets_of_wide_data():
    X, Y = random.normal(size=(131, 400)), random.normal(size=(131, 8100))
    centred, grid = X - X.mean(axis=0), np.linspace(0, 12, 30)
    reduced = centred @ np.linalg.qr(centred.T)[0]
    close(
        jl.path(jl.ridge(X, Y), grid, jl.loo).scores[::9], [by_qr(reduced, Y, np.exp(x))[0] for x in grid[::9]], 1e-10
    )


@pytest.mark.slow
def test_newtons_model_of_several_penalties_on_blocks_of_rows():
    X, w = random.normal(size=(25_001, 130)), random.uniform(0, 2, 25_001)
    y, groups, x = X[:, :60].sum(axis=1) / 30 + random.normal(size=len(X)), np.arange(130) // 50, np.array([7.0, 9, 11])
    smoother = jl.ridge(X, y, groups=groups, weights=w)

    def refit(x):
        return by_qr(X, y, 1, w, np.diag(np.exp(x / 2)[groups]))[0]

    step, hessian = 1e-2 * np.array([1, -2, 1.5]), jax.jit(jax.hessian(lambda x, s: jl.loo(s, x)))
    bend = refit(x + step) - 2 * refit(x) + refit(x - step)
    close(step @ hessian(x, smoother.taylor_model(x)) @ step, bend, 1e-3)


@pytest.mark.parametrize("largest", [1, 1e4])
def test_wide_data(largest):
    X, y = 5 + random.normal(size=(131, 8200)), random.normal(size=131)
    X[:, :30] *= largest
    centred = X - X.mean(axis=0)
    row_space = np.linalg.qr(centred.T)[0]
    score, coef = by_qr(centred @ row_space, y, np.exp(6))
    close(jl.loo(jl.ridge(X, y), 6.0), score, 1e-10)
    close(jl.fit(jl.ridge(X, y), 6.0).coef, row_space @ coef, 1e-10)


def test_a_large_kernel():
    X, y, w = random.normal(size=(1031, 3)), random.normal(size=1031), random.uniform(0.5, 2, 1031)
    K = np.exp(-np.sum((X[:, None] - X) ** 2, axis=-1) / 2)
    inverse = np.linalg.inv(K + np.diag(1 / w))
    close(jl.loo_residuals(jl.kernel_ridge(jl.rbf(X), y, weights=w), 0.0), inverse @ y / np.diag(inverse), 1e-10)


@pytest.mark.slow
@pytest.mark.parametrize("decades", [0, 3])
def test_a_coarse_scan_finds_each_targets_lowest_minimum(decades):
    X = random.normal(size=(1001, 130)) * np.logspace(0, -decades, 130)
    signal = X @ random.normal(size=(130, 3300))
    Y = signal / signal.std() * np.resize([0, 0.1, 1, 100], 3300) + random.normal(size=signal.shape)
    best = jl.tune(jl.ridge(X, Y), jl.loo, per_target=True)
    assert best.converged.all()
    u, s, _ = np.linalg.svd(X - X.mean(axis=0), full_matrices=False)

    def loo(log_lam, y):
        kept = 1 / (1 + np.exp(log_lam) / s**2)
        return np.mean(((y - u @ (kept * (y.T @ u)).T).T / (1 - 1 / len(X) - u**2 @ kept)) ** 2, axis=-1)

    grid, some = np.linspace(-25, 30, 221), (Y - Y.mean(axis=0))[:, :60]
    for j, start in enumerate(grid[np.argmin([loo(x, some) for x in grid], axis=0)]):
        lowest = scipy.optimize.minimize_scalar(loo, bounds=(start - 0.25, start + 0.25), args=(some[:, j],))
        assert best.score[j] <= lowest.fun * (1 + (1e-6 if best.at_bound[j] else 1e-9))
        close(best.score[j], loo(best.log_lam[j], some[:, j]), 1e-10)


@pytest.mark.slow
def test_a_coarse_scan_passes_over_a_collapse():
    X = random.normal(size=(60, 200)) * 0.9 ** np.arange(200)
    Y = X[:, :5] @ random.normal(size=(5, 80_000)) + random.normal(size=(60, 80_000))
    X, Y = X - X.mean(axis=0), Y - Y.mean(axis=0)
    best = jl.tune(jl.ridge(X, Y, intercept=False))
    assert best.at_bound == 0 and 3 < best.df < 30


def test_a_batch_runs_in_chunks():
    Xs, ys, grid = random.normal(size=(301, 200, 5)), random.normal(size=(301, 200)), np.linspace(-2, 6, 50)
    Xs[-2, :, 0] = Xs[-2, :, 1]

    def scores(X, y, shift):
        return jl.path(jl.ridge(X, y), grid + shift, jl.loo).scores

    batched = jax.vmap(scores, (0, 0, None))
    close(batched(Xs, ys, 0.0)[:, 7], [by_qr(X, y, np.exp(grid[7]))[0] for X, y in zip(Xs, ys, strict=True)], 1e-10)
    slope = (batched(Xs, ys, 1e-4) - batched(Xs, ys, -1e-4)).sum() / 2e-4
    close(jax.grad(lambda shift: batched(Xs, ys, shift).sum())(0.0), slope, 1e-6)


@pytest.mark.slow
def test_a_criterion_may_average_over_a_batch():
    Xs, ys = random.normal(size=(3, 30, 2)), random.normal(size=(3, 30))

    def scores(X, y, criterion=jl.gcv):
        return jl.path(jl.ridge(X, y), [0.0, 1.0], criterion).scores

    def pooled(smoother, log_lam):
        return jax.lax.pmean(jl.gcv(smoother, log_lam), "batch")

    together = jax.vmap(lambda X, y: scores(X, y, pooled), axis_name="batch")(Xs, ys)
    close(together[0], jax.vmap(scores)(Xs, ys).mean(axis=0))


def test_a_loss_sees_all_the_rows_at_once():
    X, y = random.normal(size=(25_001, 130)), random.normal(size=25_001)
    smoother = jl.ridge(X, y)
    r = np.asarray(jl.loo_residuals(smoother, 1.0))
    close(jl.loo(smoother, 1.0, loss=lambda r: (r / r.max()) ** 2), np.mean((r / r.max()) ** 2), 1e-12)


def test_wide_data_is_refined_only_for_a_low_lam(monkeypatch):
    X = (random.normal(size=(260, 260)) * np.logspace(0, -7, 260)) @ random.normal(size=(260, 400))
    y, top = X[:, 0] + 0.01 * random.normal(size=260), np.linalg.norm(X, 2) ** 2
    smoother, (high, low) = jl.ridge(X, y), top * np.array([1e-8, 1e-13])
    with monkeypatch.context() as patch:
        patch.delattr(wide, "by_turned_rows")
        score, coef = by_qr(X, y, high)
        close(jl.path(smoother, np.log([high, 10 * high]), jl.loo).scores[0], score, 1e-8)
        close(jl.fit(smoother, np.log(high)).coef, coef, 1e-7)
    want = by_qr(X, y, low)[0]
    close(jl.loo(smoother, np.log(low)), want, 1e-9)
    close(jax.jit(jl.loo)(jl.ridge(X, y), np.log(low)), want, 1e-9)
    close(jl.loo(pickle.loads(pickle.dumps(jl.ridge(X, y))), np.log(low)), want, 1e-9)
