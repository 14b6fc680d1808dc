"""LOO for a streamed smoother, from a second pass over its data."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxloo._contract.smoother import Smoother
from jaxloo._core.chunks import map_chunks
from jaxloo._core.precision import answer
from jaxloo._core.types import ArrayLike
from jaxloo._models.streaming import Streamed, loo_sums, read_chunks
from jaxloo._scores.criteria import df
from jaxloo._scores.dispatch import read_log_lam
from jaxloo._scores.paths import Path


def stream_loo(
    smoother: Smoother,
    X: ArrayLike,
    y: ArrayLike = None,
    *,
    log_lams: ArrayLike,
    weights: ArrayLike = None,
    progress: bool = False,
) -> Path:
    """Exact LOO, Σwr²/Σw with rᵢ = eᵢ/(1 − hᵢ), from a second pass over the data that `stream` read.

    Args:
        smoother: from `stream`.
        X, y, weights, progress: as they were given to `stream`; an iterator must be a fresh one.
        log_lams: one grid of log λ, for all targets.

    Returns:
        A `Path`, whose score is +inf where some row has leverage 1.

    >>> import jaxloo as jl
    >>> chunks = [([[-1], [0]], [1, 0]), ([[1]], [1])]
    >>> round(float(jl.stream_loo(jl.stream(chunks), chunks, log_lams=[-float("inf")]).scores[0]), 6)
    3.0
    """
    if not isinstance(smoother, Streamed):
        raise TypeError("stream_loo needs a smoother from jaxloo.stream; for any other, use path with loo.")
    grid = read_log_lam(smoother, log_lams, "log_lams", grid=True)
    if grid.ndim == 3:
        raise ValueError("log_lams must be one grid for all targets.")

    def second_pass() -> Path:
        sums, count = np.zeros(()), 0
        for rows, w, _ in read_chunks(X, y, weights, progress):
            if rows.shape[1] != len(smoother.to_basis) + smoother.response.y.shape[1]:
                raise ValueError("The data has other columns than those that stream read.")
            sums = sums + np.asarray(loo_sums(smoother, grid, *jax.device_put((rows, w))))
            count += int(np.count_nonzero(w))
        if count != smoother.weights.count:
            raise ValueError(
                f"The data has {count} rows, but stream read {int(smoother.weights.count)}; pass the same again."
            )
        shaped = smoother.user_shape(grid)
        dfs = map_chunks(lambda log_lam: df(smoother, log_lam), jnp.asarray(shaped), footprint=smoother.costs.footprint)
        return Path(log_lams=shaped, scores=smoother.shaped(sums / smoother.weights.total), df=dfs)

    return answer(smoother.dtype, second_pass)
