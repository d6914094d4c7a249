"""Connects an operator with its backward pass."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import zip_longest
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from freenorm._autograd.checkpointing import Head, Tail, may_be_recomputed, savable
from freenorm._calls.stages import split
from freenorm._ops.operators import Operator
from freenorm._reference.forward import is_forward_mode, without_autocast

Tensors = Sequence[Tensor | None]
# Under checkpointing nothing else holds these, so a backward pass frees one by removing it.
Saved = list[Tensor | None]
Gradients = Mapping[str, Tensor | list[Tensor | None] | None]


def wanted(tensor: Tensor | None) -> torch.dtype | None:
    """The dtype of a tensor's gradient, or None if it gets none."""
    return tensor.dtype if tensor is not None and tensor.requires_grad else None


def any_wanted(*tensors: Tensor | None) -> bool:
    return any(tensor is not None and tensor.requires_grad for tensor in tensors)


class Node(ABC):
    """An operator's arguments are its call's fields, tensors first, and then say what it keeps."""

    operator: Operator
    call_type: ClassVar[type[Any]]

    @staticmethod
    @abstractmethod
    def keeps(call: Any) -> tuple[Any, ...]:
        """Those further arguments, for a call that will be differentiated."""

    @staticmethod
    def head(call: Any, keeps: Sequence[Any]) -> Head | None:
        """Runs all but a last GEMM whose result `save` does not need, if the call has one."""
        return None

    @abstractmethod
    def save(self, call: Any, results: Tensors) -> Tensors:
        """Returns the tensors for `backward`. It may hold on to none itself."""

    @abstractmethod
    def backward(self, saved: Saved, grads: Tensors) -> Gradients:
        """The gradients, by field, with a list for a list. Autograd rounds each to its dtype."""


class _Replay(Node):
    """For a call that kept too little, as one does that was exported without gradients."""

    def __init__(self, node: Node, keeps: tuple[Any, ...]) -> None:
        self.operator = node.operator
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
        results = self.operator(*call, *self._keeps)
        return self._node.backward(list(self._node.save(call, results)), grads)


def _flat(values: Iterable[Any]) -> list[Any]:
    flat: list[Any] = []
    for value in values:
        flat += value if isinstance(value, list) else (value,)
    return flat


class _Function(torch.autograd.Function):
    """`torch.library.register_autograd` makes one like it, but at several times the host's cost."""

    @staticmethod
    def forward(
        ctx: Any, arguments: tuple[Node, Any, Sequence[Any], Head | None], *_: Tensor | None
    ) -> Any:
        """Autograd does not look inside the call, so it is followed by its tensors."""
        node, call, keeps, head = arguments
        if head is None:
            results = savable(node.operator.below_autograd(*call, *keeps))
        else:
            results = (*head.stand_ins, *savable(head.rest))
        ctx.save_for_backward(*node.save(call, results))
        ctx.set_materialize_grads(False)
        ctx.node, ctx.device = node, call[0].device
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        with without_autocast(ctx.device):
            gradients = ctx.node.backward(list(ctx.saved_tensors), grads)
        return None, *_flat(map(gradients.get, ctx.node.operator.tensor_arguments))


def _head(node: Node, call: Any, keeps: Sequence[Any]) -> Head | None:
    with torch.no_grad(), torch._C._AutoDispatchBelowAutograd():
        return node.head(call, keeps)


def is_watched() -> bool:
    """Whether a tracer or a transform has to see the operator before autograd does."""
    return (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def differentiable(node_type: type[Node]) -> Callable[[Any], Any]:
    """Registers the node, and returns the function that runs a call."""
    operator = node_type.operator
    function: Any = type(f"Freenorm{node_type.__name__}", (_Function,), {})
    tail: Any = type(f"Freenorm{node_type.__name__}Tail", (Tail,), {})

    def record(call: Any, keeps: Sequence[Any] | None = None) -> Any:
        """Unless told what the call `keeps`, it keeps what its backward pass needs."""
        # The node has no forward-mode derivative, and `torch.func` cannot see into it.
        if is_forward_mode() or torch._C._are_functorch_transforms_active():
            return operator.reference(*call, *keeps or ())
        tensors = _flat(call[: len(operator.tensor_arguments)]) if torch.is_grad_enabled() else ()
        if not any_wanted(*tensors):
            return savable(operator.below_autograd(*call, *keeps or ()))
        node, needs = node_type(), node_type.keeps(call)
        if keeps is None:
            keeps = needs
        elif any(needed and not kept for needed, kept in zip_longest(needs, keeps)):
            node = _Replay(node, needs)
        head = _head(node, call, keeps) if may_be_recomputed() else None
        results = function.apply((node, call, keeps, head), *tensors)
        if head is None:
            return results
        count = len(head.stand_ins)
        return *tail.apply(head.tail, *results[:count]), *results[count:]

    def kernel(*arguments: Any) -> Any:
        return record(*split(node_type.call_type, arguments))

    torch.library.impl(operator.name, "Autograd", kernel)

    def run(call: Any) -> Any:
        # Only the first tracer of torch.compile can tell forward mode, so it decides here.
        if is_watched() and not is_forward_mode():
            return operator(*call, *(node_type.keeps(call) if torch.is_grad_enabled() else ()))
        return record(call)  # Saves a round trip through the dispatcher.

    return run
