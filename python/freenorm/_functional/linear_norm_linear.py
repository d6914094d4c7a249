"""A norm between two linear layers."""

from typing import Any, Literal, overload

from torch import Tensor

from freenorm import _autograd, _plan
from freenorm._calls import checks as _checks
from freenorm._calls.activations import ActivationName
from freenorm._calls.checks import NormKind
from freenorm._calls.sharding import takes_dtensors
from freenorm._calls.stages import LinearNormLinearCall
from freenorm._ops import library as _library
from freenorm._ops import operators as _operators


def _lower(
    x: Tensor,
    weight1: Tensor,
    weight2: Tensor,
    bias1: Tensor | None,
    bias2: Tensor | None,
    norm: str,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    eps: float,
    zero_centered: bool,
    residual: Tensor | None,
    return_sum: bool,
    activation: str | None,
) -> tuple[LinearNormLinearCall, str | None]:
    """Checks a call. Returns it, and why our kernels cannot take it."""
    operands = _checks.Operands(x)
    operands.weight("weight1", weight1, x.shape[-1])
    row = weight1.shape[:1]
    operands.weight("weight2", weight2, row[0], "weight1")
    operands.optional("bias1", bias1, row)
    operands.optional("bias2", bias2, weight2.shape[:1])
    operands.optional("norm_weight", norm_weight, row)
    operands.optional("norm_bias", norm_bias, row)
    operands.optional("residual", residual, x.shape[:-1] + row)
    call = LinearNormLinearCall(
        operands.cast(x),
        operands.cast(weight1),
        operands.cast(weight2),
        bias1,
        bias2,
        norm_weight,
        norm_bias,
        residual,
        _checks.subtracts_mean(norm),
        _checks.eps(eps),
        _checks.flag("zero_centered", zero_centered),
        _checks.flag("return_sum", return_sum),
        _checks.activation(activation),
        _plan.request,
    )
    return call, _library.obstacle(x, operands.result_dtype)


@overload
def linear_norm_linear(
    x: Tensor,
    weight1: Tensor,
    weight2: Tensor,
    bias1: Tensor | None = ...,
    bias2: Tensor | None = ...,
    *,
    norm: NormKind,
    norm_weight: Tensor | None = ...,
    norm_bias: Tensor | None = ...,
    eps: float = ...,
    zero_centered: bool = ...,
    residual: Tensor | None = ...,
    return_sum: Literal[False] = ...,
    activation: ActivationName | None = ...,
) -> Tensor: ...


@overload
def linear_norm_linear(
    x: Tensor,
    weight1: Tensor,
    weight2: Tensor,
    bias1: Tensor | None = ...,
    bias2: Tensor | None = ...,
    *,
    norm: NormKind,
    norm_weight: Tensor | None = ...,
    norm_bias: Tensor | None = ...,
    eps: float = ...,
    zero_centered: bool = ...,
    residual: Tensor | None = ...,
    return_sum: Literal[True],
    activation: ActivationName | None = ...,
) -> tuple[Tensor, Tensor]: ...


@takes_dtensors
def linear_norm_linear(
    x: Tensor,
    weight1: Tensor,
    weight2: Tensor,
    bias1: Tensor | None = None,
    bias2: Tensor | None = None,
    *,
    norm: NormKind,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    eps: float = 1e-5,
    zero_centered: bool = False,
    residual: Tensor | None = None,
    return_sum: bool = False,
    activation: ActivationName | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Computes `z = activation(norm(h) @ weight2.T + bias2)`.

    Here, `h = x @ weight1.T + bias1 + residual`.
    The norm runs inside the first GEMM, and its backward pass inside the second's input gradient.

    Args:
        x: `[..., K]`.
        weight1: `[N, K]`. A transposed view of `[K, N]` storage is read where it lies.
        weight2: `[P, N]`, likewise.
        bias1: `[N]`.
        bias2: `[P]`.
        residual: `[..., N]`.
        return_sum: Also return `h`, in the dtype of `residual` if there is one.

    The norm's arguments and the activation are as in `norm_linear`.

    Returns:
        `z`, or `(z, h)`. `z` has the dtype of `x`, or under autocast that of the region.
    """
    call, obstacle = _lower(
        x,
        weight1,
        weight2,
        bias1,
        bias2,
        norm,
        norm_weight,
        norm_bias,
        eps,
        zero_centered,
        residual,
        return_sum,
        activation,
    )
    reference = _operators.linear_norm_linear.reference
    results = reference(*call) if obstacle else _autograd.linear_norm_linear(call)
    output: Tensor = results[0]
    return (output, results[1]) if return_sum else output


def plan_linear_norm_linear(**arguments: Any) -> _plan.Plan:
    call, obstacle = _lower(**arguments)
    if obstacle:
        return _plan.pytorch_plan(obstacle)
    first = _operators.linear_norm.plan(*call.first_half())
    second = _operators.linear.plan(*call.second_half(_plan.stand_in(call.x, call.weight1)))
    return _plan.of_halves(first, second, norm_half=0)
