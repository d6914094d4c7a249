"""The workload of a whole pre-norm MLP."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from freenorm._bench.timing import Inputs
from freenorm._bench.workloads.gemm import NormLinear
from freenorm._bench.workloads.workload import Results, Way, Workload


class NormMLP(NormLinear):
    """From [m, k] through [m, n] and back. `"silu"` comes with a gate, and the rest with biases."""

    operation = "norm_mlp"

    @classmethod
    def of_shape(cls, shape: Sequence[int], extras: bool) -> list[Workload]:
        m, k, n = shape
        return [cls("rms", m, k, n, extras, "silu"), cls("layer", m, k, n, extras, "gelu")]

    def __str__(self) -> str:
        return super().__str__().replace("silu", "swiglu")

    def matmul(self, inputs: Inputs) -> Results:
        """The gate is a second result, so that it has a gradient without an elementwise kernel."""
        output = F.linear(F.linear(inputs["x"], inputs["up_weight"]), inputs["down_weight"])
        return (output, F.linear(inputs["x"], inputs["gate_weight"])) if self._gated else (output,)

    def pytorch(self, inputs: Inputs) -> Results:
        def linear(name: str, rows: Tensor) -> Tensor:
            return F.linear(rows, inputs[f"{name}_weight"], inputs.get(f"{name}_bias"))

        (normed,) = self.norm_alone(inputs)
        up = linear("up", normed)
        hidden = self._activate(linear("gate", normed)) * up if self._gated else self._activate(up)
        return (linear("down", hidden) + inputs["x"],)

    def compiled_ways(self) -> dict[str, Way]:
        """The GEMMs and the norm do not add up to an MLP, so the norm is not timed apart."""
        return {"compiled": super().compiled_ways()["compiled"]}

    @property
    def _gated(self) -> bool:
        return self.activation == "silu"

    @property
    def _result_widths(self) -> tuple[int, ...]:
        return (self.k, self.n) if self._gated else (self.k,)

    def _gemm_elements(self) -> int:
        gate, residual = self._gated * self.n * self.k, self.m * self.k
        return 2 * super()._gemm_elements() + gate + residual

    def _make_inputs(self, device: str) -> dict[str, Tensor]:
        inputs = {
            "x": self._normal(device, self.m, self.k),
            "up_weight": self._weight(device, self.n, self.k),
            "down_weight": self._weight(device, self.k, self.n),
        }
        if self._gated:
            inputs["gate_weight"] = self._weight(device, self.n, self.k)
        else:
            inputs["up_bias"] = self._normal(device, self.n, std=0.1)
            inputs["down_bias"] = self._normal(device, self.k, std=0.1)
        return inputs | self._affine(device, self.k) if self.as_in_a_transformer else inputs
