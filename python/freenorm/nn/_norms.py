"""PyTorch's norm modules on our kernels, and what the fused modules need to know of a norm."""

import copy
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from freenorm._calls import checks
from freenorm._calls.checks import NormKind
from freenorm.nn import _children, _fast_path, _norm_forward
from freenorm.nn._children import Device, parameter

Norm = nn.LayerNorm | nn.RMSNorm
_NormT = TypeVar("_NormT", bound=Norm)


def _sizes(shape: int | Sequence[int]) -> list[int]:
    sizes = shape if isinstance(shape, Sequence) else [shape]
    if not sizes:
        raise ValueError(f"normalized_shape is {shape!r}; expected at least one dimension")
    return [_children.size("normalized_shape", each) for each in sizes]


def _is_zero_centered(zero_centered: bool, elementwise_affine: bool) -> bool:
    if checks.flag("zero_centered", zero_centered) and not elementwise_affine:
        raise ValueError("zero_centered is True; expected False, as elementwise_affine is False")
    return zero_centered


def eps_of(norm: Norm, dtype: torch.dtype | None) -> float:
    return _norm_forward.eps_or_default(norm.eps, dtype)


def is_zero_centered(norm: Norm) -> bool:
    return isinstance(norm, (LayerNorm, RMSNorm)) and norm.zero_centered


def require_input(norm: Norm, name: str, x: Tensor, dimensions: int = 1) -> None:
    """A norm without a weight gives the functions nothing to check the input's width against."""
    if not norm.elementwise_affine and isinstance(x, Tensor) and x.dim() >= dimensions:
        found = x.shape[-1] * (x.shape[-2] if dimensions == 2 else 1)
        _children.require_width(f"{name}'s width", found, "the norm", norm.normalized_shape[0])


class RMSNorm(nn.RMSNorm):
    """`nn.RMSNorm` on our kernels. With `zero_centered`, the gain is `1 + weight`."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        zero_centered: bool = False,
    ) -> None:
        self.zero_centered = _is_zero_centered(zero_centered, elementwise_affine)
        eps = None if eps is None else checks.eps(eps)
        super().__init__(_sizes(normalized_shape), eps, elementwise_affine, device, dtype)
        self.register_parameter("bias", None)  # `nn.TransformerEncoder` reads any norm's bias.
        _fast_path.avoid(self)

    @classmethod
    def from_modules(cls, norm: nn.RMSNorm) -> "RMSNorm":
        """A module like `norm` that shares its weight."""
        _children.require_plain("norm", norm, (nn.RMSNorm, RMSNorm), "an nn.RMSNorm")
        return _sharing(cls, norm)

    def reset_parameters(self) -> None:
        if self.elementwise_affine:
            nn.init.constant_(self.weight, 0 if self.zero_centered else 1)

    def forward(
        self, x: Tensor, residual: Tensor | None = None, *, return_sum: bool = False
    ) -> Any:
        """See `freenorm.rms_norm`."""
        return _forward("rms", self, x, (parameter(self, "weight"),), residual, return_sum)

    def __prepare_scriptable__(self) -> nn.Module:
        return _for_torchscript(self, nn.RMSNorm)

    def extra_repr(self) -> str:
        return super().extra_repr() + ", zero_centered=True" * self.zero_centered


class LayerNorm(nn.LayerNorm):
    """`nn.LayerNorm` on our kernels. With `zero_centered`, the gain is `1 + weight`."""

    zero_centered = False

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        zero_centered: bool = False,
    ) -> None:
        shape = _sizes(normalized_shape)
        super().__init__(shape, checks.eps(eps), elementwise_affine, bias, device, dtype)
        if _is_zero_centered(zero_centered, elementwise_affine):
            self.zero_centered = True
            self.reset_parameters()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "zero_centered" and value:
            _fast_path.avoid(self)

    @classmethod
    def from_modules(cls, norm: nn.LayerNorm) -> "LayerNorm":
        """A module like `norm` that shares its weight and its bias."""
        _children.require_plain("norm", norm, (nn.LayerNorm, LayerNorm), "an nn.LayerNorm")
        return _sharing(cls, norm)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self.zero_centered:
            nn.init.zeros_(self.weight)

    def forward(
        self, input: Tensor, residual: Tensor | None = None, *, return_sum: bool = False
    ) -> Any:
        """See `freenorm.layer_norm`."""
        affine = parameter(self, "weight"), parameter(self, "bias")
        return _forward("layer", self, input, affine, residual, return_sum)

    def __prepare_scriptable__(self) -> nn.Module:
        return _for_torchscript(self, nn.LayerNorm)

    def extra_repr(self) -> str:
        return super().extra_repr() + ", zero_centered=True" * self.zero_centered


def _forward(
    kind: NormKind,
    norm: LayerNorm | RMSNorm,
    x: Tensor,
    parameters: tuple[Tensor | None, ...],
    residual: Tensor | None,
    return_sum: bool,
) -> Any:
    return _norm_forward.normalize(
        kind,
        x,
        norm.normalized_shape,
        parameters,
        residual,
        eps=norm.eps,
        zero_centered=norm.zero_centered,
        return_sum=return_sum,
    )


def _for_torchscript(norm: LayerNorm | RMSNorm, pytorchs: type[Norm]) -> nn.Module:
    """PyTorch's module on the same parameters, since TorchScript cannot compile ours."""
    if norm.zero_centered:
        raise ValueError("zero_centered is True; expected False under torch.jit.script")
    if type(norm) not in (LayerNorm, RMSNorm):
        return norm  # A subclass may compute something else.
    plain: Any = copy.copy(norm)
    plain.__class__ = pytorchs
    plain._forward_pre_hooks = OrderedDict(_fast_path.other_pre_hooks(norm))
    module: nn.Module = plain
    return module


def _sharing(kind: type[_NormT], norm: Any) -> _NormT:
    make: Any = kind
    shared: _NormT = make(
        norm.normalized_shape,
        norm.eps,
        norm.elementwise_affine,
        device="meta",
        zero_centered=is_zero_centered(norm),
    )
    for name in list(shared._parameters):
        own = getattr(norm, name, None)
        if not isinstance(own, nn.Parameter | None):
            raise TypeError(f"norm.{name} is computed or a buffer; expected an nn.Parameter")
        setattr(shared, name, own)
    shared.training = norm.training
    return shared


_NORMS = (LayerNorm, RMSNorm, nn.LayerNorm, nn.RMSNorm)


def width_of(name: str, norm: Any) -> int:
    """Checks that a norm can be fused, and returns its width."""
    _children.require_plain(name, norm, _NORMS, "an nn.LayerNorm or an nn.RMSNorm")
    shape = norm.normalized_shape
    if len(shape) != 1:
        raise ValueError(f"{name}.normalized_shape is {list(shape)}; expected one dimension")
    width: int = shape[0]
    return width


def kind_of(norm: Norm) -> NormKind:
    return "layer" if isinstance(norm, nn.LayerNorm) else "rms"


def arguments_of(norm: Norm, x: Tensor, name: str = "norm") -> dict[str, Any]:
    """What tells a function of this norm. It is read on every call, as children may change."""
    width_of(name, norm)
    return {
        "norm": kind_of(norm),
        "norm_weight": parameter(norm, "weight"),
        "norm_bias": parameter(norm, "bias") if isinstance(norm, nn.LayerNorm) else None,
        "eps": eps_of(norm, getattr(x, "dtype", None)),
        "zero_centered": is_zero_centered(norm),
    }
