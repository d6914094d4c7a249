"""Connects an operator with its backward pass."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from freenorm._operators import Operator
from freenorm._reference import without_autocast

Tensors = Sequence[Tensor | None]
Gradients = Mapping[str, Tensor | list[Tensor | None] | None]


def wanted(tensor: Tensor | None) -> torch.dtype | None:
    """The dtype of a tensor's gradient, or None if it gets none."""
    return tensor.dtype if tensor is not None and tensor.requires_grad else None


def any_wanted(*tensors: Tensor | None) -> bool:
    return any(tensor is not None and tensor.requires_grad for tensor in tensors)


class Node(ABC):
    """An operator's arguments are the fields of its call, and then say what it keeps."""

    operator: ClassVar[Operator]
    call_type: ClassVar[type[Any]]

    @staticmethod
    @abstractmethod
    def keeps(call: Any) -> tuple[Any, ...]:
        """Those further arguments, for a call that will be differentiated."""

    @abstractmethod
    def save(self, call: Any, results: Tensors) -> Tensors:
        """Returns the tensors for `backward`. It may hold on to none itself."""

    @abstractmethod
    def backward(self, saved: Tensors, grads: Tensors) -> Gradients:
        """The gradients, by field. Autograd rounds each to its tensor's dtype."""


class _Replay(Node):
    """For a call that kept too little, as one does that was exported without gradients."""

    def __init__(self, node: Node, keeps: tuple[Any, ...]) -> None:
        self._node = node
        self._keeps = keeps

    @staticmethod
    def keeps(call: Any) -> tuple[Any, ...]:
        return ()

    def save(self, call: Any, results: Tensors) -> Tensors:
        leaves, self._structure = tree_flatten(call)
        self._constants = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        return [leaf if isinstance(leaf, Tensor) else None for leaf in leaves]

    def backward(self, saved: Tensors, grads: Tensors) -> Gradients:
        pairs = zip(saved, self._constants, strict=True)
        call = tree_unflatten([other if it is None else it for it, other in pairs], self._structure)
        results = self._node.operator(*call, *self._keeps)
        return self._node.backward(self._node.save(call, results), grads)


def differentiable(node_type: type[Node]) -> Callable[[Any], Any]:
    """Registers the node, and returns the function that runs a call."""
    operator, fields = node_type.operator, node_type.call_type._fields

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor | Tensors) -> None:
        call = node_type.call_type(*inputs[: len(fields)])
        keeps = node_type.keeps(call)
        has_enough = all(
            kept for kept, needed in zip(inputs[len(fields) :], keeps, strict=False) if needed
        )
        ctx.node = node_type() if has_enough else _Replay(node_type(), keeps)
        results = (output,) if isinstance(output, Tensor) else output
        ctx.save_for_backward(*ctx.node.save(call, results))
        ctx.set_materialize_grads(False)
        ctx.device = call[0].device

    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        # An operator that returns a list gets a list of gradients.
        flat = grads[0] if isinstance(grads[0], list | tuple) else grads
        with without_autocast(ctx.device):
            gradients = ctx.node.backward(ctx.saved_tensors, flat)
        extra = len(ctx.needs_input_grad) - len(fields)
        return *(gradients.get(field) for field in fields), *[None] * extra

    torch.library.register_autograd(operator.name, backward, setup_context=setup_context)

    def run(call: Any) -> Any:
        return operator(*call, *(node_type.keeps(call) if torch.is_grad_enabled() else ()))

    return run
