"""A norm between two linear layers."""

from typing import Literal, overload

from torch import Tensor
from typing_extensions import Unpack

from freenorm._autograd.chain import ChainCall
from freenorm._autograd.seam import Seam
from freenorm._calls import checks
from freenorm._calls.activations import ActivationName
from freenorm._calls.checks import NormKind, Operands
from freenorm._calls.links import LinearNorm, NormLinear
from freenorm._calls.operation import Call, operation
from freenorm._calls.stages import AddNorm, AddNormOptions, Branch, Layer, Linears, Norm

_CHAIN = Seam("linear_norm_linear")


class _Options(AddNormOptions, total=False):
    activation: ActivationName | None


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


@operation
def linear_norm_linear(
    x: Tensor,
    weight1: Tensor,
    weight2: Tensor,
    bias1: Tensor | None = None,
    bias2: Tensor | None = None,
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
) -> Call[Tensor | tuple[Tensor, Tensor]]:
    """Computes `z = activation(norm(h) @ weight2.T + bias2)`.

    Here, `h = branch(x @ weight1.T + bias1) + residual`.
    The norm runs inside the first GEMM, and its backward pass inside the second's input gradient.
    A call that needs no gradient, and returns `h` with a residual in the weights' dtype, may
    instead normalize that `h` inside the second GEMM.

    Args:
        x: `[..., K]`.
        weight1: `[N, K]`. A transposed view of `[K, N]` storage is read where it lies.
        weight2: `[P, N]`, likewise.
        bias1: `[N]`.
        bias2: `[P]`.
        residual: `[..., N]`.
        return_sum: Also return `h`, in the dtype of `residual` if there is one.

    The norm's and the branch's arguments are as in `linear_norm`, and the activation as in
    `norm_linear`.

    Returns:
        `z`, or `(z, h)`. `z` has the dtype of `x`, or under autocast that of the region.
    """
    operands = Operands(x)
    first = Linears.checked(operands, operands.width, Layer(weight1, bias1, "%s1"))
    width = first.width()
    second = Linears.checked(operands, width, Layer(weight2, bias2, "%s2"), source="weight1")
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
    last = NormLinear(second, [], activation=checks.activation(activation))
    return ChainCall(_CHAIN, operands, operands.cast(x), LinearNorm(first, tail), last)
