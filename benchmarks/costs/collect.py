"""Times many ways to run seeded random calls, and writes them for fit.py. Needs a Hopper GPU.

The file has two tables, with an empty line between them: the device's facts, and the timings.
"""

import argparse
import csv
import os
import random
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from itertools import islice
from pathlib import Path

import torch
from calls import RMS_NORM, Call, Operation, calls
from operands import Arguments, arguments_of, operator_of
from shortlist import Request, shortlist

from freenorm._bench.timing import queue_burst
from freenorm._plan import PATHS

ROTATION_BYTES = 128 << 20  # More than any L2, so that the operands come from DRAM.
MOST_OPERAND_SETS = 16
BURST_MILLISECONDS = 0.4
ROUNDS = 5
NEIGHBOURS = 4  # On each side of a burst.
MOST_CLUSTER_SIZE = 16


def _medians(order: Sequence[int], times: Sequence[float]) -> list[float]:
    pairs = list(zip(order, times, strict=True))
    return [statistics.median(t for each, t in pairs if each == way) for way in sorted(set(order))]


def at_one_clock(order: Sequence[int], times: Sequence[float]) -> list[float]:
    """Each way's median time, from bursts of the ways in `order`.

    A long call reaches the power limit midway, and its ways' medians would then fall on either side
    of that. So each burst is first scaled by how slowly its neighbours ran.
    """
    medians = _medians(order, times)
    slowness = [each / medians[way] for way, each in zip(order, times, strict=True)]
    around = [slowness[max(at - NEIGHBOURS, 0) : at + NEIGHBOURS + 1] for at in range(len(times))]
    return _medians(order, [t / statistics.median(it) for t, it in zip(times, around, strict=True)])


class Stopwatch:
    """Times CUDA graphs as `freenorm._bench.timing` does, but fast enough for thousands.

    The graphs share their memory, the bursts are short, and the host waits only at the end.
    """

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._keeps_the_pool = self._capture(lambda: torch.zeros(1, device="cuda"))

    def _capture(self, function: Callable[[], object]) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(self._pool)
        try:
            function()
        finally:
            graph.capture_end()
        return graph

    def milliseconds(self, functions: Sequence[Callable[[], object]]) -> list[float]:
        """The time of each function, from bursts in a shuffled order."""
        functions[0]()  # cuBLASLt sets itself up outside the capture.
        graphs = [self._capture(function) for function in functions]
        repeats = max(1, round(BURST_MILLISECONDS / queue_burst(graphs[0], 1)()))
        ways = range(len(graphs))
        order = [
            way for seed in range(ROUNDS) for way in random.Random(seed).sample(ways, len(ways))
        ]
        bursts = [queue_burst(graphs[way], repeats) for way in order]
        return at_one_clock(order, [burst() for burst in bursts])


def kernel_of(call: Call, arguments: Arguments, request: Request) -> str | None:
    try:
        return operator_of(call).plan(*arguments(list(request))).kernel
    except RuntimeError:
        return None


def resident_clusters(size: int, sms: int) -> int:
    """Read from the plan of a call that has so many rows that it takes every cluster that fits."""
    edge = 64
    call = Call(Operation.LINEAR_NORM, m=edge * sms * sms, k=8, n=edge * size, norm=RMS_NORM)
    request = Request(PATHS.index("cluster" if size > 1 else "one_tile"), edge, edge, size)
    ctas = re.search(r"(\d+) CTAs", kernel_of(call, arguments_of(call, "cuda"), request) or "")
    return int(ctas[1]) // size if ctas else 0


def device_facts() -> dict[str, object]:
    device = torch.cuda.get_device_properties()
    sms = device.multi_processor_count
    clusters = [resident_clusters(size, sms) for size in range(1, MOST_CLUSTER_SIZE + 1)]
    return {
        "name": device.name,
        "sm_count": sms,
        "clock_khz": device.clock_rate,
        "memory_clock_khz": device.memory_clock_rate,
        "memory_bus_bits": device.memory_bus_width,
        "l2_bytes": device.L2_cache_size,
        **{f"clusters_of_{size}": count for size, count in enumerate(clusters, 1)},
    }


def measure(call: Call, stopwatch: Stopwatch) -> dict[Request, float]:
    """Microseconds for each way that is worth timing."""
    copies = min(-(-ROTATION_BYTES // (2 * call.elements())), MOST_OPERAND_SETS)
    operator, sets = operator_of(call), [arguments_of(call, "cuda") for _ in range(copies)]
    sms = torch.cuda.get_device_properties().multi_processor_count
    requests = shortlist(call, sms, cache(partial(kernel_of, call, sets[0])))

    def run(request: Request) -> object:
        return [operator(*arguments(list(request))) for arguments in sets]

    times = stopwatch.milliseconds([partial(run, request) for request in requests])
    return {request: each * 1e3 / copies for request, each in zip(requests, times, strict=True)}


def append(path: Path, rows: Iterable[Iterable[object]]) -> None:
    with path.open("a") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)


def is_gpu_usable() -> bool:
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True


def collect(output: Path, seconds: float, seed: int, first: int) -> None:
    deadline = time.monotonic() + seconds
    if first == 0:
        facts = device_facts()
        output.write_text("")
        append(output, [facts, facts.values(), [], [*Call._fields, *Request._fields, "time_us"]])
    stopwatch = Stopwatch()
    for index, call in islice(enumerate(calls(seed)), first, None):
        if (left := deadline - time.monotonic()) <= 0:
            print(f"Reached call {index}. To go on from there, pass --first {index}.")
            return
        try:
            times = measure(call, stopwatch)
        except RuntimeError as error:
            print(f"Left out {call}: {error}", file=sys.stderr, flush=True)
            if not is_gpu_usable():  # Only a new process gets a new context after a kernel's fault.
                rest = [f"--seconds={left}", f"--first={index + 1}"]
                os.execv(sys.executable, [sys.executable, *sys.argv, *rest])
            continue
        append(output, ([*map(int, call + each), f"{times[each]:.4g}"] for each in times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="such as benchmarks/costs/timings/h100.csv")
    parser.add_argument("--seconds", type=float, default=80, help="start no call after this time")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--first", type=int, default=0, help="append, from this call on")
    arguments = parser.parse_args()
    with torch.Stream("cuda"):
        collect(arguments.output, arguments.seconds, arguments.seed, arguments.first)


if __name__ == "__main__":
    main()
