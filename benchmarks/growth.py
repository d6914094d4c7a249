"""Compares the time and the peak memory of calls with those of calls on ten times the rows.

Needs a GPU, with room for calls of some tens of GB. Exits with 1 if either grows faster than
the rows do.
"""

import argparse
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from freenorm._bench import memory, timing
from freenorm._bench.report import Report
from freenorm._bench.suites import SUITES
from freenorm._bench.tables import Row, Table
from freenorm._bench.workloads.attention import Gdpa
from freenorm._bench.workloads.rows import RowWorkload
from freenorm._bench.workloads.workload import Workload
from freenorm._plan import forced

FACTOR = 10
TOLERANCE = 1.15  # Times vary that much with the GPU's power limit.
ROUNDS = 3

# The first case of each suite is run. Those cases have every operation, in both directions.
SUITE_NAMES = (
    *("ads", "llm", "pre_ads", "pre_llm", "back_ads", "train", "pre_train", "mlp", "mlp_train"),
    *("norm", "norm_backward", "attention", "attention_train"),
    *("attention_long", "attention_long_train"),
)
TABLE = Table(
    dict.fromkeys(("time", "tenfold_time", "peak", "tenfold_peak"), "14.1f")
    | dict.fromkeys(("time_growth", "peak_growth"), "13.2f"),
    (),
    "\nPeaks are in MiB, with the results and without the inputs.",
)


def tenfold(workload: Workload) -> Workload:
    if isinstance(workload, Gdpa):
        return replace(workload, batch=FACTOR * workload.batch)
    assert isinstance(workload, RowWorkload)
    return replace(workload, m=FACTOR * workload.m)


def cases() -> Iterator[tuple[str, Workload, str]]:
    """Each workload, with its name and path. Unfused attention is PyTorch's, so it is left out."""
    for suite in SUITE_NAMES:
        workload = SUITES[suite][0]
        yield suite, workload, "fastest"
        if isinstance(workload, RowWorkload) and workload.has_gemm:
            yield f"{suite}, unfused", workload, "unfused"


def measure(workload: Workload, path: str, device: str = "cuda") -> Row:
    row = {}
    with forced(path), forced(path, backward=True):
        for size, each in (("", workload), ("tenfold_", tenfold(workload))):
            call = each.eager_ways()["freenorm"]
            sets = timing.input_sets(partial(each.make_inputs, device))
            row[f"{size}time"] = timing.compare({"freenorm": call}, sets, ROUNDS)["freenorm"]
            row[f"{size}peak"] = memory.peak_bytes(partial(call, sets[0])) / 2**20
    return row | {f"{name}_growth": row[f"tenfold_{name}"] / row[name] for name in ("time", "peak")}


def is_linear(row: Row) -> bool:
    return max(row["time_growth"], row["peak_growth"]) <= FACTOR * TOLERANCE


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    jobs = {name: partial(measure, workload, path) for name, workload, path in cases()}
    rows = Report("growth").tabulate(TABLE, jobs)
    if failures := [name for name, row in rows.items() if not is_linear(row)]:
        sys.exit(f"growth: over {FACTOR * TOLERANCE:g} times in {'; '.join(failures)}")


if __name__ == "__main__":
    main()
