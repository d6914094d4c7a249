"""The workloads of attention: many queries in each sequence, and few keys."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from freenorm._bench.baselines.unfused_gdpa import between_norms, dense_gdpa, packed_gdpa
from freenorm._bench.timing import Inputs
from freenorm._bench.workloads.workload import (
    EPS,
    NORMS,
    UPSTREAM,
    Results,
    Way,
    Workload,
    normalize,
    operands,
)
from freenorm._calls.checks import NormKind

KEYS = 128
HEAD_DIM = 128


@dataclass(frozen=True)
class AttentionWorkload(Workload):
    """Packed sequences of 1 to `max_length` queries, uniformly, or `dense` ones of that many."""

    shape_form = "BxLxH"
    can_train = True
    baseline: ClassVar[str] = "triton"  # The way that runs `attention_alone`.

    batch: int
    max_length: int
    heads: int
    outlier: int | None = None  # The length of the sequence in the middle of the batch.
    _: KW_ONLY
    keys: int = KEYS
    dense: bool = False

    def __str__(self) -> str:
        outlier = f"+{self.outlier}" if self.outlier else ""
        return f"{self._options}/{self.batch}x{self.max_length}x{self.heads}{outlier}"

    def make_inputs(self, device: str = "cuda") -> dict[str, Tensor]:
        lengths = self._lengths()
        rows = (self.batch, self.max_length) if self.dense else (int(lengths.sum()),)
        inputs = {"q": self._normal(device, *rows, self.heads, HEAD_DIM)}
        for name in ("k", "v"):
            inputs[name] = self._normal(device, self.batch, self.keys, self.heads, HEAD_DIM)
        if self.trains:
            inputs[UPSTREAM[0]] = self._normal(device, *inputs["q"].shape)
        if not self.dense:
            inputs["cu_seqlens_q"] = F.pad(lengths.cumsum(0), (1, 0)).to(device, torch.int32)
        return inputs

    def attention_alone(self, inputs: Inputs) -> Results:
        return (self._attend(inputs["q"], inputs),)

    def eager_ways(self) -> dict[str, Way]:
        return {self.baseline: self._step(self.attention_alone)} | super().eager_ways()

    @property
    def _options(self) -> str:
        return self.norm or self.operation

    def _lengths(self) -> Tensor:
        """The same in every input set and in every process, so that one compiled graph fits."""
        if self.dense:
            return torch.full((self.batch,), self.max_length)
        seeded = torch.Generator().manual_seed(0)
        lengths = torch.randint(1, self.max_length + 1, (self.batch,), generator=seeded)
        if self.outlier:
            lengths[self.batch // 2] = self.outlier
        return lengths

    def _attend(self, q: Tensor, inputs: Inputs) -> Tensor:
        attended: Tensor = packed_gdpa(q, inputs["k"], inputs["v"], inputs["cu_seqlens_q"])
        return attended

    def _least_elements(self) -> int:
        # The backward pass reads q, k, v and the output's gradient, and writes three gradients.
        like_q, like_k = (2 + 3, 2 + 4) if self.trains else (2, 2)
        rows = like_q * int(self._lengths().sum()) + like_k * self.batch * self.keys
        return rows * self.heads * HEAD_DIM

    def _arguments(self, inputs: Inputs) -> dict[str, Any]:
        return operands(inputs)


@dataclass(frozen=True)
class Gdpa(AttentionWorkload):
    """With no norm to run or to compile, the Triton kernel is the only baseline."""

    operation = "gdpa"

    norm: None = field(default=None, init=False)

    @classmethod
    def of_shape(cls, shape: Sequence[int], extras: bool) -> list[Workload]:
        return [cls(*shape)]

    def pytorch(self, inputs: Inputs) -> Results:
        return self.attention_alone(inputs)

    def eager_ways(self) -> dict[str, Way]:
        return {self.baseline: self._step(self.pytorch), "freenorm": self._step(self.ours)}

    def compiled_ways(self) -> dict[str, Way]:
        return {}


@dataclass(frozen=True)
class FlashNormAttention(AttentionWorkload):
    """`norm` is the pre-norm. The post-norm is RMSNorm, and both residuals are added."""

    operation = "flash_norm_attention"
    extras = "gain"

    norm: NormKind
    affine: bool = False

    @classmethod
    def of_shape(cls, shape: Sequence[int], extras: bool) -> list[Workload]:
        batch, max_length, heads = shape
        return [cls(norm, batch, max_length, heads, affine=extras) for norm in NORMS]

    def make_inputs(self, device: str = "cuda") -> dict[str, Tensor]:
        inputs = super().make_inputs(device)
        if self.affine:
            width = self.heads * HEAD_DIM
            inputs |= self._affine(device, width, "pre_norm")
            inputs["post_norm_weight"] = self._gain(device, width)
        return inputs

    def pytorch(self, inputs: Inputs) -> Results:
        affine = inputs.get("pre_norm_weight"), inputs.get("pre_norm_bias")
        output = between_norms(
            inputs["q"],
            lambda rows: normalize(self.norm, rows, *affine),
            lambda normed: self._attend(normed, inputs),
            lambda rows: normalize("rms", rows, inputs.get("post_norm_weight")),
        )
        return (output,)

    @property
    def _options(self) -> str:
        return f"{self.norm}+{self.extras}" if self.affine else self.norm

    def _arguments(self, inputs: Inputs) -> dict[str, Any]:
        return {**operands(inputs), "pre_norm": self.norm, "eps": EPS}


@dataclass(frozen=True)
class DenseAttention(FlashNormAttention):
    """Every sequence has `max_length` queries, so PyTorch needs neither padding nor Triton."""

    baseline = "pytorch"

    dense: bool = field(default=True, init=False)

    def _attend(self, q: Tensor, inputs: Inputs) -> Tensor:
        return dense_gdpa(q, inputs["k"], inputs["v"])
