"""Attention without its norms, as PyTorch operators whose memory grows only with the tokens.

A large call runs part by part inside an operator, where no tracer sees how many parts there are.
Its backward pass computes each part's scores again.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from freenorm._attention import estimates, parts
from freenorm._attention.batching import Sequences
from freenorm._attention.layout import Layout
from freenorm._attention.pairs import Pairs, whole
from freenorm._attention.stages import AttentionGradDtypes, AttentionGrads, NormAttention
from freenorm._calls.autocast import without_autocast
from freenorm._calls.tracing import is_transformed, with_autograd
from freenorm._ops.operator import PythonOperator

_ByQuery = Callable[[Pairs, Tensor, Tensor, Tensor], Tensor]


def _at_once(function: _ByQuery, q: Tensor, layout: Layout) -> Tensor:
    """Autograd and `torch.func` can differentiate this to any order, but it holds every score."""
    k, v = layout.attention[:2]
    with without_autocast(q):
        return layout.like_q(function(Pairs(layout, whole()), layout.queries(q), k, v))


def _by_parts(function: _ByQuery, width: int, q: Tensor, layout: Layout) -> Tensor:
    queries, (k, v) = layout.queries(q), layout.attention[:2]
    results = layout.queries(q.new_empty(*q.shape[:-1], width))
    with without_autocast(q):
        for part in parts.cut(layout):
            index = part.of_queries()
            results[index] = function(Pairs(layout, part), queries[index], k, v)
    return layout.like_q(results)


def _attention_in_parts(x: Tensor, link: NormAttention) -> list[Tensor]:
    return [_by_parts(Pairs.attended, x.shape[-1], x, Layout(x, link.attention)).contiguous()]


def _attention_in_parts_backward(
    x: Tensor, link: NormAttention, dtypes: AttentionGradDtypes, grad: Tensor
) -> AttentionGrads:
    layout = Layout(x, link.attention)
    tensors, grad = (layout.queries(x), *link.attention[:2]), layout.queries(grad)
    sums = [
        it.new_zeros(it.shape) if dtype else None
        for it, dtype in zip(tensors, dtypes[:3], strict=True)
    ]
    wanted = [each for each in sums if each is not None]
    for part in parts.cut(layout):
        index = part.of_queries()
        with with_autograd(), torch.enable_grad(), without_autocast(x):
            queries, k, v = (
                it.detach().requires_grad_(total is not None)
                for it, total in zip(tensors, sums, strict=True)
            )
            attended = Pairs(layout, part).attended(queries[index], k, v)
            leaves = [each for each in (queries, k, v) if each.requires_grad]
            torch._foreach_add_(wanted, torch.autograd.grad(attended, leaves, grad[index]))
    for_q = None if sums[0] is None else layout.like_q(sums[0]).contiguous()
    return AttentionGrads(for_q, sums[1], sums[2], None, None, None)


# They may read the lengths of jagged keys, so Inductor must keep them out of its CUDA graphs.
_TAGS = [torch.Tag.cudagraph_unsafe]
_FORWARD = PythonOperator(
    "attention_in_parts",
    _attention_in_parts,
    lambda x, _: [x.new_empty(x.shape)],
    estimates.forward_flops,
    merger=Sequences(),
    tags=_TAGS,
)
_BACKWARD = PythonOperator(
    "attention_in_parts_backward",
    _attention_in_parts_backward,
    estimates.backward_shapes,
    estimates.backward_flops,
    tags=_TAGS,
)
_arguments = _FORWARD.structured(lambda x, link: (x, link))
_forward_at_once = _FORWARD.structured(
    lambda x, link: _at_once(Pairs.attended, x, Layout(x, link.attention))
)


class FreenormAttentionInParts(torch.autograd.Function):
    """Takes the operator's flat arguments, which begin with q, k and v."""

    @staticmethod
    def forward(ctx: Any, *flat: Any) -> Any:
        ctx.save_for_backward(*(it if isinstance(it, Tensor) else None for it in flat))
        ctx.options = [None if isinstance(it, Tensor) else it for it in flat]
        with torch._C._AutoDispatchBelowAutograd():
            return _FORWARD.call_flat(flat)[0]

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        saved, (grad,), wanted = ctx.saved_tensors, grads, ctx.needs_input_grad
        flat = [option if it is None else it for it, option in zip(saved, ctx.options, strict=True)]
        is_differentiable = torch.is_grad_enabled()
        # The operator has no derivative, and `is_grads_batched` takes no optional results.
        if not is_differentiable and not torch._C._functorch.is_legacy_batchedtensor(grad):
            of_q, of_k, of_v = (grad.dtype if it else None for it in wanted[:3])
            dtypes = AttentionGradDtypes(of_q, of_k, of_v, None, None, None)
            return *_BACKWARD(*_arguments(*flat), dtypes, grad)[:3], *[None] * (len(flat) - 3)
        with torch.enable_grad():
            flat[:3] = [it.view_as(it) for it in flat[:3]]  # q, k and v may be one tensor.
            attended = _forward_at_once(*flat)
        inputs = [it for it, is_wanted in zip(flat, wanted, strict=True) if is_wanted]
        found = iter(torch.autograd.grad(attended, inputs, grad, create_graph=is_differentiable))
        return tuple(next(found) if is_wanted else None for is_wanted in wanted)


def _autograd_kernel(*flat: Any) -> list[Tensor]:
    if is_transformed():
        return [_forward_at_once(*flat)]
    return [FreenormAttentionInParts.apply(*flat)]


torch.library.impl(_FORWARD.name, "Autograd", _autograd_kernel)


def attended(q: Tensor, layout: Layout) -> Tensor:
    """q has the dtype of the layout's keys."""
    # Only the first tracer of torch.compile can tell every transform, so it decides here.
    if (torch.compiler.is_compiling() and is_transformed()) or not parts.needs_parts(layout):
        return _at_once(Pairs.attended, q, layout)
    q, link = layout.attention.for_each_sequence(q), NormAttention(layout.attention)
    output: Tensor = _FORWARD(q, link)[0]
    return output


def log_sums(q: Tensor, layout: Layout) -> Tensor:
    """The logarithm of softmax's denominator, shaped like q with heads of size 1."""
    if is_transformed():
        return _at_once(Pairs.log_sums, q, layout)
    return _by_parts(Pairs.log_sums, 1, q, layout)
