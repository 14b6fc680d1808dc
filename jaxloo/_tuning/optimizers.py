"""An optax optimiser, stepped on one vector with whichever extra arguments it asks for."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import optax
from jax import Array

_MISMATCHES = (TypeError, ValueError, AttributeError, IndexError, AssertionError)


@contextlib.contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except _MISMATCHES as error:
        raise TypeError(
            "optimizer cannot step a vector of log λ from the score and its derivatives alone; "
            f"use another, such as optax.adam(0.1) or optax.lbfgs(). It raised {error!r}."
        ) from error


def start_optimizer(optimizer: optax.GradientTransformation, x: Array) -> tuple[Any, Array | None]:
    """Its state, and its slow parameters if it is a `lookahead`."""
    pair = optax.LookaheadParams.init_synced(x)
    with contextlib.suppress(*_MISMATCHES):  # a user's own may take nothing but an array
        if isinstance(jax.eval_shape(optimizer.init, pair), optax.LookaheadState):
            return optimizer.init(pair), x
    with _refusing():
        return optimizer.init(x), None


def step_optimizer(
    optimizer: optax.GradientTransformation,
    state: tuple[Any, Array | None],
    x: Array,
    value: Array,
    gradient: Array,
    function: Callable[[Array], Array],
) -> tuple[Array, tuple[Any, Array | None]]:
    """The change in `x` and the next state, from `function`'s value and gradient there."""
    inner, slow = state
    extras = {
        "value": value,
        "grad": gradient,
        "obj_fn": function,
        "value_fn": lambda x, obj_fn=None: function(x),  # a line search passes obj_fn on
    }
    params = x if slow is None else optax.LookaheadParams(fast=x, slow=slow)
    with _refusing():
        updates, inner = optax.with_extra_args_support(optimizer).update(gradient, inner, params, **extras)
        change, slow = (updates, None) if slow is None else (updates.fast, slow + updates.slow)
        if change.shape != x.shape:
            raise ValueError(f"a step of shape {change.shape} for parameters of shape {x.shape}")
    return change.astype(x.dtype), (inner, slow)
