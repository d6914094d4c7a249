"""The benchmark's flags that choose its workloads."""

import argparse
import re
import sys
from collections.abc import Callable
from dataclasses import replace

import torch

from freenorm._bench.baselines.attention import MAX_BATCH
from freenorm._bench.suites import OPERATIONS, SUITES
from freenorm._bench.workloads.attention import Gdpa
from freenorm._bench.workloads.workload import NORMS, Workload

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
CUSTOM = "custom"  # The suite of the shapes that --shape gives.

# The operations that each flag applies to.
_APPLIES: dict[str, Callable[[type[Workload]], bool]] = {
    "residual": lambda operation: operation.extras == "residual",
    "gain": lambda operation: operation.extras == "gain",
    "train": lambda operation: not operation.is_backward,
}


def _shape(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[1-9]\d*(x[1-9]\d*){1,2}", text):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not MxKxN, such as 8192x1024x2048, nor MxN, nor BxLxH"
        )
    return tuple(map(int, text.split("x")))


def _suite(text: str) -> str:
    if text not in SUITES:
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(SUITES)}")
    return text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("suites", nargs="*", type=_suite, help=f"any of {', '.join(SUITES)}; by default, all")
    add(
        "--shape",
        type=_shape,
        action="append",
        default=[],
        metavar="MxKxN",
        help="your own; MxN for norm and norm_backward; BxLxH for attention: B sequences of 1 to L"
        " queries, with H heads of 128 and 128 keys",
    )
    add("--norm", choices=NORMS, help="only this norm, or attention's pre-norm; by default, both")
    add("--operation", choices=OPERATIONS, help="for --shape; by default, linear_norm")
    add("--residual", action="store_true", help="add a residual stream and a gain")
    add(
        "--gain",
        action="store_true",
        help="give norm_linear a gain, or the norms of norm_mlp or attention their parameters",
    )
    add("--train", action="store_true", help="time the forward and backward passes together")
    add("--dtype", choices=DTYPES, default="bf16")


def _custom(arguments: argparse.Namespace) -> list[Workload]:
    for flag in ("operation", *_APPLIES):
        if getattr(arguments, flag) and not arguments.shape:
            sys.exit(f"bench: --{flag} applies only to --shape")
    operation = OPERATIONS[arguments.operation or "linear_norm"]
    for flag, applies in _APPLIES.items():
        if getattr(arguments, flag) and not applies(operation):
            names = ", ".join(name for name, other in OPERATIONS.items() if applies(other))
            sys.exit(f"bench: --{flag} applies only to --operation {names}")
    form = operation.shape_form
    for shape in arguments.shape:
        text = "x".join(map(str, shape))
        if len(shape) != len(form.split("x")):
            sys.exit(f"bench: --shape {text} is not {form}, as {operation.operation} needs")
        if issubclass(operation, Gdpa) and shape[0] > MAX_BATCH:
            sys.exit(f"bench: --shape {text} has B above {MAX_BATCH}, the Triton baseline's limit")
    has_extras = arguments.residual or arguments.gain
    return [
        replace(workload, trains=arguments.train)
        for shape in arguments.shape
        for workload in operation.of_shape(shape, has_extras)
    ]


def select(arguments: argparse.Namespace) -> list[tuple[str, Workload]]:
    """Each workload to run, with the name of its suite."""
    names = arguments.suites or ([] if arguments.shape else list(SUITES))
    chosen = [(name, workload) for name in names for workload in SUITES[name]]
    chosen += [(CUSTOM, workload) for workload in _custom(arguments)]
    selected = [
        (name, replace(workload, dtype=DTYPES[arguments.dtype]))
        for name, workload in chosen
        if arguments.norm in (None, workload.norm)
    ]
    if not selected:
        sys.exit(f"bench: --norm is {arguments.norm}, and none of the chosen cases has that norm")
    return selected
