"""Takes the jagged nested tensors of attention apart, never waiting for the device."""

from typing import Any

import torch
from torch import Tensor

from freenorm._calls.nested import is_nested


def unpack(
    name: str, tensor: Any, offsets_name: str, offsets: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """A nested tensor's rows and offsets. Anything else is returned as it came."""
    if not is_nested(tensor):
        return tensor, offsets
    if tensor.layout != torch.jagged:
        raise TypeError(f"{name} is nested with layout {tensor.layout}; expected torch.jagged")
    if tensor.dim() != 4 or tensor._ragged_idx != 1:
        raise ValueError(f"{name} has shape {list(tensor.shape)}; expected [B, ragged, heads, D]")
    if tensor.lengths() is not None:
        raise ValueError(f"{name} is nested with holes; expected none, as after .contiguous()")
    if offsets is not None:
        raise ValueError(f"{offsets_name} is given; expected None, as {name} is nested")
    return tensor.values(), tensor.offsets()


def unpack_keys(
    k: Any, v: Any, offsets: Tensor | None, max_keys: int | None
) -> tuple[Tensor, Tensor, Tensor | None, int | None]:
    """Unpacks keys and values, which may also know the length of their longest sequence."""
    if not is_nested(k):
        return k, v, offsets, max_keys
    keys, key_offsets = unpack("k", k, "cu_seqlens_k", offsets)
    if not is_nested(v):
        raise TypeError("v is not nested; expected a nested tensor, like k")
    values, _ = unpack("v", v, "cu_seqlens_k", offsets)
    if v.shape[1] != k.shape[1]:
        raise ValueError("v has offsets of its own; expected the same offsets tensor as k's")
    return keys, values, key_offsets, k._maybe_max_seqlen if max_keys is None else max_keys
