"""The state-space engine: its geometries, its step count and its arithmetic, against hundreds of digits."""

import re

import exact_series
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import close

import jaxloo as jl
from jaxloo._core import platforms
from jaxloo._models.series import filters, information, ordering, refits

N = 120
random = np.random.default_rng(0)
x = random.integers(0, 70, N) / 70
y = np.sin(7 * x) + 0.3 * random.normal(size=N)
w = np.where(np.abs(x - 0.5) < 0.05, 0, random.uniform(0.5, 2, N))
by_x = np.argsort(x)


@pytest.fixture(autouse=True)
def low_thresholds(monkeypatch):
    """Short series then reach chunks, and small folds skip. Eager calls still take one scan."""
    monkeypatch.setattr(filters, "_ONE_CHUNK", 32)
    monkeypatch.setattr(refits, "_SKIP_COST", 16)
    monkeypatch.setattr(refits, "_BLOCK", 4)


@jax.jit
def answers(smoother, log_lam):
    return {name: getattr(jl, name)(smoother, log_lam) for name in ("loo", "gcv", "df", "reml")}


def across_the_range(smoother, points=6):
    return np.linspace(*map(float, jl.log_lam_range(smoother)), points).astype(smoother.dtype)


def both_geometries(smoother):
    """In chunks, and in one scan."""
    return smoother, smoother.padded(len(smoother.response.y) + 8)


def check_scores(forms, exact, rtol=1e-9):
    constants = []
    for log_lam in across_the_range(forms[0]):
        want = exact(log_lam)
        for got in (answers(form, log_lam) for form in forms):
            for name in ("loo", "gcv", "df"):
                close(got[name], getattr(want, name), rtol)
            constants.append((got["reml"] - want.reml, abs(want.reml)))
    differences, sizes = np.array(constants).T
    assert np.all(np.abs(differences - differences[sizes.argmin()]) <= rtol * (sizes + N))


@pytest.fixture
def accelerator(monkeypatch):
    monkeypatch.setattr(platforms, "CPU", "tpu")
    jax.clear_caches()
    yield
    jax.clear_caches()


def test_spline_across_the_range():
    check_scores(both_geometries(jl.smoothing_spline(x, y, weights=w)), lambda t: exact_series.spline(x, y, w, t))


@pytest.mark.parametrize("far", [{0: 1e20}, {0: -1e9}, {N - 1: 1e9}, {0: 1e20, 5: 1e20, 9: -1e20, 11: 3e20}], ids=str)
def test_far_x(far):
    moved, weights = x.copy(), w.copy()
    moved[list(far)], weights[list(far)] = list(far.values()), 1
    smoother = jl.smoothing_spline(moved, y, weights=weights)
    check_scores(both_geometries(smoother), lambda t: exact_series.spline(moved, y, weights, t))
    new = np.array([-1e15, -1e5, -0.1, 0.301, 1.1, 1e5, 1e15])
    padded = (np.r_[a, b] for a, b in [(moved, new), (y, 0 * new), (weights, 0 * new)])
    want = exact_series.spline(*padded, -4.0).fitted[N:]
    np.testing.assert_allclose(jl.fit(smoother, -4.0).predict(new), want, rtol=1e-8)


def test_a_far_x_does_not_mislead_the_search():
    near, far = (jl.tune(jl.smoothing_spline(np.r_[first, x[1:]], y)) for first in (x[0], 1e20))
    assert far.converged and abs(far.df - near.df - 1) < 0.3


@pytest.mark.parametrize(("dtype", "far"), [("f4", 1e9), ("f8", -1e300)])
def test_an_x_too_far_for_the_type_is_named(dtype, far):
    moved = np.where(np.arange(N) == 17, far, x).astype(dtype)
    with pytest.raises(ValueError, match="x at row 17 is too far"):
        jl.smoothing_spline(moved, y.astype(dtype), weights=w.astype(dtype) + 1)


def test_only_counting_makes_a_row_undefined():
    """With two distinct x, the row that is alone at its own cannot be left out."""
    smoother = jl.smoothing_spline(np.r_[np.full(N - 1, 0.3), 0.7], y, weights=w + 1)
    assert answers(smoother, 0.0)["loo"] == np.inf
    close(answers(smoother, 0.0)["df"], 2.0)


@pytest.mark.parametrize("order", [3, 6, 10])
def test_whittaker_across_the_range(order):
    smoother = jl.whittaker(y[by_x], order=order, weights=w[by_x])
    check_scores(both_geometries(smoother), lambda t: exact_series.whittaker(y[by_x], w[by_x], t, order))


def test_code_stays_small_at_high_orders():
    low, high = (len(jax.jit(jl.loo).lower(jl.whittaker(y, order=m), 0.0).as_text().splitlines()) for m in (8, 16))
    assert high < 1.25 * low


def test_orders_that_the_type_cannot_hold():
    with pytest.raises(ValueError, match="order is 7, which float32"):
        jl.whittaker(y.astype("f4"), order=7)
    with pytest.raises(ValueError, match="order is 17, which float64"):
        jl.whittaker(y, order=17)


@pytest.mark.parametrize("kind", ["spline", pytest.param("whittaker", marks=pytest.mark.slow)])
def test_float32_is_close_or_nan(kind, monkeypatch):
    monkeypatch.undo()
    n = 700  # enough for rounding to build up
    x32 = np.sort(random.integers(0, 400, n) / 400).astype("f4")
    w32 = np.where(np.abs(x32 - 0.5) < 0.05, 0, random.uniform(0.5, 2, n)).astype("f4")
    for noise in (0, 1e-4, 0.1):
        y32 = (np.exp(3 * x32) + noise * random.normal(size=n)).astype("f4")
        spline = kind == "spline"
        smoother = jl.smoothing_spline(x32, y32, weights=w32) if spline else jl.whittaker(y32, order=4, weights=w32)
        grid = across_the_range(smoother, 10)
        for t in [grid[0] - 12, *grid]:
            want = exact_series.spline(x32, y32, w32, t) if spline else exact_series.whittaker(y32, w32, t, 4)
            got = answers(smoother.padded(768), t)  # as an eager call sees it
            errors = np.array([got[name] / getattr(want, name) - 1 for name in ("loo", "gcv", "df")])
            assert not np.any(np.abs(errors) > 1e-3)
            assert noise < 0.1 or t < grid[0] or np.all(np.isfinite(errors))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_subnormal_pivot_is_empty(dtype, monkeypatch):
    """NumPy keeps subnormal numbers, as CUDA does."""
    monkeypatch.setattr(information, "jnp", np)
    monkeypatch.setattr(information, "_reciprocal", np.reciprocal)
    faint = np.sqrt(np.finfo(dtype).tiny * np.logspace(-7, 3, 30)).astype(dtype)
    zero, one = 0 * faint, 0 * faint + 1
    known = information.Unrolled([information.Row(zero, [zero, zero]), information.Row(zero, [zero])])
    with np.errstate(over="raise", invalid="raise"):
        for entries in ([faint, one, 3 * one], [one, zero, 2 * one]):
            known = known.absorb(one, entries)[0]
    close(known.mean(), [2 * one, 3 * one], 1e-5)


def refit_score(x, y, w, log_lam, folds):
    errors = np.zeros(len(y))
    for fold in np.unique(folds[w > 0]):
        errors[folds == fold] = (y - exact_series.spline(x, y, w * (folds != fold), log_lam).fitted)[folds == fold]
    return np.average(errors**2, weights=w)


def test_scattered_folds():
    """Folds of three or four rows skip between their rows, while the large fold is filtered again."""
    folds = np.zeros(N, int)
    folds[random.permutation(by_x[2:-1])[:35]] = 1 + np.arange(35) % 10
    folds[by_x[[0, 1, -1]]] = 11
    want = refit_score(x, y, w, -5.0, folds)
    close(jl.fold_cv(jl.smoothing_spline(x, y, weights=w), -5.0, folds), want)


@pytest.mark.slow
def test_scattered_folds_under_a_trace():
    folds = random.permutation(N) // 5

    def score(x, log_lam):
        return jl.fold_cv(jl.smoothing_spline(x, y, weights=w), log_lam, folds)

    value_and_slope = jax.jit(jax.value_and_grad(score, 1))
    (value, slope), above, below = (value_and_slope(x, -5.0 + h) for h in (0, 1e-4, -1e-4))
    close(value, refit_score(x, y, w, -5.0, folds))
    close(slope, (above[0] - below[0]) / 2e-4, 1e-6)


def loop_steps(text):
    """The steps of a StableHLO program's loops, counting nested loops and called functions each time they run."""
    bodies = dict(re.findall(r"func\.func \w+ @(\w+)(.*?)(?=\n  func\.func|\Z)", text, re.DOTALL))

    def count(lines):
        total, loops = 0, []
        for i, line in enumerate(lines):
            indent = len(line) - len(line.lstrip())
            if loops and line.strip() == "}" and indent == loops[-1][0]:
                loops.pop()
            times = loops[-1][1] if loops else 1
            if "stablehlo.while" in line:
                length = int(re.search(r"dense<(\d+)>", "".join(lines[i + 1 : i + 4]))[1])
                loops.append((indent, times * length))
                total += times * length
            elif call := re.search(r"call @(\w+)", line):
                total += times * count(bodies[call[1]].splitlines())
        return total

    return count(bodies["main"].splitlines())


def lowered(score, n, platform):
    rows = jax.ShapeDtypeStruct((n,), np.float32)
    job = jax.jit(lambda x, y: score(jl.smoothing_spline(x, y), 0.0))
    return job.trace(rows, rows).lower(lowering_platforms=(platform,))


def test_steps_on_a_gpu():
    assert 3 * 64 < loop_steps(lowered(jl.gcv, 10**7, "cuda").as_text()) <= 300


@pytest.mark.slow
def test_the_work_of_scattered_folds_is_about_linear():
    def steps(n):
        folds = np.random.default_rng(0).permutation(n) // 2
        return loop_steps(lowered(lambda s, t: jl.fold_cv(s, t, folds), n, "cpu").as_text())

    # Each step's arrays are of bounded size, so the steps measure the work.
    assert steps(200_000) < 12 * steps(20_000)


def test_an_accelerator_sorts_and_chunks_to_the_same_result(accelerator, monkeypatch):
    monkeypatch.delattr(ordering, "read_covariate")  # the route through the host
    monkeypatch.setattr(filters, "_ACCELERATOR_CHUNK", 8)
    x = np.r_[1e9, random.integers(0, 120, 199) / 120]
    y, w = np.sin(7 * x) + 0.3 * random.normal(size=200), random.uniform(0, 2, 200).round()
    smoother = jl.smoothing_spline(jnp.asarray(x), y, weights=w)
    for log_lam in (-25.0, -4.0):
        want = exact_series.spline(x, y, w, log_lam)
        close(jl.loo_residuals(smoother, log_lam)[1:], want.loo_residuals[1:])
    with pytest.raises(ValueError, match="row 1"):
        jl.smoothing_spline(jnp.array([0, jnp.nan, 1]), y[:3])
