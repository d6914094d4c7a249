"""The stage that splits projections into heads, and gives queries and keys a norm and RoPE."""

from collections.abc import Sequence
from typing import NamedTuple, TypedDict

import torch
from torch import Tensor

from freenorm._calls import checks
from freenorm._calls.checks import NormKind, Operands
from freenorm._calls.rope import NO_ROTATION, RoPE, Rotation
from freenorm._calls.stages import NO_NORM, Linears, Norm

MAX_HEAD_DIM = 4096  # As in include/freenorm/heads.h.


class QKNorm(NamedTuple):
    """A norm over each query head and each key head.

    Attributes:
        kind: `"rms"` or `"layer"`.
        q_weight: `[head_dim]`, the gain of every query head.
        k_weight: `[head_dim]`, the gain of every key head.
        q_bias: `[head_dim]`, added after the gain.
        k_bias: Likewise.
        eps: Added to the variance, or to the mean square.
        zero_centered: Each gain is `1 + weight`, added in fp32.
    """

    kind: NormKind
    q_weight: Tensor | None = None
    k_weight: Tensor | None = None
    q_bias: Tensor | None = None
    k_bias: Tensor | None = None
    eps: float = 1e-5
    zero_centered: bool = False


class HeadOptions(TypedDict, total=False):
    qk_norm: QKNorm | None
    rope: RoPE | None


def checked_sizes(head_dim: object, num_heads: object) -> tuple[int, tuple[int, int] | None]:
    if not checks.is_integer(head_dim):
        raise TypeError(f"head_dim is {head_dim!r}; expected an integer")
    size = int(head_dim)  # type: ignore[call-overload]
    if not 0 < size <= MAX_HEAD_DIM or size % 2 != 0:
        raise ValueError(f"head_dim is {size}; expected an even number from 2 to {MAX_HEAD_DIM}")
    if num_heads is None:
        return size, None
    if not (
        isinstance(num_heads, (tuple, list))
        and len(num_heads) == 2
        and all(checks.is_integer(each) for each in num_heads)
    ):
        raise TypeError(f"num_heads is {num_heads!r}; expected (query heads, key heads)")
    return size, (int(num_heads[0]), int(num_heads[1]))


def require_no_heads(num_heads: object, qk_norm: object, rope: object) -> None:
    if num_heads is not None or qk_norm is not None or rope is not None:
        for name, value in (("num_heads", num_heads), ("qk_norm", qk_norm), ("rope", rope)):
            checks.require_absent(name, value, "head_dim is None")


def _checked_counts(
    name: str, weights: Sequence[Tensor], size: int, joined: tuple[int, int] | None
) -> tuple[int, int]:
    """The numbers of query heads and of key heads."""
    most = 3 if joined is None else 1
    if len(weights) > most:
        expected = "at most 3, for q, k and v" if joined is None else "1, as num_heads is given"
        raise ValueError(f"{name} has {len(weights)} entries; expected {expected}")
    for index, weight in enumerate(weights):
        if weight.shape[0] % size != 0:
            raise ValueError(
                f"{name}{f'[{index}]' * (len(weights) > 1)} has shape {list(weight.shape)};"
                f" expected its rows to be a multiple of head_dim, which is {size}"
            )
    counts = [weight.shape[0] // size for weight in weights]
    if joined is None:
        queries, keys = counts[0], counts[1] if len(counts) > 1 else 0
        if queries + keys == 0:
            raise ValueError(f"{name} has no rows for queries or keys; expected at least one head")
        return queries, keys
    queries, keys = joined
    if queries < 0 or keys < 0 or not 0 < queries + keys <= counts[0]:
        raise ValueError(
            f"num_heads is {joined}; expected counts that are not negative,"
            f" with a sum from 1 to the {counts[0]} heads of {name}"
        )
    return queries, keys


def _checked_norms(operands: Operands, size: int, norm: QKNorm | None) -> tuple[Norm, Norm]:
    if norm is None:
        return NO_NORM, NO_NORM
    if not isinstance(norm, QKNorm):
        raise TypeError(f"qk_norm is a {type(norm).__name__}; expected a freenorm.QKNorm")
    checks.choice("qk_norm.kind", norm.kind, ("rms", "layer"))
    eps = checks.eps(norm.eps, "qk_norm.eps")
    zero_centered = checks.flag("qk_norm.zero_centered", norm.zero_centered)

    def checked(weight: Tensor | None, bias: Tensor | None, pattern: str) -> Norm:
        return Norm.checked(
            operands,
            size,
            norm.kind,
            weight,
            bias,
            eps,
            zero_centered=zero_centered,
            pattern=pattern,
            why_shared="all heads share it",
        )

    return (
        checked(norm.q_weight, norm.q_bias, "qk_norm.q_%s"),
        checked(norm.k_weight, norm.k_bias, "qk_norm.k_%s"),
    )


class HeadTransform(NamedTuple):
    """`rotation(norm(head))` for each query head and key head. Values stay as they are."""

    size: int
    query_heads: int
    key_heads: int
    is_joined: bool  # One weight has the queries, the keys and the values.
    query_norm: Norm = NO_NORM
    key_norm: Norm = NO_NORM  # It differs from the queries' only in its affine.
    rotation: Rotation = NO_ROTATION

    @staticmethod
    def checked(
        operands: Operands,
        linears: Linears,
        head_dim: int,
        num_heads: tuple[int, int] | None,
        qk_norm: QKNorm | None,
        rope: RoPE | None,
        name: str = "weight",
    ) -> "HeadTransform":
        """`name` is that of the argument which has the weights."""
        size, joined = checked_sizes(head_dim, num_heads)
        queries, keys = _checked_counts(name, linears.weights, size, joined)
        query_norm, key_norm = _checked_norms(operands, size, qk_norm)
        rotation = NO_ROTATION if rope is None else Rotation.checked(operands, size, rope)
        return HeadTransform(
            size, queries, keys, joined is not None, query_norm, key_norm, rotation
        )

    def has_norm(self) -> bool:
        return self.query_norm.is_present

    def only_splits(self) -> bool:
        return not self.has_norm() and self.rotation.cos is None

    def norms(self) -> tuple[Norm, Norm]:
        return self.query_norm, self.key_norm

    def counts(self, linears: Linears) -> list[int]:
        """The heads of each result."""
        counts = [weight.shape[0] // self.size for weight in linears.weights]
        if not self.is_joined:
            return counts
        return [self.query_heads, self.key_heads, counts[0] - self.query_heads - self.key_heads]

    def split(self, linears: Linears, products: Sequence[Tensor]) -> list[Tensor]:
        """The queries, and any keys and values, as `[..., heads, size]`."""
        heads = [torch.unflatten(it, -1, (it.shape[-1] // self.size, self.size)) for it in products]
        return list(torch.split(heads[0], self.counts(linears), -2)) if self.is_joined else heads

    def apply(self, parts: Sequence[Tensor]) -> list[Tensor]:
        pairs = zip(self.norms(), parts, strict=False)
        return [*(self.rotation.apply(norm.apply(heads)) for norm, heads in pairs), *parts[2:]]
