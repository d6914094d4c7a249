"""The stages that operations are made of. Each declares its options, their checks and its formula.

A stage's fields become arguments of the operators that take it, and src/torch/stages.h has a
struct with the same fields.
"""

from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple, TypedDict

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from freenorm._calls import checks
from freenorm._calls.arithmetic import add, rounded_if, widened
from freenorm._calls.checks import Operands
from freenorm._calls.tracing import is_forward_mode

# `vmap` and DTensors divide the tensors with these marks. Every other tensor serves all rows.
PerRow = Annotated[Tensor, "[..., width], with a row for each row of the input"]
Statistic = Annotated[Tensor, "a vector with a value for each row of the input"]


class Layer(NamedTuple):
    """A linear layer as a user passed it. `pattern` turns "weight" or "bias" into its name."""

    weight: Any
    bias: Any
    pattern: str = "%s"


def is_several(argument: object) -> bool:
    if isinstance(argument, (Tensor, str)):  # Asking whether it is a `Sequence` is slow.
        return False
    return isinstance(argument, (list, Sequence, nn.ParameterList))


def pair_up(weight: Any, bias: Any) -> list[Layer]:
    """The layers of a function that takes one weight or a sequence of them."""
    if not is_several(weight):
        return [Layer(weight, bias)]
    if len(weight) == 0:
        raise ValueError("weight is an empty sequence; expected at least one")
    if bias is None:
        bias = [None] * len(weight)
    if not is_several(bias):
        raise TypeError(f"bias is a {type(bias).__name__}; expected a sequence, like weight")
    if len(bias) != len(weight):
        raise ValueError(f"bias has {len(bias)} entries; expected {len(weight)}, like weight")
    return [Layer(weight[i], bias[i], f"%s[{i}]") for i in range(len(weight))]


class Linears(NamedTuple):
    """Linear layers that read one input."""

    weights: list[Tensor]
    # Either empty, or as long as `weights`, with an empty tensor for a layer that has no bias.
    biases: list[Tensor]

    @staticmethod
    def checked(operands: Operands, width: int, *layers: Layer, source: str = "") -> "Linears":
        """`source` names the argument that sets the input's `width`, unless that is the input."""
        weights, has_bias = [], False
        for weight, bias, pattern in layers:
            operands.weight(pattern % "weight", weight, width, source)
            weights.append(operands.cast(weight))
            if bias is not None:
                operands.addend(pattern % "bias", bias, (weight.shape[0],))
                has_bias = True
        if not has_bias:
            return Linears(weights, [])
        biases = [weights[0].new_empty(0) if it.bias is None else it.bias for it in layers]
        return Linears(weights, biases)

    def width(self) -> int:
        """The number of the first layer's outputs."""
        return self.weights[0].shape[0]

    def apply(self, rows: Tensor) -> list[Tensor]:
        products = [F.linear(rows, weight.to(rows.dtype)) for weight in self.weights]
        for index, bias in enumerate(self.biases):
            products[index] = add(products[index], bias if bias.numel() > 0 else None)
        return products


class NormOptions(TypedDict, total=False):
    """The keyword arguments that make a `Norm`, for the overloads of the public functions."""

    norm_weight: Tensor | None
    norm_bias: Tensor | None
    eps: float
    zero_centered: bool


class Norm(NamedTuple):
    """LayerNorm or RMSNorm over the last dimension. The defaults stand for no norm."""

    weight: Tensor | None = None
    bias: Tensor | None = None
    is_present: bool = False
    subtracts_mean: bool = False
    eps: float = 0.0
    zero_centered: bool = False

    @staticmethod
    def checked(
        operands: Operands,
        width: int,
        kind: str,
        weight: Tensor | None,
        bias: Tensor | None,
        eps: float,
        *,
        zero_centered: bool = False,
        pattern: str = "norm_%s",
    ) -> "Norm":
        if weight is not None:
            operands.addend(pattern % "weight", weight, (width,))
        if bias is not None:
            operands.addend(pattern % "bias", bias, (width,))
        return Norm(
            weight,
            bias,
            is_present=True,
            subtracts_mean=checks.subtracts_mean(kind),
            eps=checks.eps(eps),
            zero_centered=checks.flag("zero_centered", zero_centered),
        )

    def has_affine(self) -> bool:
        return self.weight is not None or self.bias is not None

    def with_affine(self, weight: Tensor | None = None, bias: Tensor | None = None) -> "Norm":
        return Norm(weight, bias, *self[2:])

    def gain(self, dtype: torch.dtype) -> Tensor | None:
        if self.weight is None:
            return None
        return 1 + self.weight.to(dtype) if self.zero_centered else self.weight.to(dtype)

    def scaled(self, rows: Tensor) -> Tensor:
        rows = widened(rows)
        gain = self.gain(rows.dtype)
        return rows if gain is None else rows * gain

    def affine(self, rows: Tensor) -> Tensor:
        return add(self.scaled(rows), self.bias)

    def normalized(self, rows: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
        """The rows before the affine, their mean and their rstd."""
        mean = rows.mean(-1, keepdim=True) if self.subtracts_mean else None
        centered = rows if mean is None else rows - mean
        rstd = torch.rsqrt(centered.square().mean(-1, keepdim=True) + self.eps)
        return centered * rstd, mean, rstd

    def apply(self, rows: Tensor) -> Tensor:
        if not self.is_present:
            return rows
        if is_forward_mode():  # torch.compile fails on the tangents of PyTorch's own norms.
            return self.affine(self.normalized(rows)[0])
        # PyTorch's own norms are single kernels, and save less than their formulas would.
        shape, gain = rows.shape[-1:], self.gain(rows.dtype)
        if self.subtracts_mean:
            return add(F.layer_norm(rows, shape, gain, None, self.eps), self.bias)
        return add(F.rms_norm(rows, shape, gain, self.eps), self.bias)


NO_NORM = Norm()


class NormSaves(NamedTuple):
    """What a norm writes for its backward pass. The defaults ask for nothing."""

    statistics: bool = False  # The rstd, and LayerNorm's mean unless the rows are normalized.
    rows_dtype: torch.dtype | None = None
    is_normalized: bool = False  # If not, the rows are a copy of the norm's input.


class NormResults(NamedTuple):
    output: Tensor
    sum: Tensor | None
    rows: Tensor | None
    mean: Tensor | None
    rstd: Tensor | None


class AddNormOptions(NormOptions, total=False):
    residual: Tensor | None


class AddNorm(NamedTuple):
    """`sum = input + residual`, and `output = norm(sum) + post_residual`."""

    norm: Norm
    residual: PerRow | None
    post_residual: PerRow | None
    sum_dtype: torch.dtype | None  # None unless the sum is returned.
    output_dtype: torch.dtype

    @staticmethod
    def checked(
        operands: Operands,
        width: int,
        norm: Norm,
        *,
        residual: Tensor | None = None,
        post_residual: Tensor | None = None,
        return_sum: bool = False,
        input_dtype: torch.dtype | None = None,
    ) -> "AddNorm":
        """Unless `input_dtype` is given, the input is a product."""
        sum_dtype, output_dtype = None, operands.dtype
        if residual is not None:
            operands.rows("residual", residual, width)
        if post_residual is not None:
            operands.rows("post_residual", post_residual, width)
            output_dtype = operands.sum_dtype(post_residual)
        if checks.flag("return_sum", return_sum):
            sum_dtype = (input_dtype or operands.dtype) if residual is None else residual.dtype
        return AddNorm(norm, residual, post_residual, sum_dtype, output_dtype)

    def apply(self, term: Tensor, saves: NormSaves) -> NormResults:
        total = add(widened(term), self.residual)
        output = add(self.norm.apply(total), self.post_residual).to(self.output_dtype).contiguous()
        returned = rounded_if(total, self.sum_dtype)
        if not saves.statistics:
            return NormResults(output, returned, None, None, None)
        normalized, mean, rstd = self.norm.normalized(total)
        rows = rounded_if(normalized if saves.is_normalized else total, saves.rows_dtype)
        mean = None if mean is None or saves.is_normalized else mean.flatten()
        return NormResults(output, returned, rows, mean, rstd.flatten())
