"""Chooses a fusion for each norm of a graph, and puts our functions in their place."""

import operator
import re
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from freenorm._compile import fusions, nodes, planner, sizes
from freenorm._compile.fusions import Fusion
from freenorm._compile.hazards import Hazards
from freenorm._compile.linears import Linears, Weight
from freenorm._compile.norms import Norm, find_norms
from freenorm._compile.report import NormDecision

_ALONE = "no linear layer makes its input, and its result does not go only to linear layers"
_PROVENANCE = ("nn_module_stack", "source_fn_stack", "stack_trace", "custom")


def _name(norm: Norm) -> str:
    """The path of the module that holds it, as in a `state_dict`, or else its node's name."""
    stack = list(norm.core.meta.get("nn_module_stack", {}).values())
    path = re.sub(r"^[LG]\['\w+'\]|\._modules", "", stack[-1][0]) if stack else ""
    return re.sub(r"\['?(\w+)'?\]", r".\1", path).lstrip(".") or norm.core.name


class _Choices:
    """Made on the graph as it was traced. No two fusions replace the same node."""

    def __init__(self, hazards: Hazards) -> None:
        self._hazards = hazards
        self._taken: set[Node] = set()
        self.fusions: list[Fusion] = []

    def take_first(self, name: str, candidates: Iterable[Fusion]) -> NormDecision:
        """With none to take, the reason is that of the last and simplest, or is empty."""
        reason = ""
        for fusion in candidates:
            replaced = fusion.replaced()
            is_taken = not self._taken.isdisjoint(replaced)
            hazard = "another norm has its linear layer" if is_taken else self._hazards.of(fusion)
            plan = None if hazard else planner.plan(fusion)
            if plan and plan.fused:
                self._taken |= replaced
                self.fusions.append(fusion)
                return NormDecision(name, fusion.function.__name__, plan.reason)
            reason = f"as {fusion.function.__name__}, {plan.reason if plan else hazard}"
        return NormDecision(name, None, reason)


def _choose(graph: Graph) -> tuple[list[Fusion], list[NormDecision]]:
    norms = find_norms(graph)
    linears = Linears(graph, {node for norm in norms for node in (norm.x, norm.output)})
    choices = _Choices(Hazards(graph, linears))
    reserved = {found.linear for norm in norms for found in fusions.sums_before(norm, linears)}
    # Every norm is offered the layer before it first, so that no MLP takes that layer away.
    decisions = [
        choices.take_first(_name(norm), fusions.with_linear_before(norm, linears, reserved))
        for norm in norms
    ]
    for index, (norm, before) in enumerate(zip(norms, decisions, strict=True)):
        if before.function is None:
            after = choices.take_first(before.name, fusions.with_linears_after(norm, linears))
            reasons = "; ".join(filter(None, (before.reason, after.reason))) or _ALONE
            decisions[index] = after if after.function else NormDecision(after.name, None, reasons)
    return choices.fusions, decisions


def _operand(graph: Graph, argument: Any) -> Any:
    if isinstance(argument, list):
        return [_operand(graph, each) for each in argument]
    if isinstance(argument, torch.SymFloat):
        return float(argument)  # Guards on eps, which our operators take only as a constant.
    if not isinstance(argument, Weight):
        return argument
    return graph.call_method("t", (argument.node,)) if argument.transposed else argument.node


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


def _checkpointed(module: GraphModule) -> Iterable[GraphModule]:
    """A selective policy names the operators to save, and would have ours computed again."""
    for node in module.graph.nodes:
        if node.target is torch.ops.higher_order.tag_activation_checkpoint:
            body = getattr(module, node.args[0].target)
            if "_checkpoint_context_fn" not in body.meta:
                yield body


def fuse_norms(module: GraphModule) -> list[NormDecision]:
    """Rewrites the graph in place, and those of its checkpointed regions."""
    graph = module.graph
    # Our operators have no forward-mode derivatives.
    if any(getattr(node.target, "__name__", "") == "_enter_dual_level" for node in graph.nodes):
        return []
    sizes.resolve_numbers(graph)
    chosen, decisions = _choose(graph)
    _apply(graph, chosen)
    module.recompile()
    return decisions + [each for body in _checkpointed(module) for each in fuse_norms(body)]
