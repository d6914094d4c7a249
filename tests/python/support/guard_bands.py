"""Surrounds tensors with poisoned bands, which show a write outside them and spoil a read."""

from contextlib import contextmanager
from math import prod

import torch

BAND_BYTES = 1 << 14  # A multiple of the allocator's alignment, which a tensor so keeps.
POISON = 0xFF  # A NaN in every dtype, and not the one that arithmetic gives.


def bytes_of(tensor):
    """Its whole storage."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


class GuardBands:
    def __init__(self, device):
        self._device = device
        self._buffers = []
        self._snapshots = []

    def _allocate(self, size):
        buffer = torch.full([size + 2 * BAND_BYTES], POISON, dtype=torch.uint8, device=self._device)
        self._buffers.append(buffer)
        return buffer

    def _inside(self, buffer, dtype, offset, *shape_and_strides):
        """Not a view, since autograd treats an operator's result differently if it is one."""
        tensor = torch.empty(0, dtype=dtype, device=self._device)
        start = BAND_BYTES // dtype.itemsize + offset
        return tensor.set_(buffer.untyped_storage(), start, *shape_and_strides)

    def input(self, tensor):
        """A copy with the same strides and alignment, which must not change."""
        stored = bytes_of(tensor)
        buffer = self._allocate(len(stored))
        buffer[BAND_BYTES:-BAND_BYTES] = stored
        self._snapshots.append((buffer[BAND_BYTES:-BAND_BYTES], stored))
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        return self._inside(buffer, tensor.dtype, *layout)

    @contextmanager
    def around_allocations(self):
        """Guards and poisons whatever `new_empty` gives, in any thread.

        The GPU's operators get every result, copy and workspace from that operator.
        """

        def new_empty(like, size, dtype=None, **_):
            dtype = dtype or like.dtype
            return self._inside(self._allocate(prod(size) * dtype.itemsize), dtype, 0, size)

        with torch.library._scoped_library("aten", "IMPL") as library:
            library.impl("new_empty", new_empty, self._device.upper())
            yield

    def holds(self, tensor):
        address = tensor.untyped_storage().data_ptr()
        return any(buffer.data_ptr() == address for buffer in self._buffers)

    def assert_intact(self):
        bands = [band for each in self._buffers for band in (each[:BAND_BYTES], each[-BAND_BYTES:])]
        is_hit = (torch.stack(bands) != POISON).any(dim=1).view(-1, 2).tolist()
        hits = [
            f"{side} {len(buffer) - 2 * BAND_BYTES} bytes"
            for buffer, sides in zip(self._buffers, is_hit, strict=True)
            for side, was_written in zip(("before", "after"), sides, strict=True)
            if was_written
        ]
        assert not hits, f"something wrote {', '.join(hits)}"
        now, before = map(torch.cat, zip(*self._snapshots, strict=True))
        assert torch.equal(now, before), "an input was modified"
