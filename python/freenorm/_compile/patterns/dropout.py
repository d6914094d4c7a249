"""Finds dropout that is on, where our mask may stand in for PyTorch's."""

from collections.abc import Sequence
from typing import Any

import torch._inductor.config
from torch.fx import Node

from freenorm._compile.graph import nodes

KEPT = "`fallback_random` asks for PyTorch's own dropout"


def may_draw() -> bool:
    """With Inductor's `fallback_random`, a program relies on the random numbers of eager mode."""
    return not torch._inductor.config.fallback_random


def _arguments_if_on(node: Node) -> Sequence[Any] | None:
    found = nodes.arguments(node, "dropout", "input", "p", "training", "inplace")
    return found if found and found[2] in (None, True) else None


def is_kept(node: Node) -> bool:
    """Whether it is dropout that only `fallback_random` keeps from being fused."""
    return bool(_arguments_if_on(node)) and not may_draw()


def dropout_input(node: Node) -> tuple[Node, float] | None:
    """The input, and the rate."""
    found = _arguments_if_on(node)
    if not found or not may_draw():
        return None
    rate = nodes.number(found[1])
    return None if rate is None else (found[0], float(rate))
