"""The activations and their derivatives, as PyTorch operators."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

ActivationName = Literal["relu", "relu2", "leaky_relu", "gelu", "gelu_tanh", "silu", "hardswish"]

_aten = torch.ops.aten
_LEAK = 0.01
_LEAST_FLOAT16 = torch.finfo(torch.float16).min


class Activation(NamedTuple):
    name: ActivationName | None
    forward: Callable[[Tensor], Tensor]
    backward: Callable[[Tensor, Any], Tensor]  # From the output's gradient, and what was saved.
    needs_input: bool = True  # If not, the output's sign says enough.

    def saved(self, output: Any, x: Tensor | None) -> Tensor | None:
        if self.name is None:
            return None
        return x if self.needs_input else output <= 0


def without_overflow(x: Tensor) -> Tensor:
    """Rounding to fp16 may have made an input -inf, where a value or slope of 0 would be NaN."""
    return x.clamp(min=_LEAST_FLOAT16) if x.dtype == torch.float16 else x


def _silu_backward(grad: Tensor, x: Tensor) -> Tensor:
    x = without_overflow(x)
    if not torch.is_grad_enabled():
        found: Tensor = _aten.silu_backward(grad, x)  # One kernel, but with no derivative.
        return found
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    sigmoid = x.sigmoid()
    return (grad * sigmoid * (1 + x * (1 - sigmoid))).to(grad.dtype)


# The operators take an index into these. src/torch/stages.h has the same list.
ACTIVATIONS = (
    Activation(None, lambda x: x, lambda grad, _: grad, needs_input=False),
    Activation("relu", F.relu, lambda grad, is_cut: grad.masked_fill(is_cut, 0), needs_input=False),
    Activation("relu2", lambda x: F.relu(x).square(), lambda grad, x: grad * (2 * F.relu(x))),
    Activation(
        "leaky_relu",
        lambda x: F.leaky_relu(x, _LEAK),
        lambda grad, is_cut: torch.where(is_cut, grad * _LEAK, grad),
        needs_input=False,
    ),
    Activation("gelu", F.gelu, lambda grad, x: _aten.gelu_backward(grad, without_overflow(x))),
    Activation(
        "gelu_tanh",
        lambda x: F.gelu(x, approximate="tanh"),
        lambda grad, x: _aten.gelu_backward(grad, without_overflow(x), approximate="tanh"),
    ),
    Activation("silu", F.silu, _silu_backward),
    Activation("hardswish", F.hardswish, _aten.hardswish_backward),
)

NAMES = tuple(activation.name for activation in ACTIVATIONS)
