"""The operators' backward passes, as PyTorch operators.

Only inputs are saved. What lies between them and the result is computed again in fp32, so gradients
are as safe from large means and fp16 overflow as the forward pass, and can be differentiated again.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from freenorm._activations import ACTIVATIONS
from freenorm._reference import (
    add,
    affine_norm,
    gain,
    scale_and_offset,
    scaled,
    standardize,
    wide_dtype,
    without_autocast,
)

Gradients = tuple[Tensor | list[Tensor | None] | None, ...]


class NormOptions(NamedTuple):
    subtracts_mean: bool
    eps: float
    zero_centered: bool
    return_sum: bool


def _rows(tensor: Tensor) -> Tensor:
    return tensor.unsqueeze(0).flatten(0, -2)


def _wide_product(x: Tensor, weight: Tensor) -> Tensor:
    wide = wide_dtype(x.dtype)
    if x.is_cuda and x.dtype != wide and x.numel() > 0 and not torch.is_grad_enabled():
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


def save_norm_linear(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    x, weights, biases, norm_weight, norm_bias, *options, ctx.activation, ctx.folded, request = (
        inputs
    )
    ctx.save_for_backward(x, norm_weight, norm_bias, *weights, *biases)
    ctx.options = NormOptions(options[0], options[1], options[2], return_sum=False)
    # Autograd takes an empty list of numbers for one of tensors, and wants a gradient of that form.
    ctx.grad_request = None if request else []
    ctx.set_materialize_grads(False)


def norm_linear_backward(ctx: Any, grads: Sequence[Tensor | None]) -> Gradients:
    x, norm_weight, norm_bias, *parameters = ctx.saved_tensors
    weights, biases = parameters[: len(grads)], parameters[len(grads) :]
    needs_x, needs_weights, needs_biases, needs_gain, needs_shift = ctx.needs_input_grad[:5]
    needs_normed = needs_x or needs_gain or needs_shift
    grad_weights: list[Tensor | None] = [None] * len(weights)
    grad_biases: list[Tensor | None] = [None] * len(biases)
    grad_x = grad_gain = grad_normed = None
    with without_autocast(x):
        total = (
            x.to(wide_dtype(x.dtype)) if needs_normed or ctx.activation or any(needs_weights) else x
        )
        if ctx.activation or any(needs_weights):
            normed = affine_norm(total, norm_weight, norm_bias, *ctx.options[:3]).to(
                weights[0].dtype
            )
        for index, (weight, grad) in enumerate(zip(weights, grads, strict=True)):
            needs_bias = bool(biases) and needs_biases[index]
            if grad is None or not (needs_normed or needs_weights[index] or needs_bias):
                continue
            scale, offset = scale_and_offset(biases, index, ctx.folded)
            if ctx.activation:
                product = add(scaled(_wide_product(normed, weight), scale), offset)
                grad = ACTIVATIONS[ctx.activation].backward(grad.to(product.dtype), product)
            if needs_bias:
                grad_biases[index] = _column_sums(grad)
            if needs_weights[index]:
                grad_weights[index] = _rows(grad.to(weight.dtype)).T @ _rows(normed)
            if needs_normed:
                if scale is not None and weight.dtype == torch.float16:
                    weight = weight * scale[:, None]  # In fp32, as either might leave fp16's range.
                part = _wide_product(grad.to(weight.dtype), weight.T)
                grad_normed = add(part, grad_normed)
        if grad_normed is not None and (needs_x or needs_gain):
            grad_x, grad_gain = _norm_backward(
                total, norm_weight, ctx.options, (grad_normed, None), needs_x, needs_gain
            )
        grad_shift = _column_sums(grad_normed) if needs_shift else None
    return grad_x, grad_weights, grad_biases, grad_gain, grad_shift, *[None] * 5, ctx.grad_request
