"""Every operation as PyTorch operators: in fp32 or better, with each result rounded once.

The signatures are those of the operators in `_operators`.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad

from freenorm._calls.activations import ACTIVATIONS
from freenorm._calls.checks import has_autocast
from freenorm._calls.stages import LinearNormLinearCall, split

Results = tuple[Tensor | None, ...]


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    kind = device.type
    is_on = has_autocast(kind) and torch.is_autocast_enabled(kind)
    return torch.autocast(kind, enabled=False) if is_on else nullcontext()


def is_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def as_rows(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, -2) if tensor.dim() > 1 else tensor.unsqueeze(0)


def rounded(tensor: Tensor, dtype: torch.dtype | None) -> Tensor | None:
    """A result that may not be wanted: contiguous, and sharing memory with no other."""
    if dtype is None:
        return None
    return tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)


def add(total: Tensor, *terms: Tensor | None) -> Tensor:
    for term in terms:
        if term is not None:
            total = total + term.to(total.dtype)
    return total


def gain(weight: Tensor, zero_centered: bool, dtype: torch.dtype) -> Tensor:
    return 1 + weight.to(dtype) if zero_centered else weight.to(dtype)


def affine(rows: Tensor, weight: Tensor | None, bias: Tensor | None, zero_centered: bool) -> Tensor:
    rows = rows.to(wide_dtype(rows.dtype))
    return add(rows if weight is None else rows * gain(weight, zero_centered, rows.dtype), bias)


def _standardized(
    total: Tensor, subtracts_mean: bool, eps: float
) -> tuple[Tensor, Tensor | None, Tensor]:
    """The normalized rows, the mean and the rstd."""
    mean = total.mean(-1, keepdim=True) if subtracts_mean else None
    centered = total if mean is None else total - mean
    rstd = torch.rsqrt(centered.square().mean(-1, keepdim=True) + eps)
    return centered * rstd, mean, rstd


def _kept(
    total: Tensor, subtracts_mean: bool, eps: float, keeps: bool, dtype: torch.dtype | None
) -> Results:
    """The normalized rows, the mean and the rstd, as far as the operator `norm` keeps them."""
    if not keeps:
        return None, None, None
    rows, mean, rstd = _standardized(total, subtracts_mean, eps)
    kept_mean = None if mean is None or dtype is not None else mean.flatten()
    return rounded(rows, dtype), kept_mean, rstd.flatten()


def affine_norm(
    total: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    subtracts_mean: bool,
    eps: float,
    zero_centered: bool,
) -> Tensor:
    if is_forward_mode():  # torch.compile fails on the tangents of PyTorch's own norms.
        return affine(_standardized(total, subtracts_mean, eps)[0], weight, bias, zero_centered)
    # PyTorch's own norms are single kernels, and save less for backward than their formulas would.
    shape = total.shape[-1:]
    scale = None if weight is None else gain(weight, zero_centered, total.dtype)
    if subtracts_mean:
        return add(F.layer_norm(total, shape, scale, None, eps), bias)
    return add(F.rms_norm(total, shape, scale, eps), bias)


def _sum(total: Tensor, x: Tensor, residual: Tensor | None, return_sum: bool) -> Tensor | None:
    return rounded(total, (x if residual is None else residual).dtype if return_sum else None)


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
    dtype: torch.dtype,
    request: Sequence[int],
    keeps: bool = False,
    rows_dtype: torch.dtype | None = None,
) -> Results:
    wide = wide_dtype(x.dtype)
    with without_autocast(x.device):
        total = add(F.linear(x.to(wide), weight.to(wide)), bias, residual)
        output = affine_norm(total, norm_weight, norm_bias, subtracts_mean, eps, zero_centered)
        output = add(output, post_residual).to(dtype).contiguous()
        keeps_sum = rows_dtype not in (None, x.dtype)
        rows, mean, rstd = _kept(
            total, subtracts_mean, eps, keeps, None if keeps_sum else rows_dtype
        )
        if keeps_sum:
            rows = rounded(total, rows_dtype)
        return output, _sum(total, x, residual, return_sum), rows, mean if keeps_sum else None, rstd


def norm(
    x: Tensor,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    residual: Tensor | None,
    subtracts_mean: bool,
    eps: float,
    zero_centered: bool,
    return_sum: bool,
    dtype: torch.dtype,
    keeps: bool = False,
    rows_dtype: torch.dtype | None = None,
) -> Results:
    with without_autocast(x.device):
        total = add(x.to(wide_dtype(x.dtype)), residual)
        output = affine_norm(total, norm_weight, norm_bias, subtracts_mean, eps, zero_centered)
        return (
            output.to(dtype).contiguous(),
            _sum(total, x, residual, return_sum),
            *_kept(total, subtracts_mean, eps, keeps, rows_dtype),
        )


def scale_and_offset(
    biases: Sequence[Tensor], index: int, folded: bool
) -> tuple[Tensor | None, Tensor | None]:
    """What follows the product with a weight. See `NormLinearCall` for the form of `biases`."""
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
    keeps: bool = False,
) -> list[Tensor]:
    wide = wide_dtype(x.dtype)
    results: list[Tensor | None] = []
    with without_autocast(x.device):
        normed = affine_norm(x.to(wide), norm_weight, norm_bias, subtracts_mean, eps, zero_centered)
        for index, weight in enumerate(weights):
            scale, offset = scale_and_offset(biases, index, folded)
            total = add(scaled(F.linear(normed, weight.to(wide)), scale), offset)
            results += _activated(total, activation, weight.dtype, keeps)
    return [result for result in results if result is not None]


def _activated(total: Tensor, activation: int, dtype: torch.dtype, keeps: bool) -> Results:
    output = ACTIVATIONS[activation].forward(total).to(dtype).contiguous()
    return output, rounded(total, dtype if keeps else None)


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: int,
    request: Sequence[int],
    keeps: bool = False,
    residual: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Results:
    wide = wide_dtype(x.dtype)
    with without_autocast(x.device):
        total = add(F.linear(x.to(wide), weight.to(wide)), bias, residual)
        return _activated(total, activation, dtype or weight.dtype, keeps)


def in_two_halves(
    first: Callable[..., Results], second: Callable[..., Results], *arguments: Any
) -> Results:
    """The operator `linear_norm_linear`, made of a `linear_norm` and a `linear`."""
    call, rest = split(LinearNormLinearCall, arguments)
    keeps, keeps_preactivation = (*rest, False, False)[:2]
    has_affine = call.norm_weight is not None or call.norm_bias is not None
    normed, total, normalized, _, rstd = first(
        *call.first_half(), keeps, call.x.dtype if keeps and has_affine else None
    )
    output, preactivation = second(*call.second_half(normed), keeps_preactivation)
    return output, total, normed if keeps and not has_affine else normalized, rstd, preactivation


def fold(
    weight: Tensor,
    bias: Tensor | None,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    zero_centered: bool,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """The folded weight and its terms, as src/streaming/fold.h defines them."""
    wide = wide_dtype(dtype)
    weight = weight.to(wide)
    exact = weight if norm_weight is None else weight * gain(norm_weight, zero_centered, wide)
    scale = weight.new_ones(len(weight))
    if dtype == torch.float16 and weight.numel() > 0:
        scale = torch.ldexp(scale, exact.abs().amax(1).frexp().exponent.clamp(min=-99) - 14)
    exact = exact / scale[:, None]
    folded = exact.to(dtype).contiguous()
    offset = add(torch.zeros_like(scale), bias)
    if norm_bias is not None:
        rounding = torch.where(exact.abs() >= torch.finfo(dtype).tiny, folded / exact, 1)
        offset = offset + (weight * norm_bias * rounding).sum(1)  # A matmul might run in TF32.
    return folded, torch.stack([folded.sum(1, dtype=wide), scale, offset])
