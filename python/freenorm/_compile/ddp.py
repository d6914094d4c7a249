"""Under DDP, Dynamo cuts a graph at the gradients' buckets before a backend sees it.

That would cut through blocks, so our backend goes first, and the rewritten graph is cut instead.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any

from torch._dynamo.backends.distributed import DDPOptimizer
from torch.fx import GraphModule, Node

from freenorm._compile.insertion import OPERANDS

_compile_in_buckets: Any = DDPOptimizer.compile_fn


def go_before_buckets(backend: Callable[..., Any]) -> None:
    def compile_fn(self: Any, module: GraphModule, inputs: Sequence[Any], **extra: Any) -> Any:
        wrapper = self.backend_compile_fn  # It has the backend, and what `torch.compile` was given.
        if getattr(wrapper, "compiler_fn", None) is not backend:
            return _compile_in_buckets(self, module, inputs, **extra)
        return backend(module, inputs, buckets=self, **wrapper.kwargs)

    DDPOptimizer.compile_fn = compile_fn  # type: ignore[assignment]


def compile_in_buckets(
    optimizer: DDPOptimizer,
    compiler: Callable[..., Any],
    module: GraphModule,
    inputs: Sequence[Any],
) -> Any:
    """A bucket begins at a node with parameters. A call's first node gets all that the call has."""
    own: Any = copy.copy(optimizer)
    placeholders = {node.name: node for node in module.graph.find_nodes(op="placeholder")}

    def add_param_args(bucket: Any, node: Node) -> None:
        if OPERANDS in node.meta:
            node = copy.copy(node)
            node._args = tuple(map(placeholders.get, node.meta[OPERANDS]))
        optimizer.add_param_args(bucket, node)

    own.backend_compile_fn, own.add_param_args = compiler, add_param_args
    return _compile_in_buckets(own, module, inputs)
