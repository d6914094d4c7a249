"""The backward links that have no linear layer: those of a chain's last stage, and of its input."""

from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from freenorm._autograd import products
from freenorm._autograd.checkpointing import stand_in
from freenorm._autograd.linears import ThroughLinears, needs_preactivations, through_activation
from freenorm._autograd.link import NO_FLOW, BackwardLink, Flow, Gradients, Inputs
from freenorm._calls.activations import ACTIVATIONS
from freenorm._calls.arithmetic import promoted, rounded, wide_dtype
from freenorm._calls.links import LinearResults, NormLinear
from freenorm._calls.stages import AddNorm, NormResults, NormSaves
from freenorm._ops import operators
from freenorm._reference.backward import NormGradDtypes, SavedRows, sum_gradient


class BareInput(BackwardLink):
    """The input of a chain that has no linear layer."""

    def __init__(self, inputs: Inputs) -> None:
        self._x, self.grad_dtype, self.held = inputs.x, inputs.dtypes[inputs.x], []

    def run(self, held: list[Any], grads: None, flow: Flow, found: Gradients) -> Flow:
        found.add(self._x, flow.grads[0])
        return NO_FLOW


class LastNorm(BackwardLink):
    """A sum and a norm with no GEMM after them, so that their backward pass is a streaming kernel.

    It saves the normalized rows, or after a GEMM a sum that is wider than those. A norm of `x`
    alone saves `x`, which exists anyway.
    """

    def __init__(self, inputs: Inputs, before: BackwardLink, stage: AddNorm, x: Tensor) -> None:
        has_gemm = isinstance(before, ThroughLinears)
        norm, residual, dtypes = stage.norm, stage.residual, inputs.dtypes
        self._norm = norm.with_affine()
        self._gain, self._shift = inputs.add(norm.weight, norm.bias)
        self._residual = inputs.add_residual(residual) if has_gemm else inputs.add(residual)[0]
        self._post_residual = inputs.add_residual(stage.post_residual)
        self._is_shared = dtypes[self._residual] == before.grad_dtype
        self._dtypes = NormGradDtypes(
            input=before.grad_dtype,
            input_copy=None if self._is_shared else dtypes[self._residual],
            gain=dtypes[self._gain],
            shift=dtypes[self._shift],
            sums=before.sums_dtype,
        )
        self.held = [norm.weight, None]
        if not (self._gain or self._residual or before.needs_flow()):
            self.saves = NormSaves()
        elif residual is None and not has_gemm:
            self.saves = NormSaves(statistics=True)
            self.held[1] = x
        else:
            dtype = before.dtype if isinstance(before, ThroughLinears) else x.dtype
            wide = promoted(dtype, residual)
            is_normalized = wide == dtype or not has_gemm
            self.saves = NormSaves(statistics=True, rows_dtype=wide, is_normalized=is_normalized)

    def hold(self, results: NormResults) -> None:
        if results.rows is not None:
            self.held[1] = results.rows
        self.held += (results.mean, results.rstd)

    def run(self, held: list[Any], grads: Any, flow: Flow, found: Gradients) -> Flow:
        weight, values, mean, rstd = held
        grad = grads.output
        found.add(self._post_residual, grad)
        if rstd is None:
            if self._shift and grad is not None:
                found.add(self._shift, products.column_sums(grad))
            return NO_FLOW
        rows = SavedRows(values, mean, rstd, is_normalized=self.saves.is_normalized)
        of_norm = products.run_backward(
            operators.norm_backward,
            torch.zeros_like(values) if grad is None else grad,
            rows,
            self._norm.with_affine(weight),
            sum_gradient(rows, self._norm, grads),
            self._dtypes,
        )
        found.add(self._gain, of_norm.gain)
        found.add(self._shift, None if grad is None else of_norm.shift)
        found.add(self._residual, of_norm.input if self._is_shared else of_norm.input_copy)
        return Flow([of_norm.input], [of_norm.sums])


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
