"""GDPA without freenorm, with its default activation and scale, for the baselines to call."""

import torch
import torch.nn.functional as F
from torch import Tensor

MAX_BATCH = 65535  # The Triton kernel has a block for each sequence, along its grid's y.


def dense_gdpa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Each is [..., rows, heads, head size]."""
    q, k, v = (each.transpose(-3, -2) for each in (q, k * k.shape[-1] ** -0.5, v))
    return (F.gelu(q @ k.mT, approximate="tanh") @ v).transpose(-3, -2)


# An operator, so that torch.compile calls the same tuned kernel as eager code and tunes no other.
@torch.library.custom_op("freenorm_bench::packed_gdpa", mutates_args=())
def packed_gdpa(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor) -> Tensor:
    """q is [tokens, heads, head size], and k and v are [batch, keys, heads, head size]."""
    if q.is_cuda:
        from freenorm._cli import triton_gdpa  # Nothing else needs Triton to be installed.

        return triton_gdpa.launch(q, k, v, offsets)
    sequences = q.tensor_split(offsets[1:-1].tolist())
    return torch.cat([dense_gdpa(*each) for each in zip(sequences, k, v, strict=True)]).contiguous()


@packed_gdpa.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor) -> Tensor:
    return torch.empty_like(q)
