"""Finds a linear layer that is two layers joined, since its result is only ever cut in half."""

import operator
from dataclasses import replace

from torch.fx import Node

from freenorm._compile.graph import nodes
from freenorm._compile.graph.derived import Operand, derived
from freenorm._compile.graph.effects import storages
from freenorm._compile.graph.nodes import value
from freenorm._compile.patterns.linears import Linear

_SLICERS = ("getitem", "narrow", "slice")


def _pieces(whole: Node) -> list[Node]:
    """Its users, with each one that splits it replaced by the users of that."""
    return [
        piece
        for user in whole.users
        for piece in (user.users if nodes.operation(user) in nodes.SPLITS else [user])
    ]


def _is_half(piece: Node, whole: Node, index: int) -> bool:
    """The traced view says which columns it has, however the cut is spelled."""
    if nodes.operation(piece) not in _SLICERS or storages([piece]) != storages([whole]):
        return False
    part, full = value(piece), value(whole)
    if part.dim() != full.dim():
        return False
    width, offset = part.shape[-1], part.storage_offset() - full.storage_offset()
    return nodes.are_equal(
        (*part.shape[:-1], 2 * width, part.stride(-1), full.stride(-1), offset),
        (*full.shape, 1, 1, index * width),
    )


def _half(operand: Operand, index: int) -> Operand:
    return derived(operator.getitem, derived("chunk", operand, 2), index)


def halves_of(joined: Linear) -> list[Linear]:
    """A layer for each half of the weight's outputs, in order, or else none."""
    pieces = _pieces(joined.output)
    found = [(i, piece) for i in range(2) for piece in pieces if _is_half(piece, joined.output, i)]
    if len(pieces) != 2 or [index for index, _ in found] != [0, 1]:
        return []
    return [
        replace(
            joined,
            weight=_half(joined.weight, index),
            bias=None if joined.bias is None else _half(joined.bias, index),
            output=piece,
        )
        for index, piece in found
    ]
