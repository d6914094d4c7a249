"""Builds attention calls, runs them on a chosen path, and compares the results with a plain loop.

A call is a dictionary of keyword arguments. It is `flash_norm_attention`'s if it has a `pre_norm`.
"""

from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import freenorm
from freenorm import _library
from gradient_support import assert_gradients_accurate, gradients
from support import (
    ACTIVATIONS,
    Path,
    assert_accurate,
    map_tensors,
    on_hopper,
    poison_free_memory,
)

AFFINE = ("pre_norm_weight", "pre_norm_bias", "post_norm_weight")
TENSORS = ("q", "k", "v", *AFFINE)
LENGTHS = (70, 0, 1, 130)
BLOCK = {"pre_norm": "layer", "post_norm": "rms", "inner_residual": True, "outer_residual": True}


def function_of(call):
    return freenorm.flash_norm_attention if "pre_norm" in call else freenorm.gdpa


def run(call):
    return (function_of(call)(**call),)


def explain(call):
    return freenorm.explain(function_of(call), **call)


@dataclass(frozen=True)
class AttentionPath(Path):
    def for_call(self, call):
        """A transport can be forced only where heads have statistics to exchange."""
        exchanges = call["q"].shape[-2] > 1 and (call.get("pre_norm") or call.get("post_norm"))
        is_transport = self.name in ("cluster", "global")
        return replace(self, name="one_tile") if is_transport and not exchanges else self

    def run(self, call):
        if self.device == "cuda":
            poison_free_memory()
        with self.for_call(call).forced():
            return run(call)

    def check(self, call):
        results = self.run(call)
        assert_matches(results, call)
        return results[0]

    def gradients(self, call, upstream, wanted=TENSORS):
        return gradients(self.run, call, [upstream], wanted)

    def check_gradients(self, call, wanted=TENSORS):
        upstream = upstream_for(call)
        grads = self.gradients(call, upstream, wanted)
        assert_gradients_accurate(grads, call, [upstream], wanted, unfused)
        return grads


CPU = pytest.param(AttentionPath("cpu"), id="cpu")
UNFUSED = pytest.param(AttentionPath("unfused"), id="unfused", marks=pytest.mark.gpu)
FUSED = on_hopper(AttentionPath("fused"), "fused")
TRANSPORTS = [on_hopper(AttentionPath(name), name) for name in ("cluster", "global")]


def on_paths(*paths):
    return pytest.mark.parametrize("path", paths)


def pretend_hopper(monkeypatch):
    """Sends what the kernel would take to the operator, which has a CPU kernel too."""
    monkeypatch.setattr(_library, "obstacle", lambda x, dtype: None)
    monkeypatch.setattr(_library, "hopper_sm_count", lambda x: 132)


def offsets_of(lengths, device, first=0):
    return torch.tensor(list(accumulate(lengths, initial=first)), dtype=torch.int32, device=device)


def make_call(
    device,
    lengths=LENGTHS,
    *,
    dense=None,
    padding=(0, 0),
    heads=2,
    key_heads=None,
    keys=128,
    size=128,
    dtype=torch.bfloat16,
    affine=(),
    affine_dtype=None,
    block=BLOCK,
    **options,
):
    """q is packed with `padding` rows before and after, unless `dense` gives its (B, L).

    `keys` is a number, or the lengths of jagged keys. With `block={}` the call is `gdpa`'s.
    """

    def normal(*shape, mean=0.0, std=1.0, dtype=dtype):
        return (torch.randn(shape, device=device) * std + mean).to(dtype)

    call = block | options
    if dense:
        rows, batch = dense, dense[0]
    else:
        rows, batch = (sum(lengths) + sum(padding),), len(lengths)
        call["cu_seqlens_q"] = offsets_of(lengths, device, padding[0])
    if isinstance(keys, int):
        key_rows, most = (batch, keys), keys
    else:
        key_rows, most = (sum(keys) + sum(padding),), max(keys, default=0)
        call |= {"cu_seqlens_k": offsets_of(keys, device, padding[0]), "max_seqlen_k": most}
    # Each head has its own mean, so a norm over fewer than all of them is wrong.
    means = torch.linspace(-0.5, 1, heads, device=device)[:, None]
    call["q"] = normal(*rows, heads, size, mean=means)
    call["k"] = normal(*key_rows, key_heads or heads, size)
    # Keeps the attention as small as the residuals, so that none of the three hides another.
    call["v"] = normal(*key_rows, key_heads or heads, size, std=max(most, 1) ** -0.5)
    for name in affine:
        call[name] = normal(heads * size, mean=0.75, std=0.5, dtype=affine_dtype or dtype)
    return call


def nested(rows, offsets, **lengths):
    return torch.nested.nested_tensor_from_jagged(rows, offsets, **lengths)


def without(call, *names):
    return {name: value for name, value in call.items() if name not in names}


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
    return [tensor[start:end] for start, end in pairwise(offsets.long().tolist())]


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


def assert_matches(results, call):
    assert_accurate(results, exact(call), unfused(call))


def upstream_for(call):
    """Correlated with the post-norm's output: noise would hide the terms that correct for it."""
    (output,) = unfused(call | {"outer_residual": False})
    return output + 0.5 + torch.randn_like(output)
