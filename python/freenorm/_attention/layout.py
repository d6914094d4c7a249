"""Lays the queries of any call out as one dense batch, for PyTorch's operators."""

import torch
from torch import Tensor

from freenorm._attention import jagged
from freenorm._attention.stages import Attention


class Layout:
    """Each entry of the batch has a dense sequence, or a chunk of a packed one."""

    def __init__(self, q: Tensor, attention: Attention) -> None:
        self.attention, self.heads = attention, q.shape[-2]
        self._chunks: jagged.Chunks | None = None
        self.is_token: Tensor | None = None  # [tokens, 1], if q is packed.
        self.jagged_keys: jagged.Sequences | None = None

        # `from_end` is each query's position less the length of its sequence, as [entries, rows].
        if attention.offsets is None:
            self.sequence = torch.arange(attention.batch(), device=q.device)
            self.from_end = torch.arange(-q.shape[1], 0, device=q.device)[None]
        else:
            queries = jagged.Sequences(attention.offsets, q.shape[0])
            self._chunks = jagged.cut(queries)
            self.is_token, self.sequence = queries.owns_row()[:, None], self._chunks.sequence
            self.from_end = self._chunks.position - queries.lengths[self.sequence][:, None]
        self.entries, self.rows = self.sequence.shape[0], self.from_end.shape[1]
        if attention.key_offsets is not None:
            self.jagged_keys = jagged.Sequences(attention.key_offsets, attention.k.shape[0])

    def elements_per_key(self) -> int:
        """Of the scores, the keys and the values, for one key in one entry."""
        key_heads, size = self.attention.k.shape[-2:]
        return self.rows * self.heads + 2 * key_heads * size

    def queries(self, tokens: Tensor) -> Tensor:
        """From a tensor like q, of any head size, to `[entries, H_k, H / H_k, rows, size]`."""
        if self._chunks is None:
            dense = tokens.expand(self.entries, -1, -1, -1)
        else:
            dense = jagged.take_once(tokens, self._chunks.source)
        entries, rows, heads, size = dense.shape
        key_heads = self.attention.k.shape[-2]
        return dense.reshape(entries, rows, key_heads, heads // key_heads, size).movedim(1, 3)

    def like_q(self, queries: Tensor) -> Tensor:
        """Undoes `queries`, with zeros in the tokens of no sequence."""
        dense = queries.movedim(3, 1).flatten(2, 3)
        if self._chunks is None:
            return dense
        return jagged.take_once(dense.flatten(0, 1), self._chunks.place)
