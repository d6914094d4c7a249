"""Lays packed sequences out as dense batches, whose shapes do not depend on the offsets.

Every place that has no row of its own reads a spare row of zeros. So nothing is masked by
multiplication, which would let a NaN through, and no index is out of bounds.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


def _with_spare_row(rows: Tensor) -> Tensor:
    return torch.cat([rows, rows.new_zeros(1, *rows.shape[1:])])


def take_once(rows: Tensor, index: Tensor) -> Tensor:
    """`rows[index]`, where only the spare row's index, `len(rows)`, comes more than once."""
    taken = _with_spare_row(rows).index_select(0, index.flatten())
    return taken.view(*index.shape, *rows.shape[1:])


def take(rows: Tensor, index: Tensor) -> Tensor:
    """`rows[index]` for any index. Its backward pass sorts, where `index_select`'s would race."""
    return _with_spare_row(rows)[index]


def take_small(rows: Tensor, index: Tensor) -> Tensor:
    """`take` for small rows. Its backward pass stays quick however often an index comes."""
    taken = F.embedding(index, _with_spare_row(rows).flatten(1))
    return taken.view(*index.shape, *rows.shape[1:])


class Sequences:
    """Packed sequences, followed by a spare one that is empty."""

    def __init__(self, offsets: Tensor, rows: int) -> None:
        self.count = offsets.shape[0] - 1
        self.rows = rows
        # Offsets on a device cannot be checked, so they are made to rise and to stay in bounds.
        self.starts = offsets.long().clamp(0, rows).cummax(0).values
        self.lengths = F.pad(self.starts[1:] - self.starts[:-1], (0, 1))

    def range(self, end: int) -> Tensor:
        return torch.arange(end, device=self.starts.device)

    def owns_row(self) -> Tensor:
        """`[rows]`, false before the first offset and from the last."""
        row = self.range(self.rows)
        return (row >= self.starts[0]) & (row < self.starts[-1])

    def row_index(self, sequence: Tensor, position: Tensor) -> Tensor:
        """The row at each position of a sequence, and the spare row past its end."""
        is_inside = position < self.lengths[sequence]
        return torch.where(is_inside, self.starts[sequence] + position, self.rows)


class Chunks(NamedTuple):
    """Runs of equally many rows, each from one sequence."""

    sequence: Tensor  # [chunks]. A chunk that is left over has the spare one.
    position: Tensor  # [chunks, size], in the sequence.
    source: Tensor  # [chunks, size], among the packed rows.
    place: Tensor  # [rows], among the rows of all chunks. The inverse of `source`.


def cut(sequences: Sequences) -> Chunks:
    """Chunks longer than the mean length: at most one full and one partial for each sequence.

    Padding to the longest sequence would need its length on the host, and far more memory.
    """
    count = 2 * sequences.count
    size = sequences.rows // max(sequences.count, 1) + 1
    counts = (sequences.lengths + (size - 1)) // size
    ends = counts.cumsum(0)
    firsts = ends - counts

    chunk = sequences.range(count)
    sequence = torch.searchsorted(ends, chunk, right=True).clamp(max=sequences.count)
    position = (chunk - firsts[sequence])[:, None] * size + sequences.range(size)

    row = sequences.range(sequences.rows)
    owner = (torch.searchsorted(sequences.starts, row, right=True) - 1).clamp(min=0)
    place = firsts[owner] * size + row - sequences.starts[owner]
    return Chunks(
        sequence,
        position,
        sequences.row_index(sequence[:, None], position),
        torch.where(sequences.owns_row(), place, count * size),
    )
