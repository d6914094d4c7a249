"""Attention without freenorm, with its default scale. torch.compile can trace every kernel here."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import flex_attention

SHORT_KEYS = 128
MAX_BATCH = 65535  # The short-KV Triton kernel has a block for each sequence, along its grid's y.
SOFTMAX_KERNELS = ("cudnn", "flash", "flex")

Layer = Callable[[Tensor], Tensor]

_BACKENDS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}
_ACTIVATIONS: dict[str, Layer] = {
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "softmax": partial(F.softmax, dim=-1),
}


def between_norms(q: Tensor, pre_norm: Layer, attend: Layer, post_norm: Layer) -> Tensor:
    """What `flash_norm_attention` fuses. Each norm takes all heads of a token as one row."""
    normed = pre_norm(q.flatten(-2)).view_as(q)
    return post_norm((normed + attend(normed)).flatten(-2)).view_as(q) + q


def plain_gdpa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor | None = None,
    activation: str = "gelu_tanh",
    causal: bool = False,
) -> Tensor:
    """Operands are [..., rows, heads, head size]. `causal` is for elementwise self-attention."""
    if offsets is not None:
        sequences = zip(q.tensor_split(offsets[1:-1].tolist()), k, v, strict=True)
        return torch.cat([plain_gdpa(*each, None, activation, causal) for each in sequences])
    q, k, v = (each.transpose(-3, -2) for each in (q, k * k.shape[-1] ** -0.5, v))
    probs = _ACTIVATIONS[activation](q @ k.mT)
    return ((probs.tril() if causal else probs) @ v).transpose(-3, -2)


def softmax_attention(kernel: str, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Dense and unmasked. Each kernel reads the transposed views, and gives q's layout back."""
    q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    if kernel == "flex":
        attended: Tensor = flex_attention(q, k, v)
    else:
        # Inside the traced code, the back end is part of the graph and so of every cache's key.
        # Around the compiled call it would not be, and one back end could run the other's graph.
        with sdpa_kernel(_BACKENDS[kernel]):
            attended = F.scaled_dot_product_attention(q, k, v)
    return attended.transpose(1, 2)


def _has_short_kernel(k: Tensor, activation: str, causal: bool) -> bool:
    return k.shape[1] == SHORT_KEYS and activation == "gelu_tanh" and not causal


# An operator, so that torch.compile calls the tuned kernel that eager code does and tunes no other.
@torch.library.custom_op("freenorm_bench::gdpa", mutates_args=())
def triton_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor | None,
    max_length: int,
    activation: str,
    causal: bool,
) -> Tensor:
    """With "silu" or "gelu_tanh". k and v are dense, and so is q if it has no offsets."""
    if not q.is_cuda:
        return plain_gdpa(q, k, v, offsets, activation, causal).contiguous()
    from freenorm._bench.baselines import triton_gdpa, triton_long  # Triton is optional.

    if offsets is not None and _has_short_kernel(k, activation, causal):
        return triton_gdpa.forward(q, k, v, offsets)
    return triton_long.Call(q, k, v, offsets, max_length, activation, causal).forward()


@torch.library.custom_op("freenorm_bench::gdpa_backward", mutates_args=())
def _gradients(
    grad: Tensor,
    qkv: list[Tensor],
    offsets: Tensor | None,
    max_length: int,
    activation: str,
    causal: bool,
) -> list[Tensor]:
    q, k, v = qkv
    if not q.is_cuda:
        forward = partial(plain_gdpa, offsets=offsets, activation=activation, causal=causal)
        return [each.contiguous() for each in torch.func.vjp(forward, q, k, v)[1](grad)]
    from freenorm._bench.baselines import triton_gdpa, triton_long

    grad = grad.contiguous()
    if offsets is not None and _has_short_kernel(k, activation, causal):
        return triton_gdpa.backward(q, k, v, offsets, grad)
    return triton_long.Call(q, k, v, offsets, max_length, activation, causal).backward(grad)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.options = inputs[4:]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    *qkv, offsets = ctx.saved_tensors
    return *_gradients(grad, qkv, offsets, *ctx.options), None, None, None, None


triton_attention.register_fake(lambda q, *_: torch.empty_like(q))
_gradients.register_fake(lambda grad, qkv, *_: [torch.empty_like(each) for each in qkv])
triton_attention.register_autograd(_backward, setup_context=_save)
