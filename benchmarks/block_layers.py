"""Transformer layers at their real widths, each written with PyTorch and with freenorm.

A layer is cut where a model's layers hand over to each other: it takes the fp32 stream and its norm
in 16 bits, and returns both for the next layer. So each side may fuse every sum with its norm.
"""

from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import freenorm
from freenorm._calls.activations import ActivationName

EPS = 1e-6
Pair = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Design:
    batch: int
    tokens: int
    width: int
    hidden: int
    heads: tuple[int, int]  # Those of q, and those of k and of v.
    head_dim: int
    activation: ActivationName
    norm: Literal["layer", "rms"] = "layer"  # With RMSNorm come a gate and RoPE, and no bias.
    is_causal: bool = False
    joins_qkv: bool = False
    is_post_norm: bool = False
    dropout: float = 0.0  # On the branches, and in attention.
    drop_path: float = 0.0  # It comes with LayerScale.
    has_ada_ln: bool = False
    has_qk_norm: bool = False
    is_sandwich: bool = False


DESIGNS = {
    "bert": Design(64, 512, 768, 3072, (12, 12), 64, "gelu", is_post_norm=True, dropout=0.1),
    "gpt2": Design(
        32, 1024, 768, 3072, (12, 12), 64, "gelu_tanh", is_causal=True, joins_qkv=True, dropout=0.1
    ),
    "vit": Design(192, 197, 768, 3072, (12, 12), 64, "gelu", joins_qkv=True, drop_path=0.1),
    "dit": Design(96, 256, 1152, 4608, (16, 16), 72, "gelu_tanh", joins_qkv=True, has_ada_ln=True),
    "qwen3": Design(
        8, 2048, 1024, 3072, (16, 8), 128, "silu", "rms", is_causal=True, has_qk_norm=True
    ),
    "gemma3": Design(
        *(8, 2048, 1152, 6912, (4, 1), 256, "gelu_tanh", "rms"),
        is_causal=True,
        has_qk_norm=True,
        is_sandwich=True,
    ),
    "llama": Design(8, 2048, 2048, 8192, (32, 8), 64, "silu", "rms", is_causal=True),
}


@dataclass
class Seam:
    """What surrounds one of a layer's two sums. Anything may be absent."""

    branch_gain: Tensor | None = None
    scale: Tensor | None = None
    gain: Tensor | None = None
    shift: Tensor | None = None


class Layer(nn.Module):
    """Has the parameters, and does what both sides do alike."""

    cos: Tensor
    sin: Tensor

    def __init__(self, design: Design) -> None:
        super().__init__()
        self.design, width, size = design, design.width, design.head_dim
        has_bias = design.norm == "layer"
        queries, keys = (heads * size for heads in design.heads)
        outputs = [queries + 2 * keys] if design.joins_qkv else [queries, keys, keys]
        self.qkv = nn.ModuleList(nn.Linear(width, each, has_bias) for each in outputs)
        self.out = nn.Linear(queries, width, has_bias)
        self.up = nn.Linear(width, design.hidden, has_bias)
        self.gate = None if has_bias else nn.Linear(width, design.hidden, has_bias)
        self.down = nn.Linear(design.hidden, width, has_bias)

        def two(size: int, mean: float, *, exist: bool) -> nn.ParameterList:
            return nn.ParameterList(mean + torch.randn(size) / 10 for _ in range(2 * exist))

        self.gains = two(width, 1, exist=not design.has_ada_ln)
        self.shifts = two(width, 0, exist=has_bias and not design.has_ada_ln)
        self.layer_scales = two(width, 0.5, exist=design.drop_path > 0)
        self.branch_gains = two(width, 1, exist=design.is_sandwich)
        self.head_gains = two(size, 1, exist=design.has_qk_norm)
        self.modulation = nn.Linear(width, 6 * width) if design.has_ada_ln else None
        angles = torch.arange(design.tokens)[:, None] * 1e4 ** -torch.linspace(0, 1, size // 2)
        self.register_buffer("cos", angles.repeat(1, 2).cos())
        self.register_buffer("sin", angles.repeat(1, 2).sin())

    def rate(self) -> float:
        return self.design.dropout if self.training else 0.0

    def seams(self, condition: Tensor) -> list[Seam]:
        if self.modulation is not None:
            parts = self.modulation(F.silu(condition))[:, None].chunk(6, dim=-1)
            return [Seam(None, *parts[:3]), Seam(None, *parts[3:])]
        vectors = self.branch_gains, self.layer_scales, self.gains, self.shifts
        seams = [Seam(*(each[i] if each else None for each in vectors)) for i in range(2)]
        keep = 1 - self.design.drop_path
        for seam in seams:
            if seam.scale is not None and self.training:
                kept = condition.new_empty(len(condition), 1, 1).bernoulli_(keep)
                seam.scale = seam.scale * (kept / keep)
        return seams

    def attend(self, *heads: Tensor) -> Tensor:
        q, k, v = (each.transpose(1, 2) for each in heads)
        is_grouped = len(set(self.design.heads)) > 1
        mixed = F.scaled_dot_product_attention(
            q, k, v, dropout_p=self.rate(), is_causal=self.design.is_causal, enable_gqa=is_grouped
        )
        return mixed.transpose(1, 2).flatten(2)


def _pytorch_heads(layer: Layer, rows: Tensor) -> list[Tensor]:
    design = layer.design
    heads = [linear(rows).unflatten(-1, (-1, design.head_dim)) for linear in layer.qkv]
    if design.joins_qkv:
        heads = list(heads[0].split([*design.heads, design.heads[1]], dim=2))
    for index, gain in enumerate(layer.head_gains):
        heads[index] = F.rms_norm(heads[index].float(), gain.shape, gain, EPS)
    for index in range(2 if design.norm == "rms" else 0):
        left, right = heads[index].chunk(2, dim=-1)
        turned = torch.cat([-right, left], dim=-1)
        heads[index] = heads[index] * layer.cos[:, None] + turned * layer.sin[:, None]
    return heads


def _pytorch_seam(layer: Layer, branch: Tensor, stream: Tensor, seam: Seam) -> Pair:
    design, shape = layer.design, stream.shape[-1:]
    if seam.branch_gain is not None:
        branch = F.rms_norm(branch.float(), shape, seam.branch_gain, EPS)
    branch = F.dropout(branch, layer.rate())
    stream = stream + (branch if seam.scale is None else branch * seam.scale)
    if design.has_ada_ln:
        assert seam.gain is not None
        assert seam.shift is not None
        rows = F.layer_norm(stream, shape, eps=EPS) * (1 + seam.gain) + seam.shift
    elif design.norm == "layer":
        rows = F.layer_norm(stream, shape, seam.gain, seam.shift, EPS)
    else:
        rows = F.rms_norm(stream, shape, seam.gain, EPS)
    return rows.to(torch.bfloat16), rows if design.is_post_norm else stream


def with_pytorch(layer: Layer, rows: Tensor, stream: Tensor, condition: Tensor) -> Pair:
    first, second = layer.seams(condition)
    mixed = layer.attend(*_pytorch_heads(layer, rows))
    rows, stream = _pytorch_seam(layer, layer.out(mixed), stream, first)
    hidden = (layer.gate or layer.up)(rows)
    if (activation := layer.design.activation) == "silu":
        hidden = F.silu(hidden)
    else:
        hidden = F.gelu(hidden, approximate="none" if activation == "gelu" else "tanh")
    if layer.gate is not None:
        hidden = hidden * layer.up(rows)
    return _pytorch_seam(layer, layer.down(hidden), stream, second)


def _freenorm_heads(layer: Layer, rows: Tensor) -> Any:
    design = layer.design
    options: dict[str, Any] = {"head_dim": design.head_dim}
    if design.has_qk_norm:
        options["qk_norm"] = freenorm.QKNorm(
            "rms", layer.head_gains[0], layer.head_gains[1], eps=EPS
        )
    if design.norm == "rms":
        options["rope"] = freenorm.RoPE(layer.cos, layer.sin)
    weights: Any = [linear.weight for linear in layer.qkv]
    biases: Any = [linear.bias for linear in layer.qkv]
    if design.joins_qkv:
        return freenorm.linear(rows, weights[0], biases[0], num_heads=design.heads, **options)
    return freenorm.linear(rows, weights, biases, **options)


def _freenorm_seam(layer: Layer, stream: Tensor, seam: Seam) -> dict[str, Any]:
    design = layer.design
    return {
        "branch_norm": "rms" if design.is_sandwich else None,
        "branch_norm_weight": seam.branch_gain,
        "dropout": layer.rate(),
        "branch_scale": seam.scale,
        "residual": stream,
        "norm": design.norm,
        "norm_weight": seam.gain,
        "norm_bias": seam.shift,
        "zero_centered": design.has_ada_ln,
        "eps": EPS,
        "return_fp32" if design.is_post_norm else "return_sum": True,
    }


def with_freenorm(layer: Layer, rows: Tensor, stream: Tensor, condition: Tensor) -> Pair:
    first, second = layer.seams(condition)
    mixed, out, up, down = (
        layer.attend(*_freenorm_heads(layer, rows)),
        layer.out,
        layer.up,
        layer.down,
    )
    rows, stream = freenorm.linear_norm(
        mixed, out.weight, out.bias, **_freenorm_seam(layer, stream, first)
    )
    rows, stream = freenorm.mlp_norm(
        *(rows, up.weight, down.weight, up.bias, down.bias),
        activation=layer.design.activation,
        gate_weight=None if layer.gate is None else layer.gate.weight,
        **_freenorm_seam(layer, stream, second),
    )
    return rows, stream
