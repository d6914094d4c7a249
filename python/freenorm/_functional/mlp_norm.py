"""A plain or gated MLP with the norm that follows it."""

from typing import Literal, overload

from torch import Tensor
from typing_extensions import Unpack

from freenorm._autograd.chain import Chain, ChainCall
from freenorm._calls.activations import ActivationName
from freenorm._calls.checks import NormKind, Operands
from freenorm._calls.links import GateOptions, Joined, LinearNorm, checked_mlp, hidden_link
from freenorm._calls.operation import Call, operation
from freenorm._calls.stages import AddNorm, AddNormOptions, Branch, Norm
from freenorm._ops import operators

_CHAIN = Chain("mlp_norm", up=operators.norm_linear, down=operators.linear_norm)


class _Options(AddNormOptions, GateOptions, total=False):
    pass


@overload
def mlp_norm(
    x: Tensor,
    up_weight: Tensor,
    down_weight: Tensor,
    up_bias: Tensor | None = ...,
    down_bias: Tensor | None = ...,
    *,
    norm: NormKind,
    activation: ActivationName | None,
    return_sum: Literal[False] = ...,
    return_fp32: Literal[False] = ...,
    **options: Unpack[_Options],
) -> Tensor: ...


@overload
def mlp_norm(
    x: Tensor,
    up_weight: Tensor,
    down_weight: Tensor,
    up_bias: Tensor | None = ...,
    down_bias: Tensor | None = ...,
    *,
    norm: NormKind,
    activation: ActivationName | None,
    return_sum: Literal[True],
    return_fp32: Literal[False] = ...,
    **options: Unpack[_Options],
) -> tuple[Tensor, Tensor]: ...


@overload
def mlp_norm(
    x: Tensor,
    up_weight: Tensor,
    down_weight: Tensor,
    up_bias: Tensor | None = ...,
    down_bias: Tensor | None = ...,
    *,
    norm: NormKind,
    activation: ActivationName | None,
    return_sum: bool = ...,
    return_fp32: Literal[True],
    **options: Unpack[_Options],
) -> tuple[Tensor, ...]: ...


@operation
def mlp_norm(
    x: Tensor,
    up_weight: Tensor,
    down_weight: Tensor,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    *,
    norm: NormKind,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    eps: float = 1e-5,
    zero_centered: bool = False,
    activation: ActivationName | None,
    gate_weight: Tensor | None = None,
    gate_bias: Tensor | None = None,
    joined: Joined | None = None,
    residual: Tensor | None = None,
    return_sum: bool = False,
    dropout: float = 0.0,
    branch_scale: Tensor | None = None,
    branch_norm: NormKind | None = None,
    branch_norm_weight: Tensor | None = None,
    branch_norm_bias: Tensor | None = None,
    return_fp32: bool = False,
) -> Call[Tensor | tuple[Tensor, ...]]:
    """Computes `h = branch(down(a)) + residual` and `y = norm(h)`.

    Here, `a` is `activation(up(x))`, or `activation(gate(x)) * up(x)`. The activation and the
    gating run inside the first GEMM, and the sum and the norm inside the second.

    Args:
        x: `[..., K]`.
        up_weight: `[N, K]`. A transposed view of `[K, N]` storage is read where it lies.
        down_weight: `[P, N]`, likewise.
        up_bias: `[N]`.
        down_bias: `[P]`.
        gate_weight: Like `up_weight`. With `"silu"`, it makes SwiGLU, and with `"gelu"`, GeGLU.
        gate_bias: `[N]`.
        joined: As in `mlp`.
        residual: `[..., P]`. It may be `x` itself, as in BERT.
        return_sum: Also return `h`, in the dtype of `residual` if there is one.

    The norm's and the branch's arguments and `return_fp32` are as in `linear_norm`, and the
    activation as in `norm_linear`.

    Returns:
        `y`, or a tuple as in `linear_norm`. `y` has the dtype of `x`, or under autocast that of the
        region.
    """
    operands = Operands(x)
    layers = (up_weight, up_bias), (gate_weight, gate_bias), (down_weight, down_bias)
    up, down = checked_mlp(operands, *layers, joined)
    width = down.width()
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
        return_sum=return_sum,
        return_fp32=return_fp32,
    )
    first = hidden_link(up, activation)
    return ChainCall(_CHAIN, operands, operands.cast(x), first, LinearNorm(down, tail))
