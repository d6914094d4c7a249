"""Shows how a call would run."""

import inspect
from collections.abc import Callable
from typing import Any

from freenorm._calls.operation import OPERATIONS, is_dtensor
from freenorm._plan import Plan


def _on_this_rank(function_name: str, call: dict[str, Any]) -> dict[str, Any]:
    if not is_dtensor(call.get("x", call.get("q"))):
        return call
    from freenorm._calls import dtensor

    split = dtensor.Split(function_name, call)
    return {name: split.local(name, value) for name, value in call.items()}


def explain(function: Callable[..., object], /, *args: Any, **kwargs: Any) -> Plan:
    """Returns the plan for `function(*args, **kwargs)`, without running it.

    An invalid call raises the error that running it would. For DTensors, it is this rank's plan,
    and every rank must ask. The plan may depend on whether the call needs gradients.
    """
    if not callable(function) or function not in OPERATIONS:
        expected = ", ".join(f"freenorm.{known.__name__}" for known in OPERATIONS)
        raise TypeError(f"function is {function!r}; expected one of {expected}")
    call = inspect.signature(function).bind(*args, **kwargs)
    call.apply_defaults()
    return OPERATIONS[function](**_on_this_rank(function.__name__, call.arguments)).plan()
