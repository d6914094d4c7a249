"""The shapes that the benchmark and the demo run, and the ways of running them."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import freenorm
from freenorm._cli.timing import Inputs
from freenorm._linear_norm import NormKind

EPS = 1e-5
NORMS: tuple[NormKind, ...] = ("rms", "layer")


@dataclass(frozen=True)
class Workload:
    """`linear_norm` on [m, k] by [n, k]. `residual` adds a residual, a gain and the sum."""

    norm: NormKind
    m: int
    k: int
    n: int
    residual: bool = False
    dtype: torch.dtype = torch.bfloat16

    def __str__(self) -> str:
        return f"{self.norm}{'+residual' if self.residual else ''}/{self.m}x{self.k}x{self.n}"

    @property
    def least_bytes(self) -> int:
        """Each input read once and each output written once."""
        outputs = self.m * self.n * (3 if self.residual else 1)
        return self.dtype.itemsize * ((self.m + self.n) * self.k + outputs)

    def make_inputs(self, device: str = "cuda") -> Inputs:
        def normal(*shape: int, mean: float = 0.0, std: float = 1.0) -> Tensor:
            return torch.empty(shape, device=device, dtype=self.dtype).normal_(mean, std)

        inputs = {
            "x": normal(self.m, self.k),
            "weight": normal(self.n, self.k, std=self.k**-0.5),
            "product": normal(self.m, self.n),  # For timing the norm alone.
        }
        if self.residual:
            inputs |= {"residual": normal(self.m, self.n), "gain": normal(self.n, mean=1, std=0.1)}
        return inputs

    def matmul(self, inputs: Inputs) -> Tensor:
        return F.linear(inputs["x"], inputs["weight"])

    def norm_alone(self, inputs: Inputs) -> tuple[Tensor, ...]:
        return self._add_and_norm(inputs["product"], inputs)

    def pytorch(self, inputs: Inputs) -> tuple[Tensor, ...]:
        return self._add_and_norm(self.matmul(inputs), inputs)

    def ours(self, inputs: Inputs) -> tuple[Tensor, ...]:
        results = freenorm.linear_norm(**self._arguments(inputs))
        return results if self.residual else (results,)

    def plan(self, inputs: Inputs) -> freenorm.Plan:
        return freenorm.explain(freenorm.linear_norm, **self._arguments(inputs))

    def _arguments(self, inputs: Inputs) -> dict[str, Any]:
        return {
            "x": inputs["x"],
            "weight": inputs["weight"],
            "norm": self.norm,
            "norm_weight": inputs.get("gain"),
            "eps": EPS,
            "residual": inputs.get("residual"),
            "return_sum": self.residual,
        }

    def _add_and_norm(self, product: Tensor, inputs: Inputs) -> tuple[Tensor, ...]:
        total = product + inputs["residual"] if self.residual else product
        function = F.rms_norm if self.norm == "rms" else F.layer_norm
        output = function(total, (self.n,), inputs.get("gain"), eps=EPS)
        return (output, total) if self.residual else (output,)


_ADS_ROWS = 262144
_ADS_WIDTHS = (512, 1024, 2048)

SUITES = {
    "ads": [
        Workload(norm, _ADS_ROWS, k, n) for norm in NORMS for k in _ADS_WIDTHS for n in _ADS_WIDTHS
    ],
    "narrow": [Workload(norm, _ADS_ROWS, n, n) for norm in NORMS for n in (64, 128, 256)],
    "llm": [
        Workload("layer", 32768, 768, 768, residual=True),
        Workload("layer", 32768, 3072, 768, residual=True),
        Workload("layer", 32768, 1152, 1152, residual=True),
        Workload("rms", 16384, 2048, 2048, residual=True),
        Workload("rms", 16384, 8192, 2048, residual=True),
        Workload("rms", 16384, 4096, 4096, residual=True),
        Workload("rms", 8192, 8192, 8192, residual=True),
    ],
}
