"""Calls of attention, with as much of the norms and the residuals around it as they can take."""

from collections.abc import Iterator
from typing import Any

from torch.fx import Node

from freenorm._calls.arithmetic import widened
from freenorm._compile.fusions.fusion import RESULT, Fusion, Output
from freenorm._compile.graph import nodes
from freenorm._compile.graph.derived import Operand, derived
from freenorm._compile.graph.nodes import value
from freenorm._compile.patterns.attention import Attention
from freenorm._compile.patterns.norms import Norm
from freenorm._functional.attention import flash_norm_attention, gdpa

_WHOLE_HEADS = (64, 128)  # With other sizes, Inductor's norms are as good as ours.


def _rows_of_queries(found: Attention) -> Iterator[Node]:
    """The tensors of `[B, L, H * D]` from which the queries are only rearranged."""
    flat, node = found.layout.flat, found.q.node
    steps: list[Node] = []
    while source := nodes.first_input(node):
        steps.insert(0, node)
        layout: Any = flat if nodes.has_shape(node := source, flat.shape) else None
        for step in steps:
            layout = layout and layout.after(step)
        if layout and layout.order == found.q.order:
            yield source
        if len(source.users) > 1 or len(steps) > 8:
            return


def _gain(norm: Norm | None) -> Operand | None:
    if norm is None or norm.weight is None:
        return None
    return derived("add", derived(widened, norm.weight), 1) if norm.zero_centered else norm.weight


def _sum_with(node: Node, term: Node) -> Node | None:
    user = nodes.sole_user(node)
    return user if nodes.other_operand(user, "add", node) is term else None


def _blocks(found: Attention, call: dict[str, Any], norms: list[Norm]) -> Iterator[Fusion]:
    """`n = pre_norm(x)` and `post_norm(attention(n) + n) + x`, with at least one of the norms."""
    dtype, layout = value(found.result.node).dtype, found.layout
    attended, last = found.output()
    rows = list(_rows_of_queries(found))
    if last.order or found.factors or not rows or layout.sizes[-1] not in _WHOLE_HEADS:
        return
    norms = [norm for norm in norms if not norm.has_samples]
    before = [(norm, norm.output) for norm in norms if norm.output in rows]
    for pre, n in [*before, (None, rows[-1])]:
        x, inner = pre.x if pre else n, _sum_with(attended, n)
        end = inner or attended
        fits = (it for it in norms if it.x is end and it.kind == "rms" and it.bias is None)
        post = next((it for it in fits if pre is None or float(it.eps) == float(pre.eps)), None)
        end = post.output if post else end
        outer = _sum_with(end, x)
        taken = [norm for norm in (pre, post) if norm]
        if not taken or value(x).dtype != dtype:
            continue
        block = {
            "q": derived("unflatten", x, -1, layout.sizes[-2:]),
            "eps": taken[0].eps,
            "pre_norm": pre and pre.kind,
            "pre_norm_weight": _gain(pre),
            "pre_norm_bias": pre and pre.bias,
            "post_norm": post and post.kind,
            "post_norm_weight": _gain(post),
            "inner_residual": inner is not None,
            "outer_residual": outer is not None,
        }
        output = Output(outer or end, dtype, last.arrange(RESULT))
        yield Fusion(flash_norm_attention, call | block, [output], dtype, norms=taken)


def of_attention(found: Attention, norms: list[Norm]) -> Iterator[Fusion]:
    dtype = value(found.result.node).dtype
    call = {"q": found.q.plain(), **found.keys_and_values(), **found.options}
    yield from _blocks(found, call, norms)
    result: Operand = RESULT
    for method, number in found.factors:
        result = derived(method, result, number)
    node, layout = found.output()
    yield Fusion(gdpa, call, [Output(node, dtype, layout.with_strides_of(node, result))], dtype)
