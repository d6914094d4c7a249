"""The benchmark's tables: their columns, summaries and legends."""

import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from freenorm._bench.baselines.attention import SOFTMAX_KERNELS

Row = dict[str, float]


class Table(NamedTuple):
    figures: Mapping[str, str]  # Each column's format.
    ratios: tuple[str, ...]
    legend: str
    digits: int = 2  # Of the ratios.
    geometric: bool = False  # The kind of the ratios' mean.
    title: str = "times in us"
    section: str = "cases"  # Where the JSON file keeps the rows.

    @property
    def formats(self) -> dict[str, str]:
        ratios = {ratio: f"{max(9, len(ratio) + 1)}.{self.digits}f" for ratio in self.ratios}
        return {**self.figures, **ratios}

    def header(self) -> str:
        return "".join(name.rjust(len(format(0, spec))) for name, spec in self.formats.items())

    def line(self, row: Row) -> str:
        cells = [
            format(row[name], spec) if name in row else " " * len(format(0, spec))
            for name, spec in self.formats.items()
        ]
        return "".join(cells).rstrip()

    def summary(self, rows: Sequence[Row]) -> str:
        mean = statistics.geometric_mean if self.geometric else statistics.fmean
        spec = f".{self.digits}f"
        cells = [
            f"{ratio} {mean(values):{spec}} (worst {min(values):{spec}})"
            for ratio in self.ratios
            if (values := [row[ratio] for row in rows if ratio in row])
        ]
        return f"{'geometric ' * self.geometric}mean of {len(rows)}: {', '.join(cells)}"


TIMES = Table(
    dict.fromkeys(("matmul", "norm", "eager", "compiled", "floor", "freenorm"), "9.1f"),
    ("speedup", "hidden", "of_floor", "vs_compiled"),
    """
matmul       the GEMMs alone; for a training step, their backward passes too
floor        the larger of matmul and the least bytes at copy bandwidth
speedup      unfused / freenorm; unfused is the least of eager, compiled and matmul + norm
hidden       (unfused - freenorm) / norm: the share of the norm's time that fusion removed
of_floor     floor / freenorm
vs_compiled  compiled / freenorm, for a training step""",
)
ATTENTION_TIMES = Table(
    dict.fromkeys(("triton", "eager", "compiled", "floor", "freenorm"), "9.1f"),
    ("speedup", "of_floor", "vs_triton"),
    """
Shapes are batch x most queries x heads. There are 128 keys, and a head has 128 columns.
triton       a tuned Triton GDPA alone; eager and compiled add the norms and residuals around it
floor        q, k and v read and the output written once, at copy bandwidth; a training step also
             reads q, k, v and the output's gradient, and writes three gradients
speedup      the lesser of eager and compiled, over freenorm
of_floor     floor / freenorm
vs_triton    triton / freenorm: at 1 or above, the whole call costs no more than GDPA alone""",
)
LONG_ATTENTION_TIMES = Table(
    dict.fromkeys((*SOFTMAX_KERNELS, "triton", "freenorm"), "9.1f") | {"tflops": "8.0f"},
    ("speedup",),
    """
Shapes are batch x most queries x keys x heads. A head has 128 columns. Each baseline is compiled
with any norms and residuals around it.
cudnn, flash  scaled_dot_product_attention, held to that back end
flex          FlexAttention
triton        the fastest of several tuned Triton kernels, for an elementwise activation
tflops        freenorm's TFLOP/s, over the pairs that are not masked; a training step counts as 3.5
              forward passes
speedup       the fastest baseline, over freenorm""",
    geometric=True,
)
BYTES = Table(
    dict.fromkeys(("compiled", "freenorm"), "15,"),
    ("vs_compiled",),
    """
Each saved storage counts once, those of the inputs and the weights too.
vs_compiled  compiled / freenorm: at 1 or above, freenorm saves no more than torch.compile""",
    digits=4,  # Enough to show one more statistic for each row.
    title="bytes saved for the backward pass",
    section="saved_bytes",
)
PEAKS = BYTES._replace(
    legend="""
The output and the gradients count. The inputs and the output's gradient do not.
vs_compiled  compiled / freenorm""",
    digits=2,
    title="peak bytes of a step",
    section="peak_bytes",
)
