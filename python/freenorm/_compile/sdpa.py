"""Tells where a model's own attention is the faster."""

from torch.fx import Node

from freenorm._attention import sdpa
from freenorm._compile.fusions.fusion import Fusion
from freenorm._compile.graph import nodes
from freenorm._compile.graph.derived import example
from freenorm._compile.graph.sizes import traced_sizes
from freenorm._compile.patterns.attention import SDPA


def why_slower(fusion: Fusion, core: Node) -> str | None:
    q, k = (traced_sizes(example(fusion.arguments[name]).shape) for name in "qk")
    if nodes.operation(core) != SDPA:  # It is written out, and so stores all its scores.
        is_decoding = q[1] < sdpa.FEWEST_QUERIES
        return "PyTorch is faster with so few queries, as in decoding" if is_decoding else None
    if q[3] > sdpa.LARGEST_HOPPER_HEAD:
        return "SDPA is faster with heads this wide"
    return sdpa.why_faster_than_hopper(
        q,
        k,
        trains=fusion.trains,
        masks="mask" in fusion.arguments,
        drops=bool(fusion.arguments["dropout"]),
        has_norms=bool(fusion.norms),
    )
