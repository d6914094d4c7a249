"""Softmax by `scaled_dot_product_attention` (SDPA): where it means the same, where it is faster.

benchmarks/sdpa.py has the times behind these rules.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from freenorm._attention import reference
from freenorm._attention.stages import UNBOUNDED, Attention, AttentionGradDtypes, NormAttention
from freenorm._calls.tracing import is_known, is_traced, is_transformed

LARGEST_HOPPER_HEAD = 128
_TILE_ROWS = 128  # A CTA has this many queries going forward, and as many keys going backward.
FEWEST_QUERIES = 64
_MOST_DECODED_QUERIES = 16  # With one query, the heads that share their keys count as queries.
_DECODED_HEAD_SIZES = (64, 128)  # The decode kernel pads any other size to one of these.
# With more heads of keys than this, and keys this long, SDPA shares them out more evenly.
_MOST_DECODED_HEADS, _SHORTEST_TO_SHARE_OUT = 128, 1024
# A side this long is worth splitting among SMs. Going backward, each head of a group counts.
_SHORTEST_TO_SPLIT = 2048
_SMALLEST_GROUP_TO_SPLIT = 4
# With a mask, Hopper's kernels win once most SMs have a tile, and with none only once each SM has
# several.
_FEWEST_TILES_WITH_A_MASK, _FEWEST_TILES = 96, 512
# Shorter sequences give a CTA too little work for each tile that it starts.
_SHORTEST_WITH_A_MASK, _SHORTEST = 129, 192
_SHORTEST_FORWARD_ALONE = 2048  # A bare forward pass wins only from here on, and with whole heads.
_FEWEST_KEYS_BETWEEN_NORMS = 512  # With fewer, the portable kernel gains more on the norms.
_CHUNK = 8


def _tiles(shape: Sequence[int]) -> int:
    batch, length, heads, _ = shape
    return batch * heads * ((length + _TILE_ROWS - 1) // _TILE_ROWS)


def _why_faster_than_decoding(q: Sequence[int], k: Sequence[int], masks: bool) -> str | None:
    if is_known(q[1] == 1):
        if is_known(q[2] > _MOST_DECODED_QUERIES * k[2]):
            return "SDPA decodes faster where so many heads share their keys"
        has_many_heads = is_known(k[0] * k[2] > _MOST_DECODED_HEADS)
        if has_many_heads and is_known(k[1] >= _SHORTEST_TO_SHARE_OUT) and not masks:
            return "SDPA decodes as fast or faster with more heads of keys than SMs"
    return None if q[3] in _DECODED_HEAD_SIZES else "SDPA decodes faster at this head size"


def _stays_whole_going_backward(q: Sequence[int], k: Sequence[int]) -> bool:
    """Once most SMs have a tile, only large groups of heads are worth the memory of a split."""
    is_short = is_known(q[1] * q[2] < _SHORTEST_TO_SPLIT * k[2])
    is_full = is_known(_tiles(k) >= _FEWEST_TILES_WITH_A_MASK)
    return is_short or (is_full and is_known(q[2] < _SMALLEST_GROUP_TO_SPLIT * k[2]))


def why_faster_than_hopper(
    q: Sequence[int], k: Sequence[int], *, trains: bool, masks: bool, drops: bool, has_norms: bool
) -> str | None:
    """Takes shapes. It puts no guard on a symbolic size, which then speaks for our kernels."""
    shortest = _SHORTEST_WITH_A_MASK if masks else _SHORTEST
    fewest = _FEWEST_TILES_WITH_A_MASK if masks else _FEWEST_TILES
    if is_known(q[1] <= _MOST_DECODED_QUERIES) and not (trains or drops or has_norms):
        return _why_faster_than_decoding(q, k, masks)
    if is_known(_tiles(q) < _FEWEST_TILES_WITH_A_MASK) and is_known(k[1] >= _SHORTEST_TO_SPLIT):
        return None
    if is_known(q[1] < FEWEST_QUERIES):
        return "SDPA is faster with so few queries"
    if not has_norms and is_known(q[1] < shortest) and is_known(k[1] < shortest):
        return "SDPA is faster with such short sequences"
    if is_known(_tiles(q) < fewest):
        return "SDPA is faster with too few queries to fill the GPU"
    if trains and is_known(_tiles(k) < fewest) and _stays_whole_going_backward(q, k):
        return "SDPA's backward pass is faster with so few keys, or so few heads of them"
    is_ours_alone = q[3] == LARGEST_HOPPER_HEAD and not is_known(q[1] < _SHORTEST_FORWARD_ALONE)
    if not (masks or trains or has_norms or drops or is_ours_alone):
        return "SDPA's forward pass is faster where there is no mask and no dropout"
    return None


def why_faster_than_portable(k: Sequence[int], *, has_norms: bool) -> str | None:
    if has_norms and not is_known(k[1] >= _FEWEST_KEYS_BETWEEN_NORMS):
        return None
    return "SDPA is faster than the portable kernels"


def _is_aligned(x: Tensor) -> bool:
    """A compiler sees to the address."""
    is_even = all(is_known(stride % _CHUNK == 0) for stride in x.stride()[:-1])
    is_even = is_even and is_known(x.stride(-1) == 1)
    return is_even and (is_traced() or is_known(x.storage_offset() % _CHUNK == 0))


def _is_causal(q: Tensor, attention: Attention) -> bool:
    return attention.right == 0 and not is_known(q.shape[1] == 1)


def _has_groups(q: Tensor, attention: Attention) -> bool:
    return not is_known(q.shape[2] == attention.k.shape[2])


def means_the_same(q: Tensor, attention: Attention) -> bool:
    """SDPA draws other masks for dropout, and aligns a causal mask at the start.

    It must also have a kernel that does not store the scores.
    """
    k, v = attention[:2]
    is_plain = attention.is_softmax and attention.mask is None and attention.dropout.rate == 0
    if not is_plain or q.dim() != 4 or k.dim() != 4 or q.dtype != k.dtype or is_transformed():
        return False
    if attention.left != UNBOUNDED or attention.right not in (UNBOUNDED, 0):
        return False
    is_causal = _is_causal(q, attention)
    if is_causal and not is_known(q.shape[1] == k.shape[1]):
        return False
    if not (is_known(attention.scale > 0) and is_known(q.shape[0] == k.shape[0])):
        return False
    if q.numel() == 0 or k.numel() == 0 or not all(_is_aligned(each) for each in (q, k, v)):
        return False
    # On some GPUs these head sizes train only by the kernel that takes no groups of heads.
    is_awkward = _has_groups(q, attention) and is_known(q.shape[3] > 192)
    if is_awkward and q.shape[3] <= 224:
        return False
    return is_traced() or torch._C._get_flash_sdp_enabled()  # Dynamo cannot read the flag.


class FreenormAfterSdpa(torch.autograd.Function):
    """Gives what SDPA does not: a result that may be written, and higher derivatives."""

    @staticmethod
    def forward(ctx: Any, attended: Tensor, q: Tensor, k: Tensor, v: Tensor, options: Any) -> Any:
        ctx.save_for_backward(q, k, v)
        ctx.options = options
        return attended.clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        (grad,) = grads
        if not (torch.is_grad_enabled() or torch._C._functorch.is_legacy_batchedtensor(grad)):
            # PyTorch 2.11 gives wrong gradients if their strides differ from an earlier call's.
            is_usual = grad.is_contiguous() and _is_aligned(grad)
            usual = grad if is_usual else grad.clone(memory_format=torch.contiguous_format)
            return usual, None, None, None, None
        q, k, v = ctx.saved_tensors
        of_q, of_k, of_v = (q.dtype if it else None for it in ctx.needs_input_grad[1:4])
        dtypes = AttentionGradDtypes(of_q, of_k, of_v, None, None, None)
        link = NormAttention(Attention(k, v, *ctx.options))
        # SDPA's backward pass runs in any case, and cuDNN's does not expect an absent gradient.
        zeros = torch.zeros(grad.shape, dtype=grad.dtype, device=grad.device)
        return zeros, *reference.gradients(q, link, dtypes, grad)[:3], None


def attended(q: Tensor, attention: Attention) -> Tensor:
    heads_first: list[Any] = [each.transpose(1, 2) for each in (q, *attention[:2])]
    query, key, value = heads_first
    output = F.scaled_dot_product_attention(
        query,
        key,
        value,
        is_causal=_is_causal(q, attention),
        scale=attention.scale,
        enable_gqa=_has_groups(q, attention),
    ).transpose(1, 2)
    if is_traced() or not output.requires_grad:
        return output.contiguous()
    for each in heads_first:
        if each.requires_grad:
            each.register_hook(Tensor.detach)  # SDPA's gradients cannot be differentiated.
    result: Tensor = FreenormAfterSdpa.apply(output, q, *attention[:2], attention[2:])
    return result
