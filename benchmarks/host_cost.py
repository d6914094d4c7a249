"""Times what the host spends on an eager call of each module, beside the modules that it replaces.

Needs a GPU, for which no timed call waits.
"""

import argparse
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import freenorm
from freenorm._bench import timing
from freenorm._bench.baselines.unfused_gdpa import between_norms, dense_gdpa
from freenorm._bench.tables import Row, Table
from freenorm._cli.info import why_no_gpu

HEADS, HEAD_SIZE = 4, 128
WIDTH = HEADS * HEAD_SIZE
SHAPE = (64, 128, WIDTH)  # Enough rows for the planner to fuse.
COPIES = 8  # They share one backward pass, as a model's layers do, so autograd's thread wakes once.
SIDES = ("pytorch", "freenorm")
TABLE = Table(
    dict.fromkeys(SIDES, "10.1f"),
    ("vs_pytorch",),
    f"""Each time is that of {COPIES} copies of the module and its input, divided by {COPIES}.
At this size, RMSNorm and LayerNorm run PyTorch's kernels, and with a residual ours.""",
)

Forward = Callable[[Tensor], Tensor | Sequence[Tensor]]


class Case(NamedTuple):
    name: str
    module: nn.Module  # Has the parameters of both.
    pytorch: Forward
    freenorm: Forward


def _as_heads(x: Tensor) -> Tensor:
    return torch.unflatten(x, -1, (HEADS, HEAD_SIZE))


def cases() -> Iterator[Case]:
    layer, rms = nn.LayerNorm(WIDTH), nn.RMSNorm(WIDTH, eps=1e-5)
    a, b, c = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def case(module: nn.Module, pytorch: Forward, detail: str = "") -> Case:
        return Case(type(module).__name__ + detail, module, pytorch, module)

    def qkv(x: Tensor) -> list[Tensor]:
        normed = rms(x)
        return [a(normed), b(normed), c(normed)]

    def gated_mlp(x: Tensor) -> Tensor:
        normed = rms(x)
        output: Tensor = c(F.silu(a(normed)) * b(normed)) + x
        return output

    def attention(x: Tensor) -> Tensor:
        q = _as_heads(x)
        return between_norms(q, layer, partial(dense_gdpa, k=q, v=q), rms).flatten(2)

    def with_residual(module: nn.Module, norm: nn.Module) -> Case:
        return case(module, lambda x: norm(x + x), ", residual")._replace(
            freenorm=lambda x: module(x, x)
        )

    fused = freenorm.nn
    yield case(fused.RMSNorm.from_modules(rms), rms)
    yield case(fused.LayerNorm.from_modules(layer), layer)
    yield with_residual(fused.RMSNorm.from_modules(rms), rms)
    yield with_residual(fused.LayerNorm.from_modules(layer), layer)
    yield case(fused.NormLinear.from_modules(layer, a), nn.Sequential(layer, a))
    yield case(fused.NormLinear.from_modules(rms, a, b, c), qkv, ", q, k and v")
    yield case(fused.LinearNorm.from_modules(a, layer), nn.Sequential(a, layer))
    yield case(fused.LinearNormLinear.from_modules(a, layer, b), nn.Sequential(a, layer, b))
    yield case(fused.NormMLP.from_modules(rms, b, c, activation="silu", gate=a), gated_mlp)
    block = fused.FlashNormAttention.from_modules(layer, rms)
    yield case(block, attention)._replace(freenorm=lambda x: block(*[_as_heads(x)] * 3).flatten(2))


def copied_cases() -> Iterator[Sequence[Case]]:
    """The copies of each case, which share no parameters."""
    return zip(*[cases() for _ in range(COPIES)], strict=True)


def _outputs(forwards: Sequence[Forward], inputs: timing.Inputs) -> list[Tensor]:
    outputs: list[Tensor] = []
    for forward, x in zip(forwards, inputs.values(), strict=True):
        results = forward(x)
        outputs += [results] if isinstance(results, Tensor) else results
    return outputs


def measure(copies: Sequence[Case], trains: bool, x: Tensor) -> Row:
    parameters = [each for case in copies for each in case.module.to(x).parameters()]
    inputs = {f"x{index}": x.clone().requires_grad_() for index in range(len(copies))}
    leaves, upstream = [*inputs.values(), *parameters], torch.randn_like(x)

    def run(forwards: Sequence[Forward], inputs: timing.Inputs) -> object:
        with torch.set_grad_enabled(trains):
            outputs = _outputs(forwards, inputs)
        if not trains:
            return outputs
        return torch.autograd.grad(outputs, leaves, [upstream] * len(outputs))

    candidates = {side: partial(run, [getattr(case, side) for case in copies]) for side in SIDES}
    totals = timing.compare(
        candidates, [inputs], make_timer=partial(timing.wall_timer, waits=False)
    )
    times = {side: total / len(copies) for side, total in totals.items()}
    return times | {"vs_pytorch": times["pytorch"] / times["freenorm"]}


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    if not torch.cuda.is_available():
        sys.exit(f"host_cost: needs a GPU, and {why_no_gpu()}")
    x = torch.randn(SHAPE, device="cuda", dtype=torch.bfloat16)
    for title, trains in (("Forward", False), ("Forward and backward", True)):
        print(f"{f'{title}, in us':28}{TABLE.header()}")
        rows = []
        for copies in copied_cases():
            rows.append(measure(copies, trains, x))
            print(f"{copies[0].name:28}{TABLE.line(rows[-1])}", flush=True)
        print(TABLE.summary(rows), end="\n\n")
    print(TABLE.legend)


if __name__ == "__main__":
    main()
