"""Times each call while a kernel on another stream holds 16 SMs, as a collective does.

That kernel only spins, so it takes no memory bandwidth. The program needs a GPU and CuPy.
"""

import argparse
import statistics
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from freenorm._bench import precompile, timing
from freenorm._bench.report import Report, add_json_argument
from freenorm._bench.tables import Row, Table
from freenorm._bench.workloads import gemm
from freenorm._bench.workloads.attention import FlashNormAttention
from freenorm._bench.workloads.workload import Workload

HELD_SMS = 16
HOLD_NANOSECONDS = 20_000_000
WORK_MICROSECONDS = 3000  # On an idle GPU, the timed calls take about this long together.
ROUNDS = 5
RELEASED = 2  # A CTA's state is 1 while it spins, and 3 if it reached its time limit.
SPIN = r"""extern "C" __global__ void spin(unsigned long long nanoseconds, volatile int* release,
                                           volatile int* states) {
  const bool reports = states && threadIdx.x == 0;
  if (reports) {
    states[blockIdx.x] = 1;
    __threadfence_system();
  }
  unsigned long long start, now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
  bool is_released;
  do {
    __nanosleep(1000);
    is_released = reports && *release;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  } while (!__syncthreads_or(is_released || now - start >= nanoseconds));
  if (reports) {
    states[blockIdx.x] = is_released ? 2 : 3;
  }
}"""
TABLE = Table(
    dict.fromkeys(("compiled_idle", "freenorm_idle", "compiled", "freenorm"), "14.1f"),
    ("speedup",),
    f"speedup  compiled / freenorm, both with {HELD_SMS} SMs held",
)

_ATTENTION = FlashNormAttention("layer", 768, 1000, 4)
WORKLOADS: list[Workload] = [
    gemm.LinearNorm("rms", 262144, 512, 512),
    gemm.LinearNorm("layer", 262144, 1024, 1024),
    gemm.LinearNorm("layer", 32768, 3072, 768, has_extras=True),
    gemm.LinearNorm("rms", 16384, 4096, 4096, has_extras=True),
    gemm.NormLinear("rms", 16384, 2048, 3072, has_extras=True),
    gemm.LinearNormBackward("rms", 262144, 1024, 1024),
    _ATTENTION,
    replace(_ATTENTION, trains=True),
]


def spinning_neighbour(
    sms: int = HELD_SMS, nanoseconds: int = HOLD_NANOSECONDS, addresses: tuple[int, int] = (0, 0)
) -> Callable[[], None]:
    """Returns a function that starts the neighbour. Its CTAs leave a GEMM no room on their SMs.

    The tests give it the `addresses` of a flag that ends it early, and of a state for each CTA.
    """
    import cupy

    kernel, stream = cupy.RawKernel(SPIN, "spin"), cupy.cuda.Stream(non_blocking=True)
    kernel.max_dynamic_shared_size_bytes = shared_bytes = 100 << 10
    arguments = tuple(map(cupy.uint64, (nanoseconds, *addresses)))

    def start() -> None:
        with stream:
            kernel((sms,), (1024,), arguments, shared_mem=shared_bytes)

    return start


def microseconds(graph: torch.cuda.CUDAGraph, calls: int, neighbour: Callable[[], None]) -> float:
    start, end = (torch.Event("cuda", enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    neighbour()
    # While this stream sleeps, the neighbour starts and the replays are queued.
    torch.cuda._sleep(1_000_000)  # type: ignore[no-untyped-call]
    start.record()
    for _ in range(calls):
        graph.replay()
    end.record()
    torch.cuda.synchronize()
    return start.elapsed_time(end) * 1e3 / calls


def measure(workload: Workload, neighbour: Callable[[], None]) -> Row:
    torch.compiler.reset()
    inputs, row = workload.make_inputs(), {}
    ways = workload.compiled_ways() | workload.eager_ways()
    for name in ("compiled", "freenorm"):
        graph = timing.captured(ways[name], [inputs])
        calls = max(1, round(WORK_MICROSECONDS / microseconds(graph, 3, lambda: None)))
        for column, beside in ((f"{name}_idle", lambda: None), (name, neighbour)):
            times = [microseconds(graph, calls, beside) for _ in range(ROUNDS)]
            row[column] = statistics.median(times)
    return row | {"speedup": row["compiled"] / row["freenorm"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_json_argument(parser)
    report = Report("neighbours", parser.parse_args().json)
    neighbour = spinning_neighbour()
    precompile.fill_cache(WORKLOADS, len(WORKLOADS))
    names = [f"neighbours/{it.operation}{'+step' * it.trains}/{it}" for it in WORKLOADS]
    jobs = [partial(measure, workload, neighbour) for workload in WORKLOADS]
    report.tabulate(TABLE, dict(zip(names, jobs, strict=True)))


if __name__ == "__main__":
    main()
