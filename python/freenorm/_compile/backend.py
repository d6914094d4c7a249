"""The function that `torch.compile` calls with each graph."""

import hashlib
import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.exc import RestartAnalysis
from torch._dynamo.package import CompilePackage
from torch.fx import GraphModule

from freenorm._compile import report
from freenorm._compile.report import NormDecision
from freenorm._compile.rewrite import fuse_norms, graph_modules
from freenorm._ops import compiler

_log = logging.getLogger("freenorm")
_source_id = CompilePackage.source_id_from_fn


def _source_id_with_digest(function: Callable[..., Any]) -> str:
    return hashlib.sha256(f"{_source_id(function)}{compiler.SOURCE}".encode()).hexdigest()


# Under `caching_precompile`, Dynamo loads a function's compiled code by this name alone, without
# calling the backend. It loads this module through the entry point before that.
CompilePackage.source_id_from_fn = staticmethod(_source_id_with_digest)  # type: ignore[assignment]
compiler.prepare()


def _compile_fused(
    module: GraphModule, compile_rest: Callable[[], Callable[..., Any]]
) -> tuple[Callable[..., Any] | None, list[NormDecision]]:
    """If nothing fuses, or anything fails, it gives None and the module keeps its own graphs."""
    originals = {each: each.graph for each in graph_modules(module)}
    try:
        decisions = fuse_norms(module)
        return compile_rest() if any(each.function for each in decisions) else None, decisions
    except RestartAnalysis:
        raise
    except Exception as error:
        _log.warning("freenorm leaves a graph unfused, as its rewrite failed", exc_info=True)
        for each, graph in originals.items():
            each.graph = graph
        summary = f"{type(error).__name__}: {error}".splitlines()[0]
        return None, [NormDecision("graph", None, f"the rewrite failed with {summary}")]


def compile_graph(
    module: GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    **settings: Any,
) -> Callable[..., Any]:
    # What backend="inductor" stands for, so modes and options mean the same and fail alike.
    inductor: Any = torch._TorchCompileInductorWrapper
    compile_rest = inductor(mode, options, None, **settings)
    compiled, decisions = _compile_fused(module, lambda: compile_rest(module, inputs))
    if compiled is None:
        compiled = compile_rest(module, inputs)
    # Not earlier: compiling may raise to make Dynamo trace the same code again.
    report.publish(decisions)
    return compiled
