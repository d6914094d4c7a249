"""The workloads of attention, with and without the norms around it."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from freenorm._bench.baselines import attention as baselines
from freenorm._bench.timing import Inputs
from freenorm._bench.workloads.workload import EPS, NORMS, Results, Way, Workload, compiled

HEAD_DIM = 128
STEP_FLOPS = 3.5  # In forward passes: the backward pass has five products to the forward's two.


@dataclass(frozen=True)
class Gdpa(Workload):
    """Packed sequences of 1 to `max_length` queries, uniformly, or `dense` ones of that many.

    The baselines run softmax only dense and unmasked, and `causal` only as self-attention.
    """

    operation = "gdpa"
    shape_form = "BxLxH"

    batch: int
    max_length: int
    heads: int
    _: KW_ONLY
    outlier: int | None = None  # The length of the sequence in the middle of the batch.
    keys: int = baselines.SHORT_KEYS
    dense: bool = False
    activation: str = "gelu_tanh"
    causal: bool = False
    kernel: str = "triton"  # The baseline's: "triton", "pytorch" or one of SOFTMAX_KERNELS.

    @classmethod
    def of_shape(cls, shape: Sequence[int], has_extras: bool) -> list[Workload]:
        batch, max_length, heads = shape
        norms = NORMS if cls.extras else (None,)
        return [cls(norm, batch, max_length, heads, has_extras=has_extras) for norm in norms]

    def __str__(self) -> str:
        if self.has_long_keys:
            options = self.activation + "+causal" * self.causal + "+jagged" * (not self.dense)
            return f"{options}/{self.batch}x{self.max_length}x{self.keys}x{self.heads}"
        options = (self.norm or self.operation) + "+gain" * self.has_extras
        outlier = f"+{self.outlier}" if self.outlier else ""
        return f"{options}/{self.batch}x{self.max_length}x{self.heads}{outlier}"

    @property
    def has_long_keys(self) -> bool:
        """The matrix products then take most of the time, and every baseline is compiled."""
        return self.keys != baselines.SHORT_KEYS

    @property
    def flops(self) -> float:
        """Of the products, over the pairs that are not masked."""
        keys_per_query = (self.keys + 1) / 2 if self.causal else self.keys
        forward = 4 * int(self._lengths().sum()) * keys_per_query * self.heads * HEAD_DIM
        return forward * STEP_FLOPS if self.trains else forward

    def make_inputs(self, device: str = "cuda") -> dict[str, Tensor]:
        lengths, width = self._lengths(), self.heads * HEAD_DIM
        rows = (self.batch, self.max_length) if self.dense else (int(lengths.sum()),)
        inputs = {"q": self._normal(device, *rows, self.heads, HEAD_DIM)}
        for name in ("k", "v"):
            inputs[name] = self._normal(device, self.batch, self.keys, self.heads, HEAD_DIM)
        if self.trains:
            inputs["upstream"] = self._normal(device, *inputs["q"].shape)
        if not self.dense:
            inputs["cu_seqlens_q"] = F.pad(lengths.cumsum(0), (1, 0)).to(device, torch.int32)
        if self.has_extras:
            inputs |= self._affine(device, width, "pre_norm")
            inputs["post_norm_weight"] = self._gain(device, width)
        return inputs

    def pytorch(self, inputs: Inputs) -> Results:
        return (self._attend(inputs["q"], inputs),)

    def eager_ways(self) -> dict[str, Way]:
        ours = {"freenorm": self._step(self.ours)}
        if self.has_long_keys:
            return ours
        alone = self._step(lambda inputs: Gdpa.pytorch(self, inputs))
        return {self.kernel: alone} | (super().eager_ways() if self.norm else ours)

    def compiled_ways(self) -> dict[str, Way]:
        if not self.has_long_keys:
            return super().compiled_ways() if self.norm else {}
        kernels = baselines.SOFTMAX_KERNELS if self.activation == "softmax" else ("triton",)
        return {name: self._step(compiled(replace(self, kernel=name).pytorch)) for name in kernels}

    def _lengths(self) -> Tensor:
        """Equal in every input set and in every process, so that one compiled graph fits."""
        if self.dense:
            return torch.full((self.batch,), self.max_length)
        seeded = torch.Generator().manual_seed(0)
        lengths = torch.randint(1, self.max_length + 1, (self.batch,), generator=seeded)
        if self.outlier:
            lengths[self.batch // 2] = self.outlier
        return lengths

    def _attend(self, q: Tensor, inputs: Inputs) -> Tensor:
        k, v, offsets = inputs["k"], inputs["v"], inputs.get("cu_seqlens_q")
        if self.kernel == "pytorch":
            return baselines.plain_gdpa(q, k, v, offsets, self.activation, self.causal)
        if self.kernel == "triton":
            options = self.max_length, self.activation, self.causal
            attended: Tensor = baselines.triton_attention(q, k, v, offsets, *options)
            return attended
        return baselines.softmax_attention(self.kernel, q, k, v)

    def least_elements(self) -> int:
        # The backward pass reads q, k, v and the output's gradient, and writes three gradients.
        like_q, like_k = (2 + 3, 2 + 4) if self.trains else (2, 2)
        rows = like_q * int(self._lengths().sum()) + like_k * self.batch * self.keys
        return rows * self.heads * HEAD_DIM

    def _options(self) -> dict[str, Any]:
        return {"activation": self.activation, "causal": self.causal}


class FlashNormAttention(Gdpa):
    """`norm` is the pre-norm. The post-norm is RMSNorm, and both residuals are added."""

    operation = "flash_norm_attention"
    extras = "gain"

    def pytorch(self, inputs: Inputs) -> Results:
        output = baselines.between_norms(
            inputs["q"],
            lambda rows: self._norm(rows, inputs, "pre_norm"),
            lambda normed: self._attend(normed, inputs),
            lambda rows: F.rms_norm(rows, rows.shape[-1:], inputs.get("post_norm_weight"), EPS),
        )
        return (output,)

    def _options(self) -> dict[str, Any]:
        return super()._options() | {"pre_norm": self.norm, "eps": EPS}
