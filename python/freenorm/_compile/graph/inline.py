"""Opens `nn.MultiheadAttention` and `nn.TransformerEncoderLayer`, which Dynamo keeps whole."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node, Proxy
from torch.fx.proxy import GraphAppendingTracer

from freenorm._compile.graph import nodes
from freenorm._compile.graph.derived import evaluate, example
from freenorm._compile.graph.nodes import value

_ATTENTION = inspect.signature(F.multi_head_attention_forward)
_UNUSUAL = ("bias_k", "bias_v", "static_k", "static_v", "add_zero_attn", "use_separate_proj_weight")


def _self_attention(
    x: Any, heads: int, parameters: list[Any], is_batch_first: bool, **options: Any
) -> Any:
    """The rows keep the order of x. `parameters` are those of the two linear layers."""
    order = (2, 0, 3, 1, 4) if is_batch_first else (2, 1, 3, 0, 4)
    joined: Any = F.linear(x, *parameters[:2])
    qkv = joined.unflatten(-1, (3, heads, -1)).permute(order).unbind(0)
    mixed = F.scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], **options)
    rows = mixed.permute((0, 2, 1, 3) if is_batch_first else (2, 0, 1, 3)).flatten(2)
    return F.linear(rows, *parameters[2:])


def _encoder_layer(x: Any, _: int, heads: int, *rest: Any) -> Any:
    """Takes the arguments of `torch._transformer_encoder_layer_fwd`, up to its mask."""
    uses_gelu, is_norm_first, eps = rest[4:7]
    shape, activation = (value(x.node).shape[-1],), F.gelu if uses_gelu else F.relu
    branches: list[Callable[[Any], Any]] = [
        lambda rows: _self_attention(rows, heads, list(rest[:4]), True),
        lambda rows: F.linear(activation(F.linear(rows, *rest[11:13])), *rest[13:15]),
    ]
    for branch, (gain, bias) in zip(branches, (rest[7:9], rest[9:11]), strict=True):
        if is_norm_first:
            x = x + branch(torch.layer_norm(x, shape, gain, bias, eps))
        else:
            x = torch.layer_norm(x + branch(x), shape, gain, bias, eps)
    return x


def _swapped_input(node: Node) -> Node | None:
    found = nodes.arguments(node, "transpose", "input", "dim0", "dim1")
    return found[0] if found and sorted(found[1:]) == [0, 1] else None


def _additive_mask(call: dict[str, Any]) -> Any:
    """`call` has proxies. PyTorch takes `is_causal` at its word only if no key is padding."""
    mask, padding = call["attn_mask"], call["key_padding_mask"]
    if padding is None and call["is_causal"]:
        return None
    if mask is not None and value(mask.node).dim() == 3:
        mask = mask.unflatten(0, (-1, call["num_heads"]))
    if padding is None:
        return mask
    return padding[:, None, None] if mask is None else padding[:, None, None] + mask


class _Inliner:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._tracer = graph, GraphAppendingTracer(graph)

    def _proxy(self, argument: Any) -> Any:
        return Proxy(argument, self._tracer) if isinstance(argument, Node) else argument

    def _trace(self, call: Node, result: Node, function: Callable[[], Any]) -> Node:
        """Puts the nodes that `function` records before `call`, and gives them examples."""
        before, traced = call.prev, value(result)
        with self._graph.inserting_before(call):
            last: Node = function().node
        is_autocast = any(
            value(it).dtype != traced.dtype for it in filter(nodes.is_tensor, call.args)
        )
        with (
            torch.autocast(traced.device.type, traced.dtype, is_autocast),
            torch.set_grad_enabled(traced.requires_grad),
        ):
            node = before.next
            while node is not call:
                arguments = {name: example(each) for name, each in node.kwargs.items()}
                found = evaluate(node.target, *example(node.args), **arguments)
                node.meta = call.meta | {"example_value": found}
                node = node.next
        return last

    def attention(self, node: Node) -> None:
        bound = _ATTENTION.bind(*node.args, **node.kwargs)
        bound.apply_defaults()
        given, result = bound.arguments, nodes.sole_user(node)
        query, masks = given["query"], (given["attn_mask"], given["key_padding_mask"])
        if (
            result is None
            or result.args[1:] != (0,)
            or not (query is given["key"] is given["value"])
            or not (nodes.is_tensor(query) and value(query).dim() == 3)
            or given["need_weights"]
            or any(given[name] not in (None, False) for name in _UNUSUAL)
            or any(it is not None and not value(it).is_floating_point() for it in masks)
        ):
            return
        # With `batch_first`, the module transposes its input and its result.
        x, user = _swapped_input(query), nodes.sole_user(result)
        is_batch_first = x is not None and user is not None and _swapped_input(user) is result
        call = {name: self._proxy(each) for name, each in given.items()}
        names = ("in_proj_weight", "in_proj_bias", "out_proj_weight", "out_proj_bias")

        def body() -> Any:
            mask = _additive_mask(call)
            return _self_attention(
                self._proxy(x if is_batch_first else query),
                call["num_heads"],
                [call[name] for name in names],
                is_batch_first,
                attn_mask=mask,
                dropout_p=call["dropout_p"] if call["training"] else 0.0,
                is_causal=mask is None and call["is_causal"],
            )

        old = [user, result] if user and is_batch_first else [result]
        new = self._trace(node, result, body)
        old[0].replace_all_uses_with(new)
        for each in (
            *old,
            node,
            *([query] if set(query.users) == {node} and is_batch_first else []),
        ):
            self._graph.erase_node(each)

    def encoder_layer(self, node: Node) -> None:
        if nodes.is_tensor(node) and node.args[19] is None and not node.kwargs:
            arguments = [self._proxy(each) for each in node.args[:18]]
            node.replace_all_uses_with(self._trace(node, node, lambda: _encoder_layer(*arguments)))
            self._graph.erase_node(node)


def inline_modules(graph: Graph) -> None:
    inliner = _Inliner(graph)
    for node in graph.find_nodes(op="call_function", target=F.multi_head_attention_forward):
        inliner.attention(node)
    for node in graph.find_nodes(op="call_function", target=torch._transformer_encoder_layer_fwd):
        inliner.encoder_layer(node)
