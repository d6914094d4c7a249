"""Chooses between the kernels and PyTorch's operators."""

from typing import Any

from torch import Tensor

from freenorm import _plan
from freenorm._attention import backward, checks, operator, reference
from freenorm._attention.call import AttentionCall
from freenorm._ops import library as _library

HEAD_SIZES = (64, 128)
WIDEST_STREAM = 8192  # One block of a sweep holds a whole token.


def _kernel_obstacle(call: AttentionCall, sm_limit: int) -> str | None:
    heads, size = call.q.shape[-2:]
    if size not in HEAD_SIZES:
        return "the kernels take only a head size of 64 or 128"
    sm_count = _library.hopper_sm_count(call.q)
    if sm_count is None:
        return "the attention kernels need a Hopper GPU"
    if call.is_wide():
        is_held = heads * size <= WIDEST_STREAM
        return None if is_held else f"an fp32 stream may be at most {WIDEST_STREAM} wide"
    if call.has_norm() and min(sm_count, sm_limit or sm_count) < heads:
        return "a norm needs an SM for each head"
    return None


def obstacle(call: AttentionCall) -> str | None:
    """Why a call runs as PyTorch operators, or None if a kernel takes it."""
    path_index, _, _, _, sm_limit, _ = call.request or (0,) * 6
    path = _plan.PATHS[path_index]
    if path == "unfused":
        return "the unfused path was requested"
    found = _library.obstacle(call.q, call.k.dtype) or _kernel_obstacle(call, sm_limit)
    if found and path != "fastest":
        raise RuntimeError(f"the requested path, {path}, cannot take this call: {found}")
    return found


def _with_whole_batch(call: AttentionCall) -> AttentionCall:
    """The operators take a shared q as an expanded view, so autograd sums its gradient."""
    if call.offsets is not None or call.q.shape[0] == call.batch():
        return call
    return call._replace(q=call.q.expand(call.batch(), -1, -1, -1))


def run(call: AttentionCall) -> Tensor:
    if obstacle(call):
        return reference.attention(call)
    output: Tensor = backward.attention(_with_whole_batch(call))[0]
    return output


def plan_attention(**arguments: Any) -> _plan.Plan:
    call = checks.lower(**arguments)
    if found := obstacle(call):
        return _plan.pytorch_plan(found)
    return _plan.Plan(*operator.attention.plan(*_with_whole_batch(call)))
