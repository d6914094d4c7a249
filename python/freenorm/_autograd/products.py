"""Runs the products and the other operators that the backward links share."""

from typing import Any

import torch
from torch import Tensor

from freenorm import _plan
from freenorm._calls.arithmetic import as_rows, wide_dtype
from freenorm._calls.links import NormLinear
from freenorm._calls.stages import Linears
from freenorm._ops import operators
from freenorm._ops.operator import NativeOperator


def run_backward(operator: NativeOperator, *arguments: object) -> Any:
    """Runs a kernel that has no derivative or, under `create_graph`, its reference."""
    return (operator.reference if torch.is_grad_enabled() else operator)(*arguments)


def run_forward(operator: NativeOperator, *arguments: object) -> Any:
    """Runs a forward kernel, which needs its own node only under `create_graph`."""
    if torch.is_grad_enabled():
        return operator(*arguments)
    with torch._C._AutoDispatchBelowAutograd():
        return operator(*arguments)


def column_sums(grad: Tensor) -> Tensor:
    return as_rows(grad).sum(0, dtype=wide_dtype(grad.dtype))


def input_gradient(grad: Tensor, weight: Tensor, onto: Tensor | None = None) -> Tensor:
    """`grad @ weight + onto`, in one GEMM."""
    link = NormLinear(Linears([weight.T], []), [], residual=onto)
    request = _plan.for_other_links(_plan.backward_request)
    found: Tensor = run_forward(operators.norm_linear, grad, link, request, False).outputs[0]
    return found


def is_transposed(weight: Tensor) -> bool:
    row_stride, column_stride = weight.stride()
    return row_stride == 1 and column_stride != 1


def weight_gradient(
    grad: Tensor, x: Tensor, dtype: torch.dtype | None, *, is_transposed: bool
) -> Tensor:
    """The result has the weight's own layout, so that accumulating it needs no copy."""
    left, right = as_rows(x if is_transposed else grad).T, as_rows(grad if is_transposed else x)
    if torch.is_grad_enabled():
        found = input_gradient(left, right)
    else:
        found = operators.product(left, right, dtype)
    return found.T if is_transposed else found


def wide_product(left: Tensor, right: Tensor) -> Tensor:
    """The product of two matrices, not rounded to 16 bits."""
    wide = wide_dtype(left.dtype)
    if left.dtype == wide:
        return left @ right
    found: Tensor = run_backward(operators.product, left, right, wide)
    return found
