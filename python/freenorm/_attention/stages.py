"""The link of an attention call, and the results of its two passes."""

from typing import NamedTuple

import torch
from torch import Tensor

from freenorm._calls.dropout import Dropout
from freenorm._calls.stages import NO_NORM, Norm
from freenorm._ops.schema import Size

UNBOUNDED = -1  # A side of a window, as in FlashAttention.


class Attention(NamedTuple):
    """What the queries attend to, and how."""

    k: Tensor
    v: Tensor
    offsets: Tensor | None
    key_offsets: Tensor | None
    mask: Tensor | None  # These two are the fields of a `ReducedMask`.
    mask_blocks: Tensor | None
    dropout: Dropout
    activation: int  # Under softmax, it is that of no activation.
    is_softmax: bool
    scale: float
    left: int
    right: int
    max_keys: Size  # The caller's bound on a sequence of jagged keys, or 0. It may be too small.
    saves_output: bool  # Softmax's backward pass reads the call's output, and not a copy of it.

    def batch(self) -> int:
        """The number of sequences. The keys tell it, since they may all share one q."""
        return self.k.shape[0] if self.key_offsets is None else self.key_offsets.shape[0] - 1

    def for_each_sequence(self, q: Tensor) -> Tensor:
        """The operators take a shared q as an expanded view, so autograd sums its gradient."""
        is_shared = self.offsets is None and q.shape[0] != self.batch()
        return q.expand(self.batch(), -1, -1, -1) if is_shared else q


class NormAttention(NamedTuple):
    """`n = pre_norm(q)`, and `output = post_norm(attention(n) + n) + q`."""

    attention: Attention
    pre_norm: Norm = NO_NORM
    post_norm: Norm = NO_NORM
    inner_residual: bool = False
    outer_residual: bool = False

    def has_norm(self) -> bool:
        return self.pre_norm.is_present or self.post_norm.is_present

    def is_wide(self, q: Tensor) -> bool:
        """Under autocast, q may be an fp32 stream. Only the attention itself is then rounded."""
        return q.dtype != self.attention.k.dtype

    def saves_attended(self, q: Tensor) -> bool:
        return self.is_wide(q) or (self.attention.is_softmax and not self.attention.saves_output)

    def output_dtype(self, q: Tensor) -> torch.dtype:
        return q.dtype if self.inner_residual or self.outer_residual else self.attention.k.dtype

    def parameters(self) -> tuple[Tensor | None, ...]:
        """The link's tensors that have gradients, in the order of `AttentionGrads`."""
        return *self.attention[:2], *self.pre_norm[:2], self.post_norm.weight

    def with_parameters(self, k: Tensor, v: Tensor, *affine: Tensor | None) -> "NormAttention":
        norms = self.pre_norm.with_affine(*affine[:2]), self.post_norm.with_affine(affine[2])
        return NormAttention(Attention(k, v, *self.attention[2:]), *norms, *self[3:])


class AttentionResults(NamedTuple):
    """The output, and what a backward pass needs. That is unspecified in rows of no sequence.

    A wide call saves nothing of its norms, and always saves `attended`.
    """

    output: Tensor | None = None  # It is None among the arguments of the backward pass.
    normalized: Tensor | None = None  # The post-norm's output before its gain, shaped like q.
    pre_mean: Tensor | None = None  # Each statistic is a vector, with one value for each token.
    pre_rstd: Tensor | None = None
    post_rstd: Tensor | None = None
    attended: Tensor | None = None  # The attention before any residual, in the dtype of k.
    lse: Tensor | None = None  # In base 2, for all tokens of one head and then for the next head.


class AttentionGradDtypes(NamedTuple):
    """Asks for each of `AttentionGrads` that has a dtype here, which is that of its tensor."""

    q: torch.dtype | None
    k: torch.dtype | None
    v: torch.dtype | None
    pre_gain: torch.dtype | None
    pre_shift: torch.dtype | None
    post_gain: torch.dtype | None


class AttentionGrads(NamedTuple):
    q: Tensor | None
    k: Tensor | None
    v: Tensor | None
    pre_gain: Tensor | None
    pre_shift: Tensor | None
    post_gain: Tensor | None
