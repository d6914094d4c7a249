"""Run each fused operation beside PyTorch, and print the plan, the errors and the times."""

import argparse

import torch

from freenorm._cli import timing
from freenorm._cli.gemm_workloads import (
    LinearNorm,
    LinearNormBackward,
    LinearNormLinear,
    NormLinear,
)
from freenorm._cli.info import why_no_gpu
from freenorm._cli.workload import Workload, operands

CHECKED_ROWS = 4096  # All of them in fp64 would not fit a small GPU.


def _errors(workload: Workload, inputs: timing.Inputs) -> dict[str, list[float]]:
    """Of the output, or of each of a training step's gradients."""
    inputs = dict(inputs)
    if workload.trains:
        # The other rows then add nothing to the weights' gradients.
        inputs["upstream"] = inputs["upstream"].clone()
        inputs["upstream"][CHECKED_ROWS:] = 0
    ways = workload.eager_ways()
    # No weight has that many rows.
    exact = ways["eager"]({name: each[:CHECKED_ROWS].double() for name, each in inputs.items()})
    return {
        label: [
            float((result[:CHECKED_ROWS] - expected).norm() / expected.norm())
            for result, expected in zip(ways[name](inputs), exact, strict=True)
        ]
        for name, label in (("eager", "PyTorch"), ("freenorm", "freenorm"))
    }


def _show(formula: str, workload: Workload, device: str) -> None:
    on_gpu = device == "cuda"
    sets = timing.input_sets(workload.make_inputs) if on_gpu else [workload.make_inputs(device)]
    title = f"{workload.operation}: {formula} in bf16, M={workload.m} K={workload.k} N={workload.n}"
    print(f"\n{title}\n{'-' * len(title)}")
    if workload.trains:
        backward = LinearNormBackward(workload.norm, workload.m, workload.n, workload.n)
        print(f"Forward\n{workload.plan(sets[0])}")
        print(f"\nBackward\n{backward.plan(backward.make_inputs(device))}")
        print(f"\nRelative error against fp64 of the gradients of {', '.join(operands(sets[0]))}")
    else:
        print(workload.plan(sets[0]))
        print("\nRelative error against fp64")
    for name, errors in _errors(workload, sets[0]).items():
        print(f"  {name:24}{''.join(f'{error:10.2e}' for error in errors)}")

    print(f"\nMicroseconds per {'step' if workload.trains else 'call'}", flush=True)
    labels = {"matmul": "PyTorch, GEMM alone", "eager": "PyTorch, GEMM and norm"}
    for name, microseconds in timing.compare(workload.eager_ways(), sets).items():
        print(f"  {labels.get(name, name):24}{microseconds:10.1f}")


def run(_: argparse.Namespace) -> None:
    torch.manual_seed(0)
    if torch.cuda.is_available():
        print(f"Running on {torch.cuda.get_device_name()}.")
        device, m, k, n = "cuda", 262144, 512, 1024
    else:
        print(f"No GPU ({why_no_gpu()}).")
        print("Running on the CPU, where nothing is fused and no speed-up is to be expected.")
        device, m, k, n = "cpu", 256, 256, 512
    _show("layer_norm(x @ weight.T)", LinearNorm("layer", m, k, n), device)
    _show("layer_norm(x) @ weight.T", NormLinear("layer", m, k, n), device)
    step = LinearNormLinear("layer", m, k, k, trains=True)
    _show("a training step of layer_norm(x @ weight1.T) @ weight2.T", step, device)
