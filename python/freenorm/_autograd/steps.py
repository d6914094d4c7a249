"""The steps that the backward passes are made of."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from freenorm import _plan
from freenorm._autograd.product import product
from freenorm._ops import operators as _operators
from freenorm._reference import backward as _reference_backward
from freenorm._reference.forward import add, as_rows, wide_dtype


def run(operator: _operators.Operator, *arguments: object) -> Any:
    """Runs a kernel that has no derivative or, under `create_graph`, its reference."""
    return (operator.reference if torch.is_grad_enabled() else operator)(*arguments)


def total(parts: Sequence[Tensor | None]) -> Tensor | None:
    present = [part for part in parts if part is not None]
    return add(*present) if present else None


def column_sums(grad: Tensor, known: Tensor | None = None) -> Tensor:
    """`known` has them already if the kernel that made `grad` took them."""
    return as_rows(grad).sum(0, dtype=wide_dtype(grad.dtype)) if known is None else known


def wide_product(left: Tensor, right: Tensor) -> Tensor:
    """The product of two matrices, not rounded to 16 bits."""
    wide = wide_dtype(left.dtype)
    if left.dtype == wide:
        return left @ right
    found: Tensor = run(_operators.product, left, right, wide)[0]
    return found


def input_gradient(grad: Tensor, weight: Tensor, onto: Tensor | None = None) -> Tensor:
    """`onto` is a gradient that the input has from elsewhere, which the GEMM adds."""
    if torch.is_grad_enabled():
        return add(product(as_rows(grad), weight).view(*grad.shape[:-1], weight.shape[1]), onto)
    request = _plan.without_norm(_plan.backward_request)
    found: Tensor = _operators.linear(grad, weight.T, None, 0, request, False, onto)[0]
    return found


def is_transposed(weight: Tensor) -> bool:
    return weight.stride(0) == 1 and weight.stride(1) != 1


def weight_gradient(grad: Tensor, x: Tensor, transposed: bool) -> Tensor:
    """In the weight's own layout, so that accumulating it needs no copy."""
    grad, x = as_rows(grad), as_rows(x)
    return product(x.T, grad).T if transposed else product(grad.T, x)


class Rows(NamedTuple):
    """What a norm's backward pass needs: its input or the normalized rows, and their statistics."""

    values: Tensor
    mean: Tensor | None
    rstd: Tensor
    is_normalized: bool

    @staticmethod
    def of(
        values: Tensor | None, mean: Tensor | None, rstd: Tensor | None, is_normalized: bool
    ) -> "Rows | None":
        """None where nothing was saved."""
        return None if values is None or rstd is None else Rows(values, mean, rstd, is_normalized)


class NormGradients(NamedTuple):
    """Each is None unless it was given a dtype."""

    input: Tensor | None
    input_copy: Tensor | None
    norm_weight: Tensor | None
    norm_bias: Tensor | None
    bias: Tensor | None  # Of a bias before the norm.


class NormStep(NamedTuple):
    subtracts_mean: bool
    eps: float
    zero_centered: bool

    def gradients(
        self,
        grad: Tensor,
        rows: Rows,
        norm_weight: Tensor | None,
        grad_sum: Tensor | None,
        dtypes: Sequence[torch.dtype | None],
    ) -> NormGradients:
        """`dtypes` has one entry for each of the results."""
        return NormGradients(
            *run(_operators.norm_backward, grad, *rows, norm_weight, grad_sum, *self, *dtypes)
        )

    def normalize(self, x: Any, dtype: torch.dtype, *affine: Tensor | None) -> tuple[Tensor, Rows]:
        """Runs the norm again, for a node that saved only its input."""
        output, _, _, mean, rstd = _operators.norm(x, *affine, None, *self, False, dtype, True)
        return output, Rows(x, mean, rstd, is_normalized=False)

    def with_kept(
        self, grad_sum: Tensor | None, rows: Rows, *kept_grads: Tensor | None
    ) -> Tensor | None:
        """Adds what reaches the norm's input through the kept rows, the mean and the rstd.

        Those have gradients only in a backward pass of the second order.
        """
        if all(grad is None for grad in kept_grads):
            return grad_sum
        return add(
            _reference_backward.through_kept(*rows, self.subtracts_mean, *kept_grads), grad_sum
        )


class FirstLinear:
    """A linear layer before a norm."""

    def __init__(self, x: Tensor, weight: Tensor) -> None:
        self.grad_dtype = x.dtype if x.requires_grad or weight.requires_grad else None
        self._transposed = is_transposed(weight)

    @staticmethod
    def saved(x: Tensor, weight: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """Each is needed only for the other's gradient."""
        return x if weight.requires_grad else None, weight if x.requires_grad else None

    def gradients(
        self, grad: Tensor | None, x: Tensor | None, weight: Tensor | None
    ) -> tuple[Tensor | None, Tensor | None]:
        if grad is None or self.grad_dtype is None:
            return None, None
        grad = grad.to(self.grad_dtype)
        return (
            None if weight is None else input_gradient(grad, weight),
            None if x is None else weight_gradient(grad, x, self._transposed),
        )
