"""Benchmark rows for data that is too big to factorise or to hold, and rows for an accelerator."""

import os
import time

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


def on_device(ours, dtype):
    def side(*data):
        jax.config.update("jax_enable_x64", True)
        return ours(*(jax.device_put(a.astype(dtype)) if len(a) == len(data[1]) else a for a in data))

    return side


def ridge_cv_on_cuda(points, dtype, **options):
    def peer(X, y):
        os.environ["SCIPY_ARRAY_API"] = "1"
        import sklearn
        import torch

        if not torch.cuda.is_available():
            raise MissingPeer("PyTorch with CUDA")
        sklearn.set_config(array_api_dispatch=True)
        call = usual.ridge_cv(points, **options)(*(torch.asarray(a.astype(dtype), device="cuda") for a in (X, y)))
        return lambda: torch.as_tensor(call()).cpu().numpy()

    return peer


def gpu_rows(dtype):
    def against_cuda(work, data, points, **options):
        return Row(
            work, data, on_device(usual.loo_path(points), dtype), ridge_cv_on_cuda(points, dtype, **options), close
        )

    def against_cpu(work, data, ours):
        return Row(work, data, on_device(ours, dtype), on_device(ours, dtype), close, peer_on_cpu=True)

    def close(ours, theirs):
        return usual.no_worse(ours, theirs, 1e-3 if dtype == "float32" else 2e-4)

    tuned = usual.jitted(jax.vmap(lambda X, y: jl.tune(jl.ridge(X, y)).score))
    rows = {
        "tall": against_cuda("1,000,000×500, 100 λ", usual.linear(10**6, 500), 100),
        "wide": against_cuda("8,000×20,000, 100 λ", usual.linear(8000, 20_000), 100),
        "targets": against_cuda(
            "10,000×2,000, 50,000 targets", usual.linear(10_000, 2000, (50_000,)), 20, alpha_per_target=True
        ),
        "batch": against_cpu("100,000 problems of 200×20, tuned", usual.linear(200, 20, batch=(100_000,)), tuned),
        "penalties": against_cpu(
            "1,000,000 rows, 100 P-splines of 20", usual.p_splines(10**6, 100, 20), usual.tune_blocks
        ),
        "spline": against_cpu("10,000,000 points", usual.noisy_sine(10**7), usual.ROWS["spline"].ours),
    }
    return {f"gpu-{name}-{dtype}": row for name, row in rows.items()}


GPU_ROWS = gpu_rows("float64") | gpu_rows("float32")
