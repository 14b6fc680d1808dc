"""The rows' weights."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxloo._core.precision import jit, prepare
from jaxloo._core.tree import Tree, static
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
        return jnp.isfinite(self.total) & (self.total > 0)


def weigh(weights: Any, rows: int, dtype: Any) -> Weights:
    """Summarise checked weights, or None. Bad traced ones give a total of NaN."""
    if weights is not None:
        return prepare(_summarised, own(weights, dtype))
    count: Any = np.array(rows, dtype)
    return Weights(values=own(np.ones(rows, dtype), dtype), total=count, count=count, given=False)


@jit()
def _summarised(weights: Array) -> Weights:
    values = jnp.where(weights > 0, weights, 0)  # which also makes the derivative at zero zero
    total = jnp.where(jnp.all(weights >= 0), jnp.sum(values), jnp.nan)
    return Weights(values=values, total=total, count=jnp.sum(values > 0).astype(values.dtype), given=True)
