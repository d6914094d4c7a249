"""What the links of a backward pass have in common."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from freenorm._calls.arithmetic import Tensors
from freenorm._calls.autocast import NO_CASTS, Casts


class Inputs:
    """Numbers the tensors of a call that get gradients. Every other tensor has the slot 0."""

    def __init__(self, x: Tensor, casts: Casts = NO_CASTS) -> None:
        self._casts = casts
        self.tensors: list[Tensor] = []
        self.dtypes: list[torch.dtype | None] = [None]  # By slot.
        (self.x,) = self.add(x)

    def add(self, *tensors: Tensor | None) -> list[int]:
        slots = []
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                self.tensors.append(tensor)
                self.dtypes.append(tensor.dtype)
                slots.append(len(self.tensors))
            else:
                slots.append(0)
        return slots

    def add_weights(self, weights: Sequence[Tensor]) -> list[int]:
        return self.add(
            *(map(self._casts.original_of, weights) if self._casts.results else weights)
        )

    def add_residual(self, tensor: Tensor | None) -> int:
        """A residual that is `x` shares its slot, so that a GEMM can add up their gradients."""
        if tensor is None:
            return 0
        return self.x if self.x and tensor is self.tensors[0] else self.add(tensor)[0]


class Gradients(list[Tensor | None]):
    """The gradient of each slot of `Inputs`. Autograd rounds each to its input's dtype."""

    def add(self, slot: int, grad: Tensor | None) -> None:
        if slot and grad is not None:
            known = self[slot]
            self[slot] = grad if known is None else known + grad


class Flow(NamedTuple):
    """What a link hands back: the gradients of the products of the linear layers before it."""

    grads: Tensors
    sums: Tensors = ()  # Each gradient's column sums, if the kernel that made it took them.


class BackwardLink:
    """The backward pass of a stage that works on rows, and of the linear layers after it, if any.

    A link is made before the forward pass. It refers to tensors only through `held`, which the
    node takes from it and saves, so that checkpointing and hooks see them all.
    """

    held: list[Any]
    # The `saves` of the forward link that ends in this link's stage.
    saves: Any = None
    # The dtypes in which the link wants the gradients and the sums of a `Flow`, if it needs them.
    grad_dtype: torch.dtype | None = None
    sums_dtype: torch.dtype | None = None

    def needs_flow(self) -> bool:
        return self.grad_dtype is not None or self.sums_dtype is not None

    def hold(self, results: Any) -> None:
        """Adds to `held` what it needs of the results of the forward link."""

    def stand_ins(self, x: Tensor, link: Any) -> Any:
        """Stand-ins for the results of a last forward link, if `hold` needs none of them."""
        return None

    def run(self, held: list[Any], grads: Any, flow: Flow, found: Gradients) -> Flow:
        """`grads` are those of the forward link's results, and `flow` is from the next link.

        As a rule nothing else refers to `held`, so removing a tensor from it frees it.
        """
        raise NotImplementedError


NO_FLOW = Flow(())  # A link returns this if nothing before it gets a gradient.
Links = Sequence[BackwardLink]
