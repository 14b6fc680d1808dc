"""Which float type a computation runs in. docs/precision.md states the rules."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state
from jax.typing import DTypeLike

from jaxloo._core.types import F, Numbers, T

USE_FLOAT64 = (
    "Pass float64 NumPy data, or turn on JAX's x64 flag before making any JAX array: "
    "jax.config.update('jax_enable_x64', True)."
)

with jax.core.eval_context():
    _UNTRANSFORMED = get_opaque_trace_state()


def full_precision(function: F) -> F:
    """Keep the products in `function` out of TF32. Custom derivative rules need it too: they trace later."""

    @functools.wraps(function)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            return function(*args, **kwargs)

    return wrapped  # type: ignore[return-value]


def eps(array: Numbers) -> float:
    return float(jnp.finfo(array.dtype).eps)


def x64() -> bool:
    return bool(jax.config.jax_enable_x64)  # type: ignore[attr-defined]


def cast(tree: T, dtype: DTypeLike) -> T:
    """Convert the floating-point leaves of a tree."""
    return jax.tree.map(lambda a: a.astype(dtype) if jnp.issubdtype(a.dtype, jnp.floating) else a, tree)


def narrowed(tree: T) -> T:
    """With x64 off, convert 64-bit leaves to the types that JAX can compute in."""
    if x64():
        return tree
    return jax.tree.map(lambda a: a.astype(jax.dtypes.canonicalize_dtype(a.dtype)) if _is_wide(a) else a, tree)


def _is_wide(leaf: object) -> bool:
    return getattr(leaf, "dtype", None) in (np.dtype("float64"), np.dtype("int64"))


@contextlib.contextmanager
def immediately() -> Iterator[None]:
    """Compute on concrete arrays now, with float64 available, even inside the caller's transformation."""
    with jax.core.eval_context(), jax.enable_x64(True):
        yield


def is_untransformed() -> bool:
    """Whether the caller is outside every `jit`, `vmap` and `grad`."""
    return bool(get_opaque_trace_state() == _UNTRANSFORMED)


def _needs_scope(dtype: np.dtype) -> bool:
    # Scoping is safe only around the outermost transformation.
    return dtype == np.float64 and not x64() and is_untransformed()


def scope_for(dtype: np.dtype) -> contextlib.AbstractContextManager[object]:
    """x64, if it is needed and safe for data of this type."""
    return jax.enable_x64(True) if _needs_scope(dtype) else contextlib.nullcontext()


def answer(dtype: np.dtype, compute: Callable[[], T]) -> T:
    """Run `compute` on data of this type. The result is JAX's, or NumPy's where JAX would narrow float64."""
    if _needs_scope(dtype):
        with jax.enable_x64(True):
            return jax.tree.map(lambda a: np.array(a)[()], compute())
    return jax.tree.map(lambda a: jax.device_put(a) if isinstance(a, np.ndarray | np.generic) else a, compute())
