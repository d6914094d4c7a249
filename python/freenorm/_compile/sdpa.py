"""Tells where PyTorch's attention is the faster. docs/benchmarks.md has the times behind this."""

from torch.fx import Node

from freenorm._compile.fusions.fusion import Fusion
from freenorm._compile.graph.derived import example
from freenorm._compile.graph.sizes import traced_sizes


def why_slower(fusion: Fusion, core: Node) -> str | None:
    """Attention that is not SDPA is written out, and so stores all its scores."""
    _, queries, _, _ = traced_sizes(example(fusion.arguments["q"]).shape)
    if queries < 64:
        return "PyTorch is faster with so few queries, as in decoding"
    return None
