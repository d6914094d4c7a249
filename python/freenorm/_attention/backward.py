"""The operator's node in autograd's graph."""

from typing import Any

import torch

from freenorm._attention import operator
from freenorm._attention.call import AttentionCall
from freenorm._autograd.node import Gradients, Node, Tensors, any_wanted, differentiable

_TENSORS = AttentionCall._fields[: AttentionCall._fields.index("activation")]


class Attention(Node):
    """Saves only its inputs, and differentiates the reference on them."""

    operator = operator.attention
    call_type = AttentionCall

    @staticmethod
    def keeps(call: AttentionCall) -> tuple[Any, ...]:
        return ()

    def save(self, call: AttentionCall, results: Tensors) -> Tensors:
        self._options = call[len(_TENSORS) :]
        self._wanted = [name for name in _TENSORS if any_wanted(getattr(call, name))]
        return [getattr(call, name) for name in _TENSORS]

    def backward(self, saved: Tensors, grads: Tensors) -> Gradients:
        (grad,) = grads
        if grad is None:
            return {}
        tensors: dict[str, Any] = dict(zip(_TENSORS, saved, strict=True))
        with torch.enable_grad():
            # Aliases, so that a tensor that is both k and v gets each of its two gradients once.
            wanted = {name: tensors[name].view_as(tensors[name]) for name in self._wanted}
            output = self.operator.reference(*(tensors | wanted).values(), *self._options)
        found = torch.autograd.grad(
            output, list(wanted.values()), grad, create_graph=torch.is_grad_enabled()
        )
        return dict(zip(wanted, found, strict=True))


attention = differentiable(Attention)
