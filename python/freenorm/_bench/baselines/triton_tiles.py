"""The tiles and activations of the Triton baselines. Needs Triton.

A dense tensor is read and written by TMA, as [batch, rows, width], so rows past a sequence's end
read as zeros. A packed one is a pointer, and masks do the same. Such rows then need no other care.

`activate` leaves out a factor of scale / 2, which the output and all three gradients have in
common. `store` applies it, once for each result and not once for each score.
"""

import triton
import triton.language as tl


@triton.jit
def locate(Offsets, length):
    """This block's batch index, and the first row and the length of its queries."""
    batch = tl.program_id(2)
    begin = 0
    if Offsets is not None:
        begin = tl.load(Offsets + batch)
        length = tl.load(Offsets + batch + 1) - begin
    return batch, begin, length


@triton.jit
def _addresses(X, sequence, start, ROWS: tl.constexpr, H: tl.constexpr, D: tl.constexpr):
    _, begin, length = sequence
    rows = tl.arange(0, ROWS)[:, None]
    corner = X + (begin + start).to(tl.int64) * (H * D) + tl.program_id(1) * D
    return corner + (rows * (H * D) + tl.arange(0, D)[None, :]), rows < length - start


@triton.jit
def load(X, sequence, start, ROWS: tl.constexpr, H: tl.constexpr, D: tl.constexpr):
    """This block's head of the rows from `start`. `sequence` is what `locate` gave."""
    if isinstance(X, tl.tensor_descriptor):
        tile = X.load([sequence[0], start, tl.program_id(1) * D]).reshape(ROWS, D)
    else:
        at, inside = _addresses(X, sequence, start, ROWS, H, D)
        tile = tl.load(at, mask=inside, other=0.0)
    return tile


@triton.jit
def store(X, sequence, start, total, H: tl.constexpr, add=False):
    ROWS: tl.constexpr = total.shape[0]
    D: tl.constexpr = total.shape[1]
    total *= 0.5 * D**-0.5
    if isinstance(X, tl.tensor_descriptor):
        X.store([sequence[0], start, tl.program_id(1) * D], total.to(X.dtype).reshape(1, ROWS, D))
    else:
        at, inside = _addresses(X, sequence, start, ROWS, H, D)
        if add:
            tl.atomic_add(at, total.to(X.dtype.element_ty), mask=inside, sem="relaxed")
        else:
            tl.store(at, total.to(X.dtype.element_ty), mask=inside)


@triton.jit
def tanh(x):
    return tl.inline_asm_elementwise(
        "tanh.approx.f32 $0, $1;", "=f,f", [x], dtype=tl.float32, is_pure=True, pack=1
    )


@triton.jit
def activate(s, ACTIVATION: tl.constexpr, D: tl.constexpr):
    """The weights of unscaled scores, and their slopes. Both activations are s (1 + tanh(u))."""
    SCALE: tl.constexpr = D**-0.5
    if ACTIVATION == "silu":
        u = s * (0.5 * SCALE)
        s_du = u
    else:
        tl.static_assert(ACTIVATION == "gelu_tanh")
        LINEAR: tl.constexpr = 0.7978845608 * SCALE
        CUBIC: tl.constexpr = 0.0356774081 * SCALE**3
        u = s * (LINEAR + CUBIC * (s * s))
        s_du = s * (LINEAR + 3 * CUBIC * (s * s))
    t = tanh(u)
    return s + s * t, (1.0 + t) + s_du * (1.0 - t * t)
