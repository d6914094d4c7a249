"""Finds rotary embeddings, however they are spelled, by running the graph on one symbolic head.

Each column of a tensor is a sum of terms. A term is a column of the head, times at most one column
of a table. A small real tensor holds the numbers of those sums, so PyTorch's own operators move
them about.
"""

from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from freenorm._calls.tracing import traced
from freenorm._compile.graph import nodes
from freenorm._compile.graph.derived import Operand, derived, evaluate, example
from freenorm._compile.graph.nodes import arguments, value
from freenorm._compile.graph.sizes import constant
from freenorm._compile.patterns.layouts import Layout, inverse, permuted
from freenorm._compile.patterns.values import Values

_MOVERS = (
    *("getitem", "slice", "select", "narrow", "chunk", "split", "split_with_sizes", "unbind"),
    *("tensor_split", "unsqueeze", "squeeze", "cat", "stack"),
)


_WIDEST = 4096


class _Entry(NamedTuple):
    """A column of a table, whose last `rank` dimensions count as one."""

    table: Operand
    rank: int
    column: int


_Term = tuple[int, _Entry | None]
_Sum = dict[_Term, int]


class Rope(NamedTuple):
    cos: Operand
    sin: Operand
    is_interleaved: bool
    dim: int


class Rotated(NamedTuple):
    """`rope` is None if the node rotates each pair by tables that might differ within the pair."""

    node: Node
    rope: Rope | None
    tables: set[Node]  # All that the rotation reads, besides the heads.


class _NoRotationError(Exception):
    """The step leads away from every rotation."""


def _require(condition: object) -> None:
    if not condition:
        raise _NoRotationError


class _Head:
    """The tensors that follow from a head. A complex one has a last dimension for its two parts."""

    def __init__(self, start: Node, values: Values) -> None:
        self._values, self._leading = values, value(start).shape[:-1]
        self._sums: list[_Sum] = []
        self.numbers: list[Any] = []  # Those that were taken at their traced values.
        self.size = self._number(value(start).shape[-1])
        self.tables: set[Node] = set()
        self._known: dict[Node, Any] = {
            start: self._new([{(j, None): 1} for j in range(self.size)], [self.size])
        }

    def _number(self, number: Any) -> int:
        self.numbers.append(number)
        _require(traced(number) is not None and traced(number) <= _WIDEST)
        return int(traced(number))

    def _new(self, sums: list[_Sum], trailing: Any) -> Tensor:
        self._sums += sums
        numbers = torch.arange(len(self._sums) - len(sums), len(self._sums), device="cpu")
        return numbers.view(*[1] * len(self._leading), *trailing)

    def sums(self, node: Any) -> list[_Sum]:
        _require(isinstance(node, Node) and isinstance(self._known.get(node), Tensor))
        return [self._sums[number] for number in self._known[node].flatten().tolist()]

    def _trailing(self, node: Node) -> list[int]:
        fake, rank = value(node), len(self._leading)
        _require(nodes.is_tensor(node) and nodes.are_equal(fake.shape[:rank], self._leading))
        return [self._number(size) for size in fake.shape[rank:]] + [2] * fake.is_complex()

    def _argument(self, node: Node) -> Any:
        _require(node in self._known or isinstance(value(node), int | torch.SymInt))
        return self._known[node] if node in self._known else self._number(value(node))

    def _entries(self, table: Node, trailing: list[int]) -> list[_Entry]:
        """The entry by which each element is multiplied."""
        _require(nodes.is_tensor(table) and table not in self._known)
        self.tables.add(table)
        original: Operand = self._values.original(table)
        original = derived(torch.view_as_real, original) if value(table).is_complex() else original
        shape = [self._number(size) for size in example(original).shape[-len(trailing) :]]
        _require(len(shape) == len(trailing))
        columns = torch.arange(torch.Size(shape).numel(), device="cpu").view(shape).expand(trailing)
        return [_Entry(original, len(shape), column) for column in columns.flatten().tolist()]

    def _product(self, node: Node, own: Node, table: Any, trailing: list[int]) -> list[_Sum]:
        _require(self._trailing(own) == trailing)
        if table == -1:
            return [_negated(each) for each in self.sums(own)]
        _require(nodes.is_tensor(table) and value(table).is_complex() == value(own).is_complex())
        sums, entries = self.sums(own), self._entries(table, trailing)
        if not value(node).is_complex():
            return [_times(*each) for each in zip(sums, entries, strict=True)]
        found = []
        for a, b, cos, sin in zip(sums[::2], sums[1::2], entries[::2], entries[1::2], strict=True):
            found.append(_added(_times(a, cos), _negated(_times(b, sin))))
            found.append(_added(_times(b, cos), _times(a, sin)))
        return found

    def _arithmetic(self, node: Node, trailing: list[int]) -> list[_Sum]:
        if found := arguments(node, "neg", "input"):
            return self._product(node, found[0], -1, trailing)
        for own, table in nodes.either_order(node, "mul"):
            if isinstance(own, Node) and own in self._known:
                return self._product(node, own, table, trailing)
        pair: Any = arguments(node, "add", "input", "other") or arguments(
            node, "sub", "input", "other"
        )
        _require(pair)
        left, right = map(self.sums, pair)
        _require(all(self._trailing(each) == trailing for each in pair))
        right = right if nodes.operation(node) == "add" else list(map(_negated, right))
        return [_added(*each) for each in zip(left, right, strict=True)]

    def take(self, node: Node) -> None:
        name, source = nodes.operation(node), nodes.first_input(node)
        _require(not nodes.is_in_place(node))
        if name in _MOVERS:
            _require(
                not any(
                    value(it).is_complex() for it in filter(nodes.is_tensor, node.all_input_nodes)
                )
            )
            args, kwargs = map_arg((node.args, node.kwargs), self._argument)
            try:
                found = evaluate(node.target, *args, **kwargs)
            except (IndexError, RuntimeError):  # It works on the tokens or on the heads.
                raise _NoRotationError from None
            if isinstance(found, Tensor):
                _require(list(found.shape) == [1] * len(self._leading) + self._trailing(node))
            self._known[node] = found
            return
        trailing = self._trailing(node)
        is_same = (
            nodes.cast_input(node) or nodes.unchanged_input(node) or nodes.reshaped_input(node)
        )
        if is_same or name in ("view_as_complex", "view_as_real"):
            self._known[node] = self._new(self.sums(source), trailing)
        else:
            self._known[node] = self._new(self._arithmetic(node, trailing), trailing)


def _negated(terms: _Sum) -> _Sum:
    return {term: -count for term, count in terms.items()}


def _added(left: _Sum, right: _Sum) -> _Sum:
    total = Counter(left)
    total.update(right)
    return dict(total)


def _times(terms: _Sum, entry: _Entry) -> _Sum:
    _require(all(factor is None for _, factor in terms))
    return {(column, entry): count for (column, _), count in terms.items()}


def _table(entries: list[_Entry], layout: Layout) -> Operand:
    """Has the tokens' dimensions, each of which may be 1, and a column for each pair."""
    table, rank, first = entries[0]
    step = entries[1].column - first if len(entries) > 1 else 1
    _require(step > 0 and entries == [(table, rank, first + step * j) for j in range(len(entries))])
    table = derived("flatten", table, -rank) if rank > 1 else table
    table = derived(torch.ops.aten.slice.Tensor, table, -1, first, entries[-1].column + 1, step)
    for _ in range(len(layout.sizes) - example(table).dim()):
        table = derived("unsqueeze", table, 0)
    table = permuted(table, inverse(layout.order or ()))
    _require(nodes.are_equal(example(table).shape[-2:-1], [1]))  # All heads turn alike.
    return derived("squeeze", table, -2)


def _factors(terms: _Sum, own: int, other: int) -> tuple[_Entry, _Entry, int]:
    """The cosine, the sine and its sign, in `x[own] * cos + x[other] * sign * sin`."""
    by_column: dict[int, Any] = {column: (entry, count) for (column, entry), count in terms.items()}
    _require(len(terms) == 2 and by_column.keys() == {own, other})
    (cos, one), (sin, sign) = by_column[own], by_column[other]
    _require(cos and sin and one == 1 and abs(sign) == 1)
    return cos, sin, sign


def _rope(sums: list[_Sum], layout: Layout, values: Values) -> Rope | None:
    dim = sum(terms != {(column, None): 1} for column, terms in enumerate(sums))
    _require(dim > 0 and dim % 2 == 0)
    is_interleaved = dim > 2 and any(column == 1 for column, _ in sums[0])
    pairs = [(2 * j, 2 * j + 1) if is_interleaved else (j, j + dim // 2) for j in range(dim // 2)]
    firsts = [_factors(sums[a], a, b) for a, b in pairs]
    seconds = [_factors(sums[b], b, a) for a, b in pairs]
    sign = seconds[0][2]
    _require(all(a[2] == -sign == -b[2] for a, b in zip(firsts, seconds, strict=True)))
    cos, sin = (_table(list(entries), layout) for entries in list(zip(*firsts, strict=True))[:2])

    def label(entry: _Entry) -> object:
        is_traced = entry.rank == 1 and isinstance(entry.table, Node)
        return values.columns(entry.table)[entry.column] if is_traced else entry

    if [[*map(label, it[:2])] for it in firsts] != [[*map(label, it[:2])] for it in seconds]:
        return None
    return Rope(cos, sin if sign > 0 else derived("neg", sin), is_interleaved, dim)


def rotation_after(start: Node, layout: Layout, values: Values) -> Rotated | None:
    """The rotation that alone reads these heads, and whose result has their layout."""
    if layout.order is None or not start.users or layout.sizes[-1] > _WIDEST:
        return None
    head, waiting = _Head(start, values), set(start.users)
    try:
        while waiting:
            node = min(waiting)  # Nodes compare by their place in the graph.
            head.take(node)
            waiting.remove(node)
            is_whole = nodes.has_shape(node, layout.shape) and not value(node).is_complex()
            if not waiting and head.tables and is_whole:
                rope = _rope(head.sums(node), layout, values)
                for number in head.numbers:
                    constant(number)
                return Rotated(node, rope, head.tables)
            waiting.update(node.users)
    except _NoRotationError:
        pass
    return None
