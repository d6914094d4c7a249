"""Finds nested tensors, and nests the rows of a result like those of an input."""

from typing import Any

import torch
from torch import Tensor


def is_nested(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and tensor.is_nested


def pack_like(x: Any, rows: Tensor) -> Tensor:
    """Sharing the offsets gives the result the ragged size of `x`, so the two can be added."""
    if not x.is_nested:
        return rows
    return torch.nested.nested_tensor_from_jagged(
        rows, x.offsets(), min_seqlen=x._maybe_min_seqlen, max_seqlen=x._maybe_max_seqlen
    )
