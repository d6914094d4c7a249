"""A plain or gated MLP between two norms, as in Gemma."""

from functools import partial

from torch import Tensor

from freenorm._autograd.forms import Forms
from freenorm._calls.activations import ActivationName
from freenorm._calls.checks import NormKind, Operands
from freenorm._calls.links import (
    Joined,
    LinearNorm,
    checked_mlp,
    first_links,
    hidden_link,
    is_wide_stream,
    last_link,
    require_input_width,
)
from freenorm._calls.operation import Call, operation
from freenorm._calls.stages import SHARED_IN_A_BRANCH, AddNorm, Branch, Norm
from freenorm._ops import operators

_FORMS = Forms(
    "sandwich_mlp", ("up", "down"), endings=[operators.linear_norm], begins_with_norm=True
)


@operation
def sandwich_mlp(
    x: Tensor,
    up_weight: Tensor,
    down_weight: Tensor,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    *,
    norm: NormKind,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    post_norm_weight: Tensor | None = None,
    post_norm_bias: Tensor | None = None,
    eps: float = 1e-5,
    zero_centered: bool = False,
    activation: ActivationName | None,
    gate_weight: Tensor | None = None,
    gate_bias: Tensor | None = None,
    joined: Joined | None = None,
    dropout: float = 0.0,
    branch_scale: Tensor | None = None,
) -> Call[Tensor]:
    """Computes `dropout(post_norm(mlp(norm(x)))) * branch_scale + x`, with a norm in each GEMM.

    The arguments and the result's dtype are those of `norm_mlp`. The norms share `norm`, `eps` and
    `zero_centered`, and the second has `post_norm_weight` and `post_norm_bias`, each `[K]`.
    """
    operands = Operands(x)
    layers = (up_weight, up_bias), (gate_weight, gate_bias), (down_weight, down_bias)
    up, down = checked_mlp(operands, *layers, joined)
    require_input_width(operands, down, "x is added")
    width, dtype = operands.width, operands.sum_dtype(x)
    norm_of = partial(Norm.checked, operands, width, norm, zero_centered=zero_centered)
    first = first_links(operands, hidden_link(up, activation, norm_of(norm_weight, norm_bias, eps)))
    post_norm = norm_of(
        post_norm_weight, post_norm_bias, eps, pattern="post_norm_%s", why_shared=SHARED_IN_A_BRANCH
    )
    branch = Branch.checked(operands, width, dropout, branch_scale)
    if branch.is_present() or is_wide_stream(operands, dtype):
        last = last_link(operands, down, Branch(post_norm, branch.scale, branch.dropout), x, dtype)
    else:
        last = LinearNorm(down, AddNorm.checked(operands, width, post_norm, post_residual=x))
    return _FORMS.call(operands, x, *first, last)
