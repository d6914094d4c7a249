"""What tracers and counters are told of attention's operators: their results and their FLOPs."""

from math import prod
from typing import Any

import torch
from torch import Tensor

from freenorm._attention.stages import AttentionGrads, AttentionResults, NormAttention
from freenorm._calls.arithmetic import wide_dtype
from freenorm._ops.operators import Shape


def forward_shapes(q: Tensor, link: NormAttention, _: list[int], saves: bool) -> AttentionResults:
    tokens, wide, is_wide = prod(q.shape[:-2]), wide_dtype(q.dtype), link.is_wide(q)

    def saved(is_needed: bool, shape: Shape, dtype: torch.dtype) -> Tensor | None:
        return q.new_empty(shape, dtype=dtype) if saves and is_needed else None

    pre_norm = link.pre_norm.is_present and not is_wide
    post_norm = link.post_norm.is_present and not is_wide
    return AttentionResults(
        output=q.new_empty(q.shape, dtype=link.output_dtype(q)),
        normalized=saved(post_norm, q.shape, q.dtype),
        pre_mean=saved(pre_norm and link.pre_norm.subtracts_mean, [tokens], wide),
        pre_rstd=saved(pre_norm, [tokens], wide),
        post_rstd=saved(post_norm, [tokens], wide),
        attended=saved(link.saves_attended(q), q.shape, link.attention.k.dtype),
        lse=saved(link.attention.is_softmax, [q.shape[-2] * tokens], wide),
    )


def backward_shapes(q: Tensor, link: NormAttention, dtypes: Any, *_: object) -> AttentionGrads:
    pairs: Any = zip((q, *link.parameters()), dtypes, strict=True)
    return AttentionGrads._make(dtype and like.new_empty(like.shape) for like, dtype in pairs)


def _product_flops(q: Shape, link: Any) -> int:
    """Every element of q meets every key of its sequence. As in PyTorch, masks save nothing.

    Only shapes are known, so jagged keys count as evenly spread over the sequences.
    """
    k: Shape = link.attention.k
    if link.attention.key_offsets is None:
        return 2 * prod(q) * k[1]
    sequences: int = link.attention.key_offsets[0] - 1
    return 2 * prod(q) * k[0] // sequences if sequences else 0


def forward_flops(q: Shape, link: Any, *_: object) -> int:
    return 2 * _product_flops(q, link)


def backward_flops(q: Shape, link: Any, dtypes: Any, *_: object) -> int:
    for_n = dtypes.q or dtypes.pre_gain or dtypes.pre_shift
    # Who needs the scores again, their gradient, and each of the three last products.
    users = (for_n or dtypes.k or dtypes.v, for_n or dtypes.k, for_n, dtypes.k, dtypes.v)
    return sum(each is not None for each in users) * _product_flops(q, link)
