"""Loads the compiled operators, and says when a call cannot use them."""

from pathlib import Path

import torch
from torch import Tensor

HALF_DTYPES = (torch.bfloat16, torch.float16)


def _load() -> str | None:
    path = Path(__file__).with_name("libfreenorm_torch.so")
    if not path.exists():
        return "freenorm was built without nvcc, so it has no GPU kernels"
    if torch.version.hip:
        return "freenorm's GPU kernels need CUDA, and this PyTorch uses ROCm"
    try:
        torch.ops.load_library(str(path))  # type: ignore[no-untyped-call]
    except OSError as error:
        return f"freenorm's GPU kernels did not load: {error.__cause__ or error}"
    return None


LOAD_FAILURE = _load()


def obstacle(x: Tensor, result_dtype: torch.dtype) -> str | None:
    """Why a call on `x` runs as PyTorch operators, or None if our kernels take it."""
    if not x.is_cuda:
        return "the tensors are not on an NVIDIA GPU"
    if result_dtype not in HALF_DTYPES:
        return "the kernels produce only bf16 and fp16"
    if LOAD_FAILURE:
        return LOAD_FAILURE
    if torch.cuda.get_device_properties(x.device).major < 8:
        return "the kernels need an Ampere GPU or a later one"
    return None


def hopper_sm_count(x: Tensor) -> int | None:
    """That of the GPU that holds `x`, or None if it is of another architecture."""
    properties = torch.cuda.get_device_properties(x.device)
    return properties.multi_processor_count if properties.major == 9 else None
