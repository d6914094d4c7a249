"""The GPU baseline for attention: short-KV GDPA with tanh GELU, in Triton. Needs Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_CONFIGS = [
    triton.Config({"ROWS": rows}, num_warps=warps, num_stages=stages)
    for rows, warps, stages in ((64, 4, 2), (64, 4, 3), (128, 8, 2), (128, 8, 3))
]


@triton.jit
def _tanh(x):
    return tl.inline_asm_elementwise(
        "tanh.approx.f32 $0, $1;", "=f,f", [x], dtype=tl.float32, is_pure=True, pack=1
    )


# `tokens` is there so that each case is tuned for its own lengths, with no new compilation.
@triton.autotune(_CONFIGS, key=["tokens", "H", "L", "D"])
@triton.jit(do_not_specialize=["tokens"])
def _forward(
    Q,
    K,
    V,
    Out,
    Offsets,
    scale,
    tokens,
    H: tl.constexpr,
    L: tl.constexpr,
    D: tl.constexpr,
    ROWS: tl.constexpr,
):
    head, batch = tl.program_id(0), tl.program_id(1).to(tl.int64)
    begin, end = tl.load(Offsets + batch), tl.load(Offsets + batch + 1)
    columns = head * D + tl.arange(0, D)[None, :]
    kv_at = (batch * L + tl.arange(0, L)[:, None]) * (H * D) + columns
    k, v = tl.load(K + kv_at), tl.load(V + kv_at)
    for start in range(begin, end, ROWS):
        rows = start + tl.arange(0, ROWS)[:, None]
        at = rows.to(tl.int64) * (H * D) + columns
        q = tl.load(Q + at, mask=rows < end, other=0.0)
        s = tl.dot(q, tl.trans(k)) * scale
        half = 0.5 * s
        p = half + half * _tanh(s * (0.7978845608 + 0.0356774081 * s * s))
        tl.store(Out + at, tl.dot(p.to(q.dtype), v).to(q.dtype), mask=rows < end)


def launch(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor) -> Tensor:
    """The first call of a shape tunes the kernel, and so cannot be captured in a CUDA graph.

    All are contiguous. The number of keys and the head size are powers of two.
    """
    batch, keys, heads, head_dim = k.shape
    out = torch.empty_like(q)
    _forward[(heads, batch)](q, k, v, out, offsets, head_dim**-0.5, len(q), heads, keys, head_dim)
    return out
