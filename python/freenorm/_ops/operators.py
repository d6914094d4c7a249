"""The operators of the norms and the linear layers. As in PyTorch, only products count as FLOPs."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch

from freenorm._ops.operator import NativeOperator
from freenorm._reference import backward, forward, heads

Shape = Sequence[int]


def _product_flops(x: Shape, *weights: Shape) -> int:
    return 2 * prod(x[:-1]) * sum(prod(weight) for weight in weights)


def _link_flops(x: Shape, link: Any, *_: object) -> int:
    return _product_flops(x, *link.linears.weights)


norm = NativeOperator(forward.norm)
linear_norm = NativeOperator(forward.linear_norm, flops=_link_flops, has_planner=True)
norm_linear = NativeOperator(forward.norm_linear, flops=_link_flops, has_planner=True)
norm_linear_heads = NativeOperator(heads.norm_linear_heads, flops=_link_flops, has_planner=True)
dropout_factors = NativeOperator(
    forward.dropout_factors, shapes=lambda like, _: like.new_empty(like.shape)
)

norm_backward = NativeOperator(backward.norm_backward)
sum_backward = NativeOperator(backward.sum_backward)
activation_backward = NativeOperator(backward.activation_backward)
heads_backward = NativeOperator(heads.heads_backward)
fold_backward = NativeOperator(backward.fold_backward)
linear_norm_backward = NativeOperator(
    backward.linear_norm_backward,
    flops=lambda rows, grads, weights, *_: _product_flops(rows.values, *weights),
    has_planner=True,
)
linear_activation_backward = NativeOperator(
    backward.linear_activation_backward,
    flops=lambda grad, weight, *_: _product_flops(grad, weight),
    has_planner=True,
)
product = NativeOperator(backward.product, flops=lambda left, right, _: _product_flops(left, right))

# For the tests, what the kernels see of PyTorch's SM carve-out.
torch.library.define("freenorm::_sm_carveout", "() -> int")

# Lists the signatures and the enumerations that src/torch was built with, for a test to compare.
torch.library.define("freenorm::_describe_binding", "() -> str")
