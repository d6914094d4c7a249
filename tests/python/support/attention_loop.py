"""Attention as a user would write it. It is the tests' baseline and, in fp64, their truth."""

from itertools import pairwise

import torch

from freenorm._calls.dropout import philox
from support.baselines import ACTIVATIONS
from support.calls import map_tensors
from support.gradients import KINKS

SEED = -0x0123456789ABCDEF  # A test of dropout makes every call draw this.


def _norm(tokens, call, name):
    if call.get(name) is None:
        return tokens
    rows = tokens.flatten(-2).to(torch.promote_types(tokens.dtype, torch.float32))
    if call[name] == "layer":
        rows = rows - rows.mean(-1, keepdim=True)
    rows = rows / (rows.square().mean(-1, keepdim=True) + call.get("eps", 1e-5)).sqrt()
    rows = rows * call.get(f"{name}_weight", 1) + call.get(f"{name}_bias", 0)
    return rows.to(tokens.dtype).reshape(tokens.shape)


def _mask(queries, keys, call):
    left, right = call.get("window") or (-1, -1)
    mask = torch.ones(queries, keys, dtype=torch.bool, device=call["q"].device)
    if call.get("causal"):
        mask = mask.tril(keys - queries)
    if right >= 0:
        mask = mask.tril(keys - queries + right)
    mask = mask.triu(keys - queries - left) if left >= 0 else mask
    return mask if call.get("mask") is None else mask & call["mask"].bool()


def _is_kept(scores, call):
    """Spells out the rule of include/freenorm/attention.h."""
    *batch, heads, queries, keys = scores.shape
    first_tokens = (
        torch.arange(batch[0]) * queries if batch else torch.tensor([call["first_token"]])
    )
    axes = first_tokens, torch.arange(heads), torch.arange(-queries, 0), torch.arange(-keys, 0)
    token, head, i, j = torch.meshgrid(*(each.to(scores.device) for each in axes), indexing="ij")
    words = philox([head, (i & ~8) % 2**32, token, (j & ~9) % 2**32], torch.tensor(SEED))
    numbers = torch.stack([half for word in words for half in (word % 2**16, word // 2**16)], -1)
    own = numbers.gather(-1, ((j & 8) // 2 + (i & 8) // 4 + (j & 1))[..., None])
    return own.view(scores.shape) >= round(call["dropout"] * 2**16)


def _by_head(tokens, call):
    """`[..., H, tokens, D]`, with a copy of a grouped head for each head of q."""
    return tokens.repeat_interleave(call["q"].shape[-2] // tokens.shape[-2], -2).transpose(-2, -3)


def _scores(q, k, call):
    return q.transpose(-2, -3) @ _by_head(k, call).mT * call.get("scale", q.shape[-1] ** -0.5)


def _attend(q, k, v, call):
    scores = _scores(q, k, call)
    mask = _mask(*scores.shape[-2:], call)
    activation = call.get("activation", "gelu_tanh")
    if activation == "softmax":
        weights = scores.masked_fill(~mask & mask.any(-1, keepdim=True), -torch.inf).softmax(-1)
    else:
        weights = ACTIVATIONS[activation](scores)
    if rate := call.get("dropout"):
        weights = weights * _is_kept(scores, call) * (1 / (1 - rate) if rate < 1 else 0)
    return ((weights * mask) @ _by_head(v, call)).transpose(-2, -3)


def _block(q, k, v, call):
    normed = _norm(q, call, "pre_norm")
    total = _attend(normed, k, v, call)
    total = _norm(total + normed if call.get("inner_residual") else total, call, "post_norm")
    return total + q if call.get("outer_residual") else total


def sequences(tensor, offsets):
    if offsets is None:
        return tensor.unbind()
    ends = [0, *offsets.long().tolist(), len(tensor)]
    return tensor.split([end - start for start, end in pairwise(ends)])[1:-1]


def _for_each_sequence(function, call):
    """Joins the results of `function(q, k, v, call)`, with zeros in the rows of no sequence."""
    q, offsets, key_offsets = call["q"], call.get("cu_seqlens_q"), call.get("cu_seqlens_k")
    if offsets is None and key_offsets is None:
        return function(q.expand(len(call["k"]), -1, -1, -1), call["k"], call["v"], call)
    ks, vs = sequences(call["k"], key_offsets), sequences(call["v"], key_offsets)
    qs = sequences(q.expand(len(ks), -1, -1, -1) if offsets is None else q, offsets)
    firsts = (
        [q.shape[1] * index for index in range(len(qs))] if offsets is None else offsets.tolist()
    )
    calls = [call | {"first_token": int(first)} for first in firsts[: len(qs)]]
    results = [function(*each) for each in zip(qs, ks, vs, calls, strict=True)]
    if offsets is None:
        return torch.stack(results)
    before, after = q[: int(offsets[0])], q[int(offsets[-1]) :]
    return torch.cat([torch.zeros_like(before), *results, torch.zeros_like(after)])


def unfused(call):
    """What a user would write, in the call's dtype: one sequence at a time, or a dense batch."""
    return (_for_each_sequence(_block, call),)


def exact(call):
    return unfused(map_tensors(torch.Tensor.double, call))


def is_near_a_kink(call):
    """Which tokens have a score that rounding n, or the score itself, might move across one."""
    dtype = call["q"].dtype

    def ones_in_such_tokens(q, k, _, wide):
        normed = _norm(q, wide, "pre_norm")
        rounding = _norm(q.to(dtype), call, "pre_norm") - normed
        scores, moved = _scores(normed, k, call), _scores(rounding, k, call)
        is_near = torch.zeros_like(scores, dtype=torch.bool)
        for kink in KINKS.get(call.get("activation"), []):
            margin = (abs(kink) + 1 / 16) * torch.finfo(dtype).eps
            is_near |= (scores - kink).abs() < 2 * moved.abs() + margin
        is_near &= _mask(*scores.shape[-2:], call)
        return is_near.any(-1).any(-2)[..., None, None].expand_as(q).to(q.dtype)

    wide = map_tensors(torch.Tensor.double, call)
    return _for_each_sequence(ones_in_such_tokens, wide)[..., 0, 0].bool()
