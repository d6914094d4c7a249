"""Every attention call as PyTorch operators: in fp32 or better, with the result rounded once."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from freenorm._attention import in_parts
from freenorm._attention.layout import Layout
from freenorm._attention.pairs import select
from freenorm._attention.stages import (
    Attention,
    AttentionGradDtypes,
    AttentionGrads,
    AttentionResults,
    NormAttention,
)
from freenorm._calls.arithmetic import rounded, widened
from freenorm._calls.autocast import without_autocast
from freenorm._calls.stages import Norm
from freenorm._calls.tracing import with_autograd


class _Values(NamedTuple):
    normed: Tensor
    attended: Tensor
    total: Tensor  # The post-norm's input.
    output: Tensor


def _norm(tokens: Tensor, is_token: Tensor | None, norm: Norm) -> Tensor:
    if not norm.is_present:
        return tokens
    # Padding may hold NaNs, or make them if eps is 0. They must reach no gradient.
    rows = norm.with_affine().apply(select(is_token, tokens.flatten(-2)))
    rows = norm.affine(rows if norm.weight is None else select(is_token, rows))
    return rows.reshape(tokens.shape)


def _values(q: Tensor, link: NormAttention, layout: Layout) -> _Values:
    is_token, dtype = layout.is_token, link.output_dtype(q)
    with without_autocast(q):
        q = widened(q)
        normed = _norm(q, is_token, link.pre_norm)
        attended = in_parts.attended(normed, layout)
        total = attended + normed if link.inner_residual else attended
        output = _norm(total, is_token, link.post_norm)
        output = (output + q if link.outer_residual else output).to(dtype)
        output = select(None if is_token is None else is_token[..., None], output)
        return _Values(normed, attended, total, output.contiguous())


def attention(q: Tensor, link: NormAttention, request: list[int], saves: bool) -> AttentionResults:
    k, v = link.attention[:2]
    layout = Layout(q, Attention(widened(k), widened(v), *link.attention[2:]))
    values = _values(q, link, layout)
    if not saves:
        return AttentionResults(values.output)
    saved: dict[str, Tensor | None] = {}
    if link.pre_norm.is_present and not link.is_wide(q):
        _, mean, rstd = link.pre_norm.normalized(widened(q).flatten(-2))
        saved.update(pre_mean=None if mean is None else mean.flatten(), pre_rstd=rstd.flatten())
    if link.post_norm.is_present and not link.is_wide(q):
        rows, _, rstd = link.post_norm.normalized(values.total.flatten(-2))
        saved.update(normalized=rounded(rows.view_as(q), q.dtype), post_rstd=rstd.flatten())
    if link.saves_attended(q):
        saved["attended"] = rounded(values.attended, link.attention.k.dtype)
    if link.attention.is_softmax:
        log_sums = in_parts.log_sums(values.normed, layout)
        saved["lse"] = log_sums.movedim(-2, 0).flatten() / math.log(2)
    return AttentionResults(values.output, **saved)


def gradients(
    q: Tensor, link: NormAttention, dtypes: AttentionGradDtypes, grad: Tensor
) -> AttentionGrads:
    """Runs the forward pass again, and lets autograd differentiate it."""
    is_differentiable = torch.is_grad_enabled()
    tensors: list[Any] = [q, *link.parameters()]
    wanted = [index for index, dtype in enumerate(dtypes) if dtype is not None]
    with torch.enable_grad():
        for index in wanted:  # A tensor that is both k and v must get each gradient once.
            it = tensors[index]
            tensors[index] = it.view_as(it) if is_differentiable else it.detach().requires_grad_()
        output: Any = attention(tensors[0], link.with_parameters(*tensors[1:]), [], False).output
    inputs = [tensors[index] for index in wanted]
    found = torch.autograd.grad(output, inputs, grad, create_graph=is_differentiable)
    return AttentionGrads._make(map(dict(zip(wanted, found, strict=True)).get, range(len(dtypes))))


def attention_backward(
    q: Tensor,
    link: NormAttention,
    dtypes: AttentionGradDtypes,
    grad: Tensor,
    saved: AttentionResults,
    request: list[int],
    deterministic: bool,
) -> AttentionGrads:
    with torch.no_grad(), with_autograd():
        found = gradients(q, link, dtypes, grad)
    return AttentionGrads._make(it if it is None else rounded(it, it.dtype) for it in found)
