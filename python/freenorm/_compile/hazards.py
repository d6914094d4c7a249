"""Says when a fusion that matches would still change what the program does.

Dynamo's graph is a program with side effects: it writes to tensors in place, and switches autocast
and gradients on and off. A fusion runs as a whole in the place of its first output.
"""

from collections.abc import Iterable, Iterator

import torch
from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves

from freenorm._compile import nodes, sizes
from freenorm._compile.fusions import Fusion
from freenorm._compile.linears import Linears
from freenorm._compile.nodes import value


def _is_opaque(node: Node) -> bool:
    """Whether it might do more than compute its result. A change of mode has no result."""
    if node.op in ("placeholder", "get_attr", "output"):
        return False
    if isinstance(node.target, torch._ops.OpOverload):
        return bool(node.target._schema.is_mutable)
    return not nodes.operation(node) or value(node) is None


def _written_by(node: Node) -> list[Node]:
    """The tensors that it may write to."""
    written = node.all_input_nodes if _is_opaque(node) else []
    targets = [node.args[:1] if nodes.is_in_place(node) else (), node.kwargs.get("out"), written]
    return [leaf for leaf in tree_leaves(targets) if nodes.is_tensor(leaf)]


def _storages(tensors: Iterable[Node]) -> set[torch.UntypedStorage]:
    """A tensor and its views give the same object."""
    return {value(node).untyped_storage() for node in tensors if nodes.is_tensor(node)}


def _is_contiguous(node: Node) -> bool:
    shape, strides = sizes.traced_sizes(value(node).shape), sizes.traced_sizes(value(node).stride())
    return torch.empty_strided(shape, strides, device="meta").is_contiguous()


class Hazards:
    def __init__(self, graph: Graph, linears: Linears) -> None:
        self._linears = linears
        self._writes = {node: written for node in graph.nodes if (written := _written_by(node))}
        self._effects = {node for node in graph.nodes if node in self._writes or _is_opaque(node)}

    def of(self, fusion: Fusion) -> str | None:
        """The first that applies."""
        checks = (self._of_tensors, self._of_dtypes, self._of_order, self._of_writes)
        return next((hazard for check in checks for hazard in check(fusion)), None)

    def _of_tensors(self, fusion: Fusion) -> Iterator[str]:
        for node in (*fusion.inputs, *fusion.outputs):
            if not nodes.is_tensor(node):
                yield "an operand is sparse, or of a tensor subclass"
            elif None in sizes.traced_sizes((*value(node).shape, *value(node).stride())):
                yield "a size depends on the data, so the planner cannot be asked"
        if not all(map(_is_contiguous, fusion.outputs)):
            yield "a result is not contiguous, and ours would be"

    def _of_dtypes(self, fusion: Fusion) -> Iterator[str]:
        if any(linear.dtype != fusion.dtype for linear in fusion.linears):
            yield "the linear layers differ in dtype"
        x, residual = fusion.arguments["x"], fusion.arguments.get("residual")
        if x is not fusion.linears[0].x and value(x).dtype != fusion.dtype:
            yield f"the norm's input is {value(x).dtype}, and the GEMM would read {fusion.dtype}"
        dtypes = [fusion.dtype] * len(fusion.outputs)
        if residual is not None and fusion.arguments.get("return_sum"):
            dtypes[1] = value(residual).dtype
        for output, dtype in zip(fusion.outputs, dtypes, strict=True):
            # Under autocast, linear layers round their input to the region's dtype in any case.
            rounded_to = {linear.dtype for linear in self._linears.reading(output)}
            if value(output).dtype != dtype and rounded_to != {dtype}:
                yield f"a result is needed in {value(output).dtype}, and ours would be {dtype}"

    def _of_order(self, fusion: Fusion) -> Iterator[str]:
        replaced = fusion.replaced()
        if any(not replaced.issuperset(node.users) for node in replaced - set(fusion.outputs)):
            yield "a value that the kernel does not store has another user"
        if any(node > min(fusion.outputs) for node in fusion.inputs):
            yield "an operand is computed after the first result"
        first, last = min(replaced), max(replaced)
        if any(first < node < last for node in self._effects - replaced):
            yield "a write in place, a change of mode or an opaque call comes in between"

    def _of_writes(self, fusion: Fusion) -> Iterator[str]:
        replaced = fusion.replaced()
        first, inputs = min(replaced), _storages(fusion.inputs)
        saves = any(value(output).requires_grad for output in fusion.outputs)
        for writer, written in self._writes.items():
            if writer in replaced:
                visible = inputs | _storages([node for node in fusion.outputs if node < writer])
                if _storages(written) & visible or any(len(node.users) > 1 for node in written):
                    yield "it writes in place to a tensor that has another user"
            elif saves and writer > first and _storages(written) & inputs:
                # An opaque call is given many tensors. Their versions tell if it wrote to them.
                if any(value(node)._version > 0 for node in written):
                    yield "an operand that the backward pass needs is later written in place"
