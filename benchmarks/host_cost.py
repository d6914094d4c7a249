"""Times what the host spends on an eager call of each module, beside the modules that it replaces.

Needs a GPU, for which no timed call waits.
"""

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import freenorm
from freenorm._bench import timing
from freenorm._bench.baselines.attention import between_norms, plain_gdpa
from freenorm._bench.report import Report, add_json_argument
from freenorm._bench.tables import Row, Table

HEADS, HEAD_SIZE = 4, 128
WIDTH = HEADS * HEAD_SIZE
SHAPE = (64, 128, WIDTH)  # Enough rows for the planner to fuse.
COPIES = 8  # The copies share one backward pass, so autograd's thread wakes once, as in a model.
TABLE = Table(
    dict.fromkeys(("pytorch", "freenorm"), "10.1f"),
    ("vs_pytorch",),
    f"""Each time is that of {COPIES} copies of the module and its input, divided by {COPIES}.
At this size, RMSNorm and LayerNorm run PyTorch's kernels, and with a residual ours.""",
)

Forward = Callable[[Tensor], Tensor | Sequence[Tensor]]


class Case(NamedTuple):
    module: nn.Module  # Shares its parameters with `pytorch`.
    pytorch: Forward
    detail: str = ""
    call: Forward | None = None  # For a module that takes more than x.


def cases() -> list[Case]:
    layer, rms = nn.LayerNorm(WIDTH), nn.RMSNorm(WIDTH, eps=1e-5)
    a, b, c = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
    as_heads = partial(torch.unflatten, dim=-1, sizes=(HEADS, HEAD_SIZE))

    def qkv(x: Tensor) -> list[Tensor]:
        normed = rms(x)
        return [a(normed), b(normed), c(normed)]

    def gated_mlp(x: Tensor) -> Tensor:
        normed = rms(x)
        output: Tensor = c(F.silu(a(normed)) * b(normed)) + x
        return output

    def attention(x: Tensor) -> Tensor:
        q = as_heads(x)
        return between_norms(q, layer, partial(plain_gdpa, k=q, v=q), rms).flatten(2)

    fused = freenorm.nn
    our_rms, our_layer = fused.RMSNorm.from_modules(rms), fused.LayerNorm.from_modules(layer)
    block = fused.FlashNormAttention.from_modules(layer, rms)
    return [
        Case(our_rms, rms),
        Case(our_layer, layer),
        Case(our_rms, lambda x: rms(x + x), "+residual", lambda x: our_rms(x, x)),
        Case(our_layer, lambda x: layer(x + x), "+residual", lambda x: our_layer(x, x)),
        Case(fused.NormLinear.from_modules(layer, a), nn.Sequential(layer, a)),
        Case(fused.NormLinear.from_modules(rms, a, b, c), qkv, "+qkv"),
        Case(fused.LinearNorm.from_modules(a, layer), nn.Sequential(a, layer)),
        Case(fused.LinearNormLinear.from_modules(a, layer, b), nn.Sequential(a, layer, b)),
        Case(fused.NormMLP.from_modules(rms, b, c, activation="silu", gate=a), gated_mlp),
        Case(block, attention, call=lambda x: block(*[as_heads(x)] * 3).flatten(2)),
    ]


def measure(copies: Sequence[Case], trains: bool, x: Tensor) -> Row:
    parameters = [each for case in copies for each in case.module.to(x).parameters()]
    inputs = {f"x{index}": x.clone().requires_grad_() for index in range(len(copies))}
    leaves, upstream = [*inputs.values(), *parameters], torch.randn_like(x)

    def run(forwards: Sequence[Forward], inputs: timing.Inputs) -> object:
        outputs: list[Tensor] = []
        with torch.set_grad_enabled(trains):
            for forward, rows in zip(forwards, inputs.values(), strict=True):
                results = forward(rows)
                outputs += [results] if isinstance(results, Tensor) else results
        if not trains:
            return outputs
        return torch.autograd.grad(outputs, leaves, [upstream] * len(outputs))

    candidates = {
        "pytorch": partial(run, [case.pytorch for case in copies]),
        "freenorm": partial(run, [case.call or case.module for case in copies]),
    }
    totals = timing.compare(
        candidates, [inputs], make_timer=partial(timing.wall_timer, waits=False)
    )
    times = {side: total / len(copies) for side, total in totals.items()}
    return times | {"vs_pytorch": times["pytorch"] / times["freenorm"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_json_argument(parser)
    report = Report("host_cost", parser.parse_args().json)
    x = torch.randn(SHAPE, device="cuda", dtype=torch.bfloat16)
    jobs = {}
    for suite, trains in (("host_cost", False), ("host_cost_train", True)):
        for copies in zip(*[cases() for _ in range(COPIES)], strict=True):
            name = f"{suite}/{type(copies[0].module).__name__}{copies[0].detail}"
            jobs[name] = partial(measure, copies, trains, x)
    report.tabulate(TABLE, jobs)


if __name__ == "__main__":
    main()
