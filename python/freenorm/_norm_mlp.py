"""A norm with the plain or gated MLP that follows it."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from freenorm import _checks, _plan
from freenorm._activations import ACTIVATIONS, ActivationName
from freenorm._checks import NormKind
from freenorm._norm_linear import norm_linear, plan_norm_linear
from freenorm._sharding import takes_dtensors


def _lower(
    x: Tensor,
    up_weight: Tensor,
    down_weight: Tensor,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    activation: str | None,
    gate_weight: Tensor | None,
    gate_bias: Tensor | None,
    add_input: bool,
) -> tuple[dict[str, Any], _checks.Operands]:
    """Checks all but the norm. Returns the linear layers' arguments to `norm_linear`."""
    operands = _checks.Operands(x)
    operands.weight("up_weight", up_weight, x.shape[-1])
    hidden = up_weight.shape[:1]
    operands.weight("down_weight", down_weight, hidden[0], "up_weight")
    operands.optional("up_bias", up_bias, hidden)
    operands.optional("down_bias", down_bias, down_weight.shape[:1])
    if _checks.flag("add_input", add_input) and down_weight.shape[0] != x.shape[-1]:
        raise ValueError(
            f"down_weight has shape {list(down_weight.shape)};"
            f" expected {[x.shape[-1], hidden[0]]}, as add_input is True"
        )
    if gate_weight is None:
        if gate_bias is not None:
            raise ValueError("gate_bias is given; expected None, as gate_weight is None")
        return {"weight": [up_weight], "bias": [up_bias], "activation": activation}, operands
    operands.factor("gate_weight", gate_weight)
    operands.required("gate_weight", gate_weight, up_weight.shape)
    operands.optional("gate_bias", gate_bias, hidden)
    _checks.activation(activation)
    # An epilogue's activation would reach both weights, and only the gate is to have it.
    first = {"weight": [gate_weight, up_weight], "bias": [gate_bias, up_bias], "activation": None}
    return first, operands


def _project_down(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The result is wider than the operands if the bias is, as the GEMM would round that bias."""
    if bias is None or bias.dtype == weight.dtype:
        return F.linear(hidden, weight, bias)
    return F.linear(hidden, weight) + bias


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

    Here, `n = norm(x)`. The norm runs inside the first GEMM, and so does the activation if there is
    no gate. The gating, the down projection and the sum are PyTorch operators.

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
        `[..., P]`, in the dtype of `x`, or under autocast in that of the region. To keep an fp32
        residual stream there, pass `add_input=False` and add `x` to the result.
    """
    first, operands = _lower(
        x, up_weight, down_weight, up_bias, down_bias, activation, gate_weight, gate_bias, add_input
    )
    projections = norm_linear(
        x,
        norm=norm,
        norm_weight=norm_weight,
        norm_bias=norm_bias,
        eps=eps,
        zero_centered=zero_centered,
        **first,
    )
    hidden = projections[-1]
    if gate_weight is not None:
        hidden = ACTIVATIONS[_checks.activation(activation)].forward(projections[0]) * hidden
    output = _project_down(operands.cast(hidden), operands.cast(down_weight), down_bias)
    return operands.cast(output + x if add_input else output).contiguous()


def plan_norm_mlp(**call: Any) -> _plan.Plan:
    norm = {
        name: call.pop(name)
        for name in ("norm", "norm_weight", "norm_bias", "eps", "zero_centered")
    }
    first, _ = _lower(**call)
    plan = plan_norm_linear(x=call["x"], **norm, **first)
    if plan == _plan.pytorch_plan(plan.reason):
        return plan
    rest = ["the down projection"]
    if call["gate_weight"] is not None:
        rest.insert(0, "the gating")
    if call["add_input"]:
        rest.append("the sum")
    kernel = f"{plan.kernel}; then PyTorch operators for {', '.join(rest)}"
    return _plan.Plan(plan.fused, kernel, plan.reason)
