"""Attends a layout's queries to their keys, all at once or a part of them."""

from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from freenorm._attention import dropout, jagged
from freenorm._attention.key_padding import key_positions
from freenorm._attention.layout import Layout
from freenorm._attention.stages import UNBOUNDED
from freenorm._calls.activations import ACTIVATIONS

_ALL = slice(None)


class Part(NamedTuple):
    """Some rows of some entries, and a range that has every key which they can see."""

    entries: slice | Tensor
    rows: slice
    keys: slice

    def of_queries(self) -> tuple[slice | Tensor, ...]:
        """Its index in a tensor that `Layout.queries` has arranged."""
        return self.entries, _ALL, _ALL, self.rows


def whole() -> Part:
    return Part(_ALL, _ALL, _ALL)


def select(condition: Tensor | None, tensor: Tensor, otherwise: float = 0) -> Tensor:
    return tensor if condition is None else torch.where(condition, tensor, otherwise)


def _product(by_query: Tensor, matrices: Tensor) -> Tensor:
    """`by_query @ matrices`, in which the heads of a group share a matrix without copying it."""
    return torch.einsum("bhgqi,bhij->bhgqj", by_query, matrices)


def _softmax(scores: Tensor, visible: Tensor | None) -> Tensor:
    if visible is None:
        return scores.softmax(-1)
    # A row of nothing but -inf would give NaNs.
    scores = select(visible.any(-1, keepdim=True), select(visible, scores, -torch.inf))
    return select(visible, scores.softmax(-1))


class Pairs:
    """Its tensors broadcast to the scores, which are `[entries, H_k, H / H_k, rows, keys]`."""

    def __init__(self, layout: Layout, part: Part) -> None:
        attention, device, keys = layout.attention, layout.sequence.device, layout.jagged_keys
        self._layout, self._attention, self._part = layout, attention, part
        self._sequence = layout.sequence[part.entries]
        # `_query` and `_key` are positions, less the length of their sequence.
        self._query = self._cut(layout.from_end[:, None, None, :, None])
        if keys is None:
            self._key = torch.arange(-attention.k.shape[1], 0, device=device)[part.keys]
            return
        if part.keys.stop is None:
            elements = layout.entries * layout.elements_per_key()
            key = key_positions(keys.lengths, keys.rows, attention.max_keys, elements)
        else:
            key = torch.arange(part.keys.start, part.keys.stop, device=device)
        self._key_index = keys.row_index(self._sequence[:, None], key)
        self._key = key - keys.lengths[self._sequence].view(-1, 1, 1, 1, 1)

    def attended(self, queries: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """`queries` are those of the part, and `k` and `v` are those of the whole call."""
        attention, scores, visible = self._attention, self._scores(queries, k), self._visible()
        if attention.is_softmax:
            probs = _softmax(scores, visible)
        else:  # Every activation is zero at zero.
            probs = ACTIVATIONS[attention.activation].forward(select(visible, scores))
        if attention.dropout.rate > 0:
            probs = probs * self._is_kept() * attention.dropout.kept_factor()
        return _product(probs, self._keys(v))

    def log_sums(self, queries: Tensor, k: Tensor, _: Tensor) -> Tensor:
        scores = select(self._visible(), self._scores(queries, k), -torch.inf)
        return scores.logsumexp(-1, keepdim=True)

    def _scores(self, queries: Tensor, k: Tensor) -> Tensor:
        return _product(queries, self._keys(k).mT) * self._attention.scale

    def _keys(self, tokens: Tensor) -> Tensor:
        """From a tensor like k to `[entries, H_k, keys, D]`."""
        if self._attention.key_offsets is not None:
            tokens = jagged.take_small(tokens, self._key_index)
        elif self._attention.offsets is not None:
            tokens = jagged.take(tokens, self._sequence)
        else:
            tokens = tokens[self._part.entries, self._part.keys]
        return tokens.transpose(1, 2)

    def _cut(self, tensor: Tensor) -> Tensor:
        """The part's share of a tensor that broadcasts to all the scores."""
        entries, rows, keys = (
            _ALL if tensor.shape[dimension] == 1 else index
            for dimension, index in zip((0, 3, 4), self._part, strict=True)
        )
        return tensor[entries, :, :, rows, keys]

    def _grouped(self, by_head: Tensor) -> Tensor:
        """Splits the second dimension, which may be broadcast, as the scores have it."""
        groups = 1 if by_head.shape[1] == 1 else self._attention.k.shape[-2]
        return by_head.reshape(
            by_head.shape[0], groups, by_head.shape[1] // groups, *by_head.shape[2:]
        )

    def _visible(self) -> Tensor | None:
        """It is None if every pair counts."""
        attention = self._attention
        conditions = [] if attention.key_offsets is None else [self._key < 0]
        if attention.mask is not None:
            conditions.append(self._cut(self._grouped(attention.mask)))
        if attention.left != UNBOUNDED:
            conditions.append(self._key >= self._query - attention.left)
        if attention.right != UNBOUNDED:
            conditions.append(self._key <= self._query + attention.right)
        return reduce(torch.logical_and, conditions) if conditions else None

    def _is_kept(self) -> Tensor:
        """Dropout's mask."""
        layout, attention, sequence = self._layout, self._attention, self._sequence
        offsets = attention.offsets
        token = sequence * layout.rows if offsets is None else offsets.long()[sequence]
        head = self._grouped(torch.arange(layout.heads, device=token.device).view(1, -1, 1, 1))
        indices = head, self._query.long(), token.view(-1, 1, 1, 1, 1), self._key.long()
        kept: Tensor = dropout.is_kept(*indices, attention.dropout)
        return kept
