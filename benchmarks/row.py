"""What a row is, and what rows of every topic use."""

import functools
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np


class MissingPeer(Exception):
    pass


class Timed(NamedTuple):
    """From a peer that keeps its own clock."""

    answer: np.ndarray
    seconds: float


def scaled(rows):
    return round(rows * float(os.environ.get("JAXLOO_BENCHMARK_SCALE", 1)))


def same(ours, theirs, allowed=1e-6):
    gap = np.max(np.abs(ours / theirs - 1))
    return gap < allowed, f"differ by {gap:.0e}"


def no_worse(ours, theirs, allowed=2e-4):
    excess = np.max(ours / theirs - 1)
    return excess <= allowed, f"score {excess:+.0e}"


def as_good(ours, theirs):
    """For errors on new data."""
    return no_worse(ours, theirs, allowed=5e-3)


def then(work, answer):
    """A call that times `work()`, but not `answer` of its result."""

    def call():
        start = time.perf_counter()
        result = jax.block_until_ready(work())
        seconds = time.perf_counter() - start
        return Timed(np.asarray(answer(result)), seconds)

    return call


class Row(NamedTuple):
    """`data` takes a random generator. Each side takes what it returns, and gives the call to time."""

    work: str
    data: Callable
    ours: Callable
    peer: Callable | None = None
    compare: Callable = same
    first_call: bool = False  # whether only the first call counts
    peer_on_cpu: bool = False
    wording: str = ""  # a format for the answers of a row with no peer


def in_r(setup, timed, answer, **arrays):
    """A call that runs R code on the arrays, and times only the `timed` part."""
    if (
        not shutil.which("Rscript")
        or subprocess.run(["Rscript", "-e", "library(mgcv)"], capture_output=True).returncode
    ):
        raise MissingPeer("R with mgcv")

    def call():
        with tempfile.TemporaryDirectory() as folder:
            lines = ["suppressMessages(library(mgcv))"]
            for name, array in arrays.items():
                np.asarray(array, float).T.tofile(Path(folder, name))
                shape = ",".join(map(str, np.shape(array)))
                lines.append(f"{name} <- drop(array(readBin('{name}', 'double', {np.size(array)}), c({shape})))")
            lines += [
                setup,
                f"seconds <- system.time({{{timed}}})[[3]]",
                f"cat(format(c(seconds, {answer}), digits=15))",
            ]
            Path(folder, "peer.R").write_text("\n".join(lines))
            output = subprocess.run(["Rscript", "peer.R"], cwd=folder, stdout=subprocess.PIPE, text=True, check=True)
        seconds, *values = map(float, output.stdout.split())
        return Timed(np.array(values), seconds)

    return call


def x64(ours):
    """For rows that use JAX's transformations, which need the flag for float64."""

    def with_flag(*data):
        jax.config.update("jax_enable_x64", True)
        return ours(*data)

    return with_flag


def jitted(function):
    return x64(lambda *data: functools.partial(jax.jit(function), *data))
