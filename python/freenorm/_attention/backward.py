"""The operator's node in autograd's graph."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from freenorm import _plan
from freenorm._attention import operator, reference
from freenorm._attention.call import DIFFERENTIABLE, AttentionCall, as_bits, split
from freenorm._autograd.node import Gradients, Node, Tensors, any_wanted, differentiable

_TENSOR_COUNT = len(operator.attention.tensor_arguments)


def _wanted(call: AttentionCall) -> list[str]:
    return [name for name in DIFFERENTIABLE if any_wanted(getattr(call, name))]


def _kernel_serves(call: AttentionCall, grad: Tensor) -> bool:
    """It has no derivative, and `is_grads_batched` takes no operator with optional results."""
    return not (
        torch.is_grad_enabled()
        or torch._C._functorch.is_legacy_batchedtensor(grad)
        or (call.request and _plan.PATHS[call.request[0]] == "unfused")
    )


def _through_reference(call: AttentionCall, names: Sequence[str], grad: Tensor) -> Gradients:
    with torch.enable_grad():
        # Aliases, so that a tensor that is both k and v gets each of its two gradients once.
        wanted = {name: getattr(call, name).view_as(getattr(call, name)) for name in names}
        output = reference.attention(call._replace(**wanted))
    found = torch.autograd.grad(
        output, list(wanted.values()), grad, create_graph=torch.is_grad_enabled()
    )
    return dict(zip(names, found, strict=True))


class Attention(Node):
    """Saves its inputs, and whichever fields of `Kept` its norms and its softmax have.

    A backward pass that will be differentiated starts again from the inputs, so what was kept
    never gets a gradient.
    """

    operator = operator.attention
    call_type = AttentionCall

    @staticmethod
    def keeps(call: AttentionCall) -> tuple[Any, ...]:
        has_use = call.has_norm() or call.is_softmax or call.is_wide()
        return (True,) if has_use and _wanted(call) else ()

    def save(self, call: AttentionCall, results: Tensors) -> Tensors:
        self._options = call[_TENSOR_COUNT:]
        self._wanted = _wanted(call)
        inputs: Any = call[:_TENSOR_COUNT]
        return *inputs, *results[1:]

    def backward(self, saved: Tensors, grads: Tensors) -> Gradients:
        grad = grads[0]
        if grad is None:
            return {}
        call, kept = split([*saved[:_TENSOR_COUNT], *self._options, *saved[_TENSOR_COUNT:]])
        call = call._replace(request=_plan.backward_request or call.request)
        if not _kernel_serves(call, grad):
            return _through_reference(call, self._wanted, grad)
        deterministic = torch.are_deterministic_algorithms_enabled()
        found = operator.attention_backward(
            *call, grad, *kept, as_bits(self._wanted), deterministic
        )
        return dict(zip(DIFFERENTIABLE, found, strict=True))


attention = differentiable(Attention)
