"""A linear layer with the norm that follows it."""

from typing import Literal, overload

from torch import Tensor
from typing_extensions import Unpack

from freenorm._autograd.chain import Chain, ChainCall
from freenorm._calls.checks import NormKind, Operands
from freenorm._calls.links import LinearNorm
from freenorm._calls.operation import Call, operation
from freenorm._calls.stages import AddNorm, AddNormOptions, Branch, Layer, Linears, Norm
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
    return_fp32: Literal[False] = ...,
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
    return_fp32: Literal[False] = ...,
    **options: Unpack[_Options],
) -> tuple[Tensor, Tensor]: ...


@overload
def linear_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = ...,
    *,
    norm: NormKind,
    return_sum: bool = ...,
    return_fp32: Literal[True],
    **options: Unpack[_Options],
) -> tuple[Tensor, ...]: ...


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
    dropout: float = 0.0,
    branch_scale: Tensor | None = None,
    branch_norm: NormKind | None = None,
    branch_norm_weight: Tensor | None = None,
    branch_norm_bias: Tensor | None = None,
    return_fp32: bool = False,
) -> Call[Tensor | tuple[Tensor, ...]]:
    """Computes `h = branch(x @ weight.T + bias) + residual` and `y = norm(h) + post_residual`.

    Here, `branch(t) = dropout(branch_norm(t)) * branch_scale`, and each part may be left out.

    Args:
        x: `[..., K]`.
        weight: `[N, K]`. A transposed view of `[K, N]` storage is read where it lies.
        bias: `[N]`.
        norm: `"rms"` or `"layer"`, over the last dimension.
        norm_weight: `[N]`, the norm's gain. Or one for each sample: the first sizes of `x`, then
            ones, and then N, as in `[B, 1, N]`.
        norm_bias: `[N]` or likewise, added after the gain.
        eps: Added to the variance, or to the mean square.
        zero_centered: The gain is `1 + norm_weight`, added in fp32.
        residual: `[..., N]`.
        return_sum: Also return `h`, in the dtype of `residual` if there is one.
        post_residual: `[..., N]`.
        dropout: The probability that an element of the branch is dropped.
        branch_scale: `[N]`, or for each sample a vector or one value: `[B, 1, N]` or `[B, 1, 1]`.
        branch_norm: `"rms"`, `"layer"` or None. It shares `eps` and `zero_centered`.
        branch_norm_weight: `[N]`.
        branch_norm_bias: `[N]`.
        return_fp32: Also return `y` unrounded, in fp32.

    Returns:
        `y`, or a tuple of `y`, then `h`, and then the unrounded `y`. `y` has the dtype of `x`.
        Under autocast it has that of the region, promoted with that of `post_residual`, so an fp32
        residual stream stays in fp32.
    """
    operands = Operands(x)
    linear = Linears.checked(operands, operands.width, Layer(weight, bias))
    width = linear.width()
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
    tail = AddNorm.checked(
        operands,
        width,
        stage,
        branch,
        residual=residual,
        post_residual=post_residual,
        return_sum=return_sum,
        return_fp32=return_fp32,
    )
    return ChainCall(_CHAIN, operands, operands.cast(x), LinearNorm(linear, tail))
