"""Rows, and batches, spread over four virtual devices and over two processes."""

import re
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from oracles import close

import jaxloo as jl

N = 1004
random = np.random.default_rng(0)
X = random.normal(size=(N, 6))
y, w = X[:, 0] + random.normal(size=N), random.uniform(size=N)
AWKWARD = np.column_stack([X[:, :4], X[:, 0], np.arange(N) == 7])


def spread(array, kind=AxisType.Explicit):
    mesh = jax.make_mesh((4,), ("rows",), axis_types=(kind,), devices=jax.devices("cpu"))
    return jax.device_put(array, NamedSharding(mesh, PartitionSpec("rows")))


@pytest.mark.parametrize(("kind", "data"), [(AxisType.Explicit, AWKWARD), (AxisType.Auto, X)], ids=["explicit", "auto"])
def test_rows(kind, data):
    one, many = jl.ridge(data, y, weights=w), jl.ridge(spread(data, kind), spread(y, kind), weights=w)
    residuals = jl.loo_residuals(many, 0.0)
    close(residuals, jl.loo_residuals(one, 0.0))
    assert residuals.addressable_shards[0].data.shape == (N // 4,)
    best = jl.tune(many, jl.loo)
    close(best.predict(spread(data, kind)), jl.tune(one, jl.loo).predict(data), 1e-7)


@pytest.mark.parametrize("dtype", [np.float64, pytest.param(np.float32, marks=pytest.mark.slow)])
def test_only_small_summaries_cross_devices(dtype):
    def score(X, y):
        if dtype == np.float32:
            return jl.loo(jl.ridge(X, y), 0.0)
        return jl.loo(jl.penalized(X, y, [np.diag([1.0, 1, 0, 0, 0, 0]), np.eye(6)]), np.zeros(2))

    data = spread(AWKWARD.astype(dtype)), spread(y.astype(dtype))
    compiled = jax.jit(score).lower(*data).compile()
    close(compiled(*data), score(AWKWARD, y), 1e-9 if dtype == np.float64 else 1e-5)
    sent = re.findall(r"= (.*?) (?:all-\w+|collective-permute|reduce-scatter)(?:-start)?\(", compiled.as_text())
    assert sent and max(int(size) for shape in sent for size in re.findall(r"[\[,](\d+)", shape)) < 20


@pytest.mark.slow
def test_batches():
    def tuned(X, y):
        return jl.tune(jl.ridge(X, y)).score

    Xs, ys = X.reshape(4, -1, 6), y.reshape(4, -1)
    scores = jax.jit(jax.vmap(tuned))(spread(Xs), spread(ys))
    close(scores, [tuned(*pair) for pair in zip(Xs, ys, strict=True)])
    assert scores.addressable_shards[0].data.shape == (1,)


@pytest.mark.slow
def test_two_processes(tmp_path):
    np.savez(tmp_path / "data.npz", X=AWKWARD, y=y, w=w)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [
        sys.executable,
        Path(__file__).parents[1] / "support" / "distributed_worker.py",
        tmp_path / "data.npz",
        str(port),
    ]
    workers = [subprocess.Popen([*command, str(rank)], stdout=subprocess.PIPE, text=True) for rank in range(2)]
    try:
        # Gloo prints too, before or after the score.
        scores = [float(worker.communicate(timeout=240)[0].split("score")[1].split()[0]) for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    close(scores, [jl.tune(jl.ridge(AWKWARD, y, weights=w), jl.loo).score] * 2)
