"""The function that `torch.compile` calls with each graph."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from freenorm._compile import report
from freenorm._compile.rewrite import fuse_norms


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
    decisions = fuse_norms(module)
    compiled: Callable[..., Any] = compile_rest(module, inputs)
    # Not earlier: compiling may raise to make Dynamo trace the same code again.
    report.publish(decisions)
    return compiled
