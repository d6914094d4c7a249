"""Asks the planner about a fusion, from the sizes of the call that is being compiled."""

from dataclasses import replace
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from freenorm._calls.autocast import without_autocast
from freenorm._calls.tracing import traced
from freenorm._compile.fusions.fusion import Fusion
from freenorm._compile.graph import nodes
from freenorm._compile.graph.derived import example
from freenorm._compile.graph.sizes import traced_sizes
from freenorm._functional.explain import explain
from freenorm._functional.linear import linear
from freenorm._plan import Plan, pytorch_plan

_SAVES_THE_ACTIVATION = "the norm is a kernel of its own, but the GEMM takes in the activation"
_DECODE_ROWS = 64
# In decoding, a fusion saves a kernel of about 3 us. In a longer call, cuBLAS may gain more.
_LONGEST_DECODE_MICROSECONDS = 50


def _stand_in(fake: Any, dtype: torch.dtype | None, is_weight: bool) -> Any:
    """A real tensor of one element, expanded. The planner takes that for row-major, as its copy is.

    A weight whose columns are contiguous is read in place and changes the plan, so it has storage.
    """
    if not isinstance(fake, Tensor):
        return traced(fake)
    shape = traced_sizes(fake.shape)
    element = torch.empty((), dtype=dtype or fake.dtype, device=fake.device)
    is_column_major = is_weight and traced(fake.stride(0)) == 1
    return element.new_empty(shape[::-1]).T if is_column_major else element.expand(shape)


def _stand_ins(fusion: Fusion) -> dict[str, Any]:
    """A product's factors are already cast to its dtype."""

    def of(name: str, argument: Any) -> Any:
        is_weight = "weight" in name and "norm" not in name
        dtype = fusion.dtype if is_weight or name in ("x", "q", "k", "v") else None
        return tree_map(lambda fake: _stand_in(fake, dtype, is_weight), example(argument))

    return {name: of(name, argument) for name, argument in fusion.arguments.items()}


def _why_not_in_decoding(fusion: Fusion) -> str | None:
    """Reading the weights takes all the time, so a fusion gains too little to pay for anything."""
    if "head_dim" in fusion.arguments:
        return "with so few rows, the heads would take a kernel of their own"
    adds = fusion.arguments.get("add_input") or fusion.arguments.get("residual") is not None
    if adds or any(nodes.operation(norm.x) == "add" for norm in fusion.norms):
        return "with so few rows, Inductor is about as fast, and it rounds the residual sums less"
    return None


def _explain(fusion: Fusion, call: dict[str, Any]) -> Plan:
    is_decoding = "x" in call and prod(call["x"].shape[:-1]) <= _DECODE_ROWS
    if is_decoding and (reason := _why_not_in_decoding(fusion)):
        return pytorch_plan(reason)
    found = explain(fusion.function, **call)
    if is_decoding and found.microseconds > _LONGEST_DECODE_MICROSECONDS:
        return pytorch_plan("with so few rows and such large weights, cuBLAS is at least as fast")
    if found.fused:
        return found
    if fusion.name == "mlp" and call["residual"] is None:  # What counts is then its first GEMM.
        return explain(linear, call["x"], call["up_weight"], activation=call["activation"])
    activates = fusion.name in ("norm_mlp", "norm_linear") and call["activation"] is not None
    if activates and found.is_ours and not fusion.norms[0].has_samples:
        return replace(found, fused=True, reason=_SAVES_THE_ACTIVATION)
    return found


def plan(fusion: Fusion) -> Plan:
    """A call that our function would refuse is not fused either."""
    call = _stand_ins(fusion)
    x = call["x" if "x" in call else "q"].requires_grad_(fusion.trains)
    # Only here does autocast change a plan.
    promotes = "post_residual" in call and fusion.is_surely_autocast
    region = torch.autocast(x.device.type, fusion.dtype) if promotes else without_autocast(x)
    try:
        with region, torch.set_grad_enabled(fusion.trains):
            return _explain(fusion, call)
    except (TypeError, ValueError) as error:
        return pytorch_plan(str(error))
