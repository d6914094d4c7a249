"""Says when a fusion that matches would still change what the program does.

Dynamo's graph is a program with side effects: it writes to tensors in place, and switches autocast
and gradients on and off. A fusion runs as a whole in the place of its first output.
"""

from collections.abc import Iterator

import torch
from torch.fx import Node

from freenorm._calls.arithmetic import promoted
from freenorm._compile import nodes, sizes
from freenorm._compile.effects import Effects, storages, was_written
from freenorm._compile.fusions import Fusion
from freenorm._compile.linears import Linears
from freenorm._compile.nodes import value
from freenorm._functional.linear import linear

RESHAPED = "a tensor's shape is later changed in place, so the traced shape cannot be trusted"


def _is_contiguous(node: Node) -> bool:
    shape, strides = sizes.traced_sizes(value(node).shape), sizes.traced_sizes(value(node).stride())
    return torch.empty_strided(shape, strides, device="meta").is_contiguous()


class Hazards:
    def __init__(self, effects: Effects, linears: Linears) -> None:
        self._effects = effects
        self._linears = linears

    def of(self, fusion: Fusion) -> str | None:
        """The first that applies."""
        checks = (self._of_tensors, self._of_dtypes, self._of_order, self._of_writes)
        return next((hazard for check in checks for hazard in check(fusion)), None)

    def _of_tensors(self, fusion: Fusion) -> Iterator[str]:
        replaced = fusion.replaced()
        if self._effects.reshapes(fusion.inputs | replaced, since=min(replaced)):
            yield RESHAPED
        for node in (*fusion.inputs, *fusion.outputs):
            if not nodes.is_tensor(node):
                yield "an operand is sparse, or of a tensor subclass"
            elif None in sizes.traced_sizes((*value(node).shape, *value(node).stride())):
                yield "a size depends on the data, so the planner cannot be asked"
        if not all(map(_is_contiguous, fusion.outputs)):
            yield "a result is not contiguous, and ours would be"

    def _of_dtypes(self, fusion: Fusion) -> Iterator[str]:
        if any(layer.dtype != fusion.dtype for layer in fusion.linears):
            yield "the linear layers differ in dtype"
        x, residual = fusion.arguments["x"], fusion.arguments.get("residual")
        if x is not fusion.linears[0].x and value(x).dtype != fusion.dtype:
            yield f"the norm's input is {value(x).dtype}, and the GEMM would read {fusion.dtype}"
        added = fusion.arguments.get("post_residual")
        if added is not None and value(added).dtype != fusion.dtype:
            # The dtype of our sum would depend on autocast, which the graph does not show here.
            yield f"the residual after the norm is {value(added).dtype}, unlike the GEMM"
        dtypes = [fusion.dtype] * len(fusion.outputs)
        if residual is not None and fusion.arguments.get("return_sum"):
            dtypes[1] = value(residual).dtype
        if fusion.function is linear:
            dtypes[0] = promoted(fusion.dtype, value(residual))
        for output, dtype in zip(fusion.outputs, dtypes, strict=True):
            # Under autocast, linear layers round their input to the region's dtype in any case.
            rounded_to = {layer.dtype for layer in self._linears.reading(output)}
            if value(output).dtype != dtype and rounded_to != {dtype}:
                yield f"a result is needed in {value(output).dtype}, and ours would be {dtype}"
        for node in sorted(filter(nodes.is_tensor, fusion.replaced())):
            if nodes.rounds_otherwise(node, fusion.dtype):
                yield f"a value is rounded to {value(node).dtype}, and ours would not be"

    def _of_order(self, fusion: Fusion) -> Iterator[str]:
        replaced = fusion.replaced()
        is_shared = any(
            not replaced.issuperset(node.users) for node in replaced - {*fusion.outputs}
        )
        # An operand that is one of the call's own values hides the nodes before it.
        if is_shared or any(replaced.isdisjoint(node.users) for node in fusion.inputs):
            yield "a value that the kernel does not store has another user"
        if any(node > min(fusion.outputs) for node in fusion.inputs):
            yield "an operand is computed after the first result"
        first, last = min(replaced), max(replaced)
        if any(first < node < last for node in self._effects.nodes - replaced):
            yield "a write in place, a change of mode or an opaque call comes in between"

    def _of_writes(self, fusion: Fusion) -> Iterator[str]:
        replaced = fusion.replaced()
        first, inputs = min(replaced), storages(fusion.inputs)
        saves = fusion.trains
        for writer, written in self._effects.writes.items():
            if writer in replaced:
                # The matchers take a node for its first value, even where it is read after this.
                stale = [node for node in replaced if node < writer < max(node.users, default=node)]
                outputs = [node for node in fusion.outputs if node < writer]
                if storages(written) & (inputs | storages(stale + outputs)):
                    yield "it writes in place to a tensor that has another user"
            elif saves and writer > first and storages(filter(was_written, written)) & inputs:
                yield "an operand that the backward pass needs is later written in place"
