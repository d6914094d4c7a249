"""Tells where PyTorch's attention is the faster. benchmarks/sdpa.py has the times behind this."""

from math import ceil

from torch.fx import Node

from freenorm._compile.fusions.fusion import Fusion
from freenorm._compile.graph import nodes
from freenorm._compile.graph.derived import example
from freenorm._compile.graph.sizes import traced_sizes
from freenorm._compile.patterns.attention import SDPA

_TILE_ROWS = 128  # A CTA has this many queries going forward, and as many keys going backward.
_FEWEST_QUERIES = 64
# Our kernels split no tile. With a mask they win once most SMs have one, and with none only once
# each SM has several.
_FEWEST_TILES_WITH_A_MASK, _FEWEST_TILES = 96, 512
# Shorter sequences give a CTA too little work for each tile that it starts.
_SHORTEST_WITH_A_MASK, _SHORTEST = 129, 192


def _tiles(fusion: Fusion, name: str) -> int:
    batch, length, heads, _ = traced_sizes(example(fusion.arguments[name]).shape)
    return int(batch * heads * ceil(length / _TILE_ROWS))


def why_slower(fusion: Fusion, core: Node) -> str | None:
    _, queries, _, _ = traced_sizes(example(fusion.arguments["q"]).shape)
    if queries < _FEWEST_QUERIES:
        return "PyTorch is faster with so few queries, as in decoding"
    if nodes.operation(core) != SDPA:  # It is written out, and so stores all its scores.
        return None
    has_mask = "mask" in fusion.arguments
    keys = traced_sizes(example(fusion.arguments["k"]).shape)[1]
    if not fusion.norms and max(queries, keys) < (_SHORTEST_WITH_A_MASK if has_mask else _SHORTEST):
        return "SDPA is faster with such short sequences"
    fewest = _FEWEST_TILES_WITH_A_MASK if has_mask else _FEWEST_TILES
    if _tiles(fusion, "q") < fewest:
        return "SDPA is faster with too few queries to fill the GPU"
    if fusion.trains and _tiles(fusion, "k") < fewest:
        return "SDPA's backward pass is faster with so few keys, or so few heads of them"
    if not (has_mask or fusion.trains or fusion.norms or fusion.arguments["dropout"]):
        return "SDPA's forward pass is faster where there is no mask and no dropout"
    return None
