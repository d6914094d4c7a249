"""Run each fused operation beside PyTorch, and print the plan, the errors and the times."""

import argparse

import torch

from freenorm._bench import timing
from freenorm._bench.report import why_no_gpu
from freenorm._bench.workloads import gemm
from freenorm._bench.workloads.attention import HEAD_DIM, FlashNormAttention
from freenorm._bench.workloads.rows import RowWorkload
from freenorm._bench.workloads.workload import Workload, operands

# Only a part of each input is checked, as the whole in fp64 would not fit a small GPU.
CHECKED_ROWS = 4096  # No weight has that many.
CHECKED_SEQUENCES = 8


def _errors(workload: Workload, inputs: timing.Inputs, checked: int) -> dict[str, list[float]]:
    """Of the output, or of each of a training step's gradients, up to `checked` on axis 0."""
    inputs = dict(inputs)
    if workload.trains:
        # The other rows then add nothing to the weights' gradients.
        inputs["upstream"] = inputs["upstream"].clone()
        inputs["upstream"][checked:] = 0
    ways = workload.eager_ways()
    exact = ways["eager"]({name: each[:checked].double() for name, each in inputs.items()})
    return {
        label: [
            float((result[:checked] - expected).norm() / expected.norm())
            for result, expected in zip(ways[name](inputs), exact, strict=True)
        ]
        for name, label in (("eager", "PyTorch"), ("freenorm", "freenorm"))
    }


def _begin(workload: Workload, formula: str, shape: str, device: str) -> list[timing.Inputs]:
    """Prints the title, and makes the inputs."""
    title = f"{workload.operation}: {formula} in bf16, {shape}"
    print(f"\n{title}\n{'-' * len(title)}")
    on_gpu = device == "cuda"
    return timing.input_sets(workload.make_inputs) if on_gpu else [workload.make_inputs(device)]


def _compare(workload: Workload, sets: list[timing.Inputs], checked: int, **labels: str) -> None:
    gradients = f" of the gradients of {', '.join(operands(sets[0]))}" if workload.trains else ""
    print(f"\nRelative error against fp64{gradients}")
    for name, errors in _errors(workload, sets[0], checked).items():
        print(f"  {name:24}{''.join(f'{error:10.2e}' for error in errors)}")

    print(f"\nMicroseconds per {'step' if workload.trains else 'call'}", flush=True)
    for name, microseconds in timing.compare(workload.eager_ways(), sets).items():
        label = f"PyTorch, {labels[name]}" if name in labels else name
        print(f"  {label:24}{microseconds:10.1f}")


def _show(formula: str, workload: RowWorkload, device: str) -> None:
    sets = _begin(workload, formula, f"M={workload.m} K={workload.k} N={workload.n}", device)
    if workload.trains:
        backward = gemm.LinearNormBackward(workload.norm, workload.m, workload.n, workload.n)
        print(f"Forward\n{workload.plan(sets[0])}")
        print(f"\nBackward\n{backward.plan(backward.make_inputs(device))}")
    else:
        print(workload.plan(sets[0]))
    _compare(workload, sets, CHECKED_ROWS, matmul="GEMM alone", eager="GEMM and norm")


def _show_attention(workload: FlashNormAttention, device: str) -> None:
    shape = f"B={workload.batch} L={workload.max_length} H={workload.heads} D={HEAD_DIM}"
    sets = _begin(workload, "GDPA between two norms", f"{shape}, {workload.keys} keys", device)
    print("n = layer_norm(q);  rms_norm(gelu(scale * n @ k.T) @ v + n) + q")
    print(workload.plan(sets[0]))
    _compare(workload, sets, CHECKED_SEQUENCES, pytorch="GDPA alone", eager="GDPA and norms")


def run(_: argparse.Namespace) -> None:
    torch.manual_seed(0)
    if torch.cuda.is_available():
        print(f"Running on {torch.cuda.get_device_name()}.")
        device, m, k, n = "cuda", 262144, 512, 1024
        batch, length, heads = 512, 512, 4
    else:
        print(f"No GPU ({why_no_gpu()}).")
        print("Running on the CPU, where nothing is fused and no speed-up is to be expected.")
        device, m, k, n = "cpu", 256, 256, 512
        batch, length, heads = 4, 64, 2
    _show("layer_norm(x @ weight.T)", gemm.LinearNorm("layer", m, k, n), device)
    _show("layer_norm(x) @ weight.T", gemm.NormLinear("layer", m, k, n), device)
    step = gemm.LinearNormLinear("layer", m, k, k, trains=True)
    _show("a training step of layer_norm(x @ weight1.T) @ weight2.T", step, device)
    # With dense sequences, PyTorch needs neither padding nor Triton.
    block = FlashNormAttention("layer", batch, length, heads, dense=True, kernel="pytorch")
    _show_attention(block, device)
