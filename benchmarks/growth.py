"""Compares the time and the peak memory of calls with those of calls on ten times the rows.

Needs a GPU, with room for calls of some tens of GB. Exits with 1 if either grows faster than
the rows do.
"""

import argparse
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from freenorm._bench import memory, timing
from freenorm._bench.suites import SUITES
from freenorm._bench.tables import Row, Table
from freenorm._bench.workloads.attention import AttentionWorkload
from freenorm._bench.workloads.rows import RowWorkload
from freenorm._bench.workloads.workload import Workload
from freenorm._cli.info import why_no_gpu
from freenorm._plan import forced

FACTOR = 10
TOLERANCE = 1.15  # Times vary that much with the GPU's power limit.
ROUNDS = 3

# The first case of each is run. Together they have every operation, in both directions.
SUITE_NAMES = (
    *("ads", "llm", "pre_ads", "pre_llm", "back_ads", "train", "pre_train", "mlp", "mlp_train"),
    *("norm", "norm_backward", "attention", "attention_train"),
    *("attention_long", "attention_long_train"),
)
TABLE = Table(
    dict.fromkeys(("time", "tenfold_time", "peak", "tenfold_peak"), "14.1f"),
    ("time_growth", "peak_growth"),
    "\nTimes are in us. Peaks are in MiB, with the results and without the inputs.",
)


def tenfold(workload: Workload) -> Workload:
    if isinstance(workload, AttentionWorkload):
        return replace(workload, batch=FACTOR * workload.batch)
    assert isinstance(workload, RowWorkload)
    return replace(workload, m=FACTOR * workload.m)


def cases() -> Iterator[tuple[str, Workload, str]]:
    """Each with its name and its path. Unfused attention is PyTorch's, so it is left out."""
    for suite in SUITE_NAMES:
        workload = SUITES[suite][0]
        yield suite, workload, "fastest"
        if isinstance(workload, RowWorkload) and workload.has_gemm:
            yield f"{suite}, unfused", workload, "unfused"


def time_and_peak(workload: Workload, device: str) -> tuple[float, float]:
    call = workload.eager_ways()["freenorm"]
    sets = timing.input_sets(partial(workload.make_inputs, device))
    time = timing.compare({"freenorm": call}, sets, ROUNDS)["freenorm"]
    return time, memory.peak_bytes(partial(call, sets[0])) / 2**20


def measure(workload: Workload, path: str, device: str = "cuda") -> Row:
    with forced(path), forced(path, backward=True):
        time, peak = time_and_peak(workload, device)
        tenfold_time, tenfold_peak = time_and_peak(tenfold(workload), device)
    return {
        "time": time,
        "tenfold_time": tenfold_time,
        "peak": peak,
        "tenfold_peak": tenfold_peak,
        "time_growth": tenfold_time / time,
        "peak_growth": tenfold_peak / peak,
    }


def is_linear(row: Row) -> bool:
    return max(row["time_growth"], row["peak_growth"]) <= FACTOR * TOLERANCE


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    if not torch.cuda.is_available():
        sys.exit(f"growth: needs a GPU, and {why_no_gpu()}")
    print(f"{torch.cuda.get_device_name()}\n{'':22}{TABLE.header()}")
    failures = []
    for name, workload, path in cases():
        row = measure(workload, path)
        torch.cuda.empty_cache()
        print(f"{name:22}{TABLE.line(row)}", flush=True)
        failures += [] if is_linear(row) else [name]
    print(TABLE.legend)
    if failures:
        sys.exit(f"growth: over {FACTOR * TOLERANCE:g} times in {'; '.join(failures)}")


if __name__ == "__main__":
    main()
