"""The plan for a call, and the means for tests and benchmarks to force one."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

# In the order of freenorm::Path.
PATHS = ("fastest", "fused", "one_tile", "cluster", "global", "unfused", "lazy", "decode")

# Empty, or the fields of freenorm::PlanRequest in order.
request: tuple[int, ...] = ()
backward_request: tuple[int, ...] = ()


@dataclass(frozen=True)
class Plan:
    """How a call would run. `fused` says that any norm runs inside our GEMM or attention."""

    fused: bool
    kernel: str
    reason: str

    def __str__(self) -> str:
        return (
            f"fused:  {'yes' if self.fused else 'no'}\nkernel: {self.kernel}\nreason: {self.reason}"
        )


def pytorch_plan(reason: str) -> Plan:
    return Plan(False, "PyTorch operators", reason)


def without_norm(fields: Sequence[int]) -> tuple[int, ...]:
    """What a request means for the plain GEMMs of a call: only that they are cuBLASLt's or free."""
    return (fields[0], 0, 0, 0, 0, 0) if fields and PATHS[fields[0]] == "unfused" else ()


@contextmanager
def forced(
    path: str,
    *,
    tile: tuple[int, int] = (0, 0),
    cluster_size: int = 0,
    sm_count: int = 0,
    band_width: int = 0,
    backward: bool = False,
) -> Iterator[None]:
    """Constrains the GPU planner, in every thread. A call that cannot comply raises.

    With `backward`, it constrains the backward GEMM and attention kernels, and no forward pass.
    """
    global request, backward_request
    previous = request, backward_request
    fields = (PATHS.index(path), *tile, cluster_size, sm_count, band_width)
    request, backward_request = (request, fields) if backward else (fields, backward_request)
    try:
        yield
    finally:
        request, backward_request = previous
