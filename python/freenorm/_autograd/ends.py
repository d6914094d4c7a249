"""The backward links of a chain's bare input, and of the end of its last `NormLinear`."""

from itertools import zip_longest
from typing import Any

from torch import Tensor

from freenorm._autograd.checkpointing import stand_in
from freenorm._autograd.linears import needs_preactivations, through_activation
from freenorm._autograd.link import NO_FLOW, BackwardLink, Flow, Gradients, Inputs
from freenorm._calls.activations import ACTIVATIONS
from freenorm._calls.arithmetic import rounded, wide_dtype
from freenorm._calls.links import LinearResults, NormLinear


class BareInput(BackwardLink):
    """The input of a chain that begins with a norm by itself."""

    def __init__(self, inputs: Inputs) -> None:
        self._x, self.grad_dtype, self.held = inputs.x, inputs.dtypes[inputs.x], []

    def run(self, held: list[Any], grads: None, flow: Flow, found: Gradients) -> Flow:
        found.add(self._x, flow.grads[0])
        return NO_FLOW


class LastActivation(BackwardLink):
    """The activation, the gate or the residual with which a chain's last `NormLinear` ends."""

    def __init__(self, inputs: Inputs, before: BackwardLink, link: NormLinear) -> None:
        self._activation, self._is_gated = link.activation, link.is_gated
        self._residual, self._dtype = inputs.add_residual(link.residual), before.grad_dtype
        self._sums_dtype = before.sums_dtype and wide_dtype(link.output_dtype())
        self.saves, self.held = needs_preactivations(link), []

    def stand_ins(self, x: Tensor, link: NormLinear) -> LinearResults | None:
        if self._activation or self._is_gated:
            return None
        dtype = link.output_dtype()
        return LinearResults([stand_in(x, weight, dtype) for weight in link.linears.weights], [])

    def hold(self, results: LinearResults) -> None:
        if self.saves:
            self.held += results.preactivations
        else:
            self.held += [ACTIVATIONS[self._activation].saved(it, None) for it in results.outputs]

    def run(self, held: list[Any], grads: LinearResults, flow: Flow, found: Gradients) -> Flow:
        activation, sums_dtype = self._activation, self._sums_dtype
        if self._is_gated:
            grad = grads.outputs[0]
            return through_activation(grad, held, activation, grads.preactivations, sums_dtype)
        results: list[Tensor | None] = []
        sums: list[Tensor | None] = []
        for grad, saved, own in zip_longest(grads.outputs, held, grads.preactivations):
            if grad is not None:
                found.add(self._residual, grad)
                # An fp32 stream's gradient is rounded once for the GEMMs.
                if self._dtype is not None and grad.dtype != self._dtype:
                    grad = rounded(grad, self._dtype)
            layer = through_activation(
                grad, [saved] if activation else [], activation, [own], sums_dtype
            )
            results += layer.grads
            sums += layer.sums or [None]
        return Flow(results, sums)
