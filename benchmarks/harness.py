"""Timing one side of a row, in a process of its own."""

import contextlib
import gc
import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import jax
import numpy as np
import psutil

from benchmarks.row import MissingPeer, Timed
from benchmarks.rows import ROWS, gpu

LONGEST_REPEATED = 30  # seconds; a longer first call is the only one
LONGEST_REPEATED_GPU = 120  # compiling is a larger share there


@contextlib.contextmanager
def watching_memory():
    """Gives a list that fills with the process's resident size, in MB."""
    gc.collect()  # which also makes JAX release the NumPy memory that it has finished with
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss / 1e6]

    def watch():
        while not done.wait(0.005):
            sizes.append(process.memory_info().rss / 1e6)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield sizes
    finally:
        done.set()


def device_memory(name):
    """One of the accelerator's counts of bytes, in MB, or None on a CPU."""
    counts = jax.local_devices()[0].memory_stats()
    return counts[name] / 1e6 if counts else None


def timed(call):
    """The clock stops once the answer has reached the host."""
    start = time.perf_counter()
    result = call()
    return result if isinstance(result, Timed) else Timed(np.asarray(result), time.perf_counter() - start)


def measure(name, side, repeats):
    """Run in the child process. With no repeats, the first call is the only one."""
    row = ROWS[name]
    try:
        call = getattr(row, side)(*row.data(np.random.default_rng(0)))
        held = device_memory("bytes_in_use") if name in gpu.ROWS and side == "ours" else None
        with watching_memory() as sizes:
            answer, first = timed(call)
    except (ModuleNotFoundError, MissingPeer) as error:
        return {"missing": str(error)}
    times = []
    if repeats and not row.first_call and first < (LONGEST_REPEATED_GPU if name in gpu.ROWS else LONGEST_REPEATED):
        while sum(times) < 12 and (len(times) < repeats or (len(times) < 200 and sum(times) < 0.5)):
            times.append(timed(call).seconds)
        if side == "ours" and held is None:
            with watching_memory() as sizes:
                timed(call)
    best = min(times or [first])
    peak = max(sizes) - sizes[0] if held is None else device_memory("peak_bytes_in_use") - held
    device = jax.local_devices()[0].device_kind if side == "ours" else None
    return {"first": first, "best": best, "peak": peak, "device": device, "answer": np.ravel(answer).tolist()}


def in_new_process(name, side, repeats):
    environment = {k: v for k, v in os.environ.items() if k not in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")}
    environment["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    if side == "peer" and ROWS[name].peer_on_cpu:
        environment["JAX_PLATFORMS"] = "cpu"
    elif side == "peer" and name in gpu.ROWS:
        environment["SCIPY_ARRAY_API"] = "1"  # read when SciPy is imported
    command = [sys.executable, "-m", "benchmarks", name, "--side", side, "--repeats", str(repeats)]
    root = Path(__file__).parents[1]
    output = subprocess.run(command, cwd=root, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    return json.loads(output.splitlines()[-1])
