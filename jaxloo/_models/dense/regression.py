"""Penalised least squares on a design matrix."""

import jax
import numpy as np

from jaxloo import _inputs as inputs
from jaxloo._contract.data import Data
from jaxloo._contract.smoother import Smoother
from jaxloo._core.precision import narrowed
from jaxloo._core.tree import is_concrete
from jaxloo._core.types import Numbers
from jaxloo._models.dense.penalties import Blocks, Penalties, supports_of
from jaxloo._models.dense.stages import Regression, factorised


def regression(
    X: Numbers,
    data: Data,
    intercept: bool,
    penalties: Penalties,
    blocks: tuple[Blocks, ...],
    penalty_shape: tuple[int, ...] | None,
    names: inputs.Names,
    penalty_names: tuple[str, ...] | None = None,
) -> Smoother:
    """The smoother, from checked inputs."""
    # A trace may have narrowed y, and with it `data.dtype`, while X can still be factorised in float64.
    dtype = inputs.float_type(X, data.response.y, weights=data.weights.values)
    X = inputs.own(X, dtype)
    problem = Regression(
        **vars(data),
        penalty_shape=penalty_shape,
        penalty_names=penalty_names,
        X=X,
        penalties=penalties,
        blocks=blocks,
        supports=supports_of(blocks) if blocks else (penalties.owners.labels, np.arange(X.shape[1], dtype=np.int32)),
        intercept=intercept,
        names=names,
    )
    is_ridge = penalties.penalised is None and penalty_shape is not None
    is_step = not is_concrete((X, data.weights)) and narrowed(np.zeros((), data.dtype)).dtype == np.float32
    # Stacking the penalty under rows that are spread over devices would move them.
    if is_ridge and is_step and jax.typeof(X).sharding.mesh.empty:
        return narrowed(problem)
    return factorised(problem)
