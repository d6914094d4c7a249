"""Time the fused operations beside cuBLAS, eager PyTorch and torch.compile."""

import argparse
import json
import re
import statistics
import sys
from dataclasses import replace
from pathlib import Path

import torch

import freenorm
from freenorm._cli import timing
from freenorm._cli.info import why_no_gpu
from freenorm._cli.workloads import NORMS, OPERATIONS, SUITES, Workload

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
TIMES = ("matmul", "norm", "eager", "compiled", "floor", "freenorm")
RATIOS = ("speedup", "hidden", "of_floor")
LEGEND = """
floor     the larger of matmul and the least bytes at copy bandwidth
speedup   unfused / freenorm; unfused is the least of eager, compiled and matmul + norm
hidden    (unfused - freenorm) / norm: the share of the norm's time that fusion removed
of_floor  floor / freenorm"""

Row = dict[str, float]


def _shape(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[1-9]\d*x[1-9]\d*x[1-9]\d*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not MxKxN, such as 8192x1024x2048")
    return tuple(map(int, text.split("x")))


def _suite(text: str) -> str:
    if text not in SUITES:
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(SUITES)}")
    return text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("suites", nargs="*", type=_suite, help=f"any of {', '.join(SUITES)}; by default, all")
    add("--shape", type=_shape, action="append", default=[], metavar="MxKxN", help="your own")
    add("--norm", choices=NORMS, help="only this norm; by default, both")
    add("--operation", choices=OPERATIONS, help="for --shape; by default, linear_norm")
    add("--residual", action="store_true", help="give linear_norm a residual, a gain and the sum")
    add("--gain", action="store_true", help="give norm_linear a gain")
    add("--dtype", choices=DTYPES, default="bf16")
    add("--json", type=Path, metavar="FILE", help="also write the results here")


def select(arguments: argparse.Namespace) -> list[tuple[str, Workload]]:
    """Each workload to run, with the name of its suite."""
    for option in ("operation", "residual", "gain"):
        if getattr(arguments, option) and not arguments.shape:
            sys.exit(f"bench: --{option} applies only to --shape")
    operation = OPERATIONS[arguments.operation or "linear_norm"]
    for other in OPERATIONS.values():
        if other is not operation and getattr(arguments, other.extras):
            sys.exit(f"bench: --{other.extras} applies only to --operation {other.operation}")
    extras = getattr(arguments, operation.extras)
    names = arguments.suites or ([] if arguments.shape else list(SUITES))
    chosen = [(name, workload) for name in names for workload in SUITES[name]]
    for m, k, n in arguments.shape:
        chosen += [("custom", operation(norm, m, k, n, extras)) for norm in NORMS]
    return [
        (name, replace(workload, dtype=DTYPES[arguments.dtype]))
        for name, workload in chosen
        if arguments.norm in (None, workload.norm)
    ]


def with_ratios(times: Row, memory_floor: float) -> Row:
    ours = times["freenorm"]
    floor = max(times["matmul"], memory_floor)
    unfused = min(times["eager"], times["compiled"], times["matmul"] + times["norm"])
    hidden = (unfused - ours) / times["norm"]
    return times | {
        "floor": floor,
        "speedup": unfused / ours,
        "hidden": hidden,
        "of_floor": floor / ours,
    }


def _measure(workload: Workload, bytes_per_microsecond: float) -> Row:
    torch.compiler.reset()
    candidates: dict[str, timing.Candidate] = {
        "matmul": workload.matmul,
        "norm": torch.compile(workload.norm_alone, dynamic=False, fullgraph=True),
        "eager": workload.pytorch,
        "compiled": torch.compile(workload.pytorch, dynamic=False, fullgraph=True),
        "freenorm": workload.ours,
    }
    times = timing.compare(candidates, timing.input_sets(workload.make_inputs))
    torch.cuda.empty_cache()
    return with_ratios(times, workload.least_bytes / bytes_per_microsecond)


def _print_summaries(rows: dict[str, Row]) -> None:
    for suite in dict.fromkeys(name.split("/")[0] for name in rows):
        members = [row for name, row in rows.items() if name.startswith(f"{suite}/")]
        columns = {ratio: [row[ratio] for row in members] for ratio in RATIOS}
        cells = [
            f"{ratio} {statistics.mean(values):.2f} (worst {min(values):.2f})"
            for ratio, values in columns.items()
        ]
        print(f"{suite}, mean of {len(members)}: {', '.join(cells)}")


def run(arguments: argparse.Namespace) -> None:
    selected = select(arguments)
    if arguments.json and (arguments.json.is_dir() or not arguments.json.parent.is_dir()):
        sys.exit(f"bench: --json is {arguments.json}; expected a file in a folder that exists")
    if not torch.cuda.is_available():
        sys.exit(f"bench: needs a GPU, and {why_no_gpu()}")

    bandwidth = timing.copy_bytes_per_microsecond()
    rows: dict[str, Row] = {}
    report = {
        "gpu": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "freenorm": freenorm.__version__,
        "dtype": arguments.dtype,
        "cases": rows,
    }
    print(f"{report['gpu']}, copy {bandwidth / 1e6:.2f} TB/s, {arguments.dtype}, times in us")
    print(" " * 52 + "".join(f"{column:>9}" for column in TIMES + RATIOS))
    for index, (suite, workload) in enumerate(selected, 1):
        name = f"{suite}/{workload}"
        # The label comes first, and shows the progress while Inductor compiles.
        print(f"{f'{index}/{len(selected)}':>5}  {name:45}", end="", flush=True)
        try:
            row = rows[name] = _measure(workload, bandwidth)
        except torch.OutOfMemoryError:
            sys.exit(f"\nbench: {name} and its baselines do not fit in this GPU's memory")
        cells = [f"{row[c]:9.1f}" for c in TIMES] + [f"{row[c]:9.2f}" for c in RATIOS]
        print("".join(cells), flush=True)
        if arguments.json:
            arguments.json.write_text(json.dumps(report, indent=1) + "\n")
    _print_summaries(rows)
    print(LEGEND)
