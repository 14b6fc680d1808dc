"""Benchmark rows for data that is too big to factorise or to hold, and rows for an accelerator."""

import functools
import math
import os
import time
from collections.abc import Callable
from typing import NamedTuple

import benchmark_rows as usual
import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
import scipy.sparse
import scipy.sparse.linalg
from benchmark_rows import MissingPeer, Row, Timed, scaled

import jaxloo as jl


def sparse_rows(random):
    n, p = scaled(1_000_000), scaled(100_000)
    X = scipy.sparse.csr_array(
        (random.normal(size=20 * n), random.integers(0, p, 20 * n), 20 * np.arange(n + 1)), (n, p)
    )
    return X, X @ random.normal(0, 0.1, p) + random.normal(size=n)


def tune_sparse(X, y):
    return lambda: jl.tune(jl.matrix_free(X, y, key=jax.random.key(0), intercept=False)).score


def scipy_cg(X, y):
    """y and one probe at 20 λ. The 65 solves at each λ are alike, so the time is scaled up from these two."""
    (n, p), transposed = X.shape, X.T.tocsr()
    probe = np.random.default_rng(0).choice([-1.0, 1.0], n)

    def call():
        start, scores = time.perf_counter(), []
        for lam in np.exp(usual.grid(20)):
            normal = scipy.sparse.linalg.LinearOperator(
                (p, p), lambda v, lam=lam: transposed @ (X @ v) + lam * v, dtype=float
            )
            fit, echo = (X @ scipy.sparse.linalg.cg(normal, transposed @ v)[0] for v in (y, probe))
            scores.append(np.mean((y - fit) ** 2) / (1 - probe @ echo / n) ** 2)
        return Timed(min(scores), (time.perf_counter() - start) * 65 / 2)

    return call


def blurred_photograph(random):
    """Part of a sample photograph that scikit-learn ships (by danielbuechele, CC BY 2.0), resized and blurred."""
    from scipy.ndimage import gaussian_filter, zoom
    from sklearn.datasets import load_sample_image

    image = zoom(load_sample_image("china.jpg")[:, :427].mean(axis=2) / 255, scaled(512) / 427)
    return image, gaussian_filter(image, (1, 3), mode="wrap") + 0.01 * random.normal(size=image.shape)


def deblur(image, blurred):
    """Answers: GCV's two log λ and its error against the true image, then the same for the best pair."""
    angles = np.meshgrid(2 * np.pi * np.fft.fftfreq(len(image)), 2 * np.pi * np.fft.rfftfreq(len(image)), indexing="ij")
    blur = np.exp(-(angles[0] ** 2 + 9 * angles[1] ** 2) / 2)
    roughness = np.array([2 - 2 * np.cos(angle) for angle in angles])

    def filtered(gains, picture):
        return jnp.fft.irfft2(gains * jnp.fft.rfft2(picture), picture.shape)

    def restored(log_lam):
        gains = blur / (blur**2 + np.tensordot(np.exp(log_lam), roughness, 1))
        return np.fft.irfft2(gains * np.fft.rfft2(blurred), image.shape)

    def error(log_lam):
        return np.sqrt(np.mean((restored(log_lam) - image) ** 2))

    oracle = scipy.optimize.minimize(error, [-5, -5], method="Nelder-Mead")
    model = {
        "X": lambda picture: filtered(blur, picture),
        "penalties": [lambda v, axis=axis: 2 * v - jnp.roll(v, 1, axis) - jnp.roll(v, -1, axis) for axis in (0, 1)],
        "preconditioner": lambda lam, v: filtered(1 / (blur**2 + jnp.tensordot(lam, roughness, 1)), v),
    }

    def call():
        options = {"key": jax.random.key(0), "probes": 8, "intercept": False, "coef_shape": image.shape}
        best = jl.tune(jl.matrix_free(y=blurred.ravel(), **model, **options))
        return [*best.log_lam, np.sqrt(np.mean((best.fit.coef - image) ** 2)), *oracle.x, oracle.fun]

    return call


def stream_rows(random):
    return random.normal(size=(100_000, 100)), random.normal(0, 0.001, 100)


def streamed(block, coef):
    """Answers: the tuned log λ and GCV, then the grid's best log λ and LOO."""

    def chunks():
        # Rolling one block's columns and rows stands in for reading a file.
        random = np.random.default_rng(1)
        for i in range(scaled(200)):
            X = np.roll(block, 1013 * i)
            yield X, X @ coef + random.normal(size=len(X))

    def call():
        smoother = jl.stream(chunks())
        best = jl.tune(smoother)
        second = jl.stream_loo(smoother, chunks(), log_lams=best.log_lam + np.linspace(-3, 3, 21))
        return best.log_lam, best.score, second.log_lams[second.scores.argmin()], second.scores.min()

    return call


LARGE_ROWS = {
    "sparse": Row(
        "GCV optimum, 1,000,000×100,000, 20 non-zeros a row",
        sparse_rows,
        tune_sparse,
        scipy_cg,
        lambda ours, theirs: usual.no_worse(ours, theirs, 2e-3),  # three standard errors of the peer's one probe
    ),
    "deblur": Row("GCV optimum, 512×512 image, vertical and horizontal penalties", blurred_photograph, deblur),
    "stream": Row("GCV optimum and LOO at 21 λ, 20,000,000×100 in two passes", stream_rows, streamed),
}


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
            call = usual.ridge_cv(points, gcv_mode=mode, **options)(*tensors)
            getattr(torch, device).synchronize()
            start = time.perf_counter()
            answer = torch.as_tensor(call()).cpu().numpy()
            return Timed(answer, time.perf_counter() - start)

        return lambda: min(map(in_mode, modes), key=lambda run: run.seconds)

    return peer


def path_job(n, p, points, targets=(), modes=("auto",)):
    work = f"LOO path, {n:,}×{p:,}, {''.join(f'{count:,} targets, ' for count in targets)}{points} λ"
    data = usual.linear(n, narrower(p), tuple(map(narrower, targets)))
    peer = functools.partial(ridge_cv_in_torch, points, modes, {"alpha_per_target": bool(targets)})
    return GpuJob(work, ((n, p), (n, *targets)), data, usual.loo_path(points), peer)


GPU_JOBS = {
    "tall": path_job(10**6, 500, 100, modes=("auto", "svd")),
    "wide": path_job(8000, 20_000, 100),
    "targets": path_job(10_000, 2000, 20, targets=(50_000,)),
    "batch": GpuJob(
        "GCV optima, 100,000 problems of 200×20, columns scaled over 4 decades",
        ((10**5, 200, 20), (10**5, 200)),
        usual.linear(200, 20, batch=(10**5,), decades=4),
        usual.jitted(jax.vmap(lambda X, y: jl.tune(jl.ridge(X, y)).score)),
    ),
    "penalties": GpuJob(
        "GCV optimum, 1,000,000 rows, 100 P-splines of 20",
        ((10**6, 100 * 20), (10**6,)),
        usual.p_splines(10**6, narrower(100), 20),
        usual.tune_blocks,
        constants=lambda: usual.p_splines(1000, 100, 20)(np.random.default_rng(0))[2:],
    ),
    # Under jit nothing can go through the host, the sort included.
    "spline": GpuJob(
        "GCV optimum, 10,000,000 points",
        ((10**7,), (10**7,)),
        usual.noisy_sine(10**7),
        usual.jitted(lambda x, y: jl.tune(jl.smoothing_spline(x, y)).score),
    ),
}


def gpu_row(job, dtype):
    ours, close = on_device(job.ours, dtype), functools.partial(usual.no_worse, allowed=SCORE_TOLERANCES[dtype])
    return Row(job.work, job.data, ours, job.peer(dtype) if job.peer else ours, close, peer_on_cpu=not job.peer)


SCORE_TOLERANCES = {"float64": 2e-4, "float32": 1e-3}
GPU_ROWS = {f"gpu-{name}-{dtype}": gpu_row(job, dtype) for name, job in GPU_JOBS.items() for dtype in SCORE_TOLERANCES}
