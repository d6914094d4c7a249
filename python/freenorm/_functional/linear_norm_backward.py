"""A norm's backward pass, inside the input-gradient GEMM of the linear layer that follows it."""

from typing import Any

import torch
from torch import Tensor

from freenorm import _plan
from freenorm._calls import checks as _checks
from freenorm._calls.checks import NormKind
from freenorm._ops import library as _library
from freenorm._ops import operators as _operators


def _lower(
    grad_output: Tensor,
    weight: Tensor,
    normalized: Tensor,
    rstd: Tensor,
    norm: str,
    norm_weight: Tensor | None,
    grad_sum: Tensor | None,
    zero_centered: bool,
    eps: float | None,
) -> tuple[tuple[Any, ...], str | None]:
    """Checks a call. Returns the operator's arguments, and why our kernels cannot take them."""
    operands = _checks.Operands(grad_output, "grad_output")
    operands.matrix("weight", weight, grad_output.shape[-1])
    rows, row = grad_output.shape[:-1], weight.shape[1:]
    operands.required("normalized", normalized, rows + row)
    operands.statistic("rstd", rstd, rows)
    operands.optional("norm_weight", norm_weight, row)
    operands.optional("grad_sum", grad_sum, rows + row)
    arguments = (
        [operands.cast(grad_output)],
        [operands.cast(weight)],
        normalized,
        rstd.flatten(),
        norm_weight,
        grad_sum,
        _checks.subtracts_mean(norm),
        _checks.flag("zero_centered", zero_centered),
        operands.result_dtype if grad_sum is None else grad_sum.dtype,
        _plan.backward_request,
        None if eps is None else _checks.eps(eps),
    )
    return arguments, _library.obstacle(grad_output, operands.result_dtype)


def linear_norm_backward(
    grad_output: Tensor,
    weight: Tensor,
    normalized: Tensor,
    rstd: Tensor,
    *,
    norm: NormKind,
    norm_weight: Tensor | None = None,
    grad_sum: Tensor | None = None,
    zero_centered: bool = False,
    eps: float | None = None,
) -> Tensor:
    """For `z = (normalized * norm_weight) @ weight.T`, the gradient of the norm's input.

    A building block for hand-written backward passes. The result does not require a gradient.

    Args:
        grad_output: `[..., K]`, the gradient of `z`.
        weight: `[K, N]`, as the linear layer has it. It is read where it lies.
        normalized: `[..., N]`, the norm's output before its gain and its bias.
        rstd: `[...]` in fp32: what the norm scaled each row by. May also be `[..., 1]`, or flat.
        norm: `"rms"` or `"layer"`.
        norm_weight: `[N]`, the norm's gain.
        grad_sum: `[..., N]`, added to the result: the residual stream's gradient.
        zero_centered: The gain is `1 + norm_weight`, added in fp32.
        eps: The norm's. With it, the result is corrected for the rounding of `normalized`.

    Returns:
        `[..., N]`, in the dtype of `grad_sum` if there is one. Otherwise it has that of
        `grad_output`, or under autocast that of the region.
    """
    operator = _operators.linear_norm_backward
    with torch.no_grad():
        arguments, obstacle = _lower(
            grad_output, weight, normalized, rstd, norm, norm_weight, grad_sum, zero_centered, eps
        )
        result: Tensor = operator.reference(*arguments) if obstacle else operator(*arguments)
    return result


def plan_linear_norm_backward(**call: Any) -> _plan.Plan:
    arguments, obstacle = _lower(**call)
    if obstacle:
        return _plan.pytorch_plan(obstacle)
    return _plan.Plan(*_operators.linear_norm_backward.plan(*arguments))
