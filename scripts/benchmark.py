"""Time jaxloo beside its peers, and check that their answers agree.

    python scripts/benchmark.py [ROW ...] [--list] [--repeats N] [--no-peers] [--gpu] [--scale FACTOR]

Each side of each row runs in a fresh process, from float64 NumPy arrays to the answer, set-up included.
The first call is reported alone; the time is the best of the calls after it. Memory is the rise in the
resident size during one more call. Peers come from the `benchmark` extra, and from R with mgcv if `Rscript`
is on the PATH. A missing peer is reported as missing.
The GPU rows start with their data on the device, report that device's peak memory beyond the data, and fail if
a peer is missing.
The rows sparse, deblur and stream take minutes, and run only if they are named.
"""

import argparse
import contextlib
import gc
import json
import os
import subprocess
import sys
import threading
import time

import jax
import numpy as np
import psutil
from benchmark_floors import floors, rates
from benchmark_large import GPU_ROWS, LARGE_ROWS
from benchmark_rows import ROWS as USUAL_ROWS
from benchmark_rows import MissingPeer, Timed

ROWS = USUAL_ROWS | LARGE_ROWS | GPU_ROWS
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
    """Run in the child process."""
    row = ROWS[name]
    try:
        call = getattr(row, side)(*row.data(np.random.default_rng(0)))
        held = device_memory("bytes_in_use") if name in GPU_ROWS and side == "ours" else None
        with watching_memory() as sizes:
            answer, first = timed(call)
    except (ModuleNotFoundError, MissingPeer) as error:
        return {"missing": str(error)}
    times = []
    if first < (LONGEST_REPEATED_GPU if name in GPU_ROWS else LONGEST_REPEATED):
        while sum(times) < 12 and (len(times) < repeats or (len(times) < 200 and sum(times) < 0.5)):
            times.append(timed(call).seconds)
        if side == "ours" and held is None:
            with watching_memory() as sizes:
                timed(call)
    best = first if row.first_call else min(times or [first])
    peak = max(sizes) - sizes[0] if held is None else device_memory("peak_bytes_in_use") - held
    device = jax.local_devices()[0].device_kind if side == "ours" else None
    return {"first": first, "best": best, "peak": peak, "device": device, "answer": np.ravel(answer).tolist()}


def in_new_process(name, side, repeats):
    environment = {k: v for k, v in os.environ.items() if k not in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")}
    if side == "peer" and ROWS[name].peer_on_cpu:
        environment["JAX_PLATFORMS"] = "cpu"
    elif side == "peer" and name in GPU_ROWS:
        environment["SCIPY_ARRAY_API"] = "1"  # read when SciPy is imported
    command = [sys.executable, __file__, name, "--side", side, "--repeats", str(repeats)]
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    return json.loads(output.splitlines()[-1])


def seconds(value):
    return f"{value:.3g} s" if value >= 0.1 else f"{1000 * value:.3g} ms"


def compare(name, options):
    """A row's cells, and whether it passed."""
    row, ours = ROWS[name], in_new_process(name, "ours", options.repeats)
    label = f"{name} on {ours['device']}" if name in GPU_ROWS else name
    cells = [label, seconds(ours["best"]), seconds(ours["first"]), "", f"{ours['peak']:.0f}"]
    if floor := floors().get(name):
        cells[3] = f"{ours['best'] / floor.seconds():.1f}×"
        cells[4] += f" ({floor.copies * floor.memory * 8e-6:.0f})" if floor.memory else ""
    if row.peer is None or options.no_peers:
        answers = " ".join(f"{value:.5g}" for value in ours["answer"][:6])
        return [*cells, "", "", answers], not np.isnan(ours["answer"]).any()
    if "missing" in (peer := in_new_process(name, "peer", options.repeats)):
        return [*cells, f"missing: {peer['missing']}", "", ""], name not in GPU_ROWS
    agrees, remark = row.compare(np.array(ours["answer"]), np.array(peer["answer"]))
    return [*cells, seconds(peer["best"]), f"{peer['best'] / ours['best']:.3g}×", remark], agrees


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW")
    parser.add_argument("--list", action="store_true")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--gpu", action="store_true", help="run the rows meant for an accelerator")
    parser.add_argument("--scale", default="1", help="multiply the number of rows, and a GPU row's width by its root")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"unknown rows {sorted(unknown)}; see --list")
    if options.list:
        print(*(f"{name:25} {row.work}" for name, row in (GPU_ROWS if options.gpu else ROWS).items()), sep="\n")
        return 0
    if options.side:
        print(json.dumps(measure(options.rows[0], options.side, options.repeats)))
        return 0

    os.environ["JAXLOO_BENCHMARK_SCALE"] = options.scale
    names = options.rows or list(GPU_ROWS if options.gpu else USUAL_ROWS)
    if set(names) - set(GPU_ROWS):
        print(f"Products run at {rates()[0] / 1e9:.0f} GFLOP/s, and memory is read at {rates()[1] * 8e-9:.0f} GB/s.\n")
    print(
        "| row | jaxloo | first call | over floor | memory (limit), MB | peer | ratio | answers |\n" + "|---" * 8 + "|"
    )
    failures = 0
    for name in names:
        try:
            cells, passed = compare(name, options)
        except subprocess.CalledProcessError as error:
            cells, passed = [name, *[""] * 6, f"exit status {error.returncode}"], False
        failures += not passed
        print("|", " | ".join(cells), "|" if passed else "FAIL |", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
