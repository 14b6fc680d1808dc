"""The posterior variance of a combination of neighbouring values of Whittaker's smoother.

A state holds f and its differences, so the states up to row n − m hold every value. Given the data they are still a
Markov chain. Beyond the ends each step adds an m-th difference of which the data says nothing, as in rows of weight
zero.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxloo._core.rows import map_rows
from jaxloo._models.series.filters import smooth
from jaxloo._models.series.information import Information
from jaxloo._models.series.process import Process, Series
from jaxloo._models.series.stretches import pick


def _binomials(top: Array, count: int, scale: Array) -> Array:
    """C(top, j)·scaleʲ for j below `count`, along a new first axis."""
    j = np.arange(1, count, dtype=top.dtype).reshape(-1, *[1] * top.ndim)
    return jnp.cumprod(jnp.concatenate([jnp.ones_like(top)[None], scale * (top[None] - j + 1) / j]), axis=0)


def _products_of_binomials(m: int) -> np.ndarray:
    """P, with C(q, a)·C(q, b) = Σₛ P[a, b, s]·C(q, s)."""
    P = np.zeros((m, m, 2 * m - 1))
    for a, b in np.ndindex(m, m):
        for s in range(max(a, b), a + b + 1):
            P[a, b, s] = math.comb(s, a) * math.comb(a, s - b)
    return P


def _drift(process: Process, distances: Array, factors: Array) -> Array:
    """The variance that the steps beyond one end add to Σ factors·f, at these distances from it, (window, points)."""
    m, scale, dtype = process.order, process.scale, factors.dtype
    whole = jnp.maximum(jnp.min(distances, axis=0), 0)  # the steps that all of the window lies beyond
    further = distances - whole[None]
    # A step moves the value q further on by C(q + m − 1, m − 1).
    reach = further[None] - np.arange(1, len(factors), dtype=dtype)[:, None, None]
    partial = jnp.sum(jnp.where(reach >= 0, _binomials(reach + m - 1, m, scale)[-1], 0) * factors[None], axis=1)
    # For the other steps that is a polynomial in q, whose squares have a closed sum.
    series = jnp.sum(_binomials(further + m - 1, m, scale)[::-1] * factors[None], axis=1)
    a, b, s = np.indices((m, m, 2 * m - 1), dtype)
    products = _products_of_binomials(m).astype(dtype) * scale ** np.maximum(a + b - s, 0)
    total = jnp.einsum("ap,bp,abs,sp->p", series, series, products, _binomials(whole, 2 * m, scale)[1:])
    return process.variance * (total + scale * jnp.sum(partial**2, axis=0))


def grid_variances(process: Process, series: Series, positions: Array, factors: Array) -> Array:
    """Of Σ factors·f(positions), where both are (window, points) and the positions are consecutive integers."""
    m, scale = process.order, process.scale
    last = jnp.sum(series.gap > 0, dtype=np.int32)  # padding has no gap

    def sides(before: Information, after: Information, row: Series) -> tuple[Information, Information]:
        return before, after.observe(row.w, row.y)[0]

    before, onwards = smooth(process, series._replace(y=jnp.zeros_like(series.w)), sides).rows
    noise, last_state = process.variance * scale, last + 1 - m

    def at(positions: Array, factors: Array) -> Array:
        states = jnp.clip(positions, 0, last_state.astype(positions.dtype))
        loadings = _binomials(positions - states, m, scale) * factors[None]
        rows = states.astype(np.int32)
        variance = _drift(process, -positions, factors) + _drift(process, positions - last.astype(scale.dtype), factors)
        entries = loadings[:, -1]
        for k in reversed(range(1, len(rows))):
            # Given the state before it, a step's m-th difference has this variance, and a mean of −gain·state.
            d, upper, _ = (a[..., 0] for a in pick(onwards, rows[k]).stacked())
            pull = jnp.sum((d * upper[:, -1])[:, None] * upper, axis=0)
            left, moved = 1 / (1 + noise * pull[-1]), rows[k] > rows[k - 1]
            gain = (noise * left)[None] * pull
            back = (entries - entries[-1:] * gain).at[-1].set(entries[-1] * left)
            variance += jnp.where(moved, noise * left * entries[-1] ** 2, 0)
            entries = jnp.where(moved[None], back.at[1:].add(scale * back[:-1]), entries) + loadings[:, k - 1]
        posterior = pick(before, rows[0]).join(pick(onwards, rows[0])).stacked()  # type: ignore[arg-type]
        return variance + posterior.variance(entries[:, :, None])[:, 0]

    return map_rows(at, positions, factors, width=4 * m * (m + len(factors)), axis=-1)
