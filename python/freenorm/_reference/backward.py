"""The backward operators, whose formulas are in include/freenorm/backward.h.

The kernels have no derivatives, so these also serve a backward pass that will be differentiated.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from freenorm._calls.activations import ACTIVATIONS, without_overflow
from freenorm._calls.arithmetic import add, as_rows, rounded, rounded_if, wide_dtype, widened
from freenorm._calls.autocast import without_autocast
from freenorm._calls.samples import is_per_sample
from freenorm._calls.stages import NO_BRANCH, Branch, Norm, NormResults, PerRow, Statistic


def _per_row(statistic: Tensor, like: Tensor) -> Tensor:
    return statistic.reshape(*like.shape[:-1], 1)


class SavedRows(NamedTuple):
    """What a norm's backward pass needs: its input or the normalized rows, and their statistics."""

    values: Tensor
    mean: Tensor | None
    rstd: Tensor
    is_normalized: bool

    def normalized(self) -> Tensor:
        rows = self.values.to(self.rstd.dtype)
        if self.is_normalized:
            return rows
        centered = rows if self.mean is None else rows - _per_row(self.mean, rows)
        return centered * _per_row(self.rstd, rows)


def _input_gradient(
    grad: Tensor, normalized: Tensor, rstd: Tensor, norm: Norm, *, corrects_rounding: bool
) -> Tensor:
    """`grad` is that of the normalized rows."""
    if corrects_rounding and norm.subtracts_mean:
        normalized = normalized - normalized.mean(-1, keepdim=True)
    overlap, rstd = (grad * normalized).mean(-1, keepdim=True), _per_row(rstd, grad)
    if corrects_rounding:
        squares = normalized.square().mean(-1, keepdim=True) + norm.eps * rstd.square()
        overlap = overlap / squares.clamp(min=0.5)
    along_rows = normalized * overlap
    if norm.subtracts_mean:
        grad = grad - grad.mean(-1, keepdim=True)
    return (grad - along_rows) * rstd


def sum_gradient(rows: SavedRows, norm: Norm, grads: NormResults) -> Tensor | None:
    """What reaches a norm's input through every result but the output.

    The saved rows and their statistics have gradients only in a backward pass of the second order.
    """
    if grads.rows is None and grads.mean is None and grads.rstd is None:
        return grads.sum
    normalized, rstd = rows.normalized(), rows.rstd
    total, width = torch.zeros_like(normalized), normalized.shape[-1]
    if grads.rows is not None:
        total = grads.rows.to(rstd.dtype)
        if rows.is_normalized:
            total = _input_gradient(total, normalized, rstd, norm, corrects_rounding=False)
    if grads.mean is not None:
        total = total + _per_row(grads.mean, total) / width
    if grads.rstd is not None:
        total = total - normalized * _per_row(grads.rstd * rstd.square(), total) / width
    return add(total, grads.sum)


def gradient_for_scaling(
    grad: Tensor, grad_copy: Tensor | None, rstd: Tensor, norm: Norm
) -> Tensor:
    """Has the same dot product with each input row as that row's gradient, but nothing cancels.

    Only through `eps` does a norm notice a factor on a whole row.
    """
    grad, rstd = norm.scaled(add(grad.to(rstd.dtype), grad_copy)), _per_row(rstd, grad)
    if norm.subtracts_mean:
        grad = grad - grad.mean(-1, keepdim=True)
    return grad * (norm.eps * rstd.square() * rstd)


class SavedBranch(NamedTuple):
    """A branch with its seed, and what its forward pass saved."""

    stage: Branch = NO_BRANCH
    rows: Tensor | None = None
    rstd: Tensor | None = None


NO_SAVED_BRANCH = SavedBranch()


def term_gradient(branch: SavedBranch, grads: NormResults) -> Tensor | None:
    """What reaches a branch's input through its saved results, at the second order."""
    if branch.rows is None or branch.rstd is None:
        return grads.branch_rows
    rows = SavedRows(branch.rows, None, branch.rstd, is_normalized=True)
    own = NormResults(grads.output, rows=grads.branch_rows, rstd=grads.branch_rstd)
    return sum_gradient(rows, branch.stage.norm, own)


class NormGradDtypes(NamedTuple):
    """Asks for each of `NormGrads` that has a dtype here."""

    input: torch.dtype | None = None
    residual: torch.dtype | None = None
    gain: torch.dtype | None = None
    shift: torch.dtype | None = None
    sums: torch.dtype | None = None
    scale: torch.dtype | None = None
    branch_gain: torch.dtype | None = None
    branch_shift: torch.dtype | None = None


class NormGrads(NamedTuple):
    input: Tensor | None
    residual: Tensor | None  # That of the sum. With no branch, it is `input` in another dtype.
    gain: Tensor | None
    shift: Tensor | None
    sums: Tensor | None  # The column sums of `input`, which a bias before the stage gets.
    scale: Tensor | None
    branch_gain: Tensor | None
    branch_shift: Tensor | None


def _summed_for(parameter: Tensor | None, terms: Tensor) -> Tensor:
    if parameter is not None and is_per_sample(parameter):
        return terms.sum_to_size(parameter.shape)
    return as_rows(terms).sum(0)


def _through_branch(total: Tensor, branch: SavedBranch, dtypes: NormGradDtypes) -> NormGrads:
    """Every gradient that follows from `total`, which is the sum's."""
    (norm, scale, dropout), rows = branch.stage, branch.rows
    dropped = dropout.apply(total)
    term = branch.stage.scaled(dropped)
    grads: dict[str, Tensor] = {"residual": total}
    if rows is not None:
        rows = rows.to(total.dtype)
        if scale is not None:
            grads["scale"] = (dropped * norm.affine(rows)).sum_to_size(scale.shape)
        if branch.rstd is not None:
            grads["branch_gain"] = as_rows(term * rows).sum(0)
            grads["branch_shift"] = as_rows(term).sum(0)
            grad = norm.scaled(term)
            term = _input_gradient(grad, rows, branch.rstd, norm, corrects_rounding=True)
    grads |= {"input": term, "sums": as_rows(term).sum(0)}
    return NormGrads._make(
        rounded_if(grads[name], dtype) if name in grads else None
        for name, dtype in dtypes._asdict().items()
    )


def sum_backward(grad: Tensor, branch: SavedBranch, dtypes: NormGradDtypes) -> NormGrads:
    """For a sum with no norm after it."""
    return _through_branch(widened(grad), branch, dtypes)


def norm_backward(
    grad: Tensor,
    grad_copy: Tensor | None,
    rows: SavedRows,
    norm: Norm,
    grad_sum: Tensor | None,
    branch: SavedBranch,
    dtypes: NormGradDtypes,
) -> NormGrads:
    """Of the norm's bias it needs only the shape, and that only if each sample has its own."""
    grad, normalized = add(grad.to(rows.rstd.dtype), grad_copy), rows.normalized()
    total = _input_gradient(
        norm.scaled(grad), normalized, rows.rstd, norm, corrects_rounding=rows.is_normalized
    )
    return _through_branch(add(total, grad_sum), branch, dtypes)._replace(
        gain=rounded_if(_summed_for(norm.weight, grad * normalized), dtypes.gain),
        shift=rounded_if(_summed_for(norm.bias, grad), dtypes.shift),
    )


class NormalizedRows(NamedTuple):
    values: PerRow
    rstd: Statistic
    corrects_rounding: bool  # It needs the eps with which the rows were normalized.


def linear_norm_backward(
    rows: NormalizedRows,
    grads: list[PerRow],
    weights: list[Tensor],
    norm: Norm,
    grad_sum: PerRow | None,
    dtype: torch.dtype,
    request: list[int],
) -> Tensor:
    wide = wide_dtype(weights[0].dtype)
    with without_autocast(rows.values):
        products = [g.to(wide) @ w.to(wide) for g, w in zip(grads, weights, strict=True)]
        grad, normalized = norm.scaled(add(*products)), rows.values.to(wide)
        total = _input_gradient(
            grad, normalized, rows.rstd, norm, corrects_rounding=rows.corrects_rounding
        )
        return add(total, grad_sum).to(dtype).contiguous()


def _through_activation(grad: Tensor, inputs: Sequence[Tensor], activation: int) -> list[Tensor]:
    """The unrounded gradients of an activation's input, or of an up projection and its gate."""
    function = ACTIVATIONS[activation]
    if inputs[0].dtype == torch.bool:
        return [function.backward(widened(grad), inputs[0])]
    x = widened(without_overflow(inputs[-1]))
    grad, saved = grad.to(x.dtype), function.saved(x, x)
    if len(inputs) == 1:
        return [function.backward(grad, saved)]
    return [grad * function.forward(x), function.backward(grad * inputs[0], saved)]


class ProductGrads(NamedTuple):
    """The gradient of each product of some linear layers, and its column sums if they are known."""

    grads: list[Tensor]
    sums: list[Tensor]


def _product_grads(
    grads: Sequence[Tensor], dtype: torch.dtype, sums_dtype: torch.dtype | None
) -> ProductGrads:
    sums = [as_rows(each).sum(0).to(sums_dtype) for each in grads] if sums_dtype else []
    return ProductGrads([rounded(each, dtype) for each in grads], sums)


def activation_backward(
    grad: Tensor, inputs: list[Tensor], activation: int, sums_dtype: torch.dtype | None
) -> ProductGrads:
    """Where the slope depends only on a sign, the output or its mask may stand for the input."""
    with without_autocast(grad):
        return _product_grads(_through_activation(grad, inputs, activation), grad.dtype, sums_dtype)


def linear_activation_backward(
    grad: Tensor,
    weight: Tensor,
    inputs: list[Tensor],
    activation: int,
    request: list[int],
    sums_dtype: torch.dtype | None,
) -> ProductGrads:
    """Where the activation's slope depends only on a sign, its output may stand for its input."""
    with without_autocast(grad):
        grads = _through_activation(widened(grad) @ widened(weight), inputs, activation)
        return _product_grads(grads, weight.dtype, sums_dtype)


class FoldGradDtypes(NamedTuple):
    """Asks for each of `FoldGrads` that has a dtype here."""

    weight: torch.dtype | None
    gain: torch.dtype | None
    shift: torch.dtype | None


class FoldGrads(NamedTuple):
    weight: Tensor | None
    gain: Tensor | None
    shift: Tensor | None


def fold_backward(
    weight: Tensor,
    grad_folded: Tensor | None,
    grad_bias: Tensor | None,
    norm: Norm,
    dtypes: FoldGradDtypes,
) -> FoldGrads:
    weight = widened(weight)
    grad_folded = torch.zeros_like(weight) if grad_folded is None else grad_folded
    per_row = weight.new_zeros(1, 1) if grad_bias is None else grad_bias[:, None]
    grad_weight = add(norm.scaled(grad_folded), None if norm.bias is None else per_row * norm.bias)
    grads = grad_weight, (weight * grad_folded).sum(0), (weight * per_row).sum(0)
    return FoldGrads._make(map(rounded_if, grads, dtypes))


def product(left: PerRow, right: Tensor, dtype: torch.dtype) -> Tensor:
    """In the operands' dtype or in fp32. include/freenorm/product.h says why it is not `mm`."""
    wide = wide_dtype(dtype)
    with without_autocast(left):
        return (left.to(wide) @ right.to(wide)).to(dtype)
