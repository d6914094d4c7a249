"""The backward links of linear layers that read the chain's input, or an activation."""

from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from freenorm import _plan
from freenorm._autograd import products
from freenorm._autograd.link import NO_FLOW, BackwardLink, Flow, Gradients, Inputs
from freenorm._calls.activations import ACTIVATIONS
from freenorm._calls.arithmetic import Tensors, sum_of, wide_dtype
from freenorm._calls.links import LinearResults, NormLinear
from freenorm._calls.stages import Linears
from freenorm._ops import operators


class ThroughLinears(BackwardLink):
    """Finds the gradients of linear layers' parameters."""

    def __init__(self, inputs: Inputs, linears: Linears, *, needs_input: bool) -> None:
        self.dtype = linears.weights[0].dtype
        self.weights = inputs.add_weights(linears.weights)
        self.slot_dtypes = inputs.dtypes
        self._biases = inputs.add(*linears.biases) if linears.biases else []
        self._are_transposed = list(map(products.is_transposed, linears.weights))
        if needs_input or any(self.weights):
            self.grad_dtype = self.dtype
        if self._biases:
            self.sums_dtype = inputs.dtypes[max(self._biases)]

    def add_biases(self, flow: Flow, found: Gradients) -> list[Tensor | None]:
        """Returns the column sums that are known afterwards."""
        sums = list(flow.sums or [None] * len(flow.grads))
        for index, slot in enumerate(self._biases):
            grad = flow.grads[index]
            if slot and sums[index] is None and grad is not None:
                sums[index] = products.column_sums(grad)
            found.add(slot, sums[index])
        return sums

    def add_weight(self, index: int, grad: Tensor | None, x: Tensor, found: Gradients) -> None:
        if (slot := self.weights[index]) and grad is not None:
            dtype, layout = self.slot_dtypes[slot], self._are_transposed[index]
            found.add(slot, products.weight_gradient(grad, x, dtype, is_transposed=layout))

    def to_input(
        self, x: Tensor, weights: list[Tensor], flow: Flow, found: Gradients, onto: Tensor | None
    ) -> Tensor | None:
        """Finds the parameters' gradients. With `weights`, it adds that of `x` `onto` another."""
        self.add_biases(flow, found)
        for index in reversed(range(len(self.weights) if self.grad_dtype else 0)):
            if (grad := flow.grads[index]) is None:
                continue
            grad = grad if grad.dtype == self.dtype else grad.to(self.dtype)
            self.add_weight(index, grad, x, found)
            if weights:
                onto = products.input_gradient(grad, weights[index], onto)
        return onto


class FirstLinears(ThroughLinears):
    """Linear layers that read the chain's input as it is."""

    def __init__(self, inputs: Inputs, x: Tensor, linears: Linears) -> None:
        super().__init__(inputs, linears, needs_input=bool(inputs.x))
        self._x = inputs.x
        self.held = [x if any(self.weights) else None, *(linears.weights if inputs.x else ())]

    def run(self, held: list[Any], grads: None, flow: Flow, found: Gradients) -> Flow:
        x, *weights = held
        found[self._x] = self.to_input(x, weights, flow, found, found[self._x])
        return NO_FLOW


def needs_preactivations(link: NormLinear) -> bool:
    return link.is_gated or ACTIVATIONS[link.activation].needs_input


def through_activation(
    grad: Tensor | None,
    inputs: list[Tensor],
    activation: int,
    own_grads: Tensors,
    sums_dtype: torch.dtype | None,
) -> Flow:
    """Takes a gradient through an activation or a gate, in a pass of its own.

    With no `inputs` there is neither. `own_grads` are those of the saved `inputs`, which have any
    only at the second order. The sums would lack them, and are then left to the link before.
    """
    flow, has_own = Flow([grad]), any(it is not None for it in own_grads)
    if grad is not None and inputs:
        operator = operators.activation_backward
        arguments = grad, inputs, activation, None if has_own else sums_dtype
        if torch._C._are_functorch_transforms_active():  # `vmap` would loop over the operator.
            flow = Flow(*operator.reference(*arguments))
        else:
            flow = Flow(*products.run_backward(operator, *arguments))
    return Flow([sum_of(*pair) for pair in zip_longest(flow.grads, own_grads)], flow.sums)


class ActivationThenLinear(ThroughLinears):
    """An MLP's activation or gate, whose derivative runs in the down projection's GEMM."""

    def __init__(
        self, inputs: Inputs, before: BackwardLink, first: NormLinear, down: Linears
    ) -> None:
        self._goes_on = before.needs_flow()
        super().__init__(inputs, down, needs_input=self._goes_on)
        self._activation = first.activation
        self._sums_dtype = before.sums_dtype and wide_dtype(self.dtype)
        self.saves = self._goes_on and needs_preactivations(first)
        # Without the preactivations, the sign of the hidden tensor gives the activation's slope.
        self._reads_sign = self._goes_on and first.activation != 0 and not self.saves
        self.held = [down.weights[0] if self._goes_on else None]

    def hold(self, results: LinearResults) -> None:
        is_read = self.weights[0] or self._reads_sign
        self.held += [results.outputs[0] if is_read else None, *results.preactivations]

    def run(self, held: list[Any], grads: LinearResults, flow: Flow, found: Gradients) -> Flow:
        (grad,), (weight, hidden, *inputs) = flow.grads, held
        held.clear()
        self.add_biases(flow, found)
        # This comes first, so that `hidden` can be freed before the next tensor is allocated.
        self.add_weight(0, grad, hidden, found)
        if not self._goes_on:
            return NO_FLOW
        inputs = [hidden] if self._reads_sign else inputs
        del hidden
        grad_hidden, own_grads = grads.outputs[0], grads.preactivations
        is_second_order = grad_hidden is not None or any(it is not None for it in own_grads)
        if grad is None or not inputs or is_second_order:
            if grad is not None:
                grad_hidden = products.input_gradient(grad, weight, grad_hidden)
            return through_activation(
                grad_hidden, inputs, self._activation, own_grads, self._sums_dtype
            )
        request = _plan.for_other_links(_plan.backward_request)
        arguments = grad, weight, inputs, self._activation, request, self._sums_dtype
        return Flow(*products.run_backward(operators.linear_activation_backward, *arguments))
