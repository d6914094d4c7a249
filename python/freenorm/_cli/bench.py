"""Compare the operations with cuBLAS, Triton, PyTorch and torch.compile, in time and memory."""

import argparse
import json
import math
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

import freenorm
from freenorm._bench import memory, precompile, timing
from freenorm._bench.suites import ATTENTION_MEMORY, MEMORY_SUITES
from freenorm._bench.tables import (
    ATTENTION_TIMES,
    BYTES,
    LONG_ATTENTION_TIMES,
    PEAKS,
    TIMES,
    Row,
    Table,
)
from freenorm._bench.workloads.attention import AttentionWorkload
from freenorm._bench.workloads.gemm import GemmWorkload
from freenorm._bench.workloads.long_attention import LongAttention
from freenorm._bench.workloads.workload import Workload
from freenorm._cli import chart, selection
from freenorm._cli.info import why_no_gpu

DEFAULT_WORKERS = min(8, (os.cpu_count() or 1) // 2)
FEWEST_TO_PRECOMPILE = 3  # Starting a worker takes about as long as compiling two workloads.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    selection.add_arguments(parser)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument(
        "--chart", type=Path, metavar="FILE.svg", help="also draw the linear layers and MLPs here"
    )
    parser.add_argument(
        "--workers",
        type=int,
        default=DEFAULT_WORKERS,
        metavar="N",
        help="processes that compile the baselines beforehand, or 0; by default, %(default)s",
    )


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


def _time(bytes_per_microsecond: float, workload: Workload) -> Row:
    ways = workload.eager_ways() | workload.compiled_ways()
    times = timing.compare(ways, timing.input_sets(workload.make_inputs))
    return with_ratios(times, workload.least_bytes / bytes_per_microsecond, workload.trains)


def with_best_baseline(times: Row, flops: float) -> Row:
    ours = times["freenorm"]
    row = times | {"tflops": flops / ours / 1e6}
    if baselines := [time for name, time in times.items() if name != "freenorm"]:
        row["speedup"] = min(baselines) / ours
    return row


def _time_long(record_failure: Callable[[Mapping[str, str]], None], workload: Workload) -> Row:
    """Which kernels PyTorch has depends on the GPU and the build, so a baseline may fail."""
    assert isinstance(workload, LongAttention)
    sets = timing.input_sets(workload.make_inputs)
    ways = workload.eager_ways()
    for name, way in workload.compiled_ways().items():
        try:
            way(sets[0])
        except Exception as error:
            case = f"{workload.operation}/{workload}{' (training)' * workload.trains}"
            record_failure({f"{name} on {case}": f"{type(error).__name__}: {error}"})
        else:
            ways[name] = way
    return with_best_baseline(timing.compare(ways, sets), workload.flops)


def _table(workload: Workload) -> Table:
    if isinstance(workload, LongAttention):
        return LONG_ATTENTION_TIMES
    return ATTENTION_TIMES if isinstance(workload, AttentionWorkload) else TIMES


def _tabulate(
    table: Table,
    workloads: Mapping[str, Workload],
    measure: Callable[[Workload], Row],
    record: Callable[[Mapping[str, Row]], None],
) -> None:
    """Records after every row, so that a run that is cut short loses little."""
    width = max(map(len, workloads))
    print(" " * (width + 9) + table.header())
    rows: dict[str, Row] = {}
    for index, (name, workload) in enumerate(workloads.items(), 1):
        # The label comes first, and shows the progress while Inductor compiles.
        print(f"{f'{index}/{len(workloads)}':>7}  {name:{width}}", end="", flush=True)
        torch.compiler.reset()
        try:
            rows[name] = measure(workload)
        except torch.OutOfMemoryError:
            sys.exit(f"\nbench: {name} and its baselines do not fit in this GPU's memory")
        torch.cuda.empty_cache()
        print(table.line(rows[name]), flush=True)
        record(rows)
    for suite in dict.fromkeys(name.split("/")[0] for name in rows):
        members = [row for name, row in rows.items() if name.startswith(f"{suite}/")]
        print(f"{suite}, {table.summary(members)}")
    print(table.legend)


def _check(arguments: argparse.Namespace, selected: Sequence[tuple[str, Workload]]) -> None:
    if arguments.json and (arguments.json.is_dir() or not arguments.json.parent.is_dir()):
        sys.exit(f"bench: --json is {arguments.json}; expected a file in a folder that exists")
    if arguments.chart:
        if reason := chart.why_not_drawable("--chart", arguments.chart):
            sys.exit(f"bench: {reason}")
        timed = [each for suite, each in selected if suite not in MEMORY_SUITES]
        if not any(isinstance(each, GemmWorkload) for each in timed):
            sys.exit("bench: --chart needs a case that times a linear layer or an MLP")
    if arguments.workers < 0:
        sys.exit(f"bench: --workers is {arguments.workers}; expected 0 or more")
    if not torch.cuda.is_available():
        sys.exit(f"bench: needs a GPU, and {why_no_gpu()}")


def run(arguments: argparse.Namespace) -> None:
    selected = selection.select(arguments)
    _check(arguments, selected)
    if arguments.workers > 1 and len(selected) >= FEWEST_TO_PRECOMPILE:
        print(f"Compiling the baselines of {len(selected)} cases.", flush=True)
        if failures := precompile.fill_cache([each for _, each in selected], arguments.workers):
            print(f"{failures} failed, and will be compiled in their turn.")

    report: dict[str, Any] = {
        "gpu": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "freenorm": freenorm.__version__,
        "dtype": arguments.dtype,
        "cases": {},
    }

    def record(key: str, rows: Mapping[str, object]) -> None:
        report.setdefault(key, {}).update(rows)
        if arguments.json:
            arguments.json.write_text(json.dumps(report, indent=1) + "\n")

    timed = {f"{suite}/{each}": each for suite, each in selected if suite not in MEMORY_SUITES}
    if timed:
        bandwidth = timing.copy_bytes_per_microsecond()
        title = f"{report['gpu']}, copy {bandwidth / 1e6:.2f} TB/s, {arguments.dtype}, times in us"
        for table, time in (
            (TIMES, partial(_time, bandwidth)),
            (ATTENTION_TIMES, partial(_time, bandwidth)),
            (LONG_ATTENTION_TIMES, partial(_time_long, partial(record, "failures"))),
        ):
            if members := {name: each for name, each in timed.items() if _table(each) is table}:
                print(f"\n{title}")
                _tabulate(table, members, time, partial(record, "cases"))
        for baseline, message in report.get("failures", {}).items():
            print(f"\n{baseline} failed, and is left blank. {message.splitlines()[0]}")
    for suites, table, title, measure, key in (
        (MEMORY_SUITES, BYTES, "bytes saved for the backward pass", memory.compare, "saved_bytes"),
        ((ATTENTION_MEMORY,), PEAKS, "peak bytes of a step", memory.compare_peaks, "peak_bytes"),
    ):
        named = {f"{suite}/{it.operation}/{it}": it for suite, it in selected if suite in suites}
        if named:
            print(f"\n{report['gpu']}, {arguments.dtype}, {title}")
            _tabulate(table, named, measure, partial(record, key))
    if arguments.chart:
        chart.write(chart.results_of(report), arguments.chart)
