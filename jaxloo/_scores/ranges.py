"""The range of log λ that matters."""

from typing import NamedTuple

import jax
import numpy as np
from jax import Array, lax

from jaxloo._contract.model import Model, check_model
from jaxloo._core.compiled import jit
from jaxloo._core.precision import answer, is_untransformed, narrowed
from jaxloo._core.small import as_numpy
from jaxloo._core.tree import fetched, namespace
from jaxloo._scores.dispatch import with_padding

Box = tuple[Array, Array]


class Ranges(NamedTuple):
    """`Model.log_lam_range`, `log_lam_core` and `log_lam_floor`."""

    box: Box
    core: Box
    floor: Array


def log_lam_range(smoother: Model) -> tuple[Array, Array]:
    """Where the fit changes with λ. Beyond it, each penalty is effectively zero or infinite.

    Args:
        smoother: one with a penalty.

    Returns:
        (low, high), each shaped like log λ.

    >>> import jaxloo as jl
    >>> smoother = jl.ridge([[-1], [0], [1]], [0, 1, 3])
    >>> [round(float(jl.df(smoother, end)), 3) for end in jl.log_lam_range(smoother)]
    [2.0, 1.0]
    """
    check_penalised(smoother, "log_lam_range")
    padded, _ = with_padding(smoother.prepared(), None)
    return answer(smoother.dtype, lambda: jax.tree.map(smoother.user_shape, ranges_of(padded).box))


def ranges_of(model: Model) -> Ranges:
    """In NumPy for a concrete model. The box is NaN for one that is not valid."""
    if model.uses_namespace and is_untransformed() and (in_numpy := as_numpy(model)) is not None:
        with np.errstate(all="ignore"):
            return _ranges(in_numpy)
    return fetched(_compiled_ranges(model))


def _ranges(model: Model) -> Ranges:
    xp = namespace(model)
    low, high = (xp.where(model.valid, end, np.nan) for end in model.log_lam_range())
    return Ranges((low, high), model.log_lam_core(), xp.asarray(model.log_lam_floor(), low.dtype))


@jit()
def _compiled_ranges(model: Model) -> Ranges:
    return _ranges(lax.stop_gradient(narrowed(model)))


def check_penalised(smoother: Model, function: str) -> None:
    check_model(smoother)
    if smoother.penalty_shape is None:
        raise ValueError(f"{function} needs a smoother with a penalty, and this one has none; use ridge.")
