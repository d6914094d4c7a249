"""Checks the arguments of attention, and makes its stages of them."""

from typing import Any

import torch
from torch import Tensor

from freenorm._attention import nested
from freenorm._attention.mask import ReducedMask, compact
from freenorm._attention.stages import UNBOUNDED, Attention
from freenorm._calls import activations, checks
from freenorm._calls.checks import Operands
from freenorm._calls.dropout import Dropout
from freenorm._calls.stages import NO_NORM, Norm

_ACTIVATIONS = (*activations.NAMES, "softmax")
_LONGEST = 2**62  # Past any sequence, and within the operators' integers.


def _is_readable(offsets: Tensor) -> bool:
    """Whether the values can be had without waiting for a device or breaking a trace."""
    return (
        not torch.compiler.is_compiling()
        and offsets.is_cpu
        and type(offsets) is Tensor
        and not torch._C._functorch.is_batchedtensor(offsets)
    )


def _offsets(operands: Operands, name: str, offsets: Tensor, packed: Tensor) -> int:
    """Returns the number of sequences."""
    operands.offsets(name, offsets)
    if _is_readable(offsets):
        rows = packed.shape[0]
        is_wrong = (offsets < 0) | (offsets > rows)
        is_wrong[1:] |= offsets[1:] < offsets[:-1]
        if is_wrong.any():
            index = int(is_wrong.nonzero()[0])
            raise ValueError(
                f"{name} has {int(offsets[index])} at index {index};"
                f" expected offsets that never fall, from 0 to at most {rows}"
            )
    return offsets.shape[0] - 1


def _rank(name: str, tensor: Tensor, offsets_name: str, offsets: Tensor | None) -> None:
    if tensor.dim() == 4 and offsets is not None:
        raise ValueError(
            f"{offsets_name} is given with a {name} of shape {list(tensor.shape)};"
            f" expected None, or a {name} of shape [tokens, heads, D]"
        )
    if tensor.dim() != (4 if offsets is None else 3) or min(tensor.shape[-2:]) == 0:
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}; expected [B, L, heads, D], or"
            f" [tokens, heads, D] with {offsets_name}, where heads and D are at least 1"
        )


def _shapes(
    operands: Operands,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor | None,
    key_offsets: Tensor | None,
) -> None:
    operands.factor("k", k)
    operands.factor("v", v)
    _rank("q", q, "cu_seqlens_q", offsets)
    _rank("k", k, "cu_seqlens_k", key_offsets)
    heads, size = q.shape[-2:]
    if k.shape[-1] != size or heads % k.shape[-2] != 0:
        raise ValueError(
            f"k has shape {list(k.shape)}; expected heads of size {size}, like q's,"
            f" and a number of them that divides {heads}"
        )
    batch = q.shape[0] if offsets is None else _offsets(operands, "cu_seqlens_q", offsets, q)
    key_batch = (
        k.shape[0] if key_offsets is None else _offsets(operands, "cu_seqlens_k", key_offsets, k)
    )
    if key_batch != batch and (offsets is not None or batch != 1):
        raise ValueError(
            f"{'k' if key_offsets is None else 'cu_seqlens_k'} has {key_batch} sequences;"
            f" expected {batch}, like {'q' if offsets is None else 'cu_seqlens_q'}"
        )
    if tuple(v.shape) != tuple(k.shape):
        raise ValueError(f"v has shape {list(v.shape)}; expected {list(k.shape)}, like k")


def _max_keys(value: int | None, key_offsets: Tensor | None) -> int:
    if key_offsets is None:
        if value is not None:
            raise ValueError(f"max_seqlen_k is {value!r}; expected None, as k is dense")
        return 0
    if value is None:
        return 0
    if not checks.is_integer(value):
        raise TypeError(f"max_seqlen_k is {value!r}; expected an integer")
    if value < 0:
        raise ValueError(f"max_seqlen_k is {value}; expected None or at least 0")
    return value if isinstance(value, torch.SymInt) else min(value, _LONGEST)


def _window(window: Any) -> tuple[int, int]:
    left = right = UNBOUNDED
    if window is not None:
        is_pair = isinstance(window, tuple | list) and len(window) == 2
        if not is_pair or not all(checks.is_integer(side) for side in window):
            raise TypeError(f"window is {window!r}; expected None or two integers, (left, right)")
        left, right = window
        if left < UNBOUNDED or right < UNBOUNDED:
            raise ValueError(f"window is {window!r}; expected sides of -1 (unbounded) or more")
        left, right = min(left, _LONGEST), min(right, _LONGEST)
    return left, right


def _mask(mask: Tensor | ReducedMask | None, q: Tensor, k: Tensor) -> tuple[Any, Any]:
    """The fields of a `ReducedMask`. The call reduces a tensor only as it runs."""
    if mask is None:
        return None, None
    if q.dim() != 4 or k.dim() != 4:
        raise ValueError("mask is given; expected None, as q or k is packed or nested")
    whole, blocks = mask if isinstance(mask, ReducedMask) else (compact(mask), None)
    if whole.device != q.device:
        raise ValueError(f"mask is on {whole.device}; expected {q.device}, like q")
    shape = [k.shape[0], q.shape[2], q.shape[1], k.shape[1]]
    given = whole.shape if isinstance(mask, ReducedMask) else mask.shape
    if any(
        size != full and size != 1 for size, full in zip(given[::-1], shape[::-1], strict=False)
    ):
        raise ValueError(f"mask has shape {list(given)}; expected one that broadcasts to {shape}")
    if whole.shape[3] != shape[3]:
        return whole.expand(-1, -1, -1, shape[3]), None
    return whole, blocks


def checked_norm(
    operands: Operands,
    name: str,
    kind: str | None,
    kinds: tuple[str | None, ...],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> Norm:
    """A norm over all the heads of a token."""
    checks.choice(name, kind, kinds)
    if kind is not None:
        width = operands.x.shape[-2] * operands.width
        shared = "attention's norms are the same for every sample"
        return Norm.checked(
            operands, width, kind, weight, bias, eps, pattern=f"{name}_%s", why_shared=shared
        )
    if weight is not None or bias is not None:
        role = "bias" if weight is None else "weight"
        raise ValueError(f"{name}_{role} is given; expected None, as {name} is None")
    checks.eps(eps)
    return NO_NORM


def checked_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_k: int | None,
    activation: str | None,
    scale: float | None,
    window: tuple[int, int] | None,
    *,
    causal: bool,
    mask: Tensor | ReducedMask | None,
    dropout: float,
    saves_output: bool = False,
) -> tuple[Operands, Attention]:
    """The input of the operands is q, or the rows of a nested q."""
    q, offsets = nested.unpack("q", q, "cu_seqlens_q", cu_seqlens_q)
    k, v, key_offsets, max_keys = nested.unpack_keys(k, v, cu_seqlens_k, max_seqlen_k)
    operands = Operands(q, "q")
    _shapes(operands, q, k, v, offsets, key_offsets)
    index = checks.choice("activation", activation, _ACTIVATIONS)
    is_softmax = activation == "softmax"
    left, right = _window(window)
    rate = checks.dropout_rate(dropout)
    operands.has_dropout = rate > 0
    return operands, Attention(
        operands.cast(k),
        operands.cast(v),
        offsets,
        key_offsets,
        *_mask(mask, q, k),
        dropout=Dropout(rate),
        activation=0 if is_softmax else index,
        is_softmax=is_softmax,
        scale=operands.width**-0.5 if scale is None else checks.finite("scale", scale),
        left=left,
        right=0 if checks.flag("causal", causal) else right,
        max_keys=_max_keys(max_keys, key_offsets),
        saves_output=saves_output and is_softmax,
    )
