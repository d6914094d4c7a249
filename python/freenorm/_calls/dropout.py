"""Dropout whose mask is a function of a seed, as include/freenorm/dropout.h defines it."""

import struct
from math import prod
from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from freenorm._calls.tracing import is_transformed

Seed = Annotated[Tensor, "one int64, from which a whole call's mask is made"]

_INT64 = torch.iinfo(torch.int64)
_WORD = 0xFFFFFFFF
_ROUNDS, _MULTIPLIERS, _KEY_STEPS = 10, (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)
_COLUMNS = 8  # The columns that share one call of the generator.


def draw_seed(device: torch.device) -> Tensor:
    """Checkpointing, CUDA graphs, `vmap` and the compiler all know how to treat this operator."""
    return torch.randint(_INT64.min, _INT64.max, (1,), dtype=torch.int64, device=device)


def philox(counter: list[Tensor], key: Tensor) -> list[Tensor]:
    """Philox4x32-10. Each word is the low half of an int64, and a product may wrap around."""
    keys = key & _WORD, key >> 32 & _WORD
    for index in range(_ROUNDS):
        first, second = counter[0] * _MULTIPLIERS[0], counter[2] * _MULTIPLIERS[1]
        counter = [
            (second >> 32 ^ counter[1] ^ (keys[0] + index * _KEY_STEPS[0])) & _WORD,
            second & _WORD,
            (first >> 32 ^ counter[3] ^ (keys[1] + index * _KEY_STEPS[1])) & _WORD,
            first & _WORD,
        ]
    return counter


class Dropout(NamedTuple):
    """A call draws its seed only as it runs, so that planning it uses no random number."""

    rate: float = 0.0
    seed: Seed | None = None

    def threshold(self) -> int:
        """An element is kept if its 16-bit number is at least this."""
        (rate,) = struct.unpack("f", struct.pack("f", self.rate))  # The kernels have it in fp32.
        return round(float(rate) * 65536)

    def is_kept(self, shape: torch.Size) -> Tensor:
        """The mask, whose rows are all the leading dimensions of `shape`."""
        assert self.seed is not None
        threshold, width, device = self.threshold(), shape[-1], self.seed.device
        runs = torch.arange(-(-width // _COLUMNS), device=device)
        rows = torch.arange(prod(shape[:-1]), device=device)[:, None]
        zero = torch.zeros_like(self.seed)
        words = philox([runs, rows, zero, zero], self.seed)
        kept = [half >= threshold for word in words for half in (word & 0xFFFF, word >> 16)]
        return torch.stack(kept, -1).flatten(1)[:, :width].reshape(shape)

    def kept_factor(self) -> float:
        return 1 / (1 - self.rate) if self.rate < 1 else 0.0

    def apply(self, rows: Tensor) -> Tensor:
        """`rows` are in fp32 or fp64. `_ops/dropout.py` defines the operator."""
        if self.rate == 0:
            return rows
        operator = torch.ops.freenorm._dropout.default
        if is_transformed():  # These cannot use the operator's derivative, so they keep the mask.
            ones = torch.ones(rows.shape, dtype=rows.dtype, device=rows.device)
            factors: Tensor = operator(ones, self.rate, self.seed)
            return rows * factors
        dropped: Tensor = operator(rows, self.rate, self.seed)
        return dropped
