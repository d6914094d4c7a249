"""LayerNorm and RMSNorm on their own."""

from typing import Any, Literal, overload

import torch
from torch import Tensor

from freenorm import _autograd, _plan
from freenorm._calls import checks as _checks
from freenorm._calls import nested as _nested
from freenorm._calls.sharding import takes_dtensors
from freenorm._calls.stages import NormCall
from freenorm._ops import library as _library
from freenorm._reference import forward as _reference


def _lower(
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    zero_centered: bool,
    residual: Tensor | None,
    return_sum: bool,
    bias: Tensor | None = None,
    subtracts_mean: bool = False,
) -> tuple[NormCall, str | None]:
    """Checks a call. Returns it, and why our kernels cannot take it."""
    x, residual = _nested.unpack_rows(x, residual)
    operands = _checks.Operands(x)
    operands.optional("weight", weight, x.shape[-1:])
    operands.optional("bias", bias, x.shape[-1:])
    operands.optional("residual", residual, x.shape)
    call = NormCall(
        x,
        weight,
        bias,
        residual,
        subtracts_mean,
        _checks.eps(eps),
        _checks.flag("zero_centered", zero_centered),
        _checks.flag("return_sum", return_sum),
        operands.result_dtype,
    )
    return call, _library.obstacle(x, operands.result_dtype)


def _run(x: Tensor, call: NormCall, obstacle: str | None) -> Tensor | tuple[Tensor, Tensor]:
    # torch.jit.trace cannot record an operator with optional results.
    is_pytorchs = obstacle or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    results: Any = _reference.norm(*call) if is_pytorchs else _autograd.norm(call)
    output = _nested.pack_like(x, results[0])
    return (output, _nested.pack_like(x, results[1])) if call.return_sum else output


@overload
def rms_norm(
    x: Tensor,
    weight: Tensor | None = ...,
    *,
    eps: float = ...,
    zero_centered: bool = ...,
    residual: Tensor | None = ...,
    return_sum: Literal[False] = ...,
) -> Tensor: ...


@overload
def rms_norm(
    x: Tensor,
    weight: Tensor | None = ...,
    *,
    eps: float = ...,
    zero_centered: bool = ...,
    residual: Tensor | None = ...,
    return_sum: Literal[True],
) -> tuple[Tensor, Tensor]: ...


@takes_dtensors
def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    *,
    eps: float = 1e-5,
    zero_centered: bool = False,
    residual: Tensor | None = None,
    return_sum: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Computes `h = x + residual` and `y = h / sqrt(mean(h^2) + eps) * weight`.

    The mean is over the last dimension. With `zero_centered`, the gain is `1 + weight`.
    `x` may be a nested tensor, and then `residual` and the results are nested like it.
    Returns `y`, or with `return_sum` `(y, h)`, where `h` has the dtype of `residual`.
    """
    return _run(x, *_lower(x, weight, eps, zero_centered, residual, return_sum))


@overload
def layer_norm(
    x: Tensor,
    weight: Tensor | None = ...,
    bias: Tensor | None = ...,
    *,
    eps: float = ...,
    zero_centered: bool = ...,
    residual: Tensor | None = ...,
    return_sum: Literal[False] = ...,
) -> Tensor: ...


@overload
def layer_norm(
    x: Tensor,
    weight: Tensor | None = ...,
    bias: Tensor | None = ...,
    *,
    eps: float = ...,
    zero_centered: bool = ...,
    residual: Tensor | None = ...,
    return_sum: Literal[True],
) -> tuple[Tensor, Tensor]: ...


@takes_dtensors
def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    zero_centered: bool = False,
    residual: Tensor | None = None,
    return_sum: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Computes `h = x + residual` and `y = (h - mean(h)) / sqrt(var(h) + eps) * weight + bias`.

    The statistics are over the last dimension. With `zero_centered`, the gain is `1 + weight`.
    `x` may be a nested tensor, and then `residual` and the results are nested like it.
    Returns `y`, or with `return_sum` `(y, h)`, where `h` has the dtype of `residual`.
    """
    return _run(x, *_lower(x, weight, eps, zero_centered, residual, return_sum, bias, True))


def plan_norm(**call: Any) -> _plan.Plan:
    _, obstacle = _lower(**call)
    if obstacle:
        return _plan.pytorch_plan(obstacle)
    return _plan.Plan(False, "the streaming norm", "there is no GEMM to fuse with")
