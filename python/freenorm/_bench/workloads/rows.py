"""What the workloads of a norm over a matrix's rows share, with or without a GEMM."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from torch import Tensor

from freenorm._bench.timing import Inputs
from freenorm._bench.workloads.workload import (
    EPS,
    NORMS,
    UPSTREAM,
    Results,
    Workload,
    normalize,
    operands,
)
from freenorm._calls.checks import NormKind

Activation = Literal["gelu", "relu", "silu"] | None


@dataclass(frozen=True)
class RowWorkload(Workload):
    """From [m, k] to [m, n]. `as_in_a_transformer` adds a gain, and any residual stream."""

    shape_form = "MxKxN"
    extras: ClassVar[str] = "residual"
    can_train = True

    norm: NormKind
    m: int
    k: int
    n: int
    as_in_a_transformer: bool = False
    activation: Activation = None

    @classmethod
    def of_shape(cls, shape: Sequence[int], extras: bool) -> list[Workload]:
        m, *widths = shape
        return [cls(norm, m, widths[0], widths[-1], extras) for norm in NORMS]

    @property
    def has_gemm(self) -> bool:
        """If not, k is n."""
        return "K" in self.shape_form

    def __str__(self) -> str:
        options = (self.norm, self.extras if self.as_in_a_transformer else None, self.activation)
        shape = (self.m, self.k, self.n) if self.has_gemm else (self.m, self.n)
        return f"{'+'.join(filter(None, options))}/{'x'.join(map(str, shape))}"

    def make_inputs(self, device: str = "cuda") -> dict[str, Tensor]:
        inputs = self._make_inputs(device)
        if self.trains:
            for name, width in zip(UPSTREAM, self._result_widths, strict=False):
                inputs[name] = self._normal(device, self.m, width)
        return inputs

    @abstractmethod
    def _make_inputs(self, device: str) -> dict[str, Tensor]: ...

    @property
    def _has_stream(self) -> bool:
        return self.as_in_a_transformer and self.extras == "residual"

    @property
    def _result_widths(self) -> tuple[int, ...]:
        return (self.n, self.n) if self._has_stream else (self.n,)

    def _arguments(self, inputs: Inputs) -> dict[str, Any]:
        arguments: dict[str, Any] = {**operands(inputs), "norm": self.norm, "eps": EPS}
        if self._has_stream:
            arguments["return_sum"] = True
        if self.activation:
            arguments["activation"] = self.activation
        return arguments

    def _normalize(self, rows: Tensor, inputs: Inputs) -> Results:
        """The norm's output, then any sum."""
        total = rows + inputs["residual"] if self._has_stream else rows
        output = normalize(self.norm, total, inputs.get("norm_weight"), inputs.get("norm_bias"))
        return (output, total) if self._has_stream else (output,)
