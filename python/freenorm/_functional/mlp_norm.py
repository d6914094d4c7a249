"""A plain or gated MLP with the norm that follows it."""

from typing import Literal, overload

from torch import Tensor
from typing_extensions import Unpack

from freenorm._autograd.chain import Chain, ChainCall
from freenorm._calls.activations import ActivationName
from freenorm._calls.checks import NormKind, Operands
from freenorm._calls.links import LinearNorm, checked_mlp, hidden_link
from freenorm._calls.operation import Call, operation
from freenorm._calls.stages import AddNorm, AddNormOptions, Norm
from freenorm._ops import operators

_CHAIN = Chain("mlp_norm", up=operators.norm_linear, down=operators.linear_norm)


class _Options(AddNormOptions, total=False):
    gate_weight: Tensor | None
    gate_bias: Tensor | None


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
    **options: Unpack[_Options],
) -> tuple[Tensor, Tensor]: ...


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
    residual: Tensor | None = None,
    return_sum: bool = False,
) -> Call[Tensor | tuple[Tensor, Tensor]]:
    """Computes `h = down(a) + residual` and `y = norm(h)`.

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
        residual: `[..., P]`. It may be `x` itself, as in BERT.
        return_sum: Also return `h`, in the dtype of `residual` if there is one.

    The norm's arguments are as in `linear_norm`, and the activation as in `norm_linear`.

    Returns:
        `y`, or `(y, h)`. `y` has the dtype of `x`, or under autocast that of the region.
    """
    operands = Operands(x)
    layers = (up_weight, up_bias), (gate_weight, gate_bias), (down_weight, down_bias)
    up, down = checked_mlp(operands, *layers)
    width = down.width()
    stage = Norm.checked(
        operands, width, norm, norm_weight, norm_bias, eps, zero_centered=zero_centered
    )
    tail = AddNorm.checked(operands, width, stage, residual=residual, return_sum=return_sum)
    first = hidden_link(up, activation)
    return ChainCall(_CHAIN, operands, operands.cast(x), first, LinearNorm(down, tail))
