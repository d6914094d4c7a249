"""Finds a linear layer that is two layers joined, since its result is only ever cut in half."""

from dataclasses import replace

from torch.fx import Node

from freenorm._compile import nodes
from freenorm._compile.effects import storages
from freenorm._compile.linears import Half, Linear
from freenorm._compile.nodes import value

_SLICERS = ("getitem", "narrow")
_SPLITTERS = ("chunk", "split", "split_with_sizes", "tensor_split")


def _pieces(whole: Node) -> list[Node]:
    """Its users, with each one that splits it replaced by the users of that."""
    return [
        piece
        for user in whole.users
        for piece in (user.users if nodes.operation(user) in _SPLITTERS else [user])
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


def halves_of(joined: Linear) -> list[Linear]:
    """A layer for each half of the weight's outputs, in order, or else none."""
    pieces = _pieces(joined.output)
    halves = [
        replace(
            joined,
            weight=joined.weight._replace(half=index),
            bias=Half(joined.bias, index) if isinstance(joined.bias, Node) else None,
            output=piece,
        )
        for index in range(2)
        for piece in pieces
        if _is_half(piece, joined.output, index)
    ]
    return halves if len(pieces) == 2 and [it.weight.half for it in halves] == [0, 1] else []
