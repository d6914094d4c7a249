"""LayerNorm and RMSNorm on their own."""

from typing import Any, Literal, TypedDict, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from freenorm._autograd.chain import Chain, ChainCall
from freenorm._calls import nested
from freenorm._calls.checks import NormKind, Operands
from freenorm._calls.operation import Call, operation
from freenorm._calls.stages import AddNorm, Norm
from freenorm._ops import operators

_CHAIN = Chain("norm", link=operators.norm)


class _Options(TypedDict, total=False):
    eps: float
    zero_centered: bool
    residual: Tensor | None


class _NormCall(ChainCall[Any]):
    def unsupported_reason(self) -> str | None:
        if not torch.compiler.is_compiling() and torch._C._is_tracing():
            return "a TorchScript trace of a plain norm should load without freenorm"
        return super().unsupported_reason()


def _norm(
    kind: NormKind,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    residual: Tensor | None,
    *,
    zero_centered: bool,
    return_sum: bool,
) -> Call[Any]:
    rows, residual = nested.unpack_rows(x, residual)
    operands = Operands(rows)
    width = operands.width
    norm = Norm.checked(
        operands, width, kind, weight, bias, eps, zero_centered=zero_centered, pattern="%s"
    )
    link = AddNorm.checked(
        operands, width, norm, residual=residual, return_sum=return_sum, input_dtype=rows.dtype
    )
    call = _NormCall(_CHAIN, operands, rows, link)
    call.nested_like = None if rows is x else x
    return call


@overload
def rms_norm(
    x: Tensor,
    weight: Tensor | None = ...,
    *,
    return_sum: Literal[False] = ...,
    **options: Unpack[_Options],
) -> Tensor: ...


@overload
def rms_norm(
    x: Tensor,
    weight: Tensor | None = ...,
    *,
    return_sum: Literal[True],
    **options: Unpack[_Options],
) -> tuple[Tensor, Tensor]: ...


@operation
def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    *,
    eps: float = 1e-5,
    zero_centered: bool = False,
    residual: Tensor | None = None,
    return_sum: bool = False,
) -> Call[Tensor | tuple[Tensor, Tensor]]:
    """Computes `h = x + residual` and `y = h / sqrt(mean(h^2) + eps) * weight`.

    The mean is over the last dimension. With `zero_centered`, the gain is `1 + weight`.
    `x` may be a nested tensor, and then `residual` and the results are nested like it.
    Returns `y`, or with `return_sum` `(y, h)`, where `h` has the dtype of `residual`.
    """
    return _norm(
        "rms", x, weight, None, eps, residual, zero_centered=zero_centered, return_sum=return_sum
    )


@overload
def layer_norm(
    x: Tensor,
    weight: Tensor | None = ...,
    bias: Tensor | None = ...,
    *,
    return_sum: Literal[False] = ...,
    **options: Unpack[_Options],
) -> Tensor: ...


@overload
def layer_norm(
    x: Tensor,
    weight: Tensor | None = ...,
    bias: Tensor | None = ...,
    *,
    return_sum: Literal[True],
    **options: Unpack[_Options],
) -> tuple[Tensor, Tensor]: ...


@operation
def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    zero_centered: bool = False,
    residual: Tensor | None = None,
    return_sum: bool = False,
) -> Call[Tensor | tuple[Tensor, Tensor]]:
    """Computes `h = x + residual` and `y = (h - mean(h)) / sqrt(var(h) + eps) * weight + bias`.

    The statistics are over the last dimension. With `zero_centered`, the gain is `1 + weight`.
    `x` may be a nested tensor, and then `residual` and the results are nested like it.
    Returns `y`, or with `return_sum` `(y, h)`, where `h` has the dtype of `residual`.
    """
    return _norm(
        "layer", x, weight, bias, eps, residual, zero_centered=zero_centered, return_sum=return_sum
    )
