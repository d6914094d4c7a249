"""The backward link of a norm together with the linear layers that follow it.

As a rule the norm's part runs in the input-gradient GEMM, and the gradient of the norm's output is
never stored. That of its affine then comes from the weights' gradients: see `fold_backward` in
include/freenorm/backward.h. Where that would cost more, the norm's part is a streaming kernel.
"""

from collections.abc import Sequence
from functools import reduce
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from freenorm import _plan
from freenorm._autograd import products
from freenorm._autograd.linears import ThroughLinears
from freenorm._autograd.link import NO_FLOW, BackwardLink, Flow, Gradients, Inputs
from freenorm._calls.arithmetic import add, as_rows, wide_dtype
from freenorm._calls.stages import AddNorm, Linears, Norm, NormResults, NormSaves
from freenorm._calls.tracing import is_known
from freenorm._ops import operators
from freenorm._reference.backward import (
    NO_SAVED_BRANCH,
    FoldGradDtypes,
    NormalizedRows,
    NormGradDtypes,
    SavedRows,
    sum_gradient,
)
from freenorm._reference.forward import SCALE

_STATISTICS = NormSaves(statistics=True)


def _has_few_rows(x: Tensor, weights: Sequence[Tensor]) -> bool:
    """Whether fusing a norm with an affine would move more bytes than it saves.

    Finding the affine's gradients moves 10 more for each element of the weights. For each of the
    norm's it saves about 5, and 16 for every further weight, whose fp32 product would be added.
    """
    outputs = sum(weight.shape[0] for weight in weights)
    return is_known((5 + 16 * (len(weights) - 1)) * prod(x.shape[:-1]) < 10 * outputs)


class _Layer(NamedTuple):
    """A linear layer whose product has a gradient."""

    place: int  # Among the link's layers.
    grad: Tensor
    weight: Tensor  # Empty if nothing needs it.
    sums: Tensor | None


class _NormThenLinears(ThroughLinears):
    """`held` has the norm's rows and their rstd, its affine, the weights, and any folded terms."""

    _input_dtype: torch.dtype | None  # That of the gradient of the norm's input, if it has one.

    def __init__(
        self, inputs: Inputs, x: Tensor, norm: Norm, linears: Linears, terms: Sequence[Tensor] = ()
    ) -> None:
        self._norm, needs_input = norm.with_affine(), self._input_dtype is not None
        self._gain, self._shift = inputs.add(norm.weight, norm.bias)
        self._gain_dtype, self._shift_dtype = inputs.dtypes[self._gain], inputs.dtypes[self._shift]
        needs_norm = bool(needs_input or self._gain or self._shift)
        super().__init__(inputs, linears, needs_input=needs_norm)
        trains_folded = norm.has_affine() and any(self.weights)
        self._needs_rows = bool(needs_input or self._gain or any(self.weights))
        terms = terms if self.dtype == torch.float16 else ()  # Only there are the scales not 1.
        self._is_fused = not (
            terms
            or (trains_folded and _has_few_rows(x, linears.weights))
            # For a frozen weight, finding the gain's gradient would take a whole GEMM.
            or (self._gain and not all(self.weights))
        )
        if self._is_fused and norm.bias is not None and (self._shift or any(self.weights)):
            self.sums_dtype = wide_dtype(self.dtype)
        weights = [it if needs_norm or trains_folded else None for it in linears.weights]
        self.held = [None, None, norm.weight, norm.bias, *weights, *terms]

    def _output(self, held: list[Any], norm: Norm) -> tuple[Tensor, SavedRows]:
        """The output of `norm` in the weights' dtype, and the rows behind it."""
        raise NotImplementedError

    def _to_input(
        self, held: list[Any], flow: Flow, found: Gradients, onto: Tensor | None, dtype: Any
    ) -> Tensor | None:
        """Finds the parameters' gradients. Returns that of the norm's input, added `onto` one."""
        count, layers = len(self.weights), []
        weights, terms = held[4 : 4 + count], held[4 + count :]
        for index, sums in enumerate(self.add_biases(flow, found)):
            if (grad := flow.grads[index]) is not None:
                weight = grad.new_empty(0) if weights[index] is None else weights[index]
                # A scaled weight is in fp32, as it might leave fp16's range.
                weight = weight * terms[index][SCALE, :, None] if terms else weight
                layers.append(_Layer(index, grad, weight, sums))
        if not layers or self.grad_dtype is None:
            return onto
        method = self._fused if self._is_fused else self._unfused
        return method(held, layers, self._norm.with_affine(held[2], held[3]), found, onto, dtype)

    def _fused(
        self,
        held: list[Any],
        layers: list[_Layer],
        norm: Norm,
        found: Gradients,
        onto: Tensor | None,
        dtype: torch.dtype | None,
    ) -> Tensor | None:
        normalized: Any = None
        if self._needs_rows:
            normalized, rows = self._output(held, self._norm)
        if dtype is not None:
            onto = products.run_backward(
                operators.linear_norm_backward,
                NormalizedRows(normalized, rows.rstd, corrects_rounding=True),
                [layer.grad for layer in layers],
                [layer.weight for layer in layers],
                norm,
                onto,
                dtype,
                _plan.backward_request,
            )
        for layer in layers:
            if not norm.has_affine():
                self.add_weight(layer.place, layer.grad, normalized, found)
            elif self.weights[layer.place] or self._shift:
                self._unfold(layer, normalized, norm, found, is_alone=len(layers) == 1)
        return onto

    def _unfold(
        self, layer: _Layer, normalized: Tensor, norm: Norm, found: Gradients, *, is_alone: bool
    ) -> None:
        """Finds a weight's gradient, and its shares of the affine's."""
        slot, folded, sums = self.weights[layer.place], None, None
        if slot:
            folded = products.wide_product(as_rows(layer.grad).T, as_rows(normalized))
        if norm.bias is not None:
            sums = products.column_sums(layer.grad) if layer.sums is None else layer.sums
        gain, shift = self._gain_dtype, self._shift_dtype
        if not is_alone:  # The shares are added up before they are rounded.
            gain, shift = gain and wide_dtype(gain), shift and wide_dtype(shift)
        dtypes = FoldGradDtypes(self.slot_dtypes[slot], gain, shift)
        grads = products.run_backward(
            operators.fold_backward, layer.weight, folded, sums, norm, dtypes
        )
        found.add(slot, grads.weight)
        found.add(self._gain, grads.gain)
        found.add(self._shift, grads.shift)

    def _unfused(
        self,
        held: list[Any],
        layers: list[_Layer],
        norm: Norm,
        found: Gradients,
        onto: Tensor | None,
        dtype: torch.dtype | None,
    ) -> Tensor | None:
        output, rows = self._output(held, norm)
        for layer in layers:
            self.add_weight(layer.place, layer.grad, output, found)
        dtypes = NormGradDtypes(input=dtype, gain=self._gain_dtype, shift=self._shift_dtype)
        if not any(dtypes):
            return onto
        # The output's gradient has 16 bits only where no sum, mean or overflow makes that matter.
        (_, grad, weight, _), *others = layers
        if not others and weight.dtype == torch.bfloat16 and not norm.subtracts_mean:
            grad = products.input_gradient(grad, weight)
        else:
            pairs = ((as_rows(it.grad).to(weight.dtype), it.weight) for it in layers)
            grad = reduce(add, (products.wide_product(*pair) for pair in pairs)).view(output.shape)
        arguments = grad, None, rows, norm, onto, NO_SAVED_BRANCH, dtypes
        grads = products.run_backward(operators.norm_backward, *arguments)
        found.add(self._gain, grads.gain)
        found.add(self._shift, grads.shift)
        result: Tensor | None = grads.input
        return result


class FirstNormThenLinears(_NormThenLinears):
    """A norm of the chain's input. It saves that input, and normalizes it again."""

    def __init__(
        self, inputs: Inputs, x: Tensor, norm: Norm, linears: Linears, terms: Sequence[Tensor]
    ) -> None:
        self._x, self._input_dtype = inputs.x, inputs.dtypes[inputs.x]
        super().__init__(inputs, x, norm, linears, terms)
        if self._needs_rows:
            self.held[0] = x

    def _output(self, held: list[Any], norm: Norm) -> tuple[Tensor, SavedRows]:
        stage = AddNorm(norm, None, None, None, self.dtype)
        results = products.run_forward(operators.norm, held[0], stage, [], _STATISTICS)
        return results.output, SavedRows(held[0], results.mean, results.rstd, is_normalized=False)

    def run(self, held: list[Any], grads: None, flow: Flow, found: Gradients) -> Flow:
        onto, found[self._x] = found[self._x], None
        # The fused kernel adds only a gradient that has the dtype of its result.
        onto = onto if onto is None else onto.to(self._input_dtype)
        found.add(self._x, self._to_input(held, flow, found, onto, self._input_dtype))
        return NO_FLOW


class InnerNormThenLinears(_NormThenLinears):
    """A plain sum in the GEMMs' dtype, and a norm. It saves only the normalized rows."""

    def __init__(
        self, inputs: Inputs, x: Tensor, before: BackwardLink, stage: AddNorm, linears: Linears
    ) -> None:
        dtype, residual = stage.output_dtype, stage.residual
        self._residual = inputs.add_residual(residual)
        self._input_dtype = dtype if self._residual or before.needs_flow() else None
        super().__init__(inputs, x, stage.norm, linears)
        # With no affine, the output is the normalized rows.
        self._rows = "rows" if stage.norm.has_affine() else "output"
        self.saves = NormSaves()
        if self._needs_rows:
            rows_dtype = dtype if self._rows == "rows" else None
            self.saves = NormSaves(statistics=True, rows_dtype=rows_dtype, is_normalized=True)

    def hold(self, results: NormResults) -> None:
        if self._needs_rows:
            self.held[:2] = getattr(results, self._rows), results.rstd

    def _output(self, held: list[Any], norm: Norm) -> tuple[Tensor, SavedRows]:
        rows = SavedRows(held[0], None, held[1], is_normalized=True)
        return norm.affine(held[0]).to(self.dtype) if norm.has_affine() else held[0], rows

    def run(self, held: list[Any], grads: NormResults, flow: Flow, found: Gradients) -> Flow:
        onto = grads.sum
        if self._needs_rows:
            rows = self._output(held, self._norm)[1]
            onto = sum_gradient(rows, self._norm, grads._replace(rows=getattr(grads, self._rows)))
        grad = self._to_input(held, flow, found, onto, self._input_dtype)
        found.add(self._residual, grad)
        return Flow([grad])
