"""Puts our functions in the place of the nodes that they were chosen for."""

import operator
from math import prod
from typing import Any

import torch
from torch.fx import Node
from torch.utils._pytree import tree_map_only

from freenorm._attention.mask import ReducedMask, blocks_of, compact
from freenorm._compile.choices import Choices
from freenorm._compile.fusions.fusion import RESULT, Fusion, Output
from freenorm._compile.graph import nodes
from freenorm._compile.graph.derived import Inserter, derived, example, nodes_in

_PROVENANCE = ("nn_module_stack", "source_fn_stack", "stack_trace", "custom")
# On each new node: the nodes of the graph that its call reads, or none but on its first node.
OPERANDS = "freenorm_operands"


def _example(fusion: Fusion, output: Output) -> Any:
    """Of what the call returns for an output, which is contiguous."""
    like = nodes.value(output.node)
    shape = like.shape
    if "q" in fusion.arguments:
        shape = example(fusion.arguments["q"]).shape
    elif size := fusion.arguments.get("head_dim"):
        tokens = nodes.value(fusion.arguments["x"]).shape[:-1]
        shape = (*tokens, prod(like.shape) // prod(tokens) // size, size)
    return like.new_empty(shape, dtype=output.dtype).requires_grad_(like.requires_grad)


class _Insertion:
    def __init__(self, choices: Choices) -> None:
        self._graph, self._choices = choices.graph, choices
        self._masks: dict[Any, ReducedMask] = {}

    def _reduced(self, mask: Any, insert: Inserter) -> ReducedMask:
        """Layers share the reduction of a mask that nothing changes."""
        if mask not in self._masks or any(map(self._choices.values.writers, nodes_in(mask))):
            whole = derived(compact, mask)
            self._masks[mask] = ReducedMask(insert(whole), insert(derived(blocks_of, whole)))
        return self._masks[mask]

    def _call(self, fusion: Fusion) -> tuple[Node, list[Node]]:
        """The call's node, and that for each of its outputs."""
        insert, arguments = Inserter(self._graph), dict(fusion.arguments)
        if "mask" in arguments:
            arguments["mask"] = self._reduced(arguments["mask"], insert)
        # This guards on eps and the like, which our operators take only as constants.
        call = tree_map_only((torch.SymFloat, torch.SymInt), float, insert(arguments))
        node = self._graph.call_function(fusion.function, kwargs=call)
        is_tuple = len(fusion.outputs) > 1 or isinstance(call.get("weight"), list)
        examples = [_example(fusion, output) for output in fusion.outputs]
        node.meta["example_value"] = tuple(examples) if is_tuple else examples[0]
        results = []
        for index, output in enumerate(fusion.outputs):
            finish = Inserter(self._graph)
            finish.known[RESULT] = (
                finish(derived(operator.getitem, node, index)) if is_tuple else node
            )
            results.append(finish(output.form))
        return node, results

    def _insert(self, fusion: Fusion) -> tuple[Node, list[Node]]:
        place, before = fusion.place, fusion.place.prev
        with self._graph.inserting_before(place):
            inserted = self._call(fusion)
        source, node = min(fusion.output_nodes).meta, before.next
        while node is not place:
            node.meta |= {key: source[key] for key in _PROVENANCE if key in source}
            node.meta[OPERANDS] = [it.name for it in fusion.operands] if node is before.next else []
            node = node.next
        return inserted

    def run(self) -> None:
        chosen = sorted(self._choices.fusions, key=lambda it: (it.place, min(it.output_nodes)))
        replaced = {node for fusion in chosen for node in fusion.replaced}
        # One fusion's output may be another's input, so all are inserted before any use is moved.
        inserted = [self._insert(fusion) for fusion in chosen]
        for fusion, (_, results) in zip(chosen, inserted, strict=True):
            for output, result in zip(fusion.outputs, results, strict=True):
                if not output.is_for_layers:
                    output.node.replace_all_uses_with(result)
                    continue
                for layer in self._choices.linears.among_users(output.node):
                    layer.entry.replace_input_with(output.node, result)
                for call, _ in inserted:
                    if call.kwargs.get("x") is output.node:
                        call.update_kwarg("x", result)
        for node in sorted(replaced, reverse=True):
            self._graph.erase_node(node)


def apply(choices: Choices) -> None:
    _Insertion(choices).run()
    choices.graph.lint()
