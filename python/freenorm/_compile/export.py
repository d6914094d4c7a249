"""The same rewriting for an exported program, whose graph may hold only operators."""

import copy
from typing import Any

import torch
from torch._export import utils as export_utils
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_arg
from torch.fx.passes.infra.pass_base import PassResult

from freenorm._compile import report
from freenorm._compile.choices import Scope
from freenorm._compile.graph.derived import evaluate
from freenorm._compile.graph.nodes import value
from freenorm._compile.rewrite import graph_modules, rewrite

_OPERATORS = (torch._ops.OpOverload, torch._ops.HigherOrderOperator)


def _traced(node: Node, inputs: list[Node]) -> Graph:
    def call(*tensors: Any) -> Any:
        given = dict(zip(inputs, tensors, strict=True))
        args, kwargs = map_arg((node.args, node.kwargs), given.__getitem__)
        return evaluate(node.target, *args, **kwargs)

    examples = [value(each) for each in inputs]
    results = torch.utils._pytree.tree_leaves(value(node))
    with results[0].fake_mode, export_utils._compiling_state_context():
        graph: Graph = make_fx(call, pre_dispatch=True)(*examples).graph
    return graph


def _lower(graph: Graph, node: Node) -> None:
    """Replaces a node with the operators that it runs."""
    inputs = node.all_input_nodes
    traced = _traced(node, inputs)
    copies = dict(zip(traced.find_nodes(op="placeholder"), inputs, strict=True))
    provenance = {
        key: node.meta[key] for key in ("nn_module_stack", "stack_trace") if key in node.meta
    }
    with graph.inserting_before(node):
        result: Any = graph.graph_copy(traced, copies)
    for each in set(copies.values()) - set(inputs):
        each.meta |= provenance
    if isinstance(result, Node):
        node.replace_all_uses_with(result)
    for piece in list(node.users):
        piece.replace_all_uses_with(result[piece.args[1]])
        graph.erase_node(piece)
    graph.erase_node(node)


def _autocast_of(body: GraphModule, module: GraphModule) -> Any:
    """The arguments of the innermost region of autocast around it, or None."""
    for outer in graph_modules(module):
        for node in outer.graph.find_nodes(op="get_attr"):
            if getattr(outer, str(node.target), None) is body:
                call = next(iter(node.users))
                is_autocast = call.target is torch.ops.higher_order.wrap_with_autocast
                return call.args[:4] if is_autocast else _autocast_of(outer, module)
    return None


def _fuse(module: GraphModule, scope: Scope) -> PassResult:
    decisions = rewrite(module, scope)
    for each in graph_modules(module):
        with torch.autocast(*_autocast_of(each, module) or ("cpu", None, False)):
            for node in list(each.graph.nodes):
                is_call = node.op in ("call_function", "call_method") and not node._erased
                is_python = "val" not in node.meta
                if is_call and (is_python or not _is_exportable(node)):
                    _lower(each.graph, node)
        each.recompile()
    report.publish(decisions)
    return PassResult(module, any(each.function for each in decisions))


def _is_exportable(node: Node) -> bool:
    return (
        isinstance(node.target, _OPERATORS)
        or not isinstance(value(node), torch.Tensor)
        or (getattr(node.target, "__module__", "") == "_operator")
    )


def fuse(program: ExportedProgram, *, attention: bool) -> ExportedProgram:
    return program._transform_do_not_use(
        lambda module: _fuse(copy.deepcopy(module), Scope(attention))
    )
