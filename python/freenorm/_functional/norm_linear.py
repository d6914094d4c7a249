"""A norm with the linear layers that follow it."""

from collections.abc import Sequence
from typing import Any, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from freenorm._autograd.forms import Forms
from freenorm._calls import checks
from freenorm._calls.activations import ActivationName
from freenorm._calls.checks import NormKind, Operands
from freenorm._calls.heads import HeadOptions, HeadTransform, QKNorm, require_no_heads
from freenorm._calls.links import NormLinear, NormLinearHeads, first_links
from freenorm._calls.operation import Call, operation
from freenorm._calls.rope import RoPE
from freenorm._calls.stages import Layer, Linears, Norm, NormOptions, is_several, pair_up
from freenorm._functional.fold import FoldedLinear
from freenorm._ops import operators

_FORMS = Forms(
    "norm_linear",
    ["link"],
    endings=[operators.norm_linear, operators.norm_linear_heads],
    begins_with_norm=True,
)


class _Options(NormOptions, total=False):
    activation: ActivationName | None


class _HeadOptions(NormOptions, HeadOptions, total=False):
    pass


def _require_folded_in(name: str, tensor: Tensor | None) -> None:
    if tensor is not None:
        raise ValueError(
            f"{name} is given with a folded weight; expected None. Pass it to fold instead"
        )


def _unpacked(layer: Layer, norm: str, dtype: torch.dtype) -> Layer:
    """A layer whose weight is a `FoldedLinear`, with the folded tensor in its place."""
    folded, name = layer.weight, layer.pattern % "weight"
    if not isinstance(folded, FoldedLinear):
        raise TypeError(
            f"{name} is a {type(folded).__name__}; expected a FoldedLinear, like the first"
        )
    if folded.norm != norm:
        raise ValueError(f"{name} was folded for norm {folded.norm!r}; expected {norm!r}")
    if folded._weight.dtype != dtype:
        raise TypeError(f"{name} was folded in {folded._weight.dtype}; expected {dtype}")
    _require_folded_in(layer.pattern % "bias", layer.bias)
    return Layer(folded._weight, None, layer.pattern)


@overload
def norm_linear(
    x: Tensor,
    weight: Tensor | FoldedLinear,
    bias: Tensor | None = ...,
    *,
    norm: NormKind,
    **options: Unpack[_Options],
) -> Tensor: ...


@overload
def norm_linear(
    x: Tensor,
    weight: Sequence[Tensor] | Sequence[FoldedLinear],
    bias: Sequence[Tensor | None] | None = ...,
    *,
    norm: NormKind,
    **options: Unpack[_Options],
) -> tuple[Tensor, ...]: ...


@overload
def norm_linear(
    x: Tensor,
    weight: Tensor | Sequence[Tensor],
    bias: Tensor | Sequence[Tensor | None] | None = ...,
    *,
    norm: NormKind,
    head_dim: int,
    num_heads: tuple[int, int] | None = ...,
    **options: Unpack[_HeadOptions],
) -> Any: ...


@operation
def norm_linear(
    x: Tensor,
    weight: Tensor | FoldedLinear | Sequence[Tensor] | Sequence[FoldedLinear],
    bias: Tensor | Sequence[Tensor | None] | None = None,
    *,
    norm: NormKind,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    eps: float = 1e-5,
    zero_centered: bool = False,
    activation: ActivationName | None = None,
    head_dim: int | None = None,
    num_heads: tuple[int, int] | None = None,
    qk_norm: QKNorm | None = None,
    rope: RoPE | None = None,
) -> Call[Tensor | tuple[Tensor, ...]]:
    """Computes `activation(norm(x) @ weight.T + bias)`.

    Args:
        x: `[..., K]`.
        weight: `[N, K]`, or a sequence of such weights, each with its own N. A transposed view of
            `[K, N]` storage is read where it lies. May also be what `fold` returned.
        bias: `[N]`. With a sequence of weights, a sequence, in which any entry may be None.
        norm: `"rms"` or `"layer"`, over the last dimension.
        norm_weight: `[K]`, the norm's gain. Or one for each sample, as in `linear_norm`: the norm
            is then a kernel of its own.
        norm_bias: `[K]` or likewise, added after the gain.
        eps: Added to the variance, or to the mean square.
        zero_centered: The gain is `1 + norm_weight`, added in fp32.
        activation: `"relu"`, `"relu2"` (squared), `"leaky_relu"` (0.01), `"gelu"`, `"gelu_tanh"`,
            `"silu"`, `"hardswish"` or None.
        head_dim: Splits each result into heads of this size. The weights are then those of the
            queries, and of any keys and values. They are not folded, and there is no activation.
        num_heads: The numbers of query heads and of key heads, if one weight has the queries, the
            keys and the values, in that order. The result is then those three.
        qk_norm: A norm over each query head and each key head.
        rope: Rotates each query head and each key head, after any `qk_norm`.

    Returns:
        `[..., N]`, or a tuple with one for each weight. They have the dtype of `x`, or under
        autocast that of the region. With `head_dim`, each is `[..., heads, head_dim]`.
    """
    operands = Operands(x)
    width, layers, terms = operands.width, pair_up(weight, bias), []
    if isinstance(layers[0].weight, FoldedLinear):
        checks.require_absent("head_dim", head_dim, "the weights are folded")
        _require_folded_in("norm_weight", norm_weight)
        _require_folded_in("norm_bias", norm_bias)
        folded, layers = layers, [_unpacked(layer, norm, operands.dtype) for layer in layers]
        terms = [layer.weight._terms for layer in folded]
    linears = Linears.checked(operands, width, *layers)
    stage = Norm.checked(
        operands, width, norm, norm_weight, norm_bias, eps, zero_centered=zero_centered
    )
    # Under autocast, x is not cast: it is normalized first.
    link: NormLinear | NormLinearHeads
    if head_dim is None:
        require_no_heads(num_heads, qk_norm, rope)
        link = NormLinear(linears, terms, stage, checks.activation(activation))
    else:
        checks.require_absent("activation", activation, "head_dim is given")
        heads = HeadTransform.checked(operands, linears, head_dim, num_heads, qk_norm, rope)
        link = NormLinearHeads(linears, stage, heads)
    call = _FORMS.call(operands, x, *first_links(operands, link))
    call.returns_tuple = is_several(weight)
    return call
