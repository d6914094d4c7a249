"""The workloads in which a norm runs inside a GEMM."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from freenorm._bench.timing import Inputs
from freenorm._bench.workloads.norms import input_gradient
from freenorm._bench.workloads.rows import RowWorkload
from freenorm._bench.workloads.workload import PRODUCT, Results, Way, Workload, compiled


class GemmWorkload(RowWorkload):
    """A workload whose GEMMs and norm can also be timed apart."""

    def matmul(self, inputs: Inputs) -> Results:
        return (F.linear(inputs["x"], inputs["weight"]),)

    def norm_alone(self, inputs: Inputs) -> Results:
        return self._normalize(inputs[PRODUCT], inputs)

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

    def least_elements(self) -> int:
        rows = self.m * self._norm_width
        stream = rows if self._has_stream else 0
        if not self.trains:
            return self._gemm_elements() + 2 * stream
        # A GEMM has two more in the backward pass, where the norm reads its rows once again.
        return 3 * self._gemm_elements() + rows + 3 * stream

    def _weight(self, device: str, outputs: int, inputs: int) -> Tensor:
        return self._normal(device, outputs, inputs, std=inputs**-0.5)

    def _make_inputs(self, device: str) -> dict[str, Tensor]:
        x = self._normal(device, self.m, self.k)
        return {"x": x, "weight": self._weight(device, self.n, self.k)} | self._extras(device)

    def _extras(self, device: str, stream: str = "residual") -> dict[str, Tensor]:
        inputs = {stream: self._normal(device, self.m, self.n)} if self._has_stream else {}
        if self.has_extras:
            inputs["norm_weight"] = self._gain(device, self._norm_width)
        return inputs

    def _product(self, device: str) -> dict[str, Tensor]:
        return {} if self.trains else {PRODUCT: self._normal(device, self.m, self.n)}

    def _activate(self, rows: Tensor) -> Tensor:
        return rows if self.activation is None else getattr(F, self.activation)(rows)


class LinearNorm(GemmWorkload):
    operation = "linear_norm"

    def pytorch(self, inputs: Inputs) -> Results:
        return self._normalize(self.matmul(inputs)[0], inputs)

    def _make_inputs(self, device: str) -> dict[str, Tensor]:
        return super()._make_inputs(device) | self._product(device)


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


class LinearNormLinear(LinearNorm):
    """The second weight is [n, n]. The extras include the biases."""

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
        if self.has_extras:
            inputs |= {name: self._normal(device, self.n, std=0.1) for name in ("bias1", "bias2")}
            inputs |= self._affine(device, self.n)
        return inputs


class LinearNormBackward(GemmWorkload):
    operation = "linear_norm_backward"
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

    def least_elements(self) -> int:
        return self._gemm_elements() + (2 if self._has_stream else 1) * self.m * self.n

    def _make_inputs(self, device: str) -> dict[str, Tensor]:
        return {
            "grad_output": self._normal(device, self.m, self.k),
            "weight": self._weight(device, self.k, self.n),
            "normalized": self._normal(device, self.m, self.n),
            "rstd": self._gain(device, self.m).float(),
            **self._product(device),
            **self._extras(device, "grad_sum"),
        }

    def _options(self) -> dict[str, Any]:
        return {"norm": self.norm}


class NormMLP(NormLinear):
    """From [m, k] through [m, n] and back. `"silu"` comes with a gate, and the rest with biases."""

    operation = "norm_mlp"

    @classmethod
    def of_shape(cls, shape: Sequence[int], has_extras: bool) -> list[Workload]:
        m, k, n = shape
        mlp = partial(cls, m=m, k=k, n=n, has_extras=has_extras)
        return [mlp("rms", activation="silu"), mlp("layer", activation="gelu")]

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
        return Workload.compiled_ways(self)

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
        return inputs | self._affine(device, self.k) if self.has_extras else inputs
