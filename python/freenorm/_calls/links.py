"""The links of a forward pass. Each is one kernel's worth of stages, around one matrix product.

`AddNorm` is also a link by itself, with no product.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from freenorm._calls import checks
from freenorm._calls.checks import Operands
from freenorm._calls.stages import NO_NORM, AddNorm, Layer, Linears, Norm, PerRow


class LinearNorm(NamedTuple):
    """One linear layer, with the sum and the norm that follow it."""

    linears: Linears
    tail: AddNorm


class NormLinear(NamedTuple):
    """`activation(linear(norm(x))) + residual` for each linear layer."""

    linears: Linears
    terms: list[Tensor]  # Empty, or what `fold` made for each weight, in place of the biases.
    norm: Norm = NO_NORM
    activation: int = 0  # An index into `ACTIVATIONS`.
    is_gated: bool = False  # The one output is the first product times the second's activation.
    residual: PerRow | None = None  # Only for one layer, with no norm and no activation.
    sum_dtype: torch.dtype | None = None  # A residual's sum may be wider than the weight.

    def output_dtype(self) -> torch.dtype:
        return self.sum_dtype or self.linears.weights[0].dtype


class LinearResults(NamedTuple):
    outputs: list[Tensor]
    preactivations: list[Tensor]  # One for each weight if they are saved, or else none.


def checked_mlp(
    operands: Operands,
    up: tuple[Tensor, Tensor | None],
    gate: tuple[Tensor | None, Tensor | None],
    down: tuple[Tensor, Tensor | None],
) -> tuple[Linears, Linears]:
    """From each layer's weight and bias, makes the layers on each side of the activation."""
    layers = [Layer(*up, "up_%s")]
    if gate[0] is not None:
        operands.weight("up_weight", up[0], operands.width)
        operands.factor("gate_weight", gate[0], up[0].shape)
        layers.append(Layer(*gate, "gate_%s"))
    elif gate[1] is not None:
        raise ValueError("gate_bias is given; expected None, as gate_weight is None")
    first = Linears.checked(operands, operands.width, *layers)
    second = Linears.checked(operands, first.width(), Layer(*down, "down_%s"), source="up_weight")
    return first, second


def hidden_link(up: Linears, activation: str | None, norm: Norm = NO_NORM) -> NormLinear:
    """An MLP's first link, in which a second layer is the gate."""
    return NormLinear(up, [], norm, checks.activation(activation), is_gated=len(up.weights) == 2)


def require_input_width(operands: Operands, down: Linears, reason: str) -> None:
    """For an MLP to whose result the input is added."""
    if down.width() != operands.width:
        shape = list(down.weights[0].shape)
        expected = [operands.width, shape[1]]
        raise ValueError(f"down_weight has shape {shape}; expected {expected}, as {reason}")
