"""The forward pass of `RMSNorm` and `LayerNorm`, which takes whatever PyTorch's modules take."""

from typing import Any

import torch
from torch import Tensor, fx

from freenorm._calls import checks, nested
from freenorm._calls.arithmetic import wide_dtype
from freenorm._calls.checks import NormKind
from freenorm._functional.norms import layer_norm, rms_norm
from freenorm.nn import _children, _small_calls

_FLOAT32_EPS, _FLOAT64_EPS = torch.finfo(torch.float32).eps, torch.finfo(torch.float64).eps


def eps_or_default(eps: float | None, dtype: torch.dtype | None) -> float:
    """For an `eps` of None, PyTorch takes the spacing of the dtype that it computes in."""
    if eps is not None:
        return eps
    return _FLOAT64_EPS if dtype == torch.float64 else _FLOAT32_EPS


def _flattened(name: str, tensor: Any, shape: tuple[int, ...]) -> Any:
    """With the norm's dimensions as one. The functions refuse what is not a tensor."""
    if not isinstance(tensor, Tensor):
        return tensor
    if tensor.shape[-len(shape) :] != shape:
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}; expected one that ends with {list(shape)}"
        )
    return tensor.flatten(-len(shape))


def _gain_for(x: Tensor, weight: Tensor | None) -> Tensor | None:
    """`nn.RMSNorm` takes a weight of any floating dtype, and `rms_norm` only some."""
    if weight is None or weight.dtype in (torch.float32, getattr(x, "dtype", None)):
        return weight
    if weight.dtype == checks.Operands(x).dtype or not weight.is_floating_point():
        return weight
    return weight.to(wide_dtype(x.dtype))


@fx.wrap  # `fx.symbolic_trace` records a call of this function, as it cannot follow the checks.
def normalize(
    kind: NormKind,
    x: Tensor,
    shape: tuple[int, ...],
    parameters: tuple[Tensor | None, ...],
    residual: Tensor | None,
    *,
    eps: float | None,
    zero_centered: bool,
    return_sum: bool,
) -> Any:
    """`parameters` holds the weight, and for LayerNorm the bias."""
    eps = eps_or_default(eps, getattr(x, "dtype", None))
    pytorch_has_it = residual is None and return_sum is False and zero_centered is False
    if pytorch_has_it and _small_calls.suits_pytorch(x, shape, parameters, eps):
        pytorchs: Any = torch.layer_norm if kind == "layer" else torch.rms_norm
        return pytorchs(x, shape, *parameters, eps)

    rows, residual = nested.unpack_rows(x, residual, len(shape))
    if len(shape) > 1:
        rows, residual = _flattened("x", rows, shape), _flattened("residual", residual, shape)
        named = zip(("weight", "bias"), parameters, strict=False)
        parameters = tuple(_flattened(name, each, shape) for name, each in named)
    elif parameters[0] is None and isinstance(rows, Tensor) and rows.dim() > 0:
        _children.require_width("x's width", rows.shape[-1], "the norm", shape[0])
    if kind == "rms":
        parameters = (_gain_for(rows, parameters[0]),)

    ours: Any = layer_norm if kind == "layer" else rms_norm
    results = ours(
        rows,
        *parameters,
        eps=eps,
        zero_centered=zero_centered,
        residual=residual,
        return_sum=return_sum,
    )
    if rows is x:
        return results

    def like_x(result: Tensor) -> Tensor:
        shaped = torch.unflatten(result, -1, shape) if len(shape) > 1 else result
        return nested.pack_like(x, shaped)

    return (like_x(results[0]), like_x(results[1])) if return_sum else like_x(results)
