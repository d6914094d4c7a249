"""Defines the private PyTorch operators. Their CUDA kernels are in src/torch."""

from math import prod
from typing import Any

import torch

from freenorm._attention import reference, reference_backward
from freenorm._attention.call import Kept, as_bits, results_for, split
from freenorm._operators import Operator, Shape
from freenorm._reference import Results, wide_dtype

_CALL = (
    "Tensor q, Tensor k, Tensor v, Tensor? offsets, Tensor? pre_norm_weight,"
    " Tensor? pre_norm_bias, Tensor? post_norm_weight, int activation, float scale, float eps,"
    " bool has_pre_norm, bool subtracts_mean, bool has_post_norm, bool inner_residual,"
    " bool outer_residual, int[] request"
)


def _forward(*arguments: Any) -> Results:
    call, keeps = split(arguments)
    return reference.attention_and_kept(call, *keeps)


def _backward(*arguments: Any) -> Results:
    call, (grad, *kept, wanted) = split(arguments)
    return reference_backward.attention_backward(call, grad, Kept(*kept), wanted)


def _forward_shapes(*arguments: Any) -> Results:
    call, keeps = split(arguments)
    q = call.q
    keeps_pre, keeps_post = any(keeps) and call.has_pre_norm, any(keeps) and call.has_post_norm
    statistics = (
        q.new_empty(prod(q.shape[:-2]), dtype=wide_dtype(q.dtype)) if is_kept else None
        for is_kept in (keeps_pre and call.subtracts_mean, keeps_pre, keeps_post)
    )
    return q.new_empty(q.shape), q.new_empty(q.shape) if keeps_post else None, *statistics


def _backward_shapes(*arguments: Any) -> Results:
    call, (*_, wanted) = split(arguments)
    likes = results_for(call, wanted)
    return tuple(None if like is None else like.new_empty(like.shape) for like in likes)


def _product_flops(q: Shape, k: Shape) -> int:
    """In each product, every element of q meets every key of its sequence."""
    return 2 * prod(q) * k[1]


def _backward_flops(q: Shape, k: Shape, *arguments: Any, **_: Any) -> int:
    wanted: int = arguments[-1]
    for_n = as_bits(["q", "pre_norm_weight", "pre_norm_bias"])
    for_k, for_v = as_bits(["k"]), as_bits(["v"])
    # Who needs the scores again, the weights' gradient, and each of the three last products.
    users = (for_n | for_k | for_v, for_n | for_k, for_n, for_k, for_v)
    return sum(wanted & each != 0 for each in users) * _product_flops(q, k)


# Returns the output, and if it `keeps` them, the fields of `Kept`.
attention = Operator(
    "attention",
    f"{_CALL}, bool keeps=False",
    "(Tensor, Tensor?, Tensor?, Tensor?, Tensor?)",
    _forward,
    flops=lambda q, k, *_, **__: 2 * _product_flops(q, k),
    has_planner=True,
)

# Returns the gradients of `DIFFERENTIABLE`, each if its bit is `wanted`. It has no derivative.
attention_backward = Operator(
    "attention_backward",
    f"{_CALL}, Tensor grad, Tensor? normalized, Tensor? pre_mean, Tensor? pre_rstd,"
    " Tensor? post_rstd, int wanted",
    "(Tensor?, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)",
    _backward,
    flops=_backward_flops,
)

# Tracing the references would guard on the size of their chunks, which the kernels do not have.
torch.library.register_fake(attention.name, _forward_shapes, allow_override=True)
torch.library.register_fake(attention_backward.name, _backward_shapes, allow_override=True)
