"""Sends a call on DTensors to `_dtensor`, which is imported only then, as PyTorch's is slow to."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from torch import Tensor

_Function = TypeVar("_Function", bound=Callable[..., Any])


def is_dtensor(value: object) -> bool:
    return type(value) is not Tensor and hasattr(value, "device_mesh")


def takes_dtensors(function: _Function) -> _Function:
    """If the first argument is a DTensor, each rank runs `function` on its own tokens."""
    names = tuple(inspect.signature(function).parameters)

    def dispatch(*args: Any, **kwargs: Any) -> Any:
        if not is_dtensor(args[0] if args else kwargs.get(names[0])):
            return function(*args, **kwargs)
        from freenorm._calls import dtensor as _dtensor

        split = _dtensor.Split(dict(zip(names, args, strict=False)) | kwargs)
        results = function(
            *[split.local(*each) for each in zip(names, args, strict=False)],
            **{name: split.local(name, value) for name, value in kwargs.items()},
        )
        return split.joined(results)

    # torch.compile limits the recompilations of each code object, so the functions share none.
    dispatch.__code__ = dispatch.__code__.replace(co_name=function.__name__)
    return cast(_Function, wraps(function)(dispatch))
