"""Finds LayerNorms and RMSNorms over the last dimension, built in or written out."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, Node

from freenorm._calls.arithmetic import wide_dtype
from freenorm._calls.checks import NormKind
from freenorm._calls.tracing import traced
from freenorm._compile import nodes
from freenorm._compile.nodes import arguments, either_order, value


@dataclass
class Norm:
    kind: NormKind
    x: Node
    eps: float | torch.SymFloat | torch.SymInt  # Dynamo may make a module's numbers symbolic.
    core: Node  # The one that scales the rows.
    weight: Node | None = None
    bias: Node | None = None
    zero_centered: bool = False
    output: Node = field(init=False)

    def __post_init__(self) -> None:
        self.output = self.core

    def arguments(self) -> dict[str, Any]:
        return {
            "norm": self.kind,
            "norm_weight": self.weight,
            "norm_bias": self.bias,
            "eps": self.eps,
            "zero_centered": self.zero_centered,
        }


def _furthest(node: Any, step: Callable[[Any], Node | None]) -> Any:
    while (source := step(node)) is not None:
        node = source
    return node


def _uncast(node: Any) -> Any:
    return _furthest(node, nodes.widened_input)


def _is_number(argument: object) -> bool:
    return isinstance(traced(value(argument)), int | float)


def _built_in(node: Node) -> Norm | None:
    common = ("input", "normalized_shape", "weight")
    kind: NormKind
    if found := arguments(node, "layer_norm", *common, "bias", "eps", "cudnn_enable"):
        x, shape, weight, bias, eps, _ = found
        kind, default_eps = "layer", 1e-5
    elif found := arguments(node, "rms_norm", *common, "eps"):
        x, shape, weight, eps = found
        kind, bias, default_eps = "rms", None, torch.finfo(wide_dtype(value(node).dtype)).eps
    else:
        return None
    if not nodes.is_tensor(x) or not isinstance(value(shape), list | tuple):
        return None
    if len(value(shape)) != 1:
        return None
    eps = default_eps if eps is None else value(eps)
    norm = Norm(kind, _uncast(x), eps, node, bias=_uncast(bias))
    if weight is not None:
        _set_gain(norm, weight)
    return norm


def unfit_norms(graph: Graph) -> Iterator[tuple[Node, str]]:
    """The calls of PyTorch's norms that `find_norms` passes over, each with the reason."""
    for node in graph.nodes:
        if nodes.operation(node) in ("layer_norm", "rms_norm") and _built_in(node) is None:
            if nodes.is_tensor(node):
                yield node, "it is not over the last dimension alone"
            else:
                yield node, "its input is of a tensor subclass, or under a torch.func transform"


def _is_over_rows(x: object, dim: Any, keepdim: object) -> bool:
    dims = list(dim) if isinstance(dim, list | tuple) else [dim]
    return nodes.is_tensor(x) and keepdim is True and dims in ([-1], [value(x).dim() - 1])


def _averaged(node: object) -> Any:
    """The x of `x.mean(-1, keepdim=True)`."""
    found = arguments(node, "mean", "input", "dim", "keepdim")
    return found[0] if found and _is_over_rows(*found) else None


def _base(node: object, exponent: float, name: str) -> Any:
    """The x of `x ** exponent`, which is also spelled `name(x)`."""
    if found := arguments(node, "pow", "input", "exponent"):
        return found[0] if found[1] == exponent else None
    return (arguments(node, name, "input") or [None])[0]


def _squared(node: object) -> Any:
    for left, right in either_order(node, "mul"):
        if _uncast(left) is _uncast(right):
            return left
    return _base(node, 2, "square")


def _rows(node: object) -> tuple[NormKind, Any]:
    """The norm that scales these rows, and its input: they are `x - mean(x)`, or just x."""
    node = _uncast(node)
    found = arguments(node, "sub", "input", "other")
    if found and _uncast(found[0]) is _uncast(_averaged(found[1])):
        return "layer", _uncast(found[0])
    return "rms", node


def _measured(node: object) -> tuple[NormKind, Any]:
    """The `_rows` of which this is the mean square."""
    if found := arguments(node, "var", "input", "dim", "unbiased", "keepdim", "correction"):
        x, dim, unbiased, keepdim, correction = found
        if _is_over_rows(x, dim, keepdim) and (unbiased is False or correction == 0):
            return "layer", _uncast(x)
    return _rows(_squared(_averaged(node)))


def _written_out(node: Node) -> Norm | None:
    """`rows * rsqrt(mean(rows ** 2) + eps)`, or the same with a division."""
    scalings = [
        (rows, _base(_furthest(scale, nodes.cast_input), -0.5, "rsqrt"))
        for rows, scale in either_order(node, "mul")
    ]
    if quotient := arguments(node, "div", "input", "other"):
        scalings.append((quotient[0], _base(quotient[1], 0.5, "sqrt")))
    for rows, radicand in scalings:
        for mean_square, eps in either_order(radicand, "add"):
            kind, x = _rows(rows)
            if _is_number(eps) and nodes.is_tensor(x) and _measured(mean_square) == (kind, x):
                return Norm(kind, x, value(eps), node)
    return None


def _set_gain(norm: Norm, gain: Node) -> None:
    norm.weight = _uncast(gain)
    for one, weight in either_order(norm.weight, "add"):
        if one == 1:
            norm.weight, norm.zero_centered = _uncast(weight), True


def _absorb(norm: Norm, user: Node) -> bool:
    """Takes in the norm's only user, if that is a cast, its gain or its bias."""
    row = value(norm.x).shape[-1:]
    gain = nodes.other_operand(user, "mul", norm.output)
    bias = nodes.other_operand(user, "add", norm.output)
    if nodes.has_shape(gain, row) and norm.weight is None and norm.bias is None:
        _set_gain(norm, gain)
    elif nodes.has_shape(bias, row) and norm.bias is None:
        norm.bias = _uncast(bias)
    elif norm.output not in (nodes.cast_input(user), nodes.unchanged_input(user)):
        return False
    norm.output = user
    return True


def find_norms(graph: Graph) -> list[Norm]:
    norms = [norm for node in graph.nodes if (norm := _built_in(node) or _written_out(node))]
    for norm in norms:
        while (user := nodes.sole_user(norm.output)) and _absorb(norm, user):
            pass
        # A cast that only widens the result belongs to what follows.
        if value(_uncast(norm.output)).dtype != value(norm.output).dtype:
            norm.output = _uncast(norm.output)
    return norms
