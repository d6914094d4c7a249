"""Registers a private PyTorch operator, which takes and returns records."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.overrides import has_torch_function
from torch.utils.flop_counter import register_flop_formula

from freenorm._calls.dropout import Seed
from freenorm._calls.samples import PerSample
from freenorm._calls.stages import PerRow, Statistic
from freenorm._ops import compiler, schema
from freenorm._ops.batching import Merger, Rows, vmap_rule
from freenorm._plan import Plan

# Any strides would be right, but others than the traced ones might cost a copy.
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)


class Operator:
    def __init__(
        self,
        name: str,
        parameters: Mapping[str, Any],
        result: Any,
        merger: Merger | None = None,
        tags: Sequence[torch.Tag] = (),
    ) -> None:
        """Under `vmap`, it takes a batch of `PerRow` arguments as more rows, or asks `merger`."""
        self.name, self.parameters = f"freenorm::_{name}", parameters
        self.arguments = schema.flat_arguments(parameters)
        self.flatten = schema.flattener(parameters)
        self._tensors = schema.tensor_picker(self.arguments)
        self._record = result if schema.is_record(result) else None
        torch.library.define(
            self.name, schema.signature(self.arguments, result), tags=(*_TAGS, *tags)
        )
        self.overload = getattr(torch.ops.freenorm, f"_{name}").default
        if rows := schema.marked(self.arguments, PerRow):
            others = (schema.marked(self.arguments, it) for it in (Statistic, PerSample, Seed))
            merger = merger or Rows(rows, *others)
        rule = partial(vmap_rule, lambda *flat: self.call_flat(flat), list(self.arguments), merger)
        torch.library.register_vmap(self.name, rule)

    def structured(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Adapts a function of this operator's parameters to the dispatcher's flat arguments."""
        return lambda *flat, **_: function(*schema.unflatten(self.parameters, iter(flat)))

    def call_flat(self, flat: tuple[object, ...]) -> Any:
        try:
            if torch.compiler.is_compiling() or has_torch_function(self._tensors(*flat)):
                return self.overload(*flat)
            # This skips the overload's own search for `__torch_function__`, which is slower.
            return torch._C._dispatch_call_boxed(self.overload._handle, *flat)
        except RuntimeError as error:
            # The stable ABI cannot raise this type, which programs catch to shrink their batch.
            if str(error).startswith("CUDA out of memory"):
                raise torch.OutOfMemoryError(str(error)) from None
            raise

    def __call__(self, *arguments: object) -> Any:
        results = self.call_flat(self.flatten(*arguments))
        return results if self._record is None else tuple.__new__(self._record, results)


class PythonOperator(Operator):
    """An operator whose kernel is a function. That function's annotations give the schema."""

    def __init__(
        self,
        name: str,
        kernel: Callable[..., Any],
        shapes: Callable[..., Any],
        flops: Callable[..., int] | None = None,
        *,
        devices: str = "default",
        merger: Merger | None = None,
        tags: Sequence[torch.Tag] = (),
    ) -> None:
        """`flops` gets the arguments, with shapes for tensors. `shapes` makes empty results."""
        parameters = dict(kernel.__annotations__)
        result = parameters.pop("return")
        super().__init__(name, parameters, result, merger, tags)
        torch.library.impl(self.name, devices, self.structured(kernel))
        compiler.register_fake(self.name, self.structured(shapes))
        if flops:
            register_flop_formula(self.overload.overloadpacket)(self.structured(flops))


class NativeOperator(PythonOperator):
    """An operator with a CUDA kernel in src/torch. Its reference gives its name and its schema."""

    def __init__(
        self,
        reference: Callable[..., Any],
        *,
        flops: Callable[..., int] | None = None,
        shapes: Callable[..., Any] | None = None,
        has_planner: bool = False,
    ) -> None:
        name = reference.__name__
        # A CPU kernel lets a graph that was exported on a GPU run anywhere. A reference's results
        # are contiguous like the kernel's, so it can serve for tracing too.
        super().__init__(name, reference, shapes or reference, flops, devices="cpu")
        self.reference, self.has_planner = reference, has_planner
        if has_planner:
            torch.library.define(f"freenorm::_plan_{name}", schema.signature(self.arguments, Plan))
            self._planner = getattr(torch.ops.freenorm, f"_plan_{name}").default

    def can_plan_on(self, device: torch.device) -> bool:
        """Only the compiled library has planners, and an exported graph may run without it."""
        key = torch._C._dispatch_key_for_device(device.type)
        return torch._C._dispatch_has_kernel_for_dispatch_key(self._planner.name(), key)

    def plan(self, *arguments: object) -> Plan:
        return Plan(*self._planner(*self.flatten(*arguments)))
