"""Finds LayerNorms and RMSNorms over the last dimension, built in or written out."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any

import torch
from torch.fx import Graph, Node

from freenorm._calls.arithmetic import wide_dtype
from freenorm._calls.checks import NormKind
from freenorm._compile.graph import nodes
from freenorm._compile.graph.nodes import arguments, either_order, unwidened, value
from freenorm._compile.graph.sizes import traced_sizes

_FEWEST_ROWS = 128  # In a sample. The kernels fuse no vector for a shorter one.


@dataclass(eq=False)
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

    @property
    def has_samples(self) -> bool:
        return any(each is not None and value(each).dim() > 1 for each in (self.weight, self.bias))

    def settings(self) -> tuple[Any, ...]:
        """What two norms must share to be in one call."""
        return self.kind, float(self.eps), self.zero_centered

    def arguments(self) -> dict[str, Any]:
        return {
            "norm": self.kind,
            "norm_weight": self.weight,
            "norm_bias": self.bias,
            "eps": self.eps,
            "zero_centered": self.zero_centered,
        }


def is_per_sample(shape: Sequence[Any], whole: Sequence[Any]) -> bool:
    """Whether its leading sizes are the first of `whole` and then ones, at least one of them."""
    rank = len(whole) - 1
    return any(
        nodes.are_equal(shape[:-1], [*whole[:depth], *[1] * (rank - depth)])
        for depth in range(rank)
    )


def _is_affine(term: object, x: Node) -> bool:
    """Whether it is a row for all of x, or as in adaLN for each sample."""
    whole = value(x).shape
    if not nodes.is_tensor(term) or not nodes.are_equal(value(term).shape[-1:], whole[-1:]):
        return False
    shape = value(term).shape
    if len(shape) == 1 or not is_per_sample(shape, whole) or None in traced_sizes(whole):
        return len(shape) == 1
    return bool(prod(traced_sizes(whole)) >= _FEWEST_ROWS * prod(traced_sizes(shape)))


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
    norm = Norm(kind, unwidened(x), eps, node, bias=unwidened(bias))
    if weight is not None:
        _set_gain(norm, weight)
    return norm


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
        if unwidened(left) is unwidened(right):
            return left
    return _base(node, 2, "square")


def _rows(node: object) -> tuple[NormKind, Any]:
    """The norm that scales these rows, and its input: they are `x - mean(x)`, or just x."""
    node = unwidened(node)
    found = arguments(node, "sub", "input", "other")
    if found and unwidened(found[0]) is unwidened(_averaged(found[1])):
        return "layer", unwidened(found[0])
    return "rms", node


def _measured(node: object) -> tuple[NormKind, Any]:
    """The `_rows` of which this is the mean square."""
    if found := arguments(node, "var", "input", "dim", "unbiased", "keepdim", "correction"):
        x, dim, unbiased, keepdim, correction = found
        if _is_over_rows(x, dim, keepdim) and (unbiased is False or correction == 0):
            return "layer", unwidened(x)
    return _rows(_squared(_averaged(node)))


def _before_casts(node: Any) -> Any:
    source = nodes.cast_input(node)
    return node if source is None else _before_casts(source)


def _written_out(node: Node) -> Norm | None:
    """`rows * rsqrt(mean(rows ** 2) + eps)`, or the same with a division."""
    scalings = [
        (rows, _base(_before_casts(scale), -0.5, "rsqrt"))
        for rows, scale in either_order(node, "mul")
    ]
    if quotient := arguments(node, "div", "input", "other"):
        scalings.append((quotient[0], _base(quotient[1], 0.5, "sqrt")))
    for rows, radicand in scalings:
        for mean_square, eps in either_order(radicand, "add"):
            kind, x = _rows(rows)
            if (
                nodes.number(eps) is not None
                and nodes.is_tensor(x)
                and _measured(mean_square) == (kind, x)
            ):
                return Norm(kind, x, value(eps), node)
    return None


def _set_gain(norm: Norm, gain: Node) -> None:
    norm.weight = unwidened(gain)
    for one, weight in either_order(norm.weight, "add"):
        if one == 1:
            norm.weight, norm.zero_centered = unwidened(weight), True


def _absorb(norm: Norm, user: Node) -> bool:
    """Takes in the norm's only user, if that is a cast, its gain or its bias."""
    gain = nodes.other_operand(user, "mul", norm.output)
    bias = nodes.other_operand(user, "add", norm.output)
    if _is_affine(gain, norm.x) and norm.weight is None and norm.bias is None:
        _set_gain(norm, gain)
    elif _is_affine(bias, norm.x) and norm.bias is None:
        norm.bias = unwidened(bias)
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
        if value(unwidened(norm.output)).dtype != value(norm.output).dtype:
            norm.output = unwidened(norm.output)
    return norms
