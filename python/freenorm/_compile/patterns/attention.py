"""Finds attention: calls of SDPA, and two products with softmax or an activation between them."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from freenorm._compile.graph import nodes
from freenorm._compile.graph.derived import Operand, derived, example
from freenorm._compile.graph.nodes import arguments, value
from freenorm._compile.graph.sizes import constant
from freenorm._compile.patterns.activations import activation_after
from freenorm._compile.patterns.dropout import KEPT, dropout_input, may_draw
from freenorm._compile.patterns.layouts import Layout, inverse, permuted
from freenorm._compile.patterns.values import Values

SDPA = "scaled_dot_product_attention"
_SDPA_PARAMETERS = (
    "query",
    "key",
    "value",
    "attn_mask",
    "dropout_p",
    "is_causal",
    "scale",
    "enable_gqa",
)
_HEADS_FIRST = (0, 2, 1, 3)


class Heads(NamedTuple):
    """A tensor whose dimensions are those of `[B, L, H, D]`, in this order."""

    node: Node
    order: tuple[int, ...]

    def plain(self) -> Operand:
        return permuted(self.node, inverse(self.order))

    def ungrouped(self) -> Operand | None:
        """The same before each of its heads was repeated."""
        source = _before_repeat(self.node, self.order.index(2))
        return None if source is None else permuted(source, inverse(self.order))


@dataclass
class Attention:
    core: Node  # The call of SDPA, or the product of the queries and the keys.
    q: Heads
    k: Heads
    v: Heads
    result: Heads
    options: dict[str, Any]  # Those of `gdpa`.
    # The result is then multiplied or divided by numbers, which the graph applies to the probs.
    factors: list[tuple[str, Any]] = field(default_factory=list)

    @property
    def layout(self) -> Layout:
        batch, length, heads, size = example(self.result.plain()).shape
        return Layout((batch, length, constant(heads), constant(size)), self.result.order)

    def output(self) -> tuple[Node, Layout]:
        """The furthest rearrangement of the result. A cast that ends it belongs to what follows."""
        dtype, chain = value(self.result.node).dtype, self.layout.chain(self.result.node)
        return [each for each in chain if value(each[0]).dtype == dtype][-1]

    def keys_and_values(self) -> dict[str, Operand]:
        k, v = self.k.ungrouped(), self.v.ungrouped()
        if k is not None and v is not None and nodes.are_equal(example(k).shape, example(v).shape):
            return {"k": k, "v": v}
        return {"k": self.k.plain(), "v": self.v.plain()}


class Unfit(NamedTuple):
    core: Node
    reason: str


def _before_repeat(node: Node, axis: int) -> Operand | None:
    source = nodes.first_input(node)
    if source is None or len(node.users) != 1:
        return None
    if steps := nodes.permutation(node):
        inner = _before_repeat(source, steps[axis])
        return None if inner is None else permuted(inner, steps)
    if nodes.unchanged_input(node):
        return _before_repeat(source, axis)
    if found := arguments(node, "repeat_interleave", "input", "repeats", "dim", "output_size"):
        return source if nodes.number(found[1]) and found[2] in (axis, axis - 4) else None
    narrow = nodes.first_input(source)
    is_expanded = nodes.operation(source) == "expand" and len(source.users) == 1
    if (
        narrow is None
        or not is_expanded
        or not nodes.reshaped_input(node)
        or value(source).dim() != 5
    ):
        return None
    wide, before = list(value(source).shape), slice(axis, axis + 2)
    merged, single = wide.copy(), wide.copy()
    merged[before], single[axis + 1] = [wide[axis] * wide[axis + 1]], 1
    is_repeat = nodes.has_shape(node, merged) and nodes.has_shape(narrow, single)
    return derived("squeeze", narrow, axis + 1) if is_repeat else None


def _boolean(mask: Node, hidden: float, seen: float, values: Values) -> Operand | None:
    """True where a mask has `seen`, if its only other value is `hidden`."""
    if value(mask).dtype == torch.bool:
        return mask
    possible = None if value(mask).requires_grad else values.possible(mask)
    return derived("eq", mask, seen) if possible and possible <= {hidden, seen} else None


def _sdpa(node: Node, values: Values) -> Attention | Unfit:
    found = arguments(node, SDPA, *_SDPA_PARAMETERS)
    if not found or not all(map(nodes.is_tensor, found[:3])):
        return Unfit(node, nodes.NOT_PLAIN)
    *tensors, mask, rate, is_causal, scale, _ = found
    q, k, v = (Heads(each, _HEADS_FIRST) for each in tensors)
    if any(value(each).dim() != 4 for each in tensors):
        return Unfit(node, "its operands do not have four dimensions")
    if isinstance(is_causal, Node) or any(it and nodes.number(it) is None for it in (rate, scale)):
        return Unfit(node, "an option depends on the data")
    options: dict[str, Any] = {"activation": "softmax", "causal": bool(is_causal)}
    options |= {"scale": nodes.number(scale), "dropout": nodes.number(rate) or 0.0}
    if is_causal and not nodes.are_equal(*([value(each).shape[2]] for each in tensors[:2])):
        return Unfit(node, "it is causal from the first key, with another number of queries")
    if options["dropout"] and not may_draw():
        return Unfit(node, KEPT)
    if mask is not None:
        options["mask"] = _boolean(mask, -torch.inf, 0, values) if nodes.is_tensor(mask) else None
        if options["mask"] is None:
            return Unfit(node, "its mask is added to the scores, and may hold any numbers")
    return Attention(node, q, k, v, Heads(node, _HEADS_FIRST), options)


class _Product(NamedTuple):
    """A batched product of two tensors of four dimensions, in the letters of `einsum`."""

    operands: tuple[Node, Node]
    letters: tuple[str, str, str]


def _product(node: object) -> _Product | None:
    pair: Any = arguments(node, "matmul", "input", "other")
    equation = "bhik,bhkj->bhij"
    if isinstance(node, Node) and nodes.operation(node) == "einsum" and nodes.is_tensor(node):
        equation, *rest = node.args  # type: ignore[assignment]
        pair = rest[0] if isinstance(rest[0], list | tuple) else rest
    if (
        not pair
        or len(pair) != 2
        or not all(nodes.is_tensor(it) and value(it).dim() == 4 for it in pair)
    ):
        return None
    letters: Any = tuple(str(equation).replace(" ", "").replace("->", ",").split(","))
    is_plain = len(letters) == 3 and all(
        len(set(it)) == len(it) == 4 and it.isalpha() for it in letters
    )
    return _Product((pair[0], pair[1]), letters) if is_plain else None


def _order(letters: str, plain: str) -> tuple[int, ...] | None:
    return tuple(map(plain.index, letters)) if sorted(letters) == sorted(set(plain)) else None


class _Probs:
    """Walks from the scores, which are `[B, H, L, L_k]`, to what multiplies the values."""

    def __init__(self, scores: Node, values: Values) -> None:
        self.node, self._values = scores, values
        self.options: dict[str, Any] = {"scale": 1.0}
        self.factors: list[tuple[str, Any]] = []

    def _user(self) -> Node | None:
        """The sole user, after any casts."""
        while (user := nodes.sole_user(self.node)) and self.node in (
            nodes.cast_input(user),
            nodes.unchanged_input(user),
        ):
            self.node = user
        return user if nodes.has_shape(user, value(self.node).shape) else None

    def _factor(self, user: Node) -> tuple[str, Any] | None:
        quotient = arguments(user, "div", "input", "other")
        other = nodes.other_operand(user, "mul", self.node)
        found = ("div", quotient[1]) if quotient and quotient[0] is self.node else ("mul", other)
        return found if nodes.number(found[1]) else None

    def _hides(self, user: Node, fill: float) -> Operand | None:
        """The mask, if the user puts `fill` in the place of some elements."""
        if found := arguments(user, "masked_fill", "input", "mask", "value"):
            is_ours = found[0] is self.node and found[2] == fill
            return derived("logical_not", found[1]) if is_ours else None
        if (
            found := arguments(user, "where", "condition", "input", "other")
        ) and user.op == "call_function":
            return found[0] if found[1] is self.node and found[2] == fill else None
        other = nodes.other_operand(user, "mul" if fill == 0 else "add", self.node)
        if not nodes.is_tensor(other) or (fill != 0 and value(other).dtype == torch.bool):
            return None
        return _boolean(other, fill, int(fill == 0), self._values)

    def _take_mask(self, user: Node, fill: float) -> bool:
        mask = self._hides(user, fill)
        if mask is not None:
            earlier = self.options.get("mask")
            self.options["mask"] = (
                mask if earlier is None else derived("logical_and", earlier, mask)
            )
            self.node = user
        return mask is not None

    def take_weights(self) -> bool:
        while (user := self._user()) and (factor := self._factor(user)):
            number = float(nodes.number(factor[1]))
            self.options["scale"] *= number if factor[0] == "mul" else 1 / number
            self.node = user
        while (user := self._user()) and self._take_mask(user, -torch.inf):
            pass
        softmax = arguments(user, "softmax", "input", "dim", "dtype") or (
            arguments(user, "softmax", "input", "dim", "_stacklevel", "dtype")
        )
        if user and softmax and softmax[1] in (-1, 3):
            self.options["activation"], self.node = "softmax", user
            return True
        self.options["activation"], self.node = activation_after(self.node)
        return "mask" not in self.options

    def take_the_rest(self) -> None:
        """These steps commute. A mask after softmax would leave its sums as they were."""
        while user := self._user():
            if factor := self._factor(user):
                self.factors.append(factor)
            elif "dropout" not in self.options and (dropped := dropout_input(user)):
                self.options["dropout"] = dropped[1]
            elif self.options["activation"] == "softmax" or not self._take_mask(user, 0):
                return
            self.node = user


def _written_out(scores: Node, values: Values) -> Attention | Unfit | None:
    first = _product(scores)
    if first is None:
        return None
    b, h, i, j = list(first.letters[2])
    (d,) = set(first.letters[0]) - {b, h, i, j} or {""}
    probs = _Probs(scores, values)
    is_known = probs.take_weights()
    probs.take_the_rest()
    result = nodes.sole_user(probs.node)
    second = _product(result)
    if not is_known or result is None or second is None or second.operands[0] is not probs.node:
        return None
    b2, h2, i2, j2 = list(second.letters[0])
    e = "".join(set(second.letters[1]) - {b2, h2, i2, j2})
    tensors = (*first.operands, second.operands[1], result)
    letters = (*first.letters[:2], *second.letters[1:])
    plain = (b + i + h + d, b + j + h + d, b2 + j2 + h2 + e, b2 + i2 + h2 + e)
    orders: list[Any] = [_order(*each) for each in zip(letters, plain, strict=True)]
    if None in orders:
        return None
    if probs.factors and value(result).dtype == torch.float16:
        return Unfit(scores, "its weights are scaled, and in fp16 our unscaled sum might overflow")
    q, k, v, output = map(Heads, tensors, orders)
    return Attention(scores, q, k, v, output, probs.options, probs.factors)


def find_attentions(graph: Graph, values: Values) -> list[Attention | Unfit]:
    found: list[Attention | Unfit] = []
    for node in graph.nodes:
        is_second_product = any(
            isinstance(it, Attention) and it.result.node is node for it in found[-4:]
        )
        if nodes.operation(node) == SDPA:
            found.append(_sdpa(node, values))
        elif not is_second_product and (attention := _written_out(node, values)):
            found.append(attention)
    return found


def is_only_attended(node: Node, dtype: torch.dtype) -> bool:
    """Whether only attention in this dtype reads it. Its own dtype and strides are then free."""

    def reads(user: Node) -> bool:
        if nodes.operation(user) == SDPA or _product(user):
            return nodes.is_tensor(user) and value(user).dtype == dtype and node in user.args[:3]
        name = nodes.operation(user)
        moves = name in (
            "getitem",
            "unsqueeze",
            "expand",
            "reshape",
            "contiguous",
            "repeat_interleave",
        )
        is_view = nodes.first_input(user) is node and (moves or nodes.permutation(user))
        return bool(is_view) and is_only_attended(user, dtype)

    return all(map(reads, node.users))
