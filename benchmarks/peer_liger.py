"""The cases of peers.py as calls of Liger 0.8.7's Triton kernels, beside cuBLAS's GEMMs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

import torch.nn.functional as F

from freenorm._bench.timing import Inputs
from freenorm._bench.workloads.rows import RowWorkload
from freenorm._bench.workloads.workload import EPS, Results, Way

CASTING_MODES = ("llama", "gemma")  # These round a norm's output before and after its gain.


def _ops(name: str) -> Any:
    return import_module(f"{Liger.module}.{name}")


@dataclass
class Liger:
    """Liger has no GELU without a gate, and so no way to run the cases with one."""

    distribution = "liger-kernel"
    module = "liger_kernel.ops"

    autotunes: bool = False

    def ways(self, case: RowWorkload) -> dict[str, Way]:
        if case.operation == "swiglu":
            tuned = {"its own GEMM, autotuned": self._fused_swiglu} if self.autotunes else {}
            return {"cuBLAS": self._swiglu, **tuned}
        functions: dict[str, Callable[[str, Inputs], Results]] = {
            "linear_norm": self._linear_norm,
            "linear_norm_linear": self._seam,
            "norm": self._norm,
            "norm_backward": self._norm_backward,
        }
        function = functions.get(case.operation)
        return {mode: partial(function, mode) for mode in CASTING_MODES} if function else {}

    def _swiglu(self, inputs: Inputs) -> Results:
        gate, up = (F.linear(inputs["x"], inputs[name]) for name in ("gate_weight", "weight"))
        return (_ops("swiglu").swiglu_forward(gate, up)[2],)

    def _fused_swiglu(self, inputs: Inputs) -> Results:
        operands = inputs["x"][None], inputs["gate_weight"], inputs["weight"]
        batch, _ = _ops("mlp").gemm_swiglu(*operands, gate_multiplier=1.0, store_preact=False)
        return (batch[0],)

    def _norm(self, mode: str, inputs: Inputs) -> Results:
        options = {"eps": EPS, "offset": 0.0, "casting_mode": mode, "row_mode": None}
        operands = inputs["x"], inputs.get("norm_weight")
        return (_ops("rms_norm").rms_norm_forward(*operands, **options)[0],)

    def _linear_norm(self, mode: str, inputs: Inputs) -> Results:
        return self._norm(mode, {"x": F.linear(inputs["x"], inputs["weight"])})

    def _seam(self, mode: str, inputs: Inputs) -> Results:
        product = F.linear(inputs["x"], inputs["weight1"])
        operands = product, inputs["residual"], inputs["norm_weight"]
        options = {"eps": EPS, "offset": 0.0, "casting_mode": mode}
        normed, total, *_ = _ops("fused_add_rms_norm").fused_add_rms_norm_forward(
            *operands, **options
        )
        return F.linear(normed, inputs["weight2"]), total

    def _norm_backward(self, mode: str, inputs: Inputs) -> Results:
        """The settings are those that the forward pass would have saved."""
        block, warps = _ops("utils").calculate_settings(inputs["x"].shape[-1])
        code = _ops("rms_norm")._str_to_casting_mode[mode]
        operands = inputs["grad_output"], inputs["x"], inputs["norm_weight"], inputs["rstd"]
        settings = {"casting_mode": code, "BLOCK_SIZE": block, "num_warps": warps}
        options = {"offset": 0.0, "in_place": False, "row_mode": None}
        return tuple(_ops("rms_norm").rms_norm_backward(*operands, **settings, **options))
