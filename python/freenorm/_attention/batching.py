"""Makes one attention call of a batch under `vmap`, with the sequences of all its samples."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from freenorm._ops.batching import Arguments, Merger


class _Side:
    """Joins the samples of the queries, or those of the keys and the values."""

    def __init__(self, tokens: Tensor, offsets: Tensor | None) -> None:
        self._shape = tokens.shape[:2]
        self._order: Tensor | None = None
        self.offsets: Tensor | None = None
        if offsets is not None:
            # Offsets cannot skip rows, so those that lie in no sequence move to the very end.
            row = torch.arange(tokens.shape[1], device=offsets.device)
            is_padding = (row < offsets[:, :1]) | (row >= offsets[:, -1:])
            self._order = is_padding.flatten().argsort(stable=True)
            self.offsets = F.pad(offsets.diff().flatten().cumsum(0), (1, 0))

    def joined(self, tokens: Tensor) -> Tensor:
        tokens = tokens.flatten(0, 1)
        return tokens if self._order is None else tokens.index_select(0, self._order)

    def by_sample(self, tokens: Tensor) -> Tensor:
        """Undoes `joined`."""
        if self._order is not None:
            tokens = tokens.index_select(0, self._order.argsort())
        return tokens.view(*self._shape, *tokens.shape[1:])


class Sequences(Merger):
    names = ("x", *(f"link_attention_{name}" for name in ("k", "v", "offsets", "key_offsets")))

    def takes(self, arguments: Arguments) -> bool:
        """A sequence's place in the call decides its part of a mask, and its dropout."""
        return all(arguments[f"link_attention_{name}"] is None for name in ("mask", "dropout_seed"))

    def run(self, operator: Callable[..., Any], arguments: Arguments) -> Any:
        q, k, v, offsets, key_offsets = (arguments[name] for name in self.names)
        queries, keys = _Side(q, offsets), _Side(k, key_offsets)
        joined = (queries.joined(q), keys.joined(k), keys.joined(v), queries.offsets, keys.offsets)
        (output,) = operator(*(arguments | dict(zip(self.names, joined, strict=True))).values())
        return [queries.by_sample(output)]
