"""The shapes that the benchmark and the demo run, and the ways of running them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

import freenorm
from freenorm._checks import NormKind
from freenorm._cli.timing import Inputs

EPS = 1e-5
NORMS: tuple[NormKind, ...] = ("rms", "layer")


@dataclass(frozen=True)
class Workload(ABC):
    """One operation on [m, k] by [n, k]. `as_in_a_transformer` adds a gain, and any residual."""

    operation: ClassVar[str]
    extras: ClassVar[str]

    norm: NormKind
    m: int
    k: int
    n: int
    as_in_a_transformer: bool = False
    dtype: torch.dtype = torch.bfloat16

    def __str__(self) -> str:
        extras = f"+{self.extras}" if self.as_in_a_transformer else ""
        return f"{self.norm}{extras}/{self.m}x{self.k}x{self.n}"

    @property
    def least_bytes(self) -> int:
        """Each input read once and each output written once."""
        return self.dtype.itemsize * ((self.m + self.n) * self.k + self.m * self.n)

    def make_inputs(self, device: str = "cuda") -> dict[str, Tensor]:
        return {
            "x": self._normal(device, self.m, self.k),
            "weight": self._normal(device, self.n, self.k, std=self.k**-0.5),
        }

    def matmul(self, inputs: Inputs) -> Tensor:
        return F.linear(inputs["x"], inputs["weight"])

    @abstractmethod
    def norm_alone(self, inputs: Inputs) -> tuple[Tensor, ...]: ...

    @abstractmethod
    def pytorch(self, inputs: Inputs) -> tuple[Tensor, ...]: ...

    def ours(self, inputs: Inputs) -> tuple[Tensor, ...]:
        results = self._function(**self._arguments(inputs))
        return results if isinstance(results, tuple) else (results,)

    def plan(self, inputs: Inputs) -> freenorm.Plan:
        return freenorm.explain(self._function, **self._arguments(inputs))

    @property
    def _function(self) -> Callable[..., Any]:
        function: Callable[..., Any] = getattr(freenorm, self.operation)
        return function

    def _arguments(self, inputs: Inputs) -> dict[str, Any]:
        return {
            "x": inputs["x"],
            "weight": inputs["weight"],
            "norm": self.norm,
            "norm_weight": inputs.get("gain"),
            "eps": EPS,
        }

    def _normal(self, device: str, *shape: int, mean: float = 0.0, std: float = 1.0) -> Tensor:
        return torch.empty(shape, device=device, dtype=self.dtype).normal_(mean, std)

    def _normalize(self, rows: Tensor, inputs: Inputs) -> Tensor:
        function = F.rms_norm if self.norm == "rms" else F.layer_norm
        return function(rows, rows.shape[-1:], inputs.get("gain"), eps=EPS)


class LinearNorm(Workload):
    operation = "linear_norm"
    extras = "residual"

    @property
    def least_bytes(self) -> int:
        stream = 2 * self.m * self.n if self.as_in_a_transformer else 0
        return super().least_bytes + self.dtype.itemsize * stream

    def make_inputs(self, device: str = "cuda") -> dict[str, Tensor]:
        inputs = super().make_inputs(device)
        inputs["product"] = self._normal(device, self.m, self.n)  # For timing the norm alone.
        if self.as_in_a_transformer:
            inputs["residual"] = self._normal(device, self.m, self.n)
            inputs["gain"] = self._normal(device, self.n, mean=1, std=0.1)
        return inputs

    def norm_alone(self, inputs: Inputs) -> tuple[Tensor, ...]:
        return self._add_and_normalize(inputs["product"], inputs)

    def pytorch(self, inputs: Inputs) -> tuple[Tensor, ...]:
        return self._add_and_normalize(self.matmul(inputs), inputs)

    def _arguments(self, inputs: Inputs) -> dict[str, Any]:
        stream = {"residual": inputs.get("residual"), "return_sum": self.as_in_a_transformer}
        return super()._arguments(inputs) | stream

    def _add_and_normalize(self, product: Tensor, inputs: Inputs) -> tuple[Tensor, ...]:
        if not self.as_in_a_transformer:
            return (self._normalize(product, inputs),)
        total = product + inputs["residual"]
        return self._normalize(total, inputs), total


class NormLinear(Workload):
    operation = "norm_linear"
    extras = "gain"

    def make_inputs(self, device: str = "cuda") -> dict[str, Tensor]:
        inputs = super().make_inputs(device)
        if self.as_in_a_transformer:
            inputs["gain"] = self._normal(device, self.k, mean=1, std=0.1)
        return inputs

    def norm_alone(self, inputs: Inputs) -> tuple[Tensor, ...]:
        return (self._normalize(inputs["x"], inputs),)

    def pytorch(self, inputs: Inputs) -> tuple[Tensor, ...]:
        return (F.linear(self._normalize(inputs["x"], inputs), inputs["weight"]),)


Operation = type[LinearNorm | NormLinear]
OPERATIONS: dict[str, Operation] = {"linear_norm": LinearNorm, "norm_linear": NormLinear}

_ADS_ROWS = 262144


def _ads(operation: Operation) -> list[Workload]:
    widths = (512, 1024, 2048)
    return [operation(norm, _ADS_ROWS, k, n) for norm in NORMS for k in widths for n in widths]


def _narrow(operation: Operation) -> list[Workload]:
    return [operation(norm, _ADS_ROWS, n, n) for norm in NORMS for n in (64, 128, 256)]


SUITES: dict[str, list[Workload]] = {
    "ads": _ads(LinearNorm),
    "narrow": _narrow(LinearNorm),
    "llm": [
        LinearNorm("layer", 32768, 768, 768, True),
        LinearNorm("layer", 32768, 3072, 768, True),
        LinearNorm("layer", 32768, 1152, 1152, True),
        LinearNorm("rms", 16384, 2048, 2048, True),
        LinearNorm("rms", 16384, 8192, 2048, True),
        LinearNorm("rms", 16384, 4096, 4096, True),
        LinearNorm("rms", 8192, 8192, 8192, True),
    ],
    "pre_ads": _ads(NormLinear),
    "pre_narrow": _narrow(NormLinear),
    "pre_llm": [
        NormLinear("layer", 32768, 768, 2304, True),
        NormLinear("rms", 16384, 2048, 3072, True),
        NormLinear("rms", 16384, 4096, 6144, True),
    ],
    "decode": [NormLinear("rms", m, 4096, 6144, True) for m in (1, 16, 64)],
}
