"""What the backend did with each norm and each attention that it found."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

# What a user can do about a reason that has these words.
_CURES = {
    "bf16 or fp16": "run the model under torch.autocast, or cast it to bf16 or fp16",
    "multiples of 8": "pad the layer's widths to multiples of 8",
    "multiple of 8": "pad the heads to a multiple of 8, of at most 256",
    "comes in between": "move that write, that change of mode or that call out of the block",
    "in place": "use the operation's form that is not in place",
    "another user": "compute what else is needed from the block's results",
    "as under LoRA": "merge the adapters into the weights once they are trained",
    "added to the scores": "pass a boolean mask",
    "a table for each column": "compute cos and sin in the compiled code, or store them by pair",
    "fallback_random": "turn off that option of Inductor's",
    "freenorm.attention": "leave that option out",
    "selective checkpointing saves": "checkpoint the whole block, or none of it",
    "cannot open": "write it with PyTorch's operators, or call freenorm's function",
    "tensor subclass": "call freenorm's functions or modules, which take DTensors",
    "control flow": "move it out of that region, or call freenorm's function there",
}


@dataclass(frozen=True)
class Decision:
    """`function` names the function that took it, or is None if Inductor did."""

    name: str
    function: str | None
    reason: str
    kind: Literal["norm", "attention", "layer", "graph"] = "norm"

    @property
    def cure(self) -> str | None:
        """What would let it be fused, if anything is known to."""
        cures = (cure for words, cure in _CURES.items() if words in self.reason)
        return None if self.function else next(cures, None)

    def __str__(self) -> str:
        cure = f". To fuse it, {self.cure}" if self.cure else ""
        return f"{self.name}: {self.function or 'left'}: {self.reason}{cure}"


@dataclass(eq=False)
class FusionReport:
    """One decision for each norm and each attention, in each graph that was compiled.

    `layers` has the calls that were fused with neither, such as an MLP whose norm is elsewhere.
    """

    decisions: list[Decision] = field(default_factory=list)
    layers: list[Decision] = field(default_factory=list)

    @property
    def fused(self) -> list[Decision]:
        return [decision for decision in self.decisions if decision.function]

    @property
    def left(self) -> list[Decision]:
        return [decision for decision in self.decisions if not decision.function]

    def __str__(self) -> str:
        def count(kind: str) -> tuple[int, int]:
            own = [it for it in self.decisions if it.kind == kind]
            return sum(it.function is not None for it in own), len(own)

        summary, attentions = "fused {} of {} norms".format(*count("norm")), count("attention")
        summary += ", and {} of {} attentions".format(*attentions) if attentions[1] else ""
        return "\n  ".join([summary, *map(str, self.decisions + self.layers)])


_open_reports: list[FusionReport] = []


@contextmanager
def record_fusions() -> Iterator[FusionReport]:
    """Collects what `torch.compile(backend="freenorm")` decides inside the block, in any thread.

    A model is compiled by its first call, so that call belongs in the block.
    """
    report = FusionReport()
    _open_reports.append(report)
    try:
        yield report
    finally:
        _open_reports.remove(report)


def publish(decisions: Sequence[Decision]) -> None:
    for report in _open_reports:
        for decision in decisions:
            (report.layers if decision.kind == "layer" else report.decisions).append(decision)
