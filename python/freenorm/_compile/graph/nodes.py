"""Reads the nodes of a traced graph, in which one operation has many spellings."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from freenorm._calls.checks import HALF_DTYPES
from freenorm._calls.tracing import traced

_NAMESPACES = (torch, F, operator, Tensor, torch.ops.aten)
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul")
_BITWISE = ("and", "or", "xor", "lshift", "rshift")
_IN_PLACE_OPERATORS = {f"i{name}": name for name in (*_ARITHMETIC, *_BITWISE)}
_SYNONYMS = {"truediv": "div", "multiply": "mul", "mm": "matmul", "numpy_T": "T", "concat": "cat"}
CASTS = ("to", "type", "type_as", "float", "half", "bfloat16")
_CAST_DTYPES = (*HALF_DTYPES, torch.float32)
_RESHAPES = ("view", "reshape", "view_as", "reshape_as", "flatten", "unflatten")
SPLITS = ("chunk", "split", "split_with_sizes", "tensor_split", "unbind")

NOT_PLAIN = "its input is of a tensor subclass, or under a torch.func transform"


def value(node: object) -> Any:
    """The fake tensor or the number that the graph was traced with."""
    return node.meta.get("example_value", node.meta.get("val")) if isinstance(node, Node) else node


def number(argument: object) -> Any:
    """Its value, which may be symbolic, if it is a number that does not depend on data."""
    found = value(argument)
    return found if isinstance(traced(found), int | float) else None


def is_tensor(node: object) -> bool:
    """Subclasses such as DTensor, and tensors under vmap, keep their own types and are not."""
    tensor = value(node)
    return type(tensor) is FakeTensor and tensor.layout == torch.strided and not tensor.is_nested


def has_tensors(node: object) -> bool:
    """Whether it is a plain tensor, or the several that a split makes of one."""
    found = value(node)
    return any(map(is_tensor, found if isinstance(found, list | tuple) else [found]))


def _spelling(node: object) -> str:
    if not isinstance(node, Node) or node.op not in ("call_method", "call_function"):
        return ""
    if isinstance(node.target, str):
        return node.target.removeprefix("__").removesuffix("__")
    if node.target is getattr:
        return str(node.args[1])
    if isinstance(node.target, torch._ops.OpOverload):
        return str(node.target.overloadpacket.__name__) if node.target.namespace == "aten" else ""
    name: str = getattr(node.target, "__name__", "")
    return name if any(getattr(space, name, None) is node.target for space in _NAMESPACES) else ""


def operation(node: object) -> str:
    """One name for a function, a method and an operator, in place or not. Empty if unknown."""
    name = _spelling(node).removesuffix("_")
    name = _IN_PLACE_OPERATORS.get(name, name)
    return _SYNONYMS.get(name, name)


def is_in_place(node: Node) -> bool:
    """Whether it writes to its first argument."""
    name = _spelling(node)
    if name in _IN_PLACE_OPERATORS or name == "setitem" or name.endswith("_"):
        return name not in ("and_", "or_", "not_", "is_")
    return bool(named_argument(node, "inplace"))


def named_argument(node: Node, name: str) -> Any:
    """One that is passed by keyword, or by position to a function written in Python."""
    code = getattr(node.target, "__code__", None)
    names = code.co_varnames[: code.co_argcount] if code else ()
    return (dict(zip(names, node.args, strict=False)) | node.kwargs).get(name)


def arguments(node: object, name: str, *parameters: str) -> list[Any] | None:
    """Those of a call of `name`, with None for each that is omitted. None if it has any others."""
    if not isinstance(node, Node) or operation(node) != name or not is_tensor(node):
        return None
    if len(node.args) > len(parameters) or not set(node.kwargs) <= set(parameters):
        return None
    given = dict(zip(parameters, node.args, strict=False)) | node.kwargs
    return [given.get(parameter) for parameter in parameters]


def either_order(node: object, name: str) -> list[tuple[Any, Any]]:
    """The operands of a commutative operation, both ways round."""
    pair = arguments(node, name, "input", "other")
    return [(pair[0], pair[1]), (pair[1], pair[0])] if pair else []


def other_operand(node: object, name: str, known: Node) -> Any:
    others = (b for a, b in either_order(node, name) if a is known and b is not known)
    return next(others, None)


def sole_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def first_input(node: object) -> Node | None:
    """That of a call which makes one plain tensor from another, on the same device."""
    source = node.args[0] if isinstance(node, Node) and node.args else None
    if not isinstance(source, Node) or not is_tensor(source) or not is_tensor(node):
        return None
    return source if value(source).device == value(node).device else None


def are_equal(sizes: Sequence[Any], others: Sequence[Any]) -> bool:
    """For every value of the symbols in them. Adds no guard."""
    return len(sizes) == len(others) and all(
        statically_known_true(size == other) for size, other in zip(sizes, others, strict=True)
    )


def has_shape(node: object, shape: Sequence[Any]) -> bool:
    return is_tensor(node) and are_equal(value(node).shape, shape)


def cast_input(node: object) -> Node | None:
    """The input of a cast among the dtypes that the kernels take."""
    source = first_input(node)
    if source is None or operation(node) not in CASTS:
        return None
    is_known = value(source).dtype in _CAST_DTYPES and value(node).dtype in _CAST_DTYPES
    return source if is_known else None


def rounds_otherwise(node: Node, dtype: torch.dtype) -> bool:
    """Whether a kernel that rounds from fp32 to `dtype` would leave out this tensor's rounding."""
    return value(node).dtype not in (dtype, torch.float32, torch.complex64)


def unchanged_input(node: object) -> Node | None:
    """The input of a call that returns the same values, as dropout does when it is off."""
    source = first_input(node)
    if source is None or value(source).dtype != value(node).dtype:
        return None
    if dropout := arguments(node, "dropout", "input", "p", "training", "inplace"):
        return source if dropout[1] == 0 or dropout[2] is False else None
    keeps_values = operation(node) in (*CASTS, *_RESHAPES, "contiguous", "slice", "alias")
    if operation(node) == "getitem" and isinstance(node, Node):
        index = node.args[1] if isinstance(node.args[1], tuple) else node.args[1:]
        keeps_values = all(isinstance(each, slice) or each is ... for each in index)
    return source if keeps_values and has_shape(node, value(source).shape) else None


def reshaped_input(node: object) -> Node | None:
    source = first_input(node)
    is_reshape = operation(node) in _RESHAPES
    return source if source and is_reshape and value(source).dtype == value(node).dtype else None


def permutation(node: Node) -> list[int] | None:
    """For each dimension of a transposed tensor, the dimension of its input."""
    name, steps = operation(node), node.args[1:]
    if first_input(node) is None or node.kwargs or is_in_place(node):
        return None
    order = list(range(value(node).dim()))
    given: Any = steps[0] if steps and isinstance(steps[0], list | tuple) else steps
    given = (-1, -2) if name == "mT" else given
    if len(order) < 2 or not all(isinstance(each, int) for each in given):
        return None
    if name in ("transpose", "swapaxes", "swapdims", "mT"):
        order[given[0]], order[given[1]] = order[given[1]], order[given[0]]
        return order
    return [order[each] for each in given] if name == "permute" else None


def same_rows_input(node: object) -> Node | None:
    """The input of a call that at most regroups the leading dimensions."""
    source = first_input(node)
    if source is None or operation(node) not in _RESHAPES:
        return unchanged_input(node)
    before, after = value(source), value(node)
    keeps_rows = before.dtype == after.dtype and are_equal(before.shape[-1:], after.shape[-1:])
    return source if keeps_rows else None


def widened_input(node: object) -> Node | None:
    """The input of a cast that rounds nothing."""
    source = cast_input(node)
    if source is not None and value(node).dtype in (torch.float32, value(source).dtype):
        return source
    return None


def unwidened(node: Any) -> Any:
    """The tensor before any such casts."""
    while (source := widened_input(node)) is not None:
        node = source
    return node


def value_inputs(node: Node) -> list[Node]:
    """Leaves out a tensor that only lends its dtype or its shape, as in `x.type_as(other)`."""
    source = cast_input(node) or same_rows_input(node) or reshaped_input(node)
    return node.all_input_nodes if source is None else [source]
