"""Attention, alone or between two norms."""

from typing import Literal

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor

from freenorm._attention.call import AttentionCall
from freenorm._attention.checks import checked_attention, checked_norm
from freenorm._attention.mask import ReducedMask, blocks_of, compact
from freenorm._attention.stages import NormAttention
from freenorm._calls.activations import ActivationName
from freenorm._calls.checks import NormKind, flag
from freenorm._calls.operation import Call, operation
from freenorm._functional.with_sdpa import or_with_sdpa


def reduce_mask(mask: Tensor) -> ReducedMask:
    """Finds a boolean mask's empty, full and partial blocks once, for several calls of attention.

    The mask must not change while the result is in use.
    """
    whole = compact(mask)
    return ReducedMask(whole, blocks_of(whole))


@operation
def gdpa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_k: int | None = None,
    activation: ActivationName | Literal["softmax"] | None = "gelu_tanh",
    scale: float | None = None,
    causal: bool = False,
    window: tuple[int, int] | None = None,
    mask: Tensor | ReducedMask | None = None,
    dropout: float = 0.0,
) -> Call[Tensor]:
    """Computes `activation(scale * q @ k.T) @ v` for each sequence and head.

    Args:
        q: `[B, L, H, D]`, or `[tokens, H, D]` with `cu_seqlens_q`, or a jagged nested tensor. A
            dense `q` of batch 1 is shared by all sequences of keys.
        k: `[B, L_k, H_k, D]`, or `[tokens_k, H_k, D]` with `cu_seqlens_k`, or a jagged nested
            tensor. `H_k` divides `H`, and consecutive heads of `q` share one of `k`.
        v: Like `k`.
        cu_seqlens_q: `[B + 1]` offsets into `q`, int32 or int64, on its device.
        cu_seqlens_k: Such offsets into `k` and `v`.
        max_seqlen_k: For jagged keys, an optional bound on the length of a sequence. No result
            depends on it. It sizes a large unfused call that a CUDA graph captures.
        activation: An elementwise one, None, or `"softmax"`.
        scale: `D ** -0.5` unless given.
        causal: A query sees no later key. Its sequence and the keys are aligned at their ends.
        window: A query sees `(left, right)` keys around its own, as `causal` aligns it. -1 is all.
        mask: Booleans that broadcast to `[B, H, L, L_k]`, true where a query sees a key, or what
            `reduce_mask` made of them. It goes with `causal` and `window`, but needs dense tensors.
        dropout: The probability that a result of the activation is zeroed.

    Returns:
        A tensor like `q`, with batch `B`. A query that sees no key gets zeros, and so does a row
        that lies in no sequence. Under autocast it has the dtype of the region.
    """
    # Compiled code never writes in place to what is saved, so the output needs no copy there.
    is_functional = torch.compiler.is_dynamo_compiling() or type(q) is FunctionalTensor
    is_functional = is_functional and not torch.compiler.is_exporting()
    operands, attention = checked_attention(
        q,
        k,
        v,
        cu_seqlens_q,
        cu_seqlens_k,
        max_seqlen_k,
        activation,
        scale,
        window,
        causal=causal,
        mask=mask,
        dropout=dropout,
        saves_output=is_functional,
    )
    return or_with_sdpa(AttentionCall(q, operands, NormAttention(attention)))


@operation
def flash_norm_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_k: int | None = None,
    activation: ActivationName | Literal["softmax"] | None = "gelu_tanh",
    scale: float | None = None,
    causal: bool = False,
    window: tuple[int, int] | None = None,
    mask: Tensor | ReducedMask | None = None,
    dropout: float = 0.0,
    eps: float = 1e-5,
    pre_norm: NormKind | None = "layer",
    pre_norm_weight: Tensor | None = None,
    pre_norm_bias: Tensor | None = None,
    post_norm: Literal["rms"] | None = "rms",
    post_norm_weight: Tensor | None = None,
    inner_residual: bool = True,
    outer_residual: bool = True,
) -> Call[Tensor]:
    """Computes `n = pre_norm(q)` and `post_norm(gdpa(n, k, v) + n) + q`.

    Both norms span all heads of a token. The arguments up to `dropout` are those of `gdpa`.

    Args:
        eps: Added to the variance, or to the mean square, in both norms.
        pre_norm: `"layer"`, `"rms"`, or None for `n = q`.
        pre_norm_weight: `[H * D]`, the gain.
        pre_norm_bias: `[H * D]`, added after the gain.
        post_norm: `"rms"` or None.
        post_norm_weight: `[H * D]`, the gain.
        inner_residual: Add `n` before the post-norm.
        outer_residual: Add `q` after it.

    Returns:
        A tensor like `q`, with batch `B`. A row that lies in no sequence is zero. Under autocast it
        has the dtype of the region, which a residual promotes with that of `q`. So an fp32
        residual stream stays in fp32.
    """
    operands, attention = checked_attention(
        q,
        k,
        v,
        cu_seqlens_q,
        cu_seqlens_k,
        max_seqlen_k,
        activation,
        scale,
        window,
        causal=causal,
        mask=mask,
        dropout=dropout,
    )
    pre_kinds, post_kinds = ("layer", "rms", None), ("rms", None)
    link = NormAttention(
        attention,
        checked_norm(
            operands, "pre_norm", pre_norm, pre_kinds, pre_norm_weight, pre_norm_bias, eps
        ),
        checked_norm(operands, "post_norm", post_norm, post_kinds, post_norm_weight, None, eps),
        inner_residual=flag("inner_residual", inner_residual),
        outer_residual=flag("outer_residual", outer_residual),
    )
    return or_with_sdpa(AttentionCall(q, operands, link))
