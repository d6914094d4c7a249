"""The cases of peers.py as calls of Quack 0.6.5, in each of its likely configurations."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from freenorm._bench.timing import Inputs
from freenorm._bench.workloads.rows import RowWorkload
from freenorm._bench.workloads.workload import EPS, Results, Way

Gemm = Callable[[Any, Inputs], Results]  # It takes a GemmConfig, or None for Quack's autotuner.


class Configuration(NamedTuple):
    """Some fields of Quack's GemmConfig."""

    tile_m: int
    tile_n: int
    pingpong: bool
    cluster_m: int
    cluster_n: int

    def __str__(self) -> str:
        schedule = "ping-pong" if self.pingpong else "cooperative"
        cluster = f"{self.cluster_m}x{self.cluster_n}"
        return f"{self.tile_m}x{self.tile_n} {schedule}, clusters of {cluster}"


# The first is Quack's default.
CONFIGURATIONS = [
    Configuration(128, 192, True, 2, 1),
    Configuration(128, 192, True, 1, 2),
    Configuration(192, 128, True, 2, 1),
    Configuration(192, 128, True, 1, 2),
    Configuration(128, 128, True, 2, 1),
    Configuration(128, 256, False, 2, 1),
    Configuration(256, 128, False, 1, 2),
    Configuration(256, 192, False, 1, 2),
]


@cache
def _gemm_config(configuration: Configuration) -> Any:
    """Quack finds a plan by this object's id, so a freed one could pass for another tile."""
    make = import_module("quack.gemm_config").GemmConfig
    return make(**configuration._asdict(), is_dynamic_persistent=False)


@dataclass
class Quack:
    """Quack multiplies by a [K, N] matrix, which may be a weight's transposed view."""

    distribution = "quack-kernels"
    module = "quack.gemm_interface"

    autotunes: bool = False

    def ways(self, case: RowWorkload) -> dict[str, Way]:
        if case.operation == "norm":
            tuned = {"autotuned": self._tuned_norm} if self.autotunes else {}
            return {"default": self._norm, **tuned}
        if case.operation == "norm_backward":
            tuned = {"autotuned": self._tuned_norm_backward} if self.autotunes else {}
            return {"default": self._norm_backward, **tuned}
        functions: dict[str, Gemm] = {
            "linear_norm": self._linear_norm,
            "bias_tanh_gelu": partial(self._activated, "gelu_tanh_approx", "weight"),
            "bias_erf_gelu": partial(self._activated, "gelu_erf", "weight"),
            "swiglu": partial(self._activated, "swiglu", "interleaved"),
            "linear_norm_linear": self._seam,
            "gelu_backward": self._gelu_backward,
        }
        gemm = functions[case.operation]
        ways: dict[str, Way] = {str(it): partial(self._run, gemm, it) for it in CONFIGURATIONS}
        if self.autotunes:
            ways["autotuned"] = partial(gemm, None)
        if case.operation == "linear_norm":
            ways["cuBLAS"] = self._cublas_norm
        return ways

    @property
    def _gemm(self) -> Any:
        return import_module(self.module)

    @property
    def _norms(self) -> Any:
        return import_module("quack.rmsnorm")

    def _run(self, gemm: Gemm, configuration: Configuration, inputs: Inputs) -> Results:
        return gemm(_gemm_config(configuration), inputs)

    def _activated(self, name: str | None, weight: str, config: Any, inputs: Inputs) -> Results:
        options = {"bias": inputs.get("bias"), "activation": name, "store_preact": False}
        return (self._gemm.gemm_act(inputs["x"], inputs[weight].T, config=config, **options)[1],)

    def _linear_norm(self, config: Any, inputs: Inputs) -> Results:
        return self._norm({"x": self._activated(None, "weight", config, inputs)[0]})

    def _cublas_norm(self, inputs: Inputs) -> Results:
        return self._norm({"x": F.linear(inputs["x"], inputs["weight"])})

    def _seam(self, config: Any, inputs: Inputs) -> Results:
        """The first GEMM applies the gain and measures the rows, and the second scales them."""
        total = torch.empty_like(inputs["residual"])
        scaled, rstd = self._gemm.gemm_rms(
            inputs["x"],
            inputs["weight1"].T,
            C=inputs["residual"],
            norm_weight=inputs["norm_weight"],
            premult_out=total,
            eps=EPS,
            config=config,
        )
        return self._gemm.gemm_norm_act(scaled, inputs["weight2"].T, rstd, config=config)[1], total

    def _gelu_backward(self, config: Any, inputs: Inputs) -> Results:
        """This kernel always writes the activation's output too."""
        operands = inputs["grad_output"], inputs["weight"], inputs["preactivation"]
        options = {"activation": "gelu_erf", "dynamic_scheduler": False}
        return (self._gemm.gemm_dact(*operands, config=config, **options)[0],)

    def _norm(self, inputs: Inputs) -> Results:
        return (self._norms.rmsnorm_fwd(inputs["x"], inputs.get("norm_weight"), eps=EPS)[0],)

    def _tuned_norm(self, inputs: Inputs) -> Results:
        output = torch.empty_like(inputs["x"])
        self._norms.rmsnorm_fwd_tuned(inputs["x"], inputs["norm_weight"], output, eps=EPS)
        return (output,)

    def _norm_backward(self, inputs: Inputs) -> Results:
        operands = inputs["x"], inputs["norm_weight"], inputs["grad_output"], inputs["rstd"]
        return tuple(self._norms.rmsnorm_bwd(*operands)[:2])

    def _tuned_norm_backward(self, inputs: Inputs) -> Results:
        """The tuned kernel leaves the gain's gradient in parts, for its caller to add."""
        x, gain = inputs["x"], inputs["norm_weight"]
        count = import_module("quack.rmsnorm_config").get_sm_count(len(gain), x.device)
        grad_x, parts = torch.empty_like(x), x.new_empty(count, len(gain), dtype=torch.float32)
        operands = x, gain, inputs["grad_output"], inputs["rstd"], grad_x, parts
        self._norms.rmsnorm_bwd_tuned(*operands, has_dw_partial=True)
        return grad_x, parts.sum(0).to(gain.dtype)
