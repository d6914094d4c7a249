"""The nodes of an MLP, with a norm before it or after it."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from freenorm import _plan
from freenorm._autograd import steps
from freenorm._autograd.checkpointing import Head, stand_in
from freenorm._autograd.node import Gradients, Node, Saved, Tensors, any_wanted, wanted
from freenorm._autograd.post_norm import LastNorm, sum_dtype
from freenorm._autograd.regrouping import NormThenLinears
from freenorm._calls.activations import ACTIVATIONS
from freenorm._calls.stages import MLPNormCall, NormMLPCall
from freenorm._ops import operators as _operators
from freenorm._reference import backward as _reference_backward
from freenorm._reference.forward import rounded
from freenorm._reference.mlp import norm_mlp_head, norm_mlp_tail

Call = NormMLPCall | MLPNormCall


def _reaches_hidden(call: Call) -> bool:
    """Whether anything on which the hidden tensor depends gets a gradient."""
    return any_wanted(call.x, call.up_weight, call.gate_weight, call.up_bias, call.gate_bias) or (
        isinstance(call, NormMLPCall) and any_wanted(call.norm_weight, call.norm_bias)
    )


def _keeps_preactivations(call: Call) -> bool:
    has_use = call.gate_weight is not None or ACTIVATIONS[call.activation].needs_input
    return has_use and _reaches_hidden(call)


def _projections(call: Call) -> tuple[list[Tensor], list[Tensor | None]]:
    """The weights and the biases of the up projection, and of the gate if there is one."""
    if call.gate_weight is None:
        return [call.up_weight], [call.up_bias]
    return [call.up_weight, call.gate_weight], [call.up_bias, call.gate_bias]


def _by_field(weights: Tensors, biases: Tensors) -> dict[str, Tensor | None]:
    fields = ("up_weight", "up_bias", "gate_weight", "gate_bias")
    values = [each for pair in zip(weights, biases, strict=True) for each in pair]
    return dict(zip(fields, values, strict=False))


class _Found(NamedTuple):
    down_weight: Tensor | None
    # Each has an entry for the up projection, and one for the gate if there is one.
    preactivations: Tensors
    sums: Tensors  # Of those gradients' columns. None where the GEMM did not take them.


class _ActivationThenDown:
    """The part of an MLP from its preactivations to the product with the down weight."""

    def __init__(self, call: Call) -> None:
        self._activation = call.activation
        self._count = 1 if call.gate_weight is None else 2
        self._needs_down = call.down_weight.requires_grad
        self._transposed = steps.is_transposed(call.down_weight)
        self._goes_on = _reaches_hidden(call)
        self._has_preactivations = _keeps_preactivations(call)
        # Without them, the sign of the hidden tensor gives the activation's slope.
        self._reads_sign = self._goes_on and call.activation != 0 and not self._has_preactivations
        self.needs_grad = self._goes_on or self._needs_down

    def saved(self, call: Call, inner: Tensors) -> Tensors:
        """Four tensors, from the results of the operator `hidden`."""
        hidden, up, gate = (*inner, None, None)[:3]
        return (
            call.down_weight if self._goes_on else None,
            hidden if self._needs_down or self._reads_sign else None,
            *((up, gate) if self._has_preactivations else (None, None)),
        )

    def gradients(
        self, grad: Tensor | None, saved: Any, inner_grads: Tensors, needs_sums: bool
    ) -> _Found:
        """Removes its four tensors from the front of `saved`.

        `inner_grads` are of the results of `hidden`, which have any only at the second order.
        """
        weight, hidden, up, gate = saved[:4]
        del saved[:4]
        count, absent = self._count, [None] * self._count
        # This comes first, so that `hidden` can be freed before the next is allocated.
        grad_down = None
        if grad is not None and self._needs_down:
            grad_down = steps.weight_gradient(grad, hidden, self._transposed)
        if not self._goes_on:
            return _Found(grad_down, absent, absent)
        up = hidden if self._reads_sign else up
        del hidden
        if grad is None or up is None or any(each is not None for each in inner_grads):
            return _Found(grad_down, self._in_steps(grad, weight, up, gate, inner_grads), absent)
        request = _plan.without_norm(_plan.backward_request)
        operator = _operators.linear_activation_backward
        found = steps.run(operator, grad, weight, up, gate, self._activation, needs_sums, request)
        return _Found(grad_down, found[:count], found[2 : 2 + count])

    def _in_steps(
        self,
        grad: Tensor | None,
        weight: Tensor,
        up: Tensor | None,
        gate: Tensor | None,
        inner_grads: Tensors,
    ) -> Tensors:
        """With no activation and no gate, or with gradients that join on the way."""
        grad_hidden, *kept_grads = (*inner_grads, None, None)[:3]
        if grad is not None:
            grad_hidden = steps.input_gradient(grad, weight, grad_hidden)
        grads: Tensors = (grad_hidden, None)
        if grad_hidden is not None and up is not None:
            grads = _reference_backward.through_hidden(grad_hidden, up, gate, self._activation)
        totals = [steps.total(pair) for pair in zip(grads, kept_grads, strict=True)]
        return [None if each is None else each.to(weight.dtype) for each in totals[: self._count]]


class NormMLP(Node):
    """Saves its input, which it normalizes again, the hidden tensor and the preactivations."""

    operator = _operators.norm_mlp
    call_type = NormMLPCall

    @staticmethod
    def keeps(call: NormMLPCall) -> tuple[Any, ...]:
        return (_keeps_preactivations(call),)

    @staticmethod
    def head(call: NormMLPCall, keeps: Sequence[Any]) -> Head:
        inner = norm_mlp_head(_operators.hidden, call, keeps)
        dtype = call.down_weight.dtype
        if call.add_input:
            dtype = torch.promote_types(dtype, call.x.dtype)
        output = stand_in(call.x, call.down_weight, dtype)
        return Head([output], inner, lambda: [norm_mlp_tail(_operators.linear, call, inner[0])])

    def save(self, call: NormMLPCall, results: Tensors) -> Tensors:
        weights, biases = _projections(call)
        self._dtype, self._x_dtype = call.up_weight.dtype, wanted(call.x)
        self._passes_on = call.add_input and call.x.requires_grad
        self._needs_down_bias = any_wanted(call.down_bias)
        self._first = NormThenLinears(call, weights, biases, call.x.requires_grad)
        self._second = _ActivationThenDown(call)
        return (
            *self._second.saved(call, results[1:]),
            call.x if self._first.needs_rows else None,
            call.norm_weight,
            call.norm_bias,
            *[weight if self._first.needs_weights else None for weight in weights],
        )

    def backward(self, saved: Saved, grads: Tensors) -> Gradients:
        x, norm_weight, norm_bias, *weights = saved[4:]
        grad = narrow = grads[0]
        # An fp32 stream's gradient is rounded once for the GEMMs, and reaches x as it is.
        if grad is not None and grad.dtype != self._dtype and self._second.needs_grad:
            narrow = rounded(grad, self._dtype)
        inner = self._second.gradients(narrow, saved, grads[1:], self._first.needs_sums)
        found = self._first.gradients(
            inner.preactivations,
            weights,
            (norm_weight, norm_bias),
            partial(self._first.step.normalize, x, self._dtype),
            self._x_dtype,
            # The fused kernel adds a gradient only of its result's dtype.
            grad.to(self._x_dtype) if grad is not None and self._passes_on else None,
            inner.sums,
        )
        summed = narrow if self._needs_down_bias else None
        return _by_field(found.weights, found.biases) | {
            "x": found.input,
            "down_weight": inner.down_weight,
            "down_bias": None if summed is None else steps.column_sums(summed),
            "norm_weight": found.norm_weight,
            "norm_bias": found.norm_bias,
        }


class MLPNorm(Node):
    """Saves its input, the hidden tensor, the preactivations, and rows as `LinearNorm` does."""

    operator = _operators.mlp_norm
    call_type = MLPNormCall

    @staticmethod
    def keeps(call: MLPNormCall) -> tuple[Any, ...]:
        rest = (call.down_weight, call.down_bias, call.norm_weight, call.residual)
        if not _reaches_hidden(call) and not any_wanted(*rest):
            return ()
        return _keeps_preactivations(call), True, sum_dtype(call.x, call.residual)

    def save(self, call: MLPNormCall, results: Tensors) -> Tensors:
        weights, biases = _projections(call)
        self._needs_weight = [weight.requires_grad for weight in weights]
        self._needs_bias = [any_wanted(bias) for bias in biases]
        self._transposed = [steps.is_transposed(weight) for weight in weights]
        self._adds_input = call.residual is call.x
        self._second = _ActivationThenDown(call)
        term_dtype = call.x.dtype if self._second.needs_grad else None
        self._norm = LastNorm.after_gemm(call, term_dtype, call.down_bias)
        return (
            *self._second.saved(call, results[5:]),
            *results[2:5],
            call.norm_weight,
            call.x if any(self._needs_weight) else None,
            *[weight if call.x.requires_grad else None for weight in weights],
        )

    def backward(self, saved: Saved, grads: Tensors) -> Gradients:
        x, *weights = saved[8:]
        found = self._norm.gradients(saved[4:8], grads[:5])
        inner = self._second.gradients(found.input, saved, grads[5:], any(self._needs_bias))
        grad_x = found.input_copy if self._adds_input else None
        return self._through_projections(inner, x, weights, grad_x) | {
            "down_weight": inner.down_weight,
            "down_bias": found.bias,
            "norm_weight": found.norm_weight,
            "norm_bias": found.norm_bias,
            "residual": None if self._adds_input else found.input_copy,
        }

    def _through_projections(
        self, inner: _Found, x: Any, weights: Tensors, grad_x: Tensor | None
    ) -> dict[str, Tensor | None]:
        """Each product with a weight is added to `grad_x` in its own GEMM."""
        grad_weights: list[Tensor | None] = [None] * len(weights)
        grad_biases = grad_weights.copy()
        for index in reversed(range(len(weights))):
            grad, weight = inner.preactivations[index], weights[index]
            if grad is None:
                continue
            if self._needs_weight[index]:
                grad_weights[index] = steps.weight_gradient(grad, x, self._transposed[index])
            if self._needs_bias[index]:
                grad_biases[index] = steps.column_sums(grad, inner.sums[index])
            if weight is not None:
                grad_x = steps.input_gradient(grad, weight, grad_x)
        return _by_field(grad_weights, grad_biases) | {"x": grad_x}
