"""The backward link of the heads with which a chain ends. It is one streaming kernel."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from freenorm._autograd import products
from freenorm._autograd.link import NO_FLOW, BackwardLink, Flow, Gradients, Inputs
from freenorm._calls.arithmetic import add, wide_dtype
from freenorm._calls.heads import HeadTransform
from freenorm._calls.links import LinearResults, NormLinearHeads
from freenorm._calls.rope import Rotation
from freenorm._calls.stages import NormResults
from freenorm._ops import operators
from freenorm._reference.backward import NO_SAVED_BRANCH, NormGradDtypes, SavedRows, sum_gradient
from freenorm._reference.heads import HeadGradDtypes


def _with_tensors(heads: HeadTransform, tensors: list[Any]) -> HeadTransform:
    """`tensors` are both gains, the tables and the positions. No gradient depends on a bias."""
    query_gain, key_gain, cos, sin, positions = tensors
    return heads._replace(
        query_norm=heads.query_norm.with_affine(query_gain),
        key_norm=heads.key_norm.with_affine(key_gain),
        rotation=Rotation(cos, sin, positions, heads.rotation.is_interleaved),
    )


class LastHeads(BackwardLink):
    """It reads the gradients with the strides that attention gives them."""

    def __init__(self, inputs: Inputs, before: BackwardLink, link: NormLinearHeads) -> None:
        heads, self._dtype = link.heads, link.linears.weights[0].dtype
        query, key = heads.norms()
        self._heads, self._counts = _with_tensors(heads, [None] * 5), heads.counts(link.linears)
        has_keys = len(self._counts) > 1
        self._slots = inputs.add(query.weight, query.bias)
        self._slots += inputs.add(key.weight, key.bias) if has_keys else [0, 0]
        sums_dtype = before.sums_dtype and wide_dtype(self._dtype)
        self._dtypes = HeadGradDtypes._make(
            [*(inputs.dtypes[it] for it in self._slots), sums_dtype]
        )
        self._goes_on = before.needs_flow()
        is_needed = self._goes_on or any(self._slots)
        self.saves = is_needed and heads.has_norm()
        self.held = [query.weight, key.weight, *heads.rotation[:3]] if is_needed else []

    def stand_ins(self, x: Tensor, link: NormLinearHeads) -> LinearResults | None:
        if self.saves:
            return None
        shapes = [(*x.shape[:-1], count, link.heads.size) for count in self._counts]
        outputs = [x.new_empty_strided(it, [0] * len(it), dtype=self._dtype) for it in shapes]
        return LinearResults(outputs, [])

    def hold(self, results: LinearResults) -> None:
        self.held += results.preactivations

    def run(self, held: list[Any], grads: LinearResults, flow: Flow, found: Gradients) -> Flow:
        if not held:
            return NO_FLOW
        heads, saved = _with_tensors(self._heads, held[:5]), held[5:]
        held.clear()
        has_own = any(it is not None for it in grads.preactivations)
        like = next((it for it in grads.outputs if it is not None), saved[0] if has_own else None)
        if like is None:
            return Flow([None] * (1 if heads.is_joined else len(self._counts)))
        given, values = self._filled(grads.outputs, like), []
        dtypes = self._dtypes._replace(sums=None) if has_own else self._dtypes
        # Gradients that pass unchanged need no copy, if they are matrices already.
        if heads.only_splits() and not heads.is_joined and all(it.is_contiguous() for it in given):
            return _as_they_are(grads.outputs, dtypes.sums)
        if len(given) == 3 and not (heads.is_joined or dtypes.sums) and given[2].is_contiguous():
            values = [given.pop().flatten(-2)]
        if heads.only_splits():
            heads, given = _in_convenient_heads(heads, given)
        result = products.run_backward(
            operators.heads_backward, given[0], given[1:], heads, saved, dtypes
        )
        for index, slot in enumerate(self._slots):
            if slot and grads.outputs[index // 2] is not None:
                found.add(slot, result[1 + index])
        if not self._goes_on:
            return NO_FLOW
        matrices = [*result.products, *values]
        if has_own:
            return Flow(_with_own_gradient(matrices, heads, saved, grads.preactivations))
        sums = () if result.sums is None else result.sums.split([it.shape[-1] for it in matrices])
        if heads.is_joined:
            return Flow(matrices, sums)
        return Flow(_if_used(matrices, grads.outputs), _if_used(sums, grads.outputs))

    def _filled(self, grads: list[Any], like: Tensor) -> list[Tensor]:
        """A result that was not used gets a gradient of zeros, which takes next to no memory."""
        size = self._heads.size
        return [
            like.new_zeros(size).expand(*like.shape[:-2], count, size) if grad is None else grad
            for grad, count in zip(grads, self._counts, strict=True)
        ]


def _in_convenient_heads(
    heads: HeadTransform, grads: list[Tensor]
) -> tuple[HeadTransform, list[Tensor]]:
    """Any split will do for a copy. With heads of 72, say, half of the threads would be idle."""
    size = 64
    if heads.size % size != 0 and all(
        it.is_contiguous() and it.shape[-2] * heads.size % size == 0 for it in grads
    ):
        counts = [it.shape[-2] * heads.size // size for it in grads]
        grads = [
            it.view(*it.shape[:-2], count, size) for it, count in zip(grads, counts, strict=True)
        ]
        heads = heads._replace(size=size, query_heads=counts[0], key_heads=sum(counts[1:2]))
    return heads, grads


def _as_they_are(grads: list[Any], sums_dtype: torch.dtype | None) -> Flow:
    def sums_of(matrix: Tensor) -> Any:
        dtypes = NormGradDtypes(sums=sums_dtype)
        return products.run_backward(operators.sum_backward, matrix, NO_SAVED_BRANCH, dtypes).sums

    matrices = [None if grad is None else grad.flatten(-2) for grad in grads]
    return Flow(
        matrices, [None if it is None or not sums_dtype else sums_of(it) for it in matrices]
    )


def _if_used(tensors: Any, grads: list[Any]) -> list[Tensor | None]:
    return [None if grad is None else each for each, grad in zip(tensors, grads, strict=False)]


def _with_own_gradient(
    matrices: list[Tensor], heads: HeadTransform, saved: list[Tensor], own: list[Any]
) -> list[Tensor]:
    """Adds what comes through the saved heads and their rstd, at the second order."""
    rows = SavedRows(saved[0], None, saved[1].flatten(), is_normalized=True)
    grads = NormResults(saved[0], rows=own[0], rstd=None if own[1] is None else own[1].flatten())
    further = sum_gradient(rows, heads.query_norm, grads)
    assert further is not None
    widths = [each.shape[-1] for each in matrices]
    further = further.flatten(-2)
    terms = torch.split(F.pad(further, (0, sum(widths) - further.shape[-1])), widths, -1)
    return [add(each, term) for each, term in zip(matrices, terms, strict=True)]
