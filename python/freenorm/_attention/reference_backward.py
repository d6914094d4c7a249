"""The operator `attention_backward` as PyTorch operators, from what the forward pass kept."""

import math
from typing import Any

import torch
from torch import Tensor

from freenorm._attention.call import AttentionCall, Kept, results_for
from freenorm._attention.layout import Layout
from freenorm._attention.reference import attention_and_kept, product, select
from freenorm._calls.activations import ACTIVATIONS
from freenorm._reference.backward import norm_backward
from freenorm._reference.forward import (
    Results,
    add,
    affine,
    as_rows,
    rounded,
    wide_dtype,
    without_autocast,
)

_Triple = tuple[Tensor, Tensor, Tensor]


def _through_attention(
    grad: Tensor, normed: Tensor, call: AttentionCall, kept: Kept, layout: Layout
) -> _Triple:
    """The gradients of the normed queries, of k and of v."""
    grad, q = layout.queries(grad), layout.queries(normed)
    k, v = layout.keys(call.k.to(q.dtype)), layout.keys(call.v.to(q.dtype))
    scores, grad_weights = product(q, k.mT) * call.scale, product(grad, v.mT)
    if kept.attended is not None and kept.log_sums is not None:
        by_token = kept.log_sums.view(normed.shape[-2], *normed.shape[:-2], 1).movedim(0, -2)
        weights = (scores / math.log(2) - layout.queries(by_token)).exp2()
        mean_grad = (grad * layout.queries(kept.attended)).sum(-1, keepdim=True)
        grad_scores = weights * (grad_weights - mean_grad)
    else:
        activation = ACTIVATIONS[call.activation]
        weights = activation.forward(scores)
        grad_scores = activation.backward(grad_weights, activation.saved(weights, scores))
    grad_scores = select(layout.visible, grad_scores) * call.scale

    def summed_over_queries(by_pair: Tensor, by_query: Tensor) -> Tensor:
        return layout.summed_like_k(torch.einsum("bhgqk,bhgqd->bhkd", by_pair, by_query))

    return (
        layout.like_q(product(grad_scores, k)),
        summed_over_queries(grad_scores, q),
        summed_over_queries(select(layout.visible, weights), grad),
    )


def _through_norm(
    grad: Tensor,
    normalized: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    subtracts_mean: bool,
    eps: float,
) -> _Triple:
    """The gradients of a norm's input, its gain and its bias."""
    wide = grad.dtype
    options = (subtracts_mean, eps, False, wide, None, wide, wide, None)
    found: Any = norm_backward(grad, normalized, None, rstd, True, weight, None, *options)
    return found[0], found[2], found[3]


def attention_backward(call: AttentionCall, grad: Tensor, kept: Kept, wanted: int) -> Results:
    wide, layout = wide_dtype(call.q.dtype), Layout(call)
    if call.is_wide():  # It kept nothing of its norms.
        kept = Kept(*attention_and_kept(call._replace(k=call.k.to(wide)), keeps=True)[1:])

    # Padding may hold anything. As zeros, it adds nothing to any gradient.
    def rows_of(tokens: Tensor) -> Tensor:
        return select(layout.is_token, as_rows(tokens.flatten(-2)).to(wide))

    def column_of(statistic: Tensor) -> Tensor:
        return select(layout.is_token, statistic[:, None])

    grad_output = grad_total = rows_of(grad)
    grad_pre_gain = grad_pre_bias = grad_post_gain = None
    if kept.normalized is not None and kept.post_rstd is not None:
        normalized, rstd = rows_of(kept.normalized), column_of(kept.post_rstd)
        grad_total, grad_post_gain, _ = _through_norm(
            grad_output, normalized, rstd, call.post_norm_weight, False, call.eps
        )

    rows = rows_of(call.q)
    if kept.pre_mean is not None:
        rows = rows - column_of(kept.pre_mean)
    if kept.pre_rstd is not None:
        rows = rows * column_of(kept.pre_rstd)
    normed = affine(rows, call.pre_norm_weight, call.pre_norm_bias, False).reshape(call.q.shape)

    with without_autocast(call.q.device):
        grad_q, grad_k, grad_v = _through_attention(
            grad_total.reshape(call.q.shape), normed, call, kept, layout
        )
    grad_q = add(rows_of(grad_q), grad_total if call.inner_residual else None)
    if kept.pre_rstd is not None:
        rstd = column_of(kept.pre_rstd)
        grad_q, grad_pre_gain, grad_pre_bias = _through_norm(
            grad_q, rows, rstd, call.pre_norm_weight, call.subtracts_mean, call.eps
        )
    grad_q = add(grad_q, grad_output if call.outer_residual else None)

    found = (grad_q, grad_k, grad_v, grad_pre_gain, grad_pre_bias, grad_post_gain)
    return tuple(
        None if like is None or each is None else rounded(each.reshape(like.shape), like.dtype)
        for each, like in zip(found, results_for(call, wanted), strict=True)
    )
