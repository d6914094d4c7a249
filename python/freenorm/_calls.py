"""Checked calls. Their fields are the leading arguments of the operators in `_operators`."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class NormCall(NamedTuple):
    x: Tensor
    norm_weight: Tensor | None
    norm_bias: Tensor | None
    residual: Tensor | None
    subtracts_mean: bool
    eps: float
    zero_centered: bool
    return_sum: bool
    dtype: torch.dtype


class LinearNormCall(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    norm_weight: Tensor | None
    norm_bias: Tensor | None
    residual: Tensor | None
    post_residual: Tensor | None
    subtracts_mean: bool
    eps: float
    zero_centered: bool
    return_sum: bool
    request: Sequence[int]


class NormLinearCall(NamedTuple):
    x: Tensor
    weights: Sequence[Tensor]
    # Empty, or for each weight a bias, an empty placeholder, or if `folded` the terms of the fold.
    biases: Sequence[Tensor]
    norm_weight: Tensor | None
    norm_bias: Tensor | None
    subtracts_mean: bool
    eps: float
    zero_centered: bool
    activation: int
    folded: bool
    request: Sequence[int]


class LinearNormLinearCall(NamedTuple):
    x: Tensor
    weight1: Tensor
    weight2: Tensor
    bias1: Tensor | None
    bias2: Tensor | None
    norm_weight: Tensor | None
    norm_bias: Tensor | None
    residual: Tensor | None
    subtracts_mean: bool
    eps: float
    zero_centered: bool
    return_sum: bool
    activation: int
    request: Sequence[int]

    def first_half(self) -> LinearNormCall:
        return LinearNormCall(
            self.x,
            self.weight1,
            self.bias1,
            self.norm_weight,
            self.norm_bias,
            self.residual,
            None,
            self.subtracts_mean,
            self.eps,
            self.zero_centered,
            self.return_sum,
            self.request,
        )
