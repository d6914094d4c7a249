"""Folds a norm's affine into the weights that follow it, once, for serving."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import overload

import torch
from torch import Tensor

from freenorm._calls.checks import NormKind, Operands
from freenorm._calls.stages import Norm, is_several, pair_up
from freenorm._reference import forward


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
    layers = pair_up(weight, bias)
    operands = Operands(layers[0].weight, layers[0].pattern % "weight")
    width, dtype = operands.width, operands.dtype
    stage = Norm.checked(
        operands,
        width,
        norm,
        norm_weight,
        norm_bias,
        0.0,
        zero_centered=zero_centered,
        why_shared="an affine for each sample cannot be folded",
    )
    for each in layers:
        operands.weight(each.pattern % "weight", each.weight, width)
        if each.bias is not None:
            operands.addend(each.pattern % "bias", each.bias, each.weight.shape[:1])
    with torch.no_grad():  # The weights are folded as they were given, and rounded only then.
        folded = [forward.fold(each.weight, each.bias, stage, dtype) for each in layers]
    results = tuple(FoldedLinear(norm, *each) for each in folded)
    return results if is_several(weight) else results[0]
