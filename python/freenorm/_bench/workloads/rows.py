"""What the workloads of a norm over a matrix's rows share, with or without a GEMM."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from torch import Tensor

from freenorm._bench.timing import Inputs
from freenorm._bench.workloads.workload import EPS, NORMS, UPSTREAM, Results, Workload
from freenorm._calls.checks import NormKind

Activation = Literal["gelu", "relu", "silu"] | None


@dataclass(frozen=True)
class RowWorkload(Workload):
    """From [m, k] to [m, n]. The extras are a gain, and any residual stream."""

    extras: ClassVar[str] = "residual"

    norm: NormKind
    m: int
    k: int
    n: int
    activation: Activation = None

    @classmethod
    def of_shape(cls, shape: Sequence[int], has_extras: bool) -> list[Workload]:
        m, *widths = shape
        return [cls(norm, m, widths[0], widths[-1], has_extras=has_extras) for norm in NORMS]

    @property
    def has_gemm(self) -> bool:
        """Without a GEMM, k is n."""
        return "K" in self.shape_form

    def __str__(self) -> str:
        options = (self.norm, self.extras if self.has_extras else None, self.activation)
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
        return self.has_extras and self.extras == "residual"

    @property
    def _result_widths(self) -> tuple[int, ...]:
        return (self.n, self.n) if self._has_stream else (self.n,)

    def _options(self) -> dict[str, Any]:
        stream = {"return_sum": True} if self._has_stream else {}
        activation = {"activation": self.activation} if self.activation else {}
        return {"norm": self.norm, "eps": EPS, **stream, **activation}

    def _normalize(self, rows: Tensor, inputs: Inputs) -> Results:
        """The norm's output, then any sum."""
        total = rows + inputs["residual"] if self._has_stream else rows
        output = self._norm(total, inputs)
        return (output, total) if self._has_stream else (output,)
