"""The operators' backward passes, as PyTorch operators.

Only inputs are saved. The norm's input is computed again in fp32, so the gradients are as safe from
large means and fp16 overflow as the forward pass, and can themselves be differentiated.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from freenorm._reference import add, gain, standardize, wide_dtype, without_autocast

Gradients = tuple[Tensor | None, ...]


class NormOptions(NamedTuple):
    subtracts_mean: bool
    eps: float
    zero_centered: bool
    return_sum: bool


def _rows(tensor: Tensor) -> Tensor:
    return tensor.unsqueeze(0).flatten(0, -2)


def _wide_product(x: Tensor, weight: Tensor) -> Tensor:
    wide = wide_dtype(x.dtype)
    if x.is_cuda and x.numel() > 0 and not torch.is_grad_enabled():
        # Stays on the tensor cores, but has no derivative.
        product = torch.mm(_rows(x), weight.T, out_dtype=wide)
        return product.view(*x.shape[:-1], weight.shape[0])
    return x.to(wide) @ weight.to(wide).T


def _norm_backward(
    total: Tensor,
    weight: Tensor | None,
    options: NormOptions,
    grads: Sequence[Tensor | None],
    needs_total: bool,
    needs_weight: bool,
) -> tuple[Tensor | None, Tensor | None]:
    """The gradients of the norm's input and weight, from those of the output and of the sum."""
    grad_output, grad_sum = grads
    grad = torch.zeros_like(total) if grad_output is None else grad_output.to(total.dtype)
    normalized, rstd = standardize(total, options.subtracts_mean, options.eps)
    grad_weight = _rows(grad * normalized).sum(0) if needs_weight else None
    if not needs_total:
        return None, grad_weight
    if weight is not None:
        grad = grad * gain(weight, options.zero_centered, total.dtype)
    along_output = normalized * (grad * normalized).mean(-1, keepdim=True)
    if options.subtracts_mean:
        grad = grad - grad.mean(-1, keepdim=True)
    return add((grad - along_output) * rstd, grad_sum if options.return_sum else None), grad_weight


def _column_sums(grad: Tensor | None) -> Tensor | None:
    return None if grad is None else _rows(grad).sum(0, dtype=wide_dtype(grad.dtype))


def save_linear_norm(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    x, weight, bias, norm_weight, _, residual, _, *options = inputs
    ctx.save_for_backward(x, weight, bias, norm_weight, residual)
    ctx.options = NormOptions(*options[:4])
    ctx.set_materialize_grads(False)


def linear_norm_backward(ctx: Any, *grads: Tensor | None) -> Gradients:
    x, weight, bias, norm_weight, residual = ctx.saved_tensors
    needs_x, needs_weight, needs_bias, needs_gain, needs_shift, needs_residual, needs_post = (
        ctx.needs_input_grad[:7]
    )
    needs_total = needs_x or needs_weight or needs_bias or needs_residual
    grad_x = grad_weight = grad_total = grad_gain = None
    with without_autocast(x):
        if needs_total or needs_gain:
            total = add(_wide_product(x, weight), bias, residual)
            grad_total, grad_gain = _norm_backward(
                total, norm_weight, ctx.options, grads, needs_total, needs_gain
            )
        if grad_total is not None and (needs_x or needs_weight):
            rounded = grad_total.to(x.dtype)
            grad_x = rounded @ weight if needs_x else None
            grad_weight = _rows(rounded).T @ _rows(x) if needs_weight else None
        # Autograd rounds each of these to its input's dtype.
        return (
            grad_x,
            grad_weight,
            _column_sums(grad_total) if needs_bias else None,
            grad_gain,
            _column_sums(grads[0]) if needs_shift else None,
            grad_total if needs_residual else None,
            grads[0] if needs_post else None,
            *[None] * 5,
        )


def save_norm(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    x, weight, _, residual, *options = inputs
    ctx.save_for_backward(x, weight, residual)
    ctx.options = NormOptions(*options[:4])
    ctx.set_materialize_grads(False)


def norm_backward(ctx: Any, *grads: Tensor | None) -> Gradients:
    x, weight, residual = ctx.saved_tensors
    needs_x, needs_gain, needs_shift, needs_residual = ctx.needs_input_grad[:4]
    needs_total = needs_x or needs_residual
    grad_total = grad_gain = None
    with without_autocast(x):
        if needs_total or needs_gain:
            total = add(x.to(wide_dtype(x.dtype)), residual)
            grad_total, grad_gain = _norm_backward(
                total, weight, ctx.options, grads, needs_total, needs_gain
            )
        return (
            grad_total if needs_x else None,
            grad_gain,
            _column_sums(grads[0]) if needs_shift else None,
            grad_total if needs_residual else None,
            *[None] * 5,
        )
