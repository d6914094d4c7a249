"""Operands that the graph does not have yet, such as the transpose of a weight."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves, tree_map

from freenorm._compile.graph.nodes import value


class Derived(NamedTuple):
    """A call on nodes, constants and other such calls. A string names a method."""

    target: Callable[..., Any] | str
    args: tuple[Any, ...]


Operand = Node | Derived


def derived(target: Callable[..., Any] | str, *args: Any) -> Derived:
    return Derived(target, args)


def nodes_in(*operands: Any) -> set[Node]:
    return {leaf for leaf in tree_leaves(operands) if isinstance(leaf, Node)}


def _map(function: Callable[[Any], Any], operands: Any) -> Any:
    return tree_map(function, operands, is_leaf=lambda each: isinstance(each, Derived))


def evaluate(target: Callable[..., Any] | str, *args: Any, **kwargs: Any) -> Any:
    if isinstance(target, str):
        return getattr(args[0], target)(*args[1:], **kwargs)
    return target(*args, **kwargs)


def example(operand: Any) -> Any:
    """Like `value`, for an operand or a structure of them."""
    if isinstance(operand, Derived):
        return evaluate(operand.target, *example(operand.args))
    return _map(example, operand) if isinstance(operand, list | tuple) else value(operand)


def add_call(graph: Graph, target: Callable[..., Any] | str, *args: Any, **kwargs: Any) -> Node:
    """Adds a node at the graph's insertion point, with its example."""
    kind = "call_method" if isinstance(target, str) else "call_function"
    node = graph.create_node(kind, target, args, kwargs)
    node.meta["example_value"] = evaluate(target, *example(args), **tree_map(example, kwargs))
    return node


class Inserter:
    """Turns operands into nodes. Equal ones become the same node."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.known: dict[Any, Node] = {}

    def __call__(self, operands: Any) -> Any:
        return _map(self._insert, operands)

    def _insert(self, operand: Any) -> Any:
        if not isinstance(operand, Derived):
            return operand
        if operand not in self.known:
            self.known[operand] = add_call(self._graph, operand.target, *self(operand.args))
        return self.known[operand]
