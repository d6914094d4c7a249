"""A linear layer with the norm that follows it."""

from typing import Literal, overload

from torch import Tensor
from typing_extensions import Unpack

from freenorm._autograd.chain import Chain, ChainCall
from freenorm._calls.checks import NormKind, Operands
from freenorm._calls.links import LinearNorm
from freenorm._calls.operation import Call, operation
from freenorm._calls.stages import AddNorm, AddNormOptions, Layer, Linears, Norm
from freenorm._ops import operators

_CHAIN = Chain("linear_norm", link=operators.linear_norm)


class _Options(AddNormOptions, total=False):
    post_residual: Tensor | None


@overload
def linear_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = ...,
    *,
    norm: NormKind,
    return_sum: Literal[False] = ...,
    **options: Unpack[_Options],
) -> Tensor: ...


@overload
def linear_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = ...,
    *,
    norm: NormKind,
    return_sum: Literal[True],
    **options: Unpack[_Options],
) -> tuple[Tensor, Tensor]: ...


@operation
def linear_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    norm: NormKind,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    eps: float = 1e-5,
    zero_centered: bool = False,
    residual: Tensor | None = None,
    return_sum: bool = False,
    post_residual: Tensor | None = None,
) -> Call[Tensor | tuple[Tensor, Tensor]]:
    """Computes `h = x @ weight.T + bias + residual` and `y = norm(h) + post_residual`.

    Args:
        x: `[..., K]`.
        weight: `[N, K]`. A transposed view of `[K, N]` storage is read where it lies.
        bias: `[N]`.
        norm: `"rms"` or `"layer"`, over the last dimension.
        norm_weight: `[N]`, the norm's gain.
        norm_bias: `[N]`, added after the gain.
        eps: Added to the variance, or to the mean square.
        zero_centered: The gain is `1 + norm_weight`, added in fp32.
        residual: `[..., N]`.
        return_sum: Also return `h`, in the dtype of `residual` if there is one.
        post_residual: `[..., N]`.

    Returns:
        `y`, or `(y, h)`. `y` has the dtype of `x`. Under autocast it has that of the region,
        promoted with that of `post_residual`, so an fp32 residual stream stays in fp32.
    """
    operands = Operands(x)
    linear = Linears.checked(operands, operands.width, Layer(weight, bias))
    width = linear.width()
    stage = Norm.checked(
        operands, width, norm, norm_weight, norm_bias, eps, zero_centered=zero_centered
    )
    tail = AddNorm.checked(
        operands,
        width,
        stage,
        residual=residual,
        post_residual=post_residual,
        return_sum=return_sum,
    )
    return ChainCall(_CHAIN, operands, operands.cast(x), LinearNorm(linear, tail))
