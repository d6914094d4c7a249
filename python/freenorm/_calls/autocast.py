"""Tells whether autocast is on, and casts through the cache that PyTorch's own operators use."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.amp.autocast_mode import is_autocast_available


class Casts(NamedTuple):
    """The weights that a call has cast. Their gradients go straight to the originals, unrounded."""

    results: list[Tensor]
    originals: list[Tensor]

    def original_of(self, weight: Tensor) -> Tensor:
        for index, result in enumerate(self.results):
            if result is weight:
                return self.originals[index]
        return weight


NO_CASTS = Casts([], [])


def enabled_for(tensor: Tensor) -> str | None:
    """The type of the tensor's device, if autocast is on there."""
    if tensor.is_cuda:  # Asking for a device's type, and passing it, are slow.
        return "cuda" if torch.is_autocast_enabled() else None
    kind = tensor.device.type
    is_available = kind == "cpu" or is_autocast_available(kind)
    return kind if is_available and torch.is_autocast_enabled(kind) else None


def without_autocast(tensor: Tensor) -> AbstractContextManager[object]:
    kind = enabled_for(tensor)
    return nullcontext() if kind is None else torch.autocast(kind, enabled=False)


def _is_cached(tensor: Tensor) -> bool:
    """PyTorch caches the casts of fp32 leaves that get gradients, until the region ends."""
    return (
        not torch.compiler.is_compiling()
        and tensor.requires_grad
        and tensor.is_leaf
        and tensor.is_cuda
        and tensor.dtype == torch.float32
        and not tensor.is_inference()
        and not torch._C._are_functorch_transforms_active()
    )


def _from_cache(tensor: Tensor) -> Tensor:
    """The cache has no interface, but this einsum goes through it and then only makes a view."""
    with torch.enable_grad():  # Or a later call in the region would get no gradient.
        view = torch.einsum("...", tensor)
    return view if view._base is None else view._base


def cast(tensor: Tensor, dtype: torch.dtype) -> tuple[Tensor, bool]:
    """Also tells whether an earlier call of ours, with gradients on, got the same result.

    `dtype` is that of the current region, and not that of the tensor.
    """
    if not _is_cached(tensor):
        return tensor.to(dtype), False
    found = _from_cache(tensor)
    node = found.grad_fn
    if found.dtype != dtype or (node is None and torch.is_grad_enabled()):
        return tensor.to(dtype), False  # The cache is from an enclosing region, or from `no_grad`.
    version = tensor._version
    metadata: Any = {} if node is None else node.metadata
    is_reused = metadata.get("freenorm_is_trained", False)
    metadata["freenorm_is_trained"] = is_reused or torch.is_grad_enabled()
    if metadata.setdefault("freenorm_version", version) == version:
        return found, is_reused
    torch.clear_autocast_cache()  # An optimizer has stepped inside the region.
    return cast(tensor, dtype)
