"""A norm with the plain or gated MLP that follows it."""

from torch import Tensor

from freenorm._autograd.forms import Forms
from freenorm._calls import checks
from freenorm._calls.activations import ActivationName
from freenorm._calls.checks import NormKind, Operands
from freenorm._calls.links import (
    Joined,
    checked_mlp,
    first_links,
    hidden_link,
    last_link,
    require_input_width,
)
from freenorm._calls.operation import Call, operation
from freenorm._calls.stages import Branch, Norm

_FORMS = Forms("norm_mlp", ("up", "down"), begins_with_norm=True)


@operation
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
    joined: Joined | None = None,
    add_input: bool = True,
    dropout: float = 0.0,
    branch_scale: Tensor | None = None,
) -> Call[Tensor]:
    """Computes `dropout(down(a)) * branch_scale + x`.

    Here, `a` is `activation(up(n))` or `activation(gate(n)) * up(n)`, and `n = norm(x)`. The norm,
    the activation and the gating run inside the first GEMM, and the sum inside the second. Their
    backward passes run inside the input-gradient GEMMs.

    Args:
        x: `[..., K]`.
        up_weight: `[N, K]`. A transposed view of `[K, N]` storage is read where it lies.
        down_weight: `[P, N]`, likewise. P is K if `add_input`.
        up_bias: `[N]`.
        down_bias: `[P]`.
        gate_weight: Like `up_weight`. With `"silu"`, it makes SwiGLU, and with `"gelu"`, GeGLU.
        gate_bias: `[N]`.
        joined: As in `mlp`.
        add_input: Whether to add `x`.

    The norm's arguments and the activation are as in `norm_linear`, and `dropout` and
    `branch_scale` as in `linear_norm`.

    Returns:
        `[..., P]`, in the dtype of `x`. Under autocast, `down(a)` has the region's dtype, and the
        sum is promoted as in PyTorch, so an fp32 residual stream stays in fp32.
    """
    operands = Operands(x)
    layers = (up_weight, up_bias), (gate_weight, gate_bias), (down_weight, down_bias)
    up, down = checked_mlp(operands, *layers, joined)
    width = operands.width
    stage = Norm.checked(
        operands, width, norm, norm_weight, norm_bias, eps, zero_centered=zero_centered
    )
    residual = x if checks.flag("add_input", add_input) else None
    if add_input:
        require_input_width(operands, down, "add_input is True")
    branch = Branch.checked(operands, down.width(), dropout, branch_scale)
    first = first_links(operands, hidden_link(up, activation, stage))
    last = last_link(operands, down, branch, residual, operands.sum_dtype(residual))
    return _FORMS.call(operands, x, *first, last)
