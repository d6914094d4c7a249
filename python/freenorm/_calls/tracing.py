"""Tells which of PyTorch's tracers and transforms are active."""

import torch
from torch.autograd import forward_ad


def is_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_traced() -> bool:
    """Whether a tracer or a transform has to see a call as an operator, before autograd does."""
    return (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )
