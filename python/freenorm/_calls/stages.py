"""The stages that operations are made of. Each declares its options, their checks and its formula.

A stage's fields become arguments of the operators that take it, and src/torch/stages.h has a
struct with the same fields.
"""

from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple, TypedDict

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from freenorm._calls import checks, samples
from freenorm._calls.arithmetic import add, rounded_if, wide_dtype, widened
from freenorm._calls.checks import NormKind, Operands
from freenorm._calls.dropout import Dropout
from freenorm._calls.samples import PerSample, is_per_sample
from freenorm._calls.tracing import is_forward_mode

# `vmap` and DTensors divide the tensors with these marks. An unmarked tensor serves all rows.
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


def pair_up(weight: Any, bias: Any, pattern: str = "%s") -> list[Layer]:
    """The layers of a function that takes one weight or a sequence of them."""
    if not is_several(weight):
        return [Layer(weight, bias, pattern)]
    weights, biases = pattern % "weight", pattern % "bias"
    if len(weight) == 0:
        raise ValueError(f"{weights} is an empty sequence; expected at least one")
    if bias is None:
        bias = [None] * len(weight)
    if not is_several(bias):
        raise TypeError(f"{biases} is a {type(bias).__name__}; expected a sequence, like {weights}")
    if len(bias) != len(weight):
        raise ValueError(
            f"{biases} has {len(bias)} entries; expected {len(weight)}, like {weights}"
        )
    return [Layer(weight[i], bias[i], f"{pattern}[{i}]") for i in range(len(weight))]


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
            weights.append(operands.cast_weight(weight))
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

    weight: PerSample | None = None
    bias: PerSample | None = None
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
        why_shared: str = "",
    ) -> "Norm":
        """The weight and the bias may belong to each sample, unless `why_shared` says why not."""
        if weight is not None:
            weight = operands.per_sample(pattern % "weight", weight, width, why_shared)
        if bias is not None:
            bias = operands.per_sample(pattern % "bias", bias, width, why_shared)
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

    def has_samples(self) -> bool:
        return is_per_sample(self.weight) or is_per_sample(self.bias)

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
        if is_per_sample(self.weight):
            return self.affine(self.with_affine().apply(rows))
        # PyTorch's own norms are single kernels, and save less than their formulas would.
        shape, gain = rows.shape[-1:], self.gain(rows.dtype)
        if self.subtracts_mean:
            return add(F.layer_norm(rows, shape, gain, None, self.eps), self.bias)
        return add(F.rms_norm(rows, shape, gain, self.eps), self.bias)


NO_NORM = Norm()


class BranchOptions(TypedDict, total=False):
    dropout: float
    branch_scale: Tensor | None


class Branch(NamedTuple):
    """`dropout(norm(input)) * scale`, before a residual is added. The defaults stand for none."""

    norm: Norm = NO_NORM
    scale: PerSample | None = None
    dropout: Dropout = Dropout()

    @staticmethod
    def checked(
        operands: Operands,
        width: int,
        rate: float,
        scale: Tensor | None,
        kind: NormKind | None = None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        *,
        like: Norm = NO_NORM,
    ) -> "Branch":
        """Its norm has the `eps` and the `zero_centered` of `like`, the norm after the sum."""
        has_no_norm = kind is None and weight is None and bias is None
        if has_no_norm and scale is None and type(rate) is float and rate == 0:
            return NO_BRANCH
        rate, norm = checks.dropout_rate(rate), NO_NORM
        operands.has_dropout = rate > 0
        if scale is not None:
            scale = operands.per_sample("branch_scale", scale, width, may_be_narrow=True)
        if kind is None:
            checks.require_absent("branch_norm_weight", weight, "branch_norm is None")
            checks.require_absent("branch_norm_bias", bias, "branch_norm is None")
        else:
            checks.choice("branch_norm", kind, checks.OPTIONAL_NORMS)
            norm = Norm.checked(
                operands,
                width,
                kind,
                weight,
                bias,
                like.eps,
                zero_centered=like.zero_centered,
                pattern="branch_norm_%s",
                why_shared=SHARED_IN_A_BRANCH,
            )
        branch = Branch(norm, scale, Dropout(rate))
        return branch if branch.is_present() else NO_BRANCH

    def is_present(self) -> bool:
        return self.dropout.rate > 0 or self.scale is not None or self.norm.is_present

    def scales_whole_rows(self) -> bool:
        return self.scale is not None and self.scale.shape[-1] == 1

    def scaled(self, rows: Tensor) -> Tensor:
        return rows if self.scale is None else rows * self.scale.to(rows.dtype)

    def apply(self, rows: Tensor) -> Tensor:
        return self.scaled(self.dropout.apply(self.norm.apply(rows)))


NO_BRANCH = Branch()
SHARED_IN_A_BRANCH = "a branch's norm is the same for every sample"


class NormSaves(NamedTuple):
    """What a norm writes for its backward pass. The defaults ask for nothing."""

    statistics: bool = False  # The rstd, and LayerNorm's mean unless the rows are normalized.
    rows_dtype: torch.dtype | None = None
    is_normalized: bool = False  # If not, the rows are a copy of the norm's input.
    # The branch's input or, if the branch has a norm, its normalized rows and their rstd.
    branch_dtype: torch.dtype | None = None


class NormResults(NamedTuple):
    output: Tensor
    sum: Tensor | None = None
    output_copy: Tensor | None = None
    rows: Tensor | None = None
    mean: Tensor | None = None
    rstd: Tensor | None = None
    branch_rows: Tensor | None = None
    branch_rstd: Tensor | None = None


class SumOptions(BranchOptions, total=False):
    residual: Tensor | None
    branch_norm: NormKind | None
    branch_norm_weight: Tensor | None
    branch_norm_bias: Tensor | None


class AddNormOptions(NormOptions, SumOptions, total=False):
    pass


class AddNorm(NamedTuple):
    """`sum = branch(input) + residual`, and `output = norm(sum) + post_residual`.

    With no norm, the output is the sum, and the stage has no other result for the caller.
    """

    norm: Norm
    residual: PerRow | None
    post_residual: PerRow | None
    sum_dtype: torch.dtype | None  # None unless the sum is returned.
    output_dtype: torch.dtype
    copy_dtype: torch.dtype | None = None  # None unless the output is also returned unrounded.
    # The backward pass may save its rows in the output's dtype, even if the sum is wider.
    rounds_saved_rows: bool = False
    branch: Branch = NO_BRANCH

    @staticmethod
    def checked(
        operands: Operands,
        width: int,
        norm: Norm,
        branch: Branch = NO_BRANCH,
        *,
        residual: Tensor | None = None,
        post_residual: Tensor | None = None,
        return_sum: bool = False,
        return_fp32: bool = False,
        input_dtype: torch.dtype | None = None,
    ) -> "AddNorm":
        """Unless `input_dtype` is given, the input is a product."""
        sum_dtype, copy_dtype, output_dtype = None, None, operands.dtype
        if residual is not None:
            operands.rows("residual", residual, width)
        if post_residual is not None:
            operands.rows("post_residual", post_residual, width)
            output_dtype = operands.sum_dtype(post_residual)
        if return_sum is not False and checks.flag("return_sum", return_sum):
            sum_dtype = (input_dtype or operands.dtype) if residual is None else residual.dtype
        if return_fp32 is not False and checks.flag("return_fp32", return_fp32):
            copy_dtype = wide_dtype(output_dtype)
        if operands.has_samples:
            weight, bias, scale = samples.alike(norm.weight, norm.bias, branch.scale)
            norm, branch = (
                norm.with_affine(weight, bias),
                Branch(branch.norm, scale, branch.dropout),
            )
        # Under autocast, a 16-bit output's gradient comes from a GEMM, and is rounded as much.
        rounds = operands.is_autocast and output_dtype == operands.dtype and not return_fp32
        return AddNorm(
            norm, residual, post_residual, sum_dtype, output_dtype, copy_dtype, rounds, branch
        )

    def with_seed(self, seed: Tensor) -> "AddNorm":
        norm, scale, dropout = self.branch
        return AddNorm(*self[:-1], Branch(norm, scale, Dropout(dropout.rate, seed)))

    def is_plain(self) -> bool:
        """Whether it has neither a branch nor an affine for each sample."""
        return not (self.branch.is_present() or self.norm.has_samples())

    def apply(self, term: Tensor, saves: NormSaves) -> NormResults:
        term = widened(term)
        total = add(self.branch.apply(term), self.residual)
        output = add(self.norm.apply(total), self.post_residual)
        rows = mean = rstd = branch_rstd = None
        if saves.statistics:
            normalized, mean, rstd = self.norm.normalized(total)
            rows = rounded_if(normalized if saves.is_normalized else total, saves.rows_dtype)
        if saves.branch_dtype is not None and self.branch.norm.is_present:
            term, _, branch_rstd = self.branch.norm.normalized(term)
        return NormResults(
            output=output.to(self.output_dtype).contiguous(),
            sum=rounded_if(total, self.sum_dtype),
            output_copy=rounded_if(output, self.copy_dtype),
            rows=rows,
            mean=None if mean is None or saves.is_normalized else mean.flatten(),
            rstd=None if rstd is None else rstd.flatten(),
            branch_rows=rounded_if(term, saves.branch_dtype),
            branch_rstd=None if branch_rstd is None else branch_rstd.flatten(),
        )
