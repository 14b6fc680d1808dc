"""Time jaxloo beside its peers, and check that their answers agree.

    python -m benchmarks [ROW ...] [--list] [--cold | --gpu] [--repeats N] [--no-peers] [--scale FACTOR]

Each side of each row runs in a fresh process, from float64 NumPy arrays to the answer, set-up included, with no
compilation cache on disk. The first call is reported alone; the time is the best of the calls after it. Memory is
the rise in the resident size during one more call. Peers come from the `benchmark` extra, and from R with mgcv if
`Rscript` is on the PATH. A missing peer is reported as missing.
--cold times only jaxloo's first call after the imports: in the rows made for that, and then in the warm rows, beside
their peers' best. Its unit U is the first call of a jitted optax.lbfgs loop on a quadratic.
The GPU rows start with their data on the device, report that device's peak memory beyond the data, and fail if
a peer is missing.
The rows sparse, deblur and stream take minutes, and run only if they are named.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys

import numpy as np

from benchmarks.floors import floors, rates
from benchmarks.harness import in_new_process, measure
from benchmarks.rows import ROWS, WARM_ROWS, cold, gpu

# The step rows' first calls are cold rows already, beside their peer's first call.
COLD_NAMES = [*cold.ROWS, *(name for name in WARM_ROWS if not name.startswith("step"))]
UNIT_READINGS = 3


def seconds(value):
    return f"{value:.3g} s" if value >= 0.1 else f"{1000 * value:.3g} ms"


def beside_peer(name, ours, options):
    """The cells for the peer's time, the ratio and the answers; and whether the row passed."""
    row = ROWS[name]
    if row.peer is None or options.no_peers:
        answers = row.wording.format(*ours["answer"]) or " ".join(f"{value:.5g}" for value in ours["answer"][:6])
        return ["", "", answers], not np.isnan(ours["answer"]).any()
    if "missing" in (peer := in_new_process(name, "peer", options.repeats)):
        return [f"missing: {peer['missing']}", "", ""], name not in gpu.ROWS
    agrees, remark = row.compare(np.array(ours["answer"]), np.array(peer["answer"]))
    return [seconds(peer["best"]), f"{peer['best'] / ours['best']:.3g}×", remark], agrees


def print_table(names, columns, cells, repeats, options):
    """`cells(name, ours)` gives a row's label and these columns. Returns whether every row passed."""
    columns, all_passed = ["row", *columns, "peer", "ratio", "answers"], True
    print("|", " | ".join(columns), "|\n" + "|---" * len(columns) + "|")
    for name in names:
        try:
            ours = in_new_process(name, "ours", repeats)
            comparison, passed = beside_peer(name, ours, options)
            line = [*cells(name, ours), *comparison]
        except subprocess.CalledProcessError as error:
            line, passed = [name, *[""] * (len(columns) - 2), f"exit status {error.returncode}"], False
        all_passed &= bool(passed)
        print("|", " | ".join(line), "|" if passed else "FAIL |", flush=True)
    return all_passed


def warm_table(names, options):
    def cells(name, ours):
        label = f"{name} on {ours['device']}" if name in gpu.ROWS else name
        over_floor, memory = "", f"{ours['peak']:.0f}"
        if floor := floors().get(name):
            over_floor = f"{ours['best'] / floor.seconds():.1f}×"
            memory += f" ({floor.copies * floor.memory * 8e-6:.0f})" if floor.memory else ""
        return [label, seconds(ours["best"]), seconds(ours["first"]), over_floor, memory]

    if set(names) - set(gpu.ROWS):
        print(f"Products run at {rates()[0] / 1e9:.0f} GFLOP/s, and memory is read at {rates()[1] * 8e-9:.0f} GB/s.\n")
    columns = ["jaxloo", "first call", "over floor", "memory (limit), MB"]
    return print_table(names, columns, cells, options.repeats, options)


def cold_table(names, options):
    def cells(name, ours):
        return [name, seconds(ours["first"]), f"{ours['first'] / unit:.2f} U"]

    unit = statistics.median(in_new_process(cold.UNIT, "peer", 0)["first"] for _ in range(UNIT_READINGS))
    print(f"U is {seconds(unit)}.\n")
    return print_table(names, ["first call", "in U"], cells, 0, options)


def main():
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("rows", nargs="*", metavar="ROW")
    parser.add_argument("--list", action="store_true")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--no-peers", action="store_true")
    table = parser.add_mutually_exclusive_group()
    table.add_argument("--cold", action="store_true", help="time first calls")
    table.add_argument("--gpu", action="store_true", help="run the rows meant for an accelerator")
    parser.add_argument("--scale", default="1", help="multiply the number of rows, and a GPU row's width by its root")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"unknown rows {sorted(unknown)}; see --list")
    chosen = gpu.ROWS if options.gpu else COLD_NAMES if options.cold else None
    if options.list:
        print(*(f"{name:25} {ROWS[name].work}" for name in chosen or ROWS), sep="\n")
        return 0
    if options.side:
        print(json.dumps(measure(options.rows[0], options.side, options.repeats)))
        return 0

    os.environ["JAXLOO_BENCHMARK_SCALE"] = options.scale
    passed = (cold_table if options.cold else warm_table)(options.rows or chosen or WARM_ROWS, options)
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
