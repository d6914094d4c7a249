"""The forward operators of an MLP as PyTorch operators, in the manner of `_reference`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from freenorm._calls.activations import ACTIVATIONS
from freenorm._calls.stages import MLPNormCall, NormMLPCall, split
from freenorm._reference.forward import (
    Results,
    add,
    affine_norm,
    rounded,
    wide_dtype,
    without_autocast,
)

Half = Callable[..., Any]


def hidden(
    x: Tensor,
    up_weight: Tensor,
    gate_weight: Tensor | None,
    up_bias: Tensor | None,
    gate_bias: Tensor | None,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    normalizes: bool,
    subtracts_mean: bool,
    eps: float,
    zero_centered: bool,
    activation: int,
    request: Sequence[int],
    keeps: bool = False,
) -> Results:
    wide, dtype = wide_dtype(x.dtype), up_weight.dtype
    activate, kept_dtype = ACTIVATIONS[activation].forward, dtype if keeps else None
    with without_autocast(x.device):
        rows = x.to(wide)
        if normalizes:
            rows = affine_norm(rows, norm_weight, norm_bias, subtracts_mean, eps, zero_centered)
        up = add(F.linear(rows, up_weight.to(wide)), up_bias)
        if gate_weight is None:
            return activate(up).to(dtype).contiguous(), rounded(up, kept_dtype), None
        gate = add(F.linear(rows, gate_weight.to(wide)), gate_bias)
        output = (activate(gate) * up).to(dtype).contiguous()
        return output, rounded(up, kept_dtype), rounded(gate, kept_dtype)


def norm_mlp(first: Half, second: Half, *arguments: Any) -> list[Tensor]:
    """The operator of that name, made of a `hidden` and a `linear`."""
    call, keeps = split(NormMLPCall, arguments)
    inner = norm_mlp_head(first, call, keeps)
    return [norm_mlp_tail(second, call, inner[0]), *inner]


def norm_mlp_head(first: Half, call: NormMLPCall, keeps: Sequence[Any]) -> list[Tensor]:
    return [each for each in first(*call.first_half(), *keeps) if each is not None]


def norm_mlp_tail(second: Half, call: NormMLPCall, activated: Tensor) -> Tensor:
    output: Tensor = second(*call.second_half(activated))[0]
    return output


def mlp_norm(first: Half, second: Half, *arguments: Any) -> Results:
    """The operator of that name, made of a `hidden` and a `linear_norm`."""
    call, keeps = split(MLPNormCall, arguments)
    inner = first(*call.first_half(), *keeps[:1])
    return *second(*call.second_half(inner[0]), *keeps[1:]), *inner
