"""Checks the arguments of attention, and lowers them to an `AttentionCall`."""

from typing import Any

import torch
from torch import Tensor

from freenorm import _plan
from freenorm._attention import nested
from freenorm._attention.call import UNBOUNDED, AttentionCall
from freenorm._calls import activations as _activations
from freenorm._calls import checks as _checks

_LONGEST = 2**62  # Past any sequence, and within the operators' integers.


def _is_readable(offsets: Tensor) -> bool:
    """Whether the values can be had without waiting for a device or breaking a trace."""
    return (
        not torch.compiler.is_compiling()
        and offsets.is_cpu
        and type(offsets) is Tensor
        and not torch._C._functorch.is_batchedtensor(offsets)
    )


def _offsets(operands: _checks.Operands, name: str, offsets: Tensor, packed: Tensor) -> int:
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
    operands: _checks.Operands,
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
    if not _checks.is_integer(value):
        raise TypeError(f"max_seqlen_k is {value!r}; expected an integer")
    if value < 0:
        raise ValueError(f"max_seqlen_k is {value}; expected None or at least 0")
    return value if isinstance(value, torch.SymInt) else min(value, _LONGEST)


def _window(window: Any, causal: bool) -> tuple[int, int]:
    left = right = UNBOUNDED
    if window is not None:
        is_pair = isinstance(window, tuple | list) and len(window) == 2
        if not is_pair or not all(_checks.is_integer(side) for side in window):
            raise TypeError(f"window is {window!r}; expected None or two integers, (left, right)")
        left, right = window
        if left < UNBOUNDED or right < UNBOUNDED:
            raise ValueError(f"window is {window!r}; expected sides of -1 (unbounded) or more")
        left, right = min(left, _LONGEST), min(right, _LONGEST)
    return left, 0 if _checks.flag("causal", causal) else right


def _norm(
    operands: _checks.Operands,
    name: str,
    kind: str | None,
    kinds: tuple[str | None, ...],
    width: int,
    parameters: dict[str, Tensor | None],
) -> None:
    _checks.choice(name, kind, kinds)
    for role, parameter in parameters.items():
        if parameter is not None and kind is None:
            raise ValueError(f"{name}_{role} is given; expected None, as {name} is None")
        operands.optional(f"{name}_{role}", parameter, (width,))


def lower(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_k: int | None,
    activation: str | None,
    scale: float | None,
    causal: bool,
    window: tuple[int, int] | None,
    eps: float = 0.0,
    pre_norm: str | None = None,
    pre_norm_weight: Tensor | None = None,
    pre_norm_bias: Tensor | None = None,
    post_norm: str | None = None,
    post_norm_weight: Tensor | None = None,
    inner_residual: bool = False,
    outer_residual: bool = False,
) -> AttentionCall:
    """The defaults are those that make `flash_norm_attention` into `gdpa`."""
    q, offsets = nested.unpack("q", q, "cu_seqlens_q", cu_seqlens_q)
    k, v, key_offsets, max_keys = nested.unpack_keys(k, v, cu_seqlens_k, max_seqlen_k)
    operands = _checks.Operands(q, "q")
    _shapes(operands, q, k, v, offsets, key_offsets)
    width = q.shape[-2] * q.shape[-1]
    affine = {"weight": pre_norm_weight, "bias": pre_norm_bias}
    _norm(operands, "pre_norm", pre_norm, ("layer", "rms", None), width, affine)
    _norm(operands, "post_norm", post_norm, ("rms", None), width, {"weight": post_norm_weight})
    _checks.choice("activation", activation, (*_activations.NAMES, "softmax"))
    is_softmax = activation == "softmax"
    left, right = _window(window, causal)
    has_residual = _checks.flag("inner_residual", inner_residual)
    has_residual |= _checks.flag("outer_residual", outer_residual)
    stays_wide = q.dtype != operands.result_dtype and (has_residual or pre_norm is not None)
    return AttentionCall(
        q.float() if stays_wide else operands.cast(q),
        operands.cast(k),
        operands.cast(v),
        offsets,
        key_offsets,
        pre_norm_weight,
        pre_norm_bias,
        post_norm_weight,
        _checks.activation(None if is_softmax else activation),
        is_softmax,
        q.shape[-1] ** -0.5 if scale is None else _checks.finite("scale", scale),
        left,
        right,
        _max_keys(max_keys, key_offsets),
        _checks.eps(eps),
        pre_norm is not None,
        pre_norm == "layer",
        post_norm is not None,
        inner_residual,
        outer_residual,
        _plan.request,
    )
