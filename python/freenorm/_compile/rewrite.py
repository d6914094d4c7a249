"""Rewrites a graph, and the regions inside it."""

import copy
import operator
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from freenorm import _plan
from freenorm._compile import insertion
from freenorm._compile.choices import Choices, Scope
from freenorm._compile.decisions import decisions_of
from freenorm._compile.graph.inline import inline_modules
from freenorm._compile.graph.simplify import simplify
from freenorm._compile.report import Decision
from freenorm._compile.selective import Selection

# These operators run a graph as it is. Each has the place of the first argument that it passes on.
_PLAIN_REGIONS = {
    "tag_activation_checkpoint": 1,
    "invoke_subgraph": 2,
    "wrap_with_autocast": 5,
    "wrap_with_set_grad_enabled": 2,
}
_CONTEXTS = "_checkpoint_context_fn"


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


def _results(module: GraphModule, graph: Graph) -> Iterator[tuple[Node, list[Node]]]:
    """Each result of a region, with the node inside that makes it."""
    for reference in graph.find_nodes(op="get_attr"):
        body = getattr(module, str(reference.target), None)
        calls = [
            it for it in reference.users if getattr(it.target, "__name__", "") in _PLAIN_REGIONS
        ]
        if isinstance(body, GraphModule) and calls:
            yield from _results(body, body.graph)
            outputs: Any = body.graph.output_node().args[0]
            for piece in (user for call in calls for user in call.users):
                if piece.target is operator.getitem and isinstance(outputs, list | tuple):
                    yield piece, [outputs[piece.args[1]]]


def _scope_of(body: GraphModule, calls: list[Node], outer: Scope) -> Scope:
    if outer.refusal:
        return outer
    starts = [_PLAIN_REGIONS.get(getattr(call.target, "__name__", "")) for call in calls]
    if not calls or None in starts:
        return replace(outer, refusal="it is inside control flow or an autograd.Function")
    passed = [call.args[start:] for call, start in zip(calls, starts, strict=True)]
    scope = replace(outer, arguments=list(map(list, zip(*passed, strict=True))))
    if _CONTEXTS not in body.meta:
        return scope
    selection = body.meta[_CONTEXTS]
    selection = selection if isinstance(selection, Selection) else Selection(selection)
    if not selection.has_policy:
        return replace(outer, refusal="its checkpoint has a context_fn that is not a policy's")
    body.meta[_CONTEXTS] = selection
    return replace(scope, selection=selection)


def _rewrite_regions(module: GraphModule, scope: Scope) -> Iterator[Decision]:
    for name, body in module.named_children():
        if isinstance(body, GraphModule):
            references = module.graph.find_nodes(op="get_attr", target=name)
            calls = [call for node in references for call in node.users]
            yield from rewrite(body, _scope_of(body, calls, scope))


def rewrite(module: GraphModule, scope: Scope) -> list[Decision]:
    """Gives the module and its regions new graphs. The old ones stay as they were."""
    if any(
        getattr(node.target, "__name__", "") == "_enter_dual_level" for node in module.graph.nodes
    ):
        scope = replace(scope, refusal="our operators have no forward-mode derivatives")
    if _plan.path_of(_plan.request) == "unfused":
        scope = replace(scope, refusal="freenorm.portable() leaves it, as other GPUs do")
    draft = _draft(module.graph)
    for graph in (module.graph, draft):
        sources = dict(zip(graph.find_nodes(op="placeholder"), scope.arguments, strict=False))
        scope = replace(scope, sources=scope.sources | sources | dict(_results(module, graph)))
    inline_modules(draft)
    simplify(draft)
    choices = Choices(draft, scope)
    decisions = decisions_of(choices)
    if choices.fusions:
        insertion.apply(choices)
        module.graph = draft
    return [*decisions, *_rewrite_regions(module, scope)]
