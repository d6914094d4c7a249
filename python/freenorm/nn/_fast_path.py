"""Keeps a norm off the fast path of `nn.TransformerEncoderLayer`.

That path never calls the layer's norms. It passes their `weight` and `bias` to a plain LayerNorm,
unless some module of the layer has a hook.
"""

from collections.abc import Callable
from typing import Any

from torch import nn

# PyTorch counts hooks from 0 in each process, so a new one could replace one that was unpickled.
_HOOK_ID = -1


def _do_nothing(_module: nn.Module, _arguments: Any) -> None:
    return None


def avoid(norm: nn.Module) -> None:
    norm._forward_pre_hooks[_HOOK_ID] = _do_nothing


def has_other_pre_hooks(module: nn.Module) -> bool:
    hooks = module._forward_pre_hooks
    return len(hooks) > (_HOOK_ID in hooks)


def other_pre_hooks(module: nn.Module) -> dict[int, Callable[..., Any]]:
    """A module's forward pre-hooks, without the one that `avoid` adds."""
    hooks = module._forward_pre_hooks
    return {key: hook for key, hook in hooks.items() if hook is not _do_nothing}
