"""Jackknife+ and CV+. The conformance suite holds the first to literal refits for every smoother."""

import tracemalloc

import jax
import numpy as np
import oracles
import pytest
from cases import CASES, TALL, X1, N, W, Y
from oracles import close

import jaxloo as jl
from jaxloo._linalg.selection import smallest
from jaxloo._scores import jackknife

NEW = np.random.default_rng(5).normal(size=(7, 6))


def literally(refit, y, level):
    """`refit(w)` predicts in the rows, and then at the new ones."""
    refits = np.array([refit(1.0 * (np.arange(len(y)) != i)) for i in range(len(y))])
    return oracles.jackknife_plus(refits[:, len(y) :], y - np.einsum("ii...->i...", refits[:, : len(y)]), level)


def test_an_offset_and_a_level_that_floats_round_up(compilations):
    X, offset, rows = TALL + 1e6, np.linspace(0, 5, N + len(NEW)), np.vstack([TALL, NEW])
    y = Y[:, 0] - offset[:N]
    want = literally(lambda w: oracles.regression(TALL, y, w, [np.eye(6)], rows), y, 0.56) + offset[N:]
    smoother = jl.ridge(X, Y[:, 0], offset=offset[:N])
    close(jl.jackknife_plus(smoother, 0.0, NEW + 1e6, 0.56, offset=offset[N:]), want, 1e-8)
    assert not compilations
    with pytest.raises(TypeError, match="offset"):
        jl.jackknife_plus(smoother, 0.0, NEW)


def test_too_few_rows():
    smoother = jl.ridge(TALL, Y, weights=np.arange(N) < 9)
    assert np.isfinite(jl.jackknife_plus(smoother, 0.0, NEW, 0.9)).all()
    lower, upper = jl.jackknife_plus(smoother, 0.0, NEW, 0.91)
    assert np.isneginf(lower).all() and np.isposinf(upper).all()


def test_a_row_without_a_refit_has_an_infinite_error():
    smoother = jl.ols(np.column_stack([TALL[:, 1:], np.arange(N) == 3]), Y)
    assert np.isfinite(jl.jackknife_plus(smoother, None, NEW, 0.92)).all()
    assert np.isinf(jl.jackknife_plus(smoother, None, NEW, 0.96)).all()


@pytest.mark.slow
def test_a_local_fit_that_a_few_rows_settle():
    new = np.array([-0.2, 0.7, X1[3] + 1e-3, 3.4])
    rows = np.r_[X1, new]
    want = literally(lambda w: oracles.local(X1, Y, w, 0.06, 1, rows), Y, 0.96)
    close(jl.jackknife_plus(jl.local_polynomial(X1, Y), np.log(0.06), new, 0.96), want, 1e-7)


@pytest.mark.parametrize("folds", [None, pytest.param(np.arange(N) // 2 % 5, marks=pytest.mark.slow)])
def test_a_factor_that_is_eliminated(folds, monkeypatch):
    data, new = {"x": X1, "g": np.arange(N) % 7}, {"x": [0.1, 2, 5], "g": [1, 99, 6]}
    terms, offset = [jl.spline("x", k=5), jl.factor("g", random=True)], np.cos(X1)

    def ends():
        model = jl.additive(data, Y[:, 0], terms, weights=W, offset=offset)
        return type(model), jl.jackknife_plus(model, [0.0, 1.0], new, 0.8, folds, offset=1.0)

    with_columns, want = ends()
    monkeypatch.setattr("jaxloo._models.additive.model.MANY_LEVELS", 2)
    monkeypatch.setattr(jackknife, "CHUNK_NUMBERS", 1)
    eliminated, got = ends()
    assert eliminated is not with_columns
    close(got, want)


def test_refusals():
    exact = jl.ridge(TALL, Y)
    for smoother, message in [
        (jl.ridge(TALL, Y[:, 0] > 0, family="binomial"), "Gaussian"),
        (jl.hutchinson(exact, key=jax.random.key(0)), "exact smoother"),
    ]:
        with pytest.raises(TypeError, match=message):
            jl.jackknife_plus(smoother, 0.0, NEW)
    with pytest.raises(ValueError, match="level"):
        jl.jackknife_plus(exact, 0.0, NEW, 90)
    with pytest.raises(TypeError, match="needs new"):
        jl.jackknife_plus(exact, 0.0)


def test_memory_does_not_grow_with_the_new_rows():
    random = np.random.default_rng(0)
    X, new = random.normal(size=(10_000, 3)), random.normal(size=(1500, 3))
    smoother = jl.ridge(X, X[:, 0] + random.normal(size=len(X)))
    tracemalloc.start()
    ends = np.asarray(jl.jackknife_plus(smoother, 0.0, new))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * len(X) * len(new) / 3
    close(ends[:, -3:], jl.jackknife_plus(smoother, 0.0, new[-3:]))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_selection(dtype):
    values = np.array([[3, -0.0, np.inf, -2, 0, 1e-30, -np.inf, 3, -1e30]], dtype)
    got = jax.jit(jax.vmap(smallest, (None, 0), 1))(values, np.arange(1, 10, dtype=np.int32))
    assert np.array_equal(got, np.sort(values))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["additive", "kernels", "whittaker", "local"])
def test_folds(name):
    case, folds = CASES[name], np.arange(N) // 2 % 5
    got = jl.jackknife_plus(case.smoother(), case.log_lam, case.rows(**case.inputs), 0.8, folds)
    close(got, case.jackknife_plus(folds, 0.8), 1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["penalized", "kernel"])
def test_transformations_in_blocks(name, monkeypatch):
    case, log_lams = CASES[name], CASES[name].log_lam + np.arange(2.0)
    new = case.rows(**case.inputs)

    def ends(log_lam, w=W, inputs=case.inputs):
        return jl.jackknife_plus(case.smoother(Y, w * np.sign(W), **inputs), log_lam, new * 0.98, 0.8).upper

    def moved(step):
        inputs = {key: a + step * np.cos(7 * a) for key, a in case.inputs.items()}
        return ends(case.log_lam + step, W + step * X1, inputs).sum()

    each, slope = np.array([ends(log_lam) for log_lam in log_lams]), (moved(1e-7) - moved(-1e-7)) / 2e-7
    monkeypatch.setattr(jackknife, "_LEAST_BLOCK_ROWS", 5)
    monkeypatch.setattr(jackknife, "BLOCK_NUMBERS", 1)
    close(jax.jit(jax.vmap(ends))(log_lams), each)
    close(ends(log_lams), np.einsum("tit->it", each))
    close(jax.jit(jax.grad(moved))(0.0), slope, 1e-5)
