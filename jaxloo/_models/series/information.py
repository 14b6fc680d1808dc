"""A sum of squares in a few unknowns, kept in triangular form by square-root-free Givens rotations.

It stands for Σⱼ dⱼ(xⱼ + Σₖ₌ⱼ₊₁ uⱼₖxₖ − bⱼ)². A precision dⱼ of zero means no information, exactly, and
nothing is ever divided by a gap. Many of these advance together: every array ends in (lanes, 1), or for b
in (lanes, targets).

`Stacked` loops over the rows of a matrix, so its code has one size. `Unrolled` spells out every entry, which
runs fastest but suits only a few unknowns.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxloo._core.types import Numbers
from jaxloo._linalg.arithmetic import divide

Entry = Array | float

_MOST_UNROLLED_PIVOTS = 6  # what joining two stretches of a spline takes


@jax.custom_jvp
def _reciprocal(a: Array) -> Array:
    return 1 / a


# JAX's own rule squares a, which overflows long before the derivative does.
_reciprocal.defjvps(lambda change, inverse, _: -(change * inverse) * inverse)


def rotation(d: Array, precision: Array, x: Entry) -> tuple[Array, Array, Callable[[Array, Entry], Array]]:
    """A pivot meets a new row with coefficient x: their two precisions afterwards, and the pivot's `blend(u, e)`."""
    total = d + precision * x * x
    # A CPU flushes subnormal numbers to zero. CUDA keeps them, and their reciprocals overflow.
    informed = total >= jnp.finfo(total.dtype).tiny
    inverse = jnp.where(informed, _reciprocal(jnp.where(informed, total, 1)), 0)
    keep, take = jnp.where(informed, d * inverse, 1), precision * x * inverse
    if total.dtype == jnp.float64:
        return total, precision * keep, lambda u, e: keep * u + take * e
    # That compounds the rounding of keep over all the light rows of a series, which float32 cannot afford.
    # u + take·(e − x·u) is the same but for rounding. It does not, but it cancels if the new row is heavy.
    light = keep > 0.5
    outer, inner = jnp.where(light, 1, keep), jnp.where(light, x, 0)
    return total, precision * keep, lambda u, e: outer * u + take * (e - inner * u)


def _dilution(d: Array, a: Entry, variance: Array) -> tuple[Array, Array, Array]:
    """Noise enters a row with coefficient a: the share of its precision that stays, the gain, and the log drop."""
    growth = variance * d * a * a
    keep = _reciprocal(1 + growth)
    return keep, variance * keep * d * a, jnp.log1p(growth)


class Stacked(NamedTuple):
    precision: Array  # (size, lanes, 1)
    upper: Array  # (size, size, lanes, 1), with a unit diagonal
    target: Array  # (size, lanes, targets)

    @staticmethod
    def nothing(size: int, targets: int, dtype: DTypeLike) -> "Stacked":
        """In one lane."""
        upper = np.eye(size, dtype=dtype)[:, :, None, None]
        return Stacked(*map(jnp.asarray, (np.zeros((size, 1, 1), dtype), upper, np.zeros((size, 1, targets), dtype))))

    def stacked(self) -> "Stacked":
        return self

    def block(self, start: int, stop: int) -> "Stacked":
        """The rows of these unknowns, without the columns of any others."""
        return Stacked(self.precision[start:stop], self.upper[start:stop, start:stop], self.target[start:stop])

    def absorb(self, precision: Array, entries: Array, target: Array) -> tuple["Stacked", Array]:
        """Add precision·(Σ entries·x − target)². Also gives the rise in the least value of the sum."""
        columns = np.arange(len(entries), dtype=np.int32)

        def pivot(new: Stacked, item: tuple[Numbers, Stacked]) -> tuple[Stacked, Stacked]:
            (precision, entries, target), (j, (d, u, b)) = new, item
            x = lax.dynamic_index_in_dim(entries, j, keepdims=False, allow_negative_indices=False)
            total, precision, blend = rotation(d, precision, x)
            upper = jnp.where(columns[:, None, None] > j, jax.vmap(blend)(u, entries), u)
            return Stacked(precision, entries - x[None] * u, target - x * b), Stacked(total, upper, blend(b, target))

        left, rows = lax.scan(pivot, Stacked(precision, entries, target), (columns, self))
        return rows, left.precision * left.target * left.target

    def observe(self, w: Array, y: Array) -> tuple["Stacked", Array]:
        """Absorb an observation of the first unknown."""
        return self.absorb(w, jnp.zeros_like(self.precision).at[0].set(1), y)

    def join(self, other: "Stacked") -> "Stacked":
        """Absorb the rows of `other`, which need not be a triangle, from the last to the first."""

        @functools.partial(jax.checkpoint, prevent_cse=False)
        def step(joined: "Information", row: Stacked) -> tuple["Information", None]:
            return joined.absorb_row(row), None

        start = Unrolled.of(self) if len(self.precision) <= _MOST_UNROLLED_PIVOTS else self
        return lax.scan(step, start, other, reverse=True)[0].stacked()

    def absorb_row(self, row: "Stacked") -> "Stacked":
        return self.absorb(*row)[0]

    def blur(self, direction: Sequence[Entry], variance: Array) -> tuple["Stacked", Array]:
        """Add noise along `direction` to the first unknowns. Also gives the log of the drop in determinant."""

        def step(noise: Stacked, item: tuple[Array, Stacked]) -> tuple[Stacked, tuple[Stacked, Array]]:
            (variance, entries, target), (a, (d, u, b)) = noise, item
            keep, take, drop = _dilution(d, a, variance)
            noise = Stacked(variance * keep, keep[None] * entries + take[None] * u, keep * target + take * b)
            return noise, (Stacked(d * keep, u - a[None] * entries, b - a * target), drop)

        terms = [(k, g) for k, g in enumerate(direction) if isinstance(g, Array) or g]
        along = jax.vmap(lambda u: jnp.asarray(sum(g * u[k] for k, g in terms)))(self.upper)
        start = Stacked(variance, jnp.zeros_like(self.upper[0]), jnp.zeros_like(self.target[0]))
        rows, drops = lax.scan(step, start, (along, self), reverse=True)[1]
        return rows, jnp.sum(drops, axis=0)

    def shift(self, size: int, gap: Array, forwards: bool) -> "Stacked":
        """Rewrite in the state one step later or earlier, where a step adds gap·xₖ₊₁ to each of the first `size` xₖ."""
        old = self.upper[:, :size].swapaxes(0, 1)
        if forwards:
            new = lax.scan(lambda left, column: (column - gap[None] * left,) * 2, jnp.zeros_like(old[0]), old)[1]
        else:
            new = jnp.concatenate([old[:1], old[1:] + gap[None, None] * old[:-1]])
        return self._replace(upper=jnp.concatenate([new.swapaxes(0, 1), self.upper[:, size:]], axis=1))

    def mean(self) -> Array:
        def substitute(state: Array, j: Array) -> tuple[Array, None]:
            return state.at[j].set(self.target[j] - jnp.sum(self.upper[j] * state, axis=0)), None

        return lax.scan(substitute, jnp.zeros_like(self.target), jnp.arange(len(self.target)), reverse=True)[0]

    def variance(self, entries: Array) -> Array:
        """Of Σ entries·x. An unknown of which nothing is known must have no part in it."""
        loadings = self._loadings(entries)
        return jnp.sum(loadings * divide(loadings, self.precision), axis=0)

    def loadings(self) -> list[tuple[Array, Array]]:
        """How much of each row's error enters the first unknown, and the row's precision."""
        return list(zip(self._loadings(jnp.zeros_like(self.precision).at[0].set(1)), self.precision, strict=True))

    def _loadings(self, entries: Array) -> Array:

        def substitute(left: Array, j: Array) -> tuple[Array, Array]:
            return left - left[j][None] * self.upper[j], left[j]

        return lax.scan(substitute, entries, jnp.arange(len(entries)))[1]


class Row(NamedTuple):
    precision: Array
    tail: list[Array]  # the uⱼₖ, then bⱼ


class Unrolled(NamedTuple):
    """The methods of `Stacked`, in plain arithmetic."""

    rows: list[Row]

    @staticmethod
    def of(stacked: Stacked) -> "Unrolled":
        d, u, b = stacked
        return Unrolled([Row(d[j], [*(u[j, k] for k in range(j + 1, len(d))), b[j]]) for j in range(len(d))])

    def stacked(self) -> Stacked:
        zero = jnp.zeros_like(self.rows[0].precision)
        upper = [jnp.stack([*[zero] * j, zero + 1, *row.tail[:-1]]) for j, row in enumerate(self.rows)]
        precisions, targets = [row.precision for row in self.rows], [row.tail[-1] for row in self.rows]
        return Stacked(jnp.stack(precisions), jnp.stack(upper), jnp.stack(targets))

    def absorb(self, precision: Array, entries: Sequence[Entry]) -> tuple["Unrolled", Array]:
        """The last of `entries` is the target. A short list applies to the last unknowns."""
        skipped = len(self.rows) + 1 - len(entries)
        rows = self.rows[:skipped]
        for d, tail in self.rows[skipped:]:
            x, *rest = entries
            total, precision, blend = rotation(d, precision, x)
            rows.append(Row(total, [blend(u, e) for u, e in zip(tail, rest, strict=True)]))
            entries = [e - x * u for u, e in zip(tail, rest, strict=True)]
        return Unrolled(rows), precision * entries[0] * entries[0]

    def absorb_row(self, row: Stacked) -> "Unrolled":
        return self.absorb(row.precision, [*row.upper, row.target])[0]

    def observe(self, w: Array, y: Array) -> tuple["Unrolled", Array]:
        return self.absorb(w, [1.0, *[0.0] * (len(self.rows) - 1), y])

    def join(self, other: "Unrolled") -> "Unrolled":
        joined = self
        for precision, tail in other.rows:
            joined = joined.absorb(precision, [1.0, *tail])[0]
        return joined

    def blur(self, direction: Sequence[Entry], variance: Array) -> tuple["Unrolled", Array]:
        rows, drops = list(self.rows), jnp.zeros_like(variance)
        noise: list[Entry] = [0.0] * len(rows[len(direction) - 1].tail)
        for j in reversed(range(len(direction))):
            d, tail = rows[j]
            a = direction[j] + sum(u * g for u, g in zip(tail, direction[j + 1 :], strict=False))
            keep, take, drop = _dilution(d, a, variance)
            rows[j] = Row(d * keep, [u - a * e for u, e in zip(tail, noise, strict=True)])
            noise = [take, *(keep * e + take * u for u, e in zip(tail, noise, strict=True))]
            variance, drops = variance * keep, drops + drop
        return Unrolled(rows), drops

    def shift(self, size: int, gap: Array, forwards: bool) -> "Unrolled":
        rows = list(self.rows)
        for j in range(size - 1):
            old, new = rows[j].tail, list(rows[j].tail)
            for k in range(size - j - 1):
                left = (new if forwards else old)[k - 1] if k else 1.0
                new[k] = old[k] - gap * left if forwards else old[k] + gap * left
            rows[j] = Row(rows[j].precision, new)
        return Unrolled(rows)

    def mean(self) -> list[Array]:
        state: list[Array] = []
        for _, tail in reversed(self.rows):
            state.insert(0, tail[-1] - sum(u * x for u, x in zip(tail, state, strict=False)))
        return state

    def loadings(self) -> list[tuple[Entry, Array]]:
        loadings: list[Entry] = [1.0]
        for k in range(1, len(self.rows)):
            loadings.append(-sum(loadings[j] * self.rows[j].tail[k - j - 1] for j in range(k)))
        return [(loading, row.precision) for loading, row in zip(loadings, self.rows, strict=True)]


Information = Stacked | Unrolled
