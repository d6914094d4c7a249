"""Finds dropout that is on, where our mask may stand in for PyTorch's."""

import torch._inductor.config
from torch.fx import Node

from freenorm._compile.graph import nodes


def may_draw() -> bool:
    """With Inductor's `fallback_random`, a program relies on the random numbers of eager mode."""
    return not torch._inductor.config.fallback_random


def dropout_input(node: Node) -> tuple[Node, float] | None:
    """The input, and the rate."""
    found = nodes.arguments(node, "dropout", "input", "p", "training", "inplace")
    if not found or found[2] not in (None, True) or not may_draw():
        return None
    rate = nodes.number(found[1])
    return None if rate is None else (found[0], float(rate))
