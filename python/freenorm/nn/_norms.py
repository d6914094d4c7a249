"""PyTorch's norm modules on our kernels, and what the fused modules need to know of a norm."""

import copy
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, TypedDict, TypeVar

import torch
from torch import Tensor, nn

from freenorm._calls import checks
from freenorm._calls.checks import NormKind
from freenorm.nn import _children, _fast_path, _norm_forward
from freenorm.nn._children import Device, parameter

Norm = nn.LayerNorm | nn.RMSNorm
_NormT = TypeVar("_NormT", bound=Norm)


class GivenAffine(TypedDict, total=False):
    """Arguments of a fused module's `forward`, for a norm that lacks such parameters itself."""

    norm_weight: Tensor | None
    norm_bias: Tensor | None
    zero_centered: bool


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

    dropout: float
    branch_norm: Norm | None

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        zero_centered: bool = False,
        dropout: float = 0.0,
        branch_norm: NormKind | None = None,
    ) -> None:
        self.zero_centered = _is_zero_centered(zero_centered, elementwise_affine)
        eps = None if eps is None else checks.eps(eps)
        super().__init__(_sizes(normalized_shape), eps, elementwise_affine, device, dtype)
        self.register_parameter("bias", None)  # `nn.TransformerEncoder` reads any norm's bias.
        _fast_path.avoid(self)
        _set_branch(self, dropout, _made_like(self, branch_norm, device, dtype))

    @classmethod
    def from_modules(cls, norm: nn.RMSNorm) -> "RMSNorm":
        """A module like `norm` that shares its weight."""
        _children.require_plain("norm", norm, (nn.RMSNorm, RMSNorm), "an nn.RMSNorm")
        return _sharing(cls, norm)

    def reset_parameters(self) -> None:
        if self.elementwise_affine:
            nn.init.constant_(self.weight, 0 if self.zero_centered else 1)
        _reset_children(self)

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        *,
        return_sum: bool = False,
        return_fp32: bool = False,
        branch_scale: Tensor | None = None,
        weight: Tensor | None = None,
        zero_centered: bool = False,
    ) -> Any:
        """See `freenorm.rms_norm`. A module with no weight may be given one, as in adaLN."""
        given = residual, return_sum, return_fp32, branch_scale, weight, None, zero_centered
        return _forward("rms", self, x, (parameter(self, "weight"),), given)

    def __prepare_scriptable__(self) -> nn.Module:
        return _for_torchscript(self, nn.RMSNorm)

    def extra_repr(self) -> str:
        return super().extra_repr() + _describe(self)


class LayerNorm(nn.LayerNorm):
    """`nn.LayerNorm` on our kernels. With `zero_centered`, the gain is `1 + weight`."""

    zero_centered = False
    dropout: float
    branch_norm: Norm | None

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
        dropout: float = 0.0,
        branch_norm: NormKind | None = None,
    ) -> None:
        shape = _sizes(normalized_shape)
        super().__init__(shape, checks.eps(eps), elementwise_affine, bias, device, dtype)
        if _is_zero_centered(zero_centered, elementwise_affine):
            self.zero_centered = True
            self.reset_parameters()
        _set_branch(self, dropout, _made_like(self, branch_norm, device, dtype))

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in ("zero_centered", "branch_norm") and value:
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
        _reset_children(self)

    def forward(
        self,
        input: Tensor,
        residual: Tensor | None = None,
        *,
        return_sum: bool = False,
        return_fp32: bool = False,
        branch_scale: Tensor | None = None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        zero_centered: bool = False,
    ) -> Any:
        """See `freenorm.layer_norm`. A weight or a bias that the module lacks may be given."""
        given = residual, return_sum, return_fp32, branch_scale, weight, bias, zero_centered
        affine = parameter(self, "weight"), parameter(self, "bias")
        return _forward("layer", self, input, affine, given)

    def __prepare_scriptable__(self) -> nn.Module:
        return _for_torchscript(self, nn.LayerNorm)

    def extra_repr(self) -> str:
        return super().extra_repr() + _describe(self)


def _made_like(
    norm: LayerNorm | RMSNorm, kind: NormKind | None, device: Device, dtype: torch.dtype | None
) -> Norm | None:
    """The norm of a branch, with the settings of the `norm` after the sum."""
    checks.choice("branch_norm", kind, checks.OPTIONAL_NORMS)
    if kind is None:
        return None
    settings: Any = {"device": device, "dtype": dtype, "zero_centered": norm.zero_centered}
    if kind == "layer":
        settings["bias"] = isinstance(norm, RMSNorm) or norm.bias is not None
    make = LayerNorm if kind == "layer" else RMSNorm
    return make(norm.normalized_shape, eps_of(norm, None), norm.elementwise_affine, **settings)


def _set_branch(norm: Any, dropout: float, branch_norm: Norm | None) -> None:
    norm.dropout, norm.branch_norm = checks.dropout_rate(dropout), branch_norm


def _require_no_branch(name: str, norm: Norm, where: str) -> None:
    if isinstance(norm, (LayerNorm, RMSNorm)) and (norm.dropout or norm.branch_norm is not None):
        raise ValueError(f"{name} has a dropout or a branch_norm; expected neither {where}")


def _reset_children(norm: nn.Module) -> None:
    child: Any
    for child in norm.children():
        if isinstance(child, Norm):
            child.reset_parameters()


def _describe(norm: LayerNorm | RMSNorm) -> str:
    dropout = f", dropout={norm.dropout}" * (norm.dropout > 0)
    return ", zero_centered=True" * norm.zero_centered + dropout


def _forward(
    kind: NormKind,
    norm: LayerNorm | RMSNorm,
    x: Tensor,
    parameters: tuple[Tensor | None, ...],
    given: tuple[Any, ...],
) -> Any:
    branch: dict[str, Any] = {"dropout": norm.dropout} if norm.dropout and norm.training else {}
    if (branch_norm := norm.branch_norm) is not None:
        _children.require_plain("branch_norm", branch_norm, _NORMS, _A_NORM)
        branch |= branch_arguments(branch_norm, norm, norm.zero_centered or given[-1])
    return _norm_forward.normalize(
        kind,
        x,
        norm.normalized_shape,
        parameters,
        given,
        branch,
        eps=norm.eps,
        zero_centered=norm.zero_centered,
    )


def _for_torchscript(norm: LayerNorm | RMSNorm, pytorchs: type[Norm]) -> nn.Module:
    """PyTorch's module on the same parameters, since TorchScript cannot compile ours."""
    if norm.zero_centered:
        raise ValueError("zero_centered is True; expected False under torch.jit.script")
    _require_no_branch("the norm", norm, "under torch.jit.script")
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
    _children.share_parameters("norm", norm, shared)
    if isinstance(norm, (LayerNorm, RMSNorm)):
        _set_branch(shared, norm.dropout, norm.branch_norm)
    return shared


_NORMS = (LayerNorm, RMSNorm, nn.LayerNorm, nn.RMSNorm)
_A_NORM = "an nn.LayerNorm or an nn.RMSNorm"


def width_of(name: str, norm: Any) -> int:
    """Checks that a norm can be fused, and returns its width."""
    _children.require_plain(name, norm, _NORMS, _A_NORM)
    _require_no_branch(name, norm, "in a child, where it would be skipped")
    shape = norm.normalized_shape
    if len(shape) != 1:
        raise ValueError(f"{name}.normalized_shape is {list(shape)}; expected one dimension")
    width: int = shape[0]
    return width


def kind_of(norm: Norm) -> NormKind:
    return "layer" if isinstance(norm, nn.LayerNorm) else "rms"


def _affine_of(norm: Norm) -> tuple[Tensor | None, Tensor | None]:
    bias = parameter(norm, "bias") if isinstance(norm, nn.LayerNorm) else None
    return parameter(norm, "weight"), bias


def arguments_of(
    norm: Norm, x: Tensor, name: str = "norm", given: GivenAffine | None = None
) -> dict[str, Any]:
    """What tells a function of this norm. It is read on every call, as children may change."""
    width_of(name, norm)
    (weight, bias), zero_centered = _affine_of(norm), is_zero_centered(norm)
    if given:
        for key in given:
            if key not in GivenAffine.__annotations__:
                raise TypeError(f"forward() got an unexpected keyword argument {key!r}")
        (weight, bias), zero_centered = _norm_forward.with_given(
            (weight, bias),
            zero_centered,
            (given.get("norm_weight"), given.get("norm_bias")),
            given.get("zero_centered", False),
            "norm_%s",
        )
    return {
        "norm": kind_of(norm),
        "norm_weight": weight,
        "norm_bias": bias,
        "eps": eps_of(norm, getattr(x, "dtype", None)),
        "zero_centered": zero_centered,
    }


def branch_arguments(branch_norm: Norm, norm: Norm, zero_centered: bool) -> dict[str, Any]:
    """The functions give a branch's norm the `eps` and `zero_centered` of the other `norm`."""
    (weight, bias), eps = _affine_of(branch_norm), eps_of(branch_norm, None)
    if eps != eps_of(norm, None):
        raise ValueError(f"branch_norm has eps {eps}; expected {eps_of(norm, None)}, like norm")
    if weight is not None and is_zero_centered(branch_norm) != zero_centered:
        found = f"zero_centered {not zero_centered}"
        raise ValueError(f"branch_norm has {found}; expected {zero_centered}, like norm")
    kind = kind_of(branch_norm)
    return {"branch_norm": kind, "branch_norm_weight": weight, "branch_norm_bias": bias}
