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
from freenorm._cli import timing
from freenorm._cli.info import why_no_gpu
from freenorm._cli.tables import Row, Table
from freenorm._cli.unfused_gdpa import dense_gdpa

HEADS, HEAD_SIZE = 4, 128
WIDTH = HEADS * HEAD_SIZE
SHAPE = (64, 128, WIDTH)  # Enough rows for the planner to fuse.
TABLE = Table(dict.fromkeys(("pytorch", "freenorm"), "10.1f"), ("vs_pytorch",), "")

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
        normed, keys = layer(x), _as_heads(x)
        output: Tensor = rms(dense_gdpa(normed.view_as(keys), keys, keys).flatten(2) + normed) + x
        return output

    fused = freenorm.nn
    yield case(fused.RMSNorm.from_modules(rms), rms)
    yield case(fused.LayerNorm.from_modules(layer), layer)
    yield case(fused.NormLinear.from_modules(layer, a), nn.Sequential(layer, a))
    yield case(fused.NormLinear.from_modules(rms, a, b, c), qkv, ", q, k and v")
    yield case(fused.LinearNorm.from_modules(a, layer), nn.Sequential(a, layer))
    yield case(fused.LinearNormLinear.from_modules(a, layer, b), nn.Sequential(a, layer, b))
    yield case(fused.NormMLP.from_modules(rms, b, c, activation="silu", gate=a), gated_mlp)
    block = fused.FlashNormAttention.from_modules(layer, rms)
    yield case(block, attention)._replace(freenorm=lambda x: block(*[_as_heads(x)] * 3).flatten(2))


def _infer(forward: Forward, inputs: timing.Inputs) -> object:
    with torch.no_grad():
        return forward(inputs["x"])


def _train(forward: Forward, parameters: Sequence[Tensor], inputs: timing.Inputs) -> object:
    results = forward(inputs["x"])
    outputs = [results] if isinstance(results, Tensor) else results
    upstream = [inputs["upstream"]] * len(outputs)
    return torch.autograd.grad(outputs, [inputs["x"], *parameters], upstream)


def measure(case: Case, trains: bool, x: Tensor) -> Row:
    parameters = list(case.module.to(x).parameters())
    candidates: dict[str, timing.Candidate] = {
        name: partial(_train, forward, parameters) if trains else partial(_infer, forward)
        for name, forward in (("pytorch", case.pytorch), ("freenorm", case.freenorm))
    }
    inputs = {"x": x.detach().requires_grad_(), "upstream": torch.randn_like(x)}
    times = timing.compare(candidates, [inputs], make_timer=partial(timing.wall_timer, waits=False))
    return times | {"vs_pytorch": times["pytorch"] / times["freenorm"]}


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    if not torch.cuda.is_available():
        sys.exit(f"host_cost: needs a GPU, and {why_no_gpu()}")
    x = torch.randn(SHAPE, device="cuda", dtype=torch.bfloat16)
    for title, trains in (("Forward", False), ("Forward and backward", True)):
        print(f"{f'{title}, in us':28}{TABLE.header()}")
        rows = []
        for case in cases():
            rows.append(measure(case, trains, x))
            print(f"{case.name:28}{TABLE.line(rows[-1])}", flush=True)
        print(TABLE.summary(rows), end="\n\n")


if __name__ == "__main__":
    main()
