"""Lets activation checkpointing save and recompute no more for our operators than for PyTorch's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.traceback import get_current_meta
from torch.utils._pytree import tree_map_only

from freenorm._calls.links import outputs_of
from freenorm._ops import compiler


def stand_in(x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Has the shape of a linear layer's result, and takes next to no memory."""
    return x.new_empty_strided((*x.shape[:-1], weight.shape[0]), [0] * x.dim(), dtype=dtype)


def has_hooks() -> bool:
    """Whether there are hooks on saved tensors, as in eager checkpointing."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


class Tail(torch.autograd.Function):
    """Runs a chain's last GEMM after the chain's node, so that a recomputation can skip it.

    Eager checkpointing stops once the last tensor has been saved. If no result of the last GEMM is
    saved, the chain's node gets stand-ins for those, and this node hands them their gradients.
    """

    @staticmethod
    def forward(ctx: Any, last_link: Callable[[], Any], *_stand_ins: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        with torch._C._AutoDispatchBelowAutograd():
            return tuple(outputs_of(savable(last_link())))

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
    return tree_map_only(Tensor, compiler.identity, results)
