"""Defines the private PyTorch operators. Their CUDA kernels are in src/torch."""

from math import prod
from typing import Any

import torch
from torch import Tensor

from freenorm._attention import reference, reference_backward
from freenorm._attention.batching import Sequences
from freenorm._attention.call import Kept, as_bits, results_for, split
from freenorm._ops.operators import Operator, Shape
from freenorm._reference.forward import Results, wide_dtype

_CALL = (
    "Tensor q, Tensor k, Tensor v, Tensor? offsets, Tensor? key_offsets, Tensor? pre_norm_weight,"
    " Tensor? pre_norm_bias, Tensor? post_norm_weight, int activation, bool is_softmax,"
    " float scale, int left, int right, SymInt max_keys, float eps, bool has_pre_norm,"
    " bool subtracts_mean, bool has_post_norm, bool inner_residual, bool outer_residual,"
    " int[] request"
)


def _forward(*arguments: Any) -> Results:
    call, keeps = split(arguments)
    return reference.attention_and_kept(call, *keeps)


def _backward(*arguments: Any) -> Results:
    call, (grad, *kept, wanted, _) = split(arguments)
    return reference_backward.attention_backward(call, grad, Kept(*kept), wanted)


def _forward_shapes(*arguments: Any) -> Results:
    call, keeps = split(arguments)
    q = call.q
    tokens, wide = prod(q.shape[:-2]), wide_dtype(q.dtype)

    def kept(is_needed: bool, shape: Shape, dtype: torch.dtype) -> Tensor | None:
        return q.new_empty(shape, dtype=dtype) if any(keeps) and is_needed else None

    pre_norm = call.has_pre_norm and not call.is_wide()
    post_norm = call.has_post_norm and not call.is_wide()
    return q.new_empty(q.shape, dtype=call.result_dtype()), *Kept(
        normalized=kept(post_norm, q.shape, q.dtype),
        pre_mean=kept(pre_norm and call.subtracts_mean, [tokens], wide),
        pre_rstd=kept(pre_norm, [tokens], wide),
        post_rstd=kept(post_norm, [tokens], wide),
        attended=kept(call.is_softmax or call.is_wide(), q.shape, call.k.dtype),
        log_sums=kept(call.is_softmax, [q.shape[-2] * tokens], wide),
    )


def _backward_shapes(*arguments: Any) -> Results:
    call, (*_, wanted, _) = split(arguments)
    likes = results_for(call, wanted)
    return tuple(None if like is None else like.new_empty(like.shape) for like in likes)


def _product_flops(q: Shape, k: Shape, _v: Shape, _offsets: Any, key_offsets: Shape | None) -> int:
    """Every element of q meets every key of its sequence. As in PyTorch, masks save nothing.

    Only shapes are known, so jagged keys count as evenly spread over the sequences.
    """
    if key_offsets is None:
        return 2 * prod(q) * k[1]
    sequences = key_offsets[0] - 1
    return 2 * prod(q) * k[0] // sequences if sequences else 0


def _forward_flops(*arguments: Any, **_: Any) -> int:
    return 2 * _product_flops(*arguments[:5])


def _backward_flops(*arguments: Any, **_: Any) -> int:
    wanted: int = arguments[-2]
    for_n = as_bits(["q", "pre_norm_weight", "pre_norm_bias"])
    for_k, for_v = as_bits(["k"]), as_bits(["v"])
    # Who needs the scores again, the weights' gradient, and each of the three last products.
    users = (for_n | for_k | for_v, for_n | for_k, for_n, for_k, for_v)
    return sum(wanted & each != 0 for each in users) * _product_flops(*arguments[:5])


# Returns the output, and if it `keeps` them, the fields of `Kept`.
attention = Operator(
    "attention",
    f"{_CALL}, bool keeps=False",
    "(Tensor, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)",
    _forward,
    flops=_forward_flops,
    has_planner=True,
    batching=Sequences(),
)

# Returns the gradients of `DIFFERENTIABLE`, each if its bit is `wanted`. It has no derivative.
attention_backward = Operator(
    "attention_backward",
    f"{_CALL}, Tensor grad, Tensor? normalized, Tensor? pre_mean, Tensor? pre_rstd,"
    " Tensor? post_rstd, Tensor? attended, Tensor? log_sums, int wanted, bool deterministic",
    "(Tensor?, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)",
    _backward,
    flops=_backward_flops,
)

# Tracing the references would guard on the size of their chunks, which the kernels do not have.
torch.library.register_fake(attention.name, _forward_shapes, allow_override=True)
torch.library.register_fake(attention_backward.name, _backward_shapes, allow_override=True)
