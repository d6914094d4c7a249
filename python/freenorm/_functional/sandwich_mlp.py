"""A plain or gated MLP between two norms, as in Gemma."""

from functools import partial

from torch import Tensor

from freenorm._autograd.chain import Chain, ChainCall
from freenorm._calls.activations import ActivationName
from freenorm._calls.checks import NormKind, Operands
from freenorm._calls.links import LinearNorm, checked_mlp, hidden_link, require_input_width
from freenorm._calls.operation import Call, operation
from freenorm._calls.stages import AddNorm, Norm
from freenorm._ops import operators

_CHAIN = Chain("sandwich_mlp", up=operators.norm_linear, down=operators.linear_norm)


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
) -> Call[Tensor]:
    """Computes `post_norm(mlp(norm(x))) + x`, with each norm inside one of the MLP's GEMMs.

    The arguments and the result's dtype are those of `norm_mlp`. The norms share `norm`, `eps` and
    `zero_centered`, and the second has `post_norm_weight` and `post_norm_bias`, each `[K]`.
    """
    operands = Operands(x)
    layers = (up_weight, up_bias), (gate_weight, gate_bias), (down_weight, down_bias)
    up, down = checked_mlp(operands, *layers)
    require_input_width(operands, down, "x is added")
    norm_of = partial(Norm.checked, operands, operands.width, norm, zero_centered=zero_centered)
    first = hidden_link(up, activation, norm_of(norm_weight, norm_bias, eps))
    post_norm = norm_of(post_norm_weight, post_norm_bias, eps, pattern="post_norm_%s")
    tail = AddNorm.checked(operands, operands.width, post_norm, post_residual=x)
    return ChainCall(_CHAIN, operands, x, first, LinearNorm(down, tail))
