"""The backward links of an `AddNorm` that run as one streaming kernel.

That kernel gives the stream's gradient in the stream's dtype, the product's in the GEMM's, and
those of the bias before it and of all the stage's parameters.
"""

from typing import Any

import torch
from torch import Tensor

from freenorm._autograd import products
from freenorm._autograd.checkpointing import stand_in
from freenorm._autograd.linears import ThroughLinears
from freenorm._autograd.link import NO_FLOW, BackwardLink, Flow, Gradients, Inputs
from freenorm._calls.arithmetic import add, promoted, sum_of, widened
from freenorm._calls.dropout import Dropout
from freenorm._calls.links import LinearNorm
from freenorm._calls.samples import is_per_sample
from freenorm._calls.stages import AddNorm, Branch, Linears, NormResults, NormSaves
from freenorm._ops import operators
from freenorm._reference.backward import (
    NO_SAVED_BRANCH,
    NormGradDtypes,
    NormGrads,
    SavedBranch,
    SavedRows,
    gradient_for_scaling,
    sum_gradient,
    term_gradient,
)


class _ThroughBranch:
    """A branch's part of a link. Its rows are saved only for its norm, or its scale's gradient."""

    def __init__(self, inputs: Inputs, before: BackwardLink, branch: Branch, x: Tensor) -> None:
        norm, scale = branch.norm, branch.scale
        self._norm, self._rate = norm.with_affine(), branch.dropout.rate
        self._slots = inputs.add(scale, norm.weight, norm.bias)
        self.is_needed = before.needs_flow() or any(self._slots)
        self._held = [norm.weight, norm.bias, branch.dropout.seed, scale, None]
        self.rows_dtype = None
        if self._slots[0] or norm.is_present:
            if isinstance(before, ThroughLinears):
                self.rows_dtype = before.dtype
            elif norm.is_present:
                self.rows_dtype = x.dtype
            else:
                self._held[-1] = x

    @staticmethod
    def of(
        inputs: Inputs, before: BackwardLink, branch: Branch, x: Tensor
    ) -> "_ThroughBranch | None":
        """None if no gradient passes through a branch."""
        if not branch.is_present():
            return None
        found = _ThroughBranch(inputs, before, branch, x)
        return found if found.is_needed else None

    def ask(self, inputs: Inputs, dtypes: NormGradDtypes) -> NormGradDtypes:
        scale, gain, shift = (inputs.dtypes[slot] for slot in self._slots)
        return dtypes._replace(scale=scale, branch_gain=gain, branch_shift=shift)

    def give_up(self, results: NormResults) -> list[Tensor | None]:
        """The tensors for the link to hold, to which this object then no longer refers."""
        *held, x = self._held
        del self._held
        return [*held, x if self.rows_dtype is None else results.branch_rows, results.branch_rstd]

    def saved(self, held: list[Any]) -> SavedBranch:
        weight, bias, seed, scale, rows, rstd = held
        stage = Branch(self._norm.with_affine(weight, bias), scale, Dropout(self._rate, seed))
        return SavedBranch(stage, rows, rstd)

    def flow(
        self, saved: SavedBranch, of_kernel: NormGrads, grads: NormResults, found: Gradients
    ) -> Flow:
        """Hands on what the kernel found, and at the second order the saved rows' gradient."""
        own = of_kernel.scale, of_kernel.branch_gain, of_kernel.branch_shift
        for slot, grad in zip(self._slots, own, strict=True):
            found.add(slot, grad)
        term, sums, further = of_kernel.input, of_kernel.sums, term_gradient(saved, grads)
        if further is not None:
            term = None if term is None else add(term, further)
            sums = None if sums is None else add(sums, products.column_sums(further))
        return Flow([term], [sums])


class LastSum(BackwardLink):
    """A sum with no norm after it. Its residual gets the output's gradient itself, not a copy."""

    def __init__(self, inputs: Inputs, before: BackwardLink, stage: AddNorm, x: Tensor) -> None:
        self._residual = inputs.add_residual(stage.residual)
        self._branch = branch = _ThroughBranch.of(inputs, before, stage.branch, x)
        self._dtypes = NormGradDtypes(input=before.grad_dtype, sums=before.sums_dtype)
        self.saves, self.held = NormSaves(), []
        if branch:
            self._dtypes = branch.ask(inputs, self._dtypes)
            self.saves = NormSaves(branch_dtype=branch.rows_dtype)

    def stand_ins(self, x: Tensor, link: LinearNorm) -> NormResults | None:
        if self.saves.branch_dtype is not None:
            return None
        return NormResults(stand_in(x, link.linears.weights[0], link.tail.output_dtype))

    def hold(self, results: NormResults) -> None:
        if self._branch:
            self.held = self._branch.give_up(results)

    def run(self, held: list[Any], grads: Any, flow: Flow, found: Gradients) -> Flow:
        grad, branch = grads.output, self._branch
        found.add(self._residual, grad)
        if not any(self._dtypes):
            return NO_FLOW
        saved = branch.saved(held) if branch else NO_SAVED_BRANCH
        if grad is None:
            if saved.rows is None:
                return Flow([None])
            grad = torch.zeros_like(saved.rows)
        of_sum = products.run_backward(operators.sum_backward, grad, saved, self._dtypes)
        if branch:
            return branch.flow(saved, of_sum, grads, found)
        return Flow([of_sum.input], [of_sum.sums])


class LastNorm(BackwardLink):
    """A sum and a norm, whose output's gradient arrives whole.

    It saves the normalized rows, or after a GEMM a sum that is wider than those and must not be
    rounded. A norm of `x` alone saves `x`, which exists anyway.
    """

    def __init__(
        self,
        inputs: Inputs,
        before: BackwardLink,
        stage: AddNorm,
        x: Tensor,
        *,
        is_inner: bool = False,
    ) -> None:
        """If it `is_inner`, only a GEMM of the chain sees its output."""
        has_gemm = isinstance(before, ThroughLinears)
        norm, residual, dtypes = stage.norm, stage.residual, inputs.dtypes
        self._norm = norm.with_affine()
        self._gain, self._shift = inputs.add(norm.weight, norm.bias)
        self._residual = inputs.add_residual(residual) if has_gemm else inputs.add(residual)[0]
        self._post_residual = inputs.add_residual(stage.post_residual)
        self._branch = branch = _ThroughBranch.of(inputs, before, stage.branch, x)
        self._is_shared = dtypes[self._residual] == before.grad_dtype and not branch
        self._dtypes = NormGradDtypes(
            input=before.grad_dtype,
            residual=None if self._is_shared else dtypes[self._residual],
            gain=dtypes[self._gain],
            shift=dtypes[self._shift],
            sums=before.sums_dtype,
        )
        # Only its shape is needed of a bias for each sample.
        self.held = [norm.weight, norm.bias if is_per_sample(norm.bias) else None, None]
        self._saves_output = False
        if not (self._gain or self._residual or branch or before.needs_flow()):
            self.saves = NormSaves()
        elif residual is None and not has_gemm and not stage.branch.is_present():
            self.saves = NormSaves(statistics=True)
            self.held[2] = x
        elif is_inner and not norm.has_affine():  # The output is the normalized rows.
            self.saves, self._saves_output = NormSaves(statistics=True, is_normalized=True), True
        else:
            dtype = before.dtype if isinstance(before, ThroughLinears) else x.dtype
            is_rounded = is_inner or stage.rounds_saved_rows
            wide = stage.output_dtype if is_rounded else promoted(dtype, residual)
            is_normalized = wide == dtype or not has_gemm
            self.saves = NormSaves(statistics=True, rows_dtype=wide, is_normalized=is_normalized)
        if branch:
            self._dtypes = branch.ask(inputs, self._dtypes)
            self.saves = self.saves._replace(branch_dtype=branch.rows_dtype)
        # With no residual, the norm all but undoes a scale of whole rows. The kernel would find
        # little but rounding errors for that scale's gradient, so it gets a pass of its own.
        self._undone_scale = None
        if residual is None and self._dtypes.scale and stage.branch.scales_whole_rows():
            self._undone_scale = self._dtypes.scale
            self._dtypes = self._dtypes._replace(scale=None)

    def needs_output_gradient(self) -> bool:
        return bool(self.saves.statistics or self._shift)

    def hold(self, results: NormResults) -> None:
        if self._saves_output:
            self.held[2] = results.output
        elif results.rows is not None:
            self.held[2] = results.rows
        self.held += (results.mean, results.rstd)
        if self._branch:
            self.held += self._branch.give_up(results)

    def run(self, held: list[Any], grads: Any, flow: Flow, found: Gradients) -> Flow:
        weight, bias, values, mean, rstd, *of_branch = held
        grad, grad_copy, branch = grads.output, grads.output_copy, self._branch
        if grad is None:
            grad, grad_copy = grad_copy, None
        if self._post_residual:
            found.add(self._post_residual, sum_of(grad_copy, grad))
        if rstd is None:
            if self._shift and grad is not None:
                found.add(self._shift, _shift_gradient(sum_of(grad_copy, grad), bias))
            return NO_FLOW
        rows = SavedRows(values, mean, rstd, is_normalized=self.saves.is_normalized)
        saved = branch.saved(of_branch) if branch else NO_SAVED_BRANCH
        norm, grad_sum = self._norm.with_affine(weight, bias), sum_gradient(rows, self._norm, grads)
        given = torch.zeros_like(values) if grad is None else grad
        of_norm = products.run_backward(
            operators.norm_backward, given, grad_copy, rows, norm, grad_sum, saved, self._dtypes
        )
        if self._undone_scale:
            total = add(gradient_for_scaling(given, grad_copy, rstd, norm), grad_sum)
            only_scale = NormGradDtypes(scale=self._undone_scale)
            of_sum = products.run_backward(operators.sum_backward, total, saved, only_scale)
            of_norm = of_norm._replace(scale=of_sum.scale)
        found.add(self._gain, of_norm.gain)
        found.add(self._shift, None if grad is None else of_norm.shift)
        found.add(self._residual, of_norm.input if self._is_shared else of_norm.residual)
        if branch:
            return branch.flow(saved, of_norm, grads, found)
        return Flow([of_norm.input], [of_norm.sums])


def _shift_gradient(grad: Any, per_sample: Tensor | None) -> Tensor:
    if per_sample is None:
        return products.column_sums(grad)
    return widened(grad).sum_to_size(per_sample.shape)


class StreamingNormThenLinears(ThroughLinears):
    """A norm and the linear layers after it, whose GEMM cannot take in the norm's backward pass.

    That GEMM has no room for a wider stream, a branch or an affine for each sample. So it is a
    plain one, and `LastNorm` follows it. The norm's output is saved for the weights' gradients.
    """

    def __init__(
        self, inputs: Inputs, x: Tensor, before: BackwardLink, stage: AddNorm, linears: Linears
    ) -> None:
        self._norm = LastNorm(inputs, before, stage, x, is_inner=True)
        self._goes_on = self._norm.needs_output_gradient()
        super().__init__(inputs, linears, needs_input=self._goes_on)
        # If the norm's input is `x`, its kernel adds what `x` has received as a later residual.
        self._x = 0 if isinstance(before, ThroughLinears) else inputs.x
        self.saves = self._norm.saves
        self.held = [weight if self._goes_on else None for weight in linears.weights]

    def hold(self, results: NormResults) -> None:
        self._norm.hold(results)
        self.held += [results.output if any(self.weights) else None, *self._norm.held]
        del self._norm.held

    def run(self, held: list[Any], grads: Any, flow: Flow, found: Gradients) -> Flow:
        count = len(self.weights)
        weights, output, of_norm = held[:count], held[count], held[count + 1 :]
        held.clear()
        grad = self.to_input(output, weights if self._goes_on else [], flow, found, grads.output)
        if not self._goes_on:
            return NO_FLOW
        del output
        if self._x:
            grads, found[self._x] = grads._replace(sum=found[self._x]), None
        return self._norm.run(of_norm, grads._replace(output=grad), flow, found)
