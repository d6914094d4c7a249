"""Finds linear layers: products with a matrix, with any bias and the views around them."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node

from freenorm._compile.graph import nodes, sizes
from freenorm._compile.graph.derived import Operand, derived
from freenorm._compile.graph.nodes import arguments, value

_WIDTH_MULTIPLE = 8  # TMA needs rows of 16 bytes.


@dataclass(eq=False)
class Linear:
    x: Node
    weight: Operand  # `[out, in]`
    bias: Operand | None
    output: Node  # With the leading dimensions of x.
    entry: Node  # The user of x that belongs to this layer.

    @property
    def dtype(self) -> torch.dtype:
        """Under autocast, not that of its operands."""
        dtype: torch.dtype = value(self.output).dtype
        return dtype

    @property
    def is_aligned(self) -> bool:
        """A plan speaks only for the GEMM with the norm. Inductor can pad one that ours refuses."""
        widths = sizes.traced_sizes([value(each).shape[-1] for each in (self.x, self.output)])
        return all(width is not None and width % _WIDTH_MULTIPLE == 0 for width in widths)


def _weight(node: Any, transposed: bool) -> Any:
    source = nodes.first_input(node)
    if source is not None and nodes.operation(node) in ("t", "T", "mT"):
        return _weight(source, not transposed)
    is_matrix = nodes.is_tensor(node) and value(node).dim() == 2
    return None if not is_matrix else derived("t", node) if transposed else node


def _product(node: Node) -> tuple[Any, Operand | None, Any] | None:
    """The input, the weight and the bias."""
    if found := arguments(node, "linear", "input", "weight", "bias"):
        return found[0], _weight(found[1], False), found[2]
    if found := arguments(node, "addmm", "input", "mat1", "mat2"):
        return found[1], _weight(found[2], True), found[0]
    if found := arguments(node, "matmul", "input", "other"):
        return found[0], _weight(found[1], True), None
    return None


def _chain(node: Node, step: Callable[[Node], Node | None]) -> list[Node]:
    chain = [node]
    while following := step(chain[-1]):
        chain.append(following)
    return chain


def _outputs(
    product: Node, bias: Node | None, boundaries: Collection[Node]
) -> tuple[list[Node], Node | None]:
    """The nodes that hold the layer's result, and its bias, which may be added separately."""

    def view_after(node: Node) -> Node | None:
        user = nodes.sole_user(node)
        return user if node not in boundaries and nodes.same_rows_input(user) is node else None

    outputs = _chain(product, view_after)
    user = nodes.sole_user(outputs[-1])
    term = nodes.other_operand(user, "add", outputs[-1])
    is_bias = nodes.has_shape(term, value(product).shape[-1:])
    if user and bias is None and is_bias and value(user).dtype == value(product).dtype:
        return _chain(user, view_after), term
    return outputs, bias


def _linear(product: Node, boundaries: Collection[Node]) -> Linear | None:
    found = _product(product)
    if found is None:
        return None
    operand, weight, bias = found
    if not nodes.is_tensor(operand) or weight is None:
        return None
    if bias is not None and not nodes.has_shape(bias, value(product).shape[-1:]):
        return None

    def view_before(node: Node) -> Node | None:
        is_ours = len(node.users) == 1 and node not in boundaries
        # Under autocast, the layer rounds a widened input back to what it was.
        source = nodes.widened_input(node)
        is_undone = source is not None and value(source).dtype == value(product).dtype
        return (source if is_undone else nodes.same_rows_input(node)) if is_ours else None

    inputs = _chain(operand, view_before)
    outputs, bias = _outputs(product, bias, boundaries)
    for x, entry in reversed(list(zip(inputs, [product, *inputs], strict=False))):
        for output in reversed(outputs):
            if nodes.are_equal(value(x).shape[:-1], value(output).shape[:-1]):
                return Linear(x, weight, bias, output, entry)
    return None


class Linears:
    """All those of a graph. None reaches past any of the `boundaries`."""

    def __init__(self, graph: Graph, boundaries: Collection[Node]) -> None:
        found = [linear for node in graph.nodes if (linear := _linear(node, boundaries))]
        self._by_output = {linear.output: linear for linear in found}
        self._by_entry = {(linear.x, linear.entry): linear for linear in found}

    def __iter__(self) -> Iterator[Linear]:
        return iter(self._by_output.values())

    def making(self, node: Node) -> Linear | None:
        return self._by_output.get(node)

    def among_users(self, node: Node) -> list[Linear]:
        return [self._by_entry[node, user] for user in node.users if (node, user) in self._by_entry]

    def reading(self, node: Node) -> list[Linear]:
        """The layers whose input it is. Empty unless they are all of its users."""
        found = self.among_users(node)
        return found if len(found) == len(node.users) else []
