"""LayerNorm and RMSNorm on their own."""

from typing import Any, Literal, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from freenorm._autograd.chain import Chain, ChainCall
from freenorm._calls import nested
from freenorm._calls.checks import NormKind, Operands
from freenorm._calls.operation import Call, operation
from freenorm._calls.stages import AddNorm, Branch, Norm, SumOptions
from freenorm._ops import operators

_CHAIN = Chain("norm", link=operators.norm)


class _Options(SumOptions, total=False):
    eps: float
    zero_centered: bool


class _NormCall(ChainCall[Any]):
    def unsupported_reason(self) -> str | None:
        if not torch.compiler.is_compiling() and torch._C._is_tracing():
            return "a TorchScript trace of a plain norm should load without freenorm"
        return super().unsupported_reason()


def checked_norm(x: Tensor, norm: Norm, residual: Tensor | None) -> Call[Any]:
    """The call for a norm that another operation has checked."""
    operands = Operands(x)
    link = AddNorm.checked(operands, operands.width, norm, residual=residual, input_dtype=x.dtype)
    return _NormCall(_CHAIN, operands, x, link)


def _norm(
    kind: NormKind,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    residual: Tensor | None,
    branch: tuple[float, Tensor | None, NormKind | None, Tensor | None, Tensor | None],
    *,
    zero_centered: bool,
    return_sum: bool,
    return_fp32: bool,
) -> Call[Any]:
    """`branch` has the arguments from `dropout` to `branch_norm_bias`."""
    rows, residual = nested.unpack_rows(x, residual)
    operands = Operands(rows)
    width, shared = operands.width, "" if rows is x else "x is nested"
    norm = Norm.checked(
        operands,
        width,
        kind,
        weight,
        bias,
        eps,
        zero_centered=zero_centered,
        pattern="%s",
        why_shared=shared,
    )
    if shared and (scale := branch[1]) is not None:
        operands.per_sample("branch_scale", scale, width, shared)
    link = AddNorm.checked(
        operands,
        width,
        norm,
        Branch.checked(operands, width, *branch, like=norm),
        residual=residual,
        return_sum=return_sum,
        return_fp32=return_fp32,
        input_dtype=rows.dtype,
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
    return_fp32: Literal[False] = ...,
    **options: Unpack[_Options],
) -> Tensor: ...


@overload
def rms_norm(
    x: Tensor,
    weight: Tensor | None = ...,
    *,
    return_sum: Literal[True],
    return_fp32: Literal[False] = ...,
    **options: Unpack[_Options],
) -> tuple[Tensor, Tensor]: ...


@overload
def rms_norm(
    x: Tensor,
    weight: Tensor | None = ...,
    *,
    return_sum: bool = ...,
    return_fp32: Literal[True],
    **options: Unpack[_Options],
) -> tuple[Tensor, ...]: ...


@operation
def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    *,
    eps: float = 1e-5,
    zero_centered: bool = False,
    residual: Tensor | None = None,
    return_sum: bool = False,
    dropout: float = 0.0,
    branch_scale: Tensor | None = None,
    branch_norm: NormKind | None = None,
    branch_norm_weight: Tensor | None = None,
    branch_norm_bias: Tensor | None = None,
    return_fp32: bool = False,
) -> Call[Tensor | tuple[Tensor, ...]]:
    """Computes `h = branch(x) + residual` and `y = h / sqrt(mean(h^2) + eps) * weight`.

    The mean is over the last dimension. With `zero_centered`, the gain is `1 + weight`.
    `x` may be a nested tensor, and then `residual` and the results are nested like it.
    Returns `y`, or with `return_sum` `(y, h)`, where `h` has the dtype of `residual`.
    The branch, `return_fp32` and parameters for each sample are as in `linear_norm`.
    """
    branch = dropout, branch_scale, branch_norm, branch_norm_weight, branch_norm_bias
    return _norm(
        "rms",
        x,
        weight,
        None,
        eps,
        residual,
        branch,
        zero_centered=zero_centered,
        return_sum=return_sum,
        return_fp32=return_fp32,
    )


@overload
def layer_norm(
    x: Tensor,
    weight: Tensor | None = ...,
    bias: Tensor | None = ...,
    *,
    return_sum: Literal[False] = ...,
    return_fp32: Literal[False] = ...,
    **options: Unpack[_Options],
) -> Tensor: ...


@overload
def layer_norm(
    x: Tensor,
    weight: Tensor | None = ...,
    bias: Tensor | None = ...,
    *,
    return_sum: Literal[True],
    return_fp32: Literal[False] = ...,
    **options: Unpack[_Options],
) -> tuple[Tensor, Tensor]: ...


@overload
def layer_norm(
    x: Tensor,
    weight: Tensor | None = ...,
    bias: Tensor | None = ...,
    *,
    return_sum: bool = ...,
    return_fp32: Literal[True],
    **options: Unpack[_Options],
) -> tuple[Tensor, ...]: ...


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
    dropout: float = 0.0,
    branch_scale: Tensor | None = None,
    branch_norm: NormKind | None = None,
    branch_norm_weight: Tensor | None = None,
    branch_norm_bias: Tensor | None = None,
    return_fp32: bool = False,
) -> Call[Tensor | tuple[Tensor, ...]]:
    """Computes `y = (h - mean(h)) / sqrt(var(h) + eps) * weight + bias`, for `h` as in `rms_norm`.

    The statistics are over the last dimension. With `zero_centered`, the gain is `1 + weight`.
    `x` may be a nested tensor, and then `residual` and the results are nested like it.
    Returns `y`, or with `return_sum` `(y, h)`, where `h` has the dtype of `residual`.
    The branch, `return_fp32` and parameters for each sample are as in `linear_norm`.
    """
    branch = dropout, branch_scale, branch_norm, branch_norm_weight, branch_norm_bias
    return _norm(
        "layer",
        x,
        weight,
        bias,
        eps,
        residual,
        branch,
        zero_centered=zero_centered,
        return_sum=return_sum,
        return_fp32=return_fp32,
    )
