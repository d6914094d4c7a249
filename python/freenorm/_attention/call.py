"""A checked call, and the tensors that its two passes hand on."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from freenorm._calls import stages as _calls

UNBOUNDED = -1  # A side of a window, as in FlashAttention.


class AttentionCall(NamedTuple):
    """The arguments of the operator `attention`."""

    q: Tensor
    k: Tensor
    v: Tensor
    offsets: Tensor | None
    key_offsets: Tensor | None
    pre_norm_weight: Tensor | None
    pre_norm_bias: Tensor | None
    post_norm_weight: Tensor | None
    activation: int  # None's, under softmax.
    is_softmax: bool
    scale: float
    left: int
    right: int
    max_keys: int  # The caller's bound on a sequence of jagged keys, or 0. It may be too small.
    eps: float
    has_pre_norm: bool
    subtracts_mean: bool
    has_post_norm: bool
    inner_residual: bool
    outer_residual: bool
    request: Sequence[int]

    def batch(self) -> int:
        """The number of sequences. The keys tell it, since they may all share one q."""
        return self.k.shape[0] if self.key_offsets is None else self.key_offsets.shape[0] - 1

    def has_norm(self) -> bool:
        return self.has_pre_norm or self.has_post_norm

    def is_wide(self) -> bool:
        """Under autocast, q may be an fp32 stream. Only the attention itself is then rounded."""
        return self.q.dtype != self.k.dtype

    def result_dtype(self) -> torch.dtype:
        return self.q.dtype if self.inner_residual or self.outer_residual else self.k.dtype


# The tensors that have gradients, in the order of the results of `attention_backward`.
DIFFERENTIABLE = ("q", "k", "v", "pre_norm_weight", "pre_norm_bias", "post_norm_weight")


def as_bits(names: Iterable[str]) -> int:
    """Asks `attention_backward` for the gradients of these."""
    return sum(1 << DIFFERENTIABLE.index(name) for name in names)


def results_for(call: AttentionCall, wanted: int) -> list[Tensor | None]:
    """For each result of `attention_backward`, the tensor that it is like, if it is `wanted`."""
    return [getattr(call, name) if wanted & as_bits([name]) else None for name in DIFFERENTIABLE]


def split(arguments: Sequence[Any]) -> tuple[AttentionCall, Sequence[Any]]:
    return _calls.split(AttentionCall, arguments)


class Kept(NamedTuple):
    """What a backward pass needs of each norm and of softmax. Unspecified in no sequence's rows.

    A wide call keeps nothing of its norms, and always keeps `attended`.
    """

    normalized: Tensor | None = None  # The post-norm's output before its gain, like q.
    pre_mean: Tensor | None = None  # Each statistic is a vector, with one value for each token.
    pre_rstd: Tensor | None = None
    post_rstd: Tensor | None = None
    attended: Tensor | None = None  # The attention before any residual, in the dtype of k.
    # log2 of the sum of each query's exponentials: all tokens of one head, then those of the next.
    log_sums: Tensor | None = None
