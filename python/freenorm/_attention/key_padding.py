"""Chooses the length to which PyTorch's operators pad jagged keys, so that no key is dropped.

The caller's `max_seqlen_k` may be wrong. The number of all keys is always enough, but costs as many
times the work as there are sequences, so a large call reads the longest length instead. It does so
in an operator, which lets one traced graph serve any offsets, inside a CUDA graph or outside one.
"""

from typing import Any

import torch
from torch import Tensor

from freenorm._calls.tracing import is_known
from freenorm._ops import compiler

_NAME = "freenorm::_key_length"
# A GPU works through this many scores and padded keys in less time than launching the call takes.
FEW_ELEMENTS = 2**22
_LEAST_LENGTH = 2  # A tracer has to know that a size is neither 0 nor 1.


def _is_on_host(lengths: Tensor) -> bool:
    return lengths.is_cpu


def _is_capturing(lengths: Tensor) -> bool:
    if not lengths.is_cuda:
        return False
    with torch.cuda.device(lengths.device):
        return torch.cuda.is_current_stream_capturing()


def is_few(elements: int) -> bool:
    return elements <= FEW_ELEMENTS


def _all_keys_are_cheap(rows: int, bound: int, elements_per_key: int) -> bool:
    return (rows <= bound) | is_few(rows * elements_per_key)


def reads(lengths: Tensor, rows: int, bound: int, elements_per_key: int) -> bool:
    """Whether `padded_length` reads the lengths. The arguments are those of `key_positions`."""
    is_cheap = _all_keys_are_cheap(rows, bound, elements_per_key)
    return _is_on_host(lengths) or not (is_cheap or _is_capturing(lengths))


def padded_length(lengths: Tensor, rows: int, bound: int, elements_per_key: int) -> int:
    if _is_on_host(lengths):
        return int(lengths.max())
    if _all_keys_are_cheap(rows, bound, elements_per_key):
        return rows
    if not _is_capturing(lengths):
        # A right bound keeps the shapes steady, and torch.compile records a CUDA graph for each.
        return max(bound, int(lengths.max()))
    if bound == 0:
        return rows
    torch._assert_async(
        lengths.max() <= bound,
        "max_seqlen_k is less than the longest sequence of keys; expected at least that, or None,"
        " in a CUDA graph of freenorm's unfused attention",
    )
    return bound


def _length(lengths: Tensor, rows: int, bound: int, elements_per_key: int) -> int:
    return max(padded_length(lengths, rows, bound, elements_per_key), _LEAST_LENGTH)


def _traced_length(lengths: Any, rows: int, bound: int, _: int) -> Any:
    sizes = getattr(getattr(lengths, "fake_mode", None), "shape_env", None)
    if sizes is None:  # There are no values to read, and no symbols to stand for them.
        return max(min(bound or rows, rows), _LEAST_LENGTH)
    # `new_dynamic_size` would break the graph of a torch.compile that lacks `fullgraph=True`.
    allocate_size: Any = torch._library.fake_impl.allocate_size
    return allocate_size(sizes, _LEAST_LENGTH)


def _length_for_all(_info: Any, _dims: Any, *arguments: Any) -> tuple[int, None]:
    """The rule for vmap: the longest sequence of any input sets the length for all of them."""
    return _operator(*arguments), None


# It returns a number, since PyTorch 2.11 cannot trace a tensor of unknown size under `grad`.
torch.library.define(
    _NAME,
    "(Tensor lengths, SymInt rows, SymInt bound, SymInt elements_per_key) -> SymInt",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe),
)
torch.library.impl(_NAME, "default", _length)
compiler.register_fake(_NAME, _traced_length)
torch.library.register_vmap(_NAME, _length_for_all)
_operator = torch.ops.freenorm._key_length.default


def key_positions(lengths: Tensor, rows: int, bound: int, elements_per_key: int) -> Tensor:
    """0, 1, 2 and so on, for at least as many keys as any sequence has.

    Args:
        lengths: The number of keys in each sequence.
        rows: The number of all keys.
        bound: The caller's `max_seqlen_k`, or 0 if there is none.
        elements_per_key: What each position adds to the scores and to the padded keys and values.
    """
    if torch._C._are_functorch_transforms_active():
        elements_per_key = FEW_ELEMENTS  # vmap multiplies the cost by a number that it hides.
    if torch.compiler.is_compiling() and is_known(
        _all_keys_are_cheap(rows, bound, elements_per_key)
    ):
        return torch.arange(rows, device=lengths.device)
    return torch.arange(_operator(lengths, rows, bound, elements_per_key), device=lengths.device)
