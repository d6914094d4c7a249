"""The forward operators. Each takes its input, its link, a request and what it is to save."""

import torch
from torch import Tensor

from freenorm._calls.activations import ACTIVATIONS
from freenorm._calls.arithmetic import add, rounded, wide_dtype, widened
from freenorm._calls.autocast import without_autocast
from freenorm._calls.dropout import Dropout
from freenorm._calls.links import LinearNorm, LinearResults, NormLinear
from freenorm._calls.stages import AddNorm, Norm, NormResults, NormSaves, PerRow

SCALE, OFFSET = 1, 2  # Rows of a folded weight's terms, as src/streaming/fold/fold.h defines them.


def norm(x: PerRow, link: AddNorm, request: list[int], saves: NormSaves) -> NormResults:
    with without_autocast(x):
        return link.apply(x, saves)


def linear_norm(x: PerRow, link: LinearNorm, request: list[int], saves: NormSaves) -> NormResults:
    with without_autocast(x):
        return link.tail.apply(link.linears.apply(widened(x))[0], saves)


def norm_linear(x: PerRow, link: NormLinear, request: list[int], saves: bool) -> LinearResults:
    """If it `saves`, it also returns the products before their activation."""
    activate, dtype = ACTIVATIONS[link.activation].forward, link.output_dtype()
    with without_autocast(x):
        products = link.linears.apply(link.norm.apply(widened(x)))
        for index, terms in enumerate(link.terms):
            products[index] = add(products[index] * terms[SCALE], terms[OFFSET])
        if link.is_gated:
            outputs = [activate(products[1]) * products[0]]
        else:
            outputs = [add(activate(each), link.residual) for each in products]
        return LinearResults(
            outputs=[each.to(dtype).contiguous() for each in outputs],
            preactivations=[rounded(each, dtype) for each in products] if saves else [],
        )


def dropout_factors(like: Tensor, dropout: Dropout) -> Tensor:
    """What dropout multiplies a tensor by. Only the shape and the dtype of `like` are read."""
    return dropout.is_kept(like.shape).to(like.dtype).contiguous().mul_(dropout.kept_factor())


def fold(
    weight: Tensor, bias: Tensor | None, norm: Norm, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The folded weight and its terms."""
    wide = wide_dtype(dtype)
    weight = weight.to(wide)
    exact = norm.scaled(weight)
    scale = weight.new_ones(len(weight))
    if dtype == torch.float16 and weight.numel() > 0:
        scale = torch.ldexp(scale, exact.abs().amax(1).frexp().exponent.clamp(min=-99) - 14)
    exact = exact / scale[:, None]
    folded = exact.to(dtype).contiguous()
    offset = add(torch.zeros_like(scale), bias)
    if norm.bias is not None:
        rounding = torch.where(exact.abs() >= torch.finfo(dtype).tiny, folded / exact, 1)
        offset = offset + (weight * norm.bias * rounding).sum(1)  # A matmul might run in TF32.
    return folded, torch.stack([folded.sum(1, dtype=wide), scale, offset])
