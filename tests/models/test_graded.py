"""Spectra of many decades, at sizes where they are resolved by products and not by plane rotations."""

import jax
import numpy as np
import pytest
from oracles import by_qr, close

import jaxloo as jl
from jaxloo._core import small
from jaxloo._linalg.svd import finished, svd_by_eigh
from jaxloo._models.dense import orthonormal

random = np.random.default_rng(0)
TALL, WIDE = (400, 130), (131, 300)


def graded(kind, shape):
    X, rank = random.normal(size=shape), min(shape)
    if "decaying" in kind:
        X = (random.normal(size=(len(X), rank)) * np.logspace(0, -5, rank)) @ random.normal(size=(rank, shape[1]))
    if "scaled" in kind:
        # Columns that may be repeated stay small: one ulp decides how large twins share a coefficient.
        X *= np.r_[[0.01] * 3, 10 ** random.uniform(-4, 4, shape[1] - 3)]
    if "one large" in kind:
        X[:, 7] *= 1e7
    if "repeated" in kind:
        X[:, -3:] = X[:, :3]
        X[-3:] = X[:3]
    return X, random.normal(size=len(X)), random.uniform(0.5, 2, len(X)) * (np.arange(len(X)) != 9)


@pytest.fixture
def no_slow_routes(monkeypatch):
    monkeypatch.delattr(orthonormal, "_wide_qr")


@pytest.mark.usefixtures("no_slow_routes")
@pytest.mark.parametrize("shape", [TALL, WIDE], ids=["tall", "wide"])
@pytest.mark.parametrize("kind", ["decaying", "scaled", "one large", "repeated", "repeated, scaled"])
def test_ridge(kind, shape):
    X, y, w = graded(kind, shape)
    smoother, lam = jl.ridge(X, y, weights=w), np.linalg.svd(X, compute_uv=False)[120] ** 2
    score, coef = by_qr(X, y, lam, w)
    close(jl.loo(smoother, np.log(lam)), score, 1e-10)
    close(jl.fit(smoother, np.log(lam)).coef * X.std(axis=0), coef * X.std(axis=0), 1e-8)
    close(jl.df(smoother, -np.inf), min(shape[0] - 1, shape[1] + 1) - 3.0 * ("repeated" in kind))


@pytest.mark.usefixtures("no_slow_routes")
@pytest.mark.parametrize("kind", ["decaying", "repeated, scaled"])
def test_wide_ridge_when_its_set_up_is_compiled(kind, monkeypatch):
    monkeypatch.setattr(small, "NUMPY_NUMBERS", 0)
    test_ridge(kind, WIDE)


def test_only_repeated_rows_can_be_left_out_of_an_interpolation():
    X, y, w = graded("repeated", WIDE)
    r = np.asarray(jl.loo_residuals(jl.ridge(X, y, weights=w), -np.inf))
    close(r[:3], y[:3] - y[-3:])
    assert np.flatnonzero(np.isfinite(r)).tolist() == [0, 1, 2, 9, 128, 129, 130]


def test_a_tiny_column_can_tell_two_rows_apart():
    X, y, w = graded("repeated", WIDE)
    X[:, 10] *= 1e-20
    X[0, 10] += 1e-20
    close(jl.df(jl.ridge(X, y, weights=w), -np.inf), 128.0)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [TALL, WIDE], ids=["tall", "wide"])
def test_members_of_a_batch_take_their_own_routes(shape):
    Xs, ys, ws = map(np.array, zip(*(graded(kind, shape) for kind in ("", "decaying", "repeated", "")), strict=True))
    Xs[-1, :, :60] *= np.logspace(100, -100, 60)

    def score(X, y, w):
        return jl.loo(jl.ridge(X, y, weights=w), -3.0)

    refits = [by_qr(X, y, np.exp(-3), w)[0] for X, y, w in zip(Xs, ys, ws, strict=True)]
    np.testing.assert_allclose(jax.jit(jax.vmap(score))(Xs, ys, ws), refits, 1e-9)


@pytest.mark.parametrize(("dtype", "decades", "tolerance"), [(np.float64, 14, 1e-12), (np.float32, 5, 1e-5)])
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["numpy", "jax"])
def test_each_singular_value_keeps_its_digits(transform, dtype, decades, tolerance):
    """Orthogonal columns have their lengths as singular values. Here they come in threes, and some are zero."""
    lengths, active = np.repeat(np.logspace(0, -decades, 44), 3), np.arange(135) < 132
    columns = np.pad(np.linalg.qr(random.normal(size=(132, 132)))[0] * lengths, (0, 3))
    matrix = columns[:, random.permutation(135)].astype(dtype)
    first, enough = transform(svd_by_eigh)(matrix, active)
    u, s, _ = finished(first, active)
    assert not enough
    np.testing.assert_allclose(np.sort(s[:132])[::-1], lengths, tolerance)
    close(u.T @ u, np.eye(135), tolerance)
