"""Data that is too big to factorise or to hold."""

import time

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
import scipy.sparse
import scipy.sparse.linalg

import jaxloo as jl
from benchmarks.data import grid
from benchmarks.row import Row, Timed, no_worse, scaled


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
        for lam in np.exp(grid(20)):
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


ROWS = {
    "sparse": Row(
        "GCV optimum, 1,000,000×100,000, 20 non-zeros a row",
        sparse_rows,
        tune_sparse,
        scipy_cg,
        lambda ours, theirs: no_worse(ours, theirs, 2e-3),  # three standard errors of the peer's one probe
    ),
    "deblur": Row("GCV optimum, 512×512 image, vertical and horizontal penalties", blurred_photograph, deblur),
    "stream": Row("GCV optimum and LOO at 21 λ, 20,000,000×100 in two passes", stream_rows, streamed),
}
