"""Compare the operations with cuBLAS, Triton, PyTorch and torch.compile, in time and memory."""

import argparse
import math
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from freenorm._bench import memory, precompile, tables, timing
from freenorm._bench.report import Report, add_json_argument
from freenorm._bench.suites import MEMORY_SUITES
from freenorm._bench.tables import Row, Table
from freenorm._bench.workloads.attention import Gdpa
from freenorm._bench.workloads.gemm import GemmWorkload
from freenorm._bench.workloads.workload import Workload
from freenorm._cli import chart, selection

FEWEST_TO_PRECOMPILE = 3  # Starting a worker takes about as long as compiling two workloads.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    selection.add_arguments(parser)
    add_json_argument(parser)
    parser.add_argument(
        "--chart", type=Path, metavar="FILE.svg", help="also draw the linear layers and MLPs here"
    )
    precompile.add_workers_argument(parser)


def with_ratios(times: Row, memory_floor: float, trains: bool = False) -> Row:
    ours = times["freenorm"]
    floor = max(times.get("matmul", 0), memory_floor)
    apart = times["matmul"] + times["norm"] if "norm" in times else math.inf
    unfused = min(times.get("eager", math.inf), times.get("compiled", math.inf), apart)
    row = times | {"floor": floor, "of_floor": floor / ours}
    if unfused < math.inf:
        row["speedup"] = unfused / ours
    if "triton" in times:
        row["vs_triton"] = times["triton"] / ours
    if "norm" in times:
        row["hidden"] = (unfused - ours) / times["norm"]
    if trains and "compiled" in times:
        row["vs_compiled"] = times["compiled"] / ours
    return row


def with_best_baseline(times: Row, flops: float) -> Row:
    ours = times["freenorm"]
    row = times | {"tflops": flops / ours / 1e6}
    if baselines := [time for name, time in times.items() if name != "freenorm"]:
        row["speedup"] = min(baselines) / ours
    return row


def _time(report: Report, bytes_per_microsecond: float, workload: Workload) -> Row:
    sets = timing.input_sets(workload.make_inputs)
    ways = workload.eager_ways()
    if not (isinstance(workload, Gdpa) and workload.has_long_keys):
        times = timing.compare(ways | workload.compiled_ways(), sets)
        least_bytes = workload.least_elements() * workload.dtype.itemsize
        return with_ratios(times, least_bytes / bytes_per_microsecond, workload.trains)
    # Which attention kernels PyTorch has depends on the GPU and the build, so a baseline may fail.
    for name, way in workload.compiled_ways().items():
        try:
            way(sets[0])
            ways[name] = way
        except Exception as error:
            case = f"{workload.operation}/{workload}{' (training)' * workload.trains}"
            report.record(f"{name} on {case}", f"{type(error).__name__}: {error}", "failures")
    return with_best_baseline(timing.compare(ways, sets), workload.flops)


def _table(workload: Workload) -> Table:
    if not isinstance(workload, Gdpa):
        return tables.TIMES
    return tables.LONG_ATTENTION_TIMES if workload.has_long_keys else tables.ATTENTION_TIMES


def _tabulate(
    report: Report, table: Table, measure: Callable[[Workload], Row], cases: dict[str, Workload]
) -> None:
    def afresh(workload: Workload) -> Row:
        torch.compiler.reset()  # Or the cases would reach Dynamo's limit on recompiling a function.
        return measure(workload)

    report.tabulate(table, {name: partial(afresh, each) for name, each in cases.items()})


def run(arguments: argparse.Namespace) -> None:
    selected = selection.select(arguments)
    timed = {f"{suite}/{each}": each for suite, each in selected if suite not in MEMORY_SUITES}
    counted = {f"{s}/{each.operation}/{each}": each for s, each in selected if s in MEMORY_SUITES}
    if arguments.chart:
        if reason := chart.why_not_drawable("--chart", arguments.chart):
            sys.exit(f"bench: {reason}")
        if not any(isinstance(each, GemmWorkload) for each in timed.values()):
            sys.exit("bench: --chart needs a case that times a linear layer or an MLP")
    if arguments.workers < 0:
        sys.exit(f"bench: --workers is {arguments.workers}; expected 0 or more")
    report = Report("bench", arguments.json, arguments.dtype)
    if arguments.workers > 1 and len(selected) >= FEWEST_TO_PRECOMPILE:
        print(f"Compiling the baselines of {len(selected)} cases.", flush=True)
        if failures := precompile.fill_cache([each for _, each in selected], arguments.workers):
            print(f"{failures} failed, and will be compiled in their turn.")

    if timed:
        bandwidth = timing.copy_bytes_per_microsecond()
        title = f"copy {bandwidth / 1e6:.2f} TB/s, times in us"
        time = partial(_time, report, bandwidth)
        for table in (tables.TIMES, tables.ATTENTION_TIMES, tables.LONG_ATTENTION_TIMES):
            members = {name: each for name, each in timed.items() if _table(each) is table}
            _tabulate(report, table._replace(title=title), time, members)
        for baseline, message in report.contents.get("failures", {}).items():
            print(f"\n{baseline} failed, and is left blank. {message.splitlines()[0]}")
    _tabulate(report, tables.BYTES, memory.compare, counted)
    attention = {name: each for name, each in counted.items() if name.startswith("attention")}
    _tabulate(report, tables.PEAKS, memory.compare_peaks, attention)
    if arguments.chart:
        chart.write(*chart.results_of(report.contents), arguments.chart)
