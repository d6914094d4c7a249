"""A plain or gated MLP with no norm."""

from torch import Tensor

from freenorm._autograd.forms import Forms
from freenorm._calls.activations import ActivationName
from freenorm._calls.checks import Operands
from freenorm._calls.links import Joined, checked_last_link, checked_mlp, hidden_link
from freenorm._calls.operation import Call, operation

_FORMS = Forms("mlp", ("up", "down"))


@operation
def mlp(
    x: Tensor,
    up_weight: Tensor,
    down_weight: Tensor,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    *,
    activation: ActivationName | None,
    gate_weight: Tensor | None = None,
    gate_bias: Tensor | None = None,
    joined: Joined | None = None,
    residual: Tensor | None = None,
    dropout: float = 0.0,
    branch_scale: Tensor | None = None,
) -> Call[Tensor]:
    """Computes `dropout(down(a)) * branch_scale + residual`.

    Here, `a` is `activation(up(x))`, or `activation(gate(x)) * up(x)`. The activation and the
    gating run inside the first GEMM, and all that follows `down` inside the second.

    Args:
        x: `[..., K]`.
        up_weight: `[N, K]`. A transposed view of `[K, N]` storage is read where it lies.
        down_weight: `[P, N]`, likewise.
        up_bias: `[N]`.
        down_bias: `[P]`.
        activation: As in `norm_linear`.
        gate_weight: Like `up_weight`. With `"silu"`, it makes SwiGLU, and with `"gelu"`, GeGLU.
        gate_bias: `[N]`.
        joined: `"gate_up"` or `"up_gate"`: `up_weight` is `[2 * N, K]` and `up_bias` `[2 * N]`, and
            their halves are the gate and the up projection, in that order.
        residual: `[..., P]`.
        dropout: As in `linear_norm`.
        branch_scale: As in `linear_norm`.

    Returns:
        `[..., P]`, in the dtype that `linear` would give.
    """
    operands = Operands(x)
    layers = (up_weight, up_bias), (gate_weight, gate_bias), (down_weight, down_bias)
    up, down = checked_mlp(operands, *layers, joined)
    last = checked_last_link(operands, down, residual, dropout, branch_scale)
    return _FORMS.call(operands, operands.cast(x), hidden_link(up, activation), last)
