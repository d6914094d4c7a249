"""Lets activation checkpointing save and recompute no more for our operators than for PyTorch's."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.traceback import get_current_meta

from freenorm._ops.when_imported import when_imported

_FUNCTIONALIZATION = torch._C._TorchDispatchModeKey.FUNCTIONAL


class Head(NamedTuple):
    """A call that has run only as far as its backward pass needs.

    A last GEMM whose result the call does not save is left to a second node, the tail, so that a
    recomputation can skip it. Eager checkpointing stops once the last tensor has been saved, which
    an `autograd.Function` does only after it has run. AOTAutograd drops only whole operators.
    """

    stand_ins: Sequence[Tensor]  # For the first results, which are missing.
    rest: Sequence[Tensor | None]  # The other results.
    tail: Callable[[], Sequence[Tensor]]  # Computes the missing results.


def stand_in(x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Has the shape of a linear layer's result, to take its gradient, and next to no memory."""
    return x.new_empty_strided((*x.shape[:-1], weight.shape[0]), [0] * x.dim(), dtype=dtype)


def may_be_recomputed() -> bool:
    """Whether there are hooks on saved tensors, as in eager checkpointing, or AOTAutograd traces.

    Other tracers must see the whole operator, as its parts have no derivatives of their own.
    """
    return (
        torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
        or torch._C._get_dispatch_mode(_FUNCTIONALIZATION) is not None
    )


class Tail(torch.autograd.Function):
    """Hands the gradient of each result to its stand-in, and so to the head's node."""

    @staticmethod
    def forward(ctx: Any, tail: Callable[[], Sequence[Tensor]], *_stand_ins: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        with torch._C._AutoDispatchBelowAutograd():
            return tuple(savable(tail()))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        return None, *grads


def savable(results: Any) -> Any:
    """In a checkpointed region that is being traced, gives each result a graph node of its own.

    AOTAutograd saves a tensor that passes from one region to the next, but not if it is one of an
    operator's several results. It would recompute all the earlier regions instead, and hold their
    activations at once.
    """
    if "ac_graph_id" not in get_current_meta():
        return results
    return type(results)(None if each is None else _savable(each) for each in results)


def _lower_to_nothing(lowering: ModuleType) -> None:
    """Nothing else reads the operand, so Inductor needs no copy."""
    lowering.register_lowering(_savable, type_promotion_kind=None)(lambda tensor: tensor)


# Inductor would remove PyTorch's own `clone` before the graph is partitioned.
_NAME = "freenorm::_savable"
torch.library.define(_NAME, "(Tensor tensor) -> Tensor", tags=[torch.Tag.pt2_compliant_tag])
torch.library.impl(_NAME, "default", torch.clone)
torch.library.register_fake(_NAME, torch.empty_like)
torch.library.register_autograd(_NAME, lambda _, grad: grad)
_savable = torch.ops.freenorm._savable.default
when_imported("torch._inductor.lowering", _lower_to_nothing)
