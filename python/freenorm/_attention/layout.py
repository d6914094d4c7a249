"""Lays any call out as one dense batch, for PyTorch's operators."""

from functools import reduce

import torch
from torch import Tensor

from freenorm._attention import jagged
from freenorm._attention.call import UNBOUNDED, AttentionCall
from freenorm._attention.key_padding import key_positions


def _sum_into(count: int, index: Tensor, parts: Tensor) -> Tensor:
    """The gradient of `jagged.take` from `count` rows."""
    return parts.new_zeros(count + 1, *parts.shape[1:]).index_add(0, index, parts)[:-1]


class Layout:
    """Each entry of the batch has a dense sequence or a chunk of a packed one, and all its keys."""

    def __init__(self, call: AttentionCall) -> None:
        self._call = call
        self._key_index: Tensor | None = None  # [sequences, keys], among jagged keys.
        self._chunks: jagged.Chunks | None = None
        self.is_token: Tensor | None = None  # [tokens, 1], if q is packed.

        if call.offsets is None:
            from_end = torch.arange(-call.q.shape[1], 0, device=call.q.device)[None]
        else:
            queries = jagged.Sequences(call.offsets, call.q.shape[0])
            self._chunks = jagged.cut(queries)
            self.is_token = queries.owns_row()[:, None]
            from_end = self._chunks.position - queries.lengths[self._chunks.sequence][:, None]
        if call.key_offsets is None:
            key_from_end = torch.arange(-call.k.shape[1], 0, device=call.q.device)
        else:
            keys = jagged.Sequences(call.key_offsets, call.k.shape[0])
            key = key_positions(keys.lengths, keys.rows, call.max_keys, self._elements_per_key())
            self._key_index = keys.row_index(keys.range(keys.count)[:, None], key)
            lengths = keys.lengths[:-1]
            if self._chunks is not None:
                lengths = keys.lengths[self._chunks.sequence]
            key_from_end = key - lengths.view(-1, 1, 1, 1, 1)
        # Broadcasts to the scores, unless every pair counts.
        self.visible = self._visible(from_end, key_from_end)

    def _elements_per_key(self) -> int:
        """Of the scores, the keys and the values, for one key in each entry of the batch."""
        q, k = self._call.q, self._call.k
        if self._chunks is None:
            batch, queries = self._call.batch(), q.shape[1]
        else:
            batch, queries = self._chunks.position.shape
        return batch * (queries * q.shape[-2] + 2 * k.shape[-2] * k.shape[-1])

    def _visible(self, from_end: Tensor, key_from_end: Tensor) -> Tensor | None:
        """The arguments are each query's position, and each key's, less its sequence's length."""
        call = self._call
        conditions = [] if call.key_offsets is None else [key_from_end < 0]
        if call.left != UNBOUNDED or call.right != UNBOUNDED:
            distance = key_from_end - from_end[:, None, None, :, None]
            if call.left != UNBOUNDED:
                conditions.append(distance >= -call.left)
            if call.right != UNBOUNDED:
                conditions.append(distance <= call.right)
        return reduce(torch.logical_and, conditions) if conditions else None

    def queries(self, tokens: Tensor) -> Tensor:
        """From a tensor like q, of any head size, to `[batch, H_k, H / H_k, queries, size]`."""
        if self._chunks is None:
            dense = tokens.expand(self._call.batch(), -1, -1, -1)
        else:
            dense = jagged.take_once(tokens, self._chunks.source)
        batch, rows, heads, size = dense.shape
        key_heads = self._call.k.shape[-2]
        return dense.reshape(batch, rows, key_heads, heads // key_heads, size).movedim(1, 3)

    def like_q(self, queries: Tensor) -> Tensor:
        """The inverse, with zeros in the tokens of no sequence."""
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

    def summed_like_k(self, keys: Tensor) -> Tensor:
        """The gradient of `keys`."""
        tokens = keys.transpose(1, 2)
        if self._chunks is not None:
            tokens = _sum_into(self._call.batch(), self._chunks.sequence, tokens)
        if self._key_index is not None:
            tokens = _sum_into(len(self._call.k), self._key_index.flatten(), tokens.flatten(0, 1))
        return tokens
