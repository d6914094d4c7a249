"""The plan for a call, and the means to force one."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

# A request has an index into these. src/torch/stages.h has the same list.
PATHS = (
    "fastest",
    "fused",
    "one_tile",
    "cluster",
    "global",
    "unfused",
    "lazy",
    "decode",
    "portable",
)

# Each is empty, or has the fields of freenorm::PlanRequest in order. One more field, which the
# operators ignore, asks for the split form of `linear_norm_linear`.
_FIELDS = 6
request: list[int] = []
backward_request: list[int] = []


@dataclass(frozen=True)
class Plan:
    """How a call would run.

    `fused` says that every norm runs inside our GEMM or attention. For a call that has no norm,
    it says that the last GEMM is ours. `microseconds` is the rough estimate of the GPU's time,
    or zero if it has none. `is_ours` says that the kernel beside the norm is ours, and not
    cuBLASLt's, whether or not the norm runs inside it.
    """

    fused: bool
    kernel: str
    reason: str
    microseconds: float = 0.0
    is_ours: bool = False

    def __str__(self) -> str:
        return (
            f"fused:  {'yes' if self.fused else 'no'}\nkernel: {self.kernel}\nreason: {self.reason}"
        )


def pytorch_plan(reason: str) -> Plan:
    return Plan(False, "PyTorch operators", reason)


def path_of(fields: list[int]) -> str:
    return PATHS[fields[0] if fields else 0]


def asks_to_split(fields: list[int]) -> bool:
    return len(fields) > _FIELDS


def for_other_links(fields: list[int], *, keeps_tile: bool = False) -> list[int]:
    """What a request means for a call's other GEMMs: only that they are cuBLASLt's, or else free.

    With `keeps_tile`, an unfused path that names a tile means our own GEMM with that tile.
    """
    if path_of(fields) != "unfused":
        return []
    return fields if keeps_tile else [fields[0], 0, 0, 0, 0, 0]


def without_a_norm(fields: list[int]) -> list[int]:
    """What a request means for a call that has no norm. Any other path leaves it free."""
    return fields if path_of(fields) in ("fastest", "unfused", "decode") else []


def for_attention(fields: list[int]) -> list[int]:
    """The unfused path is what other GPUs get, and for attention that is the portable kernels."""
    return [PATHS.index("portable"), 0, 0, 0, 0, 0] if path_of(fields) == "unfused" else fields


def is_for_a_norm_first(fields: list[int]) -> bool:
    """Whether a request names a kernel that only `norm_linear` has."""
    path = path_of(fields)
    return path in ("lazy", "decode") or (path == "unfused" and fields[1] > 0)


@contextmanager
def forced(
    path: str,
    *,
    tile: tuple[int, int] = (0, 0),
    cluster_size: int = 0,
    sm_count: int = 0,
    band_width: int = 0,
    split: bool = False,
    backward: bool = False,
) -> Iterator[None]:
    """Constrains the GPU planner, in every thread. A call that cannot comply raises.

    `linear_norm_linear` takes its split form if and only if `split` is set, and the rest of the
    request is then for its second GEMM.

    With `backward`, it constrains the backward GEMM and attention kernels, and no forward pass.
    """
    global request, backward_request
    previous = request, backward_request
    fields = [PATHS.index(path), *tile, cluster_size, sm_count, band_width] + [1] * split
    request, backward_request = (request, fields) if backward else (fields, backward_request)
    try:
        yield
    finally:
        request, backward_request = previous


@contextmanager
def portable() -> Iterator[None]:
    """Makes a Hopper GPU run what every other GPU does, so that this can be tested and timed.

    It holds in every thread, for the calls and the backward passes that run inside it.
    """
    with forced("unfused"), forced("unfused", backward=True):
        yield
