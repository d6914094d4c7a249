"""Asks the planner about a fusion, from the sizes of the call that is being compiled."""

from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from freenorm._calls.autocast import without_autocast
from freenorm._calls.tracing import traced
from freenorm._compile import sizes
from freenorm._compile.fusions import Fusion
from freenorm._compile.linears import Half, Weight
from freenorm._compile.nodes import value
from freenorm._functional.explain import explain
from freenorm._plan import Plan, pytorch_plan

_SAVES_THE_ACTIVATION = "the norm is a kernel of its own, but the GEMM takes in the activation"


def _weight_stand_in(weight: Weight, dtype: torch.dtype) -> torch.Tensor:
    """The planner takes an expanded tensor for row-major, as its copy would be.

    Columns that are contiguous are read in place and change the plan, so they need real storage.
    """
    matrix = _stand_in(weight.node, dtype, is_factor=True)
    strides = sizes.traced_sizes(value(weight.node).stride())
    if weight.transposed:
        matrix, strides = matrix.T, strides[::-1]
    if weight.half is not None:
        matrix = matrix.chunk(2)[weight.half]
    result: torch.Tensor = matrix.new_empty(matrix.T.shape).T if strides[0] == 1 else matrix
    return result


def _stand_in(argument: Any, dtype: torch.dtype, is_factor: bool) -> Any:
    """A real tensor of one element, expanded. A matmul's factors are already cast to `dtype`."""
    if isinstance(argument, list):
        return [_stand_in(each, dtype, is_factor) for each in argument]
    if isinstance(argument, Weight):
        return _weight_stand_in(argument, dtype)
    if isinstance(argument, Half):
        return _stand_in(argument.node, dtype, is_factor).chunk(2)[argument.half]
    if not isinstance(argument, Node):
        return traced(argument)
    fake = value(argument)
    element = torch.empty((), dtype=dtype if is_factor else fake.dtype, device=fake.device)
    return element.expand(sizes.traced_sizes(fake.shape))


def plan(fusion: Fusion) -> Plan:
    """A call that our function would refuse is not fused either."""
    call = {
        name: _stand_in(argument, fusion.dtype, is_factor=name == "x")
        for name, argument in fusion.arguments.items()
    }
    call["x"].requires_grad_(fusion.trains)
    try:
        with without_autocast(call["x"]), torch.set_grad_enabled(fusion.trains):
            found = explain(fusion.function, **call)
    except (TypeError, ValueError) as error:
        return pytorch_plan(str(error))
    if not found.fused and found.is_ours and fusion.activates_after_its_norm():
        return replace(found, fused=True, reason=_SAVES_THE_ACTIVATION)
    return found
