"""A linear layer with no norm, and the activation or the residual that follows it."""

from torch import Tensor

from freenorm._autograd.chain import Chain, ChainCall
from freenorm._calls import checks
from freenorm._calls.activations import ActivationName
from freenorm._calls.arithmetic import promoted
from freenorm._calls.checks import Operands
from freenorm._calls.links import NormLinear
from freenorm._calls.operation import Call, operation
from freenorm._calls.stages import Layer, Linears
from freenorm._ops import operators

_CHAIN = Chain("linear", link=operators.norm_linear)


@operation
def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: ActivationName | None = None,
    residual: Tensor | None = None,
) -> Call[Tensor]:
    """Computes `activation(x @ weight.T + bias)`, or `x @ weight.T + bias + residual`.

    Args:
        x: `[..., K]`.
        weight: `[N, K]`. A transposed view of `[K, N]` storage is read where it lies.
        bias: `[N]`.
        activation: As in `norm_linear`.
        residual: `[..., N]`. A call takes either this or an activation.

    Returns:
        `[..., N]`, in the dtype of `x`, or under autocast that of the region. A residual promotes
        it as in PyTorch, so an fp32 residual stream stays in fp32.
    """
    operands = Operands(x)
    layer = Linears.checked(operands, operands.width, Layer(weight, bias))
    index, sum_dtype = checks.activation(activation), None
    if residual is not None:
        if activation is not None:
            raise ValueError(f"residual is given; expected None, as activation is {activation!r}")
        operands.rows("residual", residual, layer.width())
        sum_dtype = promoted(operands.dtype, residual)
    link = NormLinear(layer, [], activation=index, residual=residual, sum_dtype=sum_dtype)
    return ChainCall(_CHAIN, operands, operands.cast(x), link)
