"""Tells which of PyTorch's tracers and transforms are active, and what their symbols stand for."""

from typing import Any

import torch
from torch.autograd import forward_ad


def is_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_transformed() -> bool:
    """Whether forward mode or `torch.func` is active. Neither can use a backward pass of ours."""
    return is_forward_mode() or torch._C._are_functorch_transforms_active()


def is_traced() -> bool:
    """Whether a tracer or a transform has to see a call as an operator, before autograd does."""
    return (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def with_autograd() -> Any:
    """An operator's kernel runs below autograd, which this context turns on again."""
    return torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False)


def is_known(condition: Any) -> bool:
    """Whether a condition on sizes surely holds. It puts no guard on a symbolic size."""
    if not (torch.compiler.is_compiling() or isinstance(condition, torch.SymBool)):
        return bool(condition)
    # This import loads SymPy, which a tracer has done already.
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def traced(number: Any) -> Any:
    """A number's value in the call that is being compiled, or None if it depends on data."""
    return number.node.hint if isinstance(number, (torch.SymInt, torch.SymFloat)) else number
