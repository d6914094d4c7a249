"""A linear layer with the norm that follows it."""

from typing import Any, Literal, overload

from torch import Tensor

from freenorm import _autograd, _plan
from freenorm._calls import checks as _checks
from freenorm._calls.checks import NormKind
from freenorm._calls.sharding import takes_dtensors
from freenorm._calls.stages import LinearNormCall
from freenorm._ops import library as _library
from freenorm._ops import operators as _operators
from freenorm._reference import forward as _reference


def _lower(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    norm: str,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    eps: float,
    zero_centered: bool,
    residual: Tensor | None,
    return_sum: bool,
    post_residual: Tensor | None,
) -> tuple[LinearNormCall, str | None]:
    """Checks a call. Returns it, and why our kernels cannot take it."""
    operands = _checks.Operands(x)
    operands.weight("weight", weight, x.shape[-1])
    row = weight.shape[:1]
    operands.optional("bias", bias, row)
    operands.optional("norm_weight", norm_weight, row)
    operands.optional("norm_bias", norm_bias, row)
    operands.optional("residual", residual, x.shape[:-1] + row)
    operands.optional("post_residual", post_residual, x.shape[:-1] + row)
    call = LinearNormCall(
        operands.cast(x),
        operands.cast(weight),
        bias,
        norm_weight,
        norm_bias,
        residual,
        post_residual,
        _checks.subtracts_mean(norm),
        _checks.eps(eps),
        _checks.flag("zero_centered", zero_centered),
        _checks.flag("return_sum", return_sum),
        operands.sum_dtype(post_residual),
        _plan.request,
    )
    return call, _library.obstacle(x, operands.result_dtype)


@overload
def linear_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = ...,
    *,
    norm: NormKind,
    norm_weight: Tensor | None = ...,
    norm_bias: Tensor | None = ...,
    eps: float = ...,
    zero_centered: bool = ...,
    residual: Tensor | None = ...,
    return_sum: Literal[False] = ...,
    post_residual: Tensor | None = ...,
) -> Tensor: ...


@overload
def linear_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = ...,
    *,
    norm: NormKind,
    norm_weight: Tensor | None = ...,
    norm_bias: Tensor | None = ...,
    eps: float = ...,
    zero_centered: bool = ...,
    residual: Tensor | None = ...,
    return_sum: Literal[True],
    post_residual: Tensor | None = ...,
) -> tuple[Tensor, Tensor]: ...


@takes_dtensors
def linear_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    norm: NormKind,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    eps: float = 1e-5,
    zero_centered: bool = False,
    residual: Tensor | None = None,
    return_sum: bool = False,
    post_residual: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Computes `h = x @ weight.T + bias + residual` and `y = norm(h) + post_residual`.

    Args:
        x: `[..., K]`.
        weight: `[N, K]`. A transposed view of `[K, N]` storage is read where it lies.
        bias: `[N]`.
        norm: `"rms"` or `"layer"`, over the last dimension.
        norm_weight: `[N]`, the norm's gain.
        norm_bias: `[N]`, added after the gain.
        eps: Added to the variance, or to the mean square.
        zero_centered: The gain is `1 + norm_weight`, added in fp32.
        residual: `[..., N]`.
        return_sum: Also return `h`, in the dtype of `residual` if there is one.
        post_residual: `[..., N]`.

    Returns:
        `y`, or `(y, h)`. `y` has the dtype of `x`. Under autocast it has that of the region,
        promoted with that of `post_residual`, so an fp32 residual stream stays in fp32.
    """
    call, obstacle = _lower(
        x,
        weight,
        bias,
        norm,
        norm_weight,
        norm_bias,
        eps,
        zero_centered,
        residual,
        return_sum,
        post_residual,
    )
    results: Any = _reference.linear_norm(*call) if obstacle else _autograd.linear_norm(call)
    output: Tensor = results[0]
    return (output, results[1]) if return_sum else output


def plan_linear_norm(**call: Any) -> _plan.Plan:
    arguments, obstacle = _lower(**call)
    if obstacle:
        return _plan.pytorch_plan(obstacle)
    return _plan.Plan(*_operators.linear_norm.plan(*arguments))
