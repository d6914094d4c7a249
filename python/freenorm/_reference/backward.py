"""The backward operators as PyTorch operators, which can be differentiated in turn.

The signatures are those in `_operators`, and include/freenorm/backward.h has the formulas.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from freenorm._calls.activations import ACTIVATIONS, without_overflow
from freenorm._reference.forward import add, affine, as_rows, rounded, wide_dtype, without_autocast

OptionalType = torch.dtype | None


def _per_row(statistic: Tensor, like: Tensor) -> Tensor:
    return statistic.reshape(*like.shape[:-1], 1)


def _normalized(x: Tensor, mean: Tensor | None, rstd: Tensor, is_normalized: bool) -> Tensor:
    x = x.to(rstd.dtype)
    if is_normalized:
        return x
    return (x if mean is None else x - _per_row(mean, x)) * _per_row(rstd, x)


def _input_gradient(
    grad: Tensor, normalized: Tensor, rstd: Tensor, subtracts_mean: bool, eps: float | None = None
) -> Tensor:
    """From the gradient of the normalized rows. Given `eps`, it makes up for their rounding."""
    if eps is not None and subtracts_mean:
        normalized = normalized - normalized.mean(-1, keepdim=True)
    overlap = (grad * normalized).mean(-1, keepdim=True)
    if eps is not None:
        squares = normalized.square().mean(-1, keepdim=True) + eps * _per_row(rstd, grad).square()
        overlap = overlap / squares.clamp(min=0.5)
    along_rows = normalized * overlap
    if subtracts_mean:
        grad = grad - grad.mean(-1, keepdim=True)
    return (grad - along_rows) * _per_row(rstd, grad)


def through_kept(
    x: Tensor,
    mean: Tensor | None,
    rstd: Tensor,
    is_normalized: bool,
    subtracts_mean: bool,
    grad_rows: Tensor | None,
    grad_mean: Tensor | None,
    grad_rstd: Tensor | None,
) -> Tensor:
    """The gradient of a norm's input, from those of what its forward operator kept."""
    normalized = _normalized(x, mean, rstd, is_normalized)
    total = torch.zeros_like(normalized)
    if grad_rows is not None:
        total = grad_rows.to(rstd.dtype)
        if is_normalized:
            total = _input_gradient(total, normalized, rstd, subtracts_mean)
    if grad_mean is not None:
        total = total + _per_row(grad_mean, x) / x.shape[-1]
    if grad_rstd is not None:
        total = total - normalized * _per_row(grad_rstd * rstd.square(), x) / x.shape[-1]
    return total


def linear_norm_backward(
    grads: Sequence[Tensor],
    weights: Sequence[Tensor],
    normalized: Tensor,
    rstd: Tensor,
    norm_weight: Tensor | None,
    grad_sum: Tensor | None,
    subtracts_mean: bool,
    zero_centered: bool,
    dtype: torch.dtype,
    request: Sequence[int],
    eps: float | None = None,
) -> Tensor:
    wide = wide_dtype(weights[0].dtype)
    with without_autocast(normalized.device):
        products = [g.to(wide) @ w.to(wide) for g, w in zip(grads, weights, strict=True)]
        grad = affine(add(*products), norm_weight, None, zero_centered)
        total = _input_gradient(grad, normalized.to(wide), rstd, subtracts_mean, eps)
        return add(total, grad_sum).to(dtype).contiguous()


def through_hidden(
    grad: Tensor, up: Tensor, gate: Tensor | None, activation: int
) -> tuple[Tensor, Tensor | None]:
    """The gradients of an MLP's preactivations, unrounded, from that of its hidden tensor."""
    function = ACTIVATIONS[activation]
    x = without_overflow(up if gate is None else gate).to(wide_dtype(up.dtype))
    grad, saved = grad.to(x.dtype), function.saved(x, x)
    if gate is None:
        return function.backward(grad, saved), None
    return grad * function.forward(x), function.backward(grad * up, saved)


def linear_activation_backward(
    grad: Tensor,
    weight: Tensor,
    up: Tensor,
    gate: Tensor | None,
    activation: int,
    sums: bool,
    request: Sequence[int],
) -> tuple[Tensor | None, ...]:
    wide = wide_dtype(weight.dtype)
    with without_autocast(grad.device):
        grads = through_hidden(grad.to(wide) @ weight.to(wide), up, gate, activation)
        return (
            *[None if each is None else rounded(each, weight.dtype) for each in grads],
            *[as_rows(each).sum(0) if sums and each is not None else None for each in grads],
        )


def norm_backward(
    grad: Tensor,
    x: Tensor,
    mean: Tensor | None,
    rstd: Tensor,
    is_normalized: bool,
    norm_weight: Tensor | None,
    grad_sum: Tensor | None,
    subtracts_mean: bool,
    eps: float,
    zero_centered: bool,
    input_dtype: OptionalType,
    copy_dtype: OptionalType,
    gain_dtype: OptionalType,
    shift_dtype: OptionalType,
    bias_dtype: OptionalType,
) -> tuple[Tensor | None, ...]:
    grad = grad.to(rstd.dtype)
    normalized = _normalized(x, mean, rstd, is_normalized)
    scaled = affine(grad, norm_weight, None, zero_centered)
    total = _input_gradient(
        scaled, normalized, rstd, subtracts_mean, eps if is_normalized else None
    )
    total = add(total, grad_sum)
    return (
        rounded(total, input_dtype),
        rounded(total, copy_dtype),
        rounded(as_rows(grad * normalized).sum(0), gain_dtype),
        rounded(as_rows(grad).sum(0), shift_dtype),
        rounded(as_rows(total).sum(0), bias_dtype),
    )


def fold_backward(
    weight: Tensor,
    grad_folded: Tensor | None,
    grad_bias: Tensor | None,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    zero_centered: bool,
    weight_dtype: OptionalType,
    gain_dtype: OptionalType,
    shift_dtype: OptionalType,
) -> tuple[Tensor | None, ...]:
    weight = weight.to(wide_dtype(weight.dtype))
    grad_folded = torch.zeros_like(weight) if grad_folded is None else grad_folded
    per_row = weight.new_zeros(1, 1) if grad_bias is None else grad_bias[:, None]
    shifts = None if norm_bias is None else per_row * norm_bias
    return (
        rounded(affine(grad_folded, norm_weight, shifts, zero_centered), weight_dtype),
        rounded((weight * grad_folded).sum(0), gain_dtype),
        rounded((weight * per_row).sum(0), shift_dtype),
    )


def product(left: Tensor, right: Tensor, dtype: torch.dtype) -> list[Tensor]:
    wide = wide_dtype(dtype)
    with without_autocast(left.device):
        return [(left.to(wide) @ right.to(wide)).to(dtype)]
