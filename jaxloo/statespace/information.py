"""A sum of squares in a few unknowns, kept in triangular form by square-root-free Givens rotations.

It stands for Σⱼ dⱼ(xⱼ + Σₖ₌ⱼ₊₁ uⱼₖxₖ − bⱼ)². A precision dⱼ of zero means no information, exactly, and
nothing is ever divided by a gap. Every entry is an array, so that many of these advance together.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from ..linalg import divide


class Row(NamedTuple):
    precision: Any  # (lanes, 1)
    tail: list[Any]  # the uⱼₖ, each (lanes, 1), then bⱼ, (lanes, targets)


Information = list[Row]


def nothing(size: int, lanes: tuple[int, ...], targets: int, dtype: Any) -> Information:
    zero, zeros = jnp.zeros((*lanes, 1), dtype), jnp.zeros((*lanes, targets), dtype)
    return [Row(zero, [zero] * (size - 1 - j) + [zeros]) for j in range(size)]


def absorb(information: Information, precision: Any, entries: list[Any]) -> Information:
    """Add precision·(Σ entries·x − entries[-1])². A short list of entries applies to the last unknowns."""
    skipped = len(information) + 1 - len(entries)
    result = information[:skipped]
    for d, tail in information[skipped:]:
        x, *rest = entries
        total = d + precision * x * x
        inverse = divide(1.0, total)
        keep, take = jnp.where(total > 0, d * inverse, 1), precision * x * inverse
        result.append(Row(total, [keep * u + take * e for u, e in zip(tail, rest, strict=True)]))
        precision, entries = precision * keep, [e - x * u for u, e in zip(tail, rest, strict=True)]
    return result


def observe(information: Information, w: Array, y: Array) -> Information:
    """Add an observation of the first unknown."""
    return absorb(information, w, [1.0, *[0.0] * (len(information) - 1), y])


def join(information: Information, other: Information, padding: int = 0) -> Information:
    """Add `other`, which says nothing of the last `padding` unknowns."""
    for precision, tail in other:
        information = absorb(information, precision, [1.0, *tail[:-1], *[0.0] * padding, tail[-1]])
    return information


def blur(information: Information, direction: list[Any], variance: Array) -> tuple[Information, Array]:
    """Add noise along `direction` to the first unknowns. Also gives the log of the drop in determinant."""
    rows, noise, drop = list(information), None, jnp.zeros_like(variance)
    for j in reversed(range(len(direction))):
        d, tail = rows[j]
        a = direction[j] + sum(u * g for u, g in zip(tail, direction[j + 1 :], strict=False))
        growth = variance * d * a * a
        keep = 1 / (1 + growth)
        take = variance * keep * d * a
        noise = noise or [0.0] * len(tail)
        rows[j] = Row(d * keep, [u - a * e for u, e in zip(tail, noise, strict=True)])
        noise = [take, *(keep * e + take * u for u, e in zip(tail, noise, strict=True))]
        variance, drop = variance * keep, drop + jnp.log1p(growth)
    return rows, drop


def shift(information: Information, size: int, gap: Array, forwards: bool) -> Information:
    """Rewrite in the state one step later or earlier, where a step adds gap·xₖ₊₁ to each of the first `size` xₖ."""
    rows = list(information)
    for j in range(size - 1):
        old = [1.0, *rows[j].tail]
        new = list(old)
        for k in range(1, size - j):
            new[k] = old[k] - gap * new[k - 1] if forwards else old[k] + gap * old[k - 1]
        rows[j] = Row(rows[j].precision, new[1:])
    return rows


def mean(information: Information) -> list[Array]:
    state: list[Array] = []
    for _, tail in reversed(information):
        state.insert(0, tail[-1] - sum(u * x for u, x in zip(tail, state, strict=False)))
    return state


def first_variance(information: Information) -> tuple[Array, Array]:
    """The variance of the first unknown, and whether it is in truth infinite."""
    loadings: list[Any] = [1.0]
    for k in range(1, len(information)):
        loadings.append(-sum(loadings[j] * information[j].tail[k - j - 1] for j in range(k)))
    pairs = list(zip(loadings, information, strict=True))
    unknown = sum((row.precision == 0) & (loading != 0) for loading, row in pairs)
    return sum(divide(loading * loading, row.precision) for loading, row in pairs), unknown > 0  # type: ignore[return-value]
