"""Handles symbolic sizes with as few guards as it can."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from freenorm._calls.tracing import traced
from freenorm._compile.graph.nodes import operation, value

_SIZE_QUERIES = ("size", "shape", "getitem", "sym_size")


def traced_sizes(sizes: Sequence[Any]) -> list[Any]:
    return [traced(size) for size in sizes]


def constant(size: Any) -> int:
    """For a width, which no model changes between calls. This alone adds a guard."""
    return int(size)


def _replace_uses(node: Node, replacement: Any) -> None:
    for user in list(node.users):
        user.args, user.kwargs = map_arg(
            (user.args, user.kwargs), lambda each: replacement if each is node else each
        )


def resolve_numbers(graph: Graph) -> None:
    """Takes each symbolic number from its first source, or as a constant once it has become one.

    A tensor that was only asked for its size then has no user to keep it alive.
    """
    sources: dict[Any, Node] = {}
    for node in graph.nodes:
        number = value(node)
        if not isinstance(number, torch.SymInt | torch.SymFloat):
            continue
        if traced(number) is None:  # It depends on data, and its users may be there to check it.
            continue
        expression = number.node.expr
        kind = int if isinstance(number, torch.SymInt) else float
        # FX prints a negative constant with no brackets, which would change `(-2) ** x`.
        if expression.is_number and expression >= 0:
            _replace_uses(node, kind(expression))
        elif sources.setdefault((kind, expression), node) is not node:
            _replace_uses(node, sources[kind, expression])
    for node in reversed(graph.nodes):
        is_size = isinstance(value(node), int | torch.SymInt | torch.Size)
        if is_size and not node.users and operation(node) in _SIZE_QUERIES:
            graph.erase_node(node)
