"""Lets a policy of selective checkpointing, which knows only PyTorch's operators, govern ours."""

from collections.abc import Callable, Iterable
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.checkpoint import CheckpointPolicy, SelectiveCheckpointContext

from freenorm._compile.fusions.fusion import Fusion
from freenorm._compile.graph.derived import example
from freenorm._compile.graph.nodes import value
from freenorm._compile.graph.sizes import traced_sizes
from freenorm._compile.patterns.linears import Linear

Policy = Callable[..., CheckpointPolicy | bool]

_aten = torch.ops.aten
_ATTENTIONS = (
    _aten._scaled_dot_product_cudnn_attention.default,
    _aten._scaled_dot_product_flash_attention.default,
    _aten._scaled_dot_product_efficient_attention.default,
)
_SAVED = (True, CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_SAVE)
SAVES_MORE = "selective checkpointing saves matrix products, and this call's results are larger"


def _like(tensor: Tensor, shape: Iterable[Any]) -> Tensor:
    with _disable_current_modes():
        return torch.empty(traced_sizes(list(shape)), dtype=tensor.dtype, device="meta")


def _ask_of_product(policy: Policy, context: Any, x: Tensor, weight: Tensor, bias: Any) -> Any:
    factors = _like(x, [prod(x.shape[:-1]), x.shape[-1]]), _like(weight, weight.shape[::-1])
    if bias is None:
        return policy(context, _aten.mm.default, *factors)
    return policy(context, _aten.addmm.default, _like(bias, bias.shape), *factors)


def _translated(policy: Policy) -> Policy:
    """Our operator is saved if any of PyTorch's that it stands for would be."""

    def ask(context: Any, operator: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(operator, "namespace", "") != "freenorm":
            return policy(context, operator, *args, **kwargs)
        given = dict(zip((each.name for each in operator._schema.arguments), args, strict=False))
        if "link_linears_weights" in given:
            layers = zip(given["link_linears_weights"], given["link_linears_biases"], strict=True)
            answers = [_ask_of_product(policy, context, args[0], *layer) for layer in layers]
        elif "link_attention_k" in given and args[0].dim() == 4:
            heads = [_like(it, [it.shape[index] for index in (0, 2, 1, 3)]) for it in args[:3]]
            answers = [policy(context, each, *heads) for each in _ATTENTIONS]
        else:
            answers = [policy(context, operator, *args, **kwargs)]
        return next((answer for answer in answers if answer in _SAVED), answers[0])

    return ask


class Selection:
    """Stands in for a region's `context_fn`."""

    def __init__(self, make_contexts: Callable[[], Any]) -> None:
        self._make_contexts = make_contexts
        if hasattr(make_contexts, "cache_hash"):
            self.cache_hash = make_contexts.cache_hash

    @property
    def has_policy(self) -> bool:
        return hasattr(self._make_contexts()[0], "policy_fn")

    def saves_products(self, linears: Iterable[Linear]) -> bool:
        policy = self._make_contexts()[0].policy_fn
        context = SelectiveCheckpointContext(is_recompute=False)
        layers = (example((each.x, each.weight, each.bias)) for each in linears)
        return any(_ask_of_product(policy, context, *layer) in _SAVED for layer in layers)

    def __call__(self) -> Any:
        contexts = self._make_contexts()
        for each in contexts:
            if hasattr(each, "policy_fn"):  # In later releases of PyTorch, only the first has one.
                each.policy_fn = _translated(each.policy_fn)
        return contexts


def saves_more_than_products(fusion: Fusion) -> bool:
    """A policy saves all of an operator's results, or none."""
    call = fusion.arguments
    if fusion.name == "linear":
        is_wide = call.get("residual") and value(call["residual"]).dtype != fusion.dtype
        return bool(is_wide) or "qk_norm" in call or "branch_scale" in call
    is_plain = fusion.name == "norm_linear" and call["activation"] is None
    return bool(fusion.linears) and not is_plain
