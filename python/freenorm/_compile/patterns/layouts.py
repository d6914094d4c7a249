"""Follows a tensor of `[tokens..., heads, size]` through the views that rearrange it."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch.fx import Node

from freenorm._compile.graph import nodes
from freenorm._compile.graph.derived import Operand, derived
from freenorm._compile.graph.nodes import value
from freenorm._compile.graph.sizes import traced_sizes


class Layout(NamedTuple):
    """`order` gives each of a tensor's dimensions in terms of `sizes`. It is None for flat rows."""

    sizes: tuple[Any, ...]  # The tokens' sizes, and then two integers: the heads and their size.
    order: tuple[int, ...] | None

    @property
    def plain(self) -> "Layout":
        return Layout(self.sizes, tuple(range(len(self.sizes))))

    @property
    def flat(self) -> "Layout":
        return Layout(self.sizes, None)

    @property
    def shape(self) -> tuple[Any, ...]:
        if self.order is None:
            return *self.sizes[:-2], self.sizes[-2] * self.sizes[-1]
        return tuple(self.sizes[index] for index in self.order)

    def after(self, user: Node) -> "Layout | None":
        """That of a node which only rearranges or casts a tensor of this layout."""
        if nodes.cast_input(user) or nodes.unchanged_input(user):
            return self
        if (steps := nodes.permutation(user)) and self.order:
            order = tuple(self.order[index] for index in steps)
            return Layout(self.sizes, order) if order[-1] == self.order[-1] else None
        if nodes.reshaped_input(user) and self.order in (None, self.plain.order):
            return next(
                (it for it in (self.plain, self.flat) if nodes.has_shape(user, it.shape)), None
            )
        return None

    def chain(self, node: Node) -> Iterator[tuple[Node, "Layout"]]:
        """The node, which has this layout, and each sole user after it that has one."""
        yield node, self
        user = nodes.sole_user(node)
        if user and nodes.first_input(user) is node and (layout := self.after(user)):
            yield from layout.chain(user)

    def arrange(self, plain: Operand) -> Operand:
        if self.order is None:
            return derived("flatten", plain, -2)
        return permuted(plain, self.order)

    def with_strides_of(self, node: Node, plain: Operand) -> Operand:
        """Like `arrange`, with a copy if the node's dimensions lie in another order in memory."""
        strides, shape = traced_sizes(value(node).stride()), traced_sizes(value(node).shape)
        stored = sorted(range(len(shape)), key=lambda index: -strides[index])
        ours = [(self.order or range(len(shape)))[index] for index in stored if shape[index] > 1]
        if ours == sorted(ours):
            return self.arrange(plain)
        return permuted(
            derived("contiguous", permuted(self.arrange(plain), stored)), inverse(stored)
        )


def inverse(order: Sequence[int]) -> list[int]:
    return [list(order).index(index) for index in range(len(order))]


def permuted(operand: Operand, order: Sequence[int]) -> Operand:
    return operand if list(order) == sorted(order) else derived("permute", operand, tuple(order))
