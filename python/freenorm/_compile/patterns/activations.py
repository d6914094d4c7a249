"""Follows the elementwise operators after a linear layer, to find an activation among them."""

from typing import NamedTuple

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from freenorm._calls.activations import ActivationName
from freenorm._calls.tracing import traced
from freenorm._compile.graph import nodes
from freenorm._compile.patterns import algebra
from freenorm._compile.patterns.algebra import Formula


class Activation(NamedTuple):
    name: ActivationName | None
    output: Node


def _constants(node: Node) -> dict[Node, torch.SymFloat]:
    """With dynamic shapes, Dynamo makes even `math.pi` symbolic."""
    numbers = {each: nodes.value(each) for each in node.all_input_nodes}
    return {
        each: number
        for each, number in numbers.items()
        if isinstance(number, torch.SymFloat) and traced(number) is not None
    }


def _formula(node: Node, formulas: dict[Node, Formula], dtype: torch.dtype) -> Formula | None:
    """None unless it is an elementwise function of the known nodes and of constants."""
    if not nodes.is_tensor(node) or nodes.rounds_otherwise(node, dtype):
        return None
    if (source := nodes.cast_input(node) or nodes.unchanged_input(node)) is not None:
        return formulas.get(source)
    known = {each: traced(number) for each, number in _constants(node).items()}
    known |= {each: formulas[each] for each in node.all_input_nodes if each in formulas}
    if len(known) < len(node.all_input_nodes):
        return None
    args, kwargs = map_arg((node.args, node.kwargs), known.__getitem__)
    return algebra.apply(nodes.operation(node), args, kwargs)


def activation_after(x: Node) -> Activation:
    """The longest one that alone reads x. With none, the name is None and the output is x."""
    formulas = {x: algebra.IDENTITY}
    found = Activation(None, x)
    waiting = set(x.users)
    while waiting:
        node = min(waiting)  # Nodes compare by their place in the graph.
        formula = _formula(node, formulas, nodes.value(x).dtype)
        if formula is None:
            break
        formulas[node] = formula
        waiting.remove(node)
        # A last call that changes nothing belongs to the linear layer after it.
        is_end = not waiting and nodes.unchanged_input(node) is None
        if is_end and (name := algebra.activation_name(formula)):
            found = Activation(name, node)
        waiting.update(node.users)
    for node in formulas:
        for number in _constants(node).values() if x < node <= found.output else ():
            float(number)  # Guards on it: another value would make another function.
    return found
