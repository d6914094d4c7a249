"""Boolean masks, and their reduction to the blocks that the kernels read."""

from typing import NamedTuple

import torch
from torch import Tensor

from freenorm._calls.tracing import is_known
from freenorm._ops import library
from freenorm._ops.operator import NativeOperator

_BLOCK = 128


class ReducedMask(NamedTuple):
    """What `reduce_mask` returns. Its fields are private."""

    mask: Tensor  # `[B or 1, H or 1, L or 1, L_k]`. PyTorch's operators read this.
    blocks: Tensor | None  # The kernels read this. It is None if they cannot run.


def mask_blocks(mask: Tensor) -> Tensor:
    """Has the size that src/attention/masks/block_mask.h gives. No CPU reads its values."""
    batch, heads = mask.shape[:2]
    rows, columns = ((size + _BLOCK - 1) // _BLOCK for size in mask.shape[2:])
    bits = 2 * heads * rows * columns * (_BLOCK * _BLOCK // 32)
    lists = 2 * rows * (columns + 1) + 2 * columns * (2 * rows + 1)
    return mask.new_zeros(batch * (bits + lists), dtype=torch.int32)


_OPERATOR = NativeOperator(mask_blocks)


def compact(mask: Tensor) -> Tensor:
    """Gives it four dimensions, and undoes any `expand` of the first three."""
    if not isinstance(mask, Tensor):
        raise TypeError(f"mask is a {type(mask).__name__}; expected a tensor")
    if mask.is_nested or mask.layout is not torch.strided or mask.dtype != torch.bool:
        raise TypeError(f"mask has dtype {mask.dtype}; expected a dense tensor of torch.bool")
    if mask.dim() > 4:
        raise ValueError(f"mask has shape {list(mask.shape)}; expected at most [B, H, L, L_k]")
    mask = mask[(None,) * (4 - mask.dim())]
    for dimension in range(3):
        if is_known(mask.stride(dimension) == 0) and mask.shape[dimension] > 1:
            mask = mask.narrow(dimension, 0, 1)
    return mask


def blocks_of(mask: Tensor) -> Tensor | None:
    return None if library.unsupported_reason(mask, torch.bfloat16) else _OPERATOR(mask)
