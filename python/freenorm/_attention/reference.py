"""Every attention call as PyTorch operators: in fp32 or better, with the result rounded once."""

from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from freenorm._activations import ACTIVATIONS
from freenorm._attention import jagged
from freenorm._attention.call import UNBOUNDED, AttentionCall, Variant
from freenorm._reference import Results, affine, affine_norm, norm, wide_dtype, without_autocast


class _Keys(NamedTuple):
    k: Tensor  # [batch, keys, heads, D]
    v: Tensor
    lengths: Tensor | None  # [batch], if some of the keys are padding.


def select(condition: Tensor | None, tensor: Tensor) -> Tensor:
    return tensor if condition is None else torch.where(condition, tensor, 0)


def _dense_keys(k: Tensor, v: Tensor, variant: Variant) -> _Keys:
    if variant.key_offsets is None:
        return _Keys(k, v, None)
    sequences = jagged.Sequences(variant.key_offsets, k.shape[0])
    index = sequences.row_index(
        sequences.range(sequences.count)[:, None], sequences.range(variant.max_keys)
    )
    lengths = sequences.lengths[:-1].clamp(max=variant.max_keys)
    return _Keys(jagged.take_once(k, index), jagged.take_once(v, index), lengths)


def _visible(from_end: Tensor, keys: _Keys, variant: Variant) -> Tensor | None:
    """Which pairs count. `from_end` is each query's position less its sequence's length."""
    count = keys.k.shape[1]
    key = torch.arange(count, device=from_end.device)
    key_from_end = key - (count if keys.lengths is None else keys.lengths.view(-1, 1, 1, 1, 1))
    conditions = [] if keys.lengths is None else [key_from_end < 0]
    if variant.has_window():
        distance = key_from_end - from_end[:, None, None, :, None]
        if variant.left != UNBOUNDED:
            conditions.append(distance >= -variant.left)
        if variant.right != UNBOUNDED:
            conditions.append(distance <= variant.right)
    return reduce(torch.logical_and, conditions) if conditions else None


def _softmax(scores: Tensor, visible: Tensor | None) -> Tensor:
    if visible is None:
        return scores.softmax(-1)
    # A row of nothing but -inf would give NaNs.
    scores = select(visible.any(-1, keepdim=True), torch.where(visible, scores, -torch.inf))
    return select(visible, scores.softmax(-1))


def _attend(
    q: Tensor, from_end: Tensor, keys: _Keys, call: AttentionCall, variant: Variant
) -> Tensor:
    batch, rows, heads, size = q.shape
    key_heads = keys.k.shape[2]
    grouped = q.reshape(batch, rows, key_heads, heads // key_heads, size)
    scores = torch.einsum("bqhgd,bkhd->bhgqk", grouped, keys.k) * call.scale
    visible = _visible(from_end, keys, variant)
    if variant.is_softmax:
        weights = _softmax(scores, visible)
    else:  # Every activation is zero at zero.
        weights = ACTIVATIONS[call.activation].forward(select(visible, scores))
    return torch.einsum("bhgqk,bkhd->bqhgd", weights, keys.v).flatten(2, 3)


def _attend_dense(q: Tensor, keys: _Keys, call: AttentionCall, variant: Variant) -> Tensor:
    from_end = torch.arange(-q.shape[1], 0, device=q.device)[None]
    return _attend(q.expand(keys.k.shape[0], -1, -1, -1), from_end, keys, call, variant)


def _attend_packed(
    q: Tensor, sequences: jagged.Sequences, keys: _Keys, call: AttentionCall, variant: Variant
) -> Tensor:
    chunks = jagged.cut(sequences)
    keys = _Keys(
        jagged.take(keys.k, chunks.sequence),
        jagged.take(keys.v, chunks.sequence),
        None if keys.lengths is None else jagged.take(keys.lengths, chunks.sequence),
    )
    from_end = chunks.position - sequences.lengths[chunks.sequence][:, None]
    attended = _attend(jagged.take_once(q, chunks.source), from_end, keys, call, variant)
    return jagged.take_once(attended.flatten(0, 1), chunks.place)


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


def _block(call: AttentionCall, variant: Variant) -> tuple[Tensor, Tensor]:
    """The output, and the post-norm's input."""
    wide = wide_dtype(call.q.dtype)
    with without_autocast(call.q.device):
        q = normed = call.q.to(wide)
        keys = _dense_keys(call.k.to(wide), call.v.to(wide), variant)
        sequences = None if call.offsets is None else jagged.Sequences(call.offsets, q.shape[0])
        is_token = None if sequences is None else sequences.owns_row()[:, None]
        if call.has_pre_norm:
            normed = _norm(
                q, is_token, call.pre_norm_weight, call.pre_norm_bias, call.subtracts_mean, call.eps
            )
        if sequences is None:
            total = _attend_dense(normed, keys, call, variant)
        else:
            total = _attend_packed(normed, sequences, keys, call, variant)
        if call.inner_residual:
            total = total + normed
        output = total
        if call.has_post_norm:
            output = _norm(total, is_token, call.post_norm_weight, None, False, call.eps)
        if call.outer_residual:
            output = output + q
        output = output.to(call.q.dtype)
        return select(None if is_token is None else is_token[..., None], output).contiguous(), total


def attention(call: AttentionCall, variant: Variant) -> Tensor:
    return _block(call, variant)[0]


def attention_and_kept(call: AttentionCall, keeps: bool = False) -> Results:
    """The operator `attention`."""

    def kept_of(tokens: Tensor, subtracts_mean: bool, dtype: torch.dtype | None) -> Results:
        options = (subtracts_mean, call.eps, False, False, tokens.dtype, True, dtype)
        return norm(tokens.flatten(-2), None, None, None, *options)[2:]

    output, total = _block(call, Variant())
    rows = pre_mean = pre_rstd = post_rstd = None
    if keeps and call.has_pre_norm:
        _, pre_mean, pre_rstd = kept_of(call.q, call.subtracts_mean, None)
    if keeps and call.has_post_norm:
        rows, _, post_rstd = kept_of(total, False, call.q.dtype)
    return output, None if rows is None else rows.view_as(output), pre_mean, pre_rstd, post_rstd
