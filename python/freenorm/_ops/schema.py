"""Derives an operator's flat schema from annotations, in which a NamedTuple is a record."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import is_dataclass
from typing import Annotated, Any, get_args, get_origin

import torch

Size = Annotated[int, "may be symbolic"]
Getter = Callable[..., tuple[Any, ...]]

_RENAMED = {torch.dtype: "ScalarType", Size: "SymInt"}


def is_record(annotation: Any) -> bool:
    return hasattr(annotation, "_fields")


def _paths(annotations: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The annotation of each flat argument, by a path such as "link.norm.weight"."""
    flat: dict[str, Any] = {}
    for name, annotation in annotations.items():
        if is_record(annotation):
            flat |= _paths(annotation.__annotations__, f"{prefix}{name}.")
        else:
            flat[prefix + name] = annotation
    return flat


def flat_arguments(parameters: Mapping[str, Any]) -> dict[str, Any]:
    return {path.replace(".", "_"): each for path, each in _paths(parameters).items()}


def marked(annotations: Mapping[str, Any], mark: Any) -> list[str]:
    """The names whose annotation is `mark`, or an optional one, or a list of them."""
    return [name for name, each in annotations.items() if mark in (each, *get_args(each))]


def _spelling(annotation: Any) -> str:
    origin = get_origin(annotation)
    if origin is None or annotation == Size:
        return _RENAMED.get(annotation) or str(annotation.__name__)
    suffix = "" if origin is Annotated else "[]" if origin is list else "?"
    return _spelling(get_args(annotation)[0]) + suffix


def _declarations(annotations: Mapping[str, Any]) -> str:
    return f"({', '.join(f'{_spelling(each)} {name}' for name, each in annotations.items())})"


def signature(arguments: Mapping[str, Any], result: Any) -> str:
    has_fields = is_record(result) or is_dataclass(result)
    results = _declarations(result.__annotations__) if has_fields else _spelling(result)
    return f"{_declarations(arguments)} -> {results}"


def _generated(parameters: Iterable[str], items: Iterable[str]) -> Getter:
    """Every eager call pays for these functions, so they are generated and have no loops."""
    function: Getter = eval(f"lambda {', '.join(parameters)}: ({', '.join(items)},)", {})
    return function


def _items(annotations: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """Expressions for the flat arguments. Unpacking a record is quicker than naming its fields."""
    for name, annotation in annotations.items():
        if not is_record(annotation):
            yield prefix + name
        elif any(map(is_record, annotation.__annotations__.values())):
            yield from _items(annotation.__annotations__, f"{prefix}{name}.")
        else:
            yield f"*{prefix}{name}"


def flattener(parameters: Mapping[str, Any]) -> Getter:
    """Makes a function from the parameters to the flat arguments."""
    return _generated(parameters, _items(parameters))


def tensor_picker(arguments: Mapping[str, Any]) -> Getter:
    """Makes a function from the flat arguments to their tensors, those in lists too."""
    spellings = {name: _spelling(each) for name, each in arguments.items()}
    items = ["*" * it.endswith("[]") + name for name, it in spellings.items() if "Tensor" in it]
    return _generated(arguments, items)


def unflatten(annotations: Mapping[str, Any], flat: Iterator[Any]) -> list[Any]:
    return [
        each._make(unflatten(each.__annotations__, flat)) if is_record(each) else next(flat)
        for each in annotations.values()
    ]
