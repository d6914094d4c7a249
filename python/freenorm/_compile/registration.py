"""Makes our backend and our operators known to `torch.compile`, even with no entry point."""

from types import ModuleType
from typing import Any

from freenorm._compile.caches import key_caches_on_source
from freenorm._ops.operators import Operator
from freenorm._ops.when_imported import when_imported

_NAME = "freenorm"


def _backend(*arguments: Any, **settings: Any) -> Any:
    from freenorm._compile.backend import compile_graph

    return compile_graph(*arguments, **settings)


def _add_to(registry: ModuleType) -> None:
    from importlib.metadata import entry_points

    # Dynamo registers an entry point after loading it, and refuses a name that it already has.
    if not entry_points(group="torch_dynamo_backends", name=_NAME):
        registry.register_backend(_backend, name=_NAME)


def _add_fallbacks(lowering: ModuleType) -> None:
    """Keeps Inductor from describing the operands of an operator that it has not met before.

    In PyTorch 2.11, that takes time exponential in the depth of the graph up to there. The first
    layer's operators come at the very end of a backward pass.
    """
    known: set[str] = getattr(lowering, "FALLBACK_ALLOW_LIST", set())
    known.update(Operator.names)


def register_backend() -> None:
    """Every operator must have been defined."""
    when_imported("torch._dynamo.backends.registry", _add_to)
    when_imported("torch._inductor.lowering", _add_fallbacks)
    key_caches_on_source()
