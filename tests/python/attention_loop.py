"""Attention as a user would write it. It is the tests' baseline and, in fp64, their truth."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from gradient_support import KINKS
from support import ACTIVATIONS, map_tensors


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
    return mask.triu(keys - queries - left) if left >= 0 else mask


def _attend(q, k, v, call):
    group = q.shape[-2] // k.shape[-2]
    k, v = (each.repeat_interleave(group, -2).transpose(-2, -3) for each in (k, v))
    q = q.transpose(-2, -3)
    scale = call.get("scale", q.shape[-1] ** -0.5)
    mask = _mask(q.shape[-2], k.shape[-2], call)
    activation = call.get("activation", "gelu_tanh")
    if activation == "softmax" and mask.numel() > 0:
        sees = mask.any(-1, keepdim=True)
        with sdpa_kernel(SDPBackend.MATH):
            output = F.scaled_dot_product_attention(q, k, v, mask | ~sees, scale=scale) * sees
    else:
        weights = ACTIVATIONS[None if activation == "softmax" else activation](q @ k.mT * scale)
        output = (weights * mask) @ v
    return output.transpose(-2, -3)


def _block(q, k, v, call):
    normed = _norm(q, call, "pre_norm")
    total = _attend(normed, k, v, call)
    total = _norm(total + normed if call.get("inner_residual") else total, call, "post_norm")
    return total + q if call.get("outer_residual") else total


def _sequences(tensor, offsets):
    if offsets is None:
        return tensor.unbind()
    ends = [0, *offsets.long().tolist(), len(tensor)]
    return tensor.split([end - start for start, end in pairwise(ends)])[1:-1]


def unfused(call):
    """What a user would write, in the call's dtype: one sequence at a time, or a dense batch."""
    q, offsets, key_offsets = call["q"], call.get("cu_seqlens_q"), call.get("cu_seqlens_k")
    if offsets is None and key_offsets is None:
        return (_block(q.expand(len(call["k"]), -1, -1, -1), call["k"], call["v"], call),)
    ks, vs = _sequences(call["k"], key_offsets), _sequences(call["v"], key_offsets)
    qs = _sequences(q.expand(len(ks), -1, -1, -1) if offsets is None else q, offsets)
    outputs = [_block(*each, call) for each in zip(qs, ks, vs, strict=True)]
    if offsets is None:
        return (torch.stack(outputs),)
    before, after = q[: int(offsets[0])], q[int(offsets[-1]) :]
    return (torch.cat([torch.zeros_like(before), *outputs, torch.zeros_like(after)]),)


def exact(call):
    return unfused(map_tensors(torch.Tensor.double, call))


def is_near_a_kink(call):
    """Which tokens have a score that rounding n, or the score itself, might move across one."""
    q, offsets, wide = call["q"], call.get("cu_seqlens_q"), map_tensors(torch.Tensor.double, call)
    is_near = torch.zeros(q.shape[:-2], dtype=torch.bool, device=q.device)
    normed = _norm(wide["q"], wide, "pre_norm")
    rounding = _norm(q, call, "pre_norm") - normed
    parts = [_sequences(each, offsets) for each in (is_near, normed, rounding)]
    keys = wide["k"] * call.get("scale", q.shape[-1] ** -0.5)
    for kink in KINKS.get(call.get("activation"), []):
        margin = (abs(kink) + 1 / 16) * torch.finfo(q.dtype).eps
        for found, *rows, k in zip(*parts, keys, strict=True):
            scores, moved = (torch.einsum("qhd,khd->qhk", each, k) for each in rows)
            found |= ((scores - kink).abs() < 2 * moved.abs() + margin).flatten(1).any(1)
    return is_near
