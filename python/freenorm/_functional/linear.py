"""A linear layer with no norm, and the activation or the sum that follows it."""

from collections.abc import Sequence
from typing import Any, overload

from torch import Tensor
from typing_extensions import Unpack

from freenorm._autograd.forms import Forms
from freenorm._calls import checks
from freenorm._calls.activations import ActivationName
from freenorm._calls.checks import Operands
from freenorm._calls.heads import HeadOptions, HeadTransform, QKNorm, require_no_heads
from freenorm._calls.links import NormLinear, NormLinearHeads, checked_last_link
from freenorm._calls.operation import Call, operation
from freenorm._calls.rope import RoPE
from freenorm._calls.stages import NO_NORM, BranchOptions, Layer, Linears, is_several, pair_up
from freenorm._ops import operators

_ENDINGS = operators.norm_linear, operators.linear_norm, operators.norm_linear_heads
_FORMS = Forms("linear", ["link"], endings=_ENDINGS)


def _require_no_sum(residual: object, dropout: float, branch_scale: object, reason: str) -> None:
    checks.require_absent("residual", residual, reason)
    checks.require_absent("branch_scale", branch_scale, reason)
    if checks.dropout_rate(dropout) > 0:
        raise ValueError(f"dropout is {dropout}; expected 0, as {reason}")


@overload
def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = ...,
    *,
    activation: ActivationName | None = ...,
    residual: Tensor | None = ...,
    **options: Unpack[BranchOptions],
) -> Tensor: ...


@overload
def linear(
    x: Tensor,
    weight: Sequence[Tensor],
    bias: Sequence[Tensor | None] | None = ...,
    *,
    activation: ActivationName | None = ...,
) -> tuple[Tensor, ...]: ...


@overload
def linear(
    x: Tensor,
    weight: Tensor | Sequence[Tensor],
    bias: Tensor | Sequence[Tensor | None] | None = ...,
    *,
    head_dim: int,
    num_heads: tuple[int, int] | None = ...,
    **options: Unpack[HeadOptions],
) -> Any: ...


@operation
def linear(
    x: Tensor,
    weight: Tensor | Sequence[Tensor],
    bias: Tensor | Sequence[Tensor | None] | None = None,
    *,
    activation: ActivationName | None = None,
    residual: Tensor | None = None,
    dropout: float = 0.0,
    branch_scale: Tensor | None = None,
    head_dim: int | None = None,
    num_heads: tuple[int, int] | None = None,
    qk_norm: QKNorm | None = None,
    rope: RoPE | None = None,
) -> Call[Tensor | tuple[Tensor, ...]]:
    """Computes `activation(z)`, or `dropout(z) * branch_scale + residual`.

    Here, `z = x @ weight.T + bias`. A call with an activation, a sequence of weights or `head_dim`
    takes none of `residual`, `dropout` and `branch_scale`.

    Args:
        x: `[..., K]`.
        weight: `[N, K]`, or a sequence of such weights, each with its own N. A transposed view of
            `[K, N]` storage is read where it lies.
        bias: `[N]`. With a sequence of weights, a sequence, in which any entry may be None.
        activation: As in `norm_linear`.
        residual: `[..., N]`.
        dropout: As in `linear_norm`.
        branch_scale: As in `linear_norm`.
        head_dim: As in `norm_linear`, and so are `num_heads`, `qk_norm` and `rope`.

    Returns:
        `[..., N]`, or a tuple with one for each weight. They have the dtype of `x`, or under
        autocast that of the region. A residual promotes that as in PyTorch, so an fp32 residual
        stream stays in fp32. With `head_dim`, each is `[..., heads, head_dim]`.
    """
    operands, returns_tuple = Operands(x), is_several(weight)
    given = pair_up(weight, bias) if returns_tuple else (Layer(weight, bias),)
    layers = Linears.checked(operands, operands.width, *given)
    link: Any
    if head_dim is not None:
        checks.require_absent("activation", activation, "head_dim is given")
        _require_no_sum(residual, dropout, branch_scale, "head_dim is given")
        heads = HeadTransform.checked(operands, layers, head_dim, num_heads, qk_norm, rope)
        link = NormLinearHeads(layers, NO_NORM, heads)
    else:
        require_no_heads(num_heads, qk_norm, rope)
        if activation is None and not returns_tuple:
            link = checked_last_link(operands, layers, residual, dropout, branch_scale)
        else:
            link = NormLinear(layers, [], activation=checks.activation(activation))
            reason = "weight is a sequence" if returns_tuple else f"activation is {activation!r}"
            _require_no_sum(residual, dropout, branch_scale, reason)
    call = _FORMS.call(operands, operands.cast(x), link)
    call.returns_tuple = returns_tuple
    return call
