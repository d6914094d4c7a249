"""Lists the calls of our functions that could replace a norm or its input, best first."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from freenorm._compile import nodes
from freenorm._compile.activations import activation_after
from freenorm._compile.linears import Linear, Linears
from freenorm._compile.mlps import Mlp, Mlps
from freenorm._compile.nodes import value
from freenorm._compile.norms import Norm
from freenorm._functional.linear import linear as linear_alone
from freenorm._functional.linear_norm import linear_norm
from freenorm._functional.linear_norm_linear import linear_norm_linear
from freenorm._functional.mlp_norm import mlp_norm
from freenorm._functional.norm_linear import norm_linear
from freenorm._functional.norm_mlp import norm_mlp


@dataclass
class Fusion:
    """A call, with nodes for its tensors, and the nodes that its results stand for."""

    function: Callable[..., Any]
    arguments: dict[str, Any]
    outputs: list[Node]
    linears: list[Linear]

    @property
    def dtype(self) -> torch.dtype:
        return self.linears[0].dtype

    @property
    def trains(self) -> bool:
        return any(value(output).requires_grad for output in self.outputs)

    @property
    def inputs(self) -> set[Node]:
        return {leaf for leaf in tree_leaves(self.arguments) if isinstance(leaf, Node)}

    def activates_after_its_norm(self) -> bool:
        if self.function is norm_linear:
            return self.arguments["activation"] is not None
        return self.function is norm_mlp

    def replaced(self) -> set[Node]:
        """Every node from the inputs to the outputs, but for those that only give a size."""
        inputs, found, waiting = self.inputs, set(), list(self.outputs)
        while waiting:
            node = waiting.pop()
            if node in found or node in inputs or not nodes.has_tensors(node):
                continue
            found.add(node)
            waiting += nodes.value_inputs(node)
        return found


class Sum(NamedTuple):
    """A norm's input that is `linear + residual`, or just `linear`."""

    linear: Linear
    residual: Node | None


def sums_before(norm: Norm, linears: Linears) -> list[Sum]:
    total = norm.x
    if linear := linears.making(total):
        return [Sum(linear, None)]
    while (source := nodes.unchanged_input(total)) and len(source.users) == 1:
        total = source
    shape = value(total).shape
    return [
        Sum(linear, residual)
        for term, residual in nodes.either_order(total, "add")
        if nodes.has_shape(term, shape) and nodes.has_shape(residual, shape)
        if term is not residual and (linear := linears.making(term))
    ]


def _with_sum(fusion: Fusion, norm: Norm, found: Sum) -> Fusion:
    """Adds the residual, and returns the norm's input too if anything else needs that."""
    fusion.arguments |= {"x": fusion.linears[0].x, "residual": found.residual, **norm.arguments()}
    if not fusion.replaced().issuperset(norm.x.users):
        fusion.arguments["return_sum"] = True
        fusion.outputs.append(norm.x)
    return fusion


def _parameters(linear: Linear, prefix: str = "", suffix: str = "") -> dict[str, Any]:
    return {f"{prefix}weight{suffix}": linear.weight, f"{prefix}bias{suffix}": linear.bias}


def _mlp_arguments(mlp: Mlp) -> dict[str, Any]:
    gate = _parameters(mlp.gate, "gate_") if mlp.gate else {}
    layers = gate | _parameters(mlp.up, "up_") | _parameters(mlp.down, "down_")
    return layers | {"activation": mlp.activation}


def with_mlp_before(norm: Norm, linears: Linears, mlps: Mlps) -> Iterator[Fusion]:
    for found in sums_before(norm, linears):
        if mlp := mlps.ending_in(found.linear):
            fusion = Fusion(mlp_norm, _mlp_arguments(mlp), [norm.output], mlp.linears)
            yield _with_sum(fusion, norm, found)


def with_linear_before(norm: Norm, linears: Linears, reserved: set[Linear]) -> Iterator[Fusion]:
    """The `reserved` layers are left for later norms."""
    readers = linears.reading(norm.output)
    for found in sums_before(norm, linears):
        first = found.linear
        if len(readers) == 1 and (second := readers[0]) not in reserved and second.is_aligned:
            name, output = activation_after(second.output)
            both = _parameters(first, suffix="1") | _parameters(second, suffix="2")
            both["activation"] = name
            fusion = Fusion(linear_norm_linear, both, [output], [first, second])
            yield _with_sum(fusion, norm, found)
        user = nodes.sole_user(norm.output)
        term = nodes.other_operand(user, "add", norm.output)
        if user and nodes.has_shape(term, value(norm.output).shape) and term is not norm.x:
            added = _parameters(first) | {"post_residual": term}
            yield _with_sum(Fusion(linear_norm, added, [user], [first]), norm, found)
        fusion = Fusion(linear_norm, _parameters(first), [norm.output], [first])
        yield _with_sum(fusion, norm, found)


def with_mlp_after(norm: Norm, linears: Linears, mlps: Mlps) -> Iterator[Fusion]:
    mlp = mlps.starting_with(linears.reading(norm.output))
    if mlp is None:
        return
    call = {"x": norm.x} | _mlp_arguments(mlp) | norm.arguments()
    user = nodes.sole_user(mlp.down.output)
    if user and nodes.other_operand(user, "add", mlp.down.output) is norm.x:
        yield Fusion(norm_mlp, call | {"add_input": True}, [user], mlp.linears)
    yield Fusion(norm_mlp, call | {"add_input": False}, [mlp.down.output], mlp.linears)


def with_linears_after(norm: Norm, linears: Linears) -> Iterator[Fusion]:
    readers = linears.reading(norm.output)
    if not readers:
        return
    name, outputs = None, [linear.output for linear in readers]
    if len(readers) == 1:
        name, outputs[0] = activation_after(outputs[0])
    call = {
        "x": norm.x,
        "weight": [linear.weight for linear in readers],
        "bias": [linear.bias for linear in readers],
        "activation": name,
    }
    yield Fusion(norm_linear, call | norm.arguments(), outputs, readers)


def of_the_sum_before(norm: Norm, linears: Linears) -> Iterator[Fusion]:
    """These replace only the norm's input, for a norm that has gone into the GEMM after it."""
    for layer, residual in sums_before(norm, linears):
        if residual is not None:
            call = {"x": layer.x, **_parameters(layer), "residual": residual}
            yield Fusion(linear_alone, call, [norm.x], [layer])
