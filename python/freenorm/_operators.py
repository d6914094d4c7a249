"""Defines the private PyTorch operators. Their CUDA kernels are in src/torch/operators.cpp.

Each returns the output and the sum, which is an empty placeholder unless it is asked for.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from freenorm import _gradients, _reference

_NORM_OPTIONS = "bool subtracts_mean, float eps, bool zero_centered, bool return_sum"
_LINEAR_NORM = (
    "(Tensor x, Tensor weight, Tensor? bias, Tensor? norm_weight, Tensor? norm_bias,"
    f" Tensor? residual, Tensor? post_residual, {_NORM_OPTIONS}, int[] request)"
)
_NORM = (
    f"(Tensor x, Tensor? weight, Tensor? bias, Tensor? residual, {_NORM_OPTIONS}, ScalarType dtype)"
)


def _define(
    name: str,
    arguments: str,
    reference: Callable[..., tuple[Tensor, Tensor]],
    save: Callable[..., None],
    backward: Callable[..., _gradients.Gradients],
) -> Callable[..., tuple[Tensor, Tensor]]:
    qualified = f"freenorm::{name}"
    torch.library.define(
        qualified, f"{arguments} -> (Tensor, Tensor)", tags=torch.Tag.pt2_compliant_tag
    )
    # Lets a graph that was exported on a GPU run on a CPU.
    torch.library.impl(qualified, "cpu", reference)
    # The reference's results are contiguous like the kernels', so it also serves to trace shapes.
    torch.library.register_fake(qualified, reference)
    torch.library.register_autograd(qualified, backward, setup_context=save)
    operator: Callable[..., tuple[Tensor, Tensor]] = getattr(torch.ops.freenorm, name).default

    def call(*values: object) -> tuple[Tensor, Tensor]:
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
    _LINEAR_NORM,
    _reference.linear_norm,
    _gradients.save_linear_norm,
    _gradients.linear_norm_backward,
)
norm = _define("_norm", _NORM, _reference.norm, _gradients.save_norm, _gradients.norm_backward)

torch.library.define("freenorm::_plan_linear_norm", f"{_LINEAR_NORM} -> (bool, str, str)")
torch.library.define("freenorm::_cuda_version", "() -> int")
plan_linear_norm = torch.ops.freenorm._plan_linear_norm.default
cuda_version = torch.ops.freenorm._cuda_version.default
