"""The arithmetic that the formulas share. They work in fp32 or better, and round only results."""

from collections.abc import Sequence

import torch
from torch import Tensor

Tensors = Sequence[Tensor | None]


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def promoted(dtype: torch.dtype, addend: Tensor | None) -> torch.dtype:
    """The dtype of a sum, as PyTorch would have it."""
    if addend is None or addend.dtype == dtype:
        return dtype
    return torch.promote_types(dtype, addend.dtype)


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(wide_dtype(tensor.dtype))


def as_rows(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, -2) if tensor.dim() > 1 else tensor.unsqueeze(0)


def rounded(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The result is contiguous, and shares memory with no other tensor."""
    return tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)


def rounded_if(tensor: Tensor, dtype: torch.dtype | None) -> Tensor | None:
    """An optional result, which is asked for by giving it a dtype."""
    return None if dtype is None else rounded(tensor, dtype)


def add(total: Tensor, *terms: Tensor | None) -> Tensor:
    for term in terms:
        if term is not None:
            total = total + term.to(total.dtype)
    return total


def sum_of(*terms: Tensor | None) -> Tensor | None:
    present = [term for term in terms if term is not None]
    return add(*present) if present else None
