"""The backward link of attention."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from freenorm import _plan
from freenorm._attention import operator, reference
from freenorm._attention.stages import (
    Attention,
    AttentionGradDtypes,
    AttentionResults,
    NormAttention,
)
from freenorm._autograd.link import NO_FLOW, BackwardLink, Flow, Gradients, Inputs, Links
from freenorm._calls.dropout import Dropout


class _ThroughAttention(BackwardLink):
    """Saves its inputs, and whichever further results its norms and its softmax have.

    A backward pass that will be differentiated starts again from the inputs, so those further
    results never get a gradient.
    """

    def __init__(self, inputs: Inputs, q: Tensor, link: NormAttention, request: list[int]) -> None:
        parameters, attention = link.parameters(), link.attention
        self._slots = [inputs.x, *inputs.add(*parameters)]
        self._dtypes = AttentionGradDtypes._make([inputs.dtypes[slot] for slot in self._slots])
        self._options, self._residuals, self._request = attention[7:], link[3:], request
        self._rate, self._saves_output = attention.dropout.rate, attention.saves_output
        self._norms = link.pre_norm.with_affine(), link.post_norm.with_affine()
        self.saves = link.has_norm() or attention.is_softmax or link.is_wide(q)
        self.held = [q, *parameters, *attention[2:6], attention.dropout.seed]

    def hold(self, results: AttentionResults) -> None:
        if self._saves_output:
            results = results._replace(attended=results.output)
        self.held += results[1:]

    def run(self, held: list[Any], grads: Any, flow: Flow, found: Gradients) -> Flow:
        q, k, v, pre_gain, pre_shift, post_gain, offsets, key_offsets, mask, blocks = held[:10]
        seed, *saved = held[10:]
        dropout = Dropout(self._rate, seed)
        link = NormAttention(
            Attention(k, v, offsets, key_offsets, mask, blocks, dropout, *self._options),
            self._norms[0].with_affine(pre_gain, pre_shift),
            self._norms[1].with_affine(post_gain),
            *self._residuals,
        )
        grad, request = grads.output, _plan.for_attention(_plan.backward_request) or self._request
        # The kernel has no derivative, and `is_grads_batched` takes no optional results.
        if torch.is_grad_enabled() or torch._C._functorch.is_legacy_batchedtensor(grad):
            results = reference.gradients(q, link, self._dtypes, grad)
        else:
            deterministic = torch.are_deterministic_algorithms_enabled()
            results = operator.attention_backward(
                q, link, self._dtypes, grad, AttentionResults(None, *saved), request, deterministic
            )
        for slot, result in zip(self._slots, results, strict=True):
            found.add(slot, result)
        return NO_FLOW


def backward_links(inputs: Inputs, q: Tensor, links: Sequence[Any], request: list[int]) -> Links:
    return [_ThroughAttention(inputs, q, links[0], request)]
