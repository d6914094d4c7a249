"""The kernels that run long attention without freenorm. Each is traceable by torch.compile."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import flex_attention

from freenorm._bench.baselines.unfused_gdpa import plain_gdpa


def _sdpa(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    # Inside the traced code, the choice is part of the graph and so of every cache's key. Around
    # the compiled call it would not be, and one back end could run the other's graph.
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(q, k, v)


_SOFTMAX: dict[str, Callable[[Tensor, Tensor, Tensor], Any]] = {
    "cudnn": partial(_sdpa, SDPBackend.CUDNN_ATTENTION),
    "flash": partial(_sdpa, SDPBackend.FLASH_ATTENTION),
    "flex": flex_attention,
}
SOFTMAX_KERNELS = tuple(_SOFTMAX)
TRITON = "triton"


def softmax_attention(kernel: str, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Dense and unmasked. Each kernel reads the transposed views, and gives q's layout back."""
    attended: Tensor = _SOFTMAX[kernel](q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
    return attended.transpose(1, 2)


@torch.library.custom_op("freenorm_bench::long_gdpa", mutates_args=())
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
        return plain_gdpa(q, k, v, offsets, activation, causal)
    from freenorm._bench.baselines.triton_long import (
        Call,  # Nothing else needs Triton to be installed.
    )

    return Call(q, k, v, offsets, max_length, activation, causal).forward()


@torch.library.custom_op("freenorm_bench::long_gdpa_backward", mutates_args=())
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
    from freenorm._bench.baselines.triton_long import Call

    return Call(q, k, v, offsets, max_length, activation, causal).backward(grad.contiguous())


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.options = inputs[4:]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    *qkv, offsets = ctx.saved_tensors
    return *_gradients(grad, qkv, offsets, *ctx.options), None, None, None, None


triton_attention.register_fake(lambda q, *_: torch.empty_like(q))
_gradients.register_fake(lambda grad, qkv, *_: [torch.empty_like(each) for each in qkv])
triton_attention.register_autograd(_backward, setup_context=_save)
