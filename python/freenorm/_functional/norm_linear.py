"""A norm with the linear layers that follow it."""

from collections.abc import Sequence
from typing import Any, overload

from torch import Tensor

from freenorm import _autograd, _plan
from freenorm._calls import checks as _checks
from freenorm._calls import linears as _linears
from freenorm._calls.activations import ActivationName
from freenorm._calls.checks import NormKind
from freenorm._calls.sharding import takes_dtensors
from freenorm._calls.stages import NormLinearCall
from freenorm._functional.fold import FoldedLinear
from freenorm._ops import library as _library
from freenorm._ops import operators as _operators
from freenorm._reference import forward as _reference


def _lower_plain(
    linears: Sequence[_linears.Linear], operands: _checks.Operands, k: int
) -> tuple[list[Tensor], list[Tensor]]:
    for linear in linears:
        operands.linear(linear, k)
    weights = [operands.cast(each.weight) for each in linears]
    if all(linear.bias is None for linear in linears):
        return weights, []
    return weights, [
        weights[0].new_empty(0) if each.bias is None else each.bias for each in linears
    ]


def _lower_folded(
    linears: Sequence[_linears.Linear], operands: _checks.Operands, k: int, norm: str
) -> tuple[list[Tensor], list[Tensor]]:
    for folded, bias, subscript in linears:
        name = f"weight{subscript}"
        if not isinstance(folded, FoldedLinear):
            raise TypeError(
                f"{name} is a {type(folded).__name__}; expected a FoldedLinear, like the first"
            )
        if folded.norm != norm:
            raise ValueError(f"{name} was folded for norm {folded.norm!r}; expected {norm!r}")
        if folded._weight.dtype != operands.result_dtype:
            raise TypeError(
                f"{name} was folded in {folded._weight.dtype}; expected {operands.result_dtype}"
            )
        operands.weight(name, folded._weight, k)
        _require_folded_in(f"bias{subscript}", bias)
    return [each.weight._weight for each in linears], [each.weight._terms for each in linears]


def _require_folded_in(name: str, tensor: Tensor | None) -> None:
    if tensor is not None:
        raise ValueError(
            f"{name} is given with a folded weight; expected None, and it passed to fold"
        )


def _lower(
    x: Tensor,
    weight: Any,
    bias: Any,
    norm: str,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    eps: float,
    zero_centered: bool,
    activation: str | None,
) -> tuple[NormLinearCall, str | None]:
    """Checks a call. Returns it, and why our kernels cannot take it."""
    operands = _checks.Operands(x)
    subtracts_mean = _checks.subtracts_mean(norm)
    linears = _linears.pair_up(weight, bias)
    folded = isinstance(linears[0].weight, FoldedLinear)
    if folded:
        weights, biases = _lower_folded(linears, operands, x.shape[-1], norm)
        _require_folded_in("norm_weight", norm_weight)
        _require_folded_in("norm_bias", norm_bias)
    else:
        weights, biases = _lower_plain(linears, operands, x.shape[-1])
        operands.optional("norm_weight", norm_weight, x.shape[-1:])
        operands.optional("norm_bias", norm_bias, x.shape[-1:])
    call = NormLinearCall(
        x,  # Not cast under autocast: it is normalized first.
        weights,
        biases,
        norm_weight,
        norm_bias,
        subtracts_mean,
        _checks.eps(eps),
        _checks.flag("zero_centered", zero_centered),
        _checks.activation(activation),
        folded,
        _plan.request,
    )
    return call, _library.obstacle(x, operands.result_dtype)


@overload
def norm_linear(
    x: Tensor,
    weight: Tensor | FoldedLinear,
    bias: Tensor | None = ...,
    *,
    norm: NormKind,
    norm_weight: Tensor | None = ...,
    norm_bias: Tensor | None = ...,
    eps: float = ...,
    zero_centered: bool = ...,
    activation: ActivationName | None = ...,
) -> Tensor: ...


@overload
def norm_linear(
    x: Tensor,
    weight: Sequence[Tensor] | Sequence[FoldedLinear],
    bias: Sequence[Tensor | None] | None = ...,
    *,
    norm: NormKind,
    norm_weight: Tensor | None = ...,
    norm_bias: Tensor | None = ...,
    eps: float = ...,
    zero_centered: bool = ...,
    activation: ActivationName | None = ...,
) -> tuple[Tensor, ...]: ...


@takes_dtensors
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
) -> Tensor | tuple[Tensor, ...]:
    """Computes `activation(norm(x) @ weight.T + bias)`.

    Args:
        x: `[..., K]`.
        weight: `[N, K]`, or a sequence of such weights, each with its own N. A transposed view of
            `[K, N]` storage is read where it lies. May also be what `fold` returned.
        bias: `[N]`. With a sequence of weights, a sequence, in which any entry may be None.
        norm: `"rms"` or `"layer"`, over the last dimension.
        norm_weight: `[K]`, the norm's gain.
        norm_bias: `[K]`, added after the gain.
        eps: Added to the variance, or to the mean square.
        zero_centered: The gain is `1 + norm_weight`, added in fp32.
        activation: `"relu"`, `"relu2"` (squared), `"leaky_relu"` (0.01), `"gelu"`, `"gelu_tanh"`,
            `"silu"`, `"hardswish"` or None.

    Returns:
        `[..., N]`, or a tuple with one for each weight. They have the dtype of `x`, or under
        autocast that of the region.
    """
    call, obstacle = _lower(
        x, weight, bias, norm, norm_weight, norm_bias, eps, zero_centered, activation
    )
    results = _reference.norm_linear(*call) if obstacle else _autograd.norm_linear(call)
    outputs: list[Tensor] = results[:: len(results) // len(call.weights)]  # Not what it keeps.
    return tuple(outputs) if _linears.is_several(weight) else outputs[0]


def plan_norm_linear(**call: Any) -> _plan.Plan:
    arguments, obstacle = _lower(**call)
    if obstacle:
        return _plan.pytorch_plan(obstacle)
    return _plan.Plan(*_operators.norm_linear.plan(*arguments))
