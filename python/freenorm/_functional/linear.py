"""A linear layer with no norm, and the activation or the sum that follows it."""

from collections.abc import Sequence
from typing import overload

from torch import Tensor
from typing_extensions import Unpack

from freenorm._autograd.forms import Forms
from freenorm._calls import checks
from freenorm._calls.activations import ActivationName
from freenorm._calls.checks import Operands
from freenorm._calls.links import NormLinear, checked_last_link
from freenorm._calls.operation import Call, operation
from freenorm._calls.stages import BranchOptions, Layer, Linears, is_several, pair_up

_FORMS = Forms("linear", ["link"])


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
) -> Call[Tensor | tuple[Tensor, ...]]:
    """Computes `activation(z)`, or `dropout(z) * branch_scale + residual`.

    Here, `z = x @ weight.T + bias`. A call with an activation, or with a sequence of weights, takes
    none of `residual`, `dropout` and `branch_scale`.

    Args:
        x: `[..., K]`.
        weight: `[N, K]`, or a sequence of such weights, each with its own N. A transposed view of
            `[K, N]` storage is read where it lies.
        bias: `[N]`. With a sequence of weights, a sequence, in which any entry may be None.
        activation: As in `norm_linear`.
        residual: `[..., N]`.
        dropout: As in `linear_norm`.
        branch_scale: As in `linear_norm`.

    Returns:
        `[..., N]`, or a tuple with one for each weight. They have the dtype of `x`, or under
        autocast that of the region. A residual promotes that as in PyTorch, so an fp32 residual
        stream stays in fp32.
    """
    operands, returns_tuple = Operands(x), is_several(weight)
    given = pair_up(weight, bias) if returns_tuple else (Layer(weight, bias),)
    layers = Linears.checked(operands, operands.width, *given)
    if activation is None and not returns_tuple:
        link = checked_last_link(operands, layers, residual, dropout, branch_scale)
    else:
        link = NormLinear(layers, [], activation=checks.activation(activation))
        reason = "weight is a sequence" if returns_tuple else f"activation is {activation!r}"
        checks.require_absent("residual", residual, reason)
        checks.require_absent("branch_scale", branch_scale, reason)
        if checks.dropout_rate(dropout) > 0:
            raise ValueError(f"dropout is {dropout}; expected 0, as {reason}")
    call = _FORMS.call(operands, operands.cast(x), link)
    call.returns_tuple = returns_tuple
    return call
