"""A model with its inputs, and the way in which it is run."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

BF16 = torch.bfloat16


@dataclass
class Case:
    model: nn.Module
    inputs: dict[str, Any]
    result: Callable[[Any], Tensor] = lambda output: output  # The loss, or else the logits.
    autocast: bool = False
    trains: bool = True
    is_random: bool = False  # It has dropout, so eager mode draws other masks.
    is_captured: bool = False  # It runs in a CUDA graph.

    def __post_init__(self) -> None:
        self.model.train(self.trains)

    def run(self, model: Callable[..., Any]) -> Tensor:
        """The forward pass of `model`, which stands for `self.model`, and any backward pass."""
        device = next(self.model.parameters()).device.type
        with torch.set_grad_enabled(self.trains), torch.autocast(device, BF16, self.autocast):
            result = self.result(model(**self.inputs))
        if self.trains:
            torch.autograd.backward(result)
        return result.detach()


def vocabulary_for(size: int, layers: int, all_layers: int) -> int:
    """It shrinks with the depth, so that the head and the loss keep their share of a step."""
    return round(size * layers / all_layers / 128) * 128
