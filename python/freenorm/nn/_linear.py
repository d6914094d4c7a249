"""PyTorch's linear layer on our kernels, with the activation or the sum that follows it."""

from typing import Any

import torch
from torch import Tensor, nn

from freenorm._calls import checks
from freenorm._calls.activations import ActivationName
from freenorm._functional.linear import linear
from freenorm.nn import _children
from freenorm.nn._children import Device, parameter, size


class Linear(nn.Linear):
    """`activation(z)`, or `dropout(z) * branch_scale + residual`, for the `z` of `nn.Linear`.

    The dropout applies only in training mode.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        activation: ActivationName | None = None,
        dropout: float = 0.0,
    ) -> None:
        checks.activation(activation)
        if checks.dropout_rate(dropout) > 0 and activation is not None:
            raise ValueError(f"dropout is {dropout}; expected 0, as activation is {activation!r}")
        widths = size("in_features", in_features), size("out_features", out_features)
        super().__init__(*widths, checks.flag("bias", bias), device, dtype)
        self.activation, self.dropout = activation, float(dropout)

    @classmethod
    def from_modules(
        cls, linear: nn.Linear, *, activation: ActivationName | None = None, dropout: float = 0.0
    ) -> "Linear":
        """A module that shares the weight and the bias of `linear`."""
        widths = _children.linear("linear", linear).in_features, linear.out_features
        shared = cls(*widths, device="meta", activation=activation, dropout=dropout)
        _children.share_parameters("linear", linear, shared)
        return shared

    def forward(
        self, input: Tensor, residual: Tensor | None = None, *, branch_scale: Tensor | None = None
    ) -> Any:
        """See `freenorm.linear`."""
        return linear(
            input,
            parameter(self, "weight"),
            parameter(self, "bias"),
            activation=self.activation,
            residual=residual,
            dropout=self.dropout if self.training else 0.0,
            branch_scale=branch_scale,
        )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, activation={self.activation!r}, dropout={self.dropout}"
