"""Calls that need no norm beside them: linear layers, MLPs and projections to heads."""

from typing import Any

from torch.fx import Node

from freenorm._calls.arithmetic import promoted
from freenorm._calls.heads import QKNorm
from freenorm._calls.rope import RoPE
from freenorm._compile.fusions.fusion import RESULT, Fusion, Output
from freenorm._compile.graph.nodes import value
from freenorm._compile.patterns.attention import is_only_attended
from freenorm._compile.patterns.heads import Part
from freenorm._compile.patterns.linears import Linear
from freenorm._compile.patterns.mlps import Mlp
from freenorm._compile.patterns.sums import Sum
from freenorm._functional.linear import linear
from freenorm._functional.mlp import mlp


def parameters(layer: Linear, prefix: str = "", suffix: str = "") -> dict[str, Any]:
    return {f"{prefix}weight{suffix}": layer.weight, f"{prefix}bias{suffix}": layer.bias}


def mlp_parameters(found: Mlp) -> dict[str, Any]:
    gate = parameters(found.gate, "gate_") if found.gate else {}
    layers = gate | parameters(found.up, "up_") | parameters(found.down, "down_")
    return layers | {"activation": found.activation}


def of_a_sum(total: Node, found: Sum, before: Mlp | None = None) -> Fusion:
    """The sum has no norm in its branch. `before` is an MLP that ends in its layer."""
    layers, dtype = before.linears if before else [found.linear], found.linear.dtype
    call = {"x": layers[0].x, **found.arguments()}
    call |= mlp_parameters(before) if before else parameters(found.linear)
    output = Output(total, promoted(dtype, value(found.residual)))
    return Fusion(mlp if before else linear, call, [output], dtype, layers)


def of_heads(parts: list[Part]) -> Fusion:
    q, k = parts[0], parts[len(parts) > 1]
    layers, dtype = list(dict.fromkeys(part.linear for part in parts)), q.linear.dtype
    call: dict[str, Any] = {"x": q.linear.x, "head_dim": q.layout.sizes[-1]}
    if len(layers) < len(parts):
        call |= parameters(q.linear) | {"num_heads": (q.layout.sizes[-2], k.layout.sizes[-2])}
    else:
        call |= {"weight": [it.weight for it in layers], "bias": [it.bias for it in layers]}
    if q.norm and k.norm:
        key_affine = (k.norm.weight, k.norm.bias) if k is not q else (None, None)
        fields: Any = q.norm.weight, key_affine[0], q.norm.bias, key_affine[1]
        call["qk_norm"] = QKNorm(q.norm.kind, *fields, *q.norm.settings()[1:])
    if q.rope:
        tables: Any = q.rope[:2]
        call["rope"] = RoPE(tables[0], tables[1], None, q.rope.is_interleaved, q.rope.dim)
    outputs = [
        Output(part.node, dtype, part.layout.arrange(RESULT))
        if is_only_attended(part.node, dtype)
        else Output(part.node, dtype, part.layout.with_strides_of(part.node, RESULT))
        for part in parts
    ]
    norms = [part.norm for part in parts if part.norm]
    return Fusion(linear, call, outputs, dtype, layers, norms, q.tables | k.tables)
