"""Run each fused operation beside PyTorch, and print the plan, the errors and the times."""

import argparse

import torch

from freenorm._cli import timing
from freenorm._cli.info import why_no_gpu
from freenorm._cli.workloads import LinearNorm, NormLinear, Workload

CHECKED_ROWS = 4096


def _errors(workload: Workload, inputs: timing.Inputs) -> dict[str, float]:
    exact_inputs = {"x": inputs["x"][:CHECKED_ROWS].double(), "weight": inputs["weight"].double()}
    (exact,) = workload.pytorch(exact_inputs)
    outputs = {"PyTorch": workload.pytorch(inputs)[0], "freenorm": workload.ours(inputs)[0]}
    return {
        name: float((output[:CHECKED_ROWS] - exact).norm() / exact.norm())
        for name, output in outputs.items()
    }


def _show(formula: str, workload: Workload, on_gpu: bool) -> None:
    sets = timing.input_sets(workload.make_inputs) if on_gpu else [workload.make_inputs("cpu")]
    title = f"{workload.operation}: {formula} in bf16, M={workload.m} K={workload.k} N={workload.n}"
    print(f"\n{title}\n{'-' * len(title)}")
    print(workload.plan(sets[0]))

    print("\nRelative error against fp64")
    for name, error in _errors(workload, sets[0]).items():
        print(f"  {name:24}{error:10.2e}")

    print("\nMicroseconds per call", flush=True)
    candidates: dict[str, timing.Candidate] = {
        "PyTorch, GEMM alone": workload.matmul,
        "PyTorch, GEMM and norm": workload.pytorch,
        "freenorm": workload.ours,
    }
    for name, microseconds in timing.compare(candidates, sets).items():
        print(f"  {name:24}{microseconds:10.1f}")


def run(_: argparse.Namespace) -> None:
    torch.manual_seed(0)
    on_gpu = torch.cuda.is_available()
    if on_gpu:
        print(f"Running on {torch.cuda.get_device_name()}.")
    else:
        print(f"No GPU ({why_no_gpu()}).")
        print("Running on the CPU, where nothing is fused and no speed-up is to be expected.")
    shape = (262144, 512, 1024) if on_gpu else (256, 256, 512)
    _show("layer_norm(x @ weight.T)", LinearNorm("layer", *shape), on_gpu)
    _show("layer_norm(x) @ weight.T", NormLinear("layer", *shape), on_gpu)
