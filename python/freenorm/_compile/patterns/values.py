"""Proves facts about the values of tensors that come from outside a fusion: masks and tables."""

import operator
from collections.abc import Callable, Hashable, Mapping
from functools import cache
from itertools import product
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from freenorm._compile.graph import nodes
from freenorm._compile.graph.effects import Effects, storages, was_written
from freenorm._compile.graph.nodes import arguments, value
from freenorm._compile.graph.sizes import constant

# Each element of their result is one of their first argument's.
_ROW_MOVERS = (
    *("unsqueeze", "squeeze", "expand", "getitem", "slice", "select", "narrow", "contiguous"),
    *("view", "reshape", "flatten", "unflatten", "transpose", "permute"),
)
_MOVERS = (*_ROW_MOVERS, "clone", "detach", "repeat", "repeat_interleave", "chunk", "split")
_ARITHMETIC: dict[str, Callable[[float, float], float]] = {
    "add": operator.add,
    "sub": operator.sub,
    "rsub": lambda left, right: right - left,
    "mul": operator.mul,
}
_ELEMENTWISE = (*_ARITHMETIC, "div", "neg", "cos", "sin", "clone", "detach", "contiguous")
_WIDEST = 4096

Columns = tuple[Hashable, ...]


def _is_last(dimension: Any, node: Node) -> bool:
    return dimension in (-1, value(node).dim() - 1)


def _is_repeatable(node: Node) -> bool:
    """Whether its result follows from its arguments."""
    name = nodes.operation(node)
    if name == "getitem" or name in nodes.CASTS:
        return True
    packet = getattr(torch.ops.aten, name, None) if name and "empty" not in name else None
    tags = (getattr(packet, each).tags for each in (packet.overloads() if packet else ()))
    return packet is not None and not any(torch.Tag.nondeterministic_seeded in it for it in tags)


class Values:
    """`sources` has, for each input or result of a region, the nodes on the other side."""

    def __init__(self, sources: Mapping[Node, list[Node]]) -> None:
        self._sources, self._effects = sources, cache(Effects)
        self._first: dict[str, Node] = {}
        self.original, self.columns = cache(self._original), cache(self._columns)

    def writers(self, node: Node) -> set[Node]:
        """The nodes that may change this tensor, or one of which it is a view."""
        own, writes = storages([node]), self._effects(node.graph).writes
        found = {writer for writer, written in writes.items() if own & storages(written)}
        return found if found and was_written(node) else set()

    def _original(self, node: Node, depth: int = 16) -> Node:
        """The same for all nodes that apply the same steps to the same tensors."""
        if (
            depth == 0
            or not _is_repeatable(node)
            or any(map(self.writers, (node, *node.all_input_nodes)))
        ):
            return node
        given = map_arg((node.args, node.kwargs), lambda each: self.original(each, depth - 1))
        dtype = getattr(value(node), "dtype", None)
        return self._first.setdefault(f"{nodes.operation(node)} {given} {dtype}", node)

    def _columns(self, node: Node) -> Columns:
        """A label for each index of the last dimension. Equal labels mean equal values."""
        width = constant(value(node).shape[-1]) if value(node).dim() else 1
        found = None if width > _WIDEST or self.writers(node) else self._traced_columns(node, width)
        labels: dict[Hashable, int] = {}
        return tuple((node, labels.setdefault(it, len(labels))) for it in found or range(width))

    def _together(self, tensors: list[Node], width: int) -> Columns | None:
        if not all(map(nodes.is_tensor, tensors)):
            return None
        each = [self.columns(tensor) for tensor in tensors]
        return tuple(zip(*(it * (width // len(it)) for it in each), strict=True))

    def _traced_columns(self, node: Node, width: int) -> Columns | None:
        name, source = nodes.operation(node), nodes.first_input(node)
        if node in self._sources:
            return self._together(self._sources[node], width)
        if name in _ELEMENTWISE or nodes.cast_input(node):
            return self._together(list(filter(nodes.has_tensors, nodes.value_inputs(node))), width)
        if (found := arguments(node, "cat", "tensors", "dim")) and isinstance(
            found[0], list | tuple
        ):
            if all(map(nodes.is_tensor, found[0])) and _is_last(found[1] or 0, node):
                return tuple(label for part in found[0] for label in self.columns(part))
            return None
        if source is None or not value(source).dim():
            return None
        if found := arguments(node, "repeat_interleave", "input", "repeats", "dim", "output_size"):
            is_even = isinstance(found[1], int) and _is_last(found[2], node)
            return (
                tuple(it for it in self.columns(source) for _ in range(found[1]))
                if is_even
                else None
            )
        if name in ("repeat", "tile"):
            return self.columns(source) * (width // len(self.columns(source)))
        if (found := arguments(source, "stack", "tensors", "dim")) and nodes.reshaped_input(node):
            is_pairs = _is_last(found[1], source) and width == value(source).shape[-2:].numel()
            pairs: Any = is_pairs and self._together(list(found[0]), width // len(found[0]))
            return tuple(label for pair in pairs for label in pair) if pairs else None
        return self.columns(source) if _keeps_columns(node, source) else None

    def possible(self, operand: Any) -> set[float] | None:
        """Every value that a mask's elements can have, or None if that is not known."""
        if isinstance(operand, int | float):
            return {float(operand)}
        if not nodes.is_tensor(operand):
            return None
        if value(operand).dtype == torch.bool:
            return {0, 1}
        if operand in self._sources:
            each: list[Any] = [self.possible(it) for it in self._sources[operand]]
            return None if None in each or self.writers(operand) else set().union(*each)
        name, source = nodes.operation(operand), nodes.first_input(operand)
        if found := arguments(operand, "masked_fill", "input", "mask", "value"):
            if nodes.is_in_place(operand) and self.writers(operand) == {operand}:
                is_fresh = nodes.operation(source) in ("zeros", "zeros_like")
                return {0, found[2]} if is_fresh and isinstance(found[2], float) else None
            return self._combined([found[0], found[2]], None, operand)
        if source and (name in _MOVERS or name in nodes.CASTS):
            is_view = storages([operand]) == storages([source])
            keeps_bits = name != "view" or value(source).dtype == value(operand).dtype
            is_safe = keeps_bits and (is_view or not self.writers(operand))
            found_values = self.possible(source) if is_safe else None
            # A cast to an integer or to another float keeps these few values, if not others.
            is_exact = value(operand).is_floating_point() or found_values == {0, 1}
            return (
                found_values if is_exact and (found_values or set()) <= {0, 1, -torch.inf} else None
            )
        if found := arguments(operand, "where", "condition", "input", "other"):
            return (
                self._combined(found[1:], None, operand) if operand.op == "call_function" else None
            )
        if name in _ARITHMETIC and (found := arguments(operand, name, "input", "other")):
            return self._combined(found, _ARITHMETIC[name], operand)
        is_zero = name in ("zeros", "zeros_like") and not self.writers(operand)
        return {0} if is_zero else None

    def _combined(
        self, operands: list[Any], function: Callable[[float, float], float] | None, result: Node
    ) -> set[float] | None:
        """With no function, each element of the result is that of either operand."""
        left, right = map(self.possible, operands)
        if left is None or right is None or self.writers(result):
            return None
        return left | right if function is None else {function(*it) for it in product(left, right)}


def _keeps_columns(node: Node, source: Node) -> bool:
    """Whether each of its rows is a row of the source."""
    before, after = value(source), value(node)
    if not after.dim() or not nodes.are_equal(before.shape[-1:], after.shape[-1:]):
        return False
    if found := arguments(node, "index_select", "input", "dim", "index"):
        return not _is_last(found[1], node)
    if nodes.operation(node) not in _ROW_MOVERS or before.dtype != after.dtype:
        return False
    if storages([node]) == storages([source]):
        return (
            nodes.are_equal([before.stride(-1)], [after.stride(-1)])
            and (nodes.permutation(node) or [before.dim() - 1])[-1] == before.dim() - 1
        )
    index = node.args[1]  # Any other copy is a reshape, or picks rows by their positions.
    is_lookup = nodes.is_tensor(index) and value(index).dtype != torch.bool and before.dim() > 1
    return nodes.operation(node) != "getitem" or is_lookup
