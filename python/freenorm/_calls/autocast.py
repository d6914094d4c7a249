"""Casts for autocast, from the cache that PyTorch's own operators use."""

import torch
from torch import Tensor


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


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`dtype` is that of the current region, and not that of the tensor."""
    if not _is_cached(tensor):
        return tensor.to(dtype)
    found = _from_cache(tensor)
    node = found.grad_fn
    if found.dtype != dtype or (node is None and torch.is_grad_enabled()):
        return tensor.to(dtype)  # The cache is from an enclosing region, or from `no_grad`.
    version = tensor._version
    if node is None or node.metadata.setdefault("freenorm_version", version) == version:
        return found
    torch.clear_autocast_cache()  # An optimizer has stepped inside the region.
    return cast(tensor, dtype)
