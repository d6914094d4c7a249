"""Shows how a call would run."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from freenorm._attention import flash_norm_attention, gdpa, plan_attention
from freenorm._calls.sharding import is_dtensor
from freenorm._functional.linear_norm import linear_norm, plan_linear_norm
from freenorm._functional.linear_norm_backward import (
    linear_norm_backward,
    plan_linear_norm_backward,
)
from freenorm._functional.linear_norm_linear import linear_norm_linear, plan_linear_norm_linear
from freenorm._functional.mlp_norm import mlp_norm, plan_mlp_norm
from freenorm._functional.norm_linear import norm_linear, plan_norm_linear
from freenorm._functional.norm_mlp import norm_mlp, plan_norm_mlp
from freenorm._functional.norms import layer_norm, plan_norm, rms_norm
from freenorm._plan import Plan

_PLANNERS: dict[Callable[..., object], Callable[..., Plan]] = {
    linear_norm: plan_linear_norm,
    norm_linear: plan_norm_linear,
    linear_norm_linear: plan_linear_norm_linear,
    norm_mlp: plan_norm_mlp,
    mlp_norm: plan_mlp_norm,
    linear_norm_backward: plan_linear_norm_backward,
    rms_norm: plan_norm,
    layer_norm: plan_norm,
    gdpa: plan_attention,
    flash_norm_attention: plan_attention,
}


def _on_this_rank(call: dict[str, Any]) -> dict[str, Any]:
    if not is_dtensor(call.get("x", call.get("q"))):
        return call
    from freenorm._calls import dtensor as _dtensor

    split = _dtensor.Split(call)
    return {name: split.local(name, value) for name, value in call.items()}


def explain(function: Callable[..., object], /, *args: Any, **kwargs: Any) -> Plan:
    """Returns the plan for `function(*args, **kwargs)`, without running it.

    An invalid call raises the error that running it would. For DTensors, it is this rank's plan,
    and every rank must ask.
    """
    if not callable(function) or function not in _PLANNERS:
        expected = ", ".join(f"freenorm.{known.__name__}" for known in _PLANNERS)
        raise TypeError(f"function is {function!r}; expected one of {expected}")
    call = inspect.signature(function).bind(*args, **kwargs)
    call.apply_defaults()
    with torch.no_grad():
        return _PLANNERS[function](**_on_this_rank(call.arguments))
