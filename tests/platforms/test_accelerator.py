"""What a batch of dense smoothers would run on a GPU, and what it gives by an accelerator's branches."""

import re

import jax
import numpy as np
import pytest
from oracles import by_qr
from sklearn.datasets import load_breast_cancer

import jaxloo as jl
from jaxloo._core import platforms

ROUGHNESS = np.diff(np.eye(40), 2, axis=0).T @ np.diff(np.eye(40), 2, axis=0)
SMOOTHERS = {
    "ridge": lambda X, y: jl.ridge(X, y),
    "wide": lambda X, y: jl.ridge(X[:35], y[:35]),
    "wide groups": lambda X, y: jl.ridge(X[:35], y[:35], groups=np.arange(40) % 2),
    "penalized": lambda X, y: jl.penalized(X, y, ROUGHNESS),
    "additive": lambda X, y: jl.additive(X, y, [jl.spline(0, k=20), jl.tensor(1, 2)]),
    "kernel": lambda X, y: jl.kernel_ridge(jl.rbf(X), y, weights=y**2, intercept=True),
}


def for_cuda(function, *shapes):
    arguments = (jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes)
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("build", SMOOTHERS.values(), ids=SMOOTHERS)
def test_a_batch_is_factorised_all_at_once(build):
    """cuSOLVER takes a batch of QR or singular value decompositions one member at a time."""
    program = for_cuda(jax.vmap(lambda X, y: jl.path(build(X, y), [0.0]).scores), (1000, 80, 40), (1000, 80))
    calls = re.findall(r"custom_call @(\w+)\(.*?: \(tensor<(\d+)x", program)
    assert calls and all(re.search("potrf|syevd", name) and size == "1000" for name, size in calls)


def test_targets_go_through_in_few_chunks():
    def tuned(X, Y):
        return jl.tune(jl.ridge(X, Y), jl.loo, per_target=True).score

    widths = re.findall(r"-> tensor<(\d+)xi1>", for_cuda(tuned, (10_000, 2000), (10_000, 50_000)))
    assert max(int(width) for width in widths if int(width) not in (2000, 10_000, 50_000)) > 1000


@pytest.mark.parametrize(("variables", "threads"), [({"PJRT_NPROC": "3", "NPROC": "9"}, 3), ({"NPROC": "9"}, 9)])
def test_threads_are_counted_as_xla_counts_them(variables, threads, monkeypatch):
    monkeypatch.delenv("PJRT_NPROC", raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert platforms.cpu_threads() == threads


@pytest.mark.slow
def test_bootstraps_of_badly_scaled_data():
    X, y = load_breast_cancer(return_X_y=True)
    rows = np.random.default_rng(0).integers(0, len(y), (24, 300))
    best = jax.jit(jax.vmap(lambda X, y: jl.tune(jl.ridge(X, y), jl.loo)))(X[rows], 1.0 * y[rows])
    assert best.converged.all()
    np.testing.assert_allclose(
        best.score, [by_qr(X[r], y[r], lam)[0] for r, lam in zip(rows, best.lam, strict=True)], 1e-9
    )
