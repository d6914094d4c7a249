"""Acts on a module of PyTorch's compiler without importing it, which would take seconds."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

Action = Callable[[ModuleType], None]


class _Watcher:
    """An import hook that acts only on one module, just after that has run."""

    def __init__(self, name: str, action: Action) -> None:
        self.name = name
        self.actions = [action]

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name == self.name else None
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_act(module: ModuleType) -> None:
            execute(module)
            for action in self.actions:
                action(module)

        spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec


def when_imported(name: str, action: Action) -> None:
    if name in sys.modules:
        action(sys.modules[name])
        return
    for finder in sys.meta_path:  # Only the first hook that finds a module gets to act on it.
        if isinstance(finder, _Watcher) and finder.name == name:
            finder.actions.append(action)
            return
    sys.meta_path.insert(0, _Watcher(name, action))
