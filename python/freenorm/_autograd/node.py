"""The one node that a chain adds to autograd's graph."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from freenorm._autograd.link import NO_FLOW, Gradients, Inputs, Links
from freenorm._calls.autocast import without_autocast
from freenorm._calls.links import LinearResults


class Node(torch.autograd.Function):
    """Becomes the history of results that have been computed below autograd.

    `torch.library.register_autograd` would make a node too, but at several times the host's cost.
    """

    @classmethod
    def record(cls, inputs: Inputs, links: Links, results: Sequence[Any]) -> None:
        """`results` are those of the forward links, to which the last backward links belong."""
        # Autograd takes flat tuples. Each layout says where a link's part of them begins, and for
        # `LinearResults` where the outputs are split from the preactivations.
        saved: list[Tensor | None] = []
        outputs: list[Tensor | None] = []
        layouts, index = [], len(results) - len(links)
        for link in links:
            own, start, split = results[index] if index >= 0 else None, len(outputs), 0
            if own is not None:
                link.hold(own)
                if type(own) is LinearResults:
                    split, own = len(own.outputs), own.outputs + own.preactivations
                outputs += own
            layouts.append((link, len(saved), type(own), start, split))
            saved += link.held
            del link.held
            index += 1
        # `Function.apply` would first prepare for `torch.func`, which never gets here.
        apply: Any = super(torch.autograd.Function, cls).apply  # type: ignore[misc]
        apply((layouts, saved, outputs), *inputs.tensors)

    @staticmethod
    def forward(ctx: Any, recording: Any, *inputs: Tensor) -> Any:
        """Autograd sets the history of the outputs in place."""
        ctx.layouts, saved, outputs = recording
        ctx.slots = 1 + len(inputs)
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        saved, found, flow = list(ctx.saved_tensors), Gradients([None] * ctx.slots), NO_FLOW
        ctx.maybe_clear_saved_tensors()  # Unless the graph is retained, the links now own them.
        any_grad = next((grad for grad in grads if grad is not None), None)
        if any_grad is None:
            return tuple(found)
        with without_autocast(any_grad):
            for link, first_saved, record, start, split in reversed(ctx.layouts):
                held, own, grads = saved[first_saved:], grads[start:], grads[:start]
                del saved[first_saved:]
                if split:
                    own = LinearResults(own[:split], own[split:])  # type: ignore[arg-type]
                elif own:
                    own = tuple.__new__(record, own)
                if (flow := link.run(held, own, flow, found)) is NO_FLOW:
                    break
        return tuple(found)
