"""Lists the norms and the attention that no pattern takes, so that the report can name them."""

import re
from collections.abc import Collection, Iterator
from typing import Literal

import torch
from torch.fx import Graph, Node

from freenorm._compile.graph import nodes

Kind = Literal["norm", "attention"]

_OTHER_NORMS = ("group_norm", "instance_norm", "batch_norm", "local_response_norm", "normalize")
_NOT_ROWS = "it is not over the last dimension alone"
_OPAQUE = "it is inside an operator that the backend cannot open"


def _statistic(node: object, depth: int = 4) -> bool:
    """Whether a mean or a variance lies a few elementwise steps before it."""
    if not isinstance(node, Node) or depth == 0:
        return False
    if nodes.operation(node) in ("mean", "var", "var_mean", "std"):
        return True
    is_step = nodes.operation(node) in ("add", "getitem", *nodes.CASTS)
    return is_step and any(_statistic(each, depth - 1) for each in node.all_input_nodes)


def _is_root(node: Node) -> bool:
    name = nodes.operation(node)
    return name in ("rsqrt", "sqrt") or (name == "pow" and node.args[1:] in ((0.5,), (-0.5,)))


def _inside(node: Node) -> Iterator[Kind]:
    """What an opaque call holds, as far as its name tells. Our own operators need no report."""
    name = f"_{getattr(node.target, '__name__', '')}_".lower() if node.op == "call_function" else ""
    if getattr(node.target, "namespace", "") == "freenorm":
        return
    if "transformer_encoder_layer" in name:
        yield from ("attention", "norm", "norm")
    elif re.search("attention|attn|scaled_dot", name):
        yield "attention"
    elif re.search("(layer|rms)_?norm", name):
        yield "norm"


def _is_of_scores(node: Node) -> bool:
    """Whether a softmax feeds a batched product."""
    users = [each for user in node.users for each in (user, *user.users)]
    users += [each for user in users for each in user.users]
    return any(nodes.operation(each) in ("matmul", "bmm", "einsum") for each in users)


def unfit(graph: Graph, known: Collection[Node]) -> Iterator[tuple[Node, Kind, str]]:
    """`known` has the nodes of all that the patterns found."""
    for node in graph.nodes:
        name = nodes.operation(node)
        if node in known:
            continue
        if name in _OTHER_NORMS:
            yield node, "norm", f"it is a {name}, and only LayerNorm and RMSNorm are fused"
        elif name in ("layer_norm", "rms_norm"):
            yield node, "norm", _NOT_ROWS if nodes.is_tensor(node) else nodes.NOT_PLAIN
        elif _is_root(node) and _statistic(node.args[0]):
            other_formula = f"{_NOT_ROWS}, or its formula is not LayerNorm's or RMSNorm's"
            yield node, "norm", other_formula if nodes.is_tensor(node) else nodes.NOT_PLAIN
        elif name == "softmax" and _is_of_scores(node):
            yield node, "attention", "its scores have a step that gdpa lacks, or another user"
        elif isinstance(nodes.value(node), torch.Tensor | tuple | list):
            yield from ((node, kind, _OPAQUE) for kind in _inside(node))
