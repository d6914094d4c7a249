"""A plain product. PyTorch's own may leave out the last terms: see include/freenorm/product.h."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from freenorm._autograd.node import Gradients, Node, Tensors, differentiable
from freenorm._ops import operators as _operators


class ProductCall(NamedTuple):
    left: Tensor
    right: Tensor
    dtype: torch.dtype


class Product(Node):
    """Only a backward pass of the second order goes through it."""

    operator = _operators.product
    call_type = ProductCall

    @staticmethod
    def keeps(call: ProductCall) -> tuple[Any, ...]:
        return ()

    def save(self, call: ProductCall, results: Tensors) -> Tensors:
        left, right, _ = call
        return left if right.requires_grad else None, right if left.requires_grad else None

    def backward(self, saved: Tensors, grads: Tensors) -> Gradients:
        (left, right), (grad,) = saved, grads
        if grad is None:
            return {}
        return {
            "left": None if right is None else product(grad, right.T),
            "right": None if left is None else product(left.T, grad),
        }


_run = differentiable(Product)


def product(left: Tensor, right: Tensor) -> Tensor:
    """Of two matrices with one dtype, which it has too."""
    result: Tensor = _run(ProductCall(left, right, left.dtype))[0]
    return result
