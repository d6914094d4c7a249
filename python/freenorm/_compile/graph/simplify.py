"""Removes uses of a tensor that need none of its values, as those would keep it from a fusion."""

from collections.abc import Callable

import torch
from torch.fx import Graph, Node

from freenorm._compile.graph import nodes, sizes
from freenorm._compile.graph.nodes import value

_FACTORIES: dict[str, Callable[..., torch.Tensor]] = {
    "new_empty": torch.empty,
    "new_full": torch.full,
    "new_ones": torch.ones,
    "new_zeros": torch.zeros,
}


def _is_only_a_cast(node: Node) -> bool:
    return len(node.args) <= 2 and not {"memory_format", "copy"} & node.kwargs.keys()


def _stop_borrowing(node: Node) -> None:
    """`x.new_empty(...)` and `y.type_as(x)` take only a dtype and a device from x."""
    if factory := _FACTORIES.get(nodes.operation(node)):
        node.op, node.target, node.args = "call_function", factory, node.args[1:]
        node.kwargs = node.kwargs | {"dtype": value(node).dtype, "device": value(node).device}
    elif (source := nodes.cast_input(node)) and _is_only_a_cast(node):
        if value(source).dtype == value(node).dtype:  # Export gives it the later uses of its input.
            node.replace_all_uses_with(source)
            node.graph.erase_node(node)
        elif len(node.all_input_nodes) > 1:
            node.op, node.target = "call_method", "to"
            node.args, node.kwargs = (source, value(node).dtype), {}


def simplify(graph: Graph) -> None:
    sizes.resolve_numbers(graph)
    for node in list(graph.nodes):
        if nodes.operation(node) == "_assert_tensor_metadata":  # Export puts one before each cast.
            graph.erase_node(node)
        elif nodes.is_tensor(node):
            _stop_borrowing(node)
