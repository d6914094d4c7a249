"""Folds a norm's affine into the weights that follow it, once, for serving."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import overload

import torch
from torch import Tensor

from freenorm._calls import checks as _checks
from freenorm._calls import linears as _linears
from freenorm._calls.checks import NormKind
from freenorm._reference import forward as _reference


@dataclass(frozen=True, eq=False, repr=False)
class FoldedLinear:
    """A weight with its bias and the norm's affine folded in. Only `fold` makes one.

    It is a snapshot, and not a format to store: keep the original parameters, and fold after
    loading them.
    """

    norm: NormKind
    _weight: Tensor
    _terms: Tensor

    def __repr__(self) -> str:
        weight = self._weight
        return f"FoldedLinear({self.norm!r}, {list(weight.shape)}, {weight.dtype}, {weight.device})"


@overload
def fold(
    weight: Tensor,
    bias: Tensor | None = ...,
    *,
    norm: NormKind,
    norm_weight: Tensor | None = ...,
    norm_bias: Tensor | None = ...,
    zero_centered: bool = ...,
) -> FoldedLinear: ...


@overload
def fold(
    weight: Sequence[Tensor],
    bias: Sequence[Tensor | None] | None = ...,
    *,
    norm: NormKind,
    norm_weight: Tensor | None = ...,
    norm_bias: Tensor | None = ...,
    zero_centered: bool = ...,
) -> tuple[FoldedLinear, ...]: ...


def fold(
    weight: Tensor | Sequence[Tensor],
    bias: Tensor | Sequence[Tensor | None] | None = None,
    *,
    norm: NormKind,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    zero_centered: bool = False,
) -> FoldedLinear | tuple[FoldedLinear, ...]:
    """Does once what `norm_linear` does to its parameters on every call.

    The arguments are those of `norm_linear`. Pass the result as its `weight`, with the same `norm`
    and no other parameters. Later changes to the parameters do not show, and they get no gradients.
    The result has the weight's dtype, or under autocast that of the region.
    """
    linears = _linears.pair_up(weight, bias)
    operands = _checks.Operands(linears[0].weight, f"weight{linears[0].subscript}")
    k = linears[0].weight.shape[-1]
    for linear in linears:
        operands.linear(linear, k)
    operands.optional("norm_weight", norm_weight, (k,))
    operands.optional("norm_bias", norm_bias, (k,))
    _checks.subtracts_mean(norm)
    affine = (norm_weight, norm_bias, _checks.flag("zero_centered", zero_centered))
    with torch.no_grad():
        folded = tuple(
            FoldedLinear(
                norm, *_reference.fold(each.weight, each.bias, *affine, operands.result_dtype)
            )
            for each in linears
        )
    return folded if _linears.is_several(weight) else folded[0]
