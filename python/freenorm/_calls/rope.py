"""Rotary position embeddings: what a caller passes, and the stage that they become."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from freenorm._calls import checks
from freenorm._calls.checks import Operands


class RoPE(NamedTuple):
    """Rotates each query head and each key head, in pairs of columns.

    Attributes:
        cos: `[..., dim // 2]`, with a value for each pair. It may also be `[..., dim]`, with that
            value in both columns of the pair, as `transformers` makes it. Its leading dimensions
            broadcast to those of the input. A matrix may have more rows than the input has tokens.
        sin: Like `cos`.
        positions: int32 or int64, which broadcast to the input's leading dimensions. Each picks a
            row of `cos` and `sin`, which are then matrices. One that is outside them gives NaN.
        interleaved: Pair `j` is the columns `2j` and `2j + 1`, and not `j` and `j + dim // 2`.
        dim: How many of a head's first columns are rotated. The default is all of them.
    """

    cos: Tensor
    sin: Tensor
    positions: Tensor | None = None
    interleaved: bool = False
    dim: int | None = None


def along_tokens(name: str, tensor: Tensor, tokens: Sequence[int], *, is_table: bool) -> Tensor:
    """Makes the entries repeat along `tokens`, which are the input's leading sizes.

    That leaves sizes of 1 only before all the others. A table's last dimension is not counted.
    """
    given = list(tensor.shape)
    if is_table and len(given) == 2:
        length = tokens[-1] if tokens else 1
        tensor = tensor[:length] if given[0] > length else tensor
    sizes = list(tensor.shape[:-1] if is_table else tensor.shape)
    while sizes and sizes[0] == 1:
        sizes, tensor = sizes[1:], tensor[0]
    own = list(tokens[len(tokens) - len(sizes) :])
    if len(sizes) > len(tokens) or any(a != b and a != 1 for a, b in zip(sizes, own, strict=True)):
        what = "leading sizes" if is_table else "sizes"
        raise ValueError(f"{name} has shape {given}; expected {what} that broadcast to {[*tokens]}")
    return tensor if sizes == own else tensor.expand(*own, *tensor.shape[len(own) :])


def _checked_dim(dim: int | None, head_dim: int) -> int:
    if dim is None:
        return head_dim
    if not checks.is_integer(dim):
        raise TypeError(f"rope.dim is {dim!r}; expected an integer")
    if not 0 < dim <= head_dim or dim % 2 != 0:
        raise ValueError(f"rope.dim is {dim}; expected an even number from 2 to {head_dim}")
    return dim


def _checked_tables(operands: Operands, rope: RoPE, dim: int) -> tuple[Tensor, Tensor]:
    """The tables with one column for each pair."""
    cos, sin = rope.cos, rope.sin
    operands.table("rope.cos", cos)
    operands.addend("rope.sin", sin, cos.shape)
    if sin.dtype != cos.dtype:
        raise TypeError(f"rope.sin has dtype {sin.dtype}; expected {cos.dtype}, like rope.cos")
    if (cos.requires_grad or sin.requires_grad) and torch.is_grad_enabled():
        name = "rope.cos" if cos.requires_grad else "rope.sin"
        raise ValueError(f"{name} requires a gradient; expected it detached, as RoPE gives it none")
    if cos.dim() == 0 or (cos.shape[-1] != dim and 2 * cos.shape[-1] != dim):
        raise ValueError(
            f"rope.cos has shape {list(cos.shape)}; expected a last size of {dim // 2} or {dim},"
            f" as {dim} columns are rotated (see rope.dim)"
        )
    if cos.shape[-1] != dim:
        return cos, sin
    if rope.interleaved:
        return cos[..., ::2], sin[..., ::2]
    return cos[..., : dim // 2], sin[..., : dim // 2]


class Rotation(NamedTuple):
    """The defaults stand for no RoPE. See `along_tokens` for the shapes."""

    cos: Tensor | None = None
    sin: Tensor | None = None
    positions: Tensor | None = None
    is_interleaved: bool = False

    @staticmethod
    def checked(operands: Operands, head_dim: int, rope: RoPE) -> "Rotation":
        if not isinstance(rope, RoPE):
            raise TypeError(f"rope is a {type(rope).__name__}; expected a freenorm.RoPE")
        is_interleaved = checks.flag("rope.interleaved", rope.interleaved)
        cos, sin = _checked_tables(operands, rope, _checked_dim(rope.dim, head_dim))
        tokens = operands.x.shape[:-1]
        if rope.positions is None:
            cos = along_tokens("rope.cos", cos, tokens, is_table=True)
            sin = along_tokens("rope.sin", sin, tokens, is_table=True)
            return Rotation(cos, sin, None, is_interleaved)
        operands.indices("rope.positions", rope.positions)
        if cos.dim() != 2 or cos.shape[0] == 0:
            raise ValueError(
                f"rope.cos has shape {list(rope.cos.shape)};"
                " expected a matrix that has rows, as rope.positions is given"
            )
        positions = along_tokens("rope.positions", rope.positions, tokens, is_table=False)
        return Rotation(cos, sin, positions, is_interleaved)

    def _angles(self, table: Tensor, dtype: torch.dtype) -> Tensor:
        """Broadcasts to `[..., heads, pairs]`."""
        if (positions := self.positions) is not None:
            inside = positions.clamp(0, table.shape[0] - 1)
            rows = torch.nn.functional.embedding(inside, table)
            table = torch.where((inside == positions).unsqueeze(-1), rows, torch.nan)
        return table.to(dtype).unsqueeze(-2)

    def apply(self, heads: Tensor, *, undoes: bool = False) -> Tensor:
        if self.cos is None or self.sin is None:
            return heads
        cos, sin = self._angles(self.cos, heads.dtype), self._angles(self.sin, heads.dtype)
        sin, pairs = -sin if undoes else sin, cos.shape[-1]
        axis, sizes = (-1, (pairs, 2)) if self.is_interleaved else (-2, (2, pairs))
        a, b = torch.unflatten(heads[..., : 2 * pairs], -1, sizes).unbind(axis)
        rotated = torch.stack([a * cos - b * sin, b * cos + a * sin], axis).flatten(-2)
        return torch.cat([rotated, heads[..., 2 * pairs :]], -1)


NO_ROTATION = Rotation()
