"""The races that racecheck reports although their two accesses are ordered.

It credits an arrival at a barrier only to the lane that makes it, and takes atomic loads and stores
for plain ones.
"""

import re
from typing import NamedTuple


class FalseReport(NamedTuple):
    """`steps`, `one` and `other` are patterns, for the start of a step's name and for two sites.

    A report names the innermost function, and so often not the kernel. The steps of the kernel tour
    stand for that.
    """

    kernels: str
    steps: str
    one: str
    other: str
    reason: str

    def covers(self, step: str, sites: tuple[str, str]) -> bool:
        return re.match(self.steps, step) is not None and any(
            re.search(self.one, one) and re.search(self.other, other)
            for one, other in (sites, sites[::-1])
        )


def _without_a_line(kernel: str) -> str:
    """The sanitizer finds no source line for some instructions, and for a few not even a name."""
    return rf"^{kernel}.* at \+0x|^$"


_ATTENTION = "short_|long_|norms_apart|fp32_stream|decode_attention"
_GEMMS = f"(?!{_ATTENTION}|portable_)"
_IN_CLUSTERS = "cluster|lazy|block_in_a_cluster|short_cluster|short_kv_blocks|long_cluster"
_LONG_KV = "long_|short_kv_blocks|decode_attention"

_ATOMIC = "Both accesses are atomic, and a tag in the message marks its round."
_FILLED = "The warp that writes syncs, and then one lane arrives at the barrier that readers await."
_EMPTIED = "One lane of a warp that has read arrives at the barrier that the writer awaits."

FALSE_REPORTS = (
    FalseReport(
        "The row exchange in a cluster",
        _IN_CLUSTERS,
        "^__cuda_atomic_store",
        "^__cuda_atomic_load",
        _ATOMIC,
    ),
    FalseReport(
        "The row exchange of attention's forward kernels in a cluster",
        _IN_CLUSTERS,
        _without_a_line("(short|long)_attention_forward"),
        _without_a_line("(short|long)_attention_forward"),
        _ATOMIC,
    ),
    FalseReport(
        "A GEMM's column terms",
        _GEMMS,
        r"column_vector\.cuh",
        rf"column_vector\.cuh|{_without_a_line('(gemm_kernel|ColumnVector)')}",
        _FILLED,
    ),
    FalseReport(
        "The block GEMM's dropout mask, and its boundary between samples",
        "block_",
        _without_a_line("gemm_kernel<Block"),
        r"dropout_mask\.cuh|sample_columns\.cuh",
        _FILLED,
    ),
    FalseReport(
        "The decode GEMM's moments",
        "decode$|decoded_gate",
        r"^RegisterNorm.*::measure",
        r"^RegisterNorm.*::merge_slices",
        "The warp syncs and fences the cluster, and then arrives at `published`.",
    ),
    FalseReport(
        "The work that a GEMM's or attention's scheduler posts",
        "(?!portable_)",
        r"^WorkPipeline.*::post",
        rf"^WorkPipeline.*::read|{_without_a_line('short_attention_forward')}",
        _EMPTIED,
    ),
    FalseReport(
        "The tile infos of attention's forward kernels",
        _ATTENTION,
        rf"^QueryPipeline.*::load|QueryPipeline.*::close|{_without_a_line('short_attention_forward')}",
        r"^Lookahead.*::read",
        _EMPTIED,
    ),
    FalseReport(
        "The long-KV forward kernel's descriptions of KV blocks",
        _LONG_KV,
        r"^LongForwardProducer.*::load_kv",
        rf"^ForwardConsumer.*::finish_probs|{_without_a_line('long_attention_forward')}",
        _EMPTIED,
    ),
    FalseReport(
        "Softmax's terms in the long-KV backward kernel",
        _LONG_KV,
        r"^ColumnVector<64>::set",
        r"^ColumnVector<64>::read",
        _FILLED,
    ),
    FalseReport(
        "The rows that the short-KV backward kernel zeroes",
        "short_|fp32_stream",
        r"^RowPreparer.*::clear_rows_from",
        r"copy_sm75\.hpp",
        _FILLED,
    ),
    FalseReport(
        "The short-KV backward kernel's scalings",
        "short_|fp32_stream",
        r"^RowPreparer.*::prepare",
        r"^RowFinisher.*::read_queries",
        _FILLED,
    ),
)
