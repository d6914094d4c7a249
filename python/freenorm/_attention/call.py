"""A checked call, in two parts: what the kernel takes, and what only PyTorch's operators do."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

UNBOUNDED = -1  # A side of a window, as in FlashAttention.


class AttentionCall(NamedTuple):
    """The arguments of the operator `attention`."""

    q: Tensor
    k: Tensor
    v: Tensor
    offsets: Tensor | None
    pre_norm_weight: Tensor | None
    pre_norm_bias: Tensor | None
    post_norm_weight: Tensor | None
    activation: int
    scale: float
    eps: float
    has_pre_norm: bool
    subtracts_mean: bool
    has_post_norm: bool
    inner_residual: bool
    outer_residual: bool
    request: Sequence[int]


class Variant(NamedTuple):
    """The defaults describe the kernel: every query weighs each of its dense keys by itself."""

    key_offsets: Tensor | None = None
    max_keys: int = 0  # In a sequence, if there are `key_offsets`.
    is_softmax: bool = False
    left: int = UNBOUNDED
    right: int = UNBOUNDED

    def has_window(self) -> bool:
        return self.left != UNBOUNDED or self.right != UNBOUNDED
