"""What the backend did with each norm that it found."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field


@dataclass(frozen=True)
class NormDecision:
    """`function` names the function that took the norm, or is None if Inductor did."""

    name: str
    function: str | None
    reason: str

    def __str__(self) -> str:
        return f"{self.name}: {self.function or 'left'}: {self.reason}"


@dataclass(eq=False)
class FusionReport:
    """One decision for each norm in each graph that was compiled."""

    decisions: list[NormDecision] = field(default_factory=list)

    @property
    def fused(self) -> list[NormDecision]:
        return [decision for decision in self.decisions if decision.function]

    @property
    def left(self) -> list[NormDecision]:
        return [decision for decision in self.decisions if not decision.function]

    def __str__(self) -> str:
        summary = f"fused {len(self.fused)} of {len(self.decisions)} norms"
        return "\n  ".join([summary, *map(str, self.decisions)])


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


def publish(decisions: Sequence[NormDecision]) -> None:
    for report in _open_reports:
        report.decisions.extend(decisions)
