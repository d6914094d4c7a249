"""A norm with the plain or gated MLP that follows it."""

from typing import Any

from torch import Tensor

from freenorm import _autograd, _plan
from freenorm._calls import checks as _checks
from freenorm._calls.activations import ActivationName
from freenorm._calls.checks import NormKind
from freenorm._calls.sharding import takes_dtensors
from freenorm._calls.stages import MLP, NormMLPCall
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
    add_input: bool,
) -> tuple[NormMLPCall, str | None]:
    """Checks a call. Returns it, and why our kernels cannot take it."""
    operands = _checks.Operands(x)
    row = x.shape[-1:]
    mlp = operands.mlp(mlp, row[0])
    operands.optional("norm_weight", norm_weight, row)
    operands.optional("norm_bias", norm_bias, row)
    down_shape = mlp.down_weight.shape
    if _checks.flag("add_input", add_input) and down_shape[0] != row[0]:
        raise ValueError(
            f"down_weight has shape {list(down_shape)};"
            f" expected {[row[0], down_shape[1]]}, as add_input is True"
        )
    call = NormMLPCall(
        x,  # Not cast under autocast: it is normalized first.
        *mlp,
        norm_weight,
        norm_bias,
        _checks.subtracts_mean(norm),
        _checks.eps(eps),
        _checks.flag("zero_centered", zero_centered),
        add_input,
        _checks.activation(activation),
        _plan.request,
    )
    return call, _library.obstacle(x, operands.result_dtype)


@takes_dtensors
def norm_mlp(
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
    add_input: bool = True,
) -> Tensor:
    """Computes `down(a) + x`, where `a` is `activation(up(n))` or `activation(gate(n)) * up(n)`.

    Here, `n = norm(x)`. The norm, the activation and the gating run inside the first GEMM, and the
    sum inside the second. Their backward passes run inside the input-gradient GEMMs.

    Args:
        x: `[..., K]`.
        up_weight: `[N, K]`. A transposed view of `[K, N]` storage is read where it lies.
        down_weight: `[P, N]`, likewise. P is K if `add_input`.
        up_bias: `[N]`.
        down_bias: `[P]`.
        gate_weight: Like `up_weight`. With `"silu"`, it makes SwiGLU, and with `"gelu"`, GeGLU.
        gate_bias: `[N]`.
        add_input: Whether to add `x`.

    The norm's arguments and the activation are as in `norm_linear`.

    Returns:
        `[..., P]`, in the dtype of `x`. Under autocast, `down(a)` has the region's dtype, and the
        sum is promoted as in PyTorch, so an fp32 residual stream stays in fp32.
    """
    mlp = MLP(up_weight, gate_weight, down_weight, up_bias, gate_bias, down_bias)
    call, obstacle = _lower(
        x, mlp, norm, norm_weight, norm_bias, eps, zero_centered, activation, add_input
    )
    results = _operators.norm_mlp.reference(*call) if obstacle else _autograd.norm_mlp(call)
    output: Tensor = results[0]
    return output


def plan_norm_mlp(**arguments: Any) -> _plan.Plan:
    mlp = MLP(*map(arguments.pop, MLP._fields))
    call, obstacle = _lower(mlp=mlp, **arguments)
    if obstacle:
        return _plan.pytorch_plan(obstacle)
    first = _operators.hidden.plan(*call.first_half())
    second = _operators.linear.plan(*call.second_half(_plan.stand_in(call.x, call.up_weight)))
    return _plan.of_halves(first, second, norm_half=0)
