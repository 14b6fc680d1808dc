"""The rows' weights."""

import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxloo._core.compiled import numpy_or_jit, prepare
from jaxloo._core.tree import Tree, namespace, static
from jaxloo._core.types import Numbers
from jaxloo._inputs.arrays import own


class Weights(Tree):
    """The rows' weights, and their summaries, so that no criterion passes over the rows for them."""

    values: Array  # (n,), ones if none were given
    total: Array
    count: Array  # rows with positive weight, as a float
    given: bool = static()

    @property
    def counted(self) -> Array:
        return self.values > 0

    @property
    def valid(self) -> Array:
        return (self.total > 0) & (self.total < np.inf)


def weigh(weights: Numbers | None, rows: int, dtype: DTypeLike) -> Weights:
    """Summarise checked weights, or None. Bad traced ones give a total of NaN."""
    if weights is not None:
        return prepare(_summarised, own(weights, dtype))
    count = np.array(rows, dtype)
    return Weights(values=own(np.ones(rows, dtype), dtype), total=count, count=count, given=False)  # type: ignore[arg-type]


@numpy_or_jit()
def _summarised(weights: Array) -> Weights:
    xp = namespace(weights)
    values = xp.where(weights > 0, weights, 0)  # which also makes the derivative at zero zero
    total = xp.where(xp.all(weights >= 0), xp.sum(values), np.nan)
    return Weights(values=values, total=total, count=xp.sum(values > 0).astype(values.dtype), given=True)
