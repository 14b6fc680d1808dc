"""`jit`, with a bound on the compiled code that is kept.

Each kernel of a compiled program holds a few memory maps, and Linux ends a process that has 65,530. So each function
and shape gets a `jax.jit` of its own, and the least recently used are let go. Nothing of the user's is dropped.
"""

import collections
import contextvars
import functools
import inspect
import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.extend.core import Jaxpr, subjaxprs

from jaxloo._core.precision import full_precision, immediately, narrowed
from jaxloo._core.sharding import partitioned
from jaxloo._core.tree import is_concrete, is_numpy
from jaxloo._core.types import F, PyTree, T

MOST_EQUATIONS = 60_000  # in all the programs that are kept, which then hold about 15,000 maps
_PROGRAM_OVERHEAD = 100  # in equations
_MOST_PARTS = 256  # traces of functions inside those programs, which spare tracing them again

_tracing = contextvars.ContextVar("tracing", default=False)


class _Key(NamedTuple):
    function: Callable[..., Any]
    static: tuple[tuple[str, Hashable], ...]
    structure: Hashable
    types: tuple[Hashable, ...]


class _Program(NamedTuple):
    run: Callable[..., PyTree]
    size: int


_programs: collections.OrderedDict[_Key, _Program] = collections.OrderedDict()
_lock = threading.Lock()


def jit(*static: str) -> Callable[[F], F]:
    """`jax.jit` at full precision, with these static arguments, for data on one device or many."""

    def decorate(function: F) -> F:
        names = tuple(inspect.signature(function).parameters)

        @functools.wraps(function)
        def wrapped(*args: Any, **keywords: Any) -> Any:
            arrays = dict(zip(names, args, strict=False), **keywords)
            options = tuple((name, arrays.pop(name)) for name in static if name in arrays)
            leaves, structure = jax.tree.flatten(arrays)
            types = tuple([(getattr(leaf, "shape", None), getattr(leaf, "dtype", None)) for leaf in leaves])
            key = _Key(function, options, structure, types)
            return (_part(key) if _tracing.get() else _program(key, leaves))(*leaves)

        return wrapped  # type: ignore[return-value]

    return decorate


def _jitted(key: _Key) -> jax.stages.Wrapped:
    function, static, structure, _ = key

    @full_precision
    def of_leaves(*leaves: Array) -> PyTree:
        token = _tracing.set(True)
        try:
            return partitioned(lambda arrays: function(**arrays, **dict(static)), jax.tree.unflatten(structure, leaves))
        finally:
            _tracing.reset(token)

    of_leaves.__name__ = function.__name__
    return jax.jit(of_leaves)


_part = functools.lru_cache(_MOST_PARTS)(_jitted)


def _program(key: _Key, leaves: list[Array]) -> Callable[..., PyTree]:
    with _lock:
        if (program := _programs.get(key)) is not None:
            _programs.move_to_end(key)
            return program.run
    run = _jitted(key)
    program = _Program(run, _PROGRAM_OVERHEAD + _equations(run.trace(*leaves).jaxpr.jaxpr))
    with _lock:
        while _programs and program.size + sum(kept.size for kept in _programs.values()) > MOST_EQUATIONS:
            _programs.popitem(last=False)
        _programs[key] = program
    return run


def _equations(jaxpr: Jaxpr) -> int:
    return len(jaxpr.eqns) + sum(map(_equations, subjaxprs(jaxpr)))


def numpy_or_jit(*static: str) -> Callable[[F], F]:
    """`jit`, for a function that is written against `namespace`. On NumPy arrays it just runs, and compiles nothing."""

    def decorate(function: F) -> F:
        compiled, quiet = jit(*static)(function), np.errstate(all="ignore")(function)

        @functools.wraps(function)
        def wrapped(*args: Any, **options: Any) -> Any:
            return (quiet if is_numpy((args, options)) else compiled)(*args, **options)

        return wrapped  # type: ignore[return-value]

    return decorate


def prepare(stage: Callable[..., T], *arrays: PyTree, **options: Hashable) -> T:
    """Run a stage of a constructor: at once and in the data's own type, unless some of it is traced."""
    if is_concrete(arrays):
        with immediately():
            return full_precision(stage)(*arrays, **options)
    return _traced_stage(stage, tuple(options.items()), arrays)


@jit("stage", "options")
def _traced_stage(stage: Callable[..., T], options: tuple[tuple[str, Hashable], ...], arrays: PyTree) -> T:
    return stage(*narrowed(arrays), **dict(options))
