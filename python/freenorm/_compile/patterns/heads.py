"""Finds attention's projections, with any norm of each head and any rotation."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from torch.fx import Node

from freenorm._compile.graph import nodes
from freenorm._compile.graph.effects import storages
from freenorm._compile.graph.nodes import value
from freenorm._compile.graph.sizes import constant, traced_sizes
from freenorm._compile.patterns.layouts import Layout
from freenorm._compile.patterns.linears import Linear, Linears
from freenorm._compile.patterns.norms import Norm
from freenorm._compile.patterns.rope import Rope, rotation_after
from freenorm._compile.patterns.values import Values


@dataclass
class Part:
    """The queries, the keys or the values: some adjacent columns of a linear layer's result."""

    linear: Linear
    first_column: int
    node: Node  # The furthest that holds them.
    layout: Layout
    norm: Norm | None = None
    rope: Rope | None = None
    tables: set[Node] = field(default_factory=set)
    has_unknown_tables: bool = False  # A rotation follows that we cannot take.

    @property
    def is_transformed(self) -> bool:
        return self.norm is not None or self.rope is not None

    @property
    def width(self) -> int:
        return int(self.layout.flat.shape[-1])

    def is_like(self, other: "Part") -> bool:
        """Whether one call can transform both."""
        norms = [each.norm and each.norm.settings() for each in (self, other)]
        return norms[0] == norms[1] and self.rope == other.rope


def _layout_in(view: Node, whole: Node, size: int | None) -> Layout | None:
    """The traced view says which columns it has, however the cut is spelled.

    Flat rows count only with the `size` of their heads.
    """
    fake, full = value(view), value(whole)
    if not nodes.is_tensor(view) or not fake.dim() or fake.dtype != full.dtype:
        return None
    if None in traced_sizes((*fake.shape, *fake.stride())):
        return None
    tokens = list(zip(full.shape[:-1], full.stride()[:-1], strict=True))
    own = list(zip(fake.shape[:-1], fake.stride()[:-1], strict=True))
    places: list[int] = []
    for length, stride in tokens:
        matches = (
            index
            for index, each in enumerate(own)
            if index not in places and nodes.are_equal(each[:1], [length])
            if nodes.are_equal(each[1:], [stride]) or nodes.are_equal([length], [1])
        )
        places += [next(matches, -1)]
    rest = [index for index in range(len(own)) if index not in places]
    if (
        -1 in places
        or len(rest) > 1
        or not nodes.are_equal([fake.stride(-1), full.stride(-1)], [1, 1])
    ):
        return None
    width = constant(fake.shape[-1])
    if not rest:
        is_flat = size and width % size == 0 and places == sorted(places)
        return Layout((*full.shape[:-1], width // size, size), None) if size and is_flat else None
    heads, stride = map(constant, own[rest[0]])
    if heads > 1 and stride != width:
        return None
    order = [*places, *rest, len(own)]
    return Layout((*full.shape[:-1], heads, width), tuple(map(order.index, range(len(order)))))


class _Finder:
    def __init__(self, linear: Linear, norms: Mapping[Node, Norm], values: Values) -> None:
        self._linear, self._norms, self._values = linear, norms, values

    def _part(self, view: Node, size: int | None) -> Part | None:
        whole = self._linear.output
        layout = _layout_in(view, whole, size)
        if layout is None or size not in (None, layout.sizes[-1]):
            return None
        first = constant(value(view).storage_offset() - value(whole).storage_offset())
        part = Part(self._linear, first, view, layout)
        for part.node, part.layout in layout.chain(view):
            if part.layout.order and (norm := self._norms.get(part.node)):
                if not norm.has_samples:
                    part.norm, (part.node, part.layout) = (
                        norm,
                        list(part.layout.chain(norm.output))[-1],
                    )
                break
        if rotated := rotation_after(part.node, part.layout, self._values):
            part.has_unknown_tables = rotated.rope is None
            if rotated.rope:
                part.rope, part.tables = rotated.rope, rotated.tables
                part.node, part.layout = list(part.layout.chain(rotated.node))[-1]
        return part

    def _views(self, node: Node) -> list[Node]:
        """Its users, if all are views of it."""
        own = storages([self._linear.output])
        is_cut = all(
            storages([user]) == own
            if nodes.is_tensor(user)
            else nodes.operation(user) in nodes.SPLITS
            for user in node.users
        )
        return list(node.users) if is_cut and not any(map(nodes.is_in_place, node.users)) else []

    def parts(self, node: Node, size: int | None = None) -> list[Part]:
        """Divides a view no further than its transforms, or its several uses, ask."""
        own = self._part(node, size)
        if own and (own.is_transformed or own.has_unknown_tables):
            return [own]
        below = [part for user in self._views(node) for part in self.parts(user, size)]
        is_divided = len(below) > 1 and len({part.first_column for part in below}) == len(below)
        if own is None or (is_divided and _size_of(below) == own.layout.sizes[-1]):
            return below
        return below if any(it.is_transformed or it.has_unknown_tables for it in below) else [own]


def _size_of(parts: Sequence[Part]) -> Any:
    """That of the transformed heads, or else of any."""
    return max(parts, key=lambda part: part.is_transformed).layout.sizes[-1]


def _covers(parts: list[Part], linear: Linear) -> bool:
    edges = list(accumulate((part.width for part in parts), initial=0))
    firsts = [part.first_column for part in parts]
    return nodes.are_equal([*firsts, value(linear.output).shape[-1]], edges)


def _projections(
    group: list[Linear], norms: Mapping[Node, Norm], values: Values
) -> Iterator[list[Part]]:
    finders = [_Finder(linear, norms, values) for linear in group]
    guess = [
        part for it, linear in zip(finders, group, strict=True) for part in it.parts(linear.output)
    ]
    if not guess:
        return
    single: list[Part] = []
    for finder, linear in zip(finders, group, strict=True):
        parts = sorted(finder.parts(linear.output, _size_of(guess)), key=lambda it: it.first_column)
        if _covers(parts, linear) and len(parts) == 3:
            yield parts
        elif _covers(parts, linear) and len(parts) == 1:
            single += parts
    # A layer beside them, such as a gate, stays out. The values' layer is the one after the keys'.
    transformed = [part for part in single if part.is_transformed]
    later = [it for it in single if not it.is_transformed and it.layout.order]
    later += [it for it in single if not it.is_transformed and not it.layout.order]
    if len(transformed) == 2 and transformed[0].is_like(transformed[1]):
        yield transformed + later[:1]
    elif transformed and len(group) <= 2:  # As in cross-attention.
        yield from ([part] for part in transformed)
    elif len(single) == 3 and not transformed:
        yield single


def find_projections(linears: Linears, norms: list[Norm], values: Values) -> list[list[Part]]:
    """Each has the queries, and then any keys and any values."""
    groups: dict[Node, list[Linear]] = {}
    for linear in linears:
        groups.setdefault(linear.x, []).append(linear)
    by_input = {norm.x: norm for norm in norms}
    return [
        parts
        for group in groups.values()
        for parts in _projections(group, by_input, values)
        if parts[0].is_like(parts[len(parts) > 1])
        and not any(it.is_transformed for it in parts[2:])
    ]
