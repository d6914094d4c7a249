"""The workloads of a norm on its own."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import freenorm
from freenorm._bench.timing import Inputs
from freenorm._bench.workloads.rows import RowWorkload
from freenorm._bench.workloads.workload import EPS, Results, Way
from freenorm._calls import stages
from freenorm._calls.checks import NormKind
from freenorm._ops import library, operators
from freenorm._reference.backward import NO_SAVED_BRANCH, NormGradDtypes, SavedRows


def input_gradient(norm: NormKind, grad: Tensor, normalized: Tensor, inputs: Inputs) -> Tensor:
    """A norm's backward pass as a formula, for Inductor to compile."""
    scaled, normalized = grad.float(), normalized.float()
    if "norm_weight" in inputs:
        scaled = scaled * inputs["norm_weight"]
    total = scaled - normalized * (scaled * normalized).mean(-1, keepdim=True)
    if norm == "layer":
        total = total - scaled.mean(-1, keepdim=True)
    return _with_stream(total * inputs["rstd"][:, None], inputs).to(grad.dtype)


def _with_stream(grad: Tensor, inputs: Inputs) -> Tensor:
    return grad + inputs["grad_sum"] if "grad_sum" in inputs else grad


class Norm(RowWorkload):
    """`rms_norm` or `layer_norm`, always with its parameters."""

    operation = "norm"
    shape_form = "MxN"

    def pytorch(self, inputs: Inputs) -> Results:
        return self._normalize(inputs["x"], inputs)

    def least_elements(self) -> int:
        forward, backward = (4, 4) if self._has_stream else (2, 3)
        return (forward + backward if self.trains else forward) * self.m * self.n

    def _make_inputs(self, device: str) -> dict[str, Tensor]:
        names = ("x", "residual") if self._has_stream else ("x",)
        inputs = {name: self._normal(device, self.m, self.n) for name in names}
        return inputs | self._affine(device, self.n)

    @property
    def _function(self) -> Callable[..., Any]:
        return freenorm.rms_norm if self.norm == "rms" else freenorm.layer_norm

    def _arguments(self, inputs: Inputs) -> dict[str, Any]:
        arguments = super()._arguments(inputs)
        del arguments["norm"]
        return {name.removeprefix("norm_"): value for name, value in arguments.items()}


class NormBackward(RowWorkload):
    """The gradients of x and of the parameters, from statistics that are made beforehand.

    It calls the operators that autograd would, so that no forward pass is in the timed graph.
    """

    operation = "norm_backward"
    shape_form = "MxN"
    is_backward = True

    def pytorch(self, inputs: Inputs) -> Results:
        grad, x = inputs["grad_output"], inputs["x"].float()
        centered = x if self.norm == "rms" else x - inputs["mean"][:, None]
        normalized = centered * inputs["rstd"][:, None]
        grad_x = input_gradient(self.norm, grad, normalized, inputs)
        grad_gain = (grad * normalized).sum(0).to(self.dtype)
        return (grad_x, grad_gain) if self.norm == "rms" else (grad_x, grad_gain, grad.sum(0))

    def native(self, inputs: Inputs) -> Results:
        leading = inputs["grad_output"], inputs["x"], [self.n]
        rstd, gain = inputs["rstd"][:, None], inputs["norm_weight"]
        if self.norm == "rms":
            found = torch.ops.aten._fused_rms_norm_backward(*leading, rstd, gain, [True] * 2)
        else:
            found = torch.ops.aten.native_layer_norm_backward(
                *leading, inputs["mean"][:, None], rstd, gain, inputs["norm_bias"], [True] * 3
            )
        return _with_stream(found[0], inputs), *found[1:]

    def ours(self, inputs: Inputs) -> Results:
        operator, is_layer = operators.norm_backward, self.norm == "layer"
        run = (
            operator.reference if library.unsupported_reason(inputs["x"], self.dtype) else operator
        )
        rows = SavedRows(inputs["x"], inputs.get("mean"), inputs["rstd"], is_normalized=False)
        norm = stages.Norm(inputs["norm_weight"], is_present=True, subtracts_mean=is_layer, eps=EPS)
        dtypes = NormGradDtypes(self.dtype, gain=self.dtype, shift=self.dtype if is_layer else None)
        grad, grad_sum = inputs["grad_output"], inputs.get("grad_sum")
        found = run(grad, None, rows, norm, grad_sum, NO_SAVED_BRANCH, dtypes)
        return tuple(gradient for gradient in found if gradient is not None)

    def eager_ways(self) -> dict[str, Way]:
        return {"eager": self.native, "freenorm": self.ours}

    def least_elements(self) -> int:
        return (4 if self._has_stream else 3) * self.m * self.n

    def _make_inputs(self, device: str) -> dict[str, Tensor]:
        names = ("x", "grad_output", "grad_sum") if self._has_stream else ("x", "grad_output")
        inputs = {name: self._normal(device, self.m, self.n) for name in names}
        x = inputs["x"].float()
        if self.norm == "layer":
            inputs["mean"] = x.mean(-1)
            x = x - inputs["mean"][:, None]
        inputs["rstd"] = (x.square().mean(-1) + EPS).rsqrt()
        return inputs | self._affine(device, self.n)
