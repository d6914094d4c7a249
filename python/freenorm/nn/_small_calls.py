"""Tells when a norm module should leave a call to PyTorch's own kernel.

The host takes longer over our Python autograd node than over PyTorch's C++ one. In a small eager
call, that outweighs anything that our kernels could save on the GPU.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from freenorm._calls.checks import HALF_DTYPES, MAX_FLOAT32
from freenorm._calls.tracing import is_forward_mode, is_traced

SMALL_ELEMENTS = 1 << 24
_PLAIN_TYPES = (nn.Parameter, Tensor)


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in _PLAIN_TYPES and tensor.layout is torch.strided and not tensor.is_nested


def suits_pytorch(
    x: Tensor, shape: Sequence[int], parameters: Sequence[Tensor | None], eps: float
) -> bool:
    """False for any invalid call, so that our checks raise its error."""
    # This comes first, so that torch.compile puts no guard on the size.
    if is_traced() or is_forward_mode() or not _is_plain(x) or not x.is_cuda:
        return False
    dtype, device = x.dtype, x.device
    for each in parameters:
        if each is not None and not (
            _is_plain(each)
            and each.dtype is dtype
            and each.device == device
            and each.shape == shape
        ):
            return False
    return (
        dtype in HALF_DTYPES
        and 0 < x.numel() < SMALL_ELEMENTS
        and x.shape[-len(shape) :] == shape
        and x.is_contiguous()
        and type(eps) is float
        and 0 <= eps <= MAX_FLOAT32
        and not torch.is_autocast_enabled("cuda")
    )
