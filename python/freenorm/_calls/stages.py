"""Checked calls. Their fields are the leading arguments of the operators in `_operators`."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from freenorm import _plan

# The arguments of the operator `hidden` from `norm_weight` to `zero_centered`.
_NO_NORM = (None, None, False, False, 0.0, False)

_Call = TypeVar("_Call", bound=NamedTuple)


def split(kind: type[_Call], arguments: Sequence[Any]) -> tuple[_Call, Sequence[Any]]:
    """The call with which an operator's arguments begin, and the rest."""
    count = len(kind._fields)
    return kind._make(arguments[:count]), arguments[count:]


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
    dtype: torch.dtype  # The output's: that of `x`, or with a `post_residual` fp32.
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
            self.x.dtype,
            self.request,
        )

    def second_half(self, normed: Tensor | None) -> tuple[Any, ...]:
        """The leading arguments of the operator `linear`."""
        return normed, self.weight2, self.bias2, self.activation, _plan.without_norm(self.request)


class MLP(NamedTuple):
    """The parameters of an MLP, as they follow `x` in the two calls below."""

    up_weight: Tensor
    gate_weight: Tensor | None
    down_weight: Tensor
    up_bias: Tensor | None
    gate_bias: Tensor | None
    down_bias: Tensor | None


class NormMLPCall(NamedTuple):
    x: Tensor
    up_weight: Tensor
    gate_weight: Tensor | None
    down_weight: Tensor
    up_bias: Tensor | None
    gate_bias: Tensor | None
    down_bias: Tensor | None
    norm_weight: Tensor | None
    norm_bias: Tensor | None
    subtracts_mean: bool
    eps: float
    zero_centered: bool
    add_input: bool
    activation: int
    request: Sequence[int]

    def first_half(self) -> tuple[Any, ...]:
        """The leading arguments of the operator `hidden`."""
        return (
            self.x,
            self.up_weight,
            self.gate_weight,
            self.up_bias,
            self.gate_bias,
            self.norm_weight,
            self.norm_bias,
            True,
            self.subtracts_mean,
            self.eps,
            self.zero_centered,
            self.activation,
            self.request,
        )

    def second_half(self, hidden: Tensor) -> tuple[Any, ...]:
        """The arguments of the operator `linear`."""
        summed = (self.x, torch.promote_types(self.x.dtype, hidden.dtype)) if self.add_input else ()
        request = _plan.without_norm(self.request)
        return hidden, self.down_weight, self.down_bias, 0, request, False, *summed


class MLPNormCall(NamedTuple):
    x: Tensor
    up_weight: Tensor
    gate_weight: Tensor | None
    down_weight: Tensor
    up_bias: Tensor | None
    gate_bias: Tensor | None
    down_bias: Tensor | None
    norm_weight: Tensor | None
    norm_bias: Tensor | None
    residual: Tensor | None
    subtracts_mean: bool
    eps: float
    zero_centered: bool
    return_sum: bool
    activation: int
    request: Sequence[int]

    def first_half(self) -> tuple[Any, ...]:
        """The leading arguments of the operator `hidden`."""
        return (
            self.x,
            self.up_weight,
            self.gate_weight,
            self.up_bias,
            self.gate_bias,
            *_NO_NORM,
            self.activation,
            _plan.without_norm(self.request, keeps_tile=True),
        )

    def second_half(self, hidden: Tensor) -> LinearNormCall:
        return LinearNormCall(
            hidden,
            self.down_weight,
            self.down_bias,
            self.norm_weight,
            self.norm_bias,
            self.residual,
            None,
            self.subtracts_mean,
            self.eps,
            self.zero_centered,
            self.return_sum,
            self.x.dtype,
            self.request,
        )
