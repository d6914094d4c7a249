"""One call of ours, and the nodes that it would replace."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from freenorm._compile.graph import nodes
from freenorm._compile.graph.derived import Operand, derived, example, nodes_in
from freenorm._compile.graph.nodes import value
from freenorm._compile.patterns.linears import Linear
from freenorm._compile.patterns.norms import Norm

RESULT = derived("result")  # In an output's `form`, it stands for what the call returns.


class Output(NamedTuple):
    node: Node
    dtype: torch.dtype  # That of our result.
    form: Operand = RESULT
    is_for_layers: bool = False  # Only linear layers read it. Another output serves other users.


@dataclass(frozen=True, eq=False)
class Fusion:
    function: Callable[..., Any]
    arguments: dict[str, Any]
    outputs: list[Output]
    dtype: torch.dtype  # That of the products.
    linears: list[Linear] = field(default_factory=list)
    norms: list[Norm] = field(default_factory=list)
    # The replaced nodes read these too, but the call needs none of them.
    spare_inputs: set[Node] = field(default_factory=set)

    @property
    def name(self) -> str:
        return self.function.__name__

    @property
    def output_nodes(self) -> set[Node]:
        return {output.node for output in self.outputs}

    @property
    def trains(self) -> bool:
        return any(value(node).requires_grad for node in self.output_nodes)

    @property
    def is_surely_autocast(self) -> bool:
        return any(example(linear.weight).dtype != self.dtype for linear in self.linears)

    @cached_property
    def operands(self) -> set[Node]:
        return nodes_in(self.arguments, [output.form for output in self.outputs])

    @cached_property
    def inputs(self) -> set[Node]:
        return set(filter(nodes.has_tensors, self.operands | self.spare_inputs))

    @cached_property
    def replaced(self) -> set[Node]:
        """Every node from the inputs to the outputs, but for those that only give a size."""
        found, waiting = set(), list(self.output_nodes)
        while waiting:
            node = waiting.pop()
            if node not in found and node not in self.inputs and nodes.has_tensors(node):
                found.add(node)
                waiting += nodes.value_inputs(node)
        # A split may have pieces that nothing reads.
        pieces = (user for node in found if not nodes.is_tensor(node) for user in node.users)
        return found | {piece for piece in pieces if not piece.users}

    @cached_property
    def place(self) -> Node:
        """The call runs just before this node: at its first output, or once it has its operands."""
        return max(min(self.output_nodes), max(self.operands).next)
