"""Finds a linear layer's branch, and the residual that is added to it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import torch
from torch.fx import Graph, Node

from freenorm._calls.arithmetic import wide_dtype
from freenorm._compile.graph import nodes
from freenorm._compile.graph.derived import Operand, derived, example
from freenorm._compile.graph.nodes import arguments, value
from freenorm._compile.patterns.dropout import dropout_input
from freenorm._compile.patterns.linears import Linear, Linears
from freenorm._compile.patterns.norms import Norm, is_per_sample


@dataclass(frozen=True)
class Sum:
    """`dropout(norm(linear)) * scales * factor + residual`, where only `linear` is required."""

    linear: Linear
    norm: Norm | None = None
    dropout: float = 0.0
    scales: tuple[Node, ...] = ()
    factor: float = 1.0
    residual: Node | None = None

    def _scale(self) -> Operand | None:
        like, wide = value(self.linear.output), wide_dtype(self.linear.dtype)
        scales: list[Operand] = [nodes.unwidened(each) for each in self.scales]
        if self.factor != 1 and not scales:
            return derived(filled, like.dim(), self.factor, wide, like.device)
        if (
            len(scales) > 1
            or self.factor != 1
            or not all(example(it).is_floating_point() for it in scales)
        ):
            scales = [derived("to", each, wide) for each in scales]
        factors: list[Any] = [*scales, *[self.factor] * (self.factor != 1)]
        return reduce(lambda *pair: derived("mul", *pair), factors) if factors else None

    def arguments(self) -> dict[str, Any]:
        found: dict[str, Any] = {"residual": self.residual}
        if self.dropout:
            found["dropout"] = self.dropout
        if (scale := self._scale()) is not None:
            for _ in range(value(self.linear.output).dim() - example(scale).dim()):
                is_row = nodes.are_equal(example(scale).shape, value(self.linear.output).shape[-1:])
                scale = scale if is_row else derived("unsqueeze", scale, 0)
            found["branch_scale"] = scale
        if norm := self.norm:
            found |= {"branch_norm": norm.kind, "branch_norm_weight": norm.weight}
            found["branch_norm_bias"] = norm.bias
        return found


def filled(rank: int, factor: float, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.full([1] * rank, factor, dtype=dtype, device=device)


def _is_scale(scale: object, term: Node) -> bool:
    """Whether it has one value or one row, for all rows or for each sample."""
    if not nodes.is_tensor(scale) or value(scale).is_complex():
        return False
    shape, whole = value(scale).shape, value(term).shape
    is_shared = nodes.are_equal(shape[:-1], [1] * len(shape[:-1]))
    return len(shape) <= len(whole) and (is_shared or is_per_sample(shape, whole))


class Sums:
    def __init__(self, graph: Graph, linears: Linears, norms: list[Norm]) -> None:
        self._linears = linears
        self._norms: Mapping[Node, Norm] = {norm.output: norm for norm in norms}
        additions = [it for it in graph.nodes if nodes.operation(it) in ("add", "addcmul")]
        self._by_linear: dict[Linear, list[tuple[Node, Sum]]] = {}
        for total in filter(nodes.is_tensor, additions):
            for found in self.making(total):
                self._by_linear.setdefault(found.linear, []).append((total, found))

    def ending(self, linear: Linear) -> list[tuple[Node, Sum]]:
        """The sums whose branch begins with this layer, each after its node."""
        return self._by_linear.get(linear, [])

    def _scaled(self, term: Node, rows: Any, scale: Any) -> Sum | None:
        """The branch `rows * scale`, which has the shape of `term`."""
        number = nodes.number(scale)
        is_scaled = number is not None or _is_scale(scale, term)
        if not is_scaled or not nodes.has_shape(rows, value(term).shape):
            return None
        if (found := self._branch(rows)) is None:
            return None
        if number is not None:
            return replace(found, factor=found.factor * float(number))
        return replace(found, scales=(*found.scales, scale))

    def _branch(self, term: Any) -> Sum | None:
        """Dropout and the scales commute, so they may come in any order."""
        if not nodes.is_tensor(term):
            return None
        if linear := self._linears.making(term):
            return Sum(linear)
        if norm := self._norms.get(term):
            linear = None if norm.has_samples else self._linears.making(norm.x)
            return Sum(linear, norm) if linear else None
        if source := nodes.unchanged_input(term) or nodes.cast_input(term):
            return self._branch(source)
        if dropped := dropout_input(term):
            found = self._branch(dropped[0])
            return replace(found, dropout=dropped[1]) if found and not found.dropout else None
        if quotient := arguments(term, "div", "input", "other"):
            number = nodes.number(quotient[1])
            return self._scaled(term, quotient[0], 1 / float(number)) if number else None
        products = (self._scaled(term, *pair) for pair in nodes.either_order(term, "mul"))
        return next(filter(None, products), None)

    def making(self, total: Node) -> Iterator[Sum]:
        """Each way to read a tensor as a branch, with or without a residual."""
        if found := self._branch(total):
            yield found
            return
        while (source := nodes.unchanged_input(total)) and len(source.users) == 1:
            total = source
        shape = value(total).shape
        for term, residual in nodes.either_order(total, "add"):
            fits = nodes.has_shape(term, shape) and nodes.has_shape(residual, shape)
            if fits and term is not residual and (found := self._branch(term)):
                yield replace(found, residual=residual)
        if terms := arguments(total, "addcmul", "input", "tensor1", "tensor2"):
            for rows, scale in (terms[1:], terms[:0:-1]):
                if nodes.has_shape(terms[0], shape) and (found := self._scaled(total, rows, scale)):
                    yield replace(found, residual=terms[0])
