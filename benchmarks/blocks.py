"""Times a training step of one transformer layer under autocast. Needs a Hopper GPU."""

import argparse
from collections.abc import Callable, Sequence
from functools import partial

import torch
from block_layers import DESIGNS, Design, Layer, Pair, with_freenorm, with_pytorch

import freenorm
from freenorm._bench import memory, timing
from freenorm._bench.report import Report, add_json_argument
from freenorm._bench.tables import Row, Table

ALLOWED_DIFFERENCE = 0.02
TABLE = Table(
    dict.fromkeys(("compiled", "freenorm", "their_peak", "our_peak"), "11.0f"),
    ("speedup",),
    """
Times are for the forward and the backward pass, in a CUDA graph, with fp32 parameters.
compiled    the layer in PyTorch, under torch.compile
freenorm    the layer in freenorm's functions, also under torch.compile
their_peak  the MiB that the compiled step needs, beyond its inputs and parameters""",
)
HEADS_TABLE = Table(
    dict.fromkeys(("cublas", "freenorm"), "11.0f"),
    ("speedup",),
    """
Times are for the forward pass of a projection of 16384 x 2048 x 3072.
cublas      the bare GEMM
freenorm    the same, with QK-norm and RoPE on five sixths of its columns""",
)


def make_inputs(design: Design, device: str) -> timing.Inputs:
    def randn(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.randn(design.batch, *shape, design.width, device=device, dtype=dtype)

    return {
        "rows": randn(design.tokens, dtype=torch.bfloat16).requires_grad_(),
        "stream": randn(design.tokens).requires_grad_(),
        "condition": randn(),
        "grad_rows": randn(design.tokens, dtype=torch.bfloat16),
        "grad_stream": randn(design.tokens),
    }


def step(forward: Callable[..., Pair], layer: Layer, inputs: timing.Inputs) -> list[torch.Tensor]:
    """The layer's results, and then all its gradients."""
    rows, stream = inputs["rows"], inputs["stream"]
    with torch.autocast(rows.device.type, torch.bfloat16):
        results = forward(layer, rows, stream, inputs["condition"])
    grads = torch.autograd.grad(
        results, [rows, stream, *layer.parameters()], [inputs["grad_rows"], inputs["grad_stream"]]
    )
    return [*(each.detach() for each in results), *grads]


def check(layer: Layer, inputs: timing.Inputs) -> None:
    """The two sides draw different masks, so they are compared with no dropout."""
    layer.eval()
    ours, theirs = (step(forward, layer, inputs) for forward in (with_freenorm, with_pytorch))
    layer.train()
    # The gradient of k's bias is all rounding, so the parameters are judged together.
    for part in (*(slice(index, index + 1) for index in range(4)), slice(4, None)):
        a, b = (torch.cat([it.flatten().float() for it in side[part]]) for side in (ours, theirs))
        if not (difference := float((a - b).norm() / b.norm())) <= ALLOWED_DIFFERENCE:
            raise ValueError(f"result {part.start} differs from PyTorch's by {difference:.3g}")


def measure(design: Design, device: str = "cuda") -> Row:
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.device(device):
        layer = Layer(design)
    inputs = make_inputs(design, device)
    check(layer, inputs)
    steps = {
        name: partial(step, torch.compile(forward, dynamic=False, fullgraph=True), layer)
        for name, forward in (("compiled", with_pytorch), ("freenorm", with_freenorm))
    }
    times = timing.compare(steps, [inputs])
    theirs, ours = (memory.peak_bytes(partial(each, inputs)) / 2**20 for each in steps.values())
    speedup = times["compiled"] / times["freenorm"]
    return times | {"their_peak": theirs, "our_peak": ours, "speedup": speedup}


def measure_heads(size: int, tokens: int = 2048, device: str = "cuda") -> Row:
    def make() -> timing.Inputs:
        x, weight = torch.randn(8, tokens, 2048), torch.randn(3072, 2048) / 45
        return {"x": x.bfloat16(), "weight": weight.bfloat16()}

    with torch.device(device):
        sets, gain, angles = (
            timing.input_sets(make),
            torch.rand(size),
            torch.rand(tokens, size // 2),
        )
    project = partial(
        freenorm.linear,
        head_dim=size,
        num_heads=(2048 // size, 512 // size),
        qk_norm=freenorm.QKNorm("rms", gain, gain),
        rope=freenorm.RoPE(angles.cos(), angles.sin()),
    )
    candidates: dict[str, timing.Candidate] = {
        "cublas": lambda inputs: inputs["x"] @ inputs["weight"].T,
        "freenorm": lambda inputs: project(inputs["x"], inputs["weight"]),
    }
    times = timing.compare(candidates, sets)
    return times | {"speedup": times["cublas"] / times["freenorm"]}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layers", nargs="*", metavar="LAYER", help=f"of {', '.join(DESIGNS)}")
    add_json_argument(parser)
    options = parser.parse_args(arguments)
    names = options.layers or list(DESIGNS)
    if unknown := [name for name in names if name not in DESIGNS]:
        parser.error(f"LAYER is {unknown[0]!r}; expected one of {', '.join(DESIGNS)}")
    jobs = {f"blocks/{name}": partial(measure, DESIGNS[name]) for name in names}
    report = Report("blocks", options.json)
    report.tabulate(TABLE, jobs)
    sizes = () if options.layers else (64, 128, 256)
    report.tabulate(
        HEADS_TABLE, {f"blocks_heads/head{it}": partial(measure_heads, it) for it in sizes}
    )


if __name__ == "__main__":
    main()
