"""A plain or gated MLP with the norm that follows it."""

from typing import Any, Literal, overload

from torch import Tensor

from freenorm import _autograd, _plan
from freenorm._calls import checks as _checks
from freenorm._calls.activations import ActivationName
from freenorm._calls.checks import NormKind
from freenorm._calls.sharding import takes_dtensors
from freenorm._calls.stages import MLP, MLPNormCall
from freenorm._ops import library as _library
from freenorm._ops import operators as _operators


def _lower(
    x: Tensor,
    mlp: MLP,
    norm: str,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    eps: float,
    zero_centered: bool,
    activation: str | None,
    residual: Tensor | None,
    return_sum: bool,
) -> tuple[MLPNormCall, str | None]:
    """Checks a call. Returns it, and why our kernels cannot take it."""
    operands = _checks.Operands(x)
    mlp = operands.mlp(mlp, x.shape[-1])
    row = mlp.down_weight.shape[:1]
    operands.optional("norm_weight", norm_weight, row)
    operands.optional("norm_bias", norm_bias, row)
    operands.optional("residual", residual, x.shape[:-1] + row)
    call = MLPNormCall(
        operands.cast(x),
        *mlp,
        norm_weight,
        norm_bias,
        residual,
        _checks.subtracts_mean(norm),
        _checks.eps(eps),
        _checks.flag("zero_centered", zero_centered),
        _checks.flag("return_sum", return_sum),
        _checks.activation(activation),
        _plan.request,
    )
    return call, _library.obstacle(x, operands.result_dtype)


@overload
def mlp_norm(
    x: Tensor,
    up_weight: Tensor,
    down_weight: Tensor,
    up_bias: Tensor | None = ...,
    down_bias: Tensor | None = ...,
    *,
    norm: NormKind,
    norm_weight: Tensor | None = ...,
    norm_bias: Tensor | None = ...,
    eps: float = ...,
    zero_centered: bool = ...,
    activation: ActivationName | None,
    gate_weight: Tensor | None = ...,
    gate_bias: Tensor | None = ...,
    residual: Tensor | None = ...,
    return_sum: Literal[False] = ...,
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
    norm_weight: Tensor | None = ...,
    norm_bias: Tensor | None = ...,
    eps: float = ...,
    zero_centered: bool = ...,
    activation: ActivationName | None,
    gate_weight: Tensor | None = ...,
    gate_bias: Tensor | None = ...,
    residual: Tensor | None = ...,
    return_sum: Literal[True],
) -> tuple[Tensor, Tensor]: ...


@takes_dtensors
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
) -> Tensor | tuple[Tensor, Tensor]:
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
    mlp = MLP(up_weight, gate_weight, down_weight, up_bias, gate_bias, down_bias)
    call, obstacle = _lower(
        x, mlp, norm, norm_weight, norm_bias, eps, zero_centered, activation, residual, return_sum
    )
    results = _operators.mlp_norm.reference(*call) if obstacle else _autograd.mlp_norm(call)
    output: Tensor = results[0]
    return (output, results[1]) if return_sum else output


def plan_mlp_norm(**arguments: Any) -> _plan.Plan:
    mlp = MLP(*map(arguments.pop, MLP._fields))
    call, obstacle = _lower(mlp=mlp, **arguments)
    if obstacle:
        return _plan.pytorch_plan(obstacle)
    first = _operators.hidden.plan(*call.first_half())
    second = _operators.linear_norm.plan(*call.second_half(_plan.stand_in(call.x, call.up_weight)))
    return _plan.of_halves(first, second, norm_half=1)
