"""The nodes in which linear layers follow the norm."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from freenorm._autograd.checkpointing import Head, stand_in
from freenorm._autograd.node import Gradients, Node, Tensors, any_wanted, wanted
from freenorm._autograd.regrouping import NormThenLinears
from freenorm._autograd.steps import FirstLinear, Rows, column_sums
from freenorm._calls.activations import ACTIVATIONS
from freenorm._calls.stages import LinearNormLinearCall, NormLinearCall
from freenorm._ops import operators as _operators
from freenorm._reference import forward as _reference


def _halves(tensors: Tensors, count: int) -> tuple[Tensors, Tensors]:
    """Parts the outputs from their preactivations, which may be missing."""
    return (tensors, [None] * count) if len(tensors) == count else (tensors[::2], tensors[1::2])


class NormLinear(Node):
    """Saves its input, and normalizes it again."""

    operator = _operators.norm_linear
    call_type = NormLinearCall

    @staticmethod
    def keeps(call: NormLinearCall) -> tuple[Any, ...]:
        tensors = (call.x, call.norm_weight, call.norm_bias, *call.weights, *call.biases)
        return (True,) if ACTIVATIONS[call.activation].needs_input and any_wanted(*tensors) else ()

    @staticmethod
    def head(call: NormLinearCall, keeps: Sequence[Any]) -> Head | None:
        if call.activation or any(keeps):
            return None
        outputs = [stand_in(call.x, weight, weight.dtype) for weight in call.weights]
        return Head(outputs, [], partial(_operators.norm_linear, *call))

    def save(self, call: NormLinearCall, results: Tensors) -> Tensors:
        self._count = len(call.weights)
        self._dtype, self._x_dtype = call.weights[0].dtype, wanted(call.x)
        self._has_biases = len(call.biases) > 0
        absent = [None] * self._count
        has_scales = call.folded and self._dtype == torch.float16
        self._rest = NormThenLinears(
            call, call.weights, call.biases or absent, call.x.requires_grad, has_scales
        )
        return (
            call.x if self._rest.needs_rows else None,
            call.norm_weight,
            call.norm_bias,
            *(call.weights if self._rest.needs_weights else absent),
            *(call.biases if has_scales else absent),
            *self._rest.saved_activations(*_halves(results, self._count)),
        )

    def backward(self, saved: Tensors, grads: Tensors) -> Gradients:
        x, norm_weight, norm_bias = saved[:3]
        weights, terms, activations = (
            saved[first : first + self._count] for first in range(3, len(saved), self._count)
        )
        found = self._rest.gradients(
            self._rest.through_activations(*_halves(grads, self._count), activations),
            [_scaled(*each) for each in zip(weights, terms, strict=True)],
            (norm_weight, norm_bias),
            partial(self._rest.step.normalize, x, self._dtype),
            self._x_dtype,
        )
        return {
            "x": found.input,
            "weights": found.weights,
            "biases": found.biases if self._has_biases else [],
            "norm_weight": found.norm_weight,
            "norm_bias": found.norm_bias,
        }


def _scaled(weight: Tensor | None, terms: Tensor | None) -> Tensor | None:
    """A folded weight times its scales: in fp32, as that might leave fp16's range."""
    if weight is None or terms is None:
        return weight
    scale, _ = _reference.scale_and_offset([terms], 0, folded=True)
    return _reference.scaled(weight.T, scale).T


class LinearNormLinear(Node):
    """Saves the normalized rows, in place of both the norm's input and its output."""

    operator = _operators.linear_norm_linear
    call_type = LinearNormLinearCall

    @staticmethod
    def keeps(call: LinearNormLinearCall) -> tuple[Any, ...]:
        rows = any_wanted(
            call.x, call.weight1, call.weight2, call.bias1, call.norm_weight, call.residual
        )
        has_any = rows or any_wanted(call.bias2, call.norm_bias)
        return rows, has_any and ACTIVATIONS[call.activation].needs_input

    @staticmethod
    def head(call: LinearNormLinearCall, keeps: Sequence[Any]) -> Head | None:
        if call.activation or any(keeps[1:]):
            return None
        postponed: list[Any] = []

        def postpone(*arguments: Any) -> tuple[None, None]:
            postponed.extend(arguments)
            return None, None

        _, *rest = _reference.in_two_halves(_operators.linear_norm, postpone, *call, *keeps)
        output = stand_in(call.x, call.weight2, call.weight2.dtype)
        return Head([output], rest, lambda: _operators.linear(*postponed)[:1])

    def save(self, call: LinearNormLinearCall, results: Tensors) -> Tensors:
        output, _, normalized, rstd, preactivation = results
        self._first = FirstLinear(call.x, call.weight1)
        self._needs_bias, self._needs_residual = any_wanted(call.bias1), any_wanted(call.residual)
        self._needs_sum = any_wanted(call.x, call.weight1, call.bias1, call.residual)
        self._sum_dtype = (call.x if call.residual is None else call.residual).dtype
        self._dtype = call.x.dtype
        self._rest = NormThenLinears(call, [call.weight2], [call.bias2], self._needs_sum)
        return (
            *((normalized, rstd) if self._rest.needs_rows else (None, None)),
            call.weight2 if self._rest.needs_weights else None,
            call.norm_weight,
            call.norm_bias,
            *self._rest.saved_activations([output], [preactivation]),
            *self._first.saved(call.x, call.weight1),
        )

    def backward(self, saved: Tensors, grads: Tensors) -> Gradients:
        normalized, rstd, weight2, norm_weight, norm_bias, activation, x, weight1 = saved
        grad, grad_sum, grad_normalized, grad_rstd, grad_preactivation = grads
        rows = Rows.of(normalized, None, rstd, is_normalized=True)
        if rows is not None:
            grad_sum = self._rest.step.with_kept(grad_sum, rows, grad_normalized, None, grad_rstd)
        # The residual stream's gradient is rounded to no less than the stream is.
        in_stream = self._needs_residual or grad_sum is not None
        dtype = torch.promote_types(self._dtype, self._sum_dtype) if in_stream else self._dtype
        found = self._rest.gradients(
            self._rest.through_activations([grad], [grad_preactivation], [activation]),
            [weight2],
            (norm_weight, norm_bias),
            partial(self._with_affine, rows),
            dtype if self._needs_sum else None,
            grad_sum,
        )
        grad_x, grad_weight1 = self._first.gradients(found.input, x, weight1)
        summed = found.input if self._needs_bias else None
        return {
            "x": grad_x,
            "weight1": grad_weight1,
            "weight2": found.weights[0],
            "bias1": None if summed is None else column_sums(summed),
            "bias2": found.biases[0],
            "norm_weight": found.norm_weight,
            "norm_bias": found.norm_bias,
            "residual": found.input if self._needs_residual else None,
        }

    def _with_affine(
        self, rows: Any, norm_weight: Tensor | None, norm_bias: Tensor | None
    ) -> tuple[Tensor, Rows]:
        if norm_weight is None and norm_bias is None:
            return rows.values, rows
        zero_centered = self._rest.step.zero_centered
        output = _reference.affine(rows.values, norm_weight, norm_bias, zero_centered)
        return output.to(self._dtype), rows
