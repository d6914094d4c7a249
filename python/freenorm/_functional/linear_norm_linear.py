"""A norm between two linear layers."""

from collections.abc import Sequence
from typing import Any, Literal, overload

from torch import Tensor
from typing_extensions import Unpack

from freenorm._autograd.chain import Chain, ChainCall
from freenorm._autograd.seam import Seam
from freenorm._calls import checks
from freenorm._calls.activations import ActivationName
from freenorm._calls.checks import NormKind, Operands
from freenorm._calls.heads import HeadOptions, HeadTransform, QKNorm, require_no_heads
from freenorm._calls.links import LinearNorm, NormLinear, NormLinearHeads
from freenorm._calls.operation import Call, operation
from freenorm._calls.rope import RoPE
from freenorm._calls.stages import (
    NO_NORM,
    AddNorm,
    AddNormOptions,
    Branch,
    Layer,
    Linears,
    Norm,
    is_several,
    pair_up,
)
from freenorm._ops import operators

_CHAIN = Seam("linear_norm_linear")
_WITH_HEADS = Chain(
    "linear_norm_linear",
    form="_with_heads",
    first=operators.linear_norm,
    second=operators.norm_linear_heads,
)


class _Options(AddNormOptions, total=False):
    activation: ActivationName | None


class _HeadOptions(AddNormOptions, HeadOptions, total=False):
    return_sum: bool


@overload
def linear_norm_linear(
    x: Tensor,
    weight1: Tensor,
    weight2: Tensor,
    bias1: Tensor | None = ...,
    bias2: Tensor | None = ...,
    *,
    norm: NormKind,
    return_sum: Literal[False] = ...,
    **options: Unpack[_Options],
) -> Tensor: ...


@overload
def linear_norm_linear(
    x: Tensor,
    weight1: Tensor,
    weight2: Tensor,
    bias1: Tensor | None = ...,
    bias2: Tensor | None = ...,
    *,
    norm: NormKind,
    return_sum: Literal[True],
    **options: Unpack[_Options],
) -> tuple[Tensor, Tensor]: ...


@overload
def linear_norm_linear(
    x: Tensor,
    weight1: Tensor,
    weight2: Tensor | Sequence[Tensor],
    bias1: Tensor | None = ...,
    bias2: Tensor | Sequence[Tensor | None] | None = ...,
    *,
    norm: NormKind,
    head_dim: int,
    num_heads: tuple[int, int] | None = ...,
    **options: Unpack[_HeadOptions],
) -> Any: ...


@operation
def linear_norm_linear(
    x: Tensor,
    weight1: Tensor,
    weight2: Tensor | Sequence[Tensor],
    bias1: Tensor | None = None,
    bias2: Tensor | Sequence[Tensor | None] | None = None,
    *,
    norm: NormKind,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    eps: float = 1e-5,
    zero_centered: bool = False,
    residual: Tensor | None = None,
    return_sum: bool = False,
    activation: ActivationName | None = None,
    dropout: float = 0.0,
    branch_scale: Tensor | None = None,
    branch_norm: NormKind | None = None,
    branch_norm_weight: Tensor | None = None,
    branch_norm_bias: Tensor | None = None,
    head_dim: int | None = None,
    num_heads: tuple[int, int] | None = None,
    qk_norm: QKNorm | None = None,
    rope: RoPE | None = None,
) -> Call[Tensor | tuple[Tensor, ...]]:
    """Computes `z = activation(norm(h) @ weight2.T + bias2)`.

    Here, `h = branch(x @ weight1.T + bias1) + residual`.
    The norm runs inside the first GEMM, and its backward pass inside the second's input gradient.
    A call that needs no gradient, and returns `h` with a residual in the weights' dtype, may
    instead normalize that `h` inside the second GEMM.

    Args:
        x: `[..., K]`.
        weight1: `[N, K]`. A transposed view of `[K, N]` storage is read where it lies.
        weight2: `[P, N]`, likewise. With `head_dim`, it may be a sequence.
        bias1: `[N]`.
        bias2: `[P]`, or with a sequence of weights a sequence.
        residual: `[..., N]`.
        return_sum: Also return `h`, in the dtype of `residual` if there is one.

    The norm's and the branch's arguments are as in `linear_norm`, and the activation and the
    heads as in `norm_linear`.

    Returns:
        `z`, or `(z, h)`. `z` has the dtype of `x`, or under autocast that of the region. With
        `head_dim`, the queries and any keys and values take the place of `z`.
    """
    operands = Operands(x)
    first = Linears.checked(operands, operands.width, Layer(weight1, bias1, "%s1"))
    width = first.width()
    layers = [Layer(weight2, bias2, "%s2")] if head_dim is None else pair_up(weight2, bias2, "%s2")
    second = Linears.checked(operands, width, *layers, source="weight1")
    stage = Norm.checked(
        operands, width, norm, norm_weight, norm_bias, eps, zero_centered=zero_centered
    )
    branch = Branch.checked(
        operands,
        width,
        dropout,
        branch_scale,
        branch_norm,
        branch_norm_weight,
        branch_norm_bias,
        like=stage,
    )
    tail = AddNorm.checked(operands, width, stage, branch, residual=residual, return_sum=return_sum)
    if head_dim is None:
        require_no_heads(num_heads, qk_norm, rope)
        last = NormLinear(second, [], activation=checks.activation(activation))
        return ChainCall(_CHAIN, operands, operands.cast(x), LinearNorm(first, tail), last)
    checks.require_absent("activation", activation, "head_dim is given")
    heads = HeadTransform.checked(operands, second, head_dim, num_heads, qk_norm, rope, "weight2")
    links = LinearNorm(first, tail), NormLinearHeads(second, NO_NORM, heads)
    call: ChainCall[Any] = ChainCall(_WITH_HEADS, operands, operands.cast(x), *links)
    call.returns_tuple = is_several(weight2)
    return call
