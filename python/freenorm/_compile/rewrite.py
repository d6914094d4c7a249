"""Puts our functions in the place of the nodes that they were chosen for."""

import copy
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from freenorm._compile import nodes, sizes
from freenorm._compile.choices import choose, leave
from freenorm._compile.fusions import Fusion
from freenorm._compile.linears import Half, Weight
from freenorm._compile.report import NormDecision

_PROVENANCE = ("nn_module_stack", "source_fn_stack", "stack_trace", "custom")


def _operand(graph: Graph, argument: Any) -> Any:
    if isinstance(argument, list):
        return [_operand(graph, each) for each in argument]
    if isinstance(argument, torch.SymFloat | torch.SymInt):
        return float(argument)  # Guards on eps, which our operators take only as a constant.
    if not isinstance(argument, Weight | Half):
        return argument
    node = argument.node
    if isinstance(argument, Weight) and argument.transposed:
        node = graph.call_method("t", (node,))
    if argument.half is None:
        return node
    halves = graph.call_method("chunk", (node, 2))
    return graph.call_function(operator.getitem, (halves, argument.half))


def _insert(graph: Graph, fusion: Fusion) -> list[Node]:
    """Returns the node of each result."""
    place = min(fusion.outputs)
    with graph.inserting_before(place):
        call = {name: _operand(graph, argument) for name, argument in fusion.arguments.items()}
        node = graph.call_function(fusion.function, kwargs=call)
        results = [node]
        if call.get("return_sum") or isinstance(call.get("weight"), list):
            indices = range(len(fusion.outputs))
            results = [graph.call_function(operator.getitem, (node, index)) for index in indices]
    node.meta.update({key: place.meta[key] for key in _PROVENANCE if key in place.meta})
    for result, output in zip(results, fusion.outputs, strict=True):
        result.meta["example_value"] = nodes.value(output)
    return results


def _apply(graph: Graph, chosen: list[Fusion]) -> None:
    replaced = {node for fusion in chosen for node in fusion.replaced()}
    # One fusion's output may be another's input, so all are inserted before any use is moved.
    inserted = [_insert(graph, fusion) for fusion in chosen]
    for fusion, results in zip(chosen, inserted, strict=True):
        for output, result in zip(fusion.outputs, results, strict=True):
            output.replace_all_uses_with(result)
    for node in sorted(replaced, reverse=True):
        graph.erase_node(node)


def _draft(graph: Graph) -> Graph:
    """A copy that keeps what Dynamo has attached to the nodes, such as the inputs' sources."""
    draft = copy.deepcopy(graph)
    for node, original in zip(draft.nodes, graph.nodes, strict=True):
        vars(node).update(vars(original) | vars(node))
        node.meta = original.meta  # Dynamo later frees the real tensors that its own nodes hold.
    return draft


def graph_modules(module: torch.nn.Module) -> list[GraphModule]:
    """The module and those inside it, as far as they have graphs."""
    return [each for each in module.modules() if isinstance(each, GraphModule)]


def _leave(module: torch.nn.Module, reason: str) -> list[NormDecision]:
    return [decision for each in graph_modules(module) for decision in leave(each.graph, reason)]


def _fuse_bodies(module: GraphModule) -> Iterator[NormDecision]:
    """Of the graphs that higher-order operators run, only checkpointed ones are rewritten."""
    checkpoint = torch.ops.higher_order.tag_activation_checkpoint
    calls = module.graph.find_nodes(op="call_function", target=checkpoint)
    checkpointed = {node.args[0].target for node in calls}
    for name, body in module.named_children():
        if name not in checkpointed or not isinstance(body, GraphModule):
            yield from _leave(body, "it is inside control flow or an autograd.Function")
        elif "_checkpoint_context_fn" in body.meta:
            yield from _leave(body, "selective checkpointing would not know our operators")
        else:
            yield from fuse_norms(body)


def fuse_norms(module: GraphModule) -> list[NormDecision]:
    """Gives the module and its checkpointed regions new graphs. The old ones stay as they were."""
    names = (getattr(node.target, "__name__", "") for node in module.graph.nodes)
    if "_enter_dual_level" in names:
        return _leave(module, "our operators have no forward-mode derivatives")
    draft = _draft(module.graph)
    sizes.resolve_numbers(draft)
    chosen, decisions = choose(draft)
    if chosen:
        _apply(draft, chosen)
        draft.lint()
        module.graph = draft
    return [*decisions, *_fuse_bodies(module)]
