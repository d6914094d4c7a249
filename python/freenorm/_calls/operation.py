"""Makes a public function of one that only checks its arguments and describes the call."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, Generic, ParamSpec, TypeVar, get_args

from torch import Tensor

from freenorm._plan import Plan

_Parameters = ParamSpec("_Parameters")
Result = TypeVar("Result")


class Call(Generic[Result]):
    """A call whose arguments have been checked. It can be run, or only planned."""

    # Turns the seed that this process drew for a dropout into the one that the call uses.
    adapt_seed: Callable[[Tensor], Tensor] | None = None

    def run(self) -> Result:
        raise NotImplementedError

    def plan(self) -> Plan:
        raise NotImplementedError


# For each public function, the one that makes its `Call`.
OPERATIONS: dict[Callable[..., object], Callable[..., Call[Any]]] = {}


def is_dtensor(value: object) -> bool:
    return type(value) is not Tensor and hasattr(value, "device_mesh")


def operation(describe: Callable[_Parameters, Call[Result]]) -> Callable[_Parameters, Result]:
    """If the function's input is a DTensor, each rank runs the call on its own tokens."""
    signature = inspect.signature(describe)
    function_name, names = describe.__name__, tuple(signature.parameters)
    takes_dtensors = names[0] in ("x", "q")

    def run(*args: Any, **kwargs: Any) -> Any:
        if not (is_dtensor(args[0] if args else kwargs.get(names[0])) and takes_dtensors):
            return describe(*args, **kwargs).run()
        from freenorm._calls import dtensor  # PyTorch's module is slow to import.

        split = dtensor.Split(function_name, dict(zip(names, args, strict=False)) | kwargs)
        local = describe(
            *[split.local(*each) for each in zip(names, args, strict=False)],
            **{name: split.local(name, value) for name, value in kwargs.items()},
        )
        local.adapt_seed = split.seed
        return split.joined(local.run())

    # torch.compile limits the recompilations of each code object, so the functions share none.
    run.__code__ = run.__code__.replace(co_name=function_name)
    function: Any = wraps(describe)(run)
    (result,) = get_args(signature.return_annotation)
    function.__signature__ = signature.replace(return_annotation=result)
    function.__annotations__ = describe.__annotations__ | {"return": result}
    OPERATIONS[function] = describe
    public: Callable[_Parameters, Result] = function
    return public
