"""Lays any call out as one dense batch, for PyTorch's operators."""

from functools import reduce

import torch
from torch import Tensor

from freenorm._attention import dropout, jagged
from freenorm._attention.key_padding import key_positions
from freenorm._attention.stages import UNBOUNDED, Attention


class Layout:
    """Each entry of the batch has a dense sequence or a chunk of a packed one, and all its keys."""

    def __init__(self, q: Tensor, attention: Attention) -> None:
        self._q, self._attention = q, attention
        self._key_index: Tensor | None = None  # [sequences, keys], among jagged keys.
        self._chunks: jagged.Chunks | None = None
        self.is_token: Tensor | None = None  # [tokens, 1], if q is packed.

        if attention.offsets is None:
            from_end = torch.arange(-q.shape[1], 0, device=q.device)[None]
        else:
            queries = jagged.Sequences(attention.offsets, q.shape[0])
            self._chunks = jagged.cut(queries)
            self.is_token = queries.owns_row()[:, None]
            from_end = self._chunks.position - queries.lengths[self._chunks.sequence][:, None]
        if attention.key_offsets is None:
            key_from_end = torch.arange(-attention.k.shape[1], 0, device=q.device)
        else:
            keys = jagged.Sequences(attention.key_offsets, attention.k.shape[0])
            key = key_positions(
                keys.lengths, keys.rows, attention.max_keys, self._elements_per_key()
            )
            self._key_index = keys.row_index(keys.range(keys.count)[:, None], key)
            lengths = keys.lengths[:-1]
            if self._chunks is not None:
                lengths = keys.lengths[self._chunks.sequence]
            key_from_end = key - lengths.view(-1, 1, 1, 1, 1)
        # Each query's position, and each key's, less the length of its sequence.
        self._query, self._key = from_end[:, None, None, :, None], key_from_end
        self.visible = self._visible()  # Broadcasts to the scores, unless every pair counts.

    def _elements_per_key(self) -> int:
        """Of the scores, the keys and the values, for one key in each entry of the batch."""
        q, k = self._q, self._attention.k
        if self._chunks is None:
            batch, queries = self._attention.batch(), q.shape[1]
        else:
            batch, queries = self._chunks.position.shape
        return batch * (queries * q.shape[-2] + 2 * k.shape[-2] * k.shape[-1])

    def _grouped(self, by_head: Tensor) -> Tensor:
        """Splits the second dimension, which may be broadcast, as the scores have it."""
        groups = 1 if by_head.shape[1] == 1 else self._attention.k.shape[-2]
        return by_head.reshape(
            by_head.shape[0], groups, by_head.shape[1] // groups, *by_head.shape[2:]
        )

    def _visible(self) -> Tensor | None:
        attention = self._attention
        conditions = [] if attention.key_offsets is None else [self._key < 0]
        if attention.mask is not None:
            conditions.append(self._grouped(attention.mask))
        if attention.left != UNBOUNDED or attention.right != UNBOUNDED:
            distance = self._key - self._query
            if attention.left != UNBOUNDED:
                conditions.append(distance >= -attention.left)
            if attention.right != UNBOUNDED:
                conditions.append(distance <= attention.right)
        return reduce(torch.logical_and, conditions) if conditions else None

    def is_kept(self) -> Tensor:
        """Dropout's mask, which has the shape of the scores."""
        q, attention = self._q, self._attention
        if attention.offsets is None or self._chunks is None:
            token = torch.arange(attention.batch(), device=q.device) * q.shape[1]
        else:
            token = attention.offsets.long()[self._chunks.sequence]
        head = self._grouped(torch.arange(q.shape[-2], device=q.device).view(1, -1, 1, 1))
        indices = head, self._query.long(), token.view(-1, 1, 1, 1, 1), self._key.long()
        kept: Tensor = dropout.is_kept(*indices, attention.dropout)
        return kept

    def queries(self, tokens: Tensor) -> Tensor:
        """From a tensor like q, of any head size, to `[batch, H_k, H / H_k, queries, size]`."""
        if self._chunks is None:
            dense = tokens.expand(self._attention.batch(), -1, -1, -1)
        else:
            dense = jagged.take_once(tokens, self._chunks.source)
        batch, rows, heads, size = dense.shape
        key_heads = self._attention.k.shape[-2]
        return dense.reshape(batch, rows, key_heads, heads // key_heads, size).movedim(1, 3)

    def like_q(self, queries: Tensor) -> Tensor:
        """Undoes `queries`, with zeros in the tokens of no sequence."""
        dense = queries.movedim(3, 1).flatten(2, 3)
        if self._chunks is None:
            return dense
        return jagged.take_once(dense.flatten(0, 1), self._chunks.place)

    def keys(self, tokens: Tensor) -> Tensor:
        """From a tensor like k to `[batch, H_k, keys, D]`."""
        if self._key_index is not None:
            tokens = jagged.take_once(tokens, self._key_index)
        if self._chunks is not None:
            tokens = jagged.take(tokens, self._chunks.sequence)
        return tokens.transpose(1, 2)
