"""The routes that only large data takes: blocks of rows, coarse scans and chunks of a caller's batch.

The thresholds are lowered, so that small data takes them.
"""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from oracles import by_qr, close

import jaxloo as jl
from jaxloo._core.rows import map_rows
from jaxloo._models.dense import wide
from jaxloo._models.dense.projected import Projected

random = np.random.default_rng(0)
TALL, WIDE = (1201, 13), (19, 301)
N, P = TALL
LOWERED = {
    "_core.small": {"NUMPY_NUMBERS": 2**12},
    "_core.rows": {"BLOCK_NUMBERS": 2**11, "_LEAST_NUMPY_ROWS": 500},
    "_core.chunks": {"_CACHED_NUMBERS": 2**12},
    "_linalg.products": {"_PANEL_WIDTH": 12},
    "_linalg.svd": {"_LEAST_SPLIT": 8},
    "_models.dense.basis": {"_EXPENSIVE_PASS": 2**15},
    "_models.dense.wide": {"LEAST_ROTATED": 16, "LARGE": 32},
}


@pytest.fixture(autouse=True, scope="module")
def lowered_thresholds():
    """Compiled code has the thresholds built in, so none is carried into this module or out of it."""
    jax.clear_caches()
    with pytest.MonkeyPatch.context() as patch:
        for module, thresholds in LOWERED.items():
            for name, value in thresholds.items():
                patch.setattr(f"jaxloo.{module}.{name}", value)
        yield
    jax.clear_caches()


@pytest.fixture
def expensive_steps(monkeypatch):
    """Make a search believe that it can afford only a coarse scan."""
    costs = Projected.costs.fget
    monkeypatch.setattr(Projected, "costs", property(lambda smoother: costs(smoother)._replace(step=1e10)))


def test_the_lowered_thresholds_are_heeded():
    assert len(map_rows(lambda block: block[:1], np.zeros(TALL))) == 2
    assert "scan" in str(jax.make_jaxpr(lambda X: map_rows(jnp.square, X))(np.zeros(TALL)))


@pytest.mark.parametrize("kind", ["plain", "collinear", "nearly singular", "repeated", "float32"])
def test_tall_data(kind):
    X, w = random.normal(size=TALL), random.uniform(0, 2, N) * (np.arange(N) % 7 > 0)
    gaps = {"plain": 1, "collinear": 1e-5, "nearly singular": np.geomspace(1e-1, 1e-12, 4), "float32": 1e-3}
    X[:, :4] = X[:, 4:8] + gaps.get(kind, 0) * X[:, :4]
    y = X[:, :10].sum(axis=1) + random.normal(size=len(X))
    X[:, -1] = 1.7e9 + X[:, -1] if kind != "float32" else X[:, -1]
    X, y, w = (a.astype(np.float32 if kind == "float32" else float) for a in (X, y, w))
    smoother, tolerance = jl.ridge(X, y, weights=w), 1e-4 if kind == "float32" else 1e-8
    score, coef = by_qr(*(a.astype(float) for a in (X, y)), 0.1, w.astype(float))
    close(jl.loo(smoother, np.log(0.1)), score, tolerance / 10)
    close(jl.fit(smoother, np.log(0.1)).coef, coef, tolerance)
    assert round(float(jl.df(smoother, -np.inf))) == (P - 3 if kind == "repeated" else P + 1)


def test_tall_data_with_a_null_space_and_a_pinned_row():
    X, y = random.normal(size=TALL), random.normal(size=N)
    X[:, 0], root = np.arange(len(X)) == len(X) - 1, np.diff(np.eye(P), axis=0)
    smoother = jl.penalized(X, y, root.T @ root)
    close(jl.loo(smoother, 2.0), by_qr(X, y, np.exp(2), root=root)[0], 1e-10)
    assert jl.loo(smoother, -np.inf) == np.inf
    slope = (jl.loo(smoother, 8.001) - jl.loo(smoother, 7.999)) / 0.002
    close(jax.grad(jl.loo, 1)(smoother, 8.0), slope, 1e-5)


@pytest.mark.parametrize("kind", ["weights", "wide spectrum", "exact fit", "float32"])
def test_a_path_for_many_targets(kind):
    X, w = random.normal(size=TALL), None
    Y = X @ random.normal(size=(P, 9)) + random.normal(size=(N, 9)) * (1e-5 if kind == "exact fit" else 3)
    Y *= np.logspace(-8, 8, 9)
    X *= np.logspace(3, -3, P) if kind == "wide spectrum" else 1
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
    X, Y = random.normal(size=TALL), random.normal(size=(N, 9))
    X[:, 0] = np.arange(len(X)) == 5
    smoother, grid = jl.ridge(X, Y), np.array([-np.inf, 0, np.inf])
    scores = jl.path(smoother, grid, jl.loo).scores
    assert np.all(scores[0] == np.inf)
    close(scores[1:], [by_qr(X, Y, 1)[0], Y.var(axis=0) * (N / (N - 1)) ** 2], 1e-12)
    close(jax.jit(lambda: jl.path(smoother, grid, jl.loo).scores)()[1:], scores[1:], 1e-6)
    with pytest.raises(TypeError, match="stream_loo"):
        jl.path(jl.stream(X, Y), grid, jl.loo)


def test_a_path_for_many_targets_of_wide_data():
    X, Y = random.normal(size=(19, 60)), random.normal(size=(19, 301))
    centred, grid = X - X.mean(axis=0), np.linspace(0, 12, 30)
    reduced = centred @ np.linalg.qr(centred.T)[0]
    close(
        jl.path(jl.ridge(X, Y), grid, jl.loo).scores[::9], [by_qr(reduced, Y, np.exp(x))[0] for x in grid[::9]], 1e-10
    )


def test_newtons_model_of_several_penalties_on_blocks_of_rows():
    X, w = random.normal(size=TALL), random.uniform(0, 2, N)
    y, groups, x = X[:, :6].sum(axis=1) / 10 + random.normal(size=len(X)), np.arange(P) // 5, np.array([4.0, 6, 8])
    smoother = jl.ridge(X, y, groups=groups, weights=w)

    def refit(x):
        return by_qr(X, y, 1, w, np.diag(np.exp(x / 2)[groups]))[0]

    step, hessian = 1e-2 * np.array([1, -2, 1.5]), jax.jit(jax.hessian(lambda x, s: jl.loo(s, x)))
    bend = refit(x + step) - 2 * refit(x) + refit(x - step)
    close(step @ hessian(x, smoother.taylor_model(x)) @ step, bend, 1e-3)


@pytest.mark.parametrize("largest", [1, 1e4])
def test_wide_data(largest):
    X, y = 5 + random.normal(size=WIDE), random.normal(size=WIDE[0])
    X[:, :5] *= largest
    centred = X - X.mean(axis=0)
    row_space = np.linalg.qr(centred.T)[0]
    score, coef = by_qr(centred @ row_space, y, np.exp(6))
    close(jl.loo(jl.ridge(X, y), 6.0), score, 1e-10)
    close(jl.fit(jl.ridge(X, y), 6.0).coef, row_space @ coef, 1e-10)


def test_a_large_kernel():
    X, y, w = random.normal(size=(67, 3)), random.normal(size=67), random.uniform(0.5, 2, 67)
    K = np.exp(-np.sum((X[:, None] - X) ** 2, axis=-1) / 2)
    inverse = np.linalg.inv(K + np.diag(1 / w))
    close(jl.loo_residuals(jl.kernel_ridge(jl.rbf(X), y, weights=w), 0.0), inverse @ y / np.diag(inverse), 1e-10)


@pytest.mark.usefixtures("expensive_steps")
@pytest.mark.parametrize("decades", [0, pytest.param(3, marks=pytest.mark.slow)])
def test_a_coarse_scan_finds_each_targets_lowest_minimum(decades):
    X = random.normal(size=TALL) * np.logspace(0, -decades, P)
    signal = X @ random.normal(size=(P, 901))  # more targets than one chunk holds
    Y = signal / signal.std() * np.resize([0, 0.1, 1, 100], 901) + random.normal(size=signal.shape)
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


@pytest.mark.usefixtures("expensive_steps")
def test_a_coarse_scan_passes_over_a_collapse():
    X = random.normal(size=(60, 200)) * 0.9 ** np.arange(200)
    Y = X[:, :5] @ random.normal(size=(5, 300)) + random.normal(size=(60, 300))
    X, Y = X - X.mean(axis=0), Y - Y.mean(axis=0)
    best = jl.tune(jl.ridge(X, Y, intercept=False))
    assert best.at_bound == 0 and 3 < best.df < 30


def test_a_batch_runs_in_chunks():
    Xs, ys, grid = random.normal(size=(31, 20, 5)), random.normal(size=(31, 20)), np.linspace(-2, 6, 50)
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
    X, y = random.normal(size=TALL), random.normal(size=N)
    smoother = jl.ridge(X, y)
    r = np.asarray(jl.loo_residuals(smoother, 1.0))
    close(jl.loo(smoother, 1.0, loss=lambda r: (r / r.max()) ** 2), np.mean((r / r.max()) ** 2), 1e-12)


def test_wide_data_is_refined_only_for_a_low_lam(monkeypatch):
    X = (random.normal(size=(34, 34)) * np.logspace(0, -7, 34)) @ random.normal(size=(34, 60))
    y, top = X[:, 0] + 0.01 * random.normal(size=34), np.linalg.norm(X, 2) ** 2
    smoother, (high, low) = jl.ridge(X, y), top * np.array([1e-8, 1e-13])
    with monkeypatch.context() as patch:
        patch.delattr(wide, "by_rotated_rows")
        score, coef = by_qr(X, y, high)
        close(jl.path(smoother, np.log([high, 10 * high]), jl.loo).scores[0], score, 1e-8)
        close(jl.fit(smoother, np.log(high)).coef, coef, 1e-7)
    want = by_qr(X, y, low)[0]
    close(jl.loo(smoother, np.log(low)), want, 1e-9)
    close(jax.jit(jl.loo)(jl.ridge(X, y), np.log(low)), want, 1e-9)
    close(jl.loo(pickle.loads(pickle.dumps(jl.ridge(X, y))), np.log(low)), want, 1e-9)
