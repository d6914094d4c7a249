"""A norm before, after or between linear layers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import Unpack

from freenorm._calls import checks
from freenorm._calls.activations import ActivationName
from freenorm._calls.checks import NormKind
from freenorm._calls.rope import RoPE
from freenorm._functional.linear_norm import linear_norm
from freenorm._functional.linear_norm_linear import linear_norm_linear
from freenorm._functional.norm_linear import norm_linear
from freenorm.nn import _children, _norms
from freenorm.nn._branch import Branched
from freenorm.nn._children import Device, Fused, require_width, size
from freenorm.nn._heads import WithHeads
from freenorm.nn._norms import GivenAffine, Norm
from freenorm.nn._parts import Parts


def _made(
    parts: Parts, in_features: int, out_features: int | Sequence[int]
) -> nn.Linear | nn.ModuleList:
    if not isinstance(out_features, Sequence):
        return parts.linear(in_features, size("out_features", out_features))
    if not out_features:
        raise ValueError("out_features is an empty sequence; expected at least one")
    widths = [size("out_features", width) for width in out_features]
    return nn.ModuleList(parts.linear(in_features, width) for width in widths)


def _after_norm(name: str, linears: Any, width: int) -> nn.Module:
    """Checks one linear layer or a sequence of them, and returns the child that they become."""
    is_several = isinstance(linears, Sequence | nn.ModuleList)
    if is_several and len(linears) == 0:
        raise ValueError(f"{name} is an empty sequence; expected at least one")
    for index, each in enumerate(linears if is_several else [linears]):
        own = f"{name}[{index}]" if is_several else name
        require_width(f"{own}.in_features", _children.linear(own, each).in_features, "norm", width)
    child: nn.Module = nn.ModuleList(linears) if is_several else linears
    return child


def _parameters(name: str, child: Any) -> tuple[Any, Any]:
    if not isinstance(child, nn.ModuleList):
        return _children.weight_and_bias(name, child)
    pairs = [_children.weight_and_bias(name, each) for each in child]
    return [pair[0] for pair in pairs], [pair[1] for pair in pairs]


class NormLinear(Fused, WithHeads):
    """`activation(linear(norm(x)))`. With several `out_features`, the result is a tuple.

    The children are `norm` and `linear`, which for several is an `nn.ModuleList`. As in PyTorch's
    transformer layers, `bias` applies to the linear layers and to LayerNorm alike. With
    `head_dim`, the results are heads, and `qk_norm` adds the children `q_norm` and `k_norm`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int | Sequence[int],
        bias: bool = True,
        *,
        norm: NormKind,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        zero_centered: bool = False,
        activation: ActivationName | None = None,
        head_dim: int | None = None,
        num_heads: tuple[int, int] | None = None,
        qk_norm: NormKind | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        checks.activation(activation)
        self.activation = activation
        parts = Parts(bias, eps, elementwise_affine, zero_centered, device, dtype)
        self.norm = parts.norm(norm, size("in_features", in_features))
        self.linear = _made(parts, in_features, out_features)
        self._add_heads(parts, head_dim, num_heads, qk_norm)

    @classmethod
    def from_modules(
        cls,
        norm: Norm,
        linear: nn.Linear | Sequence[nn.Linear] | nn.ModuleList,
        *others: nn.Linear,
        activation: ActivationName | None = None,
        head_dim: int | None = None,
        num_heads: tuple[int, int] | None = None,
        q_norm: Norm | None = None,
        k_norm: Norm | None = None,
    ) -> "NormLinear":
        """Holds these modules. Several linear layers may come as a sequence, or one by one."""
        width = _norms.width_of("norm", norm)
        child = _after_norm("linear", [linear, *others] if others else linear, width)
        fused = cls(
            1,
            1,
            norm="rms",
            activation=activation,
            head_dim=head_dim,
            num_heads=num_heads,
            device="meta",
        )
        fused._adopt_head_norms(q_norm, k_norm)
        fused._adopt(norm=norm, linear=child)
        return fused

    def forward(self, x: Tensor, *, rope: RoPE | None = None, **affine: Unpack[GivenAffine]) -> Any:
        """See `freenorm.norm_linear`."""
        weight, bias = _parameters("linear", self._child("linear"))
        options = _norms.arguments_of(self._child("norm"), x, given=affine) | self._heads(x, rope)
        return norm_linear(x, weight, bias, **options, activation=self.activation)

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}{self._describe_heads()}"


class LinearNorm(Branched):
    """`norm(branch(linear(x)) + residual) + post_residual`.

    The children are `linear`, `norm` and `branch_norm`, which is None unless it is asked for.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        norm: NormKind,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        zero_centered: bool = False,
        dropout: float = 0.0,
        branch_norm: NormKind | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(dropout)
        parts = Parts(bias, eps, elementwise_affine, zero_centered, device, dtype)
        self.linear = parts.linear(
            size("in_features", in_features), size("out_features", out_features)
        )
        self._add_norms(parts, norm, out_features, branch_norm)

    @classmethod
    def from_modules(
        cls, linear: nn.Linear, norm: Norm, *, dropout: float = 0.0, branch_norm: Norm | None = None
    ) -> "LinearNorm":
        """Holds these modules."""
        found = _children.linear("linear", linear).out_features
        require_width("linear.out_features", found, "norm", _norms.width_of("norm", norm))
        fused = cls(1, 1, norm="rms", dropout=dropout, device="meta")
        fused._adopt(linear=linear, norm=norm)
        fused._adopt_branch_norm(branch_norm)
        return fused

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        *,
        return_sum: bool = False,
        post_residual: Tensor | None = None,
        return_fp32: bool = False,
        branch_scale: Tensor | None = None,
        **affine: Unpack[GivenAffine],
    ) -> Any:
        """See `freenorm.linear_norm`."""
        options = self._tail(x, branch_scale, affine)
        options["return_fp32"] = return_fp32
        options |= {"residual": residual, "return_sum": return_sum, "post_residual": post_residual}
        return linear_norm(x, *self._linear("linear"), **options)

    def extra_repr(self) -> str:
        return self._describe()


class LinearNormLinear(Branched, WithHeads):
    """`activation(linear2(norm(branch(linear1(x)) + residual)))`.

    The children have those three names, and `branch_norm` is as in `LinearNorm`. The heads
    are as in `NormLinear`, and allow several `out_features`.
    """

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        out_features: int | Sequence[int],
        bias: bool = True,
        *,
        norm: NormKind,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        zero_centered: bool = False,
        activation: ActivationName | None = None,
        dropout: float = 0.0,
        branch_norm: NormKind | None = None,
        head_dim: int | None = None,
        num_heads: tuple[int, int] | None = None,
        qk_norm: NormKind | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(dropout)
        checks.activation(activation)
        self.activation = activation
        parts = Parts(bias, eps, elementwise_affine, zero_centered, device, dtype)
        hidden = size("hidden_features", hidden_features)
        self.linear1 = parts.linear(size("in_features", in_features), hidden)
        self._add_norms(parts, norm, hidden, branch_norm)
        widths = size("out_features", out_features) if head_dim is None else out_features
        self.linear2 = _made(parts, hidden, widths)
        self._add_heads(parts, head_dim, num_heads, qk_norm)

    @classmethod
    def from_modules(
        cls,
        linear1: nn.Linear,
        norm: Norm,
        linear2: nn.Linear | Sequence[nn.Linear] | nn.ModuleList,
        *,
        activation: ActivationName | None = None,
        dropout: float = 0.0,
        branch_norm: Norm | None = None,
        head_dim: int | None = None,
        num_heads: tuple[int, int] | None = None,
        q_norm: Norm | None = None,
        k_norm: Norm | None = None,
    ) -> "LinearNormLinear":
        """Holds these modules."""
        before = _children.linear("linear1", linear1).out_features
        width = _norms.width_of("norm", norm)
        if head_dim is None:
            _children.linear("linear2", linear2)
        require_width("linear1.out_features", before, "norm", width)
        second = _after_norm("linear2", linear2, width)
        fused = cls(
            1,
            1,
            1,
            norm="rms",
            activation=activation,
            dropout=dropout,
            head_dim=head_dim,
            num_heads=num_heads,
            device="meta",
        )
        fused._adopt_head_norms(q_norm, k_norm)
        fused._adopt(linear1=linear1, norm=norm, linear2=second)
        fused._adopt_branch_norm(branch_norm)
        return fused

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        *,
        return_sum: bool = False,
        branch_scale: Tensor | None = None,
        rope: RoPE | None = None,
        **affine: Unpack[GivenAffine],
    ) -> Any:
        """See `freenorm.linear_norm_linear`."""
        weight1, bias1 = self._linear("linear1")
        weight2, bias2 = _parameters("linear2", self._child("linear2"))
        options = self._tail(x, branch_scale, affine) | self._heads(x, rope)
        options |= {"residual": residual, "return_sum": return_sum, "activation": self.activation}
        return linear_norm_linear(x, weight1, weight2, bias1, bias2, **options)

    def extra_repr(self) -> str:
        return self._describe(f"activation={self.activation!r}") + self._describe_heads()
