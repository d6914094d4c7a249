"""PyTorch's linear layer on our kernels, with the activation or the sum that follows it."""

from typing import Any

import torch
from torch import Tensor, nn

from freenorm._calls import checks
from freenorm._calls.activations import ActivationName
from freenorm._calls.checks import NormKind
from freenorm._calls.rope import RoPE
from freenorm._functional.linear import linear
from freenorm.nn import _children
from freenorm.nn._children import Device, parameter, size
from freenorm.nn._heads import WithHeads
from freenorm.nn._norms import Norm
from freenorm.nn._parts import Parts


class Linear(nn.Linear, WithHeads):
    """`activation(z)`, or `dropout(z) * branch_scale + residual`, for the `z` of `nn.Linear`.

    The dropout applies only in training mode. With `head_dim`, the result is heads instead.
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
        head_dim: int | None = None,
        num_heads: tuple[int, int] | None = None,
        qk_norm: NormKind | None = None,
        eps: float = 1e-5,
    ) -> None:
        checks.activation(activation)
        if checks.dropout_rate(dropout) > 0 and activation is not None:
            raise ValueError(f"dropout is {dropout}; expected 0, as activation is {activation!r}")
        widths = size("in_features", in_features), size("out_features", out_features)
        super().__init__(*widths, checks.flag("bias", bias), device, dtype)
        self.activation, self.dropout = activation, float(dropout)
        if head_dim is not None and dropout > 0:
            raise ValueError(f"dropout is {dropout}; expected 0, as head_dim is given")
        self._add_heads(Parts(bias, eps, device=device, dtype=dtype), head_dim, num_heads, qk_norm)

    @classmethod
    def from_modules(
        cls,
        linear: nn.Linear,
        *,
        activation: ActivationName | None = None,
        dropout: float = 0.0,
        head_dim: int | None = None,
        num_heads: tuple[int, int] | None = None,
        q_norm: Norm | None = None,
        k_norm: Norm | None = None,
    ) -> "Linear":
        """A module that shares the weight and the bias of `linear`."""
        widths = _children.linear("linear", linear).in_features, linear.out_features
        shared = cls(
            *widths,
            device="meta",
            activation=activation,
            dropout=dropout,
            head_dim=head_dim,
            num_heads=num_heads,
        )
        _children.share_parameters("linear", linear, shared)
        shared._adopt_head_norms(q_norm, k_norm)
        return shared

    def reset_parameters(self) -> None:
        super().reset_parameters()
        for child in self.children():
            if isinstance(child, Norm):
                child.reset_parameters()

    def forward(
        self,
        input: Tensor,
        residual: Tensor | None = None,
        *,
        branch_scale: Tensor | None = None,
        rope: RoPE | None = None,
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
            **self._heads(input, rope),
        )

    def extra_repr(self) -> str:
        options = f"activation={self.activation!r}, dropout={self.dropout}"
        return f"{super().extra_repr()}, {options}{self._describe_heads()}"
