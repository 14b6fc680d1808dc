"""Time jaxloo beside its peers, and check that their answers agree.

    python scripts/benchmark.py [ROW ...] [--list] [--repeats N] [--no-peers] [--gpu] [--scale FACTOR]

Each side of each row runs in a fresh process, from float64 NumPy arrays to the answer, set-up included.
The first call is reported alone; the time is the best of the calls after it. Peers come from the
`benchmark` extra, and from R with mgcv if `Rscript` is on the PATH. A missing peer is reported as missing.
The rows sparse, deblur and stream take minutes, and run only if they are named.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import time

import numpy as np
from benchmark_large import GPU_ROWS, LARGE_ROWS
from benchmark_rows import ROWS as USUAL_ROWS
from benchmark_rows import MissingPeer, Timed

ROWS = USUAL_ROWS | LARGE_ROWS | GPU_ROWS


def measure(name, side, repeats):
    """Run in the child process."""
    row = ROWS[name]
    try:
        call = getattr(row, side)(*row.data(np.random.default_rng(0)))
        before, times = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, []
        while len(times) <= repeats and sum(times) < 25 or (len(times) < 200 and sum(times[1:]) < 0.5):
            start = time.perf_counter()
            result = call()
            answer, seconds = result if isinstance(result, Timed) else (np.asarray(result), time.perf_counter() - start)
            times.append(seconds)
            if len(times) == 1:
                peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
            if sum(times) > 25:
                break
    except (ModuleNotFoundError, MissingPeer) as error:
        return {"missing": str(error)}
    best = times[0] if row.first_call else min(times[1:] or times)
    return {"first": times[0], "best": best, "peak": peak / 1024, "answer": np.ravel(answer).tolist()}


def in_new_process(name, side, repeats):
    environment = {k: v for k, v in os.environ.items() if k not in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")}
    if side == "peer" and ROWS[name].peer_on_cpu:
        environment["JAX_PLATFORMS"] = "cpu"
    command = [sys.executable, __file__, name, "--side", side, "--repeats", str(repeats)]
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    return json.loads(output.splitlines()[-1])


def seconds(value):
    return f"{value:.3g} s" if value >= 0.1 else f"{1000 * value:.3g} ms"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW")
    parser.add_argument("--list", action="store_true")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--gpu", action="store_true", help="run the rows meant for an accelerator")
    parser.add_argument("--scale", default="1", help="multiply the number of rows")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"unknown rows {sorted(unknown)}; see --list")
    if options.list:
        print(*(f"{name:16} {row.work}" for name, row in ROWS.items()), sep="\n")
        return 0
    if options.side:
        print(json.dumps(measure(options.rows[0], options.side, options.repeats)))
        return 0

    os.environ["JAXLOO_BENCHMARK_SCALE"] = options.scale
    print("| row | jaxloo | first call | added memory | peer | ratio | answers |\n|---|---|---|---|---|---|---|")
    disagreements = 0
    for name in options.rows or (GPU_ROWS if options.gpu else USUAL_ROWS):
        row, ours = ROWS[name], in_new_process(name, "ours", options.repeats)
        cells = [name, seconds(ours["best"]), seconds(ours["first"]), f"{ours['peak']:.0f} MB"]
        if row.peer is None or options.no_peers:
            cells += ["", "", " ".join(f"{value:.5g}" for value in ours["answer"][:6])]
        elif "missing" in (peer := in_new_process(name, "peer", options.repeats)):
            cells += [f"missing: {peer['missing']}", "", ""]
        else:
            agrees, remark = row.compare(np.array(ours["answer"]), np.array(peer["answer"]))
            disagreements += not agrees
            cells += [
                seconds(peer["best"]),
                f"{peer['best'] / ours['best']:.3g}×",
                remark + ("" if agrees else " FAIL"),
            ]
        print("|", " | ".join(cells), "|", flush=True)
    return int(disagreements > 0)


if __name__ == "__main__":
    sys.exit(main())
