"""The function that `torch.compile` calls with each graph."""

import logging
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch._inductor.config
from torch._dynamo.backends.distributed import DDPOptimizer
from torch._dynamo.exc import RestartAnalysis
from torch.fx import GraphModule

from freenorm._compile import caches, ddp, report
from freenorm._compile.choices import Scope
from freenorm._compile.graph import nodes
from freenorm._compile.report import Decision
from freenorm._compile.rewrite import graph_modules, rewrite
from freenorm._ops import library

Compiled = Callable[..., Any]

_ATTENTION_OPTION = "freenorm.attention"
_log = logging.getLogger("freenorm")
_may_warn = True  # Until anything is fused in this process, or the warning has been given.


def _compile_fused(
    module: GraphModule, scope: Scope, compile_rest: Callable[[], Compiled]
) -> tuple[Compiled | None, list[Decision]]:
    """If nothing fuses, or anything fails, it gives None and the module keeps its own graphs."""
    originals = {each: each.graph for each in graph_modules(module)}
    try:
        decisions = rewrite(module, scope)
        if not any(each.function for each in decisions):
            return None, decisions
        with caches.knowing_our_functions(module):
            return compile_rest(), decisions
    except RestartAnalysis:
        raise
    except Exception as error:
        _log.warning("freenorm leaves a graph unfused, as its rewrite failed", exc_info=True)
        for each, graph in originals.items():
            each.graph = graph
        summary = f"{type(error).__name__}: {error}".splitlines()[0]
        return None, [Decision("graph", None, f"the rewrite failed with {summary}", "graph")]


def _is_on_hopper(x: torch.Tensor) -> bool:
    return library.unsupported_reason(x, torch.bfloat16) is None and library.is_hopper(x)


def _warn_if_idle(module: GraphModule, decisions: list[Decision]) -> None:
    """A graph that ends at a break may be only the model's first steps, so it is not judged."""
    global _may_warn
    _may_warn &= not any(each.function for each in decisions)
    is_cut = getattr(getattr(module, "compile_subgraph_reason", None), "graph_break", False)
    tensors = map(nodes.value, filter(nodes.is_tensor, module.graph.nodes))
    if _may_warn and decisions and not is_cut and any(map(_is_on_hopper, tensors)):
        _may_warn = False
        warnings.warn(
            f"freenorm has fused nothing yet, so this graph runs as under plain torch.compile."
            f" {decisions[-1]}. freenorm.record_fusions() gives every reason.",
            stacklevel=1,
        )


def compile_graph(
    module: GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    buckets: DDPOptimizer | None = None,
    **settings: Any,
) -> Compiled:
    """With `buckets`, the graph is cut for DDP after it has been rewritten."""
    options = dict(options or {})
    takes_attention = options.pop(_ATTENTION_OPTION, True)
    if not isinstance(takes_attention, bool):
        raise TypeError(f"{_ATTENTION_OPTION} is {takes_attention!r}; expected True or False")
    # What backend="inductor" stands for, so modes and options mean the same and fail alike.
    inductor: Any = torch._TorchCompileInductorWrapper
    compile_rest = inductor(mode, options, None, **settings)
    inductors_options = torch._inductor.config.patch(compile_rest.config)
    if buckets is not None:
        compile_rest = partial(ddp.compile_in_buckets, buckets, compile_rest)
    scope = Scope(takes_attention)
    with inductors_options:  # The rewrite follows `fallback_random`, which may be among them.
        compiled, decisions = _compile_fused(module, scope, lambda: compile_rest(module, inputs))
    if compiled is None:
        compiled = compile_rest(module, inputs)
    # Not earlier: compiling may raise to make Dynamo trace the same code again.
    report.publish(decisions)
    _warn_if_idle(module, decisions)
    return compiled


caches.prepare()
ddp.go_before_buckets(compile_graph)
