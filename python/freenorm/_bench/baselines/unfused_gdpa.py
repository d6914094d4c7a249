"""GDPA without freenorm, with its default scale, for the baselines to call."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

MAX_BATCH = 65535  # The Triton kernel has a block for each sequence, along its grid's y.

Step = Callable[[Tensor], Tensor]

_ACTIVATIONS: dict[str, Step] = {
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "softmax": partial(F.softmax, dim=-1),
}


def between_norms(q: Tensor, pre_norm: Step, attend: Step, post_norm: Step) -> Tensor:
    """What `flash_norm_attention` fuses. Each norm takes all heads of a token as one row."""
    normed = pre_norm(q.flatten(-2)).view_as(q)
    return post_norm((normed + attend(normed)).flatten(-2)).view_as(q) + q


def dense_gdpa(
    q: Tensor, k: Tensor, v: Tensor, activation: str = "gelu_tanh", causal: bool = False
) -> Tensor:
    """Each is [..., rows, heads, head size]. `causal` is for elementwise self-attention."""
    q, k, v = (each.transpose(-3, -2) for each in (q, k * k.shape[-1] ** -0.5, v))
    weights = _ACTIVATIONS[activation](q @ k.mT)
    return ((weights.tril() if causal else weights) @ v).transpose(-3, -2)


def plain_gdpa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor | None,
    activation: str = "gelu_tanh",
    causal: bool = False,
) -> Tensor:
    """With offsets, q is packed, and its sequences are taken one by one."""
    attend = partial(dense_gdpa, activation=activation, causal=causal)
    if offsets is None:
        return attend(q, k, v).contiguous()
    sequences = q.tensor_split(offsets[1:-1].tolist())
    return torch.cat([attend(*each) for each in zip(sequences, k, v, strict=True)]).contiguous()


# An operator, so that torch.compile calls the same tuned kernel as eager code and tunes no other.
@torch.library.custom_op("freenorm_bench::packed_gdpa", mutates_args=())
def packed_gdpa(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor) -> Tensor:
    """q is [tokens, heads, head size], and k and v are [batch, keys, heads, head size]."""
    if q.is_cuda:
        from freenorm._bench.baselines import (
            triton_gdpa,  # Nothing else needs Triton to be installed.
        )

        return triton_gdpa.forward(q, k, v, offsets)
    return plain_gdpa(q, k, v, offsets)


@torch.library.custom_op("freenorm_bench::packed_gdpa_backward", mutates_args=())
def _gradients(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, grad: Tensor) -> list[Tensor]:
    if q.is_cuda:
        from freenorm._bench.baselines import triton_gdpa

        return triton_gdpa.backward(q, k, v, offsets, grad.contiguous())
    pull_back = torch.func.vjp(partial(plain_gdpa, offsets=offsets), q, k, v)[1]
    return [each.contiguous() for each in pull_back(grad)]


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


packed_gdpa.register_fake(lambda q, *_: torch.empty_like(q))
_gradients.register_fake(lambda q, k, v, *_: [torch.empty_like(each) for each in (q, k, v)])
packed_gdpa.register_autograd(
    lambda ctx, grad: (*_gradients(*ctx.saved_tensors, grad), None), setup_context=_save
)
