"""Keeps PyTorch's compile caches in use for a rewritten graph, and right across our releases."""

import hashlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch._inductor.config
from torch._dynamo.package import CompilePackage
from torch.fx import GraphModule

from freenorm._compile.rewrite import graph_modules
from freenorm._ops import compiler

_source_id = CompilePackage.source_id_from_fn


def _source_id_with_digest(function: Callable[..., Any]) -> str:
    return hashlib.sha256(f"{_source_id(function)}{compiler.SOURCE}".encode()).hexdigest()


def prepare() -> None:
    # Under `caching_precompile`, Dynamo loads a function's compiled code by this name alone,
    # without calling the backend. It imports the backend through the entry point before that.
    CompilePackage.source_id_from_fn = staticmethod(_source_id_with_digest)  # type: ignore[assignment]
    compiler.prepare()


def knowing_our_functions(module: GraphModule) -> AbstractContextManager[Any]:
    """AOTAutograd caches no graph that calls a function whose source it cannot vouch for."""
    config = torch._inductor.config
    targets = {node.target for each in graph_modules(module) for node in each.graph.nodes}
    ours = [it for it in targets if (getattr(it, "__module__", "") or "").startswith("freenorm.")]
    known = dict.fromkeys(
        sorted(f"{it.__module__}.{it.__name__}" for it in ours), str(compiler.SOURCE)
    )
    patch: AbstractContextManager[Any] = config.patch(
        unsafe_marked_cacheable_functions=config.unsafe_marked_cacheable_functions | known
    )
    return patch
