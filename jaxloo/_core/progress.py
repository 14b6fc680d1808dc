"""Progress bars. tqdm is an extra, so it is loaded only when one is asked for."""

import contextlib
import importlib
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxloo._core.tree import is_numpy

# Compiled code finds its bar by number, so that a new bar compiles nothing.
_open_bars: dict[int, Any] = {}
_numbers = itertools.count()


@contextlib.contextmanager
def progress_bar(wanted: bool, **options: Any) -> Iterator[Any]:
    """A tqdm bar, or None."""
    if not wanted:
        yield None
        return
    with importlib.import_module("tqdm.auto").tqdm(**options) as bar:
        yield bar


@contextlib.contextmanager
def step_counter(wanted: bool) -> Iterator[Array | None]:
    """The number of a new bar for `count_step`, or None."""
    with progress_bar(wanted, desc="tuning", unit="step") as bar:
        if bar is None:
            yield None
            return
        _open_bars[number := next(_numbers)] = bar
        try:
            yield np.int32(number)  # type: ignore[misc]
            jax.effects_barrier()
        finally:
            del _open_bars[number]


def count_step(number: Array | None, score: Array) -> None:
    if number is not None and is_numpy(score):
        _advance(number, score)
    elif number is not None:
        jax.debug.callback(_advance, number, score)


def _advance(number: Array, score: Array) -> None:
    if (bar := _open_bars.get(int(number))) is not None:
        bar.set_postfix_str(f"score {float(score):.6g}", refresh=False)
        bar.update()
