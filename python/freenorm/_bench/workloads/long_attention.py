"""The workloads of attention with many keys, where the matrix products take most of the time."""

from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

from torch import Tensor

from freenorm._bench.baselines.long_attention import (
    SOFTMAX_KERNELS,
    TRITON,
    softmax_attention,
    triton_attention,
)
from freenorm._bench.baselines.unfused_gdpa import plain_gdpa
from freenorm._bench.timing import Inputs
from freenorm._bench.workloads.attention import (
    HEAD_DIM,
    AttentionWorkload,
    FlashNormAttention,
    Gdpa,
)
from freenorm._bench.workloads.workload import Way, compiled
from freenorm._calls.checks import NormKind

STEP_FLOPS = 3.5  # In forward passes: the backward pass has five products to the forward's two.


@dataclass(frozen=True)
class LongAttention(AttentionWorkload):
    """The baselines run softmax only dense and unmasked, and `causal` only as self-attention."""

    _: KW_ONLY
    activation: str = "gelu_tanh"
    causal: bool = False
    kernel: str | None = None  # Runs the attention in `pytorch`. None stores the scores.

    def __str__(self) -> str:
        options = (self.activation, "causal" * self.causal, "jagged" * (not self.dense))
        shape = (self.batch, self.max_length, self.keys, self.heads)
        return f"{'+'.join(filter(None, options))}/{'x'.join(map(str, shape))}"

    @property
    def kernels(self) -> tuple[str, ...]:
        return SOFTMAX_KERNELS if self.activation == "softmax" else (TRITON,)

    @property
    def flops(self) -> float:
        """Of the products, over the pairs that are not masked."""
        keys_per_query = (self.keys + 1) / 2 if self.causal else self.keys
        forward = 4 * int(self._lengths().sum()) * keys_per_query * self.heads * HEAD_DIM
        return forward * STEP_FLOPS if self.trains else forward

    def eager_ways(self) -> dict[str, Way]:
        return {"freenorm": self._step(self.ours)}

    def compiled_ways(self) -> dict[str, Way]:
        return {
            kernel: self._step(compiled(replace(self, kernel=kernel).pytorch))
            for kernel in self.kernels
        }

    def _attend(self, q: Tensor, inputs: Inputs) -> Tensor:
        k, v, offsets = inputs["k"], inputs["v"], inputs.get("cu_seqlens_q")
        if self.kernel is None:
            return plain_gdpa(q, k, v, offsets, self.activation, self.causal)
        if self.kernel == TRITON:
            options = self.max_length, self.activation, self.causal
            attended: Tensor = triton_attention(q, k, v, offsets, *options)
            return attended
        return softmax_attention(self.kernel, q, k, v)

    def _arguments(self, inputs: Inputs) -> dict[str, Any]:
        return super()._arguments(inputs) | {"activation": self.activation, "causal": self.causal}


# Each restates `norm`, as a dataclass would take that field from its first base.
@dataclass(frozen=True)
class LongBlock(LongAttention, FlashNormAttention):
    norm: NormKind


@dataclass(frozen=True)
class LongGdpa(LongAttention, Gdpa):
    norm: None = field(default=None, init=False)
