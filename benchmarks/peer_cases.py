"""The work on which peers.py compares the libraries, as PyTorch code and as calls of freenorm."""

import torch
import torch.nn.functional as F
from torch import Tensor

from freenorm._bench.timing import Inputs
from freenorm._bench.workloads import gemm
from freenorm._bench.workloads.norms import Norm, NormBackward
from freenorm._bench.workloads.rows import RowWorkload
from freenorm._bench.workloads.workload import PRODUCT, Results
from freenorm._calls import checks
from freenorm._calls.links import hidden_link
from freenorm._calls.stages import Linears
from freenorm._ops import operators

NORM_ELEMENTS = 1 << 27
NORM_WIDTHS = (32768, 16384, 8192, 4096, 1024, 768, 128, 1001)


def _hidden(x: Tensor, weights: list[Tensor], biases: list[Tensor], activation: str) -> Results:
    """The first GEMM of `mlp_norm`, which has no norm. A second weight is the gate's."""
    link = hidden_link(Linears(weights, biases), activation)
    return tuple(operators.norm_linear(x, link, [], False).outputs)


class BiasErfGelu(gemm.GemmWorkload):
    """A GEMM, a bias and GELU. Like the next three, it has no norm."""

    operation, approximate = "bias_erf_gelu", "none"

    def pytorch(self, inputs: Inputs) -> Results:
        product = F.linear(inputs["x"], inputs["weight"], inputs["bias"])
        return (F.gelu(product, approximate=self.approximate),)

    def ours(self, inputs: Inputs) -> Results:
        activation = "gelu_tanh" if self.approximate == "tanh" else "gelu"
        return _hidden(inputs["x"], [inputs["weight"]], [inputs["bias"]], activation)

    def _make_inputs(self, device: str) -> dict[str, Tensor]:
        return super()._make_inputs(device) | {"bias": self._normal(device, self.n, std=0.1)}


class BiasTanhGelu(BiasErfGelu):
    operation, approximate = "bias_tanh_gelu", "tanh"


class SwiGlu(gemm.GemmWorkload):
    """Each weight has N rows. "interleaved" has both in one, with the gate's in its even rows."""

    operation = "swiglu"

    def pytorch(self, inputs: Inputs) -> Results:
        return (F.silu(F.linear(inputs["x"], inputs["gate_weight"])) * self.matmul(inputs)[0],)

    def ours(self, inputs: Inputs) -> Results:
        return _hidden(inputs["x"], [inputs["weight"], inputs["gate_weight"]], [], "silu")

    def _make_inputs(self, device: str) -> dict[str, Tensor]:
        inputs, gate = super()._make_inputs(device), self._weight(device, self.n, self.k)
        interleaved = torch.stack([gate, inputs["weight"]], dim=1).flatten(0, 1)
        return inputs | {"gate_weight": gate, "interleaved": interleaved}


class GeluBackward(gemm.GemmWorkload):
    """The input gradient of an MLP's down projection, times the slope of the exact GELU."""

    operation = "gelu_backward"

    def pytorch(self, inputs: Inputs) -> Results:
        product = inputs["grad_output"] @ inputs["weight"]
        return (torch.ops.aten.gelu_backward(product, inputs["preactivation"]),)

    def ours(self, inputs: Inputs) -> Results:
        operands = inputs["grad_output"], inputs["weight"], [inputs["preactivation"]]
        found = operators.linear_activation_backward(*operands, checks.activation("gelu"), [], None)
        return tuple(found.grads)

    def _make_inputs(self, device: str) -> dict[str, Tensor]:
        return {
            "grad_output": self._normal(device, self.m, self.k),
            "weight": self._weight(device, self.k, self.n),
            "preactivation": self._normal(device, self.m, self.n),
        }


class Seam(gemm.LinearNormLinear):
    """It has a residual and a gain but no biases, as Quack's GEMMs for it take none."""

    def _make_inputs(self, device: str) -> dict[str, Tensor]:
        inputs = super()._make_inputs(device)
        return {name: inputs[name] for name in inputs if name not in ("bias1", "bias2", PRODUCT)}


def name_of(case: RowWorkload) -> str:
    return f"peers/{case.operation}/{str(case).rpartition('/')[2]}"


# Every norm is an RMSNorm.
CASES: list[RowWorkload] = [
    gemm.LinearNorm("rms", 262144, 512, 512),
    BiasTanhGelu("rms", 32768, 768, 3072),
    BiasErfGelu("rms", 32768, 768, 3072),
    SwiGlu("rms", 16384, 2048, 8192),
    Seam("rms", 32768, 768, 768, has_extras=True),
    Seam("rms", 16384, 2048, 2048, has_extras=True),
    Seam("rms", 16384, 4096, 4096, has_extras=True),
    GeluBackward("rms", 32768, 768, 3072),
    *(
        kind("rms", NORM_ELEMENTS // width, width, width)
        for width in NORM_WIDTHS
        for kind in (Norm, NormBackward)
    ),
]
