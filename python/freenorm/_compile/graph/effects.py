"""Finds the nodes that do more than compute a result, and the tensors that they change."""

from collections.abc import Iterable
from types import FunctionType

import torch
from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves

from freenorm._compile.graph import nodes
from freenorm._compile.graph.nodes import value

# In place, these change a tensor's sizes or strides.
_RESHAPERS = (
    *("squeeze", "unsqueeze", "t", "transpose", "swapaxes", "swapdims"),
    *("as_strided", "resize", "resize_as", "set"),
)


def storages(tensors: Iterable[Node]) -> set[torch.UntypedStorage]:
    """A tensor and its views give the same object."""
    return {value(node).untyped_storage() for node in tensors if nodes.is_tensor(node)}


def was_written(node: Node) -> bool:
    """An opaque call is given many tensors. Their versions tell whether anything wrote to them."""
    return bool(value(node).is_inference() or value(node)._version > 0)


def is_opaque(node: Node) -> bool:
    """Whether it might do more than compute its result. A change of mode has no result."""
    if node.op in ("placeholder", "get_attr", "output"):
        return False
    if isinstance(node.target, torch._ops.OpOverload):
        return bool(node.target._schema.is_mutable)
    renormalizes_table = nodes.named_argument(node, "max_norm") is not None  # As `embedding` can.
    return not nodes.operation(node) or value(node) is None or renormalizes_table


def _tensors(*arguments: object) -> list[Node]:
    return [leaf for leaf in tree_leaves(arguments) if nodes.is_tensor(leaf)]


def _written_by(node: Node) -> list[Node]:
    """The tensors that it may write to."""
    first = node.args[:1] if nodes.is_in_place(node) else ()
    return _tensors(first, node.kwargs.get("out"), node.all_input_nodes if is_opaque(node) else ())


def _reshaped_by(node: Node, written: list[Node]) -> list[Node]:
    """Those of the tensors that it writes to whose sizes or strides it may change."""
    if isinstance(node.target, torch._ops.OpOverload):
        return written if torch.Tag.inplace_view in node.target.tags else []
    if nodes.operation(node) in _RESHAPERS:
        return written
    is_unknown = isinstance(node.target, FunctionType) and not nodes.operation(node)
    return list(filter(was_written, written)) if is_unknown else []


class Effects:
    def __init__(self, graph: Graph) -> None:
        self.writes = {node: written for node in graph.nodes if (written := _written_by(node))}
        self.nodes = {node for node in graph.nodes if node in self.writes or is_opaque(node)}
        self._last_reshapers = {
            id(value(tensor)): node
            for node, written in self.writes.items()
            for tensor in _reshaped_by(node, written)
        }

    def reshapes(self, tensors: Iterable[Node], since: Node) -> bool:
        """Dynamo keeps one example of a tensor, with the shape that it has at the graph's end."""
        reshapers = (self._last_reshapers.get(id(value(tensor))) for tensor in tensors)
        return any(node is not None and node >= since for node in reshapers)
