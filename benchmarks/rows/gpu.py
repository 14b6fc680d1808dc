"""Rows for an accelerator, in each float type."""

import functools
import math
import os
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

import jaxloo as jl
from benchmarks.data import linear, noisy_sine, p_splines
from benchmarks.row import MissingPeer, Row, Timed, jitted, no_worse, scaled
from benchmarks.rows.penalties import tune_blocks
from benchmarks.rows.ridge import loo_path, ridge_cv


class GpuJob(NamedTuple):
    """A row before its float type is chosen. `ours` takes X and y, of these shapes, and then the `constants`."""

    work: str
    shapes: tuple[tuple[int, ...], tuple[int, ...]]
    data: Callable
    ours: Callable
    peer: Callable | None = None  # of the float type; None for jaxloo on the CPU
    constants: Callable = tuple


def narrower(size):
    """--scale multiplies a GPU row's columns, targets or terms by its root."""
    return max(2, round(math.sqrt(scaled(size**2))))


def on_device(ours, dtype):
    def side(X, y, *constants):
        jax.config.update("jax_enable_x64", True)
        arrays = jax.device_put((X.astype(dtype, copy=False), y.astype(dtype, copy=False)))
        return ours(*jax.block_until_ready(arrays), *constants)

    return side


def ridge_cv_in_torch(points, modes, options, dtype):
    """`RidgeCV` on the device that JAX is told to use, in the faster of these modes."""

    def peer(X, y):
        import sklearn
        import torch

        device = "cpu" if os.environ.get("JAX_PLATFORMS") == "cpu" else "cuda"
        if not getattr(torch, device).is_available():
            raise MissingPeer("PyTorch with CUDA")
        sklearn.set_config(array_api_dispatch=True)
        tensors = [torch.asarray(a.astype(dtype, copy=False), device=device) for a in (X, y)]

        def in_mode(mode):
            call = ridge_cv(points, gcv_mode=mode, **options)(*tensors)
            getattr(torch, device).synchronize()
            start = time.perf_counter()
            answer = torch.as_tensor(call()).cpu().numpy()
            return Timed(answer, time.perf_counter() - start)

        return lambda: min(map(in_mode, modes), key=lambda run: run.seconds)

    return peer


def path_job(n, p, points, targets=(), modes=("auto",)):
    work = f"LOO path, {n:,}×{p:,}, {''.join(f'{count:,} targets, ' for count in targets)}{points} λ"
    data = linear(n, narrower(p), tuple(map(narrower, targets)))
    peer = functools.partial(ridge_cv_in_torch, points, modes, {"alpha_per_target": bool(targets)})
    return GpuJob(work, ((n, p), (n, *targets)), data, loo_path(points), peer)


GPU_JOBS = {
    "tall": path_job(10**6, 500, 100, modes=("auto", "svd")),
    "wide": path_job(8000, 20_000, 100),
    "targets": path_job(10_000, 2000, 20, targets=(50_000,)),
    "batch": GpuJob(
        "GCV optima, 100,000 problems of 200×20, columns scaled over 4 decades",
        ((10**5, 200, 20), (10**5, 200)),
        linear(200, 20, batch=(10**5,), decades=4),
        jitted(jax.vmap(lambda X, y: jl.tune(jl.ridge(X, y)).score)),
    ),
    "penalties": GpuJob(
        "GCV optimum, 1,000,000 rows, 100 P-splines of 20",
        ((10**6, 100 * 20), (10**6,)),
        p_splines(10**6, narrower(100), 20),
        tune_blocks,
        constants=lambda: p_splines(1000, 100, 20)(np.random.default_rng(0))[2:],
    ),
    # Under jit nothing can go through the host, the sort included.
    "spline": GpuJob(
        "GCV optimum, 10,000,000 points",
        ((10**7,), (10**7,)),
        noisy_sine(10**7),
        jitted(lambda x, y: jl.tune(jl.smoothing_spline(x, y)).score),
    ),
}


def gpu_row(job, dtype):
    ours, close = on_device(job.ours, dtype), functools.partial(no_worse, allowed=SCORE_TOLERANCES[dtype])
    return Row(job.work, job.data, ours, job.peer(dtype) if job.peer else ours, close, peer_on_cpu=not job.peer)


SCORE_TOLERANCES = {"float64": 2e-4, "float32": 1e-3}
ROWS = {f"gpu-{name}-{dtype}": gpu_row(job, dtype) for name, job in GPU_JOBS.items() for dtype in SCORE_TOLERANCES}
