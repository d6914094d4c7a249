"""Defines the private PyTorch operator. Its CUDA kernel is in src/torch."""

from math import prod
from typing import Any

import torch

from freenorm._attention import reference
from freenorm._attention.call import AttentionCall, Variant
from freenorm._operators import Operator


def _reference(*arguments: Any) -> torch.Tensor:
    return reference.attention(AttentionCall(*arguments), Variant())


attention = Operator(
    "attention",
    "Tensor q, Tensor k, Tensor v, Tensor? offsets, Tensor? pre_norm_weight,"
    " Tensor? pre_norm_bias, Tensor? post_norm_weight, int activation, float scale, float eps,"
    " bool has_pre_norm, bool subtracts_mean, bool has_post_norm, bool inner_residual,"
    " bool outer_residual, int[] request",
    "Tensor",
    _reference,
    # Two products, in each of which every element of q meets every key of its sequence.
    flops=lambda q, k, *_, **__: 2 * 2 * prod(q) * k[1],
    has_planner=True,
)

# Tracing the reference would guard on the size of its chunks, which the kernel does not have.
torch.library.register_fake(attention.name, lambda q, *_: q.new_empty(q.shape), allow_override=True)
