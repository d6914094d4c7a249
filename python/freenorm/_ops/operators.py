"""Defines the private PyTorch operators. Their CUDA kernels are in src/torch.

A result that was not asked for is None. Each statistic is a vector, with one value for each row.
"""

import re
from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any, ClassVar

import torch
from torch.utils.flop_counter import register_flop_formula

from freenorm._ops.batching import Merger, Rows, vmap_rule
from freenorm._reference import backward as _reference_backward
from freenorm._reference import forward as _reference
from freenorm._reference import mlp as _reference_mlp

Shape = Sequence[int]

# Any strides would be right, but others than the traced ones might cost a copy.
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)


class Operator:
    names: ClassVar[list[str]] = []  # Of all that have been defined.

    def __init__(
        self,
        name: str,
        arguments: str,
        results: str,
        reference: Callable[..., Any],
        *,
        flops: Callable[..., int] | None = None,
        has_planner: bool = False,
        batching: Merger | None = None,
    ) -> None:
        """`flops` gets the arguments, with shapes for tensors. Without `batching`, `vmap` loops."""
        self.name = f"freenorm::_{name}"
        self.names.append(self.name)
        self.reference = reference
        torch.library.define(self.name, f"({arguments}) -> {results}", tags=_TAGS)
        # Lets a graph that was exported on a GPU run on a CPU.
        torch.library.impl(self.name, "cpu", reference)
        # Its results are contiguous like the kernels', so the reference also serves for tracing.
        torch.library.register_fake(self.name, reference)
        packet = getattr(torch.ops.freenorm, f"_{name}")
        self._overload = packet.default
        self.tensor_arguments = re.findall(r"Tensor\S* (\w+)", arguments)
        names = [argument.name for argument in self._overload._schema.arguments]
        torch.library.register_vmap(self.name, partial(vmap_rule, self, names, batching))
        if flops:
            register_flop_formula(packet)(flops)
        if has_planner:
            torch.library.define(f"freenorm::_plan_{name}", f"({arguments}) -> (bool, str, str)")
            self.plan = getattr(torch.ops.freenorm, f"_plan_{name}").default

    def __call__(self, *arguments: object) -> Any:
        try:
            return self._overload(*arguments)
        except RuntimeError as error:
            # The stable ABI cannot raise this type, which programs catch to shrink their batch.
            if str(error).startswith("CUDA out of memory"):
                raise torch.OutOfMemoryError(str(error)) from None
            raise

    def below_autograd(self, *arguments: object) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return self(*arguments)


# As in PyTorch, only matrix products count.
def _product_flops(x: Shape, *weights: Shape | None) -> int:
    return 2 * prod(x[:-1]) * sum(prod(weight) for weight in weights if weight is not None)


def _mlp_flops(x: Shape, up: Shape, gate: Shape | None, down: Shape, *_: Any, **__: Any) -> int:
    return _product_flops(x, up, gate, down)


_AFFINE = "Tensor? norm_weight, Tensor? norm_bias"
_NORM_OPTIONS = "bool subtracts_mean, float eps, bool zero_centered"
_KEEPS_ROWS = "bool keeps=False, ScalarType? rows_dtype=None"
_MLP = (
    "Tensor x, Tensor up_weight, Tensor? gate_weight, Tensor down_weight, Tensor? up_bias,"
    " Tensor? gate_bias, Tensor? down_bias"
)

# Returns the output, the sum, the normalized rows, the mean and the rstd. It `keeps` the rstd, and
# LayerNorm's mean unless the rows are normalized.
norm = Operator(
    "norm",
    f"Tensor x, {_AFFINE}, Tensor? residual, {_NORM_OPTIONS}, bool return_sum, ScalarType dtype,"
    f" {_KEEPS_ROWS}",
    "(Tensor, Tensor?, Tensor?, Tensor?, Tensor?)",
    _reference.norm,
    batching=Rows("x", "residual"),
)

# The same, but rows that it keeps in another dtype than that of x are the sum, with its mean.
linear_norm = Operator(
    "linear_norm",
    f"Tensor x, Tensor weight, Tensor? bias, {_AFFINE}, Tensor? residual, Tensor? post_residual,"
    f" {_NORM_OPTIONS}, bool return_sum, ScalarType dtype, int[] request, {_KEEPS_ROWS}",
    "(Tensor, Tensor?, Tensor?, Tensor?, Tensor?)",
    _reference.linear_norm,
    flops=lambda x, weight, *_, **__: _product_flops(x, weight),
    has_planner=True,
    batching=Rows("x", "residual", "post_residual"),
)

# Returns each weight's output, followed by its preactivation if it `keeps` those.
norm_linear = Operator(
    "norm_linear",
    f"Tensor x, Tensor[] weights, Tensor[] biases, {_AFFINE}, {_NORM_OPTIONS}, int activation,"
    " bool folded, int[] request, bool keeps=False",
    "Tensor[]",
    _reference.norm_linear,
    flops=lambda x, weights, *_, **__: _product_flops(x, *weights),
    has_planner=True,
    batching=Rows("x"),
)

# The same for one weight and no norm. With no activation, it can add a residual before it rounds.
# That sum's `dtype` may be fp32.
linear = Operator(
    "linear",
    "Tensor x, Tensor weight, Tensor? bias, int activation, int[] request, bool keeps=False,"
    " Tensor? residual=None, ScalarType? dtype=None",
    "(Tensor, Tensor?)",
    _reference.linear,
    flops=lambda x, weight, *_, **__: _product_flops(x, weight),
    has_planner=True,
    batching=Rows("x", "residual"),
)

# Returns the output, the sum, the normalized rows, the rstd and the preactivation.
linear_norm_linear = Operator(
    "linear_norm_linear",
    f"Tensor x, Tensor weight1, Tensor weight2, Tensor? bias1, Tensor? bias2, {_AFFINE},"
    f" Tensor? residual, {_NORM_OPTIONS}, bool return_sum, int activation, int[] request,"
    " bool keeps_rows=False, bool keeps_preactivation=False",
    "(Tensor, Tensor?, Tensor?, Tensor?, Tensor?)",
    partial(_reference.in_two_halves, _reference.linear_norm, _reference.linear),
    flops=lambda x, weight1, weight2, *_, **__: _product_flops(x, weight1, weight2),
    batching=Rows("x", "residual"),
)
torch.library.impl(
    linear_norm_linear.name, "cuda", partial(_reference.in_two_halves, linear_norm, linear)
)

# The first half of an MLP. Returns the hidden tensor and, if it `keeps` them, which takes an
# activation or a gate, the up projection and the gate's. Unless it `normalizes`, it has no affine.
hidden = Operator(
    "hidden",
    "Tensor x, Tensor up_weight, Tensor? gate_weight, Tensor? up_bias, Tensor? gate_bias,"
    f" {_AFFINE}, bool normalizes, {_NORM_OPTIONS}, int activation, int[] request,"
    " bool keeps=False",
    "(Tensor, Tensor?, Tensor?)",
    _reference_mlp.hidden,
    flops=lambda x, up, gate, *_, **__: _product_flops(x, up, gate),
    has_planner=True,
    batching=Rows("x"),
)

# Returns the output, and those results of `hidden` that there are: torch.jit.trace takes no None.
norm_mlp = Operator(
    "norm_mlp",
    f"{_MLP}, {_AFFINE}, {_NORM_OPTIONS}, bool add_input, int activation, int[] request,"
    " bool keeps_preactivations=False",
    "Tensor[]",
    partial(_reference_mlp.norm_mlp, _reference_mlp.hidden, _reference.linear),
    flops=_mlp_flops,
    batching=Rows("x"),
)
torch.library.impl(norm_mlp.name, "cuda", partial(_reference_mlp.norm_mlp, hidden, linear))

# Returns the results of `linear_norm`, and those of `hidden`.
mlp_norm = Operator(
    "mlp_norm",
    f"{_MLP}, {_AFFINE}, Tensor? residual, {_NORM_OPTIONS}, bool return_sum, int activation,"
    f" int[] request, bool keeps_preactivations=False, {_KEEPS_ROWS}",
    "(Tensor, Tensor?, Tensor?, Tensor?, Tensor?, Tensor, Tensor?, Tensor?)",
    partial(_reference_mlp.mlp_norm, _reference_mlp.hidden, _reference.linear_norm),
    flops=_mlp_flops,
    batching=Rows("x", "residual"),
)
torch.library.impl(mlp_norm.name, "cuda", partial(_reference_mlp.mlp_norm, hidden, linear_norm))

# The rest follow include/freenorm/backward.h, and have no derivatives. Given the norm's eps, the
# first corrects for the rounding of the normalized rows.
linear_norm_backward = Operator(
    "linear_norm_backward",
    "Tensor[] grads, Tensor[] weights, Tensor normalized, Tensor rstd, Tensor? norm_weight,"
    " Tensor? grad_sum, bool subtracts_mean, bool zero_centered, ScalarType dtype, int[] request,"
    " float? eps=None",
    "Tensor",
    _reference_backward.linear_norm_backward,
    flops=lambda grads, weights, *_, **__: _product_flops(grads[0], *weights),
    has_planner=True,
    batching=Rows("normalized", "grads", "grad_sum", statistics=["rstd"]),
)

# Takes the gradient of an MLP's output back to the up projection and the gate's. Returns those two
# gradients, and with `sums` their column sums. Where the sign is enough, `up` may be activated.
linear_activation_backward = Operator(
    "linear_activation_backward",
    "Tensor grad, Tensor weight, Tensor up, Tensor? gate, int activation, bool sums, int[] request",
    "(Tensor, Tensor?, Tensor?, Tensor?)",
    _reference_backward.linear_activation_backward,
    flops=lambda grad, weight, *_, **__: _product_flops(grad, weight),
    has_planner=True,
)

norm_backward = Operator(
    "norm_backward",
    "Tensor grad, Tensor x, Tensor? mean, Tensor rstd, bool is_normalized, Tensor? norm_weight,"
    f" Tensor? grad_sum, {_NORM_OPTIONS}, ScalarType? input_dtype,"
    " ScalarType? copy_dtype, ScalarType? gain_dtype, ScalarType? shift_dtype,"
    " ScalarType? bias_dtype",
    "(Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)",
    _reference_backward.norm_backward,
)

fold_backward = Operator(
    "fold_backward",
    f"Tensor weight, Tensor? grad_folded, Tensor? grad_bias, {_AFFINE}, bool zero_centered,"
    " ScalarType? weight_dtype, ScalarType? gain_dtype, ScalarType? shift_dtype",
    "(Tensor?, Tensor?, Tensor?)",
    _reference_backward.fold_backward,
)

# Returns `left @ right`, in their dtype or in fp32. See include/freenorm/product.h.
product = Operator(
    "product",
    "Tensor left, Tensor right, ScalarType dtype",
    "Tensor[]",
    _reference_backward.product,
    flops=lambda left, right, *_, **__: _product_flops(left, right),
    batching=Rows("left"),
)

torch.library.define("freenorm::_cuda_version", "() -> int")
cuda_version = torch.ops.freenorm._cuda_version.default
