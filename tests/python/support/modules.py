"""One case for each form of each module, and what its children compute when they are called."""

from functools import partial

import torch

import freenorm
from freenorm import nn
from support.baselines import ACTIVATIONS

WIDTH, HEADS = 16, 2
# The saved state_dicts were made by these very calls. Add cases, but change none.
CASES = {
    "RMSNorm": partial(nn.RMSNorm, 16),
    "RMSNorm_zero_centered": partial(nn.RMSNorm, 16, 1e-6, zero_centered=True),
    "LayerNorm": partial(nn.LayerNorm, 16),
    "NormLinear": partial(nn.NormLinear, 16, 8, norm="layer", activation="gelu"),
    "NormLinear_several": partial(nn.NormLinear, 16, (16, 8, 8), False, norm="rms"),
    "LinearNorm": partial(nn.LinearNorm, 16, 8, norm="layer"),
    "LinearNormLinear": partial(nn.LinearNormLinear, 16, 24, 8, norm="rms", activation="silu"),
    "NormMLP": partial(nn.NormMLP, 16, 24, norm="layer", activation="gelu_tanh"),
    "NormMLP_gated": partial(
        nn.NormMLP, 16, 24, bias=False, norm="rms", activation="silu", gated=True
    ),
    "MLPNorm": partial(nn.MLPNorm, 16, 24, 8, norm="layer", activation="gelu"),
    "SandwichMLP": partial(
        nn.SandwichMLP, 16, 24, norm="rms", activation="gelu_tanh", gated=True, zero_centered=True
    ),
    "FlashNormAttention": partial(nn.FlashNormAttention, 16),
    "Linear": partial(nn.Linear, 16, 8, activation="gelu"),
    "MLP_joined": partial(nn.MLP, 16, 24, 8, activation="silu", joined="gate_up"),
    "LinearNorm_branched": partial(nn.LinearNorm, 16, 8, norm="layer", branch_norm="rms"),
    "RMSNorm_branched": partial(nn.RMSNorm, 16, branch_norm="layer", eps=1e-5),
}


def randomized(module):
    """A norm's initial parameters would hide whether they are used."""
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    return module


def inputs_for(module, **options):
    if isinstance(module, nn.FlashNormAttention):
        return [torch.randn(2, rows, HEADS, WIDTH // HEADS, **options) for rows in (5, 3, 3)]
    return [torch.randn(2, 5, WIDTH, **options)]


def normalize(norm, x):
    """By PyTorch's own forward."""
    if norm is None:
        return x
    if getattr(norm, "zero_centered", False):
        return torch.nn.functional.rms_norm(x, x.shape[-1:], 1 + norm.weight, norm.eps)
    kind = torch.nn.RMSNorm if isinstance(norm, torch.nn.RMSNorm) else torch.nn.LayerNorm
    return kind.forward(norm, x)


def by_children(module, x, *keys):
    if isinstance(module, nn.RMSNorm | nn.LayerNorm):
        return normalize(module, normalize(module.branch_norm, x))
    if isinstance(module, nn.LinearNorm):
        return normalize(module.norm, normalize(module.branch_norm, module.linear(x)))
    if isinstance(module, nn.FlashNormAttention):
        normed = normalize(module.pre_norm, x.flatten(-2)).view(x.shape)
        total = freenorm.gdpa(normed, *keys) + normed
        return normalize(module.post_norm, total.flatten(-2)).view(x.shape) + x
    activation = ACTIVATIONS[module.activation]

    def mlp(rows):
        up = module.up(rows)
        if module.joined == "gate_up":
            gate, up = up.chunk(2, -1)
            return module.down(activation(gate) * up)
        hidden = activation(up) if module.gate is None else activation(module.gate(rows)) * up
        return module.down(hidden)

    if isinstance(module, nn.Linear):
        return activation(torch.nn.Linear.forward(module, x))
    if isinstance(module, nn.MLP):
        return mlp(x)
    if isinstance(module, nn.MLPNorm):
        return normalize(module.norm, mlp(x))
    if isinstance(module, nn.LinearNormLinear):
        return activation(module.linear2(normalize(module.norm, module.linear1(x))))
    normed = normalize(module.norm, x)
    if isinstance(module, nn.NormMLP):
        return mlp(normed) + x
    if isinstance(module, nn.SandwichMLP):
        return normalize(module.post_norm, mlp(normed)) + x
    if isinstance(module.linear, torch.nn.ModuleList):
        return tuple(activation(linear(normed)) for linear in module.linear)
    return activation(module.linear(normed))
