"""Makes the name "freenorm" known to `torch.compile`, even in a checkout with no entry point."""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_NAME = "freenorm"
_REGISTRY = "torch._dynamo.backends.registry"


def _backend(*arguments: Any, **settings: Any) -> Any:
    from freenorm._compile.backend import compile_graph

    return compile_graph(*arguments, **settings)


def _add_to(registry: ModuleType) -> None:
    from importlib.metadata import entry_points

    # Dynamo registers an entry point after loading it, and refuses a name that it already has.
    if not entry_points(group="torch_dynamo_backends", name=_NAME):
        registry.register_backend(_backend, name=_NAME)


class _RegistryWatcher:
    """An import hook that acts only on Dynamo's registry, just after that module has run."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name == _REGISTRY else None
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_add(module: ModuleType) -> None:
            execute(module)
            _add_to(module)

        spec.loader.exec_module = execute_and_add  # type: ignore[method-assign]
        return spec


def register_backend() -> None:
    """Waits for something else to import Dynamo, which takes seconds."""
    if _REGISTRY in sys.modules:
        _add_to(sys.modules[_REGISTRY])
    else:
        sys.meta_path.insert(0, _RegistryWatcher())
