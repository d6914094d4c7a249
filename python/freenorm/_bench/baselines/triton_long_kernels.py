"""The Triton kernels of the baseline for long attention. Needs Triton.

Grids are (tiles, heads, batch), so blocks that run together find their keys in L2. A causal call
has as many queries as keys. It masks in a branch, as a second loop would fill its pipeline again.
"""

import triton
import triton.language as tl

from freenorm._bench.baselines.triton_tiles import activate, load, locate, store


@triton.jit
def over_keys(
    Q,
    K,
    V,
    GradOut,
    Result,
    Offsets,
    length,
    keys,
    H: tl.constexpr,
    D: tl.constexpr,
    ACTIVATION: tl.constexpr,
    CAUSAL: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
):
    """One tile of the output or, given `GradOut`, of q's gradient."""
    sequence = locate(Offsets, length)
    first = tl.program_id(0) * ROWS
    if CAUSAL:
        first = (tl.num_programs(0) - 1) * ROWS - first  # The longest loops start first.
        keys = tl.minimum(keys, first + ROWS)
    if first >= sequence[2]:
        return
    q = load(Q, sequence, first, ROWS, H, D)
    if GradOut is not None:
        grad = load(GradOut, sequence, first, ROWS, H, D)
    total = tl.zeros((ROWS, D), tl.float32)
    for start in range(0, keys, KEYS):
        k, v = load(K, sequence, start, KEYS, H, D), load(V, sequence, start, KEYS, H, D)
        s = tl.dot(q, k.T)
        if GradOut is None:
            weights, values = activate(s, ACTIVATION, D)[0], v
        else:
            weights, values = tl.dot(grad, v.T) * activate(s, ACTIVATION, D)[1], k
        if CAUSAL and start + KEYS > first:
            seen = tl.arange(0, KEYS)[None, :] <= first - start + tl.arange(0, ROWS)[:, None]
            weights = tl.where(seen, weights, 0.0)
        total = tl.dot(weights.to(q.dtype), values, total)
    store(Result, sequence, first, total, H)


@triton.jit
def resident_forward(
    Q,
    K,
    V,
    Out,
    Offsets,
    length,
    H: tl.constexpr,
    D: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
):
    """A sequence's whole output, with no mask. All of its keys stay in shared memory."""
    sequence = locate(Offsets, length)
    k, v = load(K, sequence, 0, KEYS, H, D), load(V, sequence, 0, KEYS, H, D)
    q = load(Q, sequence, 0, ROWS, H, D)
    for start in range(0, sequence[2], ROWS):
        s = tl.dot(q, k.T)
        # Fetched into registers, as shared memory has no room for a pipeline that runs ahead.
        q = load(Q, sequence, start + ROWS, ROWS, H, D)
        store(Out, sequence, start, tl.dot(activate(s, ACTIVATION, D)[0].to(q.dtype), v), H)


@triton.jit
def over_queries(
    Q,
    K,
    V,
    GradOut,
    GradQ,
    GradK,
    GradV,
    Offsets,
    length,
    H: tl.constexpr,
    D: tl.constexpr,
    ACTIVATION: tl.constexpr,
    CAUSAL: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    TILES: tl.constexpr,
):
    """The gradients of `TILES` tiles of k and v, in turn.

    If those are all the keys, the block can sum a packed `GradQ` too, and the backward pass then
    takes five products for each pair of tiles, not seven.
    """
    sequence = locate(Offsets, length)
    for tile in range(TILES):
        first = (tl.program_id(0) * TILES + tile) * KEYS
        k, v = load(K, sequence, first, KEYS, H, D), load(V, sequence, first, KEYS, H, D)
        grad_k, grad_v = tl.zeros((KEYS, D), tl.float32), tl.zeros((KEYS, D), tl.float32)
        if GradQ is not None:
            tl.debug_barrier()  # The first tile's stores to GradQ precede the additions.
        for start in range(first if CAUSAL else 0, sequence[2], ROWS):
            q = load(Q, sequence, start, ROWS, H, D)
            grad = load(GradOut, sequence, start, ROWS, H, D)
            weights, slopes = activate(tl.dot(k, q.T), ACTIVATION, D)  # [KEYS, ROWS]
            if CAUSAL and start < first + KEYS:
                seen = first - start + tl.arange(0, KEYS)[:, None] <= tl.arange(0, ROWS)[None, :]
                weights, slopes = tl.where(seen, weights, 0.0), tl.where(seen, slopes, 0.0)
            grad_v = tl.dot(weights.to(q.dtype), grad, grad_v)
            grad_s = (tl.dot(v, grad.T) * slopes).to(q.dtype)
            grad_k = tl.dot(grad_s, q, grad_k)
            if GradQ is not None:
                store(GradQ, sequence, start, tl.dot(grad_s.T, k), H, tile > 0)
        store(GradK, sequence, first, grad_k, H)
        store(GradV, sequence, first, grad_v, H)
