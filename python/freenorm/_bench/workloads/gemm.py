"""The workloads in which a norm runs inside a GEMM."""

from abc import abstractmethod
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from freenorm._bench.timing import Inputs
from freenorm._bench.workloads.norms import input_gradient
from freenorm._bench.workloads.rows import RowWorkload
from freenorm._bench.workloads.workload import PRODUCT, Results, Way, compiled, operands


class GemmWorkload(RowWorkload):
    """Its GEMMs and its norm can also be timed apart."""

    def matmul(self, inputs: Inputs) -> Results:
        return (F.linear(inputs["x"], inputs["weight"]),)

    @abstractmethod
    def norm_alone(self, inputs: Inputs) -> Results: ...

    def eager_ways(self) -> dict[str, Way]:
        return {"matmul": self._step(self.matmul)} | super().eager_ways()

    def compiled_ways(self) -> dict[str, Way]:
        ways = super().compiled_ways()
        return ways if self.trains else {"norm": compiled(self.norm_alone)} | ways

    @property
    def _norm_width(self) -> int:
        return self.n

    def _gemm_elements(self) -> int:
        return (self.m + self.n) * self.k + self.m * self.n

    def _least_elements(self) -> int:
        rows = self.m * self._norm_width
        stream = rows if self._has_stream else 0
        if not self.trains:
            return self._gemm_elements() + 2 * stream
        # A GEMM has two more in the backward pass, where the norm reads its rows once again.
        return 3 * self._gemm_elements() + rows + 3 * stream

    def _weight(self, device: str, outputs: int, inputs: int) -> Tensor:
        return self._normal(device, outputs, inputs, std=inputs**-0.5)

    def _linear(self, device: str) -> dict[str, Tensor]:
        x = self._normal(device, self.m, self.k)
        return {"x": x, "weight": self._weight(device, self.n, self.k)}

    def _product(self, device: str) -> dict[str, Tensor]:
        return {} if self.trains else {PRODUCT: self._normal(device, self.m, self.n)}

    def _activate(self, rows: Tensor) -> Tensor:
        return rows if self.activation is None else getattr(F, self.activation)(rows)


class LinearNorm(GemmWorkload):
    operation = "linear_norm"

    def norm_alone(self, inputs: Inputs) -> Results:
        return self._normalize(inputs[PRODUCT], inputs)

    def pytorch(self, inputs: Inputs) -> Results:
        return self._normalize(self.matmul(inputs)[0], inputs)

    def _make_inputs(self, device: str) -> dict[str, Tensor]:
        inputs = self._linear(device) | self._product(device)
        if self.as_in_a_transformer:
            inputs["residual"] = self._normal(device, self.m, self.n)
            inputs["norm_weight"] = self._gain(device, self.n)
        return inputs


class NormLinear(GemmWorkload):
    operation = "norm_linear"
    extras = "gain"

    def norm_alone(self, inputs: Inputs) -> Results:
        return self._normalize(inputs["x"], inputs)

    def pytorch(self, inputs: Inputs) -> Results:
        return (self._activate(F.linear(self.norm_alone(inputs)[0], inputs["weight"])),)

    @property
    def _norm_width(self) -> int:
        return self.k

    def _make_inputs(self, device: str) -> dict[str, Tensor]:
        inputs = self._linear(device)
        if self.as_in_a_transformer:
            inputs["norm_weight"] = self._gain(device, self.k)
        return inputs


class LinearNormLinear(LinearNorm):
    """The second weight is [n, n]. `as_in_a_transformer` also adds the biases."""

    operation = "linear_norm_linear"

    def matmul(self, inputs: Inputs) -> Results:
        return (F.linear(F.linear(inputs["x"], inputs["weight1"]), inputs["weight2"]),)

    def pytorch(self, inputs: Inputs) -> Results:
        product = F.linear(inputs["x"], inputs["weight1"], inputs.get("bias1"))
        normed, *total = self._normalize(product, inputs)
        return self._activate(F.linear(normed, inputs["weight2"], inputs.get("bias2"))), *total

    def _gemm_elements(self) -> int:
        return super()._gemm_elements() + (2 * self.m + self.n) * self.n

    def _make_inputs(self, device: str) -> dict[str, Tensor]:
        inputs = super()._make_inputs(device)
        inputs["weight1"] = inputs.pop("weight")
        inputs["weight2"] = self._weight(device, self.n, self.n)
        if self.as_in_a_transformer:
            inputs |= {name: self._normal(device, self.n, std=0.1) for name in ("bias1", "bias2")}
            inputs |= self._affine(device, self.n)
        return inputs


class LinearNormBackward(GemmWorkload):
    operation = "linear_norm_backward"
    can_train = False
    is_backward = True

    def matmul(self, inputs: Inputs) -> Results:
        return (inputs["grad_output"] @ inputs["weight"],)

    def norm_alone(self, inputs: Inputs) -> Results:
        return (input_gradient(self.norm, inputs[PRODUCT], inputs["normalized"], inputs),)

    def pytorch(self, inputs: Inputs) -> Results:
        return (input_gradient(self.norm, self.matmul(inputs)[0], inputs["normalized"], inputs),)

    def eager_ways(self) -> dict[str, Way]:
        """PyTorch has no kernel that starts from normalized rows, and nobody runs the formula."""
        return {"matmul": self.matmul, "freenorm": self.ours}

    def _least_elements(self) -> int:
        return self._gemm_elements() + (2 if self._has_stream else 1) * self.m * self.n

    def _make_inputs(self, device: str) -> dict[str, Tensor]:
        inputs = self._product(device) | {
            "grad_output": self._normal(device, self.m, self.k),
            "weight": self._weight(device, self.k, self.n),
            "normalized": self._normal(device, self.m, self.n),
            "rstd": self._gain(device, self.m).float(),
        }
        if self.as_in_a_transformer:
            inputs["grad_sum"] = self._normal(device, self.m, self.n)
            inputs["norm_weight"] = self._gain(device, self.n)
        return inputs

    def _arguments(self, inputs: Inputs) -> dict[str, Any]:
        return {**operands(inputs), "norm": self.norm}
