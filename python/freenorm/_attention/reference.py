"""Every attention call as PyTorch operators: in fp32 or better, with the result rounded once."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from freenorm._attention.call import AttentionCall, Kept
from freenorm._attention.layout import Layout
from freenorm._calls.activations import ACTIVATIONS
from freenorm._reference.forward import (
    Results,
    affine,
    affine_norm,
    norm,
    rounded,
    wide_dtype,
    without_autocast,
)


class _Steps(NamedTuple):
    scores: Tensor
    attended: Tensor
    total: Tensor  # The post-norm's input.
    output: Tensor


def select(condition: Tensor | None, tensor: Tensor, otherwise: float = 0) -> Tensor:
    return tensor if condition is None else torch.where(condition, tensor, otherwise)


def product(by_query: Tensor, matrices: Tensor) -> Tensor:
    """`by_query @ matrices`, in which the heads of a group share a matrix without copying it."""
    return torch.einsum("bhgqi,bhij->bhgqj", by_query, matrices)


def _softmax(scores: Tensor, visible: Tensor | None) -> Tensor:
    if visible is None:
        return scores.softmax(-1)
    # A row of nothing but -inf would give NaNs.
    scores = select(visible.any(-1, keepdim=True), select(visible, scores, -torch.inf))
    return select(visible, scores.softmax(-1))


def _weights(scores: Tensor, visible: Tensor | None, call: AttentionCall) -> Tensor:
    if call.is_softmax:
        return _softmax(scores, visible)
    # Every activation is zero at zero.
    return ACTIVATIONS[call.activation].forward(select(visible, scores))


def _norm(
    tokens: Tensor,
    is_token: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    subtracts_mean: bool,
    eps: float,
) -> Tensor:
    # Padding may hold NaNs, or make them if eps is 0. They must reach no gradient.
    rows = select(is_token, tokens.flatten(-2))
    rows = affine_norm(rows, None, None, subtracts_mean, eps, False)
    rows = affine(rows if weight is None else select(is_token, rows), weight, bias, False)
    return rows.reshape(tokens.shape)


def _block(call: AttentionCall, layout: Layout) -> _Steps:
    wide, is_token = wide_dtype(call.q.dtype), layout.is_token
    with without_autocast(call.q.device):
        q = normed = call.q.to(wide)
        if call.has_pre_norm:
            normed = _norm(
                q, is_token, call.pre_norm_weight, call.pre_norm_bias, call.subtracts_mean, call.eps
            )
        scores = product(layout.queries(normed), layout.keys(call.k.to(wide)).mT) * call.scale
        attended = layout.like_q(
            product(_weights(scores, layout.visible, call), layout.keys(call.v.to(wide)))
        )
        output = total = attended + normed if call.inner_residual else attended
        if call.has_post_norm:
            output = _norm(total, is_token, call.post_norm_weight, None, False, call.eps)
        if call.outer_residual:
            output = output + q
        output = output.to(call.result_dtype())
        output = select(None if is_token is None else is_token[..., None], output)
        return _Steps(scores, attended, total, output.contiguous())


def attention(call: AttentionCall) -> Tensor:
    return _block(call, Layout(call)).output


def _kept(call: AttentionCall, layout: Layout, steps: _Steps) -> Kept:
    def of_norm(tokens: Tensor, subtracts_mean: bool, dtype: torch.dtype | None) -> Results:
        options = (subtracts_mean, call.eps, False, False, tokens.dtype, True, dtype)
        return norm(tokens.flatten(-2), None, None, None, *options)[2:]

    rows = pre_mean = pre_rstd = post_rstd = attended = log_sums = None
    if call.has_pre_norm and not call.is_wide():
        _, pre_mean, pre_rstd = of_norm(call.q, call.subtracts_mean, None)
    if call.has_post_norm and not call.is_wide():
        rows, _, post_rstd = of_norm(steps.total, False, call.q.dtype)
    if call.is_softmax or call.is_wide():
        attended = rounded(steps.attended, call.k.dtype)
    if call.is_softmax:
        by_query = select(layout.visible, steps.scores, -torch.inf).logsumexp(-1, keepdim=True)
        log_sums = layout.like_q(by_query).movedim(-2, 0).flatten() / math.log(2)
    normalized = None if rows is None else rows.view_as(steps.output)
    return Kept(normalized, pre_mean, pre_rstd, post_rstd, attended, log_sums)


def attention_and_kept(call: AttentionCall, keeps: bool = False) -> Results:
    """The operator `attention`."""
    layout = Layout(call)
    steps = _block(call, layout)
    return steps.output, *(_kept(call, layout, steps) if keeps else Kept())
