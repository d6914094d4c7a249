"""A norm's backward pass, inside the input-gradient GEMM of the linear layer that follows it."""

import torch
from torch import Tensor

from freenorm import _plan
from freenorm._calls.checks import NormKind, Operands
from freenorm._calls.operation import Call, operation
from freenorm._calls.stages import Norm
from freenorm._ops import library, operators
from freenorm._reference.backward import NormalizedRows


class _Call(Call[Tensor]):
    def __init__(self, operands: Operands, *arguments: object) -> None:
        self._arguments = arguments
        self._unsupported_reason = library.unsupported_reason(operands.x, operands.dtype)

    def run(self) -> Tensor:
        operator = operators.linear_norm_backward
        run = operator.reference if self._unsupported_reason else operator
        with torch.no_grad():
            result: Tensor = run(*self._arguments)
        return result

    def plan(self) -> _plan.Plan:
        if self._unsupported_reason:
            return _plan.pytorch_plan(self._unsupported_reason)
        return operators.linear_norm_backward.plan(*self._arguments)


@operation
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
) -> Call[Tensor]:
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
    operands = Operands(grad_output, "grad_output")
    operands.matrix("weight", weight, operands.width)
    width = weight.shape[1]
    operands.rows("normalized", normalized, width)
    operands.statistic("rstd", rstd, grad_output.shape[:-1])
    if grad_sum is not None:
        operands.rows("grad_sum", grad_sum, width)
    known_eps = 0.0 if eps is None else eps
    return _Call(
        operands,
        NormalizedRows(normalized, rstd.flatten(), corrects_rounding=eps is not None),
        [operands.cast(grad_output)],
        [operands.cast(weight)],
        Norm.checked(
            operands,
            width,
            norm,
            norm_weight,
            None,
            known_eps,
            zero_centered=zero_centered,
            why_shared="the GEMM takes no gain for each sample",
        ),
        grad_sum,
        operands.dtype if grad_sum is None else grad_sum.dtype,
        _plan.backward_request,
    )
