import numpy as np
import pytest
from oracles import close

import jaxloo as jl

random = np.random.default_rng(0)
X = random.normal(size=(1000, 5)) * [1, 1e4, 1, 1, 1] + [0, 0, 1.7e9, 0, 0]
X[:, 4] = X[:, 3]
Y, w = X[:, :2] * [1, 1e-5] + random.normal(size=(1000, 2)), random.uniform(size=1000) * (np.arange(1000) % 9 > 0)
GRID = np.linspace(-3, 9, 5)


@pytest.fixture(autouse=True)
def short_chunks(monkeypatch):
    monkeypatch.setattr("jaxloo._models.streaming._CHUNK_NUMBERS", 1000)


def pieces():
    edges = [0, 0, 1, 300, 301, 950, 1000]
    return ((X[a:b], Y[a:b], w[a:b]) for a, b in zip(edges, edges[1:], strict=False))


@pytest.mark.parametrize("groups", [None, [0, 0, 1, 1, 1]])
def test_an_iterator_gives_the_same_as_arrays(groups):
    streamed, whole = jl.stream(pieces(), groups=groups), jl.ridge(X, Y, weights=w, groups=groups)
    close(jl.gcv(streamed, 1.0), jl.gcv(whole, 1.0))
    close(jl.fit(streamed, 1.0).predict(X), jl.fit(whole, 1.0).fitted)
    got, want = jl.stream_loo(streamed, pieces(), log_lams=GRID), jl.path(whole, GRID, jl.loo)
    close(got.scores, want.scores)
    close(got.df, want.df)


@pytest.mark.slow
def test_a_memory_mapped_file(tmp_path, x64_off, capsys):
    np.save(tmp_path / "X.npy", X[:, :2])
    options = {"penalties": np.diag([1.0, 0]), "intercept": False}
    streamed = jl.stream(np.load(tmp_path / "X.npy", mmap_mode="r"), Y[:, 0], progress=True, **options)
    close(jl.tune(streamed).log_lam, jl.tune(jl.penalized(X[:, :2], Y[:, 0], **options)).log_lam, 1e-6)
    assert "1000/1000" in capsys.readouterr().err


def test_errors():
    once = pieces()
    streamed = jl.stream(once)
    with pytest.raises(TypeError, match="stream_loo"):
        jl.loo(streamed, 0.0)
    with pytest.raises(ValueError, match="has 0 rows"):
        jl.stream_loo(streamed, once, log_lams=GRID)
    with pytest.raises(ValueError, match="starts at row 1000.*row 0, column 0"):
        jl.stream([(X, Y), (X * np.nan, Y)])
