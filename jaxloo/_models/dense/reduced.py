"""The engine for many penalties, and how it is made from the reduced problem ‖z − Rγ‖² + the penalties."""

import numpy as np
from jax import Array

from jaxloo._core.control import segment_reduce, stop_gradient
from jaxloo._core.small import in_numpy_if_small
from jaxloo._core.tree import namespace
from jaxloo._linalg.arithmetic import divide, norms
from jaxloo._models.dense.engine import Engine
from jaxloo._models.dense.penalties import Owners
from jaxloo._models.dense.stacked import Stack, Stacked
from jaxloo._models.dense.surrogates import along_axes, taylor_model


class Reduced(Stacked):
    """A factorisation for each λ is expensive, so it offers a search the surrogates that one of them gives."""

    def along_axes(self, log_lam: Array) -> Engine:
        return along_axes(in_numpy_if_small(self), log_lam)

    def taylor_model(self, log_lam: Array) -> Engine:
        return taylor_model(in_numpy_if_small(self), log_lam)


def _by_penalty(owners: Owners, logs: Array) -> tuple[Array, Array]:
    """The smallest finite log, and the log of the sum, over each penalty's rows; NaN where there are none."""
    xp, labels, count = namespace(logs), owners.labels, owners.count
    finite = xp.isfinite(logs)
    largest = segment_reduce("max", xp.where(finite, logs, -np.inf), labels, count)
    total = segment_reduce("add", xp.where(finite, xp.exp(logs - largest[labels]), 0), labels, count)
    smallest = segment_reduce("min", xp.where(finite, logs, np.inf), labels, count)
    return xp.where(total > 0, smallest, np.nan), xp.where(total > 0, largest + xp.log(total), np.nan)


def reduced(
    R: Array,
    active: Array,
    owners: Owners,
    overlap: Array | None,
    sizes: Array,
    inverse_sizes: Array,
    condition: Array,
    dual: bool,
) -> Reduced:
    """For each row of the penalties' roots, `sizes` and `inverse_sizes` bound s and 1/s from above."""
    xp = namespace((R, owners, overlap, sizes, inverse_sizes))
    smallest, high = _by_penalty(owners, 2 * xp.log(sizes))
    low = xp.fmin(-_by_penalty(owners, 2 * xp.log(inverse_sizes))[1], smallest)
    low, high, smallest = (xp.nan_to_num(xp.where(xp.isnan(high), 0, end)) for end in (low, high, smallest))
    length = norms(R, 0)
    if dual:
        unit, log_unit = None, 2 * xp.log(length)
        stack = Stack(top=None, top_gram=None, bottom=divide(R, length[None]).T)
    else:
        # A column that the data says nothing about takes its unit from its penalty.
        typical = xp.exp(high / 2)[owners.labels]
        unit = xp.where(length > 0, length, typical if overlap is None else norms(typical[:, None] * overlap, 0))
        top = R / unit[None]
        if overlap is None:
            bottom, log_unit = None, -2 * xp.log(unit)
        else:
            size = norms(overlap / unit[None], 1)
            bottom, log_unit = divide(overlap / unit[None], size[:, None]), 2 * xp.log(size)
        stack = Stack(top=top, top_gram=top.T @ top, bottom=bottom)
    return Reduced(
        low=low,
        high=high,
        stack=stop_gradient(stack),
        owners=owners,
        active=active,
        log_unit=log_unit,
        unit=unit,
        smallest=smallest,
        condition=condition,
        dual=dual,
    )
