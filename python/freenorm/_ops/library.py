"""Says when a call cannot use the compiled operators."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from freenorm._calls.checks import HALF_DTYPES
from freenorm._ops import loading

LOAD_FAILURE = loading.load()
_remembered_properties = cache(torch.cuda.get_device_properties)


def _properties(x: Tensor) -> Any:
    if torch.compiler.is_compiling():  # It warns of a cache, and folds this to a constant.
        return torch.cuda.get_device_properties(x.device)
    return _remembered_properties(x.get_device())


def unsupported_reason(x: Tensor, result_dtype: torch.dtype) -> str | None:
    """Why a call on `x` runs as PyTorch operators, or None if our kernels take it."""
    if not x.is_cuda:
        return "the tensors are not on an NVIDIA GPU"
    if result_dtype not in HALF_DTYPES:
        return "the kernels produce only bf16 and fp16"
    if LOAD_FAILURE:
        return LOAD_FAILURE
    if _properties(x).major < 8:
        return "the kernels need an Ampere GPU or a later one"
    return None


def is_hopper(x: Tensor) -> bool:
    return bool(_properties(x).major == 9)
