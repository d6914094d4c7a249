"""The activations and their derivatives, as PyTorch operators."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

ActivationName = Literal["relu", "relu2", "leaky_relu", "gelu", "gelu_tanh", "silu", "hardswish"]

_aten = torch.ops.aten
_LEAK = 0.01


class Activation(NamedTuple):
    name: ActivationName | None
    forward: Callable[[Tensor], Tensor]
    backward: Callable[[Tensor, Tensor], Tensor]  # From the output's gradient and the input.


def _silu_backward(grad: Tensor, x: Tensor) -> Tensor:
    # Unlike aten.silu_backward, this can be differentiated again.
    sigmoid = x.sigmoid()
    return grad * sigmoid * (1 + x * (1 - sigmoid))


# In the order of freenorm::Activation. The operators take an index.
ACTIVATIONS = (
    Activation(None, lambda x: x, lambda grad, x: grad),
    Activation("relu", F.relu, lambda grad, x: _aten.threshold_backward(grad, x, 0)),
    Activation("relu2", lambda x: F.relu(x).square(), lambda grad, x: 2 * grad * F.relu(x)),
    Activation(
        "leaky_relu",
        lambda x: F.leaky_relu(x, _LEAK),
        lambda grad, x: _aten.leaky_relu_backward(grad, x, _LEAK, False),
    ),
    Activation("gelu", F.gelu, _aten.gelu_backward),
    Activation(
        "gelu_tanh",
        lambda x: F.gelu(x, approximate="tanh"),
        lambda grad, x: _aten.gelu_backward(grad, x, approximate="tanh"),
    ),
    Activation("silu", F.silu, _silu_backward),
    Activation("hardswish", F.hardswish, _aten.hardswish_backward),
)

NAMES = tuple(activation.name for activation in ACTIVATIONS)
