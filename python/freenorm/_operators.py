"""Defines the private PyTorch operators. Their CUDA kernels are in src/torch/operators.cpp.

`_linear_norm` and `_norm` return the output and the sum, which is an empty placeholder unless it is
asked for. `_norm_linear` returns an output for each weight. Its `biases` is empty, or has for each
weight a bias, an empty placeholder, or if `folded` the terms of the fold.
"""

from collections.abc import Callable
from typing import TypeVar

import torch

from freenorm import _gradients, _reference

Results = TypeVar("Results")

_NORM_OPTIONS = "bool subtracts_mean, float eps, bool zero_centered"
_LINEAR_NORM = (
    "(Tensor x, Tensor weight, Tensor? bias, Tensor? norm_weight, Tensor? norm_bias,"
    f" Tensor? residual, Tensor? post_residual, {_NORM_OPTIONS}, bool return_sum, int[] request)"
)
_NORM_LINEAR = (
    "(Tensor x, Tensor[] weights, Tensor[] biases, Tensor? norm_weight, Tensor? norm_bias,"
    f" {_NORM_OPTIONS}, int activation, bool folded, int[] request)"
)
_NORM = (
    "(Tensor x, Tensor? weight, Tensor? bias, Tensor? residual,"
    f" {_NORM_OPTIONS}, bool return_sum, ScalarType dtype)"
)


def _define(
    name: str,
    schema: str,
    reference: Callable[..., Results],
    save: Callable[..., None],
    backward: Callable[..., _gradients.Gradients],
) -> Callable[..., Results]:
    qualified = f"freenorm::{name}"
    torch.library.define(qualified, schema, tags=torch.Tag.pt2_compliant_tag)
    # Lets a graph that was exported on a GPU run on a CPU.
    torch.library.impl(qualified, "cpu", reference)
    # The reference's results are contiguous like the kernels', so it also serves to trace shapes.
    torch.library.register_fake(qualified, reference)
    torch.library.register_autograd(qualified, backward, setup_context=save)
    operator: Callable[..., Results] = getattr(torch.ops.freenorm, name).default

    def call(*values: object) -> Results:
        try:
            return operator(*values)
        except RuntimeError as error:
            # The stable ABI cannot raise this type, which programs catch to shrink their batch.
            if str(error).startswith("CUDA out of memory"):
                raise torch.OutOfMemoryError(str(error)) from None
            raise

    return call


linear_norm = _define(
    "_linear_norm",
    f"{_LINEAR_NORM} -> (Tensor, Tensor)",
    _reference.linear_norm,
    _gradients.save_linear_norm,
    _gradients.linear_norm_backward,
)
norm_linear = _define(
    "_norm_linear",
    f"{_NORM_LINEAR} -> Tensor[]",
    _reference.norm_linear,
    _gradients.save_norm_linear,
    _gradients.norm_linear_backward,
)
norm = _define(
    "_norm",
    f"{_NORM} -> (Tensor, Tensor)",
    _reference.norm,
    _gradients.save_norm,
    _gradients.norm_backward,
)

torch.library.define("freenorm::_plan_linear_norm", f"{_LINEAR_NORM} -> (bool, str, str)")
torch.library.define("freenorm::_plan_norm_linear", f"{_NORM_LINEAR} -> (bool, str, str)")
torch.library.define("freenorm::_cuda_version", "() -> int")
plan_linear_norm = torch.ops.freenorm._plan_linear_norm.default
plan_norm_linear = torch.ops.freenorm._plan_norm_linear.default
cuda_version = torch.ops.freenorm._cuda_version.default
