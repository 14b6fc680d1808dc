"""A regression on small concrete data is set up in NumPy, whichever route it takes."""

import jax
import numpy as np
import oracles
import pytest

import jaxloo as jl
from jaxloo._linalg import lapack
from jaxloo._models.dense import stages

random = np.random.default_rng(0)


def design(kind, shape):
    X = random.normal(size=shape)
    if kind == "collinear":
        X = X[:, :1] + 1e-6 * X
    elif kind == "scaled":
        X *= np.geomspace(1e-8, 1e8, shape[1])
    elif kind == "repeated":
        X[:, 0], X[0] = X[:, 1], X[1]
    elif kind == "leverage one":
        X[:, 0] = np.arange(len(X)) == 3
    return X


def penalized(X, y, weights):
    D = oracles.second_differences(X.shape[1])
    return jl.penalized(X, y, [D.T @ D, D[:3].T @ D[:3]], weights=weights)


CONSTRUCTORS = {
    "ols": jl.ols,
    "ridge": jl.ridge,
    "groups": lambda X, y, weights: jl.ridge(X, y, groups=np.arange(X.shape[1]) % 3, weights=weights),
    "penalized": penalized,
}


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("shape", [(41, 9), (11, 23), (130, 140)], ids=["tall", "wide", "rotated rows"])
@pytest.mark.parametrize("name", CONSTRUCTORS)
def test_nothing_is_compiled_and_the_float_type_is_kept(name, shape, dtype, compilations, monkeypatch):
    monkeypatch.setattr(stages, "is_dominated", lambda *_: False)  # the one compiled step, tested below
    for kind in ("plain", "collinear", "scaled", "repeated", "leverage one"):
        X, y = design(kind, shape).astype(dtype), random.normal(size=shape[0]).astype(dtype)
        weights = None if kind == "plain" else np.linspace(0, 2, len(y), dtype=dtype)
        smoother = CONSTRUCTORS[name](X, y, weights=weights)
        leaves = jax.tree.leaves((smoother.basis, smoother.engine, smoother.response))
        assert smoother.valid and not compilations, kind
        assert not any(isinstance(leaf, jax.Array) for leaf in leaves), kind
        assert {leaf.dtype for leaf in leaves if leaf.dtype.kind == "f"} == {np.dtype(dtype)}, kind


@pytest.mark.parametrize("columns", [9, 70])
def test_the_search_for_a_dominant_row_shares_one_program_between_lengths(columns, compilations):
    counts = []
    for rows in (41, 50):
        X = random.normal(size=(rows, columns))
        X[7, 2] = 1e9
        assert jl.ridge(X, random.normal(size=rows)).refits_rows
        counts.append(len(compilations))
    assert counts[1] == counts[0] <= 1


@pytest.mark.parametrize("shape", [(41, 9), (11, 23)], ids=["tall", "wide"])
def test_subnormal_columns_and_squares_add_nothing_to_a_penalised_fit(shape):
    """NumPy keeps the subnormal numbers that XLA flushes on a CPU."""
    X, y = random.normal(size=shape), random.normal(size=shape[0])
    for scales in (1e-160, 1e-310, np.r_[1e-310, np.ones(shape[1] - 1)]):
        oracles.close(jl.loo(jl.ridge(X * scales, y), 0.0), oracles.by_qr(X * scales, y, 1.0)[0], 1e-12)


def test_a_failed_factorisation_gives_nan():
    assert all(np.isnan(part).all() for part in lapack.cholesky(-np.eye(3)))
    assert np.isnan(lapack.eigh(np.full((3, 3), np.nan))[0]).all()
