"""Cuts a call into parts, each with about as many scores as q, k and v have elements.

A pass over all of k then costs no more than a part does, so autograd may make one for each part.
"""

from collections.abc import Iterator

from torch import Tensor

from freenorm._attention import key_padding
from freenorm._attention.layout import Layout
from freenorm._attention.pairs import Part, whole
from freenorm._attention.stages import UNBOUNDED
from freenorm._calls.tracing import is_known

_SHORT_KEYS = 2  # In head sizes. So few keys give at most twice as many scores as q has elements.


def needs_parts(layout: Layout) -> bool:
    """Symbolic sizes that might be large count as large."""
    k, is_dense = layout.attention.k, layout.jagged_keys is None
    keys = k.shape[1] if is_dense else k.shape[0]
    if is_dense and is_known(keys <= _SHORT_KEYS * k.shape[-1]):
        return False
    return not is_known(key_padding.is_few(layout.entries * keys * layout.elements_per_key()))


def _budget(layout: Layout) -> int:
    k = layout.attention.k
    queries = layout.entries * layout.rows * layout.heads * k.shape[-1]
    return max(queries + 2 * k.numel(), key_padding.FEW_ELEMENTS)


def _groups(layout: Layout) -> Iterator[tuple[Tensor | None, int]]:
    """Entries whose keys are padded to one length, and that length. None stands for all entries."""
    attention, keys = layout.attention, layout.jagged_keys
    if keys is None:
        yield None, attention.k.shape[1]
        return
    lengths = keys.lengths[layout.sequence]
    sizes = keys.rows, attention.max_keys, layout.entries * layout.elements_per_key()
    if not key_padding.reads(lengths, *sizes):
        yield None, key_padding.padded_length(lengths, *sizes)
        return
    lengths = lengths.cpu().clamp(min=1)
    octaves = lengths.log2().ceil()  # Within one, padding at most doubles the work.
    for octave in sorted(set(octaves.tolist())):
        (entries,) = (octaves == octave).nonzero(as_tuple=True)
        yield entries.to(layout.sequence.device), int(lengths[entries].max())


def _keys_in_sight(layout: Layout, rows: slice, keys: int) -> slice:
    """The range is never empty. Only in a dense call do all entries have their windows alike."""
    attention, first, end = layout.attention, 0, keys
    if attention.offsets is None and attention.key_offsets is None:
        if attention.left != UNBOUNDED:
            first = max(rows.start + keys - layout.rows - attention.left, 0)
        if attention.right != UNBOUNDED:
            end = min(rows.stop + keys - layout.rows + attention.right, keys)
    return slice(first, max(end, first + 1))


def _slices(count: int, step: int) -> list[slice]:
    step = max(step, 1)
    return [slice(first, first + step) for first in range(0, count, step)]


def cut(layout: Layout) -> Iterator[Part]:
    """Every row of every entry is in one part."""
    if not needs_parts(layout):
        yield whole()
        return
    for group, keys in _groups(layout):
        for_each_key = _budget(layout) // keys
        count = layout.entries if group is None else len(group)
        for entries in _slices(count, for_each_key // layout.elements_per_key()):
            for rows in _slices(layout.rows, for_each_key // layout.heads):
                in_sight = _keys_in_sight(layout, rows, keys)
                yield Part(entries if group is None else group[entries], rows, in_sight)
