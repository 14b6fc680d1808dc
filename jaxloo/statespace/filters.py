"""Forward and backward information filters over a series.

A penalty on the m-th derivative or difference is a prior under which the state (f, f′, …) drifts with
noise of variance 1/λ. What the rows before and after row i say about its state, joined without the row
itself, gives its LOO prediction directly.

A long series is cut into chunks that advance together. A first pass sums up each chunk as information on
the states at its two ends. A short scan over those then gives every chunk its starting information.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..precision import eps
from ..tree import Tree, static
from .information import Information, Row, absorb, blur, join, nothing, observe, shift

_ONE_CHUNK = 512  # a series up to this long is not worth the code that chunks need


class Series(NamedTuple):
    """Rows in order. A row of zeros is padding, and changes nothing."""

    gap: Array  # (n, 1): from the row before
    w: Array  # (n, 1)
    y: Array  # (n, targets)


class Process(Tree):
    variance: Array  # per unit of x
    order: int = static()
    continuous: bool = static()

    def _add_noise(self, information: Information, gap: Array) -> tuple[Information, Array]:
        if not self.continuous:
            return blur(information, [*[0.0] * (self.order - 1), 1.0], self.variance * gap)
        # The covariance of integrated Brownian motion, as two independent parts.
        information, first = blur(information, [gap / 2, 1.0], self.variance * gap)
        information, second = blur(information, [1.0], self.variance * gap * gap * gap / 12)
        return information, first + second

    def forwards(self, information: Information, gap: Array) -> tuple[Information, Array]:
        return self._add_noise(shift(information, self.order, gap, True), gap)

    def backwards(self, information: Information, gap: Array) -> Information:
        return shift(self._add_noise(information, gap)[0], self.order, gap, False)


Read = Callable[[Information, Information, Series], Any]


def smooth(process: Process, series: Series, read: Read, ends: Any = None) -> tuple[Any, Array]:
    """`read(before, after, row)` for every row, and the log determinant that REML needs.

    `ends` is the information from beyond the series: on the state before its first gap, and at its last row.
    """
    n, targets = series.y.shape
    ends = ends or [nothing(process.order, (), targets, series.y.dtype)] * 2
    lanes = 1 if n <= _ONE_CHUNK else math.isqrt(n) * (1 if jax.default_backend() == "cpu" else 4) // 8 * 8
    length = -(-n // lanes)
    chunks = jax.tree.map(
        lambda a: jnp.pad(a, ((0, lanes * length - n), (0, 0))).reshape(lanes, length, -1).swapaxes(0, 1), series
    )
    first, last = jax.tree.map(lambda a: a[None], ends) if lanes == 1 else _chunk_ends(process, chunks, ends)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def forwards(carry: tuple[Information, Array], row: Series) -> tuple[tuple[Information, Array], Information]:
        before, drop = process.forwards(carry[0], row.gap)
        return (observe(before, row.w, row.y), carry[1] + drop), before

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def backwards(after: Information, item: tuple[Series, Information]) -> tuple[Information, Any]:
        row, before = item
        return process.backwards(observe(after, row.w, row.y), row.gap), read(before, after, row)

    (final, drops), befores = lax.scan(forwards, (first, jnp.zeros_like(chunks.w[0])), chunks)
    results = lax.scan(backwards, last, (chunks, befores), reverse=True)[1]
    log_determinant = jnp.sum(drops) + sum(jnp.log(row.precision[-1, 0]) for row in final)
    return jax.tree.map(lambda a: a.swapaxes(0, 1).reshape(lanes * length, -1)[:n], results), log_determinant


def _summarise(process: Process, chunks: Series) -> Information:
    """Each chunk's information on (the state at its last row, the state before its first gap)."""
    m, (_, lanes, targets), dtype = process.order, chunks.y.shape, chunks.y.dtype
    start = nothing(2 * m, (lanes,), targets, dtype)
    for j in range(m):
        # The two states start out equal. The weights add up to 1, so this precision is as good as infinite.
        precision, tail = start[j]
        start[j] = Row(
            precision + 100 / eps(precision) ** (2 if dtype == jnp.float64 else 1),
            [*tail[: m - 1], tail[m - 1] - 1, *tail[m:]],
        )

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def step(information: Information, row: Series) -> tuple[Information, None]:
        return observe(process.forwards(information, row.gap)[0], row.w, row.y), None

    return lax.scan(step, start, chunks)[0]


def _chunk_ends(process: Process, chunks: Series, ends: Any) -> tuple[Information, Information]:
    """For each chunk, what everything before it and everything after it say."""
    m, (_, lanes, targets), dtype = process.order, chunks.y.shape, chunks.y.dtype
    last_first = _summarise(process, chunks)
    first_last = nothing(2 * m, (lanes,), targets, dtype)
    for j, (precision, tail) in enumerate(last_first):
        entries = [*[0.0] * j, 1.0, *tail]
        first_last = absorb(first_last, precision, [*entries[m:-1], *entries[:m], entries[-1]])

    def cross(message: Information, chunk: Information) -> tuple[Information, Information]:
        return join(chunk, message, padding=m)[m:], message

    # Both directions run as one scan, the backward one on the chunks reversed.
    both = jax.tree.map(lambda a, b: jnp.stack([a, b[::-1]], axis=1), first_last, last_first)
    messages = lax.scan(cross, jax.tree.map(lambda a, b: jnp.stack([a, b]), *ends), both)[1]
    return jax.tree.map(lambda a: a[:, 0], messages), jax.tree.map(lambda a: a[::-1, 1], messages)
