"""Chooses between the kernel and PyTorch's operators."""

from typing import Any

from torch import Tensor

from freenorm import _library, _plan
from freenorm._attention import backward, checks, operator, reference
from freenorm._attention.call import AttentionCall, Variant

HEAD_SIZE = 128
MAX_KEYS = 128
MAX_HEADS = 16


def _call_obstacle(call: AttentionCall, variant: Variant) -> str | None:
    q, k = call.q, call.k
    if variant.is_softmax:
        return "the kernel takes only elementwise activations, and softmax is not one"
    if variant.has_window():
        return "the kernel has no causal or window mask"
    if variant.key_offsets is not None:
        return "the kernel takes only dense keys, and these are jagged"
    if call.offsets is None and q.shape[0] != k.shape[0]:
        return "the kernel takes no q that is shared across the batch"
    if k.shape[-2] != q.shape[-2]:
        return "the kernel takes no grouped heads: k has fewer than q"
    if q.shape[-1] != HEAD_SIZE:
        return f"the kernel takes only a head size of {HEAD_SIZE}"
    if not 1 <= k.shape[1] <= MAX_KEYS:
        return f"the kernel takes only 1 to {MAX_KEYS} keys"
    if q.shape[-2] > MAX_HEADS:
        return f"the kernel takes at most {MAX_HEADS} heads"
    return None


def _gpu_obstacle(q: Tensor, sm_limit: int) -> str | None:
    sm_count = _library.hopper_sm_count(q)
    if sm_count is None:
        return "the attention kernel needs a Hopper GPU"
    if min(sm_count, sm_limit or sm_count) < q.shape[-2]:
        return "the kernel needs an SM for each head"
    return None


def obstacle(call: AttentionCall, variant: Variant) -> str | None:
    """Why a call runs as PyTorch operators, or None if the kernel takes it."""
    path_index, _, _, _, sm_limit, _ = call.request or (0,) * 6
    path = _plan.PATHS[path_index]
    if path == "unfused":
        return "the unfused path was requested"
    found = (
        _library.obstacle(call.q, call.q.dtype)
        or _call_obstacle(call, variant)
        or _gpu_obstacle(call.q, sm_limit)
    )
    if found and path != "fastest":
        raise RuntimeError(f"the requested path, {path}, cannot take this call: {found}")
    return found


def run(call: AttentionCall, variant: Variant) -> Tensor:
    if obstacle(call, variant):
        return reference.attention(call, variant)
    output: Tensor = backward.attention(call)[0]
    return output


def plan_attention(**arguments: Any) -> _plan.Plan:
    call, variant = checks.lower(**arguments)
    if found := obstacle(call, variant):
        return _plan.pytorch_plan(found)
    return _plan.Plan(*operator.attention.plan(*call))
