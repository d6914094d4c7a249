"""LayerNorm and RMSNorm on their own."""

from typing import Any, Literal, overload

from torch import Tensor

from freenorm import _checks, _library, _operators, _plan, _reference


def _lower(
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    zero_centered: bool,
    residual: Tensor | None,
    return_sum: bool,
    bias: Tensor | None = None,
    subtracts_mean: bool = False,
) -> tuple[tuple[Any, ...], str | None]:
    """Checks a call. Returns the operator's arguments, and why our kernels cannot take them."""
    operands = _checks.Operands(x)
    operands.optional("weight", weight, x.shape[-1:])
    operands.optional("bias", bias, x.shape[-1:])
    operands.optional("residual", residual, x.shape)
    arguments = (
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
    return arguments, _library.obstacle(x, operands.result_dtype)


def _run(
    arguments: tuple[Any, ...], obstacle: str | None, return_sum: bool
) -> Tensor | tuple[Tensor, Tensor]:
    results: tuple[Tensor, Tensor] = (_reference.norm if obstacle else _operators.norm)(*arguments)
    return results if return_sum else results[0]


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
    Returns `y`, or with `return_sum` `(y, h)`, where `h` has the dtype of `residual`.
    """
    return _run(*_lower(x, weight, eps, zero_centered, residual, return_sum), return_sum)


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
    Returns `y`, or with `return_sum` `(y, h)`, where `h` has the dtype of `residual`.
    """
    return _run(
        *_lower(x, weight, eps, zero_centered, residual, return_sum, bias, True), return_sum
    )


def plan_norm(**call: Any) -> _plan.Plan:
    _, obstacle = _lower(**call)
    if obstacle:
        return _plan.pytorch_plan(obstacle)
    return _plan.Plan(False, "the streaming norm", "there is no GEMM to fuse with")
