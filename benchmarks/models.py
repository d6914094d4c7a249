"""Times whole training steps in bf16, compiled with and without freenorm. Needs a Hopper GPU.

All models but the recommender need `transformers`. Nothing is downloaded.
"""

import argparse
import gc
from collections.abc import Callable, Sequence
from functools import partial

import torch
from model_cases import CASES, OURS, Case
from torch import Tensor, nn

import freenorm
from freenorm._bench import memory, timing
from freenorm._bench.report import Report, add_json_argument
from freenorm._bench.tables import Row, Table

STEPS_IN_A_BURST = 4  # The host runs ahead of the GPU in all but the first, as in a training loop.
ROUNDS = 7

TABLE = Table(
    dict.fromkeys(("compiled", "triton", OURS), "10.2f")
    | dict.fromkeys(("their_peak", "our_peak", "fused"), "11.0f"),
    ("speedup", "vs_triton"),
    """
Times are for the forward pass, the backward pass and a fused AdamW.
An unmasked model runs plain SDPA on both sides, without the mask that transformers would build.
compiled    torch.compile
triton      torch.compile, with a tuned Triton kernel for the recommender's attention
their_peak  the least MiB that a baseline's step needs beyond its parameters and optimizer
fused       the norms that the backend fused; the recommender's modules come fused
speedup     compiled / freenorm
vs_triton   triton / freenorm""",
    title="times in ms",
)


def training_step(case: Case, name: str) -> Callable[[timing.Inputs], Tensor]:
    model = case.models[name]
    backend = OURS if name == OURS else "inductor"
    compiled = torch.compile(model, backend=backend, dynamic=False)
    assert isinstance(compiled, nn.Module)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def step(inputs: timing.Inputs) -> Tensor:
        loss = case.loss(compiled, inputs)
        torch.autograd.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def measure(make_case: Callable[[], Case], device: str = "cuda") -> Row:
    torch.compiler.reset()
    torch.manual_seed(0)
    case = make_case()
    for model in case.models.values():
        model.to(device, torch.bfloat16)
    inputs = {
        name: tensor.to(device, torch.bfloat16 if tensor.is_floating_point() else None)
        for name, tensor in case.inputs.items()
    }
    steps = {name: training_step(case, name) for name in case.models}
    with freenorm.record_fusions() as report:
        losses = {name: step(inputs).item() for name, step in steps.items()}
    # A wrong model might well be a fast one.
    torch.testing.assert_close(losses, dict.fromkeys(losses, losses["compiled"]), rtol=0.05, atol=0)

    gc.collect()
    peaks = {name: memory.peak_bytes(partial(step, inputs)) / 2**20 for name, step in steps.items()}
    times = timing.compare(steps, [inputs] * STEPS_IN_A_BURST, ROUNDS, timing.wall_timer)
    baselines = [name for name in steps if name != OURS]
    row = {name: time / 1e3 for name, time in times.items()} | {
        "their_peak": min(peaks[name] for name in baselines),
        "our_peak": peaks[OURS],
        "fused": len(report.fused),
        "speedup": times["compiled"] / times[OURS],
    }
    if "triton" in times:
        row["vs_triton"] = times["triton"] / times[OURS]
    return row


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"of {', '.join(CASES)}")
    add_json_argument(parser)
    options = parser.parse_args(arguments)
    names = options.models or list(CASES)
    if unknown := [name for name in names if name not in CASES]:
        parser.error(f"MODEL is {unknown[0]!r}; expected one of {', '.join(CASES)}")
    jobs = {f"models/{name}": partial(measure, CASES[name]) for name in names}
    Report("models", options.json).tabulate(TABLE, jobs)


if __name__ == "__main__":
    main()
