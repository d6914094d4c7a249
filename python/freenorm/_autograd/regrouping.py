"""The backward pass of a norm together with the linear layers that follow it.

As a rule the norm's part runs in the input-gradient GEMM, and the gradient of the norm's output is
never stored. That of its affine then comes from the weights' gradients: see `fold_backward` in
include/freenorm/backward.h.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from freenorm import _plan
from freenorm._autograd import steps
from freenorm._autograd.node import Tensors, any_wanted, wanted
from freenorm._autograd.steps import NormStep, Rows
from freenorm._calls.activations import ACTIVATIONS
from freenorm._calls.stages import LinearNormLinearCall, NormLinearCall, NormMLPCall
from freenorm._ops import operators as _operators
from freenorm._reference.forward import add, as_rows, wide_dtype

# Gives the norm's output in the weights' dtype, with these parameters, and the rows behind it.
RowSource = Callable[[Tensor | None, Tensor | None], tuple[Tensor, Rows]]


def _is_known_true(condition: bool | torch.SymBool) -> bool:
    """Puts no guard on a symbolic size."""
    if isinstance(condition, bool):
        return condition
    # Imported late: it loads SymPy, which takes longer than all of `import freenorm`.
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


class Found(NamedTuple):
    input: Tensor | None
    weights: list[Tensor | None]
    biases: list[Tensor | None]
    norm_weight: Tensor | None
    norm_bias: Tensor | None


class _Linear(NamedTuple):
    """One whose output has a gradient."""

    place: int  # Among the call's.
    grad: Tensor  # Of the activation's input.
    weight: Tensor  # Empty if nothing needs it.
    sums: Tensor | None  # Of the gradient's columns, if they are known.


def _has_few_rows(x: Tensor, weights: Sequence[Tensor]) -> bool:
    """Whether regrouping a norm with an affine would move more bytes than it saves.

    Finding the affine's gradients moves 10 more for each element of the weights. For each of the
    norm's it saves about 5, and 16 for every further weight, whose fp32 product would be added.
    """
    outputs = sum(weight.shape[0] for weight in weights)
    saved = 5 + 16 * (len(weights) - 1)
    return _is_known_true(saved * prod(x.shape[:-1]) < 10 * outputs)


class NormThenLinears:
    def __init__(
        self,
        call: NormLinearCall | LinearNormLinearCall | NormMLPCall,
        weights: Sequence[Tensor],
        biases: Tensors,
        needs_input: bool,
        has_scales: bool = False,
    ) -> None:
        """With `has_scales`, the weights that `gradients` gets are in fp32."""
        self.step = NormStep(call.subtracts_mean, call.eps, call.zero_centered)
        self._activation = ACTIVATIONS[call.activation]
        self._needs_weight = [weight.requires_grad for weight in weights]
        self._needs_bias = [any_wanted(bias) for bias in biases]
        self._transposed = [steps.is_transposed(weight) for weight in weights]
        self._gain_dtype, self._shift_dtype = wanted(call.norm_weight), wanted(call.norm_bias)
        self._has_affine = call.norm_weight is not None or call.norm_bias is not None
        self.needs_rows = needs_input or any_wanted(call.norm_weight, *weights)
        self.needs_weights = (
            needs_input
            or any_wanted(call.norm_weight, call.norm_bias)
            or (self._has_affine and any(self._needs_weight))
        )

        # For a frozen weight, finding the gain's gradient would take a whole GEMM.
        self._regroups = not (
            has_scales
            or (self._has_affine and any(self._needs_weight) and _has_few_rows(call.x, weights))
            or (self._gain_dtype is not None and not all(self._needs_weight))
        )
        self.needs_sums = any(self._needs_bias) or (
            self._regroups and call.norm_bias is not None and any_wanted(call.norm_bias, *weights)
        )

    def saved_activations(self, outputs: Tensors, preactivations: Tensors) -> Tensors:
        return [self._activation.saved(*each) for each in zip(outputs, preactivations, strict=True)]

    def through_activations(self, grads: Tensors, kept_grads: Tensors, saved: Tensors) -> Tensors:
        """The gradients of the activations' inputs, from those of their outputs and their own."""
        return [
            steps.total(
                [None if grad is None else self._activation.backward(grad, each), kept_grad]
            )
            for grad, kept_grad, each in zip(grads, kept_grads, saved, strict=True)
        ]

    def gradients(
        self,
        grads: Tensors,
        weights: Tensors,
        affine: tuple[Tensor | None, Tensor | None],
        source: RowSource,
        input_dtype: torch.dtype | None,
        grad_sum: Tensor | None = None,
        sums: Tensors = (),
    ) -> Found:
        """`sums` has the column sums of `grads`, where the caller knows them."""
        found = Found(grad_sum, [None] * len(grads), [None] * len(grads), None, None)
        linears = []
        for index, (grad, weight) in enumerate(zip(grads, weights, strict=True)):
            if grad is None:
                continue
            summed = sums[index] if sums else None
            if self._needs_bias[index]:
                found.biases[index] = summed = steps.column_sums(grad, summed)
            weight = grad.new_empty(0) if weight is None else weight
            linears.append(_Linear(index, grad, weight, summed))
        if not linears:
            return found
        method = self._regrouped if self._regroups else self._one_by_one
        return method(found, linears, affine, source, input_dtype)

    def _regrouped(
        self,
        found: Found,
        linears: Sequence[_Linear],
        affine: tuple[Tensor | None, Tensor | None],
        source: RowSource,
        input_dtype: torch.dtype | None,
    ) -> Found:
        normalized, rows = source(None, None) if self.needs_rows else (None, None)
        if rows is not None and input_dtype is not None:
            _, grads, weights, _ = map(list, zip(*linears, strict=True))
            grad_input = steps.run(
                _operators.linear_norm_backward,
                grads,
                weights,
                normalized,
                rows.rstd,
                affine[0],
                found.input,
                self.step.subtracts_mean,
                self.step.zero_centered,
                input_dtype,
                _plan.backward_request,
                self.step.eps,
            )
            found = found._replace(input=grad_input)

        gains, shifts = [], []
        for linear in linears:
            index = linear.place
            own_rows = normalized if self._needs_weight[index] else None
            if self._has_affine and (own_rows is not None or self._shift_dtype is not None):
                found.weights[index], gain, shift = self._unfolded(
                    linear, own_rows, affine, is_alone=len(linears) == 1
                )
                gains.append(gain)
                shifts.append(shift)
            elif own_rows is not None:
                found.weights[index] = self._weight_gradient(linear, own_rows)
        return found._replace(norm_weight=steps.total(gains), norm_bias=steps.total(shifts))

    def _unfolded(
        self,
        linear: _Linear,
        normalized: Tensor | None,
        affine: tuple[Tensor | None, Tensor | None],
        is_alone: bool,
    ) -> Tensors:
        """The weight's gradient if `normalized` is given, and its parts of the affine's."""
        _, grad, weight, sums = linear
        grad_folded = None
        if normalized is not None:
            grad_folded = steps.wide_product(as_rows(grad).T, as_rows(normalized))
        dtypes = [
            dtype if dtype is None or is_alone else wide_dtype(dtype)
            for dtype in (self._gain_dtype, self._shift_dtype)
        ]
        results: Tensors = steps.run(
            _operators.fold_backward,
            weight,
            grad_folded,
            None if affine[1] is None else steps.column_sums(grad, sums),
            *affine,
            self.step.zero_centered,
            None if normalized is None else weight.dtype,
            *dtypes,
        )
        return results

    def _one_by_one(
        self,
        found: Found,
        linears: Sequence[_Linear],
        affine: tuple[Tensor | None, Tensor | None],
        source: RowSource,
        input_dtype: torch.dtype | None,
    ) -> Found:
        output, rows = source(*affine)
        for linear in linears:
            if self._needs_weight[linear.place]:
                found.weights[linear.place] = self._weight_gradient(linear, output)
        dtypes = (input_dtype, None, self._gain_dtype, self._shift_dtype, None)
        if all(dtype is None for dtype in dtypes):
            return found
        of_norm = self.step.gradients(
            self._output_gradient(linears).view(rows.values.shape),
            rows,
            affine[0],
            found.input,
            dtypes,
        )
        return found._replace(
            input=of_norm.input, norm_weight=of_norm.norm_weight, norm_bias=of_norm.norm_bias
        )

    def _weight_gradient(self, linear: _Linear, x: Tensor) -> Tensor:
        return steps.weight_gradient(linear.grad, x, self._transposed[linear.place])

    def _output_gradient(self, linears: Sequence[_Linear]) -> Tensor:
        """In 16 bits only where no sum, large mean or overflow can make that matter."""
        (_, grad, weight, _), *others = linears
        if not others and weight.dtype == torch.bfloat16 and not self.step.subtracts_mean:
            return steps.input_gradient(grad, weight)
        return reduce(
            add,
            (steps.wide_product(as_rows(it.grad).to(weight.dtype), it.weight) for it in linears),
        )
