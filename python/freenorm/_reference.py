"""Every operation as PyTorch operators: in fp32 or better, with each result rounded once.

The signatures are those of the operators in `_operators`.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor

from freenorm._activations import ACTIVATIONS
from freenorm._checks import has_autocast


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def without_autocast(tensor: Tensor) -> AbstractContextManager[object]:
    kind = tensor.device.type
    return torch.autocast(kind, enabled=False) if has_autocast(kind) else nullcontext()


def add(total: Tensor, *terms: Tensor | None) -> Tensor:
    for term in terms:
        if term is not None:
            total = total + term.to(total.dtype)
    return total


def gain(weight: Tensor, zero_centered: bool, dtype: torch.dtype) -> Tensor:
    return 1 + weight.to(dtype) if zero_centered else weight.to(dtype)


def standardize(total: Tensor, subtracts_mean: bool, eps: float) -> tuple[Tensor, Tensor]:
    """The normalized rows before any affine, and each row's rstd."""
    if subtracts_mean:
        total = total - total.mean(-1, keepdim=True)
    rstd = torch.rsqrt(total.square().mean(-1, keepdim=True) + eps)
    return total * rstd, rstd


def affine_norm(
    total: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    subtracts_mean: bool,
    eps: float,
    zero_centered: bool,
) -> Tensor:
    # PyTorch's own norms are single kernels, and save less for backward than `standardize` would.
    shape = total.shape[-1:]
    scale = None if weight is None else gain(weight, zero_centered, total.dtype)
    if subtracts_mean:
        return add(F.layer_norm(total, shape, scale, None, eps), bias)
    return add(F.rms_norm(total, shape, scale, eps), bias)


def _results(
    output: Tensor, dtype: torch.dtype, total: Tensor, sum_like: Tensor, return_sum: bool
) -> tuple[Tensor, Tensor]:
    output = output.to(dtype).contiguous()
    if not return_sum:
        return output, output.new_empty(0)
    return output, total.to(sum_like.dtype, copy=True, memory_format=torch.contiguous_format)


def linear_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    residual: Tensor | None,
    post_residual: Tensor | None,
    subtracts_mean: bool,
    eps: float,
    zero_centered: bool,
    return_sum: bool,
    request: Sequence[int],
) -> tuple[Tensor, Tensor]:
    wide = wide_dtype(x.dtype)
    with without_autocast(x):
        total = add(F.linear(x.to(wide), weight.to(wide)), bias, residual)
        output = affine_norm(total, norm_weight, norm_bias, subtracts_mean, eps, zero_centered)
        sum_like = x if residual is None else residual
        return _results(add(output, post_residual), x.dtype, total, sum_like, return_sum)


def norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    subtracts_mean: bool,
    eps: float,
    zero_centered: bool,
    return_sum: bool,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    with without_autocast(x):
        total = add(x.to(wide_dtype(x.dtype)), residual)
        output = affine_norm(total, weight, bias, subtracts_mean, eps, zero_centered)
        return _results(output, dtype, total, x if residual is None else residual, return_sum)


def scale_and_offset(
    biases: Sequence[Tensor], index: int, folded: bool
) -> tuple[Tensor | None, Tensor | None]:
    """What follows the product with a weight. See `_operators` for the form of `biases`."""
    if folded:
        return biases[index][1], biases[index][2]
    return None, biases[index] if biases and biases[index].numel() > 0 else None


def scaled(tensor: Tensor, scale: Tensor | None) -> Tensor:
    return tensor if scale is None else tensor * scale


def norm_linear(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    subtracts_mean: bool,
    eps: float,
    zero_centered: bool,
    activation: int,
    folded: bool,
    request: Sequence[int],
) -> list[Tensor]:
    wide = wide_dtype(x.dtype)
    outputs = []
    with without_autocast(x):
        normed = affine_norm(x.to(wide), norm_weight, norm_bias, subtracts_mean, eps, zero_centered)
        for index, weight in enumerate(weights):
            scale, offset = scale_and_offset(biases, index, folded)
            total = add(scaled(F.linear(normed, weight.to(wide)), scale), offset)
            outputs.append(ACTIVATIONS[activation].forward(total).to(weight.dtype).contiguous())
    return outputs


def fold(
    weight: Tensor,
    bias: Tensor | None,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    subtracts_mean: bool,
    zero_centered: bool,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """The folded weight and its terms, as src/norm/fold.h defines them."""
    wide = wide_dtype(dtype)
    weight = weight.to(wide)
    # Not a matmul, which might run in TF32.
    offset = add(
        weight.new_zeros(len(weight)),
        None if norm_bias is None else (weight * norm_bias).sum(1),
        bias,
    )
    if norm_weight is not None:
        weight = weight * gain(norm_weight, zero_centered, wide)
    scale = torch.ones_like(offset)
    if weight.numel() > 0:
        binade = torch.ldexp(scale, (weight.abs().amax(1).frexp().exponent - 1).clamp(min=-100))
        if subtracts_mean:
            ulp = binade * torch.finfo(dtype).eps
            weight = weight - ((weight.mean(1) / ulp).round() * ulp)[:, None]
        if dtype == torch.float16:
            scale = binade * 2**-13
    folded = (weight / scale[:, None]).to(dtype).contiguous()
    return folded, torch.stack([folded.sum(1, dtype=wide), scale, offset])
