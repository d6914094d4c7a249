"""Says when a fusion that matches would still change what the program does.

Dynamo's graph is a program with side effects: it writes to tensors in place, and switches autocast
and gradients on and off. A fusion runs as a whole, at one place in it.
"""

from collections.abc import Iterator

import torch
from torch.fx import Node

from freenorm._compile.fusions.fusion import RESULT, Fusion, Output
from freenorm._compile.graph import nodes, sizes
from freenorm._compile.graph.effects import Effects, is_opaque, storages, was_written
from freenorm._compile.graph.nodes import value
from freenorm._compile.patterns.attention import is_only_attended
from freenorm._compile.patterns.linears import Linears

RESHAPED = "a tensor's shape is later changed in place, so the traced shape cannot be trusted"
LATE_OPERAND = "an operand is computed after the first use of a result"
_IN_BETWEEN = "a write in place, a change of mode or an opaque call comes in between"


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
        if self._effects.reshapes(fusion.inputs | fusion.replaced, since=min(fusion.replaced)):
            yield RESHAPED
        for node in (*fusion.operands, *fusion.output_nodes):
            if nodes.number(node) is not None:
                continue
            if not nodes.is_tensor(node):
                yield "an operand is sparse, or of a tensor subclass"
            elif None in sizes.traced_sizes((*value(node).shape, *value(node).stride())):
                yield "a size depends on the data, so the planner cannot be asked"
        if not all(
            _is_contiguous(each.node)
            for each in fusion.outputs
            if each.form is RESULT and "head_dim" not in fusion.arguments
        ):
            yield "a result is not contiguous, and ours would be"

    def _may_differ_in_dtype(self, output: Output) -> bool:
        """Under autocast, products round their operands to the region's dtype in any case."""
        if output.is_for_layers:
            return all(it.dtype == output.dtype for it in self._linears.among_users(output.node))
        rounded_to = {layer.dtype for layer in self._linears.reading(output.node)}
        return rounded_to == {output.dtype} or is_only_attended(output.node, output.dtype)

    def _of_dtypes(self, fusion: Fusion) -> Iterator[str]:
        if any(layer.dtype != fusion.dtype for layer in fusion.linears):
            yield "the linear layers differ in dtype"
        x = fusion.arguments.get("x")
        if x is not None and x is not fusion.linears[0].x and value(x).dtype != fusion.dtype:
            yield f"the norm's input is {value(x).dtype}, and the GEMM would read {fusion.dtype}"
        added = fusion.arguments.get("post_residual")
        if (
            added is not None
            and value(added).dtype != fusion.dtype
            and not fusion.is_surely_autocast
        ):
            # The dtype of our sum would depend on autocast, which the graph does not show here.
            yield f"the residual after the norm is {value(added).dtype}, unlike the GEMM"
        for output in fusion.outputs:
            needed = value(output.node).dtype
            if needed != output.dtype and not self._may_differ_in_dtype(output):
                yield f"a result is needed in {needed}, and ours would be {output.dtype}"
        for node in sorted(filter(nodes.is_tensor, fusion.replaced)):
            if nodes.rounds_otherwise(node, fusion.dtype):
                yield f"a value is rounded to {value(node).dtype}, and ours would not be"

    def _of_order(self, fusion: Fusion) -> Iterator[str]:
        replaced, place = fusion.replaced, fusion.place
        is_shared = any(
            not replaced.issuperset(node.users) for node in replaced - fusion.output_nodes
        )
        # An operand that is one of the call's own values hides the nodes before it.
        own_inputs = fusion.inputs if not fusion.spare_inputs else fusion.inputs - fusion.operands
        if is_shared or any(replaced.isdisjoint(node.users) for node in own_inputs):
            yield "a value that the kernel does not store has another user"
        users = {user for node in fusion.output_nodes for user in node.users} - replaced
        if any(user < place for user in users):
            yield LATE_OPERAND
        first, last = min(replaced), max(max(replaced), place)
        for node in self._effects.nodes - replaced:
            if first < node < last and (is_opaque(node) or self._disturbs(node, fusion)):
                yield _IN_BETWEEN

    def _disturbs(self, writer: Node, fusion: Fusion) -> bool:
        """Whether the call would see a write that the nodes did not, or the reverse."""
        written = storages(self._effects.writes[writer])
        changed = [node for node in fusion.inputs if storages([node]) & written]
        readers = {user for node in changed for user in node.users} & fusion.replaced
        return bool(storages(fusion.replaced) & written) or any(
            (reader < writer) != (fusion.place <= writer) for reader in readers
        )

    def _of_writes(self, fusion: Fusion) -> Iterator[str]:
        replaced, inputs, saves = fusion.replaced, storages(fusion.inputs), fusion.trains
        for writer, written in self._effects.writes.items():
            if writer in replaced:
                # The matchers take a node for its first value, even where it is read after this.
                stale = [node for node in replaced if node < writer < max(node.users, default=node)]
                outputs = [node for node in fusion.output_nodes if node < writer]
                if storages(written) & (inputs | storages(stale + outputs)):
                    yield "it writes in place to a tensor that has another user"
            elif (
                saves and writer >= fusion.place and storages(filter(was_written, written)) & inputs
            ):
                yield "an operand that the backward pass needs is later written in place"
