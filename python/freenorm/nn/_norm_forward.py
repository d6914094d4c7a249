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


def _require_shared(tensors: dict[str, Any], dimensions: int) -> None:
    """The packed rows of a nested tensor do not divide into equal samples."""
    for name, each in tensors.items():
        if isinstance(each, Tensor) and each.dim() > dimensions:
            raise ValueError(
                f"{name} has shape {list(each.shape)}; expected that of the norm, as x is nested"
            )


def with_given(
    own: tuple[Tensor | None, ...],
    is_zero_centered: bool,
    given: tuple[Tensor | None, ...],
    zero_centered: bool,
    pattern: str = "%s",
) -> tuple[tuple[Tensor | None, ...], bool]:
    """A norm's weight and any bias, and whether the gain is one more than that weight.

    A call's `given` tensors stand for parameters that the module lacks.
    """
    if checks.flag("zero_centered", zero_centered) and given[0] is None:
        name = pattern % "weight"
        raise ValueError(f"zero_centered is True; expected False, as no {name} is given")
    for name, parameter, other in zip(("weight", "bias"), own, given, strict=False):
        if parameter is not None:
            checks.require_absent(pattern % name, other, f"the norm has a {name} of its own")
    found = [other if it is None else it for it, other in zip(own, given, strict=False)]
    return tuple(found), is_zero_centered or zero_centered


@fx.wrap  # `fx.symbolic_trace` records a call of this function, as it cannot follow the checks.
def normalize(
    kind: NormKind,
    x: Tensor,
    shape: tuple[int, ...],
    parameters: tuple[Tensor | None, ...],
    given: tuple[Any, ...],
    branch: dict[str, Any],
    *,
    eps: float | None,
    zero_centered: bool,
) -> Any:
    """`parameters` holds the weight, and for LayerNorm the bias.

    `given` holds the further arguments of `LayerNorm.forward`, and `branch` the function's
    arguments for the module's dropout and branch norm.
    """
    residual, return_sum, return_fp32, scale, weight, bias, is_centered = given
    eps = eps_or_default(eps, getattr(x, "dtype", None))
    has_weight = parameters[0] is not None
    if weight is not None or bias is not None or is_centered is not False:
        parameters, zero_centered = with_given(
            parameters, zero_centered, (weight, bias), is_centered
        )
    is_alone = residual is None and scale is None and not branch
    has_one_result = return_sum is False and return_fp32 is False
    pytorch_has_it = is_alone and has_one_result and zero_centered is False
    if pytorch_has_it and _small_calls.suits_pytorch(x, shape, parameters, eps):
        pytorchs: Any = torch.layer_norm if kind == "layer" else torch.rms_norm
        return pytorchs(x, shape, *parameters, eps)

    rows, residual = nested.unpack_rows(x, residual, len(shape))
    options = branch if scale is None else branch | {"branch_scale": scale}
    if rows is not x and nested.is_nested(x):
        _require_shared({"weight": weight, "bias": bias, "branch_scale": scale}, len(shape))
    if len(shape) > 1:
        rows, residual = _flattened("x", rows, shape), _flattened("residual", residual, shape)
        options = {name: _flattened(name, each, shape) for name, each in options.items()}
        named = zip(("weight", "bias"), parameters, strict=False)
        parameters = tuple(_flattened(name, each, shape) for name, each in named)
    elif not has_weight and isinstance(rows, Tensor) and rows.dim() > 0:
        _children.require_width("x's width", rows.shape[-1], "the norm", shape[0])
    if kind == "rms" and has_weight:
        parameters = (_gain_for(rows, parameters[0]),)

    ours: Any = layer_norm if kind == "layer" else rms_norm
    results = ours(
        rows,
        *parameters,
        eps=eps,
        zero_centered=zero_centered,
        residual=residual,
        return_sum=return_sum,
        return_fp32=return_fp32,
        **options,
    )
    if rows is x:
        return results

    def like_x(result: Tensor) -> Tensor:
        shaped = torch.unflatten(result, -1, shape) if len(shape) > 1 else result
        return nested.pack_like(x, shaped)

    return like_x(results) if has_one_result else tuple([like_x(each) for each in results])
