"""Checks that a module's parameters tell all that calling it would do, since it is not called."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from freenorm._calls import checks
from freenorm.nn import _fast_path

Device = Any  # Whatever `torch.empty` takes.
# Classes that find their parameters and children as `nn.Module` does. A subclass may not: some
# gather a sharded weight in a property. `freenorm.nn` adds its own classes.
PLAIN_TYPES: list[type] = [nn.Linear, nn.LayerNorm, nn.RMSNorm]


def require_plain(name: str, module: Any, kinds: Sequence[type[nn.Module]], expected: str) -> None:
    kind = type(module)
    if kind not in kinds:
        if not isinstance(module, tuple(kinds)):
            raise TypeError(f"{name} is a {kind.__name__}; expected {expected}")
        is_inherited = any(kind.forward is each.forward for each in kinds)
        if not is_inherited or kind.__call__ is not nn.Module.__call__:
            raise TypeError(
                f"{name} is a subclass, {kind.__name__}, whose own forward would be skipped;"
                f" expected {expected}"
            )
    if "forward" in module.__dict__:
        raise ValueError(f"{name} has a replaced forward, which would be skipped; expected none")
    if (
        module._forward_hooks
        or _fast_path.has_other_pre_hooks(module)
        or module._backward_hooks
        or module._backward_pre_hooks
    ):
        raise ValueError(
            f"{name} has hooks, which would be skipped; expected them on the freenorm module"
        )


def linear(name: str, module: Any) -> nn.Linear:
    require_plain(name, module, (nn.Linear,), "an nn.Linear")
    checked: nn.Linear = module
    return checked


def parameter(module: Any, name: str) -> Any:
    """`getattr` finds a registered parameter only after a failed search, which is slow."""
    if type(module) in PLAIN_TYPES and name in module._parameters:
        return module._parameters[name]
    return getattr(module, name)


def weight_and_bias(name: str, module: Any) -> tuple[Any, Any]:
    return parameter(linear(name, module), "weight"), parameter(module, "bias")


def share_parameters(name: str, source: nn.Module, target: nn.Module) -> None:
    """Gives `target` the very parameters of `source`, and its mode."""
    for each in list(target._parameters):
        own = getattr(source, each, None)
        if not isinstance(own, nn.Parameter | None):
            raise TypeError(f"{name}.{each} is computed or a buffer; expected an nn.Parameter")
        setattr(target, each, own)
    target.training = source.training


def size(name: str, value: Any) -> int:
    if not checks.is_integer(value):
        raise TypeError(f"{name} is {value!r}; expected an integer")
    if value < 0:
        raise ValueError(f"{name} is {value}; expected a size that is not negative")
    return int(value)


def require_width(name: str, found: int, source: str, expected: int) -> None:
    if found != expected:
        raise ValueError(f"{name} is {found}; expected {expected} to match {source}")


class Fused(nn.Module):
    """A module whose parameters all belong to its children."""

    def reset_parameters(self) -> None:
        for child in self.children():
            each: Any
            for each in child if isinstance(child, nn.ModuleList) else [child]:
                each.reset_parameters()

    def _child(self, name: str) -> Any:
        """Gets a child as quickly as `parameter` gets a parameter."""
        if type(self) in PLAIN_TYPES and name in self._modules:
            return self._modules[name]
        return getattr(self, name)

    def _linear(self, name: str) -> tuple[Any, Any]:
        return weight_and_bias(name, self._child(name))

    def _adopt(self, **children: nn.Module | None) -> None:
        """Replaces children that were made on the meta device, and takes on their mode."""
        for name, child in children.items():
            setattr(self, name, child)
        kinds = (nn.Linear, nn.LayerNorm, nn.RMSNorm)
        modes = [each.training for each in self.modules() if isinstance(each, kinds)]
        self.training = any(modes) or not modes
