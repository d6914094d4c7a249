"""The operator `attention_backward` as PyTorch operators, from what the forward pass kept."""

from typing import Any

from torch import Tensor

from freenorm._activations import ACTIVATIONS
from freenorm._attention import jagged
from freenorm._attention.call import AttentionCall, Kept, results_for
from freenorm._attention.reference import select
from freenorm._reference import Results, add, affine, as_rows, rounded, wide_dtype, without_autocast
from freenorm._reference_backward import norm_backward

_Triple = tuple[Tensor, Tensor, Tensor]


def _dense(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, call: AttentionCall) -> _Triple:
    """The gradients of q, k and v in the attention alone."""
    grad, q, k, v = (each.transpose(1, 2) for each in (grad, q, k, v))
    activation = ACTIVATIONS[call.activation]
    scores = q @ k.mT * call.scale
    weights = activation.forward(scores)
    grad_scores = activation.backward(grad @ v.mT, activation.saved(weights, scores)) * call.scale
    return (
        (grad_scores @ k).transpose(1, 2),
        (grad_scores.mT @ q).transpose(1, 2),
        (weights.mT @ grad).transpose(1, 2),
    )


def _packed(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, call: AttentionCall, sequences: jagged.Sequences
) -> _Triple:
    chunks = jagged.cut(sequences)
    grad_q, grad_k, grad_v = _dense(
        jagged.take_once(grad, chunks.source),
        jagged.take_once(q, chunks.source),
        jagged.take(k, chunks.sequence),
        jagged.take(v, chunks.sequence),
        call,
    )

    def by_sequence(parts: Tensor) -> Tensor:
        totals = parts.new_zeros(sequences.count + 1, *parts.shape[1:])
        return totals.index_add(0, chunks.sequence, parts)[:-1]

    grad_q = jagged.take_once(grad_q.flatten(0, 1), chunks.place)
    return grad_q, by_sequence(grad_k), by_sequence(grad_v)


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
    wide = wide_dtype(call.q.dtype)
    sequences = None if call.offsets is None else jagged.Sequences(call.offsets, call.q.shape[0])
    is_token = None if sequences is None else sequences.owns_row()[:, None]

    # Padding may hold anything. As zeros, it adds nothing to any gradient.
    def rows_of(tokens: Tensor) -> Tensor:
        return select(is_token, as_rows(tokens.flatten(-2)).to(wide))

    def column_of(statistic: Tensor) -> Tensor:
        return select(is_token, statistic[:, None])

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

    inputs = (grad_total.reshape(call.q.shape), normed, call.k.to(wide), call.v.to(wide), call)
    with without_autocast(call.q.device):
        grad_q, grad_k, grad_v = (
            _dense(*inputs) if sequences is None else _packed(*inputs, sequences)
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
